"""Attention, with a tile's queries in the lanes, and the keys and values broadcast."""

import math
from collections.abc import Callable

from sparseframe.kernels import (
    LANES,
    Floats,
    Offsets,
    add,
    advance,
    fma,
    load,
    maximum,
    outer,
    prefetch,
    store,
    times,
    zeros,
)
from sparseframe.kernels.arithmetic import (
    broadcast,
    divided,
    factors_at,
    filled,
    from_lane,
    minus,
    power_of_two,
    rough_power_of_two,
)
from sparseframe.kernels.compiler import subroutine
from sparseframe.kernels.processor import REGISTERS
from sparseframe.layers.fused.kernels import tables
from sparseframe.layers.fused.kernels.bfloat16 import bfloat16_pairs, finite_bfloat16, outer_of_pairs
from sparseframe.layers.fused.kernels.runner import floats_at, number_at, step_kernel, table_at, width_of
from sparseframe.layers.fused.kernels.tables import WAITS_FOR_MEMORY
from sparseframe.layers.fused.plan import MASKED

LOG2_E = math.log2(math.e)
_LANE = tables.WIDEST - 1  # the bits of a token's number within its tile
_SUMS = 3 * REGISTERS // 4  # registers

MOST_TOGETHER = 8
"""How many keys, or rows of values, may be read past the last one."""


def scratch_floats(keys: int) -> int:
    """For the scores, the biases and the weights of a sequence with that many keys."""
    return 3 * (keys + 2 * tables.WIDEST) * tables.WIDEST


@subroutine
def heads_of(heads: int, task: Offsets) -> range:
    return range(heads * task[tables.PART] // task[tables.PARTS], heads * (task[tables.PART] + 1) // task[tables.PARTS])


@subroutine
def bias_of(call: Offsets, number: int) -> Offsets:
    return advance(call, tables.OPERANDS + number * tables.OPERAND_FIELDS + tables.BIAS)


@subroutine
def gather_biases(
    biases: Floats, width: int, bias: Offsets, call: Offsets, tile: int, sequence: int, head: int
) -> tuple[int, int]:
    """Fill a row for each of the sequence's keys. Return the first key that any query sees, and the end."""
    starts, position_of = table_at(call[tables.STARTS]), table_at(call[tables.POSITION_OF])
    start = starts[sequence]
    end = start + table_at(call[tables.KEYS])[sequence]
    first = tile * tables.WIDEST
    low, high = end, start
    for at in range(start * width, end * width):
        biases[at] = 0
    for query in range(max(first, start), min(first + width, call[tables.TOKENS], starts[sequence + 1])):
        row = sequence * bias[1] + head * bias[2] + position_of[query] * bias[3]
        for key in range(start, end):
            value = floats_at(bias[0])[row + position_of[key] * bias[4]]
            biases[key * width + query - first] = value
            if not value <= MASKED:
                low = min(low, key)
                high = max(high, key + 1)
    return low, high


@subroutine
def _rows_of(call: Offsets, token: int, row: int) -> tuple[Floats, int, int]:
    """For a token's tile: that row of what it keeps, to be indexed by token; its width; and the next tile's start."""
    first = token & -tables.WIDEST
    width = width_of(call, first // tables.WIDEST)
    offset = first * call[tables.KEPT_ROWS] + row * width - first
    return advance(floats_at(call[tables.KEPT]), offset), width, first + tables.WIDEST


@step_kernel
def attention(width: int, in_pairs: bool) -> Callable[..., None]:
    """The source is the queries. A tile is worked once for each sequence in it, so that none sees another's values.

    It reads float32, or `in_pairs` what `pairing` has written. Sums and softmax are float32 either way.
    """
    step = 1 + in_pairs
    together = min(MOST_TOGETHER, _SUMS * LANES // width)
    size = together * width

    def attend(
        source: Floats, target: Floats, own: Offsets, call: Offsets, task: Offsets, tile: int, scratch: Floats
    ) -> None:
        heads, sharing, depth, value_depth = own[0], own[1], own[2], own[3]
        key_row, value_row = own[4], own[5]
        scale = filled(number_at(own, 6), width)
        log2_e = filled(LOG2_E, width)
        bias = bias_of(call, own[7])
        starts, sequence_of = table_at(call[tables.STARTS]), table_at(call[tables.SEQUENCE_OF])
        first = tile * tables.WIDEST
        end = min(first + width, call[tables.TOKENS])
        own_heads = heads_of(heads, task)

        for sequence in range(sequence_of[first], sequence_of[end - 1] + 1):
            start = starts[sequence]
            keys = table_at(call[tables.KEYS])[sequence]
            first_lane = max(0, start - first)
            sums_out = scratch
            scores = advance(scratch, size + (1 - start) * width)  # by token, like the biases
            biases = advance(scores, (keys + together) * width)
            low, high = start, start + keys  # the keys that any query may see
            for head in own_heads:
                if bias[0] and (bias[2] or head == own_heads.start):
                    low, high = gather_biases(biases, width, bias, call, tile, sequence, head)

                queries = advance(source, head * depth * width)
                key = low
                while key < high:
                    rows, stride, stop = _rows_of(call, key, key_row + head // sharing * depth)
                    for at in range(key, min(high, stop), together):
                        sums = zeros(size)
                        for k in range((depth + step - 1) // step):
                            if WAITS_FOR_MEMORY:  # this head's values
                                for row in range(step * k, step * k + step):
                                    prefetch(rows, (value_row - key_row + row) * stride + at - in_pairs * (at & _LANE))
                            factors = factors_at(advance(rows, k * stride + at), together, LANES)
                            query = load(queries, k * width, width)
                            sums = outer_of_pairs(factors, query, sums) if in_pairs else outer(factors, query, sums)
                        store(scores, at * width, sums)
                    key = stop

                top = filled(-3e38, width)
                for at in range(low * width, high * width, width):
                    score = times(load(scores, at, width), scale)
                    if bias[0]:
                        score = add(score, load(biases, at, width))
                    store(scores, at, score)
                    top = maximum(top, score)
                total = filled(1e-30, width)
                if in_pairs:
                    store(scores, (low - 1) * width, filled(-math.inf, width))
                    store(scores, high * width, filled(-math.inf, width))
                lowest = low & -step
                for at in range(lowest * width, high * width, step * width):
                    exponent = times(minus(load(scores, at, width), top), log2_e)
                    weight = rough_power_of_two(exponent) if in_pairs else power_of_two(exponent)
                    total = add(total, weight)
                    if in_pairs:
                        second = rough_power_of_two(times(minus(load(scores, at + width, width), top), log2_e))
                        total = add(total, second)
                        weight = bfloat16_pairs(weight, second)
                    store(scores, at, weight)
                inverse = divided(filled(1.0, width), total)

                for feature in range(0, value_depth, together):
                    sums = zeros(size)
                    key = lowest
                    while key < high:
                        rows, stride, stop = _rows_of(call, key, value_row + head // sharing * value_depth + feature)
                        next_keys = advance(rows, (key_row - value_row + depth) * stride + key)
                        for at in range(key, min(high, stop), step):
                            if WAITS_FOR_MEMORY:
                                prefetch(next_keys, (at - key) * together)
                            column = at - in_pairs * (at & _LANE) // 2
                            factors = broadcast(advance(rows, column), stride, together, LANES)
                            weight = load(scores, at * width, width)
                            sums = outer_of_pairs(factors, weight, sums) if in_pairs else outer(factors, weight, sums)
                        key = stop
                    store(sums_out, 0, sums)
                    for k in range(min(together, value_depth - feature)):
                        at = (head * value_depth + feature + k) * width
                        mixed = times(load(sums_out, k * width, width), inverse)
                        store(target, at, from_lane(first_lane, mixed, load(target, at, width)))

    return attend


@step_kernel
def pairing(width: int) -> Callable[..., None]:
    """Rounds to bfloat16 in place. Queries and keys get two features in a lane, and values two tokens.

    A value that is not finite becomes zero, or it would reach the next sequence. Its key still shows it.
    """

    def pair(
        source: Floats, target: Floats, own: Offsets, call: Offsets, task: Offsets, tile: int, scratch: Floats
    ) -> None:
        heads, sharing, depth, value_depth = own[0], own[1], own[2], own[3]
        keys = advance(floats_at(call[tables.KEPT]), tile * tables.WIDEST * call[tables.KEPT_ROWS] + own[4] * width)
        values = advance(keys, (own[5] - own[4]) * width)
        for head in heads_of(heads, task):
            _pair_rows(advance(source, head * depth * width), depth, width)
        for head in heads_of(heads // sharing, task):
            _pair_rows(advance(keys, head * depth * width), depth, width)
            for at in range(head * value_depth * width, (head + 1) * value_depth * width, width):
                store(values, at, finite_bfloat16(load(values, at, width)))

    return pair


@subroutine
def _pair_rows(rows: Floats, count: int, width: int) -> None:
    for row in range(0, count, 2):
        for at in range(row * width, (row + 1) * width, LANES):
            second = load(rows, at + width, LANES) if row + 1 < count else zeros(LANES)
            store(rows, at - row // 2 * width, bfloat16_pairs(load(rows, at, LANES), second))


@step_kernel
def rotation(width: int) -> Callable[..., None]:
    """Rotary positions, in place on the target's heads. Features turn in pairs that lie `gap` apart."""

    def rotate(
        source: Floats, target: Floats, own: Offsets, call: Offsets, task: Offsets, tile: int, scratch: Floats
    ) -> None:
        heads, depth, turned, gap = own[0], own[1], own[2], own[3]
        operands = advance(call, tables.OPERANDS + own[4] * tables.OPERAND_FIELDS)
        first = tile * tables.WIDEST
        for number in range(2):
            table = advance(operands, tables.SINES if number else tables.COSINES)
            for lane in range(width):
                token = min(first + lane, call[tables.TOKENS] - 1)
                row = table_at(call[tables.SEQUENCE_OF])[token] * table[1]
                row += table_at(call[tables.POSITION_OF])[token] * table[2]
                for feature in range(turned):
                    scratch[(number * turned + feature) * width + lane] = floats_at(table[0])[row + feature]
        sines = advance(scratch, turned * width)
        for head in heads_of(heads, task):
            rows = advance(target, head * depth * width)
            for pair in range(turned // 2):
                one = (pair // gap * 2 * gap + pair % gap) * width
                two = one + gap * width
                x, y = load(rows, one, width), load(rows, two, width)
                store(rows, one, minus(times(x, load(scratch, one, width)), times(y, load(sines, one, width))))
                store(rows, two, fma(x, load(sines, two, width), times(y, load(scratch, two, width))))

    return rotate


@step_kernel
def caching(width: int) -> Callable[..., None]:
    """Copies the source's heads to the keys or the values of a cache."""

    def cache(
        source: Floats, target: Floats, own: Offsets, call: Offsets, task: Offsets, tile: int, scratch: Floats
    ) -> None:
        heads, depth = own[0], own[1]
        held = advance(call, tables.OPERANDS + own[2] * tables.OPERAND_FIELDS + own[3])
        first = tile * tables.WIDEST
        for head in heads_of(heads, task):
            for lane in range(min(width, call[tables.TOKENS] - first)):
                offset = table_at(call[tables.SEQUENCE_OF])[first + lane] * held[1] + head * held[2]
                offset += table_at(call[tables.POSITION_OF])[first + lane] * held[3]
                for feature in range(depth):
                    floats_at(held[0])[offset + feature] = source[(head * depth + feature) * width + lane]

    return cache
