"""Lookups in quantized rows, as torch operators. Importing this module registers them.

The first nine arguments of `embedding_bag` are those of torch's quantized operator, so `pruned_weights` stands where
the float operator has `sparse`. A pruned row counts as a row of zeros.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import sparseframe as sf
from sparseframe_quantization import torch_private
from sparseframe_quantization.bags import Bags, reference, result_shape

_FORMAT = "int bits, int width, ScalarType dtype"
torch.library.define(
    "sparseframe::embedding_bag",
    "(Tensor weight, Tensor indices, Tensor? offsets, bool scale_grad_by_freq, int mode, bool pruned_weights, "
    "Tensor? per_sample_weights, Tensor? compressed_indices_mapping, bool include_last_offset, int? padding_idx, "
    f"{_FORMAT}) -> Tensor",
)
torch.library.define(
    "sparseframe::embedding",
    f"(Tensor weight, Tensor indices, bool pruned_weights, Tensor? compressed_indices_mapping, {_FORMAT}) -> Tensor",
)
embedding_bag = torch.ops.sparseframe.embedding_bag.default
embedding = torch.ops.sparseframe.embedding.default


def look_up_bags(*arguments: Any) -> Tensor:
    """Run `embedding_bag`. torch's dispatcher costs as much as thousands of rows, so it is used only where needed."""
    bags = Bags(*arguments)
    is_direct = (
        not torch.compiler.is_compiling()
        and type(bags.indices) is Tensor
        and bags.indices.is_cpu
        and (bags.weights is None or (type(bags.weights) is Tensor and not bags.weights.requires_grad))
        and not (torch.jit.is_tracing() or torch_private.needs_dispatcher())  # type: ignore[attr-defined, no-untyped-call]
    )
    return _compute(bags) if is_direct else embedding_bag(*arguments)


def _compute(bags: Bags) -> Tensor:
    y = bags.rows.new_empty(*result_shape(bags), dtype=torch.float32)
    if y.numel() and not (bags.rows.is_cpu and sf.uses_kernels() and _kernel()(bags, y)):
        y = reference(bags)
    return y if bags.dtype is torch.float32 else y.to(bags.dtype)


@functools.cache
def _kernel() -> Callable[[Bags, Tensor], bool]:
    from sparseframe_quantization import kernel  # which imports Numba

    return kernel.run


def _register(register: Callable[[str, Callable[..., Tensor]], object], compute: Callable[[Bags], Tensor]) -> None:
    """Register `compute` for both operators. `embedding` looks up bags of one row each."""

    def single(rows: Tensor, indices: Tensor, pruned: bool, mapping: Tensor | None, *format: Any) -> Tensor:
        y = compute(Bags(rows, indices.reshape(-1, 1), None, False, 0, pruned, None, mapping, False, None, *format))
        return y.view(*indices.shape, y.shape[1]).detach()  # an operator's result must not count as a view

    register("sparseframe::embedding_bag", lambda *arguments: compute(Bags(*arguments)))
    register("sparseframe::embedding", single)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    bags = Bags(*inputs)
    ctx.save_for_backward(bags.rows, bags.indices, bags.offsets, bags.mapping)
    ctx.settings = bags.include_last_offset, bags.padding_idx, bags.bits, bags.width


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Only per_sample_weights have a gradient."""
    rows, indices, offsets, mapping = ctx.saved_tensors
    include_last_offset, padding_idx, bits, width = ctx.settings
    is_used = torch.ones_like(indices, dtype=torch.bool)
    if padding_idx is not None:
        is_used = indices != padding_idx % (rows if mapping is None else mapping).shape[0]
    if offsets is None:
        bag_grad = grad[:, None]
    else:
        flat_indices = torch.arange(indices.shape[0], device=grad.device)
        bag = torch.bucketize(flat_indices, offsets.contiguous(), right=True) - 1
        bag_grad = torch.nn.functional.pad(grad, (0, 0, 0, 1))[bag]
        is_used = is_used & (flat_indices < offsets[-1]) if include_last_offset else is_used
    values = embedding(rows, indices * is_used, mapping is not None, mapping, bits, width, grad.dtype)
    return *[None] * 6, (values * bag_grad).sum(-1).where(is_used, 0), *[None] * 6


_register(lambda name, function: torch.library.impl(name, "default", function), _compute)
_register(torch.library.register_fake, lambda bags: bags.rows.new_empty(result_shape(bags), dtype=bags.dtype))
torch.library.register_autograd("sparseframe::embedding_bag", _backward, setup_context=_save_for_backward)
