"""Launches a linear layer's own kernel for a few rows, on the memory that the layer has."""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn.functional import pad

from sparseframe.kernels import LANES
from sparseframe.kernels.threads import Launch, recording
from sparseframe.layers.fused.plan import Linear
from sparseframe.layers.fused.recognition import Unrecognised
from sparseframe.layers.low_precision import rounding
from sparseframe.layers.low_precision.dense import few_rows_job
from sparseframe.layers.low_precision.linear import LowPrecisionLinear
from sparseframe.layers.precision import Precision
from sparseframe.layers.sparse.checked import checked
from sparseframe.layers.sparse.linear import SparseLinear
from sparseframe.model import layers

_BYTES_PER_TASK = 2**20  # at most, so that a thread that is held up delays the others little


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

    def launches(self, x: Tensor, y: Tensor, threads: int, spare: Callable[[], Tensor]) -> list[list[Launch]]:
        tasks = threads * -(-self.values.nbytes // (threads * _BYTES_PER_TASK))
        span = -(-len(self.values) // tasks)
        job = few_rows_job(self.values.shape, self.precision, self.scales, len(x), span, threads)
        with recording() as launches:
            job(x.data_ptr(), y.data_ptr(), self.values.data_ptr(), self.bias.data_ptr())
        return [[], launches]


@attrs.frozen(eq=False)
class SparseMatmul:
    """`forward` is a layout's. Its kernel may need the inputs rounded first."""

    forward: Callable[[Tensor, Tensor, Tensor, Tensor], None]
    values: Tensor
    bias: Tensor
    needs_rounding: bool = False

    def launches(self, x: Tensor, y: Tensor, threads: int, spare: Callable[[], Tensor]) -> list[list[Launch]]:
        """Raises `Unrecognised` unless the forward does nothing but launch kernels on these very tensors."""
        with recording() as first:
            if self.needs_rounding:
                rounding.round_into(x, x := spare(), _flag().data_ptr())
        y.fill_(1)
        with recording() as launches:
            self.forward(x, self.values, self.bias, y)
        tensors = x, y, self.values, self.bias
        are_ours = all(len(each.arguments) >= 4 and all(map(_lies_in, each.arguments, tensors)) for each in launches)
        if not launches or not are_ours or (y != 1).any():
            raise Unrecognised("a layout's kernel works on copies")
        return [first, launches]


Matmul = DenseMatmul | SparseMatmul
"""Its `launches` are two stages: one that prepares the inputs, and the matmul. `y` is as wide as its `bias`."""


def matmul_of(linear: Linear) -> Matmul:
    layer: Any = linear.layer
    if isinstance(layer, LowPrecisionLinear):
        known = layer._prepare()
        bias = _bias(layer.bias, layer.out_features)
        if known.form.layout is None:
            return DenseMatmul.of(known.codes(), known.scales, bias, layer.precision)
        return SparseMatmul(known._forward, known._values, bias, known._needs_rounding)  # type: ignore[arg-type]
    if isinstance(layer, SparseLinear):
        forward: Any = checked(layer.values, *layer._structure())._forward
        return SparseMatmul(forward, layer.values.detach().contiguous(), _bias(layer.bias, layer.out_features))
    weight: Any = linear.weight if layer is None else layers.matrix(layer)
    bias = _bias(linear.bias if layer is None else layer.bias, len(weight))
    return DenseMatmul.of(weight.detach(), weight.new_empty(len(weight), 0), bias, None)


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
