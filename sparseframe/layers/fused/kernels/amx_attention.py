"""Attention in bfloat16 on AMX, for blocks whose inputs are rounded to int8 anyway. Sums and softmax are float32.

A head's features are filled up with zeros to whole lines of bfloat16.
"""

import math
from collections.abc import Callable

from sparseframe.kernels import Floats, Offsets, add, advance, fma, load, maximum, store, times, transpose_strip, zeros
from sparseframe.kernels.arithmetic import divided, filled, from_lane, minus, rough_power_of_two
from sparseframe.layers.fused.kernels import amx, tables
from sparseframe.layers.fused.kernels.amx import LINE, ROWS
from sparseframe.layers.fused.kernels.attention import LOG2_E, bias_of, gather_biases, heads_of
from sparseframe.layers.fused.kernels.bfloat16 import bfloat16_pairs, finite_bfloat16
from sparseframe.layers.fused.kernels.runner import floats_at, number_at, step_kernel, table_at

_GAP = LINE * LINE


@step_kernel
def conversion(width: int, role: str) -> Callable[..., None]:
    """Writes "queries" as right factors, and "keys" and "values" as left ones, all times a factor.

    A value that is not finite becomes zero, or it would reach the tile's other sequences. Its key still shows it.
    """
    is_values = role == "values"
    is_keys = role == "keys"

    def convert(
        source: Floats, target: Floats, own: Offsets, call: Offsets, task: Offsets, tile: int, scratch: Floats
    ) -> None:
        heads, depth = own[0], own[1]
        factor = filled(number_at(own, 2), width)
        lines = -(-depth // ROWS)
        for head in heads_of(heads, task):
            for line in range(lines):
                rows = advance(source, (head * depth + line * ROWS) * width)
                number = head * lines + line
                converted = advance(target, number * (ROWS * LINE if is_values else LINE * width))
                for row in range(0, ROWS, 2):
                    left = depth - line * ROWS - row
                    first = times(load(rows, row * width, width), factor) if left > 0 else zeros(width)
                    second = times(load(rows, (row + 1) * width, width), factor) if left > 1 else zeros(width)
                    if is_values:
                        store(converted, row * LINE, finite_bfloat16(first))
                        store(converted, (row + 1) * LINE, finite_bfloat16(second))
                    elif is_keys:
                        store(scratch, row // 2 * width, bfloat16_pairs(first, second))
                    else:
                        amx.store_lines(advance(converted, row // 2 * LINE), _GAP, bfloat16_pairs(first, second))
                if is_keys:
                    for token in range(0, width, 4):
                        transpose_strip(advance(scratch, token), width, advance(converted, token * LINE), LINE, LINE)

    return convert


@step_kernel
def amx_attention(width: int) -> Callable[..., None]:
    """The source is the queries, scaled for powers of two. All tiles are equally wide."""

    def attend(
        source: Floats, target: Floats, own: Offsets, call: Offsets, task: Offsets, tile: int, scratch: Floats
    ) -> None:
        heads, sharing, depth, value_depth = own[0], own[1], own[2], own[3]
        all_keys = advance(floats_at(call[tables.KEPT]), own[4] * width)
        all_values = advance(floats_at(call[tables.KEPT]), own[5] * width)
        kept_rows = call[tables.KEPT_ROWS]
        lines = -(-depth // ROWS)
        value_lines = -(-value_depth // ROWS)
        bias = bias_of(call, own[7])
        starts, sequence_of = table_at(call[tables.STARTS]), table_at(call[tables.SEQUENCE_OF])
        first = tile * tables.WIDEST
        end = min(first + width, call[tables.TOKENS])
        own_heads = heads_of(heads, task)

        amx.configure()
        for sequence in range(sequence_of[first], sequence_of[end - 1] + 1):
            start = starts[sequence]
            keys = table_at(call[tables.KEYS])[sequence]
            first_lane = max(0, start - first)
            scores = advance(scratch, (2 * ROWS - start) * width)  # by token, like the biases
            biases = advance(scores, (keys + ROWS) * width)
            weights = advance(biases, (start + keys + ROWS) * width - start * width // 2)  # with two keys in a lane
            low, high = start, start + keys  # the keys that any query may see
            for head in own_heads:
                if bias[0] and (bias[2] or head == own_heads.start):
                    low, high = gather_biases(biases, width, bias, call, tile, sequence, head)
                if low >= high:
                    low = high = start | 1  # one tile of hidden keys, which gives zeros
                lowest = low & -ROWS
                highest = (high + ROWS - 1) & -ROWS

                queries = advance(source, head * lines * LINE * width)
                for key in range(lowest, highest, ROWS):
                    left = advance(all_keys, key * kept_rows + head // sharing * lines * LINE * width)
                    amx.start_product(left, queries, _GAP, width, False, advance(scores, (key - ROWS) * width))
                    for at in range(LINE * width, lines * LINE * width, LINE * width):
                        amx.add_product(advance(left, at), advance(queries, at), _GAP, width, False)
                amx.store_product(advance(scores, (highest - ROWS) * width), width)

                if bias[0]:
                    for at in range(low * width, high * width, width):
                        store(scores, at, fma(load(biases, at, width), filled(LOG2_E, width), load(scores, at, width)))
                for key in range(lowest, low):
                    store(scores, key * width, filled(-math.inf, width))
                for key in range(high, highest):
                    store(scores, key * width, filled(-math.inf, width))
                top = filled(-3e38, width)
                for at in range(lowest * width, highest * width, 2 * width):
                    top = maximum(top, maximum(load(scores, at, width), load(scores, at + width, width)))
                total = filled(1e-30, width)
                for key in range(lowest, highest, 2):
                    one = rough_power_of_two(minus(load(scores, key * width, width), top))
                    two = rough_power_of_two(minus(load(scores, (key + 1) * width, width), top))
                    pairs = advance(weights, (key & -ROWS) * width // 2 + (key & ROWS - 1) // 2 * LINE)
                    amx.store_lines(pairs, _GAP, bfloat16_pairs(one, two))
                    total = add(total, add(one, two))
                inverse = divided(filled(1.0, width), total)

                for line in range(value_lines + 1):  # each finishes the one before it
                    if line == value_lines:
                        amx.store_product(scratch, width)
                    for key in range(lowest, highest if line < value_lines else lowest, ROWS):
                        left = advance(
                            all_values, key * kept_rows + (head // sharing * value_lines + line) * ROWS * LINE
                        )
                        if key == lowest:
                            amx.start_product(left, advance(weights, key * width // 2), _GAP, width, False, scratch)
                        else:
                            amx.add_product(left, advance(weights, key * width // 2), _GAP, width, False)
                    for feature in range(max(0, line - 1) * ROWS, min(line * ROWS, value_depth)):
                        at = (head * value_depth + feature) * width
                        mixed = times(load(scratch, (feature & ROWS - 1) * width, width), inverse)
                        if first_lane:
                            mixed = from_lane(first_lane, mixed, load(target, at, width))
                        store(target, at, mixed)
        amx.release()

    return attend
