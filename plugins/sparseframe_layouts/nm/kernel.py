"""The matmul with a packed N:M weight. The vector lanes hold outputs for a few rows, and rows for many."""

import functools

import torch

import sparseframe.kernels as sk
from sparseframe.kernels import LANES, Floats, Words
from sparseframe_layouts.nm import BLOCK, TALLEST_PERMUTING_TILE
from sparseframe_layouts.nm.packing import Geometry
from sparseframe_layouts.tiles import LINE, clear, from_tile, locate, to_tile

_HAS_LARGE_L1 = torch.cpu.get_capabilities().get("l1d_cache_size", 0) >= 48 * 1024
_INPUT_TILE_FLOATS = 1024 * (6 if LANES < 16 else 8 if _HAS_LARGE_L1 else 4)  # stays in the L1 cache
_POSITIONS_AHEAD = 128  # words
_LONGEST_WORD = 64  # inputs
_READ_AHEAD = {"float32": 128, "bfloat16": 1024, "int8": 2048}  # values


def scratch_floats(inputs: int, height: int, span: int) -> int:
    """Make room for a tile of inputs, one of outputs, and a block's dequantized values for those inputs."""
    if height <= TALLEST_PERMUTING_TILE:
        return (BLOCK + inputs + _LONGEST_WORD) * height
    return max(_INPUT_TILE_FLOATS, _LONGEST_WORD * height) + span * height + _INPUT_TILE_FLOATS


@functools.cache
def matmul(geometry: Geometry, height: int, dtype: str, has_groups: bool) -> sk.Kernel:
    build = _permuting if height <= TALLEST_PERMUTING_TILE else _tiled
    return build(geometry.n, geometry.m, geometry.bits, geometry.groups, height, dtype, has_groups)


def _permuting(n: int, m: int, bits: int, groups: int, height: int, dtype: str, has_groups: bool) -> sk.Kernel:
    """Each lane is an output, and takes its input from the group with a permute. The weight is read once, in order."""
    together = BLOCK if BLOCK * height <= 8 * LANES else LANES
    width = together * height
    word_inputs = groups * m
    is_low_precision = dtype != "float32"
    is_scaled_last = dtype == "int8" and not has_groups
    ahead = _READ_AHEAD[dtype]
    # LLVM unrolls the loop over whole groups. That pays with several rows; with one or two, memory is the limit, and
    # the processor prefetches a short loop better.
    slots_per_step = n if height > 2 or is_low_precision else 1

    def nm_permuting_matmul(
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
        positions: Words,
        scales: Floats,
        stride: int,
        group_shift: int,
    ) -> None:
        top, live, first, count = locate(task, rows, height, outputs, span)
        words = (inputs + word_inputs - 1) // word_inputs
        whole = inputs // m * m
        y_tile = scratch
        x_tile = sk.advance(scratch, BLOCK * height)  # x_tile[group][row][position]
        written = whole if live == height else 0
        clear(sk.advance(x_tile, written * height), (words * word_inputs - written) * height)
        for r in range(live):
            row = sk.advance(x, (top + r) * inputs)
            for k in range(0, whole, m):
                sk.store(x_tile, k * height + r * m, sk.load(row, k, m))
            for k in range(whole, inputs):
                x_tile[whole * height + r * m + k - whole] = row[k]

        for o in range(first, first + count, together):
            block, lane = divmod(o, BLOCK)
            sums = other_sums = sk.zeros(width)
            for word in range(words):
                at = (block * words + word) * BLOCK
                where = sk.load(positions, at + lane, together)
                weights = sk.advance(values, at * groups * n + lane)
                if is_low_precision:
                    sk.prefetch(positions, at + _POSITIONS_AHEAD)
                for step in range(0, groups * n, slots_per_step):
                    table = sk.advance(x_tile, (word * groups + step // n) * m * height)
                    for slot in range(step, step + slots_per_step):
                        sk.prefetch(weights, slot * BLOCK + ahead)
                        factors = sk.widen(sk.load(weights, slot * BLOCK, together))
                        if has_groups:
                            group = (word * word_inputs + step // n * m) >> group_shift
                            factors = sk.times(factors, sk.load(scales, group * stride + o, together))
                        sums = sk.fma(sk.repeat(factors, height), sk.pick(table, where, height, m), sums)
                        where = sk.shift_right(where, bits)
                        if width <= 4 * LANES:
                            sums, other_sums = other_sums, sums  # two chains of multiply-adds, if registers allow
            sums = sk.add(sums, other_sums)
            if is_scaled_last:
                sums = sk.times(sums, sk.repeat(sk.load(scales, o, together), height))
            sk.store(y_tile, 0, sums)
            for r in range(live):
                for k in range(min(together, outputs - o)):
                    y[(top + r) * outputs + o + k] = y_tile[r * together + k] + bias[o + k]

    return sk.Kernel(nm_permuting_matmul)


def _tiled(n: int, m: int, bits: int, groups: int, height: int, dtype: str, has_groups: bool) -> sk.Kernel:
    """Each lane is a row, and each stored value is multiplied into all of them."""
    together = 1 << (12 * LANES // height).bit_length() - 1  # 8 to 12 accumulators hide the multiply-add's latency
    width = together * height
    word_inputs = groups * m
    panel = max(1, _INPUT_TILE_FLOATS // (word_inputs * height))  # in words
    tile_floats = max(_INPUT_TILE_FLOATS, word_inputs * height)
    is_low_precision = dtype != "float32"
    is_scaled = dtype == "int8"

    def nm_tiled_matmul(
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
        positions: Words,
        scales: Floats,
        stride: int,
        group_shift: int,
    ) -> None:
        top, live, first, count = locate(task, rows, height, outputs, span)
        words = (inputs + word_inputs - 1) // word_inputs
        x_tile = scratch
        y_tile = sk.advance(scratch, tile_floats)
        dequantized = sk.advance(y_tile, span * height)
        for o in range(count):
            sk.store(y_tile, o * height, sk.spread(sk.load(bias, first + o, 1), height))

        for start in range(0, words, panel):
            length = min(panel * word_inputs, inputs - start * word_inputs)
            if live < height or length % word_inputs:
                clear(x_tile, tile_floats)  # padding multiplies these, and idle lanes must not hold denormals
            to_tile(sk.advance(x, top * inputs + start * word_inputs), inputs, x_tile, height, live, length)
            for o in range(0, count, together):
                block, lane = divmod(first + o, BLOCK)
                if is_low_precision and lane == 0:  # below, upcasting each value would take a whole register
                    stored = sk.advance(values, (block * words + start) * BLOCK * groups * n)
                    for slot in range(min(panel, words - start) * groups * n):
                        sk.prefetch(stored, (words * groups * n + slot) * BLOCK)
                        factors = sk.widen(sk.load(stored, slot * BLOCK, BLOCK))
                        if is_scaled:
                            group = (start * word_inputs + slot // n * m) >> group_shift
                            factors = sk.times(factors, sk.load(scales, group * stride + first + o, BLOCK))
                        sk.store(dequantized, slot * BLOCK, factors)
                sums = sk.load(y_tile, o * height, width)
                if LANES == 16:  # the panel is then so short that waiting for the next sums would count
                    for line in range(0, width, LINE):
                        sk.prefetch(y_tile, (o + together) * height + line)
                for word in range(start, min(start + panel, words)):
                    at = (block * words + word) * BLOCK
                    where = sk.advance(positions, at + lane)
                    if is_low_precision:
                        weights = sk.advance(dequantized, (word - start) * BLOCK * groups * n + lane)
                    else:
                        weights = sk.advance(sk.retyped(values, x), at * groups * n + lane)
                        sk.prefetch(weights, (words * BLOCK + lane) * groups * n)  # this word of the next block
                    if LANES == 16:
                        sk.prefetch(positions, at + words * BLOCK)
                    for group in range(groups):
                        table = sk.advance(x_tile, ((word - start) * groups + group) * m * height)
                        for slot in range(group * n, group * n + n):
                            gathered = sk.gather_fields(table, where, slot * bits, bits, together, height)
                            sums = sk.fma(sk.spread(sk.load(weights, slot * BLOCK, together), height), gathered, sums)
                sk.store(y_tile, o * height, sums)

        from_tile(y_tile, height, sk.advance(y, top * outputs + first), outputs, live, count)

    return sk.Kernel(nm_tiled_matmul)
