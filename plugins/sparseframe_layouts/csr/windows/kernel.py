"""The matmul with a weight in windows. The vector lanes hold outputs for a few rows, and rows for many."""

import functools

import sparseframe.kernels as sk
from sparseframe.kernels import LANES, Bytes, Floats, Offsets, Words
from sparseframe_layouts.csr.windows import BITS, BLOCK, CHUNK, STEPS, WIDTH
from sparseframe_layouts.tiles import Shorts, clear, from_tile, locate, to_tile

_TALLEST_PERMUTING_TILE = 8
_WORDS_AHEAD = 20
_PANEL = 160  # inputs; with a last window, times a tile of 32 rows is 24 KiB
_STEPS_AT_ONCE = 64


def scratch_floats(inputs: int, height: int, span: int) -> int:
    """Make room for tiles of outputs and inputs, with a window more. Tall tiles add unpacked steps and cursors."""
    if height <= _TALLEST_PERMUTING_TILE:
        return (BLOCK + inputs + WIDTH) * height
    return (span + _PANEL + WIDTH) * height + 2 * _STEPS_AT_ONCE * BLOCK + 2 * span // BLOCK


@functools.cache
def matmul(height: int, dtype: str) -> sk.Kernel:
    return (_permuting if height <= _TALLEST_PERMUTING_TILE else _tiled)(height, dtype)


def _permuting(height: int, dtype: str) -> sk.Kernel:
    width = height * LANES
    pointer = sk.POINTERS[dtype]
    is_scaled = dtype == "int8"
    per_line = 512 // pointer.dtype.bitwidth

    def window_permuting_matmul(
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
        bases: Shorts,
        positions: Words,
        order: Bytes,
        scales: Floats,
    ) -> None:
        top, live, first, count = locate(task, rows, height, outputs, span)
        y_tile = scratch
        table = sk.advance(scratch, BLOCK * height)
        pitch = inputs + WIDTH
        for r in range(height):
            source = sk.advance(x, (top + r) * inputs)
            row = sk.advance(table, r * pitch)
            length = inputs * (r < live)
            for k in range(length):
                row[k] = source[k]
            clear(sk.advance(row, length), pitch - length)

        for o in range(first, first + count, LANES):
            block, lane = divmod(o, BLOCK)
            sums = other_sums = sk.zeros(width)
            for word in range(starts[block], starts[block + 1]):
                sk.prefetch(positions, (word + _WORDS_AHEAD) * BLOCK)
                sk.prefetch(bases, (word + 2 * _WORDS_AHEAD) * STEPS)
                where = sk.load(positions, word * BLOCK + lane, LANES)
                weights = sk.advance(values, word * STEPS * BLOCK + lane)
                for line in range(0, STEPS * BLOCK, per_line):
                    sk.prefetch(weights, _WORDS_AHEAD * STEPS * BLOCK + line)
                for step in range(STEPS):
                    windows = sk.load_rows(sk.advance(table, bases[word * STEPS + step]), pitch, height, WIDTH)
                    factors = sk.repeat(sk.widen(sk.load(weights, step * BLOCK, LANES)), height)
                    sums = sk.fma(factors, sk.pick_loaded(windows, where, WIDTH), sums)
                    where = sk.shift_right(where, BITS)
                    if height <= 2:
                        sums, other_sums = other_sums, sums  # two chains of multiply-adds
            sk.store(y_tile, 0, sk.add(sums, other_sums))
            for k in range(min(LANES, outputs - o)):
                output = (o & -CHUNK) + order[o + k]
                for r in range(live):
                    total = y_tile[r * LANES + k] * scales[output] if is_scaled else y_tile[r * LANES + k]
                    y[(top + r) * outputs + output] = total + bias[output]

    return sk.Kernel(window_permuting_matmul)


def _tiled(height: int, dtype: str) -> sk.Kernel:
    """Each block has a cursor, and takes the steps whose windows start in the panel of inputs that is in the cache."""
    together = min(8, 8 * LANES // height)
    width = together * height
    is_scaled = dtype == "int8"

    def window_tiled_matmul(
        task: int,
        scratch: Floats,
        x: Floats,
        y: Floats,
        values: sk.POINTERS[dtype],  # type: ignore[valid-type]
        bias: Floats,
        rows: int,
        span: int,
        inputs: int,
        outputs: int,
        starts: Offsets,
        bases: Shorts,
        positions: Words,
        order: Bytes,
        scales: Floats,
    ) -> None:
        top, live, first, count = locate(task, rows, height, outputs, span)
        x_tile = scratch
        upcast = sk.advance(scratch, (_PANEL + WIDTH) * height)
        columns = sk.retyped(sk.advance(upcast, _STEPS_AT_ONCE * BLOCK), order)
        y_tile = sk.advance(upcast, 2 * _STEPS_AT_ONCE * BLOCK)
        cursors = sk.retyped(sk.advance(y_tile, span * height), starts)
        blocks = (count + BLOCK - 1) // BLOCK
        for o in range(count):
            sk.store(y_tile, o * height, sk.spread(sk.load(bias, first + o, 1), height))
        for b in range(blocks):
            cursors[b] = STEPS * starts[first // BLOCK + b]

        for left in range(0, inputs, _PANEL):
            if live < height or inputs - left < _PANEL + WIDTH:
                clear(x_tile, (_PANEL + WIDTH) * height)  # padding multiplies these, and denormals are slow
            source = sk.advance(x, top * inputs + left)
            to_tile(source, inputs, x_tile, height, live, min(_PANEL + WIDTH, inputs - left))
            for b in range(blocks):
                chunk = b * BLOCK & -CHUNK
                last = STEPS * starts[first // BLOCK + b + 1]
                start = end = cursors[b]
                ahead = cursors[min(b + 1, blocks - 1)] - start
                while end == start or end == start + _STEPS_AT_ONCE:
                    start = end
                    while end < min(last, start + _STEPS_AT_ONCE) and bases[end] < left + _PANEL:
                        sk.prefetch(values, (end + ahead) * BLOCK)
                        sk.prefetch(positions, (end + ahead) // STEPS * BLOCK)
                        sk.store(upcast, (end - start) * BLOCK, sk.widen(sk.load(values, end * BLOCK, BLOCK)))
                        word, field = divmod(end, STEPS)
                        base = max(bases[end] - left, 0)
                        words = sk.load(positions, word * BLOCK, BLOCK)
                        sk.store_fields(columns, (end - start) * BLOCK, words, field * BITS, BITS, base)
                        end += 1
                    if end == start:
                        break
                    for lane in range(0, BLOCK, together):
                        sums = sk.zeros(width)
                        for at in range(lane, (end - start) * BLOCK, BLOCK):
                            gathered = sk.gather(x_tile, sk.advance(columns, at), together, height)
                            sums = sk.fma(sk.spread(sk.load(upcast, at, together), height), gathered, sums)
                        targets = sk.advance(order, first + b * BLOCK + lane)
                        if is_scaled:
                            factors = sk.gather(sk.advance(scales, first + chunk), targets, together, 1)
                            sums = sk.times(sums, sk.spread(factors, height))
                        sk.scatter_add(sk.advance(y_tile, chunk * height), targets, sums, height)
                cursors[b] = end

        from_tile(y_tile, height, sk.advance(y, top * outputs + first), outputs, live, count)

    return sk.Kernel(window_tiled_matmul)
