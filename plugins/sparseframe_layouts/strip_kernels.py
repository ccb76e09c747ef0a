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
    totals,
    zeros,
)
from sparseframe_layouts.strips import CHUNK
from sparseframe_layouts.tiles import clear, from_tile, locate, to_tile

_Shorts = types.CPointer(types.uint16)
_PLACED_PER_TASK = 2**16
_LINE, _AHEAD = 16, 256  # floats
_SQUARE = LANES * LANES
_PENDING = 64  # dot products that wait as whole registers, so that many share the shuffles that add up their lanes
PENDING_FLOATS = _PENDING * LANES


def tile_height(size: int, rows: int) -> int:
    """The lowest tile that covers the rows, up to the tallest whose sums fit the registers."""
    tallest = LANES * min(8, (16 if LANES == 16 else 8) // size)
    return min(tallest, max(LANES, 1 << (rows - 1).bit_length()))


def gradient_height(size: int, rows: int, with_product: bool) -> int:
    """As tall as the registers allow, since each entry of each tile ends in shuffles."""
    if not with_product:
        return tile_height(1, rows)
    return tile_height(size if LANES == 16 else max(2, size), rows)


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


@subroutine
def _settle(pending: Floats, count: int, sums: Floats) -> None:
    """Add the total of each of `count` registers to its sum."""
    whole = count & -LANES
    for k in range(0, whole, LANES):
        store(sums, k, add(load(sums, k, LANES), totals(load(pending, k * LANES, _SQUARE))))
    if whole < count:
        store(pending, 0, totals(load(pending, whole * LANES, _SQUARE)))
        for k in range(count - whole):
            sums[whole + k] += pending[k]


@functools.cache
def gradients(size: int, height: int, with_product: bool) -> Kernel:
    """The entries of `other.T @ x` at the stored places, and the product with x if wanted: each load of x serves both.

    A task has a span of outputs and a share of the rows, and each share has its own sums.
    """
    width, batch = size * height, _PENDING // size

    def strip_gradients(
        task: int,
        scratch: Floats,
        x: Floats,
        other: Floats,
        y: Floats,
        values: Floats,
        all_sums: Floats,
        count: int,
        share: int,
        rows: int,
        span: int,
        inputs: int,
        outputs: int,
        panel: int,
        starts: Offsets,
        columns: _Shorts,  # type: ignore[valid-type]
    ) -> None:
        first_row, row_count, first, spanned = locate(task, rows, share, outputs, span)
        sums, room = advance(all_sums, first_row // share * count), span if panel < inputs else CHUNK
        pending, x_tile = scratch, advance(scratch, PENDING_FLOATS)
        for top in range(first_row, first_row + row_count, height):
            live = min(height, rows - top)
            if live < height:
                clear(x_tile, (panel + room) * height)  # idle lanes are summed too
            for left in range(0, inputs, panel):
                to_tile(advance(x, top * inputs + left), inputs, x_tile, height, live, min(panel, inputs - left))
                runs = advance(starts, left // panel * (outputs // size))
                done = runs[first // size]
                at = done
                for chunk in range(first, first + spanned, CHUNK):
                    other_tile = advance(x_tile, (panel + (chunk - first if panel < inputs else 0)) * height)
                    y_tile, length = advance(other_tile, room * height), min(CHUNK, outputs - chunk)
                    if left == 0:
                        to_tile(advance(other, top * outputs + chunk), outputs, other_tile, height, live, length)
                    for o in range(0, length, size):
                        products = load(y_tile, o * height, width) if with_product and left else zeros(width)
                        factors, end = load(other_tile, o * height, width), runs[(chunk + o) // size + 1]
                        _fetch_ahead(other_tile, (o + size) * height, width, sums, at * size)
                        if with_product:
                            _fetch_ahead(y_tile, (o + size) * height, width, values, at * size)
                        while at < end:
                            stop, slot = min(end, done + batch), advance(pending, (at - done) * size * LANES)
                            while at < stop:
                                picked = repeat(gather(x_tile, advance(columns, at), 1, height), size)
                                if size > 1:  # the registers cannot keep them
                                    factors = load(other_tile, o * height, width)
                                store(slot, 0, dots(factors, picked, size))
                                if with_product:
                                    products = fma(spread(load(values, at * size, size), height), picked, products)
                                at, slot = at + 1, advance(slot, size * LANES)
                            if at - done == batch:
                                _settle(pending, _PENDING, advance(sums, done * size))
                                done = at
                        if with_product:
                            store(y_tile, o * height, products)
                    if with_product and left + panel >= inputs:
                        from_tile(y_tile, height, advance(y, top * outputs + chunk), outputs, live, length)
                _settle(pending, (at - done) * size, advance(sums, done * size))

    return Kernel(strip_gradients)


def place(shares: Tensor, places: Tensor, target: Tensor) -> None:
    """`target[places] = shares.sum(0)`, for distinct int32 places, which torch would first widen."""
    run = _placer().job(-(-len(places) // _PLACED_PER_TASK), thread_count(), 0)
    run(shares.data_ptr(), places.data_ptr(), target.data_ptr(), *shares.shape)


@functools.cache
def _placer() -> Kernel:
    def place_sums(
        task: int, scratch: Floats, source: Floats, places: Words, target: Floats, shares: int, count: int
    ) -> None:
        for k in range(task * _PLACED_PER_TASK, min(count, (task + 1) * _PLACED_PER_TASK)):
            total = source[k]
            for share in range(1, shares):
                total += source[share * count + k]
            target[places[k]] = total

    return Kernel(place_sums)
