"""The product with a packed N:M weight: outputs in the vector lanes for a few rows, rows in the lanes for many."""

import functools

import torch

from sparseframe.kernels import (
    LANES,
    POINTERS,
    Floats,
    Kernel,
    Words,
    add,
    advance,
    fma,
    gather_fields,
    load,
    pick,
    prefetch,
    repeat,
    retyped,
    shift_right,
    spread,
    store,
    times,
    widen,
    zeros,
)
from sparseframe_layouts.nm import BLOCK, TALLEST_PICKING_TILE, Geometry
from sparseframe_layouts.tiles import clear, from_tile, locate, to_tile

_HAS_LARGE_L1 = torch.cpu.get_capabilities().get("l1d_cache_size", 0) >= 48 * 1024
_INPUT_TILE_FLOATS = 1024 * (6 if LANES < 16 else 8 if _HAS_LARGE_L1 else 4)  # stays in the L1 cache
_LINE = 16  # floats
_POSITIONS_AHEAD = 128  # words
_LONGEST_WORD = 64  # inputs
_READ_AHEAD = {"float32": 128, "bfloat16": 1024, "int8": 2048}  # values


def scratch_floats(inputs: int, height: int, span: int) -> int:
    """Room for a tile of inputs, one of outputs, and a block's widened values for those inputs."""
    if height <= TALLEST_PICKING_TILE:
        return (BLOCK + inputs + _LONGEST_WORD) * height
    return max(_INPUT_TILE_FLOATS, _LONGEST_WORD * height) + span * height + _INPUT_TILE_FLOATS


@functools.cache
def multiply(geometry: Geometry, height: int, dtype: str, has_groups: bool) -> Kernel:
    """The kernel for tiles of `height` rows."""
    build = _picking if height <= TALLEST_PICKING_TILE else _tiled
    return build(geometry.n, geometry.m, geometry.bits, geometry.groups, height, dtype, has_groups)


def _picking(n: int, m: int, bits: int, groups: int, height: int, dtype: str, has_groups: bool) -> Kernel:
    """Each lane is an output, and picks its input from the group with a permute. The weight is read once, in order."""
    together = BLOCK if BLOCK * height <= 8 * LANES else LANES
    width, reach = together * height, groups * m
    # LLVM unrolls the loop over whole groups. That pays with several rows; with one or two, memory is the limit, and
    # the processor prefetches a short loop better.
    slots_per_step = n if height > 2 or dtype != "float32" else 1
    is_narrow = dtype != "float32"
    pointer, ahead, is_scaled_last = POINTERS[dtype], _READ_AHEAD[dtype], dtype == "int8" and not has_groups

    def nm_picking_product(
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
        positions: Words,
        scales: Floats,
        stride: int,
        group_shift: int,
    ) -> None:
        top, live, first, count = locate(task, rows, height, outputs, span)
        words, whole = (inputs + reach - 1) // reach, inputs // m * m
        y_tile, x_tile = scratch, advance(scratch, BLOCK * height)  # x_tile[group][row][position]
        written = whole if live == height else 0
        clear(advance(x_tile, written * height), (words * reach - written) * height)
        for r in range(live):
            row = advance(x, (top + r) * inputs)
            for k in range(0, whole, m):
                store(x_tile, k * height + r * m, load(row, k, m))
            for k in range(whole, inputs):
                x_tile[whole * height + r * m + k - whole] = row[k]

        for o in range(first, first + count, together):
            block, lane = divmod(o, BLOCK)
            sums = spare = zeros(width)
            for word in range(words):
                at = (block * words + word) * BLOCK
                where, weights = load(positions, at + lane, together), advance(values, at * groups * n + lane)
                if is_narrow:
                    prefetch(positions, at + _POSITIONS_AHEAD)
                for step in range(0, groups * n, slots_per_step):
                    table = advance(x_tile, (word * groups + step // n) * m * height)
                    for slot in range(step, step + slots_per_step):
                        prefetch(weights, slot * BLOCK + ahead)
                        factors = widen(load(weights, slot * BLOCK, together))
                        if has_groups:
                            group = (word * reach + step // n * m) >> group_shift
                            factors = times(factors, load(scales, group * stride + o, together))
                        sums = fma(repeat(factors, height), pick(table, where, height, m), sums)
                        where = shift_right(where, bits)
                        if width <= 4 * LANES:
                            sums, spare = spare, sums  # two chains of multiply-adds, while there are registers
            sums = add(sums, spare)
            store(y_tile, 0, times(sums, repeat(load(scales, o, together), height)) if is_scaled_last else sums)
            for r in range(live):
                for k in range(min(together, outputs - o)):
                    y[(top + r) * outputs + o + k] = y_tile[r * together + k] + bias[o + k]

    return Kernel(nm_picking_product)


def _tiled(n: int, m: int, bits: int, groups: int, height: int, dtype: str, has_groups: bool) -> Kernel:
    """Each lane is a row, and each stored value is multiplied into all of them."""
    together = 1 << (12 * LANES // height).bit_length() - 1  # 8 to 12 accumulators hide the multiply-add's latency
    width, reach = together * height, groups * m
    panel = max(1, _INPUT_TILE_FLOATS // (reach * height))  # in words
    tile_floats = max(_INPUT_TILE_FLOATS, reach * height)
    pointer, is_narrow, is_scaled = POINTERS[dtype], dtype != "float32", dtype == "int8"

    def nm_tiled_product(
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
        positions: Words,
        scales: Floats,
        stride: int,
        group_shift: int,
    ) -> None:
        top, live, first, count = locate(task, rows, height, outputs, span)
        words = (inputs + reach - 1) // reach
        x_tile, y_tile = scratch, advance(scratch, tile_floats)
        widened = advance(y_tile, span * height)
        for o in range(count):
            store(y_tile, o * height, spread(load(bias, first + o, 1), height))

        for start in range(0, words, panel):
            length = min(panel * reach, inputs - start * reach)
            if live < height or length % reach:
                clear(x_tile, tile_floats)  # padding multiplies these, and idle lanes must not hold denormals
            to_tile(advance(x, top * inputs + start * reach), inputs, x_tile, height, live, length)
            for o in range(0, count, together):
                block, lane = divmod(first + o, BLOCK)
                if is_narrow and lane == 0:  # each is used alone, so widening them there would take whole registers
                    narrow = advance(values, (block * words + start) * BLOCK * groups * n)
                    for slot in range(min(panel, words - start) * groups * n):
                        prefetch(narrow, (words * groups * n + slot) * BLOCK)
                        factors = widen(load(narrow, slot * BLOCK, BLOCK))
                        if is_scaled:
                            group = (start * reach + slot // n * m) >> group_shift
                            factors = times(factors, load(scales, group * stride + first + o, BLOCK))
                        store(widened, slot * BLOCK, factors)
                sums = load(y_tile, o * height, width)
                if LANES == 16:  # the panel is then so short that waiting for the next sums would count
                    for line in range(0, width, _LINE):
                        prefetch(y_tile, (o + together) * height + line)
                for word in range(start, min(start + panel, words)):
                    at = (block * words + word) * BLOCK
                    where = advance(positions, at + lane)
                    if is_narrow:
                        weights = advance(widened, (word - start) * BLOCK * groups * n + lane)
                    else:
                        weights = advance(retyped(values, x), at * groups * n + lane)
                        prefetch(weights, (words * BLOCK + lane) * groups * n)  # this word of the next block
                    if LANES == 16:
                        prefetch(positions, at + words * BLOCK)
                    for group in range(groups):
                        table = advance(x_tile, ((word - start) * groups + group) * m * height)
                        for slot in range(group * n, group * n + n):
                            picked = gather_fields(table, where, slot * bits, bits, together, height)
                            sums = fma(spread(load(weights, slot * BLOCK, together), height), picked, sums)
                store(y_tile, o * height, sums)

        from_tile(y_tile, height, advance(y, top * outputs + first), outputs, live, count)

    return Kernel(nm_tiled_product)
