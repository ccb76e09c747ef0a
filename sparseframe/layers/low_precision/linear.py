"""The layers that `compress` swaps in at a low precision."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from sparseframe.errors import PatternError, TensorError, located
from sparseframe.host.specs import LayoutHandler
from sparseframe.layers.linear import CompressedLinear, ordinary, pattern_of, require_linear
from sparseframe.layers.low_precision import choice, operators, storage
from sparseframe.layers.low_precision.choice import Option, RoundedWeight
from sparseframe.layers.low_precision.dense import DenseLayout
from sparseframe.layers.low_precision.portable import PortableLinear
from sparseframe.layers.low_precision.prepared import Prepared, prepared, read_form, watch_whole
from sparseframe.layers.precision import Precision, dequantized, round_inputs
from sparseframe.layers.sparse.linear import SparseLinear
from sparseframe.model import layers
from sparseframe.model.compressed import CompressedLayer, all_filters, as_dense_layer, filtered
from sparseframe.model.input_filters import on_nested
from sparseframe.model.packed import StoredWeight, fingerprint
from sparseframe.torch_private import is_transformed, is_watched


class LowPrecisionLinear(CompressedLinear):
    """A linear layer with frozen low-precision weights. It takes and returns the dtype that the dense one did.

    `values`, `scales` and the indices are buffers, in the order of the kernel that was chosen for this machine.
    """

    format = "core:low_precision"
    _referenced: ClassVar = {"layout": LayoutHandler}

    def __init__(self, linear: Any, weight: RoundedWeight, option: Option, dtype: torch.dtype) -> None:
        """It takes over the bias and the filters of `linear`, which may be compressed itself."""
        form, tensors = option.packed(weight.scales)
        CompressedLinear.__init__(self, form.shape, linear.bias, layers.is_transposed(as_dense_layer(linear)))
        del self.values  # which is a buffer here
        self.precision = form.precision
        self.is_pruned = weight.was_pruned
        self._asked = weight.layout, weight.rows
        self._form = form.text()
        self._kernel = form.kernel
        self._keys = ("values", "scales", *form.indices)
        self.dense_loses = "int8 inputs" if form.precision.activations else None
        with torch.inference_mode(False):
            for key, tensor in zip(self._keys, tensors, strict=True):
                self.register_buffer(key, ordinary(tensor))
            self.register_buffer("_float", weight.scales.new_empty(0, dtype=dtype), persistent=False)
        self._set_seal()
        self._prepare()
        filtered(self.train(linear.training), all_filters(linear))

    @property
    def layout(self) -> str:
        """The kernel's name, such as "quads" or "dense"."""
        return self._kernel

    @property
    def scales(self) -> Tensor:
        """Outputs by groups. A write to them takes effect, also through `.data` or NumPy."""
        scales: Tensor = self.__getattr__("scales")  # type: ignore[assignment]
        if not is_compiling():
            watch_whole(scales)
        return scales

    def forward(self, input: Tensor) -> Tensor:
        """`input @ weight.T + bias`, for input of any rank and strides."""
        if is_compiling() or type(input) is not Tensor or input.is_nested or is_watched():
            return self._forward_in_graph(input)
        buffers: Any = self._buffers
        bias: Any = self._parameters.get("bias", self)  # which is absent if a parametrization has taken it over
        if (
            bias is self
            or input.dtype is not buffers["_float"].dtype
            or (torch.is_grad_enabled() and (input.requires_grad or (bias is not None and bias.requires_grad)))
        ):
            return self._forward_in_graph(input)
        known = self._prepared
        if (
            known is None
            or self._seen != fingerprint(buffers.values())
            or known.scales_changed()
            or self._is_written_unseen()
        ):
            if self.values.is_meta:
                return self._forward_in_graph(input)
            known = self._prepare()
        return known.linear(input, bias)  # type: ignore[no-any-return]

    def rounded(self) -> RoundedWeight:
        """The weight, whatever its kernel."""
        known = self._prepare()
        return RoundedWeight(known.codes(), known.scales, self.precision, self.is_pruned, *self._asked)

    @property
    def has_rows(self) -> bool:
        """Whether `weight_rows` works."""
        return read_form(self._form).layout is None

    def weight_rows(self, outputs: Tensor) -> Tensor:
        """Those rows of the float32 weight, as an embedding gives them."""
        if is_compiling() or type(outputs) is not Tensor or is_watched() or self.values.is_meta:
            return operators.rows(outputs, self._tensors(), self._form)  # type: ignore[no-any-return]
        is_known = self._prepared is not None and self._seen == fingerprint(self._buffers.values())
        return (self._prepared if is_known else self._prepare()).rows(outputs)

    def for_onnx(self) -> nn.Module:
        if not self.precision.is_integer:
            return self.to_dense()
        weight = self.rounded()
        layer = PortableLinear(weight.codes.to_dense(), weight.scales, self.bias, self.precision)
        return filtered(layer, all_filters(self))

    @classmethod
    def build(cls, module: Any, **options: Any) -> CompressedLayer:
        if not layers.is_plain_linear(module):
            raise PatternError(f"there is no low-precision {type(module).__name__}")
        weight = RoundedWeight.of(layers.matrix(module).detach(), Precision(weights="int8"))
        return low_precision_stand_in(module, weight, _fastest(module, weight), module.weight.dtype)

    def encode(self) -> StoredWeight:
        return storage.encode(self.rounded(), self.transposed, self._float.dtype)

    @classmethod
    def decode(cls, stored: StoredWeight) -> Tensor:
        weight, settings = storage.decode(stored)
        matrix = dequantized(weight.codes.to_dense(), weight.scales, weight.precision)
        return settings.dense(matrix.to(getattr(torch, settings.dtype)), stored.shape)

    @classmethod
    def restore(cls, module: nn.Module, stored: StoredWeight) -> CompressedLayer:
        """The kernel is chosen anew, for this machine."""
        weight, settings = storage.decode(stored)
        require_linear(module, settings.transposed)
        return low_precision_stand_in(module, weight, _fastest(module, weight), getattr(torch, settings.dtype))

    def _describe(self, matrix: Tensor) -> str:
        pattern = pattern_of(matrix) if isinstance(self, SparseLinear) else "dense"
        return f"{pattern}, {self.precision.weights}" + " with int8 inputs" * bool(self.precision.activations)

    def _dequantizes(self, rows: int) -> bool:
        """Whether a call with so many rows dequantizes the whole weight, and then works as a float32 layer does."""
        layout = self._prepare().layout
        return isinstance(layout, DenseLayout) and layout.dequantizes(rows, self.in_features)

    def _forward_in_graph(self, x: Tensor) -> Tensor:
        if isinstance(x, Tensor) and x.is_nested:
            return on_nested(self.forward, x)
        device = self._float.device.type
        if device != "meta" and torch.is_autocast_enabled(device) and self._float.dtype != torch.float64:
            with torch.autocast(device, enabled=False):
                return self._matmul(x).to(torch.get_autocast_dtype(device))
        if isinstance(x, Tensor) and x.dtype != self._float.dtype:
            raise TensorError(f"the input is {x.dtype}, but the layer takes {self._float.dtype}")
        return self._matmul(x)

    def _matmul(self, x: Tensor) -> Tensor:
        self._check_seal()
        if not is_transformed():
            return operators.linear(x, self.bias, self._tensors(), self._form)  # type: ignore[no-any-return]
        wide = x.float()
        if self.precision.activations:
            wide = torch.mul(*round_inputs(wide.detach())) + (wide - wide.detach())
        bias = None if self.bias is None else self.bias.float()
        return nn.functional.linear(wide, operators.matrix(self._tensors(), self._form), bias).to(x.dtype)

    def _tensors(self) -> list[Tensor]:
        return [self._buffers[key] for key in self._keys]  # type: ignore[misc]

    def _prepare(self) -> Prepared:
        self._check_seal()
        self._prepared = known = prepared(self._tensors(), self._form)
        self._seen = fingerprint(self._buffers.values())
        return known

    def _rescale(self, factor: float) -> None:
        key = "scales" if self.precision.is_integer else "values"
        with torch.inference_mode(False):
            self._buffers[key] = self._tensors()[self._keys.index(key)] * factor

    def _non_zeros(self) -> int:
        return self.rounded().count() if self.precision.weights == "int4" else super()._non_zeros()

    def _like(self) -> Tensor:
        return self._float

    def _values_of(self, matrix: Tensor) -> Tensor | None:
        return self.values if torch.equal(matrix, self._matrix()) else None

    def _matrix(self) -> Tensor:
        self._check_seal()
        return operators.matrix(self._tensors(), self._form).to(self._float.dtype)  # type: ignore[no-any-return]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A change of dtype is one of the inputs and outputs. It leaves the weight as it is."""
        before = self._tensors()
        CompressedLinear._apply(self, fn, recurse)
        for key, old, new in zip(self._keys, before, self._tensors(), strict=True):
            self._buffers[key] = new if new.dtype == old.dtype else old.to(new.device)
        return self

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Check the incoming weight whole, then take it: it may store another count of values."""
        self._refuse_averaged(state_dict, prefix)
        if any(prefix + key in state_dict for key in self._keys):
            with torch.inference_mode(False), located(f"{prefix}values"):
                incoming = [
                    state_dict.get(prefix + key, own) for key, own in zip(self._keys, self._tensors(), strict=True)
                ]
                device = (incoming[0] if self.values.is_meta else self.values).device
                incoming = [tensor.detach().to(device, copy=True) for tensor in incoming]
                prepared(incoming, self._form)
            self._buffers.update(zip(self._keys, incoming, strict=True), _float=self._float.new_empty(0, device=device))
        CompressedLinear._load_from_state_dict(self, state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.precision}"


class LowPrecisionSparseLinear(LowPrecisionLinear, SparseLinear):
    """One on a sparse kernel."""

    def to_sparse(self, layout: torch.layout | None = None) -> Tensor:
        return SparseLinear.from_sparse(self._matrix().to_sparse(), layout="layouts:csr").to_sparse(layout)


def low_precision_stand_in(
    linear: Any, weight: RoundedWeight, option: Option, dtype: torch.dtype
) -> LowPrecisionLinear:
    return (LowPrecisionSparseLinear if option.is_sparse else LowPrecisionLinear)(linear, weight, option, dtype)


def input_sparsity(linear: nn.Module) -> float:
    """That which the layer's filters aim for."""
    inputs = layers.matrix(as_dense_layer(linear)).shape[1]
    return max((each.sparsity(inputs) for each in all_filters(linear)), default=0)


def _fastest(linear: nn.Module, weight: RoundedWeight) -> Option:
    return choice.options(weight, input_sparsity(linear))[0]
