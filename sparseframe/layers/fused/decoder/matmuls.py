"""Launches a linear layer's own kernel on the memory that the layer has."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import attrs
import torch
from torch import Tensor
from torch.nn.functional import pad

from sparseframe.kernels import LANES
from sparseframe.kernels.threads import Launch, recording
from sparseframe.layers.fused.plan import Linear
from sparseframe.layers.fused.recognition import Unrecognised
from sparseframe.layers.low_precision import rounding
from sparseframe.layers.low_precision.dense import DenseLayout, few_rows_job
from sparseframe.layers.low_precision.linear import LowPrecisionLinear
from sparseframe.layers.low_precision.strips.matmul import StripMatmul
from sparseframe.layers.precision import Precision
from sparseframe.layers.sparse.checked import checked
from sparseframe.layers.sparse.linear import SparseLinear
from sparseframe.model import layers

_BYTES_PER_TASK = 2**20  # at most, so that a thread that is held up delays the others little
_STRIPS_PAY = 8, 2**15  # the fewest rows and int8 weights for which it pays to round the inputs and make strips


@attrs.frozen(eq=False)
class Inputs:
    """The rows `x`, for so many matmuls `side_by_side`.

    `spare(key, floats)` gives memory for what is made of them. `stage` has the launches that make it, by those keys.
    """

    x: Tensor
    side_by_side: int
    threads: int
    spare: Callable[[Any, int], Tensor]
    stage: dict[Any, list[Launch]] = attrs.Factory(dict)

    def prepared(self, key: Any, floats: int, prepare: Callable[[Tensor], object]) -> Tensor:
        target = self.spare(key, floats)
        if key not in self.stage:
            with recording() as self.stage[key]:
                prepare(target)
        return target


class Matmul(Protocol):
    """`y` is as wide as the `bias`. With `has_many_rows` it is fast for prompts too."""

    @property
    def bias(self) -> Tensor: ...

    @property
    def has_many_rows(self) -> bool: ...

    def launches(self, inputs: Inputs, y: Tensor) -> list[Launch]: ...


@attrs.frozen(eq=False)
class ShortsMatmul:
    matmul: StripMatmul
    values: Tensor
    bias: Tensor
    has_many_rows = True

    def launches(self, inputs: Inputs, y: Tensor) -> list[Launch]:
        x = inputs.x
        job = self.matmul.rounding(len(x), inputs.threads)
        key = self.matmul.kind_of_codes
        codes = inputs.prepared(key, self.matmul.code_floats(len(x)), lambda own: job(x.data_ptr(), own.data_ptr()))
        product = self.matmul.product(len(x), inputs.threads, inputs.side_by_side)
        return _recorded(product, codes, y, self.values, self.bias)


@attrs.frozen(eq=False)
class DenseMatmul:
    """It has at least `LANES` outputs."""

    values: Tensor
    scales: Tensor
    bias: Tensor
    precision: Precision | None

    @classmethod
    def of(cls, values: Tensor, scales: Tensor, bias: Tensor, precision: Precision | None) -> "DenseMatmul":
        if short := max(0, LANES - len(values)):
            values, scales, bias = pad(values, (0, 0, 0, short)), pad(scales, (0, 0, 0, short)), pad(bias, (0, short))
        return cls(values.contiguous(), scales, bias, precision)

    @property
    def has_many_rows(self) -> bool:
        return self.values.dtype == torch.int8 and not self.values.shape[1] % 4

    def launches(self, inputs: Inputs, y: Tensor) -> list[Launch]:
        rows, threads = len(y), inputs.threads
        if self.has_many_rows and rows >= _STRIPS_PAY[0] and self.values.numel() >= _STRIPS_PAY[1]:
            return self._in_strips.launches(inputs, y)
        tasks = threads * -(-self.values.nbytes // (threads * _BYTES_PER_TASK))
        span = -(-len(self.values) // tasks)
        job = few_rows_job(self.values.shape, self.precision, self.scales, rows, span, threads)
        return _recorded(job, inputs.x, y, self.values, self.bias)

    @functools.cached_property
    def _in_strips(self) -> ShortsMatmul:
        assert self.precision is not None
        return ShortsMatmul(StripMatmul("rows", self.values.shape, self.precision, self.scales), self.values, self.bias)


@attrs.frozen(eq=False)
class SparseMatmul:
    """`forward` is a layout's. Its kernel may need the inputs rounded first."""

    forward: Callable[[Tensor, Tensor, Tensor, Tensor], None]
    values: Tensor
    bias: Tensor
    needs_rounding: bool = False
    has_many_rows = False

    def launches(self, inputs: Inputs, y: Tensor) -> list[Launch]:
        """Raises `Unrecognised` unless the forward does nothing but launch kernels on these very tensors."""
        x = inputs.x
        if self.needs_rounding:
            flag = _flag().data_ptr()
            x = inputs.prepared("int8", x.numel(), lambda own: rounding.round_into(inputs.x, own, flag)).view_as(x)
        y.fill_(1)
        with recording() as launches:
            self.forward(x, self.values, self.bias, y)
        tensors = x, y, self.values, self.bias
        are_ours = all(len(each.arguments) >= 4 and all(map(_lies_in, each.arguments, tensors)) for each in launches)
        if not launches or not are_ours or (y != 1).any():
            raise Unrecognised("a layout's kernel works on copies")
        return launches


def matmul_of(linear: Linear) -> Matmul:
    layer: Any = linear.layer
    if isinstance(layer, LowPrecisionLinear):
        known = layer._prepare()
        bias = _bias(layer.bias, layer.out_features)
        if isinstance(known.layout, DenseLayout):
            return DenseMatmul.of(known.codes(), known.scales, bias, layer.precision)
        if isinstance(known._forward, StripMatmul):
            return ShortsMatmul(known._forward, known._values, bias)
        return SparseMatmul(known._forward, known._values, bias, known._needs_rounding)  # type: ignore[arg-type]
    if isinstance(layer, SparseLinear):
        forward: Any = checked(layer.values, *layer._structure())._forward
        return SparseMatmul(forward, layer.values.detach().contiguous(), _bias(layer.bias, layer.out_features))
    weight: Any = linear.weight if layer is None else layers.matrix(layer)
    bias = _bias(linear.bias if layer is None else layer.bias, len(weight))
    return DenseMatmul.of(weight.detach(), weight.new_empty(len(weight), 0), bias, None)


def _recorded(job: Callable[..., None], *tensors: Tensor) -> list[Launch]:
    with recording() as launches:
        job(*map(Tensor.data_ptr, tensors))
    return launches


def _bias(bias: Tensor | None, outputs: int) -> Tensor:
    return _zeros(outputs) if bias is None else bias.detach().contiguous()


@functools.lru_cache(64)
def _zeros(count: int) -> Tensor:
    """Layers share them, so that they stay in the cache."""
    return torch.zeros(count, dtype=torch.float32, device="cpu")


@functools.cache
def _flag() -> Tensor:
    """Nothing reads it: a row that is not finite reaches the logits without."""
    return torch.zeros(1, dtype=torch.uint8, device="cpu")


def _lies_in(address: int, tensor: Tensor) -> bool:
    return 0 <= address - tensor.data_ptr() < max(tensor.nbytes, 1)
