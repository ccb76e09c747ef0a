"""Autograd between a torch sparse tensor and its dense values.

torch can neither add two CSC, BSR or BSC gradients nor store one in a leaf. So all uses of a tensor meet in one node
while their gradients are still dense values, and a hook does the storing.
"""

import functools
import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sparseframe.layers.sparse.structure import Structure, read
from sparseframe.torch_private import write_count

_NEARBY_NODES = 16  # of the graph before a tensor, in which the leaves that it was made from are looked for
_storing = threading.RLock()
_junctions = WeakIdKeyDictionary()


def values_of(tensor: Tensor) -> tuple[Structure, Tensor]:
    """`read`, with gradients that flow from the values back to the tensor, in its layout and pattern."""
    structure, values = read(tensor)
    junction = _junction(tensor, structure, values)
    return structure, values if junction is None else _Use.apply(junction, values)


def densified(tensor: Tensor) -> Tensor:
    """The dense form of a sparse tensor, with gradients that flow back in its layout and pattern."""
    structure, values = read(tensor)
    return _Scatter.apply(_junction(tensor, structure, values), values, structure)  # type: ignore[no-any-return]


def _junction(tensor: Tensor, structure: Structure, values: Tensor) -> Any:
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return None
    state, reference = _junctions.get(tensor, (None, None))
    junction = reference() if state == (structure, write_count(tensor), values.dtype) else None
    if junction is None:
        junction = _Junction.apply(tensor, structure, values.shape)
        _junctions[tensor] = (structure, write_count(tensor), values.dtype), weakref.ref(junction)
        _store_gradients(junction.grad_fn)
    return junction


def values_at(tensor: Tensor, structure: Structure) -> Tensor:
    """The entries of a dense or sparse tensor at the structure's flat indices, with autograd."""
    if tensor.layout == torch.strided:
        rank = len(structure.shape)
        if rank and structure.count and not any(tensor.stride()[:rank]) and not tensor.requires_grad:  # as from a sum
            return tensor[(0,) * rank].expand(structure.count, *tensor.shape[rank:])
        return tensor.reshape(structure.shape.numel(), *tensor.shape[rank:]).index_select(0, structure.flat_indices)
    own, values = values_of(tensor)
    if own is structure:
        return values
    flat_indices, order = own.flat_indices.sort()
    found = torch.searchsorted(flat_indices, structure.flat_indices)
    flat_indices, order = (torch.cat([each, each.new_full((1,), len(order))]) for each in (flat_indices, order))
    is_stored = (found < own.count) & (flat_indices[found] == structure.flat_indices)
    return torch.cat([values, values.new_zeros(1, *values.shape[1:])])[order[found].where(is_stored, own.count)]


class _Junction(torch.autograd.Function):
    """Stands for the tensor's values in the graph. It holds none of them, so it cannot go stale."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, structure: Structure, shape: torch.Size) -> Tensor:
        ctx.structure = structure
        ctx.set_materialize_grads(False)
        return torch.empty_strided(shape, [0] * len(shape), dtype=tensor.dtype, device=tensor.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if grad is None else _join(grad, ctx.structure), None, None


class _Use(torch.autograd.Function):
    """The values as they are now, with the junction's gradient."""

    @staticmethod
    def forward(ctx: Any, junction: Tensor, values: Tensor) -> Tensor:
        ctx.junction = junction  # which lives as long as a graph that uses it
        ctx.set_materialize_grads(False)
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None


class _Scatter(torch.autograd.Function):
    """The values at their flat indices among zeros, with the junction's gradient."""

    @staticmethod
    def forward(ctx: Any, junction: Tensor | None, values: Tensor, structure: Structure) -> Tensor:
        ctx.junction = junction
        ctx.structure = structure
        ctx.set_materialize_grads(False)
        dense = values.new_zeros((*structure.shape, *values.shape[1:]))
        dense.view(structure.shape.numel(), *values.shape[1:]).index_copy_(0, structure.flat_indices, values)
        return dense

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if grad is None else values_at(grad, ctx.structure), None, None


class _Join(torch.autograd.Function):
    """The sparse tensor with these values."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, structure: Structure) -> Tensor:
        ctx.structure = structure
        ctx.set_materialize_grads(False)
        return structure.tensor(values.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else values_at(grad, ctx.structure), None


def _join(values: Tensor, structure: Structure) -> Tensor:
    values = values.contiguous()
    return _Join.apply(values, structure) if values.requires_grad else structure.tensor(values)


def _store_gradients(junction: Any) -> None:
    """Hook the sparse leaf that the tensor is, or that it was cast, transposed or scaled from."""
    nodes = [junction]
    for node in nodes:
        nodes += [earlier for earlier, _ in node.next_functions if earlier and len(nodes) < _NEARBY_NODES]
        leaf = getattr(node, "variable", None)
        with _storing:
            if leaf is not None and leaf.layout != torch.strided and "sparseframe" not in node.metadata:
                node.metadata["sparseframe"] = True
                node.register_prehook(functools.partial(_accumulate, weakref.ref(leaf)))


def _accumulate(reference: "weakref.ref[Tensor]", grads: tuple[Tensor | None]) -> tuple[None] | None:
    """Runs for `.backward()` only, and leaves torch nothing to store."""
    leaf = reference()
    (grad,) = grads
    if leaf is None or grad is None or grad.layout != leaf.layout:
        return None
    structure, values = values_of(grad)
    with _storing:
        if leaf.grad is None:
            leaf.grad = _join(values, structure)
        elif leaf.grad.layout == torch.strided:  # as torch's own matmuls leave it
            leaf.grad.add_(densified(grad))
        elif leaf.is_sparse and read(leaf.grad)[0] is not structure:
            leaf.grad = leaf.grad + grad
        else:
            leaf.grad = _join(values + values_at(leaf.grad, structure), structure)
    return (None,)
