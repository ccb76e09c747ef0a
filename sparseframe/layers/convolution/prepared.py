"""A packed weight that has been checked, and the convolution with it. Every way to its kernel leads through here."""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from sparseframe.errors import TensorError
from sparseframe.host.switches import uses_kernels
from sparseframe.layers.convolution import packing
from sparseframe.layers.convolution.form import Form, is_channels_last, memory_format, read_form, rounded_inputs
from sparseframe.layers.convolution.graph import MAX_PIXELS, SPARE_ROWS, Map, Operation, by_channel, convolution_of
from sparseframe.model.packed import fingerprint

if TYPE_CHECKING:
    from sparseframe.layers.convolution.program import Program

_KEPT_SHAPES = 16
_KERNEL_DTYPES = torch.float32, torch.bfloat16, torch.int8


def dense_weight(tensors: Sequence[Tensor], form: Form) -> Tensor:
    """`tensors` are those of `Packed`, and then the scales. It is float32 if it has a precision."""
    weight = packing.unpack(tensors[:-1], form)
    if form.precision is None:
        return weight
    return (
        weight.float() * tensors[-1].view(-1, *[1] * (weight.dim() - 1))
        if form.precision.is_integer
        else weight.float()
    )


def plainly(x: Tensor, bias: Tensor | None, tensors: Sequence[Tensor], form: Form) -> Tensor:
    """The reference. The input's gradient passes through its rounding unchanged."""
    weight = dense_weight(tensors, form)
    wide = x.to(weight.dtype)
    if form.is_integer:
        wide = rounded_inputs(wide.detach(), form.taps) + (wide - wide.detach())
    y = form.convolved(wide, weight, None if bias is None else bias.to(weight.dtype))
    return y.to(x.dtype).contiguous(memory_format=memory_format(is_channels_last(x)))


class Weight(NamedTuple):
    """As a kernel reads it. An output's integer sum starts at its offset, which cancels the bias of the codes."""

    form: Form
    packed: packing.Packed
    offsets: Tensor


class Prepared:
    """`tensors` are as for `dense_weight`."""

    def __init__(self, tensors: Sequence[Tensor], form: Form) -> None:
        self.form = form
        self.state = _state(tensors, form)
        *packed, self._scales = (tensor.detach() for tensor in tensors)
        self.packed = packing.Packed(*packed)
        packing.check(self.packed, form)
        count = form.outputs if form.precision and form.precision.is_integer else 0
        if (self._scales.shape, self._scales.device) != ((count,), self.packed.values.device):
            raise TensorError(f"it must have {count} scales, on {self.packed.values.device}")
        self._programs: dict[tuple[torch.Size, bool], tuple[Operation, Program]] = {}

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """For a batch, outside autograd."""
        if x.layout is not torch.strided:
            raise TensorError(f"a compressed layer takes dense input, not a tensor of layout {x.layout}")
        self.form.output_shape(x.shape)
        if bias is not None and bias.shape != (self.form.outputs,):
            raise TensorError(f"the layer has {self.form.outputs} outputs, and its bias the shape {list(bias.shape)}")
        if not self.has_kernel_for(x) or x.dtype == torch.float64:
            return plainly(x, bias, [*self.packed, self._scales], self.form)
        key = x.shape[1:], is_channels_last(x)
        operation, program = self._programs.get(key) or self._program(key)
        self._refresh(operation, bias)
        return program(x.float())[0].to(x.dtype)

    @property
    def has_kernel(self) -> bool:
        return self.packed.values.is_cpu and self.packed.values.dtype in _KERNEL_DTYPES and uses_kernels()

    def has_kernel_for(self, x: Tensor) -> bool:
        margins = zip(x.shape[2:], self.form.padding, strict=True)
        fits = len(x) > 0 and math.prod(size + 2 * margin for size, margin in margins) <= MAX_PIXELS
        return fits and x.is_cpu and self.has_kernel

    def operation(self, source: Map, bias: Tensor | None) -> Operation:
        form = self.form
        weight = by_channel(0, form.outputs, form.taps) if form.layout == "depthwise" else self._weight
        operation = convolution_of(source, form, weight)
        self._refresh(operation, bias)
        return operation

    def _refresh(self, operation: Operation, bias: Tensor | None) -> None:
        """Kernels read these from copies, and torch does not count a write through `.data`."""
        operation.shift.data[:-SPARE_ROWS] = 0 if bias is None else bias.detach()
        if len(self._scales):
            operation.scale.data[:-SPARE_ROWS] = self._scales
        if operation.kind == "depthwise":
            operation.weight.data[:-SPARE_ROWS] = self.packed.values.view(self.form.outputs, -1)

    def _program(self, key: tuple[torch.Size, bool]) -> tuple[Operation, "Program"]:
        from sparseframe.layers.convolution.program import Program

        with torch.inference_mode(False):
            operation = self.operation(Map((1, *key[0]), key[1]), None)
        made = operation, Program([operation], operation.sources, [operation.target])
        self._programs = dict([*self._programs.items(), (key, made)][-_KEPT_SHAPES:])
        return made

    @functools.cached_property
    def _weight(self) -> Weight:
        from sparseframe.kernels import CODE_BIAS

        offsets = torch.zeros(self.form.outputs + SPARE_ROWS, dtype=torch.int32, device="cpu")
        if self.form.is_integer:
            offsets[:-SPARE_ROWS] = -CODE_BIAS * packing.unpack(self.packed, self.form).flatten(1).sum(1)
        return Weight(self.form, self.packed, offsets)


# Keyed by the identity of a weight's values, and dropped with them.
_prepared: dict[int, Prepared] = {}


def prepared(tensors: Sequence[Tensor], form: str) -> Prepared:
    """Check a weight, or recall that it was."""
    key = id(tensors[0])
    known = _prepared.get(key)
    if known is None or known.form != read_form(form) or known.state != _state(tensors, known.form):
        _prepared[key] = Prepared(tensors, read_form(form))
        if known is None:
            weakref.finalize(tensors[0], _prepared.pop, key, None)
    return _prepared[key]


def _state(tensors: Sequence[Tensor], form: Form) -> object:
    """Float values may be trained, and need no new check for that."""
    return fingerprint(tensors[form.precision is None :]), tensors[0].data_ptr(), tensors[0].shape, tensors[0].dtype
