"""Indices that have been checked, and the matmuls with them.

Kernels do no bounds checks. Every way to one leads through `Checked`, which has seen the indices and looks at the
other tensors on each call.
"""

import functools
import hashlib
import weakref
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from sparseframe.errors import ConfigError, PluginError, TensorError, describe
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import LayoutHandler
from sparseframe.host.switches import uses_kernels
from sparseframe.layers.linear import require_fit, result_form
from sparseframe.layers.precision import Precision
from sparseframe.layers.sparse.fallbacks import PlainMatmuls, SemiStructured, is_for_tensor_cores
from sparseframe.layers.sparse.layout import Gradients, Layout, PackedWeight
from sparseframe.model.packed import fingerprint
from sparseframe.torch_private import allocate, reshaped

_HALVES = torch.float16, torch.bfloat16


def find_layout(name: str) -> Layout:
    """The layout called `name` or "plugin:name"."""
    if not isinstance(name, str):
        raise ConfigError(f'expected the name of a layout, such as "csr" or "bsr", not {name!r:.80}')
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


class Checked:
    """Indices that have passed their layout's check, and the kernels that were prepared for them."""

    def __init__(self, layout: str, packed: PackedWeight) -> None:
        self.layout = find_layout(layout)
        check_packed(self.layout, packed)
        self.fingerprint = fingerprint(packed.indices.values())
        self.outputs, self.inputs = packed.shape
        self.values_shape = packed.values.shape
        self.bias_shape = torch.Size([self.outputs])
        self.indices = {name: index.detach() for name, index in packed.indices.items()}
        self.on_cpu = packed.values.is_cpu
        self.device = packed.values.device
        self._digest: bytes | None = None
        self._semi_structured = SemiStructured()

    def still_holds(self, indices: Sequence[Tensor]) -> bool:
        """DDP writes the same indices anew before each forward pass, which must not cost what training has prepared."""
        latest = fingerprint(indices)
        if latest != self.fingerprint and self._digest is not None and self._digest == _digest(indices):
            self.fingerprint = latest
        return latest == self.fingerprint

    def packed(self, values: Tensor) -> PackedWeight:
        if values.shape != self.values_shape:
            raise TensorError(f"the indices are for {self.values_shape[0]} values, not {list(values.shape)}")
        return PackedWeight(shape=(self.outputs, self.inputs), values=values, indices=self.indices)

    def flat_indices(self, values: Tensor) -> Tensor:
        """Each value's index in the flattened dense weight; for padding, one past its end."""
        rows, columns = self.layout.unpack(self.packed(values))
        padding = (rows >= self.outputs) | (columns >= self.inputs)
        return (rows * self.inputs + columns).masked_fill_(padding, self.outputs * self.inputs)

    def linear(self, x: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias`, outside autograd. Kernels serve the CPU up to float32, and plain torch the rest."""
        shape = x.shape
        fits = x.layout is torch.strided and shape and shape[-1] == self.inputs
        if not fits or (bias is not None and bias.shape != self.bias_shape):
            require_fit(x, bias, self.outputs, self.inputs)
        native = (
            x.dtype is values.dtype is torch.float32
            and x.is_cpu
            and values.is_cpu
            and self.on_cpu
            and values.shape == self.values_shape
            and (bias is None or (bias.dtype is torch.float32 and bias.is_cpu))
        )
        if not native or (forward := self._forward) is None:
            return reshaped(self._other_linear(x, values, bias), [*shape[:-1], self.outputs])
        y = allocate(*result_form(shape, self.outputs))
        if 0 not in shape:
            forward(x.contiguous(), values.contiguous(), self._no_bias if bias is None else bias.contiguous(), y)
        return y

    def input_gradient(self, grad: Tensor, values: Tensor) -> Tensor:
        """`grad @ weight`."""
        self._check_alike(values, gradient=grad)
        if grad.dtype in _HALVES:
            return self.input_gradient(grad.float(), values.float()).to(grad.dtype)
        rows = _rows(grad, self.outputs)
        shape = (*grad.shape[:-1], self.inputs)
        kernels = self._backward_for(rows)
        if kernels is None:
            return reshaped(self._plain.multiply(rows, values, transposed=True), shape)
        kernels.of_input(rows, values.contiguous(), result := grad.new_empty(shape))
        return result

    def value_gradient(self, grad: Tensor, x: Tensor, values: Tensor) -> Tensor:
        """The entries of `grad.T @ x` at the stored positions. Of `values`, only the shape and kind are used."""
        self._check_alike(values, gradient=grad, input=x)
        self._semi_structured.note_training()
        if grad.shape[:-1] != x.shape[:-1]:
            raise TensorError(f"a gradient of shape {list(grad.shape)} does not go with an input of {list(x.shape)}")
        if grad.dtype in _HALVES:
            return self.value_gradient(grad.float(), x.float(), values.float()).to(grad.dtype)
        grad = _rows(grad, self.outputs)
        x = _rows(x, self.inputs)
        kernels = self._backward_for(x)
        if kernels is None:
            return self._plain.sample(grad, x)
        result = x.new_empty(self.values_shape)
        kernels.of_values(grad, x, result)
        return result

    def gradients(self, grad: Tensor, x: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """`input_gradient` and `value_gradient`, in one pass where the layout can."""
        self._check_alike(values, gradient=grad, input=x)
        self._semi_structured.note_training()
        if grad.dtype in _HALVES:
            of_input, of_values = self.gradients(grad.float(), x.float(), values.float())
            return of_input.to(grad.dtype), of_values.to(grad.dtype)
        rows = _rows(grad, self.outputs)
        if grad.shape[:-1] != x.shape[:-1] or (kernels := self._backward_for(rows)) is None:
            return self.input_gradient(grad, values), self.value_gradient(grad, x, values)
        results = x.new_empty(x.shape), x.new_empty(self.values_shape)
        kernels.of_both(rows, _rows(x, self.inputs), values.contiguous(), *results)
        return results

    def _other_linear(self, x: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
        rows = _rows(x, self.inputs)
        shape = (self.outputs, self.inputs)
        if x.dtype in _HALVES and is_for_tensor_cores(values, shape):  # under autocast, the values may be wider
            self._check_alike(values.new_empty((), dtype=x.dtype).expand(values.shape), input=x, bias=bias)
            weight = self._semi_structured.weight(
                values, x.dtype, lambda: scatter(values, self.flat_indices(values), *shape)
            )
            if weight is not None and len(rows):
                return torch.nn.functional.linear(rows, weight, bias).contiguous()
            values = values.to(x.dtype)
        self._check_alike(values, input=x, bias=bias)
        if x.dtype is torch.bfloat16 and self.on_cpu and len(rows) and (forward := self._bfloat16_forward) is not None:
            y = rows.new_empty(len(rows), self.outputs, dtype=torch.float32)
            forward(rows.float(), values.contiguous(), self._no_bias if bias is None else bias.float().contiguous(), y)
            return y.bfloat16()
        if x.dtype in _HALVES:
            return self.linear(rows.float(), values.float(), None if bias is None else bias.float()).to(x.dtype)
        y = self._plain.multiply(rows, values, transposed=False)
        return y if bias is None else y.add_(bias)

    def _check_alike(self, values: Tensor, **others: Tensor | None) -> None:
        self.packed(values)
        if values.device != self.device:
            raise TensorError(f"the values are on {values.device}, and their indices on {self.device}")
        for name, tensor in others.items():
            if tensor is not None and (tensor.dtype, tensor.device) != (values.dtype, values.device):
                raise TensorError(
                    f"the {name} is {tensor.dtype} on {tensor.device}, "
                    f"but the weight is {values.dtype} on {values.device}"
                )

    def _backward_for(self, rows: Tensor) -> Gradients | None:
        return self._backward if self.on_cpu and rows.dtype is torch.float32 and len(rows) else None

    @functools.cached_property
    def _forward(self) -> Callable[[Tensor, Tensor, Tensor, Tensor], None] | None:
        return self.layout.prepare_forward(self._sized()) if uses_kernels() else None

    @functools.cached_property
    def _bfloat16_forward(self) -> Callable[[Tensor, Tensor, Tensor, Tensor], None] | None:
        alike = [
            each for each in self.layout.narrow(Precision(weights="bfloat16")) if isinstance(each, type(self.layout))
        ]
        if not alike or not uses_kernels():
            return None
        return alike[0].prepare_narrow(self._sized(), self._no_bias.new_empty(self.outputs, 0))

    @functools.cached_property
    def _backward(self) -> Gradients | None:
        self._digest = _digest(self.indices.values())
        return self.layout.prepare_backward(self._sized()) if uses_kernels() else None

    @functools.cached_property
    def _plain(self) -> PlainMatmuls:
        return PlainMatmuls(*self.layout.unpack(self._sized()), (self.outputs, self.inputs))

    @functools.cached_property
    def _no_bias(self) -> Tensor:
        return torch.zeros(self.outputs, dtype=torch.float32, device="cpu")

    def _sized(self) -> PackedWeight:
        return self.packed(torch.zeros((), dtype=torch.float32, device=self.device).expand(self.values_shape))


def scatter(values: Tensor, flat_indices: Tensor, outputs: int, inputs: int) -> Tensor:
    """The dense weight. Gradients flow back to the values."""
    return values.new_zeros(outputs * inputs + 1).index_add(0, flat_indices, values)[:-1].view(outputs, inputs)


# Keyed by the identity of a weight's first index tensor, and dropped with that tensor.
_checked: dict[int, tuple[object, Checked]] = {}


def checked(values: Tensor, indices: Sequence[Tensor], names: str, layout: str, outputs: int, inputs: int) -> Checked:
    """Check a packed weight, or recall that it was. `names` are those of `indices`, separated by spaces."""
    if not indices or len(indices) != len(names.split()):
        raise TensorError(f'{len(indices)} index tensors do not go with the names "{names}"')
    key = id(indices[0])
    state = (
        [(i.data_ptr(), i.shape, i.stride(), i.dtype) for i in indices],
        values.shape,
        names,
        layout,
        outputs,
        inputs,
    )
    known = _checked.get(key)
    if known is not None and known[0] == state and known[1].still_holds(indices):
        return known[1]
    named = dict(zip(names.split(), indices, strict=True))
    result = Checked(layout, PackedWeight(shape=(outputs, inputs), values=values, indices=named))
    if known is None:
        weakref.finalize(indices[0], _checked.pop, key, None)
    _checked[key] = state, result
    return result


def _digest(indices: Collection[Tensor]) -> bytes:
    return b"".join(hashlib.sha1(index.contiguous().numpy().data, usedforsecurity=False).digest() for index in indices)


def _rows(tensor: Tensor, features: int) -> Tensor:
    if tensor.layout is not torch.strided or tensor.shape[-1:] != (features,):
        raise TensorError(f"expected a dense tensor with {features} features, not one of shape {list(tensor.shape)}")
    return tensor.reshape(-1, features).contiguous()
