"""The matmul with a low-precision weight, and that weight as floats, as torch operators.

The weight is frozen. The input's gradient passes through its rounding unchanged.
"""

from typing import Any

import torch
from torch import Tensor

from sparseframe.layers.linear import empty_output
from sparseframe.layers.low_precision.prepared import prepared, read_form

_LINEAR = "sparseframe::narrow_linear"
_MATRIX = "sparseframe::narrow_matrix"
_ROWS = "sparseframe::narrow_rows"
torch.library.define(_ROWS, "(Tensor outputs, Tensor[] weight, str form) -> Tensor")
torch.library.define(_LINEAR, "(Tensor x, Tensor? bias, Tensor[] weight, str form) -> Tensor")
torch.library.define(_MATRIX, "(Tensor[] weight, str form) -> Tensor")

linear = torch.ops.sparseframe.narrow_linear
matrix = torch.ops.sparseframe.narrow_matrix
rows = torch.ops.sparseframe.narrow_rows


def _fake_linear(x: Tensor, bias: Tensor | None, weight: list[Tensor], form: str) -> Tensor:
    return empty_output(x, bias, weight, *read_form(form).shape)


def _fake_matrix(weight: list[Tensor], form: str) -> Tensor:
    return weight[1].new_empty(read_form(form).shape, dtype=torch.float32)


def _fake_rows(outputs: Tensor, weight: list[Tensor], form: str) -> Tensor:
    return weight[1].new_empty((*outputs.shape, read_form(form).shape[1]), dtype=torch.float32)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[2])
    ctx.form = inputs[3]


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    weight = list(ctx.saved_tensors)
    needs = ctx.needs_input_grad
    return (
        (grad.float() @ matrix(weight, ctx.form)).to(grad.dtype) if needs[0] else None,
        grad.reshape(-1, grad.shape[-1]).sum(0) if needs[1] else None,
        [None] * len(weight),
        None,
    )


torch.library.impl(_LINEAR, "default", lambda x, bias, weight, form: prepared(weight, form).linear(x, bias))
torch.library.register_fake(_LINEAR, _fake_linear)
torch.library.register_autograd(_LINEAR, _backward, setup_context=_remember)
torch.library.impl(_MATRIX, "default", lambda weight, form: prepared(weight, form).matrix())
torch.library.register_fake(_MATRIX, _fake_matrix)
torch.library.impl(_ROWS, "default", lambda outputs, weight, form: prepared(weight, form).rows(outputs))
torch.library.register_fake(_ROWS, _fake_rows)
