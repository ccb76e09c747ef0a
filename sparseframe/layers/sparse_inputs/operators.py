"""The matmul of `ColumnLinear`, and its torch operator."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import hardshrink, linear

from sparseframe.host.switches import uses_kernels
from sparseframe.model.fast_matmul import HAS_FAST_MKL, matmul

_FEW_ROWS = 4  # beyond which nearly every input is kept by some row
_ROWS_FOR_MKL = 64


def multiply(x: Tensor, values: Tensor, bias: Tensor | None, threshold: float) -> Tensor:
    """`x @ values + bias` outside autograd, with the inputs up to `threshold` taken as zero."""
    for_few = prepare(x, values, bias, threshold)
    if for_few is not None:
        return for_few(x.contiguous(), values, bias)  # type: ignore[no-any-return]
    rows = x.shape[:-1].numel()
    x = _above(x, threshold)
    if not _suits_kernels(x, values, bias) or (HAS_FAST_MKL and rows >= _ROWS_FOR_MKL):
        return matmul(x, values.T, bias)
    _kernels().many_rows.multiply(x.contiguous(), values, bias, y := x.new_empty(*x.shape[:-1], values.shape[1]), rows)
    return y


def prepare(x: Tensor, values: Tensor, bias: Tensor | None, threshold: float) -> Any:
    """The matmul that skips zeros, for this call and those like it, or None if it does not apply."""
    if x.shape[:-1].numel() <= _FEW_ROWS and _suits_kernels(x, values, bias):
        return _kernels().few_rows.prepare(x.shape, values, bias, threshold)
    return None


def plain(x: Tensor, values: Tensor, bias: Tensor | None, threshold: float) -> Tensor:
    """The same in torch's own operators."""
    return linear(_above(x, threshold), values.T, bias)


def _suits_kernels(x: Tensor, values: Tensor, bias: Tensor | None) -> bool:
    return (
        all(t is None or (t.dtype is torch.float32 and t.is_cpu and t.numel()) for t in (x, values, bias))
        and values.dim() == 2
        and values.is_contiguous()
        and x.shape[-1:] == values.shape[:1]
        and (bias is None or (bias.shape == values.shape[1:] and bias.is_contiguous()))
        and uses_kernels()
    )


def _above(x: Tensor, threshold: float) -> Tensor:
    return hardshrink(x, threshold) if threshold else x


@functools.cache
def _kernels() -> SimpleNamespace:
    from sparseframe.layers.sparse_inputs import few_rows, many_rows

    return SimpleNamespace(few_rows=few_rows, many_rows=many_rows)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.threshold = inputs[3]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, values = ctx.saved_tensors
    needs = ctx.needs_input_grad
    rows = grad.reshape(-1, grad.shape[-1])
    dropped = (x.abs() <= ctx.threshold) & (ctx.threshold > 0)
    return (
        linear(grad, values).masked_fill(dropped, 0) if needs[0] else None,
        x.masked_fill(dropped, 0).reshape(len(rows), len(values)).T @ rows if needs[1] else None,
        rows.sum(0) if needs[2] else None,
        None,
    )


_NAME = "sparseframe::column_linear"
torch.library.define(_NAME, "(Tensor x, Tensor values, Tensor? bias, float threshold) -> Tensor")
torch.library.impl(_NAME, "default", multiply)
torch.library.register_fake(_NAME, lambda x, values, *_: x.new_empty(*x.shape[:-1], values.shape[1]))
torch.library.register_autograd(_NAME, _backward, setup_context=_remember)
