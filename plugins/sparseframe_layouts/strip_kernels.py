"""The kernels for strips. Rows lie across the vector lanes, and a tile of inputs stays in the cache."""

import functools

from numba import types
from torch import Tensor

from sparseframe.kernels import (
    LANES,
    Floats,
    Kernel,
    Offsets,
    Words,
    add,
    advance,
    dots,
    fma,
    gather,
    load,
    prefetch,
    repeat,
    spread,
    store,
    subroutine,
    thread_count,
)
from sparseframe_layouts.strips import CHUNK
from sparseframe_layouts.tiles import clear, from_tile, locate, to_tile

_Shorts = types.CPointer(types.uint16)
_PLACED_PER_TASK = 2**16
_LINE, _AHEAD = 16, 256  # floats


def tile_height(size: int, rows: int) -> int:
    """The lowest tile that covers the rows, up to the tallest whose sums fit the registers."""
    tallest = LANES * min(8, (16 if LANES == 16 else 8) // size)
    return min(tallest, max(LANES, 1 << (rows - 1).bit_length()))


@subroutine
def _fetch_ahead(tile: Floats, start: int, count: int, stream: Floats, at: int) -> None:
    """The next output's part of the tile, and values that are about to come."""
    for line in range(start, start + count, _LINE):
        prefetch(tile, line)
    prefetch(stream, at + _AHEAD)
    prefetch(stream, at + _AHEAD + _LINE)


@functools.cache
def multiply(size: int, height: int) -> Kernel:
    """The product, for strips of `size` entries and tiles of `height` rows."""
    width = size * height

    def strip_product(
        task: int,
        scratch: Floats,
        x: Floats,
        y: Floats,
        values: Floats,
        bias: Floats,
        rows: int,
        span: int,
        inputs: int,
        outputs: int,
        panel: int,
        starts: Offsets,
        columns: _Shorts,  # type: ignore[valid-type]
    ) -> None:
        top, live, first, count = locate(task, rows, height, outputs, span)
        if live < height:
            clear(scratch, panel * height)  # idle lanes must not hold denormals, which are slow
        for left in range(0, inputs, panel):
            to_tile(advance(x, top * inputs + left), inputs, scratch, height, live, min(panel, inputs - left))
            runs = advance(starts, left // panel * (outputs // size))
            for chunk in range(first, first + count, CHUNK):
                y_tile = advance(scratch, (panel + (chunk - first if panel < inputs else 0)) * height)
                length = min(CHUNK, outputs - chunk)
                for o in range(0, length, size):
                    sums = load(y_tile, o * height, width) if left else spread(load(bias, chunk + o, size), height)
                    at, end = runs[(chunk + o) // size], runs[(chunk + o) // size + 1]
                    _fetch_ahead(y_tile, (o + size) * height, width, values, at * size)
                    while at < end:
                        picked = repeat(gather(scratch, advance(columns, at), 1, height), size)
                        sums = fma(spread(load(values, at * size, size), height), picked, sums)
                        at += 1
                    store(y_tile, o * height, sums)
                if left + panel >= inputs:
                    from_tile(y_tile, height, advance(y, top * outputs + chunk), outputs, live, length)

    return Kernel(strip_product)


@functools.cache
def sample(size: int, height: int) -> Kernel:
    """The gradient of the values. A task has all rows of its outputs, so the sums do not depend on the threads."""
    width = size * height

    def strip_gradient(
        task: int,
        scratch: Floats,
        x: Floats,
        grad: Floats,
        sums: Floats,
        rows: int,
        span: int,
        inputs: int,
        outputs: int,
        panel: int,
        starts: Offsets,
        columns: _Shorts,  # type: ignore[valid-type]
    ) -> None:
        first = task * span
        last = min(outputs, first + span)
        for top in range(0, rows, height):
            live = min(height, rows - top)
            if live < height:
                clear(scratch, (panel + (span if panel < inputs else CHUNK)) * height)  # idle lanes are summed too
            for left in range(0, inputs, panel):
                to_tile(advance(x, top * inputs + left), inputs, scratch, height, live, min(panel, inputs - left))
                runs = advance(starts, left // panel * (outputs // size))
                for chunk in range(first, last, CHUNK):
                    grad_tile = advance(scratch, (panel + (chunk - first if panel < inputs else 0)) * height)
                    length = min(CHUNK, outputs - chunk)
                    if left == 0:
                        to_tile(advance(grad, top * outputs + chunk), outputs, grad_tile, height, live, length)
                    for o in range(0, length, size):
                        factors = load(grad_tile, o * height, width)
                        at, end = runs[(chunk + o) // size], runs[(chunk + o) // size + 1]
                        _fetch_ahead(grad_tile, (o + size) * height, width, sums, at * size)
                        while size == 1 and at + 4 <= end:  # four sums share the shuffles that add up their lanes
                            four = dots(repeat(factors, 4), gather(scratch, advance(columns, at), 4, width), 4)
                            store(sums, at, add(load(sums, at, 4), four))
                            at += 4
                        while at < end:
                            picked = repeat(gather(scratch, advance(columns, at), 1, height), size)
                            store(sums, at * size, add(load(sums, at * size, size), dots(factors, picked, size)))
                            at += 1

    return Kernel(strip_gradient)


def place(source: Tensor, places: Tensor, target: Tensor) -> None:
    """`target[places] = source`, for distinct int32 places, which torch would first widen."""
    run = _placer().job(-(-len(source) // _PLACED_PER_TASK), thread_count(), 0)
    run(source.data_ptr(), places.data_ptr(), target.data_ptr(), len(source))


@functools.cache
def _placer() -> Kernel:
    def place_values(task: int, scratch: Floats, source: Floats, places: Words, target: Floats, count: int) -> None:
        for k in range(task * _PLACED_PER_TASK, min(count, (task + 1) * _PLACED_PER_TASK)):
            target[places[k]] = source[k]

    return Kernel(place_values)
