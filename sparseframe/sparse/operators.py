"""The product with a packed weight, as torch operators and as a direct call.

Kernels do no bounds checks. Every way to one leads through `Checked`, which has seen the indices and looks at the
other tensors on each call.
"""

import functools
import os
import weakref
from collections.abc import Callable, Collection, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear as dense_linear

from sparseframe.errors import ConfigError, PluginError, TensorError, describe
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import LayoutHandler
from sparseframe.sparse.layout import Layout, PackedWeight

_address, _writes = Tensor.data_ptr, attrgetter("_version")


def find_layout(name: str) -> Layout:
    """The layout called `name` or "plugin:name"."""
    target = default_registry().get(LayoutHandler, name).bind()
    try:
        layout = target()
    except Exception as error:
        raise PluginError(f'the layout "{name}" is broken: {describe(error)}') from error
    if not isinstance(layout, Layout):
        raise PluginError(f'the target of the layout "{name}" must return a sparseframe.Layout')
    return layout


def check_packed(layout: Layout, packed: PackedWeight) -> None:
    """Raise `TensorError` unless `packed` is a sound weight in `layout`."""
    values = packed.values
    if min(packed.shape) < 1:
        raise TensorError(f"a sparse weight needs inputs and outputs, and this one has the shape {packed.shape}")
    if values.dim() != 1 or not values.is_floating_point() or values.layout != torch.strided:
        raise TensorError(f"values must be a dense 1-D float tensor, not {values.dtype} {list(values.shape)}")
    for name, index in packed.indices.items():
        if index.device != values.device or index.layout != torch.strided:
            raise TensorError(f"{name} must be a dense tensor on the device of the values, {values.device}")
    layout.check(packed)


def fingerprint(indices: Collection[Any]) -> list[int]:
    """Changes when one of the tensors is replaced, moved or written to."""
    try:
        return [*map(_address, indices), *map(_writes, indices)]
    except RuntimeError:  # tensors made in inference mode count no writes
        return [*map(_address, indices), *(-1 if index.is_inference() else index._version for index in indices)]


class Checked:
    """Indices that have passed their layout's check, and the kernel that was prepared for them."""

    def __init__(self, layout: str, packed: PackedWeight) -> None:
        self.layout = find_layout(layout)
        check_packed(self.layout, packed)
        self.fingerprint = fingerprint(packed.indices.values())
        self.outputs, self.inputs = packed.shape
        self.values_shape, self.bias_shape = packed.values.shape, torch.Size([self.outputs])
        self.indices = {name: index.detach() for name, index in packed.indices.items()}
        self.on_cpu = packed.values.is_cpu

    def packed(self, values: Tensor) -> PackedWeight:
        if values.shape != self.values_shape:
            raise TensorError(f"the indices place {self.values_shape[0]} values, not {list(values.shape)}")
        return PackedWeight(shape=(self.outputs, self.inputs), values=values, indices=self.indices)

    def places(self, values: Tensor) -> Tensor:
        """Each value's index in the flattened dense weight; for padding, one past its end."""
        rows, columns = self.layout.unpack(self.packed(values))
        padding = (rows >= self.outputs) | (columns >= self.inputs)
        return (rows * self.inputs + columns).masked_fill_(padding, self.outputs * self.inputs)

    def linear(self, x: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias`, outside autograd: by the kernel for float32 on the CPU, and else by plain torch."""
        if x.layout is not torch.strided:
            raise TensorError(f"a sparse layer takes dense input, not a tensor of layout {x.layout}")
        shape = [*x.shape]
        if not shape or shape[-1] != self.inputs:
            raise TensorError(f"the layer takes {self.inputs} input features, and the input has the shape {shape}")
        if bias is not None and bias.shape != self.bias_shape:
            raise TensorError(f"the layer has {self.outputs} outputs, and its bias has the shape {list(bias.shape)}")
        native = (
            x.dtype is values.dtype is torch.float32
            and x.is_cpu
            and values.is_cpu
            and self.on_cpu
            and values.shape == self.values_shape
            and (bias is None or (bias.dtype is torch.float32 and bias.is_cpu))
        )
        if not native or (forward := self._forward) is None:
            return self._plain_linear(x, values, bias)
        shape[-1] = self.outputs
        y = x.new_empty(*shape)
        if 0 not in shape:
            forward(x.contiguous(), values.contiguous(), self._no_bias if bias is None else bias.contiguous(), y)
        return y

    def _plain_linear(self, x: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
        for name, tensor in ("input", x), ("bias", bias):
            if tensor is not None and (tensor.dtype, tensor.device) != (values.dtype, values.device):
                raise TensorError(
                    f"the {name} is {tensor.dtype} on {tensor.device}, "
                    f"but the weight is {values.dtype} on {values.device}"
                )
        return dense_linear(x, scatter(values, self.places(values), self.outputs, self.inputs), bias)

    @functools.cached_property
    def _forward(self) -> Callable[[Tensor, Tensor, Tensor, Tensor], None] | None:
        choice = os.environ.get("SPARSEFRAME_KERNELS") or "numba"
        if choice not in ("numba", "torch"):
            raise ConfigError(f'SPARSEFRAME_KERNELS must be "numba" or "torch", not "{choice}"')
        sized_values = torch.zeros((), dtype=torch.float32, device="cpu").expand(self.values_shape)
        return self.layout.prepare_forward(self.packed(sized_values)) if choice == "numba" else None

    @functools.cached_property
    def _no_bias(self) -> Tensor:
        return torch.zeros(self.outputs, dtype=torch.float32, device="cpu")


def scatter(values: Tensor, places: Tensor, outputs: int, inputs: int) -> Tensor:
    """The dense weight. Gradients flow back to the values."""
    return values.new_zeros(outputs * inputs + 1).index_add(0, places, values)[:-1].view(outputs, inputs)


# Keyed by the identity of a weight's first index tensor, and dropped with that tensor.
_checked: dict[int, tuple[object, Checked]] = {}


def checked(values: Tensor, indices: Sequence[Tensor], names: str, layout: str, outputs: int, inputs: int) -> Checked:
    """Check a packed weight, or recall that it was. `names` are those of `indices`, separated by spaces."""
    if not indices or len(indices) != len(names.split()):
        raise TensorError(f'{len(indices)} index tensors do not go with the names "{names}"')
    key, state = id(indices[0]), (fingerprint(indices), [i.shape for i in indices], names, layout, outputs, inputs)
    known = _checked.get(key)
    if known is not None and known[0] == state and known[1].values_shape == values.shape:
        return known[1]
    named = dict(zip(names.split(), indices, strict=True))
    result = Checked(layout, PackedWeight(shape=(outputs, inputs), values=values, indices=named))
    if known is None:
        weakref.finalize(indices[0], _checked.pop, key, None)
    _checked[key] = state, result
    return result


# torch.library.custom_op would import the whole compiler on the first call, which takes seconds.
_WEIGHT = "Tensor values, Tensor[] indices, str names, str layout, int outputs, int inputs"
torch.library.define("sparseframe::linear", f"(Tensor x, Tensor? bias, {_WEIGHT}) -> Tensor")
torch.library.define("sparseframe::places", f"({_WEIGHT}) -> Tensor")


def _linear(x: Tensor, bias: Tensor | None, values: Tensor, *structure: Any) -> Tensor:
    return checked(values, *structure).linear(x, values, bias)


def _places(values: Tensor, *structure: Any) -> Tensor:
    return checked(values, *structure).places(values)


def _fake_linear(x: Tensor, bias: Tensor | None, values: Tensor, *structure: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], structure[-2])


def _fake_places(values: Tensor, *structure: Any) -> Tensor:
    return torch.empty_like(values, dtype=torch.int64)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, _, values, indices, *ctx.description = inputs
    ctx.save_for_backward(x, values, *indices)


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    x, values, *indices = ctx.saved_tensors
    outputs, inputs = ctx.description[-2:]
    places = torch.ops.sparseframe.places(values.detach(), indices, *ctx.description)
    rows = grad.reshape(-1, outputs)
    grad_x = grad @ scatter(values, places, outputs, inputs) if ctx.needs_input_grad[0] else None
    grad_bias = rows.sum(0) if ctx.needs_input_grad[1] else None
    grad_values = None
    if ctx.needs_input_grad[2]:
        grad_values = torch.nn.functional.pad((rows.T @ x.reshape(-1, inputs)).flatten(), (0, 1))[places]
    return grad_x, grad_bias, grad_values, [None] * len(indices), None, None, None, None


torch.library.impl("sparseframe::linear", "default", _linear)
torch.library.impl("sparseframe::places", "default", _places)
torch.library.register_fake("sparseframe::linear", _fake_linear)
torch.library.register_fake("sparseframe::places", _fake_places)
torch.library.register_autograd("sparseframe::linear", _linear_backward, setup_context=_remember)
