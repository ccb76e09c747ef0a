"""A matmul for a few rows that reads only the weights of inputs above a threshold.

The weight is (inputs, outputs), so an input's weights are one run of memory. A task lists the inputs that any row
keeps, and adds their runs, a few at a time, to its own range of outputs. The runs are far apart and often short, which
the processor cannot foresee, so later ones are prefetched.
"""

import functools
import struct
from collections.abc import Callable

import torch
from torch import Tensor

from sparseframe.kernels import (
    Floats,
    Kernel,
    Words,
    advance,
    fma,
    load,
    prefetch,
    retyped,
    spread,
    store,
    thread_count,
)

_LINE = 16  # floats
_RUNS = 4
_AHEAD_BYTES = 4096
_WORK_OF_A_THREAD = 2**15  # weights


Matmul = Callable[[Tensor, Tensor, Tensor | None], Tensor | None]


def prepare(shape: torch.Size, values: Tensor, bias: Tensor | None, threshold: float) -> Matmul:
    """A function of x, the values and the bias, for contiguous float32 tensors on the CPU, of checked sizes.

    It returns None unless x has this shape, and the others this memory. Between two layers the weights push Python's
    own code out of the cache, so each step that is saved here counts.
    """
    inputs, outputs = values.shape
    rows = shape[:-1].numel()
    threads = thread_count()
    tasks = max(1, min(threads, inputs * outputs // _WORK_OF_A_THREAD, outputs // _LINE))
    span = -(-outputs // (tasks * _LINE)) * _LINE
    ahead = -(-_AHEAD_BYTES // (4 * span * _RUNS)) * _RUNS
    (limit,) = struct.unpack("I", struct.pack("f", abs(threshold)))
    at_values = values.data_ptr()
    at_bias = 0 if bias is None else bias.data_ptr()
    result = (*shape[:-1], outputs)
    fixed = at_values, at_bias, bias is not None, limit, inputs, outputs, span, ahead
    run = _kernel(rows).job(-(-outputs // span), tasks, (rows + 1) * (inputs + _RUNS) + ahead, fixed)

    def matmul(x: Tensor, values: Tensor, bias: Tensor | None) -> Tensor | None:
        if (
            x.shape != shape
            or x.dtype is not torch.float32
            or not (x.is_cpu and x.is_contiguous())
            or values.data_ptr() != at_values
            or (0 if bias is None else bias.data_ptr()) != at_bias
            or thread_count() != threads
        ):
            return None
        y = x.new_empty(result)
        run(x.data_ptr(), y.data_ptr())
        return y

    # While their memory lives, no other tensor can get these addresses.
    matmul.memory = [t.untyped_storage() for t in (values, bias) if t is not None]  # type: ignore[attr-defined]
    return matmul


@functools.cache
def _kernel(rows: int) -> Kernel:
    def skipping(
        task: int,
        scratch: Floats,
        x: Words,
        y: Floats,
        weight: Floats,
        bias: Floats,
        has_bias: int,
        limit: int,
        inputs: int,
        outputs: int,
        span: int,
        ahead: int,
    ) -> None:
        factors = retyped(scratch, x)
        kept = advance(retyped(scratch, x), rows * (inputs + _RUNS))
        count = 0
        for k in range(inputs):
            is_kept = False
            for row in range(rows):
                bits = x[row * inputs + k]
                is_above = (bits & 0x7FFFFFFF) > limit  # floats rank as their bits do, and NaN ranks highest
                factors[count * rows + row] = bits * is_above
                is_kept |= is_above
            kept[count] = k
            count += is_kept
        for k in range(_RUNS * rows):
            factors[count * rows + k] = 0
        for k in range(count, count + _RUNS + ahead):
            kept[k] = kept[max(0, count - 1)]

        first = task * span
        width = min(span, outputs - first)
        for row in range(rows):
            for j in range(first, first + width):
                y[row * outputs + j] = bias[j] if has_bias else 0
        for k in range(0, count, _RUNS):
            a = advance(weight, kept[k] * outputs + first)
            b = advance(weight, kept[k + 1] * outputs + first)
            c = advance(weight, kept[k + 2] * outputs + first)
            d = advance(weight, kept[k + 3] * outputs + first)
            e = kept[k + ahead] * outputs + first
            f = kept[k + ahead + 1] * outputs + first
            g = kept[k + ahead + 2] * outputs + first
            h = kept[k + ahead + 3] * outputs + first
            own = advance(scratch, k * rows)
            for j in range(0, width - _LINE + 1, _LINE):
                prefetch(weight, e + j)
                prefetch(weight, f + j)
                prefetch(weight, g + j)
                prefetch(weight, h + j)
                runs = load(a, j, _LINE), load(b, j, _LINE), load(c, j, _LINE), load(d, j, _LINE)
                for row in range(rows):
                    total = load(y, row * outputs + first + j, _LINE)
                    total = fma(runs[0], spread(load(own, row, 1), _LINE), total)
                    total = fma(runs[1], spread(load(own, rows + row, 1), _LINE), total)
                    total = fma(runs[2], spread(load(own, 2 * rows + row, 1), _LINE), total)
                    total = fma(runs[3], spread(load(own, 3 * rows + row, 1), _LINE), total)
                    store(y, row * outputs + first + j, total)
            for j in range(width // _LINE * _LINE, width):
                for row in range(rows):
                    y[row * outputs + first + j] += (a[j] * own[row] + b[j] * own[rows + row]) + (
                        c[j] * own[2 * rows + row] + d[j] * own[3 * rows + row]
                    )

    return Kernel(skipping)
