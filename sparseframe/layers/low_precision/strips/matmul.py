"""Sets up the kernels for one weight."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

from torch import Tensor
from torch.nn.functional import pad

from sparseframe.kernels import thread_count
from sparseframe.layers.low_precision.strips import kernels
from sparseframe.layers.low_precision.strips.sizes import LINE, RUN, SKIPPING_ROWS, STRIP
from sparseframe.layers.precision import Precision

Source = Literal["strips", "picked", "rows", "columns"]

_WIDEST_SKIPPING = 8192  # outputs times rows of a task
_BYTES_AHEAD = 4096
_WEIGHTS_PER_TASK = 2**21  # at most, so that a thread that is held up delays the others little
_WEIGHTS_PER_THREAD = 2**15  # at least, times the rows
_ROWS_PER_ROUNDING = 8
_NO_GROUPS = 62


class StripMatmul:
    """Calling it is a layout's `forward`. That is two jobs: `rounding` writes codes, which `product` reads."""

    def __init__(self, source: Source, shape: Sequence[int], precision: Precision, scales: Tensor) -> None:
        self._source = source
        self._outputs, self._inputs = shape
        self._bits = precision.bits
        self._as_int8 = precision.activations is not None
        self._run = min(RUN, precision.group_size or RUN)
        self._band = kernels.band_of(source, self._bits)
        runs = -(-self._inputs // self._run)
        lines = -(-runs * (self._run // 2 + 1) // 16)
        self._stride = 16 * (lines | 1)  # rows that lie a power of two apart would push each other out of the cache

        groups = scales.shape[1]
        scales = pad(scales, (0, 0, 0, -self._outputs % self._band))
        by_strip = scales.view(-1, len(scales) if source == "columns" else STRIP, groups)
        self._scales = by_strip.transpose(1, 2).contiguous()
        self._strip_scales = STRIP if source == "columns" else STRIP * groups
        group_runs = (precision.group_size // self._run).bit_length() - 1 if precision.group_size else _NO_GROUPS
        self._groups = self._scales.shape[2], group_runs
        self._jobs: dict[tuple[int, int], tuple[Callable[..., None], Callable[..., None]]] = {}

    @property
    def kind_of_codes(self) -> tuple[int, int, bool]:
        """Matmuls for which it is equal can share their codes."""
        return self._inputs, self._run, self._as_int8

    def __call__(self, x: Tensor, values: Tensor, bias: Tensor, y: Tensor) -> None:
        key = rows, threads = y.numel() // self._outputs, thread_count()
        jobs = self._jobs.get(key)
        if jobs is None:
            jobs = self.rounding(rows, threads), self.product(rows, threads)
            self._jobs.update({key: jobs} if rows <= _ROWS_PER_ROUNDING else {})
        codes = x.new_empty(self.code_floats(rows))
        jobs[0](x.data_ptr(), codes.data_ptr())
        jobs[1](codes.data_ptr(), y.data_ptr(), values.data_ptr(), bias.data_ptr())

    def code_floats(self, rows: int) -> int:
        return (rows + -rows % _span(rows)) * self._stride

    def rounding(self, rows: int, threads: int) -> Callable[..., None]:
        """It takes the addresses of x and the codes."""
        span = _span(rows)
        arguments = rows, span, self._inputs, self._stride, self._as_int8
        return kernels.rounder(self._run).job(-(-rows // span), threads, RUN, arguments)

    def product(self, rows: int, threads: int, side_by_side: int = 1) -> Callable[..., None]:
        """It takes the addresses of the codes, y, the values and the bias. It shares the threads with like jobs."""
        weights = self._outputs * self._inputs
        threads = max(1, min(threads, weights * rows // _WEIGHTS_PER_THREAD))
        if self._source == "columns" and rows <= SKIPPING_ROWS:
            height = _span(rows)
            own_threads = threads // math.gcd(threads, side_by_side)  # longer runs of memory are read faster
            span = self._outputs_of_task(own_threads, self._outputs * height / _WIDEST_SKIPPING)
            ahead = kernels.KEPT_AT_ONCE * -(-_BYTES_AHEAD // (kernels.KEPT_AT_ONCE * span // self._band * LINE))
            kernel = kernels.skipping(self._bits, self._run, height)
            scratch = kernels.skipping_scratch_floats(height, span, self._inputs) + ahead
            own = ahead
        else:
            span = self._outputs_of_task(threads, weights * (1 + min(rows, kernels.BLOCK) // 16) / _WEIGHTS_PER_TASK)
            kernel = kernels.strips(self._source, self._bits, self._run, min(_span(rows), kernels.TALLEST))
            scratch = kernels.scratch_floats(self._source, self._bits)
            own = self._strip_scales
        arguments = rows, span, self._inputs, self._outputs, self._stride, self._scales.data_ptr(), own, *self._groups
        return kernel.job(-(-self._outputs // span) * -(-rows // kernels.BLOCK), threads, scratch, arguments)

    def _outputs_of_task(self, threads: int, fewest_tasks: float) -> int:
        tasks = threads * int(-(-fewest_tasks // threads))
        return -(-self._outputs // (tasks * self._band)) * self._band


def _span(rows: int) -> int:
    """The rows of one task of rounding, which are whole tiles of the matmul."""
    return min(_ROWS_PER_ROUNDING, 1 << (rows - 1).bit_length())
