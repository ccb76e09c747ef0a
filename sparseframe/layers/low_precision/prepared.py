"""A low-precision weight that has been checked, and the matmul with it. Every way to its kernel leads through here."""

import functools
import json
import weakref
from collections.abc import Callable, Sequence

import attrs
import torch
from torch import Tensor

from sparseframe.errors import PluginError, TensorError
from sparseframe.host.records import build
from sparseframe.host.switches import uses_kernels
from sparseframe.layers.linear import empty_output, require_fit, result_form
from sparseframe.layers.low_precision import rounding
from sparseframe.layers.low_precision.dense import DenseLayout
from sparseframe.layers.low_precision.own import OwnLayout
from sparseframe.layers.low_precision.strips.layouts import ColumnLayout, PickedLayout, StripLayout
from sparseframe.layers.precision import Precision, dequantized, round_inputs
from sparseframe.layers.sparse.checked import find_layout
from sparseframe.layers.sparse.layout import NarrowLayout, PackedWeight
from sparseframe.model.layers import dtype_name
from sparseframe.model.packed import fingerprint
from sparseframe.torch_private import allocate

_FLOAT = torch.float32
_STRIDED = torch.strided
_ALWAYS_WATCHED = 16  # scales; comparing all of them at each call would slow decoding
_COO_BYTES = 17  # for each entry
_AT_ONCE = 2**18  # values
_HANDED_OUT = "_sparseframe_handed_out"


@attrs.frozen(kw_only=True)
class Form:
    """All of a low-precision weight but its tensors. `kernel` is one of the `layout`'s, or else the host's own."""

    shape: tuple[int, int]
    precision: Precision
    layout: str | None
    kernel: str
    indices: tuple[str, ...]

    def text(self) -> str:
        """As an operator's argument."""
        return json.dumps(attrs.asdict(self))

    def find(self) -> NarrowLayout:
        offers = own_kernels(self.precision) if self.layout is None else find_layout(self.layout).narrow(self.precision)
        found = next((offer for offer in offers if offer.name == self.kernel), None)
        if found is None:
            raise PluginError(f'the layout "{self.layout}" has no kernel "{self.kernel}" for {self.precision}')
        return found


def own_kernels(precision: Precision) -> list[OwnLayout]:
    """The first is the one for a dense weight with dense inputs."""
    kinds: dict[str, list[type[OwnLayout]]] = {
        "bfloat16": [DenseLayout],
        "int8": [DenseLayout, ColumnLayout],
        "int4": [StripLayout, PickedLayout, ColumnLayout],
    }
    return [kind(precision) for kind in kinds[precision.weights]]


@functools.lru_cache(1024)
def read_form(text: str) -> Form:
    return build(Form, json.loads(text))


def check_scales(scales: Tensor, shape: tuple[int, int], precision: Precision) -> None:
    expected = precision.scales_shape(shape)
    is_signed = precision.weights == "int4"
    has_form = (scales.dtype, scales.shape) == (precision.scales_dtype, expected)
    if not has_form or not (scales.isfinite() & ((scales >= 0) | is_signed)).all():
        kind = f"{dtype_name(precision.scales_dtype)} values" + ", and none negative" * (not is_signed)
        raise TensorError(f"its scales must be {list(expected)} finite {kind}")


def watch_whole(scales: Tensor) -> None:
    """Have all of the scales compared at each call from now on, since other code holds them."""
    if type(scales) is Tensor and not hasattr(scales, _HANDED_OUT):
        setattr(scales, _HANDED_OUT, True)
        torch.autograd.graph.increment_version(scales)


class Prepared:
    """`tensors` are the values, the scales, and then the indices."""

    def __init__(self, form: Form, tensors: Sequence[Tensor]) -> None:
        self.form = form
        self.layout = form.find()
        self.fingerprint = fingerprint(tensors)
        if len(tensors) != 2 + len(form.indices) or min(form.shape) < 1:
            raise TensorError(f"{len(tensors)} tensors do not make a weight of the shape {form.shape}")
        values, self.scales, *indices = (tensor.detach() for tensor in tensors)
        if any(t.device != values.device or t.layout != torch.strided or not t.is_contiguous() for t in tensors):
            raise TensorError(f"the values, scales and indices must be contiguous tensors on {values.device}")
        if values.dtype != form.precision.dtype or values.dim() != 1:
            raise TensorError(f"values must be 1-D {form.precision.dtype}, not {values.dtype} {list(values.shape)}")
        check_scales(self.scales, form.shape, form.precision)
        self.packed = PackedWeight(
            shape=form.shape, values=values, indices=dict(zip(form.indices, indices, strict=True))
        )
        self.layout.check(self.packed)
        watched = self.scales.flatten()[: None if hasattr(tensors[1], _HANDED_OUT) else _ALWAYS_WATCHED]
        self._watched = watched.view(torch.int16).numpy().data if watched.is_cpu else memoryview(b"")
        self._as_prepared = self._watched.tobytes()
        self._outputs, self._inputs = form.shape
        self._bias_shape = form.shape[:1]
        self._values = values
        self._needs_rounding = bool(form.precision.activations) and not self.layout.rounds_inputs

    def scales_changed(self) -> bool:
        """Kernels hold the scales in an order of their own, and torch does not count a write through `.data`."""
        return self._watched.tobytes() != self._as_prepared

    def codes(self) -> Tensor:
        """The low-precision matrix: dense, or a coalesced COO matrix if it stores few values."""
        outputs, inputs = self.form.shape
        values = self.packed.values
        if isinstance(self.layout, OwnLayout):
            return self.layout.rows(self.packed, None)
        rows, columns = self.layout.unpack(self.packed)
        if len(values) * _COO_BYTES > outputs * inputs:
            matrix = values.new_zeros(outputs * inputs)
            for row, column, value in zip(*(each.split(_AT_ONCE) for each in (rows, columns, values)), strict=True):
                real = (row < outputs) & (column < inputs)
                matrix.index_add_(0, (row * inputs + column) * real, value.where(real, 0))
            return matrix.view(outputs, inputs)
        real = (rows < outputs) & (columns < inputs) & (values != 0)
        indices = torch.stack([rows[real], columns[real]])
        return torch.sparse_coo_tensor(indices, values[real], self.form.shape, check_invariants=False).coalesce()

    def matrix(self) -> Tensor:
        """A new float32 matrix of (outputs, inputs)."""
        return dequantized(self.codes().to_dense(), self.scales, self.form.precision)

    def rows(self, outputs: Tensor) -> Tensor:
        """Some rows of `matrix`, for one of the host's own kernels."""
        assert isinstance(self.layout, OwnLayout)
        flat = outputs.flatten()
        numbers = flat.tolist()
        if numbers and not 0 <= min(numbers) <= max(numbers) < self._outputs:
            raise IndexError(f"the indices go from {min(numbers)} to {max(numbers)}, for {self._outputs} rows")
        return self.layout.look_up(self.packed, self.scales, flat).view(*outputs.shape, self._inputs)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias` outside autograd, computed in float32 and returned in the dtype of `x`."""
        shape = x.shape
        fits = x.layout is _STRIDED and shape and shape[-1] == self._inputs
        if not fits or (bias is not None and bias.shape != self._bias_shape):
            require_fit(x, bias, self._outputs, self._inputs)
        if x.dtype is not _FLOAT or (bias is not None and bias.dtype is not _FLOAT):
            return self.linear(x.float(), None if bias is None else bias.float()).to(x.dtype)
        if not (x.is_cpu and (bias is None or bias.is_cpu)) or (forward := self._forward) is None:
            return self._plain(x, bias)
        y = allocate(*result_form(shape, self._outputs))
        if 0 not in shape:
            x, has_nan = rounding.rounded(x.contiguous()) if self._needs_rounding else (x.contiguous(), False)
            forward(x, self._values, self._no_bias if bias is None else bias.contiguous(), y)
            if has_nan:  # also where an output stores no weight, as the integer kernels have it
                y.masked_fill_(x[..., :1].isnan(), torch.nan)
        return y

    def _plain(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y = empty_output(x, bias, [self.scales], *self.form.shape)
        rows = x.reshape(-1, x.shape[-1])
        rows = torch.mul(*round_inputs(rows)) if self.form.precision.activations else rows
        return y.copy_(torch.nn.functional.linear(rows, self.matrix(), bias).view_as(y))

    @functools.cached_property
    def _forward(self) -> Callable[[Tensor, Tensor, Tensor, Tensor], None] | None:
        return self.layout.prepare_narrow(self.packed, self.scales) if self.scales.is_cpu and uses_kernels() else None

    @functools.cached_property
    def _no_bias(self) -> Tensor:
        return self.scales.new_zeros(self.form.shape[0], dtype=_FLOAT)


# Keyed by the identity of a weight's values, and dropped with them.
_prepared: dict[int, Prepared] = {}


def prepared(tensors: Sequence[Tensor], form: str) -> Prepared:
    """Check a low-precision weight, or recall that it was."""
    key = id(tensors[0])
    known = _prepared.get(key)
    if (
        known is None
        or known.form != read_form(form)
        or known.fingerprint != fingerprint(tensors)
        or known.scales_changed()
    ):
        _prepared[key] = Prepared(read_form(form), tensors)
        if known is None:
            weakref.finalize(tensors[0], _prepared.pop, key, None)
    return _prepared[key]
