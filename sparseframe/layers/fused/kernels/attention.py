"""Attention in float32, with a tile's queries in the lanes, and the keys and values broadcast."""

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
from sparseframe.kernels.arithmetic import broadcast, divided, filled, from_lane, minus, power_of_two
from sparseframe.kernels.compiler import subroutine
from sparseframe.layers.fused.kernels import tables
from sparseframe.layers.fused.kernels.runner import floats_at, number_at, step_kernel, table_at, width_of
from sparseframe.layers.fused.kernels.tables import WAITS_FOR_MEMORY
from sparseframe.layers.fused.plan import MASKED

LOG2_E = math.log2(math.e)
_SUMS = 24 if LANES == 16 else 12  # registers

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
def attention(width: int) -> Callable[..., None]:
    """The source is the queries. A tile is worked once for each sequence in it, so that none sees another's values."""
    together = min(MOST_TOGETHER, _SUMS * LANES // width)
    size = together * width

    def attend(
        source: Floats, target: Floats, own: Offsets, call: Offsets, task: Offsets, tile: int, scratch: Floats
    ) -> None:
        heads, sharing, depth, value_depth = own[0], own[1], own[2], own[3]
        key_row, value_row = own[4], own[5]
        scale = filled(number_at(own, 6), width)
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
            scores = advance(scratch, size - start * width)  # by token, like the biases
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
                        for k in range(depth):
                            if WAITS_FOR_MEMORY:  # this head's values
                                prefetch(rows, (value_row - key_row + k) * stride + at)
                            factors = broadcast(advance(rows, k * stride + at), 1, together, LANES)
                            sums = outer(factors, load(queries, k * width, width), sums)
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
                for at in range(low * width, high * width, width):
                    weight = power_of_two(times(minus(load(scores, at, width), top), filled(LOG2_E, width)))
                    store(scores, at, weight)
                    total = add(total, weight)
                inverse = divided(filled(1.0, width), total)

                for feature in range(0, value_depth, together):
                    sums = zeros(size)
                    key = low
                    while key < high:
                        rows, stride, stop = _rows_of(call, key, value_row + head // sharing * value_depth + feature)
                        next_keys = advance(rows, (key_row - value_row + depth) * stride + key)
                        for at in range(key, min(high, stop)):
                            if WAITS_FOR_MEMORY:
                                prefetch(next_keys, (at - key) * together)
                            factors = broadcast(advance(rows, at), stride, together, LANES)
                            sums = outer(factors, load(scores, at * width, width), sums)
                        key = stop
                    store(sums_out, 0, sums)
                    for k in range(min(together, value_depth - feature)):
                        at = (head * value_depth + feature + k) * width
                        mixed = times(load(sums_out, k * width, width), inverse)
                        store(target, at, from_lane(first_lane, mixed, load(target, at, width)))

    return attend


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
