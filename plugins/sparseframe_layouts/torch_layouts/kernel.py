"""The kernels for strips. Rows lie across the vector lanes, and a tile of inputs stays in the cache."""

import functools

import sparseframe.kernels as sk
from sparseframe.kernels import LANES, Floats, Offsets, Words
from sparseframe_layouts.tiles import LINE, Shorts, clear, from_tile, locate, prefetch_range, to_tile
from sparseframe_layouts.torch_layouts import CHUNK

SCATTERED_PER_TASK = 2**16
_AHEAD = 256  # floats
_SQUARE = LANES * LANES
_PENDING = 64  # dot products that wait as whole registers, so that many share the shuffles that add up their lanes
PENDING_FLOATS = _PENDING * LANES


def tile_height(size: int, rows: int) -> int:
    """Return the lowest tile that covers the rows, up to the tallest whose sums fit the registers."""
    tallest = LANES * min(8, (16 if LANES == 16 else 8) // size)
    return min(tallest, max(LANES, 1 << (rows - 1).bit_length()))


def gradient_height(size: int, rows: int, with_matmul: bool) -> int:
    """Return a tile as tall as the registers allow, since each entry of each tile ends in shuffles."""
    if not with_matmul:
        return tile_height(1, rows)
    return tile_height(size if LANES == 16 else max(2, size), rows)


@sk.subroutine
def _prefetch_next(tile: Floats, start: int, count: int, stream: Floats, at: int) -> None:
    """Prefetch the next output's part of the tile, and values that are about to come."""
    prefetch_range(tile, start, count, LINE)
    sk.prefetch(stream, at + _AHEAD)
    sk.prefetch(stream, at + _AHEAD + LINE)


@functools.cache
def matmul(size: int, height: int) -> sk.Kernel:
    """Compile the matmul for strips of `size` entries and tiles of `height` rows."""
    width = size * height

    def strip_matmul(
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
        columns: Shorts,
    ) -> None:
        top, live, first, count = locate(task, rows, height, outputs, span)
        if live < height:
            clear(scratch, panel * height)  # idle lanes must not hold denormals, which are slow
        for left in range(0, inputs, panel):
            to_tile(sk.advance(x, top * inputs + left), inputs, scratch, height, live, min(panel, inputs - left))
            runs = sk.advance(starts, left // panel * (outputs // size))
            for chunk in range(first, first + count, CHUNK):
                y_tile = sk.advance(scratch, (panel + (chunk - first if panel < inputs else 0)) * height)
                length = min(CHUNK, outputs - chunk)
                for o in range(0, length, size):
                    if left:
                        sums = sk.load(y_tile, o * height, width)
                    else:
                        sums = sk.spread(sk.load(bias, chunk + o, size), height)
                    at = runs[(chunk + o) // size]
                    end = runs[(chunk + o) // size + 1]
                    _prefetch_next(y_tile, (o + size) * height, width, values, at * size)
                    while at < end:
                        gathered = sk.repeat(sk.gather(scratch, sk.advance(columns, at), 1, height), size)
                        sums = sk.fma(sk.spread(sk.load(values, at * size, size), height), gathered, sums)
                        at += 1
                    sk.store(y_tile, o * height, sums)
                if left + panel >= inputs:
                    from_tile(y_tile, height, sk.advance(y, top * outputs + chunk), outputs, live, length)

    return sk.Kernel(strip_matmul)


@sk.subroutine
def _reduce(pending: Floats, count: int, sums: Floats) -> None:
    """Add the total of each of `count` registers to its sum."""
    whole = count & -LANES
    for k in range(0, whole, LANES):
        sk.store(sums, k, sk.add(sk.load(sums, k, LANES), sk.totals(sk.load(pending, k * LANES, _SQUARE))))
    if whole < count:
        sk.store(pending, 0, sk.totals(sk.load(pending, whole * LANES, _SQUARE)))
        for k in range(count - whole):
            sums[whole + k] += pending[k]


@functools.cache
def gradients(size: int, height: int, with_matmul: bool) -> sk.Kernel:
    """Compile `other.T @ x` at the stored entries, and the matmul with x if wanted, so that each load serves both.

    A task has a span of outputs and a shard of the rows, and each shard has its own sums.
    """
    width = size * height
    batch = _PENDING // size

    def strip_gradients(
        task: int,
        scratch: Floats,
        x: Floats,
        other: Floats,
        y: Floats,
        values: Floats,
        all_sums: Floats,
        count: int,
        shard: int,
        rows: int,
        span: int,
        inputs: int,
        outputs: int,
        panel: int,
        starts: Offsets,
        columns: Shorts,
    ) -> None:
        first_row, row_count, first, spanned = locate(task, rows, shard, outputs, span)
        sums = sk.advance(all_sums, first_row // shard * count)
        room = span if panel < inputs else CHUNK
        pending = scratch
        x_tile = sk.advance(scratch, PENDING_FLOATS)
        for top in range(first_row, first_row + row_count, height):
            live = min(height, rows - top)
            if live < height:
                clear(x_tile, (panel + room) * height)  # idle lanes are summed too
            for left in range(0, inputs, panel):
                to_tile(sk.advance(x, top * inputs + left), inputs, x_tile, height, live, min(panel, inputs - left))
                runs = sk.advance(starts, left // panel * (outputs // size))
                done = runs[first // size]
                at = done
                for chunk in range(first, first + spanned, CHUNK):
                    other_tile = sk.advance(x_tile, (panel + (chunk - first if panel < inputs else 0)) * height)
                    y_tile = sk.advance(other_tile, room * height)
                    length = min(CHUNK, outputs - chunk)
                    if left == 0:
                        to_tile(sk.advance(other, top * outputs + chunk), outputs, other_tile, height, live, length)
                    for o in range(0, length, size):
                        y_sums = sk.load(y_tile, o * height, width) if with_matmul and left else sk.zeros(width)
                        factors = sk.load(other_tile, o * height, width)
                        end = runs[(chunk + o) // size + 1]
                        _prefetch_next(other_tile, (o + size) * height, width, sums, at * size)
                        if with_matmul:
                            _prefetch_next(y_tile, (o + size) * height, width, values, at * size)
                        while at < end:
                            stop = min(end, done + batch)
                            slot = sk.advance(pending, (at - done) * size * LANES)
                            while at < stop:
                                gathered = sk.repeat(sk.gather(x_tile, sk.advance(columns, at), 1, height), size)
                                if size > 1:  # the registers cannot keep them
                                    factors = sk.load(other_tile, o * height, width)
                                sk.store(slot, 0, sk.dots(factors, gathered, size))
                                if with_matmul:
                                    weights = sk.spread(sk.load(values, at * size, size), height)
                                    y_sums = sk.fma(weights, gathered, y_sums)
                                at += 1
                                slot = sk.advance(slot, size * LANES)
                            if at - done == batch:
                                _reduce(pending, _PENDING, sk.advance(sums, done * size))
                                done = at
                        if with_matmul:
                            sk.store(y_tile, o * height, y_sums)
                    if with_matmul and left + panel >= inputs:
                        from_tile(y_tile, height, sk.advance(y, top * outputs + chunk), outputs, live, length)
                _reduce(pending, (at - done) * size, sk.advance(sums, done * size))

    return sk.Kernel(strip_gradients)


@functools.cache
def scatter_sums() -> sk.Kernel:
    """Compile `target[indices] = sums.sum(0)` for distinct int32 indices, which torch would first cast to int64."""

    def scatter(task: int, _: Floats, sums: Floats, indices: Words, target: Floats, shards: int, count: int) -> None:
        for k in range(task * SCATTERED_PER_TASK, min(count, (task + 1) * SCATTERED_PER_TASK)):
            total = sums[k]
            for shard in range(1, shards):
                total += sums[shard * count + k]
            target[indices[k]] = total

    return sk.Kernel(scatter)
