"""The matmuls with a packed weight, as torch operators.

The derivative of each of the three single matmuls is made of the other two, so gradients of any order stay sparse.
"""

from typing import Any

import torch
from torch import Tensor

from sparseframe.layers.linear import empty_output
from sparseframe.layers.sparse.checked import checked
from sparseframe.layers.sparse.fallbacks import is_for_tensor_cores

# torch.library.custom_op would import the whole compiler on the first call, which takes seconds.
_WEIGHT = "Tensor values, Tensor[] indices, str names, str layout, int outputs, int inputs"
torch.library.define("sparseframe::linear", f"(Tensor x, Tensor? bias, {_WEIGHT}) -> Tensor")
torch.library.define("sparseframe::input_gradient", f"(Tensor grad, {_WEIGHT}) -> Tensor")
torch.library.define("sparseframe::value_gradient", f"(Tensor grad, Tensor x, {_WEIGHT}) -> Tensor")
torch.library.define("sparseframe::gradients", f"(Tensor grad, Tensor x, {_WEIGHT}) -> (Tensor, Tensor)")
torch.library.define("sparseframe::places", f"({_WEIGHT}) -> Tensor")
_ops = torch.ops.sparseframe


def linear(x: Tensor, bias: Tensor | None, values: Tensor, *structure: Any) -> Tensor:
    """`x @ weight.T + bias`, with autograd. Under autocast it computes in float32, and then rounds.

    For sparse tensor cores the operator gets the layer's own values, by which it knows their packed copy.
    """
    device = values.device.type
    if device == "meta" or not torch.is_autocast_enabled(device) or values.dtype == torch.float64:
        return _ops.linear(x, bias, values, *structure)  # type: ignore[no-any-return]
    dtype = torch.get_autocast_dtype(device)
    is_direct = not torch.is_grad_enabled() and is_for_tensor_cores(values, structure[-2:])
    with torch.autocast(device, enabled=False):
        operands = (
            t.to(dtype if is_direct else torch.float32) if t is not None and t.is_floating_point() else t
            for t in (x, bias)
        )
        return _ops.linear(*operands, values if is_direct else values.float(), *structure).to(dtype)  # type: ignore[no-any-return]


def flat_indices(values: Tensor, *structure: Any) -> Tensor:
    """Each value's index in the flattened dense weight; for padding, one past its end."""
    return _ops.places(values.detach(), *structure)  # type: ignore[no-any-return]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, indices = inputs[:-4]
    ctx.description = inputs[-4:]
    ctx.count = len(tensors)
    ctx.save_for_backward(*tensors, *indices)


def _remember_without_bias(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _remember(ctx, (inputs[0], *inputs[2:]), output)
    ctx.set_materialize_grads(False)  # gradcheck cannot compare a sparse gradient of zeros with zero


def _recall(ctx: Any) -> tuple[tuple[Tensor, ...], tuple[Any, ...], tuple[Any, ...]]:
    """The saved operands, the weight's structure, and the absent gradients of that structure."""
    saved = ctx.saved_tensors
    indices = list(saved[ctx.count :])
    return saved[: ctx.count], (indices, *ctx.description), ([None] * len(indices), None, None, None, None)


def _linear_backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
    (x, values), structure, rest = _recall(ctx)
    needs = ctx.needs_input_grad
    if grad is None:
        return None, None, None, *rest
    grad = grad.contiguous()
    if needs[0] and needs[2] and not torch.is_grad_enabled():  # nothing will differentiate these
        of_input, of_values = _ops.gradients(grad, x, values, *structure)
    else:
        of_input = _ops.input_gradient(grad, values, *structure) if needs[0] else None
        of_values = _ops.value_gradient(grad, x, values.detach(), *structure) if needs[2] else None
    return of_input, grad.reshape(-1, grad.shape[-1]).sum(0) if needs[1] else None, of_values, *rest


def _input_gradient_backward(ctx: Any, outer: Tensor) -> tuple[Any, ...]:
    (grad, values), structure, rest = _recall(ctx)
    needs = ctx.needs_input_grad
    return (
        _ops.linear(outer, None, values, *structure) if needs[0] else None,
        _ops.value_gradient(grad, outer, values.detach(), *structure) if needs[1] else None,
        *rest,
    )


def _value_gradient_backward(ctx: Any, outer: Tensor) -> tuple[Any, ...]:
    (grad, x, _), structure, rest = _recall(ctx)
    needs = ctx.needs_input_grad
    return (
        _ops.linear(x, None, outer, *structure) if needs[0] else None,
        _ops.input_gradient(grad, outer, *structure) if needs[1] else None,
        None,
        *rest,
    )


def _fake_linear(x: Tensor, bias: Tensor | None, values: Tensor, indices: list[Tensor], *structure: Any) -> Tensor:
    return empty_output(x, bias, [values, *indices], *structure[-2:])


def _register(name: str, real: Any, fake: Any, backward: Any = None, remember: Any = _remember) -> None:
    torch.library.impl(f"sparseframe::{name}", "default", real)
    torch.library.register_fake(f"sparseframe::{name}", fake)
    if backward is not None:
        torch.library.register_autograd(f"sparseframe::{name}", backward, setup_context=remember)


_register(
    "linear",
    lambda x, bias, values, *structure: checked(values, *structure).linear(x, values, bias),
    _fake_linear,
    _linear_backward,
    _remember_without_bias,
)
_register(
    "input_gradient",
    lambda grad, values, *structure: checked(values, *structure).input_gradient(grad, values),
    lambda grad, values, *structure: grad.new_empty(*grad.shape[:-1], structure[-1]),
    _input_gradient_backward,
)
_register(
    "value_gradient",
    lambda grad, x, values, *structure: checked(values, *structure).value_gradient(grad, x, values),
    lambda grad, x, values, *structure: values.new_empty(values.shape),
    _value_gradient_backward,
)
_register(
    "gradients",
    lambda grad, x, values, *structure: checked(values, *structure).gradients(grad, x, values),
    lambda grad, x, values, *structure: (x.new_empty(x.shape), values.new_empty(values.shape)),
)
_register(
    "places",
    lambda values, *structure: checked(values, *structure).flat_indices(values),
    lambda values, *structure: values.new_empty(values.shape, dtype=torch.int64),
)
