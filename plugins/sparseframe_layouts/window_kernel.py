"""The product with a weight in windows: outputs in the vector lanes for a few rows, rows in the lanes for many."""

import functools

from sparseframe.kernels import (
    LANES,
    POINTERS,
    Bytes,
    Floats,
    Kernel,
    Offsets,
    Words,
    add,
    advance,
    fma,
    gather,
    load,
    load_rows,
    pick_loaded,
    prefetch,
    repeat,
    retyped,
    scatter_add,
    shift_right,
    spread,
    store,
    store_fields,
    times,
    widen,
    zeros,
)
from sparseframe_layouts.tiles import clear, from_tile, locate, to_tile
from sparseframe_layouts.windows import BITS, BLOCK, CHUNK, STEPS, TALLEST_PICKING_TILE, WIDTH

_WORDS_AHEAD = 20
_PANEL = 160  # inputs; with a last window, times a tile of 32 rows is 24 KiB
_STEPS_AT_ONCE = 64
_Shorts = POINTERS["bfloat16"]


def scratch_floats(inputs: int, height: int, span: int) -> int:
    """Tiles of outputs and inputs, with room for a window at their end. Tall ones unpack steps, and need cursors."""
    if height <= TALLEST_PICKING_TILE:
        return (BLOCK + inputs + WIDTH) * height
    return (span + _PANEL + WIDTH) * height + 2 * _STEPS_AT_ONCE * BLOCK + 2 * span // BLOCK


@functools.cache
def multiply(height: int, dtype: str) -> Kernel:
    """The kernel for tiles of `height` rows."""
    return (_picking if height <= TALLEST_PICKING_TILE else _tiled)(height, dtype)


def _picking(height: int, dtype: str) -> Kernel:
    width, pointer, is_scaled = height * LANES, POINTERS[dtype], dtype == "int8"
    per_line = 512 // pointer.dtype.bitwidth

    def window_product(
        task: int,
        scratch: Floats,
        x: Floats,
        y: Floats,
        values: pointer,  # type: ignore[valid-type]
        bias: Floats,
        rows: int,
        span: int,
        inputs: int,
        outputs: int,
        starts: Offsets,
        bases: _Shorts,  # type: ignore[valid-type]
        positions: Words,
        order: Bytes,
        scales: Floats,
    ) -> None:
        top, live, first, count = locate(task, rows, height, outputs, span)
        y_tile, table, pitch = scratch, advance(scratch, BLOCK * height), inputs + WIDTH
        for r in range(height):
            source, row, length = advance(x, (top + r) * inputs), advance(table, r * pitch), inputs * (r < live)
            for k in range(length):
                row[k] = source[k]
            clear(advance(row, length), pitch - length)

        for o in range(first, first + count, LANES):
            block, lane = divmod(o, BLOCK)
            sums = spare = zeros(width)
            for word in range(starts[block], starts[block + 1]):
                prefetch(positions, (word + _WORDS_AHEAD) * BLOCK)
                prefetch(bases, (word + 2 * _WORDS_AHEAD) * STEPS)
                where, weights = (
                    load(positions, word * BLOCK + lane, LANES),
                    advance(values, word * STEPS * BLOCK + lane),
                )
                for line in range(0, STEPS * BLOCK, per_line):
                    prefetch(weights, _WORDS_AHEAD * STEPS * BLOCK + line)
                for step in range(STEPS):
                    windows = load_rows(advance(table, bases[word * STEPS + step]), pitch, height, WIDTH)  # type: ignore[index]
                    factors = repeat(widen(load(weights, step * BLOCK, LANES)), height)
                    sums, where = fma(factors, pick_loaded(windows, where, WIDTH), sums), shift_right(where, BITS)
                    if height <= 2:
                        sums, spare = spare, sums  # two chains of multiply-adds
            store(y_tile, 0, add(sums, spare))
            for k in range(min(LANES, outputs - o)):
                output = (o & -CHUNK) + order[o + k]
                for r in range(live):
                    total = y_tile[r * LANES + k] * scales[output] if is_scaled else y_tile[r * LANES + k]
                    y[(top + r) * outputs + output] = total + bias[output]

    return Kernel(window_product)


def _tiled(height: int, dtype: str) -> Kernel:
    """Each block has a cursor, and takes the steps whose windows start in the panel of inputs that is in the cache."""
    together, pointer, is_scaled = min(8, 8 * LANES // height), POINTERS[dtype], dtype == "int8"
    width = together * height

    def window_tiled_product(
        task: int,
        scratch: Floats,
        x: Floats,
        y: Floats,
        values: pointer,  # type: ignore[valid-type]
        bias: Floats,
        rows: int,
        span: int,
        inputs: int,
        outputs: int,
        starts: Offsets,
        bases: _Shorts,  # type: ignore[valid-type]
        positions: Words,
        order: Bytes,
        scales: Floats,
    ) -> None:
        top, live, first, count = locate(task, rows, height, outputs, span)
        x_tile, widened = scratch, advance(scratch, (_PANEL + WIDTH) * height)
        columns = retyped(advance(widened, _STEPS_AT_ONCE * BLOCK), order)
        y_tile = advance(widened, 2 * _STEPS_AT_ONCE * BLOCK)
        cursors, blocks = retyped(advance(y_tile, span * height), starts), (count + BLOCK - 1) // BLOCK
        for o in range(count):
            store(y_tile, o * height, spread(load(bias, first + o, 1), height))
        for b in range(blocks):
            cursors[b] = STEPS * starts[first // BLOCK + b]

        for left in range(0, inputs, _PANEL):
            if live < height or inputs - left < _PANEL + WIDTH:
                clear(x_tile, (_PANEL + WIDTH) * height)  # padding multiplies these, and denormals are slow
            to_tile(advance(x, top * inputs + left), inputs, x_tile, height, live, min(_PANEL + WIDTH, inputs - left))
            for b in range(blocks):
                chunk, last = b * BLOCK & -CHUNK, STEPS * starts[first // BLOCK + b + 1]
                start = end = cursors[b]
                ahead = cursors[min(b + 1, blocks - 1)] - start
                while end == start or end == start + _STEPS_AT_ONCE:
                    start = end
                    while end < min(last, start + _STEPS_AT_ONCE) and bases[end] < left + _PANEL:  # type: ignore[index]
                        prefetch(values, (end + ahead) * BLOCK)
                        prefetch(positions, (end + ahead) // STEPS * BLOCK)
                        store(widened, (end - start) * BLOCK, widen(load(values, end * BLOCK, BLOCK)))
                        word, field = divmod(end, STEPS)
                        base = max(bases[end] - left, 0)  # type: ignore[index]
                        store_fields(
                            columns,
                            (end - start) * BLOCK,
                            load(positions, word * BLOCK, BLOCK),
                            field * BITS,
                            BITS,
                            base,
                        )
                        end += 1
                    if end == start:
                        break
                    for lane in range(0, BLOCK, together):
                        sums = zeros(width)
                        for at in range(lane, (end - start) * BLOCK, BLOCK):
                            picked = gather(x_tile, advance(columns, at), together, height)
                            sums = fma(spread(load(widened, at, together), height), picked, sums)
                        targets = advance(order, first + b * BLOCK + lane)
                        if is_scaled:
                            sums = times(
                                sums, spread(gather(advance(scales, first + chunk), targets, together, 1), height)
                            )
                        scatter_add(advance(y_tile, chunk * height), targets, sums, height)
                cursors[b] = end

        from_tile(y_tile, height, advance(y, top * outputs + first), outputs, live, count)

    return Kernel(window_tiled_product)
