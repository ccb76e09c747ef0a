"""Follows each channel through a forward pass, to find the entries of parameters that must be cut together.

Each channel of a tensor has a label. Labels that meet, as in a sum, are joined. One that reaches a function which is
not known here, or the model's output, is frozen.
"""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from sparseframe.model import layers
from sparseframe.model.batch import Batch, explained, tensors_in
from sparseframe.model.weight_view import DESCRIPTIONS, function_name

Entries = tuple[str, int]
"""The key of a parameter or a buffer, and one of its axes."""

_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "__rsub__", "__rdiv__", "neg", "abs", "pow", "sqrt", "rsqrt", "exp", "maximum"),
    *("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus", "sigmoid", "tanh"),
    *("hardtanh", "hardswish", "hardsigmoid", "clamp", "dropout", "dropout1d", "dropout2d", "dropout3d"),
    *("clone", "contiguous", "detach", "to", "float", "type_as", "expand_as"),
}
_SPATIAL = {"interpolate", "pad"} | {
    f"{kind}{which}_pool{rank}d" for kind in ("", "adaptive_") for which in ("max", "avg") for rank in (1, 2, 3)
}
_RESHAPING = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose", "movedim"}
_RESHAPING |= {"expand", "__getitem__"}
_REDUCING = {"mean", "sum", "amax"}
_BY_CHANNEL = {"batch_norm", "instance_norm", "prelu"}


class _Mark(NamedTuple):
    """The `axis` counts from the end, as broadcasting does."""

    axis: int
    labels: Tensor


class Coupling(NamedTuple):
    """`labels` are equal for entries that go together. `frozen` has the reason for those that cannot go.

    `written` has the entries that are a layer's outputs, and `rows` the count of vectors that each weight made.
    """

    labels: dict[Entries, Tensor]
    frozen: dict[int, str]
    written: set[Entries]
    read: set[Entries]
    rows: dict[str, int]


def trace_channels(model: nn.Module, batch: Batch) -> Coupling:
    tracer = _Tracer(model)
    with explained(batch), tracer:
        output = batch.run(model)
    tracer.freeze(tensors_in(output), "the model returns them")
    if any(each.dim() > 1 and key not in tracer.rows for key, each in model.named_parameters()):
        tracer.follow_training(model, batch)
    return tracer.coupling()


class _Tracer(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._keys = {id(each): key for key, each in itertools.chain(model.named_parameters(), model.named_buffers())}
        self._marks = WeakIdKeyDictionary()
        self._parents: list[int] = []
        self._labels: dict[Entries, Tensor] = {}
        self._frozen: list[tuple[Tensor, str]] = []
        self._spoilt: dict[str, str] = {}  # keys of tensors that must keep their whole shapes
        self._written: set[Entries] = set()
        self._read: set[Entries] = set()
        self._is_training = False
        self.rows: dict[str, int] = {}

    def coupling(self) -> Coupling:
        roots = torch.tensor(list(map(self._root, range(len(self._parents)))), dtype=torch.int64, device="cpu")
        spoilt = [(own, self._spoilt[key]) for (key, _), own in self._labels.items() if key in self._spoilt]
        frozen = {root: reason for own, reason in reversed(self._frozen + spoilt) for root in roots[own].tolist()}
        labels = {entries: roots[own] for entries, own in self._labels.items()}
        return Coupling(labels, frozen, self._written, self._read, self.rows)

    def follow_training(self, model: nn.Module, batch: Batch) -> None:
        """Freeze what only a call in training mode reads, such as an auxiliary head. That call may need labels."""
        copied = layers.shallow_copy(model).train()
        for module in copied.modules():
            module._buffers.update({name: each.clone() for name, each in module._buffers.items() if each is not None})
        self._keys |= {id(each): key for key, each in copied.named_buffers()}
        self._is_training = True
        with suppress(Exception), torch.random.fork_rng([]), self:
            self.freeze(tensors_in(batch.run(copied)), "the model returns them in training")

    def freeze(self, tensors: Iterable[Tensor], reason: str) -> None:
        for tensor in tensors:
            if id(tensor) in self._keys:
                self._spoilt.setdefault(self._keys[id(tensor)], reason)
            elif tensor in self._marks:
                self._frozen.append((self._marks[tensor].labels, reason))

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = function_name(func)
        name = name if name.endswith("__") else name.removesuffix("_")
        tensors = list(tensors_in((args, kwargs)))
        if name in DESCRIPTIONS or not any(each in self._marks or id(each) in self._keys for each in tensors):
            return result
        mark = (
            self._passed_on(name, func, args, kwargs, tensors, result) if isinstance(result, Tensor) and args else None
        )
        if mark is None:
            self.freeze(tensors, f"they reach {name.strip('_')}, which needs them all")
        elif id(result) not in self._keys:
            self._marks[result] = mark
        return result

    def _passed_on(
        self, name: str, func: Any, args: Any, kwargs: Any, tensors: list[Tensor], result: Tensor
    ) -> _Mark | None:
        x = tensors[0]
        if name == "linear" or name.removeprefix("conv").removeprefix("_transpose") in ("1d", "2d", "3d"):
            return self._layer(name, args, kwargs, result)
        if name in _BY_CHANNEL and x.dim() > 1:
            labels = self._along(x, 1 - x.dim())
            for each in tensors[1:]:
                if each.numel() > 1:
                    self._entries(each, 0, labels)
            return _Mark(1 - x.dim(), labels)
        if name in _ELEMENTWISE:
            return self._aligned(tensors[:1] if name in ("to", "type_as") else tensors, result)
        if name in ("cat", "concat"):
            return self._concatenated(tensors, (*args[1:], kwargs.get("dim", 0))[0] % x.dim() - x.dim(), result)
        mark = self._mark_of(x)
        if mark is None or len(tensors) > 1:
            return None
        if name in _SPATIAL:
            return mark if mark.axis == 1 - x.dim() and result.shape[:2] == x.shape[:2] else None
        if name in _REDUCING:
            axes = torch.tensor((*args[1:], kwargs.get("dim"))[0] or 0, device="cpu").flatten() % x.dim() - x.dim()
            if not result.dim() or mark.axis in axes:
                return None
            return mark._replace(axis=mark.axis + int((axes > mark.axis).sum()) * (result.dim() < x.dim()))
        return _reshaped(mark, x, lambda probe: func(probe, *args[1:], **kwargs)) if name in _RESHAPING else None

    def _layer(self, name: str, args: Sequence[Any], kwargs: Any, result: Tensor) -> _Mark | None:
        is_transposed = "transpose" in name
        given = dict(zip(("input", "weight", "bias", "", "", "", "groups"), args, strict=False)) | kwargs
        weight, groups = given["weight"], given.get("groups", 1)
        if id(weight) not in self._keys or weight.dim() < 2 or (is_transposed and groups > 1):
            return None
        key = self._keys[id(weight)]
        if self._is_training and key not in self.rows:
            return None
        axis = 1 - weight.dim()
        inputs = self._along(given["input"], axis)
        if groups > 1 and weight.shape[1] == 1:
            outputs = self._entries(weight, 0, inputs.repeat_interleave(len(weight) // groups))
        else:  # all groups lose the channels at the same places
            outputs = self._entries(weight, int(is_transposed), None)
            for reads, writes in zip(inputs.view(groups, -1), outputs.view(groups, -1), strict=True):
                self._entries(weight, int(not is_transposed), reads)
                self._join(writes, outputs[: len(writes)])
            self._read.add((key, int(not is_transposed)))
            self._written.add((key, int(is_transposed)))
        if given.get("bias") is not None:
            self._entries(given["bias"], 0, outputs)
        rows = (given["input"] if is_transposed else result).numel() // len(weight)
        self.rows[key] = self.rows.get(key, 0) + rows * (not self._is_training)
        return _Mark(axis, outputs)

    def _aligned(self, tensors: Sequence[Tensor], result: Tensor) -> _Mark | None:
        marks = [mark for mark in map(self._mark_of, tensors) if mark is not None]
        if len({mark.axis for mark in marks}) != 1:
            return None
        axis = marks[0].axis
        if any(len(mark.labels) != result.shape[axis] for mark in marks):
            return None
        for each in tensors:
            if each.dim() >= -axis and each.shape[axis] > 1:
                self._join(marks[0].labels, self._along(each, axis))
        return marks[0]

    def _concatenated(self, tensors: Sequence[Tensor], axis: int, result: Tensor) -> _Mark | None:
        if all(mark is None or mark.axis != axis for mark in map(self._mark_of, tensors)):
            return self._aligned(tensors, result)
        return _Mark(axis, torch.cat([self._along(each, axis) for each in tensors if each.dim() >= -axis]))

    def _mark_of(self, tensor: Tensor) -> _Mark | None:
        """A parameter that is a vector, in any shape, gets labels of its own."""
        long_axes = [axis for axis, size in enumerate(tensor.shape) if size > 1]
        if id(tensor) in self._keys and len(long_axes) == 1:
            return _Mark(long_axes[0] - tensor.dim(), self._entries(tensor, long_axes[0], None))
        return self._marks.get(tensor)  # type: ignore[no-any-return]

    def _along(self, tensor: Tensor, axis: int) -> Tensor:
        """Its labels, or frozen ones if it has none along that axis."""
        mark = self._mark_of(tensor)
        if mark is not None and mark.axis == axis:
            return mark.labels
        reason = "they meet others that cannot be cut"
        self.freeze([tensor], reason)
        self._frozen.append((labels := self._fresh(tensor.shape[axis]), reason))
        return labels

    def _entries(self, tensor: Tensor, axis: int, labels: Tensor | None) -> Tensor:
        """The labels of a parameter's axis, which are joined with any that are given."""
        if id(tensor) not in self._keys:
            own = self._along(tensor, axis - tensor.dim())
        elif (entries := (self._keys[id(tensor)], axis)) in self._labels:
            own = self._labels[entries]
        else:
            own = self._labels[entries] = self._fresh(tensor.shape[axis])
        if labels is not None:
            self._join(own, labels)
        return own

    def _fresh(self, count: int) -> Tensor:
        start = len(self._parents)
        self._parents += range(start, start + count)
        return torch.arange(start, start + count, device="cpu")

    def _join(self, first: Tensor, second: Tensor) -> None:
        for pair in zip(first.tolist(), second.tolist(), strict=True):
            low, high = sorted(map(self._root, pair))
            self._parents[high] = low

    def _root(self, label: int) -> int:
        parents = self._parents
        while parents[label] != label:
            parents[label] = parents[parents[label]]
            label = parents[label]
        return label


def _reshaped(mark: _Mark, x: Tensor, function: Any) -> _Mark | None:
    """The function is tried on the channels' numbers. All must come out in order along one axis, perhaps repeated."""
    numbers = torch.arange(len(mark.labels), dtype=torch.int32, device="cpu")
    found = function(numbers.view(-1, *[1] * (-1 - mark.axis)).expand(x.shape).contiguous())
    for axis in range(-found.dim(), 0):
        repeats, rest = divmod(found.shape[axis], len(numbers))
        if repeats and not rest and (found.movedim(axis, -1) == numbers.repeat_interleave(repeats)).all():
            return _Mark(axis, mark.labels.repeat_interleave(repeats))
    return None
