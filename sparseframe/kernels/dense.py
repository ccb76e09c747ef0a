"""A float32 matmul for many rows, of any shapes and strides, which compiles nothing for a new shape."""

import functools

from torch import Tensor

from sparseframe.kernels.arithmetic import broadcast
from sparseframe.kernels.compiler import Floats, subroutine
from sparseframe.kernels.processor import LANES
from sparseframe.kernels.threads import Kernel, thread_count
from sparseframe.kernels.vectors import add, advance, load, outer, store, transpose_strip, zeros

ROWS = 6  # whose sums are in registers together; `x` has at least so many
_OUTPUTS = 4 * LANES  # in a panel
_TILE = ROWS * _OUTPUTS
_INPUTS = 384  # in a panel
_MOST_ROWS = 128 * ROWS  # in a task


def dense_matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias` on the CPU, for a contiguous bias. No axis may be empty."""
    y = x.new_empty(*x.shape[:-1], len(weight))
    x = x.flatten(0, -2)
    panels = -(-len(weight) // _OUTPUTS)
    threads = thread_count()
    parts = max(-(-len(x) // _MOST_ROWS), min(len(x) // (16 * ROWS), -(-4 * (threads - 1) // panels)))
    run = _kernel().job(panels * parts, threads, _OUTPUTS * (_INPUTS + _MOST_ROWS))
    matrices = (field for each in (x, weight) for field in (each.data_ptr(), *each.stride()))
    biases = (0, False) if bias is None else (bias.data_ptr(), True)
    run(*matrices, *biases, y.data_ptr(), len(x), *weight.shape, parts)
    return y


@subroutine
def _pack(panel: Floats, weight: Floats, output_stride: int, input_stride: int, outputs: int, inputs: int) -> None:
    """A row for each input, filled up with zeros."""
    done = 0
    if outputs == _OUTPUTS and output_stride == 1:
        done = inputs
        for k in range(inputs):
            store(panel, k * _OUTPUTS, load(weight, k * input_stride, _OUTPUTS))
    elif outputs == _OUTPUTS and input_stride == 1:
        done = inputs & -4
        for output in range(0, _OUTPUTS, LANES):
            for k in range(0, done, 4):
                strip = advance(weight, output * output_stride + k)
                transpose_strip(strip, output_stride, advance(panel, k * _OUTPUTS + output), _OUTPUTS, LANES)
    for k in range(done, inputs):
        store(panel, k * _OUTPUTS, zeros(_OUTPUTS))
        for output in range(outputs):
            panel[k * _OUTPUTS + output] = weight[output * output_stride + k * input_stride]


@functools.cache
def _kernel() -> Kernel:
    def multiply(
        task: int,
        scratch: Floats,
        x: Floats,
        row_stride: int,
        column_stride: int,
        weight: Floats,
        output_stride: int,
        input_stride: int,
        bias: Floats,
        has_bias: int,
        y: Floats,
        rows: int,
        outputs: int,
        inputs: int,
        parts: int,
    ) -> None:
        panels = -(-outputs // _OUTPUTS)
        first_output = task % panels * _OUTPUTS
        width = min(_OUTPUTS, outputs - first_output)
        first, end = rows * (task // panels) // parts, rows * (task // panels + 1) // parts
        tiles = -(-(end - first) // ROWS)  # the last one overlaps the one before it
        totals = advance(scratch, _INPUTS * _OUTPUTS)

        for start in range(0, inputs, _INPUTS):
            count = min(_INPUTS, inputs - start)
            corner = advance(weight, first_output * output_stride + start * input_stride)
            _pack(scratch, corner, output_stride, input_stride, width, count)
            for tile in range(tiles):
                own = advance(x, min(first + tile * ROWS, end - ROWS) * row_stride + start * column_stride)
                sums = load(totals, tile * _TILE, _TILE) if start else zeros(_TILE)
                for k in range(count):
                    factors = broadcast(advance(own, k * column_stride), row_stride, ROWS, LANES)
                    sums = outer(factors, load(scratch, k * _OUTPUTS, _OUTPUTS), sums)
                store(totals, tile * _TILE, sums)

        for output in range(_OUTPUTS):
            scratch[output] = bias[first_output + output] if has_bias and output < width else 0
        for slot in range(tiles * ROWS):
            row = advance(y, (min(first + slot // ROWS * ROWS, end - ROWS) + slot % ROWS) * outputs + first_output)
            if width == _OUTPUTS:
                store(row, 0, add(load(totals, slot * _OUTPUTS, _OUTPUTS), load(scratch, 0, _OUTPUTS)))
            else:
                for output in range(width):
                    row[output] = totals[slot * _OUTPUTS + output] + scratch[output]

    return Kernel(multiply)
