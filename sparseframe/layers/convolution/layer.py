"""The layer that `compress` swaps in for a convolution."""

import math
from collections.abc import Callable
from typing import Any, Self

import attrs
import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from sparseframe.errors import CheckpointError, PatternError, TensorError, located
from sparseframe.host.records import build
from sparseframe.layers import encoding
from sparseframe.layers.convolution import operators, packing
from sparseframe.layers.convolution.form import Form
from sparseframe.layers.convolution.portable import PortableConvolution
from sparseframe.layers.convolution.prepared import Prepared, dense_weight, plainly, prepared
from sparseframe.layers.linear import ordinary
from sparseframe.layers.low_precision import storage
from sparseframe.layers.low_precision.choice import RoundedWeight
from sparseframe.layers.precision import Precision, dequantized
from sparseframe.model.axes import Axes
from sparseframe.model.compressed import CompressedLayer, all_filters, filtered
from sparseframe.model.layers import dtype_name
from sparseframe.model.packed import StoredWeight
from sparseframe.model.recognition import recognize
from sparseframe.model.selection import is_pruned
from sparseframe.torch_private import is_transformed, is_watched

_KINDS = nn.Conv1d, nn.Conv2d

_MOST_INTEGER_INPUTS = 2**17  # of an output, whose sum then fits 32 bits
_SETTINGS: tuple[str, ...] = (
    "in_channels",
    "out_channels",
    "kernel_size",
    "stride",
    "padding",
    "dilation",
    "groups",
    "padding_mode",
)
_SETTINGS += "output_padding", "transposed"
_KEYS = *packing.Packed._fields, "scales"


class CompressedConvolution(CompressedLayer):
    """A Conv1d or Conv2d that holds only what its kernel reads. Float `values` can be trained, and their zeros stay."""

    format = "core:convolution"
    values: Tensor
    scales: Tensor

    def __init__(self, module: Any, weight: Tensor | RoundedWeight, dtype: torch.dtype) -> None:
        """`module` is dense, and gives all but the weight. A rounded one is flattened from axis 1."""
        super().__init__(module)
        vars(self).update({name: getattr(module, name) for name in _SETTINGS})
        if isinstance(weight, RoundedWeight):
            self.precision: Precision | None = weight.precision
            self.is_pruned = weight.was_pruned
            values, scales = weight.codes.to_dense().view(self._shape), weight.scales.flatten()
        else:
            self.precision = None
            self.is_pruned = is_pruned(weight)
            values, scales = weight.detach(), weight.new_empty(0, dtype=torch.float32)
        self.dense_loses = "int8 inputs" if self.precision and self.precision.activations else None

        margins = _margins(module)
        is_even = module.padding_mode == "zeros" and all(before == after for before, after in margins)
        self._margins = () if is_even else tuple(side for pair in reversed(margins) for side in pair)
        form = form_of(module, self.precision, [before * is_even for before, _ in margins])
        if form.layout != "depthwise":
            form = attrs.evolve(form, layout=packing.fastest_layout(values.cpu(), form))
        self._form = form
        self._text = form.text()
        with torch.inference_mode(False):
            self._buffers["_float"] = scales.new_empty(0, dtype=dtype)
            for key, tensor in zip(_KEYS, (*packing.pack(values.cpu(), form), scales), strict=True):
                tensor = ordinary(tensor.to(values.device))
                if key == "values" and self.precision is None:
                    self.register_parameter(key, nn.Parameter(tensor, module.weight.requires_grad))
                else:
                    self.register_buffer(key, tensor)
        self._set_seal()

    @property
    def layout(self) -> str:
        """The kernel's name: "shared", "scattered" or "depthwise"."""
        return self._form.layout

    def forward(self, input: Tensor) -> Tensor:
        """As the dense layer's. The output has the input's memory format."""
        if input.dim() == len(self._shape) - 1:
            return self.forward(input[None])[0]
        x = self.padded(input)
        dtype, device = self._like().dtype, self._like().device.type
        if device != "meta" and torch.is_autocast_enabled(device) and dtype != torch.float64:
            with torch.autocast(device, enabled=False):
                return self._convolved(x.to(dtype)).to(torch.get_autocast_dtype(device))
        if x.dtype != dtype:
            raise TensorError(f"the input is {x.dtype}, but the layer takes {dtype}")
        return self._convolved(x)

    def padded(self, x: Tensor) -> Tensor:
        """With the padding that the kernel does not do itself."""
        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        return nn.functional.pad(x, self._margins, mode) if self._margins else x  # type: ignore[arg-type]

    def prepared(self) -> Prepared:
        self._check_seal()
        return prepared(self._tensors(), self._text)

    def rounded(self) -> RoundedWeight:
        """For a layer with a precision."""
        assert self.precision is not None
        codes = packing.unpack(self.prepared().packed, self._form).flatten(1)
        return RoundedWeight(
            codes, self.scales.view(len(codes), int(self.precision.is_integer)), self.precision, self.is_pruned
        )

    def values_of(self, weight: Tensor) -> Tensor:
        """For a float layer: the `values` that have a dense weight's entries, where it has any."""
        return packing.values_of(weight, self.prepared().packed, self._form)

    def describe(self) -> str:
        with torch.no_grad():
            return self._describe(packing.unpack(self.prepared().packed, self._form))

    def _describe(self, weight: Tensor) -> str:
        """`describe`, by the zeros of a dense weight. Rounding may have made more."""
        pattern = recognize(weight.bool().cpu(), Axes(groups=self._form.groups)) if self.is_pruned else "dense"
        kind = dtype_name(self.values.dtype)
        return f"{pattern}, {kind}" + " with int8 inputs" * self._form.is_integer

    def for_onnx(self) -> nn.Module:
        if self.precision is None or not self.precision.is_integer:
            return self.to_dense()
        return filtered(PortableConvolution(self._shell(), self.rounded(), self.bias), all_filters(self))

    @classmethod
    def build(cls, module: Any, **options: Any) -> CompressedLayer:
        require_convolution(module)
        return cls(module, module.weight, module.weight.dtype)

    def encode(self) -> StoredWeight:
        if self.precision is not None:
            return storage.encode(self.rounded(), False, self._float.dtype)
        weight = self._own_dense_weight()
        return encoding.encode_dense(weight, weight != 0, False)

    @classmethod
    def decode(cls, stored: StoredWeight) -> Tensor:
        weight, dtype = _decoded(stored)
        if isinstance(weight, RoundedWeight):
            weight = dequantized(weight.codes.to_dense(), weight.scales, weight.precision)
        return weight.to(dtype).view(stored.shape)

    @classmethod
    def restore(cls, module: nn.Module, stored: StoredWeight) -> CompressedLayer:
        require_convolution(module)
        weight, dtype = _decoded(stored)
        if isinstance(weight, RoundedWeight) and (reason := precision_obstacle(module, weight.precision)):
            raise CheckpointError(f"it cannot have {weight.precision}: {reason}")
        return cls(module, weight, dtype)

    def extra_repr(self) -> str:
        return f"{self._shell().extra_repr().removesuffix(', bias=False')}, {self.layout}, {self.precision or 'floats'}"

    def _convolved(self, x: Tensor) -> Tensor:
        self._check_seal()
        tensors = self._tensors()
        if is_transformed():
            return plainly(x, self.bias, tensors, self._form)
        needs_graph = torch.is_grad_enabled() or is_compiling() or type(x) is not Tensor or is_watched()
        if needs_graph or x.is_meta or self.values.is_meta:
            return operators.convolution(x, self.bias, tensors, self._text)  # type: ignore[no-any-return]
        return prepared(tensors, self._text)(x, self.bias)

    def _tensors(self) -> list[Tensor]:
        return [getattr(self, key) for key in _KEYS]

    def _like(self) -> Tensor:
        return self.values if self.precision is None else self._float

    def _dense_weight(self) -> Tensor:
        self._check_seal()
        return dense_weight(self._tensors(), self._form).to(self._like().dtype)

    def _non_zeros(self) -> int:
        return int(self.values.count_nonzero())

    def _state_for(self, weight: Tensor) -> dict[str, Tensor] | None:
        if self.precision is not None:
            return super()._state_for(weight)
        values = self.values_of(weight)
        fits = torch.equal(packing.unpack([values, *self._tensors()[1:-1]], self._form), weight)
        return {"values": values} if fits else None

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        """Check the incoming weight whole, then take it: it may have other zeros, and so another layout."""
        self._refuse_averaged(state_dict, prefix)
        if any(prefix + key in state_dict for key in _KEYS):
            own = dict(zip(_KEYS, self._tensors(), strict=True))
            with torch.inference_mode(False), located(f"{prefix}values"):
                incoming = [state_dict.get(prefix + key, tensor).detach() for key, tensor in own.items()]
                device = (incoming[0] if self.values.is_meta else self.values).device
                incoming = [tensor.to(device, copy=True) for tensor in incoming]
                form = self._form
                if form.layout != "depthwise":
                    is_shared = len(incoming[3]) == packing.SLICES["shared"] * len(incoming[2])
                    form = attrs.evolve(form, layout="shared" if is_shared else "scattered")
                Prepared(incoming, form)
                self._form, self._text = form, form.text()
                for key, tensor in zip(_KEYS, incoming, strict=True):
                    if key in self._buffers:
                        self._buffers[key] = tensor
                    elif tensor.shape != own[key].shape:
                        self.values = nn.Parameter(tensor.to(own[key].dtype), own[key].requires_grad)
                self._buffers["_float"] = self._float.new_empty(0, device=device)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A change of dtype leaves a rounded weight as it is."""
        before = {key: self._buffers[key] for key in _KEYS if key in self._buffers}
        super()._apply(fn, recurse)
        for key, old in before.items():
            new: Any = self._buffers[key]
            self._buffers[key] = new if new.dtype == old.dtype else old.to(new.device)  # type: ignore[union-attr]
        return self


def form_of(module: Any, precision: Precision | None, padding: list[int]) -> Form:
    shape = tuple(module.weight.shape)
    return Form(
        shape=shape,
        stride=tuple(module.stride),
        padding=tuple(padding),
        dilation=tuple(module.dilation),
        groups=module.groups,
        precision=precision,
        layout="depthwise" if is_depthwise(module) else "shared",
    )


def is_depthwise(module: Any) -> bool:
    return bool(module.groups == module.in_channels == module.out_channels > 1)


def is_convolution(module: object) -> bool:
    """Whether it is of a kind that can be compressed, or has been."""
    return isinstance(module, (*_KINDS, CompressedConvolution))


def is_plain_convolution(module: nn.Module) -> bool:
    """Whether calling the module computes the convolution and nothing else, so that another layer can stand in."""
    methods = "forward", "_conv_forward"
    is_kind = any(all(getattr(type(module), name, None) is getattr(kind, name) for name in methods) for kind in _KINDS)
    return is_kind and vars(module).keys().isdisjoint(methods)


def require_convolution(module: nn.Module) -> None:
    if not is_plain_convolution(module):
        raise PatternError(f"it takes a plain Conv1d or Conv2d, and the model has {type(module).__name__} there")


def precision_obstacle(module: Any, precision: Precision) -> str | None:
    """Why the kernels cannot serve the layer in that precision, if they cannot."""
    if precision.group_size is not None:
        return "convolutions have neither int4 nor groups of scales"
    if precision.activations is None:
        return None
    inputs = module.in_channels // module.groups
    if module.groups > 1 and inputs % 4:
        return "it is depthwise" if inputs == 1 else "its groups are no multiples of four channels"
    is_too_large = inputs * math.prod(module.kernel_size) > _MOST_INTEGER_INPUTS
    return f"an output has over {_MOST_INTEGER_INPUTS:,} inputs" if is_too_large else None


def _margins(module: Any) -> list[tuple[int, int]]:
    """Before and after each axis."""
    if not isinstance(module.padding, str):
        return [(margin, margin) for margin in module.padding]
    spans = [
        gap * (size - 1) * (module.padding == "same")
        for gap, size in zip(module.dilation, module.kernel_size, strict=True)
    ]
    return [(span // 2, span - span // 2) for span in spans]


def _decoded(stored: StoredWeight) -> tuple[Tensor | RoundedWeight, torch.dtype]:
    if len(stored.shape) not in (3, 4) or stored.settings.get("transposed"):
        raise CheckpointError(f"the shape {list(stored.shape)} is not that of a convolution's weight")
    if "precision" in stored.settings:
        rounded, settings = storage.decode(stored)
        return rounded, getattr(torch, settings.dtype)
    weight = encoding.decode_dense(stored, build(encoding.Settings, stored.settings))
    return weight, weight.dtype
