"""A dense matrix of low-precision values, row by row, for the layers that no sparse kernel serves better."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparseframe.layers.low_precision import rounding
from sparseframe.layers.low_precision.own import OwnLayout
from sparseframe.layers.precision import Precision, dequantized
from sparseframe.layers.sparse.layout import PackedWeight
from sparseframe.model.fast_matmul import matmul
from sparseframe.torch_private import integer_matmul, onednn_linear

HAS_INTEGER_MATMUL = bool(torch.cpu.get_capabilities().get("avx512_vnni") and onednn_linear and integer_matmul)
"""Elsewhere torch's matmul of int8 matrices is a plain loop."""

_FEW_ROWS = 48  # up to which our own kernel beats dequantizing the weight
_FEW_INTEGER_ROWS = 4  # up to which it beats oneDNN's int8
_DEQUANTIZED_AT_ONCE = 2**21  # weights
_WIDEST_SUM = 2**16  # inputs whose products a 32-bit sum holds
_WEIGHTS_PER_TASK = 2**16
_OUTPUTS_PER_ROUNDING = 128
_CALL_CYCLES = 7_000
_CYCLES_PER_BYTE = 0.25
_NEON_CYCLES = 1 / 64  # for a weight and a row
_ROUNDING = 1.5  # cycles for each input, before torch's integer matmul
_SCALING = 4  # cycles for each output, after it


class DenseLayout(OwnLayout):
    """A few rows upcast the weights in registers. More take an int8 matmul, or a float one on dequantized bands."""

    name = "dense"

    def rows(self, packed: PackedWeight, outputs: Tensor | None) -> Tensor:
        matrix = packed.values.view(packed.shape)
        return matrix if outputs is None else matrix.index_select(0, outputs)

    def _values(self, codes: Tensor) -> Tensor:
        return codes.to_dense()

    def _size(self, shape: Sequence[int]) -> int:
        return math.prod(shape)

    def estimate(self, weight: Tensor, rows: Sequence[int]) -> list[float]:
        def per_weight(count: int) -> float:
            if self._is_integer(count, weight.shape[1]):
                return 0.35 + count * (0.15 / self.lanes + _ROUNDING / weight.shape[0] + _SCALING / weight.shape[1])
            if self.has_dotprod and self._is_tiled(count):
                return _CYCLES_PER_BYTE + count * _NEON_CYCLES
            return (1 + 1.1 * count) / self.lanes if count <= _FEW_ROWS else 1.2 + 0.7 * count / self.lanes

        size = weight.shape.numel()
        reading = _CYCLES_PER_BYTE * weight.dtype.itemsize
        return [_CALL_CYCLES + size * math.hypot(per_weight(count), reading) for count in rows]

    def dequantizes(self, rows: int, inputs: int) -> bool:
        """Whether it takes torch's float matmul on dequantized bands for that many rows."""
        return rows > _FEW_ROWS and not self._is_integer(rows, inputs) and not self._is_tiled(rows)

    def prepare_narrow(self, packed: PackedWeight, scales: Tensor) -> Callable[[Tensor, Tensor, Tensor, Tensor], None]:
        from sparseframe.kernels import LANES, thread_count

        outputs, inputs = packed.shape
        precision = self.precision
        rounds = bool(self.precision.activations)
        tiled = _TiledMatmul(packed.shape, scales, precision.group_size)

        @functools.lru_cache(64)
        def job(rows: int, threads: int) -> Callable[..., None]:
            span = max(-(-_WEIGHTS_PER_TASK // inputs), _OUTPUTS_PER_ROUNDING * rounds)
            return few_rows_job(packed.shape, precision, scales, rows, span, threads)

        def forward(x: Tensor, values: Tensor, bias: Tensor, y: Tensor) -> None:
            rows = y.numel() // outputs
            if self._is_integer(rows, inputs):
                codes, steps = rounding.as_codes(x.view(rows, inputs))
                result = y.view(rows, outputs)
                result.copy_(integer_matmul(codes, values.view(outputs, inputs).T, out=result.view(torch.int32)))
                torch.addcmul(bias, result.mul_(scales.T), steps, out=result)
                return
            if self._is_tiled(rows):
                tiled(x.view(rows, 1, inputs), values, bias, y.view(rows, 1, outputs))
                return
            if rows <= _FEW_ROWS and outputs >= LANES:
                job(rows, thread_count())(x.data_ptr(), y.data_ptr(), values.data_ptr(), bias.data_ptr())
                return
            x = rounding.rounded(x)[0] if rounds else x
            matrix = values.view(outputs, inputs)
            step = max(LANES, _DEQUANTIZED_AT_ONCE // inputs)
            for band in (slice(first, first + step) for first in range(0, outputs, step)):
                y[..., band] = matmul(x, dequantized(matrix[band], scales[band], precision), bias[band])

        return forward

    def _is_integer(self, rows: int, inputs: int) -> bool:
        suits = self.precision.activations and not self.precision.group_size and 1 < inputs <= _WIDEST_SUM
        return bool(HAS_INTEGER_MATMUL and suits and rows > _FEW_INTEGER_ROWS)

    def _is_tiled(self, rows: int) -> bool:
        """Its copy of the weight undoes the gain in memory from pruning, so on x86 `estimate` leaves this way out.

        NEON takes twice as long for 2:4 as for a dense weight.
        """
        is_worth_it = rows > _FEW_INTEGER_ROWS if self.has_dotprod else self.lanes >= 8 and rows > _FEW_ROWS
        return bool(self.precision.activations) and is_worth_it


def few_rows_job(
    shape: Sequence[int], precision: Precision | None, scales: Tensor, rows: int, span: int, threads: int
) -> Callable[..., None]:
    """It takes the addresses of x, y, the values and the bias. A task has about `span` of at least `LANES` outputs.

    Without a `precision` the values are float32.
    """
    from sparseframe.kernels import LANES
    from sparseframe.layers.low_precision import kernels

    outputs, inputs = shape
    rounds = bool(precision and precision.activations)
    dtype = precision.weights if precision else "float32"
    if rows == 1 and scales.shape[1] <= 1 and not inputs % kernels.ROW_STEP and inputs <= _WIDEST_SUM:
        kernel = kernels.dense_row(dtype, rounds)
    else:
        kernel = kernels.dense(min(kernels.TALLEST, 1 << rows.bit_length() - 1), dtype, rounds)
    span += -span % LANES
    scratch = kernels.DENSE_SCRATCH + (rows + 1) * inputs * rounds
    arguments = rows, span, inputs, outputs, scales.data_ptr(), (precision and precision.group_size) or inputs
    return kernel.job((outputs - LANES) // span + 1, threads, scratch, arguments)


class _TiledMatmul:
    """The int8 matmul of the fused blocks, on a copy of the weight that is packed when it is first needed."""

    def __init__(self, shape: Sequence[int], scales: Tensor, group_size: int | None) -> None:
        self._shape = shape
        self._scales = scales
        self._group_size = group_size
        self._packed: tuple[object, Any] = None, None  # a checksum of the values, and the program

    def __call__(self, x: Tensor, values: Tensor, bias: Tensor, y: Tensor) -> None:
        from sparseframe.layers.fused.execution import execute
        from sparseframe.layers.fused.packing import Matrix, pack
        from sparseframe.layers.fused.program import Program

        words, rest = np.split(values.numpy(), [len(values) & -8])
        checksum = int(words.view(np.uint64).sum()), rest.tobytes()  # torch does not count a write through `.data`
        known, program = self._packed
        if checksum != known:
            no_bias = torch.zeros_like(bias)
            about = {"scales": self._scales, "bias": no_bias, "group_size": self._group_size, "is_integer": True}
            program = Program.of_matmul(pack(Matrix(values=values.view(*self._shape), **about)))  # type: ignore[arg-type]
            program.compile_all()
            self._packed = checksum, program
        execute(program, x, (), y)
        y += bias.detach()
