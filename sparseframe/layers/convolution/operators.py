"""The convolution with a packed weight, as a torch operator. Its backward pass works on the dense weight."""

from typing import Any

import torch
import torch.nn.grad as gradients
from torch import Tensor

from sparseframe.errors import TensorError
from sparseframe.layers.convolution import packing
from sparseframe.layers.convolution.form import is_channels_last, memory_format, read_form
from sparseframe.layers.convolution.prepared import dense_weight, prepared

_NAME = "sparseframe::convolution"
torch.library.define(_NAME, "(Tensor x, Tensor? bias, Tensor[] weight, str form) -> Tensor")

convolution = torch.ops.sparseframe.convolution


def _fake(x: Tensor, bias: Tensor | None, weight: list[Tensor], form: str) -> Tensor:
    devices = {str(tensor.device) for tensor in (x, bias, *weight) if tensor is not None}
    if len(devices) > 1:
        raise TensorError(f"the input, weight and bias must be on one device, not on {' and '.join(sorted(devices))}")
    shape = read_form(form).output_shape(x.shape)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=memory_format(is_channels_last(x)))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, _, weight, form = inputs
    ctx.save_for_backward(x if weight[0].requires_grad else None, *weight)
    ctx.form = read_form(form)
    ctx.shape = x.shape


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    x, *weight = ctx.saved_tensors
    form = ctx.form
    settings = form.stride, form.padding, form.dilation, form.groups
    of_input = of_values = None
    if ctx.needs_input_grad[0]:
        function: Any = gradients.conv1d_input if len(form.kernel) == 1 else gradients.conv2d_input
        dense = dense_weight(weight, form)
        of_input = function(ctx.shape, dense, grad.to(dense.dtype), *settings).to(grad.dtype)
    if x is not None:
        function = gradients.conv1d_weight if len(form.kernel) == 1 else gradients.conv2d_weight
        of_values = packing.values_of(function(x, form.shape, grad, *settings), weight[:-1], form)
    of_bias = grad.sum((0, *range(2, grad.dim()))) if ctx.needs_input_grad[1] else None
    return of_input, of_bias, [of_values, *[None] * (len(weight) - 1)], None


torch.library.impl(_NAME, "default", lambda x, bias, weight, form: prepared(weight, form)(x, bias))
torch.library.register_fake(_NAME, _fake)
torch.library.register_autograd(_NAME, _backward, setup_context=_remember)
