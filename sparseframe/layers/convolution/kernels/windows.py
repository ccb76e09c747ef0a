"""The steps that read other pixels than their own: the columns of a convolution, depthwise ones, and max pooling.

For one position of the kernel, a register of outputs reads pixels that lie near each other. A window is two registers
of the source, and says which of their lanes goes where. One window serves a stride of 1, and more serve any. The
registers are aligned, unless the source has a single row: then its pixels follow each other across the tiles.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from sparseframe.kernels import (
    CODE_BIAS,
    LANES,
    Floats,
    Offsets,
    add,
    advance,
    fma,
    load,
    load_rows,
    prefetch,
    registers,
    retyped,
    store,
    subroutine,
    zeros,
)
from sparseframe.kernels.arithmetic import broadcast, filled
from sparseframe.kernels.low_precision import larger_sizes
from sparseframe.kernels.registers import I32, I64, operation
from sparseframe.layers.convolution.graph import SPARE_ROWS
from sparseframe.layers.convolution.kernels.rowwise import clamped, peaks_by_lane
from sparseframe.layers.convolution.kernels.runner import WIDTH
from sparseframe.layers.fused.kernels.codes import steps_for
from sparseframe.layers.fused.kernels.runner import step_kernel

# A geometry: the floats of a source tile, and then a height and a width each.
_TILE, _SOURCE, _TARGET, _KERNEL, _STRIDE, _DILATION, _PADDING = 0, *range(1, 13, 2)

# A window in the scratch memory: a register of positions, the offsets of its two registers, and its tap. A negative
# position is a lane that it leaves out. Before the windows lie each register's count of them, and three spare ones.
_FIRST, _SECOND, _TAP, _ALIKE = range(LANES // 2, LANES // 2 + 4)
_WINDOW = 16  # int64
_SEARCHED = 32  # windows, for those that are alike
_WINDOWS = 32
_PARTS = WIDTH // LANES
_WIDTH_BITS = WIDTH.bit_length() - 1
_LINE = 16  # floats
_OUTSIDE = -(2**30)

_Integers = types.CPointer(types.int32)
_WORDS = ir.VectorType(I32, LANES)
_FLAGS = ir.VectorType(ir.IntType(1), LANES)
_ZERO_CODES = float(np.full(4, CODE_BIAS, np.uint8).view(np.float32)[0])


def scratch_floats(taps: int) -> int:
    return 2 * (_WINDOWS + taps * WIDTH * _WINDOW)


def _words(builder: Any, pointer: Any, offset: int = 0) -> Any:
    return registers.load(builder, builder.bitcast(pointer, I32.as_pointer()), I64(offset), LANES)[0]


def _copies(builder: Any, number: Any) -> Any:
    return registers.everywhere(builder, builder.trunc(number, I32), _WORDS)


def _bits(builder: Any, flags: Any) -> Any:
    return builder.zext(builder.bitcast(flags, ir.IntType(LANES)), I64)


@operation(lambda pointer: _Integers)
def _as_integers(builder: Any, pointer: Any) -> Any:
    return builder.bitcast(pointer, I32.as_pointer())


@operation(lambda *_: types.int64)
def _within(builder: Any, places: Any, shift: Any, size: Any) -> Any:
    """Return a bit for each lane whose place, after the `shift`, lies from 0 to below `size`."""
    shifted = builder.add(_words(builder, places), _copies(builder, shift))
    return _bits(builder, builder.icmp_unsigned("<", shifted, _copies(builder, size)))


@operation(lambda lanes: types.int64)
def _first_lane(builder: Any, lanes: Any) -> Any:
    return builder.cttz(lanes, ir.IntType(1)(0))


@operation(lambda *_: types.void)
def _store_positions(builder: Any, window: Any, places: Any, shift: Any, lanes: Any) -> None:
    shifted = builder.add(_words(builder, places), _copies(builder, shift))
    is_taken = builder.bitcast(builder.trunc(lanes, ir.IntType(LANES)), _FLAGS)
    positions = builder.select(is_taken, shifted, _WORDS([-1] * LANES))
    registers.store(builder, builder.bitcast(window, I32.as_pointer()), I64(0), [positions])


@operation(lambda window: registers.Vector(types.int32, LANES))
def _positions(builder: Any, window: Any) -> Any:
    return [_words(builder, window)]


@operation(lambda first, second, positions, others: others)
def _picked(builder: Any, first: Any, second: Any, positions: Any, others: Any) -> Any:
    """Return a window's pixels, with a register for each row. The `others` give the lanes that it leaves out."""
    (where,) = positions
    is_taken = builder.icmp_signed(">=", where, _WORDS(None))
    return [
        builder.select(is_taken, registers.permute(builder, pair, where), other)
        for *pair, other in zip(first, second, others, strict=True)
    ]


@operation(lambda a, b: a)
def _larger(builder: Any, a: Any, b: Any) -> Any:
    """Return the larger in each lane, or NaN if either is."""
    return [
        builder.select(builder.or_(builder.fcmp_ordered(">", y, x), builder.fcmp_unordered("uno", y, y)), y, x)
        for x, y in zip(a, b, strict=True)
    ]


@subroutine
def _list_windows(tile: int, images: int, shape: Offsets, found: Offsets) -> int:
    """Each tap has at least one, and they come in order. Returns the last pixel that any starts at."""
    height, width = shape[_SOURCE], shape[_SOURCE + 1]
    last = ((images * height * width - 1) | WIDTH - 1) + 1 - 2 * LANES
    alignment = -1 if shape[_TILE] == WIDTH else -LANES
    places = _as_integers(advance(found, 8))
    ys, xs = advance(places, LANES), advance(places, 2 * LANES)
    image, pixel = divmod(tile * WIDTH, shape[_TARGET] * shape[_TARGET + 1])
    y, x = divmod(pixel, shape[_TARGET + 1])
    window = advance(found, _WINDOWS)
    furthest = 0
    for part in range(_PARTS):
        for lane in range(LANES):
            top, left = y * shape[_STRIDE] - shape[_PADDING], x * shape[_STRIDE + 1] - shape[_PADDING + 1]
            places[lane] = (image * height + top) * width + left
            ys[lane] = top if image < images else _OUTSIDE
            xs[lane] = left
            x += 1
            if x == shape[_TARGET + 1]:
                y, x = y + 1, 0
                if y == shape[_TARGET]:
                    image, y = image + 1, 0

        count = tap = 0
        for row in range(shape[_KERNEL]):
            down = row * shape[_DILATION]
            in_rows = _within(ys, down, height)
            for column in range(shape[_KERNEL + 1]):
                right = column * shape[_DILATION + 1]
                shift = down * width + right
                waiting = in_rows & _within(xs, right, width)
                while True:
                    start = min(places[_first_lane(waiting)] + shift & alignment, last) if waiting else 0
                    furthest = max(furthest, start)
                    taken = waiting & _within(places, shift - start, 2 * LANES)
                    _store_positions(window, places, shift - start, taken)
                    window[_FIRST] = _offset_of(start, shape[_TILE])
                    window[_SECOND] = _offset_of(start + LANES, shape[_TILE])
                    window[_TAP] = tap
                    window = advance(window, _WINDOW)
                    count += 1
                    waiting ^= taken
                    if not waiting:
                        break
                tap += 1
        found[part] = count
    return furthest


@subroutine
def _offset_of(pixel: int, tile_floats: int) -> int:
    return (pixel >> _WIDTH_BITS) * tile_floats + (pixel & WIDTH - 1)


@subroutine
def _group_windows(found: Offsets) -> None:
    """Put those that read the same registers next to each other, and note in the first how many they are."""
    window = advance(found, _WINDOWS)
    for part in range(_PARTS):
        done = 0
        while done < found[part]:
            size = 1
            for later in range(1, min(found[part] - done, _SEARCHED)):
                if window[later * _WINDOW + _FIRST] == window[_FIRST]:
                    ahead = load(window, later * _WINDOW, _WINDOW)
                    store(window, later * _WINDOW, load(window, size * _WINDOW, _WINDOW))
                    store(window, size * _WINDOW, ahead)
                    size += 1
            window[_ALIKE] = size
            window = advance(window, size * _WINDOW)
            done += size


@step_kernel
def columns(is_single: bool) -> Callable[..., None]:
    """Writes the `rows` of each group for each tap in turn. A picture's codes are a `single` row.

    If they are `codes`, the target starts with a row of steps, and `other` has each image's peak.
    """

    def write_columns(
        tile: int,
        images: int,
        source: Floats,
        target: Floats,
        other: Floats,
        scratch: Floats,
        shape: Offsets,
        groups: int,
        rows: int,
        codes: int,
    ) -> None:
        if codes:
            store(
                target, 0, steps_for(peaks_by_lane(other, tile, images, shape[_TARGET] * shape[_TARGET + 1], scratch))
            )
        found = retyped(scratch, shape)
        _list_windows(tile, images, shape, found)
        padding = filled(_ZERO_CODES if codes else 0.0, LANES)
        taps = shape[_KERNEL] * shape[_KERNEL + 1]
        window = advance(found, _WINDOWS)
        for part in range(_PARTS):
            earlier = -1
            for _ in range(found[part]):
                positions, tap = _positions(window), window[_TAP]
                first, second = advance(source, window[_FIRST]), advance(source, window[_SECOND])
                for group in range(1 if is_single else groups):
                    own = advance(target, (codes + (group * taps + tap) * rows) * WIDTH + part * LANES)
                    for at in range(0, WIDTH if is_single else rows * WIDTH, WIDTH):
                        others = load(own, at, LANES) if tap == earlier else padding
                        store(own, at, _picked(load(first, at, LANES), load(second, at, LANES), positions, others))
                    first, second = advance(first, rows * WIDTH), advance(second, rows * WIDTH)
                earlier = tap
                window = advance(window, _WINDOW)

    return write_columns


@operation(lambda *_: types.void)
def _store_rows(builder: Any, target: Any, vector: Any) -> None:
    for row, part in enumerate(vector):
        registers.store(builder, target, I64(row * WIDTH), [part])


@step_kernel
def depthwise(takes_maximum: bool, is_unsigned: bool) -> Callable[..., None]:
    """The `weights` are (channels, taps). Max pooling has none, and is quicker if its source `is_unsigned`.

    It ends as a convolution does.
    """
    together = SPARE_ROWS
    size = together * LANES

    def filter_channels(
        tile: int,
        images: int,
        source: Floats,
        target: Floats,
        other: Floats,
        scratch: Floats,
        scales: Floats,
        shifts: Floats,
        limits: Floats,
        adds: int,
        shape: Offsets,
        weights: Floats,
        channels: int,
    ) -> None:
        found = retyped(scratch, shape)
        taps = shape[_KERNEL] * shape[_KERNEL + 1]
        padding = filled(-math.inf, size) if takes_maximum and not is_unsigned else zeros(size)
        furthest = _list_windows(tile, images, shape, found) // WIDTH  # the next tile will read those after it
        _group_windows(found)
        for channel in range(0, channels, together):
            rows = advance(source, channel * WIDTH)
            for later in range(furthest + 1, furthest + 1 + shape[_STRIDE] * shape[_STRIDE + 1]):
                for line in range(0, together * WIDTH, _LINE):
                    prefetch(rows, later * shape[_TILE] + line)
            window = advance(found, _WINDOWS)
            for part in range(_PARTS):
                sums = padding
                left = found[part]
                while left:
                    first = load_rows(advance(rows, window[_FIRST]), WIDTH, together, LANES)
                    second = load_rows(advance(rows, window[_SECOND]), WIDTH, together, LANES)
                    left -= window[_ALIKE]
                    for _ in range(window[_ALIKE]):
                        pixels = _picked(first, second, _positions(window), padding)
                        if takes_maximum:
                            sums = larger_sizes(sums, pixels) if is_unsigned else _larger(sums, pixels)
                        else:
                            own = advance(weights, channel * taps + window[_TAP])
                            sums = fma(pixels, broadcast(own, taps, together, LANES), sums)
                        window = advance(window, _WINDOW)
                own_scales = broadcast(advance(scales, channel), 1, together, LANES)
                results = fma(sums, own_scales, broadcast(advance(shifts, channel), 1, together, LANES))
                at = channel * WIDTH + part * LANES
                if adds:
                    results = add(results, load_rows(advance(other, at), WIDTH, together, LANES))
                _store_rows(advance(target, at), clamped(results, limits[0], limits[1]))

    return filter_channels
