"""Finds a model's heads and neurons from the gradients of one forward pass, whatever its code looks like.

Each linear layer's output is replaced by a made-up leaf. The leaves that one layer alone depends on are its writers.
Which of their rows a gradient reaches from some of its inputs then tells which belong together.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from sparseframe.calibration.taps import Place
from sparseframe.model import layers
from sparseframe.model.batch import Batch, explained
from sparseframe.model.compressed import CompressedLayer
from sparseframe.model.fast_matmul import FastMatmuls
from sparseframe.model.outputs import outputs_of
from sparseframe.pruning.structure.parts import Part, Size, Width

_MIXED = "its features are mixed on the way, as by a norm over all of them"
_SHARED = -1
_UNREACHED = -2


@attrs.frozen(eq=False)
class _Leaf:
    """The output of one call of the layer of that `name`, or else the parameter of that key."""

    name: str
    tensor: Tensor
    is_output: bool

    def axes(self) -> Collection[int]:
        return [self.tensor.dim() - 1] if self.is_output else range(self.tensor.dim())


def find_parts(model: nn.Module, batch: Batch, places: Mapping[str, Place]) -> list[Part]:
    """Those whose reader is in `places`, in that order. Their sizes are still to be found."""
    inputs, leaves, results = _probe(model, batch)
    sources = {name: {id(each) for x in own for each in _sources(x)} for name, own in inputs.items()}
    consumers = Counter(key for own in sources.values() for key in own)
    consumers.update({id(each) for result in results for each in _sources(result)})
    calls = Counter(leaf.name for leaf in leaves)
    parts = []
    for name, place in places.items():
        own = [leaf for leaf in leaves if id(leaf.tensor) in sources.get(name, ()) and consumers[id(leaf.tensor)] == 1]
        outputs = [leaf for leaf in leaves if leaf.is_output and id(leaf.tensor) in sources.get(name, ())]
        writers = Counter(leaf.name for leaf in own if leaf.is_output)
        is_exclusive = writers.total() == len(outputs) and all(calls[key] == count for key, count in writers.items())
        if writers and is_exclusive and all(layers.is_plain_linear(model.get_submodule(key)) for key in writers):
            part = _part(model, name, _Reach(inputs[name][0], own))
            parts.append(attrs.evolve(part, is_optional=place.residual is not None))
    return parts


def _probe(model: nn.Module, batch: Batch) -> tuple[dict[str, list[Tensor]], list[_Leaf], list[Tensor]]:
    """Each layer's inputs, all the leaves, and the model's results."""
    copied = layers.detached_copy(model)[0]
    generator = torch.Generator().manual_seed(0)
    inputs = defaultdict[str, list[Tensor]](list)
    leaves = []

    def hollow(name: str, layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        inputs[name].append(next(iter((*args, *kwargs.values()))).clone())
        values = torch.rand(output.shape, generator=generator, device="cpu") * 0.8 + 0.1  # where no activation is flat
        leaves.append(_Leaf(name, values.to(output).requires_grad_(), True))
        return leaves[-1].tensor.clone()

    for name, module in copied.named_modules():
        if layers.is_linear(module) or isinstance(module, CompressedLayer):
            module.register_forward_hook(functools.partial(hollow, name), with_kwargs=True)
        else:
            own = [pair for pair in module.named_parameters(name, recurse=False) if pair[1].is_floating_point()]
            leaves += [_Leaf(key, parameter.requires_grad_(), False) for key, parameter in own]
    with FastMatmuls(), explained(batch), torch.enable_grad():
        found = outputs_of(batch.run(copied, grad=True), copied, batch)
    return inputs, leaves, [found.scores, *found.others]


def _sources(tensor: Tensor) -> Iterator[Tensor]:
    seen = set()
    waiting: list[Any] = [tensor.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


class _Reach:
    """Tells which entries of the leaves some of a layer's inputs depend on, by a leaf's name and axis."""

    def __init__(self, x: Tensor, leaves: list[_Leaf]) -> None:
        self.inputs = x.shape[-1]
        self.writers = tuple(dict.fromkeys(leaf.name for leaf in leaves if leaf.is_output))
        self._x = x
        self._leaves = leaves
        self._noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(x)

    def of(self, columns: Tensor) -> dict[tuple[str, int], Tensor]:
        """`columns` is True for the chosen inputs. A writer's rows have the axis -1."""
        tensors = [leaf.tensor for leaf in self._leaves]
        gradients = torch.autograd.grad(self._x, tensors, self._noise * columns.to(self._x), retain_graph=True)
        found = dict[tuple[str, int], Tensor]()
        for leaf, gradient in zip(self._leaves, gradients, strict=True):
            for axis in leaf.axes():
                at = leaf.name, -1 if leaf.is_output else axis
                reached = gradient.movedim(axis, -1).reshape(-1, gradient.shape[axis]).abs().sum(0).cpu() > 0
                found[at] = reached | found.get(at, False)
        return found

    def rows(self, column: int) -> Tensor:
        """Those of all writers that one input depends on."""
        found = self.of(torch.arange(self.inputs, device="cpu") == column)
        return torch.cat([found[name, -1] for name in self.writers])

    def owners(self, count: int) -> dict[tuple[str, int], Tensor]:
        """With the inputs in `count` equal runs, the one that each entry reaches. It takes two passes for each bit."""
        numbers = torch.arange(self.inputs, device="cpu") // (self.inputs // count)
        found = {at: torch.where(reached, 0, _UNREACHED) for at, reached in self.of(numbers >= 0).items()}
        for bit in range((count - 1).bit_length()):
            zeros, ones = (self.of(numbers >> bit & 1 == value) for value in (0, 1))
            for at, owners in found.items():
                found[at] = (owners + (owners >= 0) * ones[at] * 2**bit).masked_fill(zeros[at] & ones[at], _SHARED)
        return found


def _part(model: nn.Module, reader: str, reach: _Reach) -> Part:
    depth, width = _layout(reach)
    found = reach.owners(width.units)
    if width.per_group > 1:
        for at, groups in reach.owners(width.groups).items():
            found[at] = torch.where((found[at] == _SHARED) & (groups >= 0), width.units + groups, found[at])
    owners = dict[tuple[str, int], Tensor]()
    weights = [0, 0]
    is_fixed = None
    found[reader, -2] = torch.arange(reach.inputs, device="cpu") // depth
    for (name, axis), own in found.items():
        size = _size(own, width)
        if axis >= 0:  # another parameter, which may well be the same for all units
            owners |= {(name, axis): own} if size is not None and size.per_unit else {}
            continue
        layer = model.get_submodule(name)
        is_rows = axis == -1
        other = layers.matrix(layer).shape[is_rows]
        if size is None:
            return _whole(model, reader, reach.writers)
        owners[f"{name}.weight", int(is_rows == layers.is_transposed(layer))] = own
        owners |= {(f"{name}.bias", 0): own} if is_rows and layer.bias is not None else {}
        weights = [total + each * other for total, each in zip(weights, size, strict=False)]
    if width.units == 1 and len(reach.rows(0)) == int(reach.rows(0).sum()) and depth > 1:
        is_fixed = _MIXED
    return Part(
        reader=reader,
        writers=reach.writers,
        depth=depth,
        width=width,
        owners=owners,
        weights=Size(*weights),
        is_fixed=is_fixed,
    )


def _whole(model: nn.Module, reader: str, writers: tuple[str, ...]) -> Part:
    """As one unit, which can only stay or go."""
    weights = sum(layers.matrix(model.get_submodule(name)).numel() for name in (*writers, reader))
    depth = layers.matrix(model.get_submodule(reader)).shape[1]
    fields: dict[str, Any] = {"reader": reader, "writers": writers, "depth": depth, "owners": {}}
    return Part(**fields, width=Width(1, 1), weights=Size(weights), is_fixed=_MIXED)


def _layout(reach: _Reach) -> tuple[int, Width]:
    """The inputs of one head share its queries and keys, those of one group its keys, and others nothing."""
    inputs = reach.inputs
    first = reach.rows(0)
    shared = functools.cache(lambda column: int((reach.rows(column) & first).sum()) if column < inputs else 0)
    divisors = [count for count in range(1, inputs + 1) if inputs % count == 0]
    depth = next(count for count in divisors if shared(count) < max(1, shared(1)))
    span = next(count for count in divisors if count % depth == 0 and not shared(count))
    return depth, Width(inputs // span, span // depth)


def _size(owners: Tensor, width: Width) -> Size | None:
    """How many of these entries each unit and each group has, or None unless that is the same for all."""
    if (owners < 0).any():
        return None
    counts = owners.bincount(minlength=width.units + width.groups).split([width.units, width.groups])
    return Size(*(int(own[0]) for own in counts)) if all((own == own[0]).all() for own in counts) else None


def axis_sizes(part: Part) -> list[Size]:
    """Those of the axes that are cut."""
    return [size for owners in part.owners.values() if (size := _size(owners, part.width)) is not None]
