"""The product of rounded inputs with a weight of octets. Each lane is an output, and picks its four codes."""

import functools

from sparseframe.kernels import (
    LANES,
    Floats,
    Kernel,
    Words,
    advance,
    dot_picked,
    fma,
    integer_zeros,
    load,
    prefetch,
    repeat,
    retyped,
    round_row,
    shift_right,
    spread,
    store,
    widen,
    with_negatives,
)
from sparseframe_layouts.octets import BLOCK
from sparseframe_layouts.tiles import clear, locate

_TALLEST = 16
_LONGEST_SHIFT = 16  # a 32-bit sum holds the products of this power of two of inputs
_AHEAD = 256  # words


def scratch_floats(inputs: int, height: int, span: int) -> int:
    """The rows' steps, a tile of outputs, the table of codes, and one row's codes."""
    return _TALLEST + BLOCK * height + (inputs + 15) // 16 * (8 * height + 4)


@functools.cache
def multiply(height: int) -> Kernel:
    """The kernel for tiles of `height` rows."""
    width = height * LANES

    def octet_product(
        task: int,
        scratch: Floats,
        x: Floats,
        y: Floats,
        values: Words,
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
        pairs, run = (inputs + 15) // 16, 1 << min(group_shift, _LONGEST_SHIFT) - 4
        steps, y_tile = scratch, advance(scratch, _TALLEST)
        table = retyped(advance(y_tile, BLOCK * height), values)  # table[octet][row][word]
        codes = advance(table, 8 * pairs * height)
        for r in range(live):
            steps[r] = round_row(advance(x, (top + r) * inputs), inputs, codes, 0)
            for octet in range(2 * pairs):
                store(table, 4 * (octet * height + r), with_negatives(load(codes, 2 * octet, 2)))

        for o in range(first, first + count, LANES):
            block, lane = divmod(o, BLOCK)
            clear(y_tile, width)
            for start in range(0, pairs, run):
                sums = integer_zeros(width)
                for pair in range(start, min(start + run, pairs)):
                    at, own = (block * pairs + pair) * BLOCK, advance(table, 8 * pair * height)
                    prefetch(positions, at + _AHEAD)
                    where = load(positions, at + lane, LANES)
                    for octet in range(2):
                        prefetch(values, 2 * (at + _AHEAD) + octet * BLOCK)
                        weights = load(values, 2 * at + octet * BLOCK + lane, LANES)
                        sums = dot_picked(sums, advance(own, 4 * octet * height), where, weights)
                        where = shift_right(where, 4)
                factors = repeat(load(scales, (16 * start >> group_shift) * stride + o, LANES), height)
                store(y_tile, 0, fma(widen(sums), factors, load(y_tile, 0, width)))
            for r in range(live):
                row = advance(y, (top + r) * outputs + o)
                if o + LANES <= outputs:
                    step = spread(load(steps, r, 1), LANES)
                    store(row, 0, fma(load(y_tile, r * LANES, LANES), step, load(bias, o, LANES)))
                    prefetch(row, 2 * BLOCK)
                else:
                    for k in range(outputs - o):
                        row[k] = y_tile[r * LANES + k] * steps[r] + bias[o + k]

    return Kernel(octet_product)
