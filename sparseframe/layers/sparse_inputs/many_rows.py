"""A dense matmul with a weight of (inputs, outputs). oneDNN would first transpose it, and MKL is slow on AMD.

A task has a block of rows and of outputs, whose sums stay in scratch memory. For each panel of inputs it copies its
part of both operands there, so that no stride can make them collide in the cache, and multiplies in tiles of four rows.
"""

import functools
from collections.abc import Callable

from torch import Tensor

from sparseframe.kernels import (
    LANES,
    Floats,
    Kernel,
    advance,
    fma,
    load,
    prefetch,
    spread,
    store,
    subroutine,
    thread_count,
)

_WIDTH = 96 if LANES == 16 else 3 * LANES  # four rows of it nearly fill the registers
_PANEL = 64
_SPAN = 384
_HEIGHT = 256
_WORK_OF_A_THREAD = 2**19


def multiply(x: Tensor, values: Tensor, bias: Tensor | None, y: Tensor, rows: int) -> None:
    """All tensors are contiguous float32 on the CPU, of checked sizes, and not empty."""
    run = _job(rows, *values.shape, thread_count())
    address = 0 if bias is None else bias.data_ptr()
    run(x.data_ptr(), values.data_ptr(), address, y.data_ptr(), bias is not None)


@functools.lru_cache(1024)
def _job(rows: int, inputs: int, outputs: int, threads: int) -> Callable[..., None]:
    threads = max(1, min(threads, rows * inputs * outputs // _WORK_OF_A_THREAD))
    blocks = -(-rows // _HEIGHT)
    height = -(-rows // (4 * blocks)) * 4
    spans = -(-outputs // _SPAN)
    spans += -spans % threads if blocks % threads else 0
    span = -(-outputs // (spans * _WIDTH)) * _WIDTH
    tasks = -(-rows // height) * -(-outputs // span)
    scratch = height * span + _PANEL * (height + span)
    return _kernel().job(tasks, threads, scratch, (rows, inputs, outputs, height, span))


@subroutine
def _copy(source: Floats, target: Floats, count: int, width: int) -> None:
    """`count` values, and zeros after them up to `width`."""
    whole = max(0, count) // LANES * LANES
    for k in range(0, whole, LANES):
        store(target, k, load(source, k, LANES))
    for k in range(whole, width):
        target[k] = source[k] if k < count else 0


@functools.cache
def _kernel() -> Kernel:
    def dense(
        task: int,
        sums: Floats,
        x: Floats,
        weight: Floats,
        bias: Floats,
        y: Floats,
        has_bias: int,
        rows: int,
        inputs: int,
        outputs: int,
        height: int,
        span: int,
    ) -> None:
        blocks = (rows + height - 1) // height
        top = task % blocks * height
        left = task // blocks * span
        tall = min(height, rows - top)
        wide = min(span, outputs - left)
        strips = (wide + _WIDTH - 1) // _WIDTH
        own_weight = advance(sums, height * span)
        own_x = advance(own_weight, _PANEL * span)
        for strip in range(strips):
            for row in range(height):
                count = min(_WIDTH, wide - strip * _WIDTH)
                target = advance(sums, (strip * height + row) * _WIDTH)
                _copy(advance(bias, left + strip * _WIDTH), target, count * has_bias, _WIDTH)
        for first in range(0, inputs, _PANEL):
            depth = min(_PANEL, inputs - first)
            for k in range(depth):
                for j in range(0, wide, 16):
                    prefetch(weight, (first + k + 3) * outputs + left + j)
                for strip in range(strips):
                    source = advance(weight, (first + k) * outputs + left + strip * _WIDTH)
                    target = advance(own_weight, (strip * _PANEL + k) * _WIDTH)
                    _copy(source, target, min(_WIDTH, wide - strip * _WIDTH), _WIDTH)
            for row in range((tall + 3) // 4 * 4):
                for k in range(0, _PANEL, 16):
                    prefetch(x, (top + row + 8) * inputs + first + k)
                source = advance(x, (top + row) * inputs + first)
                _copy(source, advance(own_x, row * _PANEL), depth * (row < tall), depth)
            for strip in range(strips):
                weights = advance(own_weight, strip * _PANEL * _WIDTH)
                for row in range(0, tall, 4):
                    tile = advance(sums, (strip * height + row) * _WIDTH)
                    factors = advance(own_x, row * _PANEL)
                    a = load(tile, 0, _WIDTH)
                    b = load(tile, _WIDTH, _WIDTH)
                    c = load(tile, 2 * _WIDTH, _WIDTH)
                    d = load(tile, 3 * _WIDTH, _WIDTH)
                    for k in range(depth):
                        prefetch(tile, 4 * _WIDTH + k * (4 * _WIDTH // _PANEL + 1))  # the next tile, bit by bit
                        prefetch(factors, 4 * (_PANEL + k))
                        line = load(weights, k * _WIDTH, _WIDTH)
                        a = fma(line, spread(load(factors, k, 1), _WIDTH), a)
                        b = fma(line, spread(load(factors, _PANEL + k, 1), _WIDTH), b)
                        c = fma(line, spread(load(factors, 2 * _PANEL + k, 1), _WIDTH), c)
                        d = fma(line, spread(load(factors, 3 * _PANEL + k, 1), _WIDTH), d)
                    store(tile, 0, a)
                    store(tile, _WIDTH, b)
                    store(tile, 2 * _WIDTH, c)
                    store(tile, 3 * _WIDTH, d)
        for row in range(tall):
            for strip in range(strips):
                count = min(_WIDTH, wide - strip * _WIDTH)
                source = advance(sums, (strip * height + row) * _WIDTH)
                _copy(source, advance(y, (top + row) * outputs + left + strip * _WIDTH), count, count)

    return Kernel(dense)
