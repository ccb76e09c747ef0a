"""Watches linear layers and convolutions, and the residual sums that their outputs go into."""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import attrs
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparseframe.calibration.batch_norm import batch_norms
from sparseframe.calibration.stream import Hook
from sparseframe.layers.convolution.layer import is_plain_convolution
from sparseframe.model import layer_types, layers
from sparseframe.model.batch import Batch, explained
from sparseframe.model.compressed import CompressedLayer
from sparseframe.model.fast_matmul import FastMatmuls
from sparseframe.torch_private import write_count

_ADD = {torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__, Tensor.__radd__}

See = Callable[[str, Tensor, Tensor], object]
"""Gets a layer's name, its input and its output."""


@attrs.define
class Place:
    """A layer in a forward pass, where it makes so many `rows`. Those of one `stage` read the same tensor, in a row.

    Its output may go into a `residual` sum as it is, or changed, as by a gain or a norm. A convolution's may go
    straight into the batch norm of the name `norm`.
    """

    stage: int
    rows: int
    residual: Literal["plain", "changed"] | None = None
    norm: str | None = None


def survey(model: nn.Module, batch: Batch) -> dict[str, Place]:
    """The layers that can be fitted, in their order: plain linear ones and convolutions without groups, called once.

    Experts see only some tokens, and are left out.
    """
    kinds = *layers.linear_types(), CompressedLayer, *layer_types.CONVOLUTIONS
    names: dict[Any, str] = {module: name for name, module in model.named_modules() if isinstance(module, kinds)}
    norms = {module: name for name, module in batch_norms(model).items()}
    places = dict[str, Place]()
    calls = Counter[str]()
    norm_calls = Counter[str | None]()
    latest: list[Any] = [None, None, None]

    def see(name: str, x: Tensor, y: Tensor) -> None:
        layer: Any = model.get_submodule(name)
        is_convolution = layer_types.is_convolution(layer)
        rows = y.numel() // layer.out_channels if is_convolution else y.shape[:-1].numel()
        places[name] = Place(places[latest[0]].stage if x is latest[1] else calls.total(), rows)
        calls[name] += 1 + (is_convolution and x.dim() < layer.weight.dim())  # one without a batch is left out too
        latest[:] = name, x, _Output(y)

    def see_norm(name: str, x: Tensor, y: Tensor) -> None:
        norm_calls[name] += 1
        if (
            latest[2] is not None
            and latest[2].is_itself(x)
            and layer_types.is_convolution(model.get_submodule(latest[0]))
        ):
            places[latest[0]].norm = name

    def see_sum(operands: Sequence[Tensor], add: Callable[[], Tensor]) -> Tensor:
        name, _, output = latest
        is_plain = output is not None and any(map(output.is_in, operands))
        total = add()
        if is_plain or (output is not None and all(each.shape == output.tensor.shape for each in operands)):
            places[name].residual = "plain" if is_plain else "changed"
            latest[2] = None
        return total

    with FastMatmuls(), _Sums(see_sum), _hooked(names, see), _hooked(norms, see_norm), explained(batch):
        batch.run(model)
    return {
        name: place if norm_calls[place.norm] == 1 else attrs.evolve(place, norm=None)
        for name, place in places.items()
        if calls[name] == 1 and _is_plain(model.get_submodule(name)) and ".experts." not in f".{name}"
    }


def _is_plain(layer: Any) -> bool:
    return layers.is_plain_linear(layer) or (is_plain_convolution(layer) and layer.groups == 1)


@contextmanager
def tapped(model: nn.Module, places: Mapping[str, Place], names: Collection[str], see: See) -> Iterator[Hook]:
    """Shows these layers' calls. In place of an output that goes into a plain residual sum, `see` gets that sum.

    A layer that is a block by itself is called past its hooks, so the stream shows it to the one that this gives.
    """
    watched = {model.get_submodule(name): name for name in names}
    waiting = list[tuple[str, Tensor, _Output]]()

    def see_layer(name: str, x: Tensor, y: Tensor) -> None:
        if places[name].residual == "plain":
            waiting[:] = [(name, x, _Output(y))]
        else:
            see(name, x, y)

    def see_sum(operands: Sequence[Tensor], add: Callable[[], Tensor]) -> Tensor:
        if not waiting or not any(map(waiting[0][2].is_in, operands)):
            return add()
        name, x, output = waiting.pop()
        total = add()
        see(name, x, total.reshape(output.tensor.shape))
        return total

    def see_block(block: nn.Module, x: Any, y: Any) -> None:
        if block in watched:
            see(watched[block], x, y)

    with _Sums(see_sum), _hooked(watched, see_layer):
        yield Hook(see_block)
    for name, x, output in waiting:  # its sum lies outside the block
        see(name, x, output.tensor)


class _Output:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._writes = write_count(tensor)

    def is_itself(self, other: Tensor) -> bool:
        """Whether the other tensor is this one, as the layer returned it."""
        return other is self.tensor and write_count(other) == self._writes

    def is_in(self, other: Tensor) -> bool:
        """Whether the other tensor is this one, perhaps in another shape, as the layer returned it."""
        own = self.tensor
        is_view = other.data_ptr() == own.data_ptr() and other.numel() == own.numel()
        return is_view and other.is_contiguous() and own.is_contiguous() and write_count(own) == self._writes


class _Sums(TorchFunctionMode):
    """Hands each sum of two tensors of one shape to `handle(operands, add)`."""

    def __init__(self, handle: Callable[[Sequence[Tensor], Callable[[], Tensor]], Tensor]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        is_sum = func in _ADD and not kwargs and len(args) == 2 and all(type(each) is Tensor for each in args)
        if is_sum and args[0] is not args[1] and args[0].shape == args[1].shape:
            return self._handle(args, lambda: func(*args))
        return func(*args, **kwargs or {})


@contextmanager
def _hooked(names: Mapping[nn.Module, str], see: See) -> Iterator[None]:
    def hook(name: str, layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        see(name, next(iter((*args, *kwargs.values()))), output)

    with ExitStack() as stack:
        for layer, name in names.items():
            stack.enter_context(layer.register_forward_hook(functools.partial(hook, name), with_kwargs=True))
        yield
