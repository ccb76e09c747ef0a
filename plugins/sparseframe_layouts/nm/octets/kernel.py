"""The matmul of quantized inputs with a weight of octets. Each lane is an output, and selects its four inputs."""

import functools

import sparseframe.kernels as sk
from sparseframe.kernels import LANES, Floats, Words
from sparseframe_layouts.nm import BLOCK
from sparseframe_layouts.tiles import clear, locate

_TALLEST = 16
_LONGEST_SHIFT = 16  # a 32-bit sum holds a dot product over this power of two of inputs
_AHEAD = 256  # words


def scratch_floats(inputs: int, height: int, span: int) -> int:
    """Make room for the rows' scales, a tile of outputs, the table of int8 inputs, and one quantized row."""
    return _TALLEST + BLOCK * height + (inputs + 15) // 16 * (8 * height + 4)


@functools.cache
def matmul(height: int) -> sk.Kernel:
    together = BLOCK if LANES == 4 and height == 1 else LANES  # outputs
    width = height * together

    def octet_matmul(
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
        pairs = (inputs + 15) // 16
        run = 1 << min(group_shift, _LONGEST_SHIFT) - 4
        x_scales = scratch
        y_tile = sk.advance(scratch, _TALLEST)
        table = sk.retyped(sk.advance(y_tile, BLOCK * height), values)  # table[octet][row][word]
        codes = sk.advance(table, 8 * pairs * height)
        for r in range(live):
            x_scales[r] = sk.round_row(sk.advance(x, (top + r) * inputs), inputs, codes, 0)
            for octet in range(2 * pairs):
                sk.store(table, 4 * (octet * height + r), sk.with_negatives(sk.load(codes, 2 * octet, 2)))

        for o in range(first, first + count, together):
            block, lane = divmod(o, BLOCK)
            clear(y_tile, width)
            for start in range(0, pairs, run):
                sums = sk.integer_zeros(width)
                for pair in range(start, min(start + run, pairs)):
                    at = (block * pairs + pair) * BLOCK
                    pair_table = sk.advance(table, 8 * pair * height)
                    sk.prefetch(positions, at + _AHEAD)
                    where = sk.load(positions, at + lane, together)
                    for octet in range(2):
                        sk.prefetch(values, 2 * (at + _AHEAD) + octet * BLOCK)
                        weights = sk.load(values, 2 * at + octet * BLOCK + lane, together)
                        sums = sk.dot_picked(sums, sk.advance(pair_table, 4 * octet * height), where, weights)
                        where = sk.shift_right(where, 4)
                factors = sk.repeat(sk.load(scales, (16 * start >> group_shift) * stride + o, together), height)
                sk.store(y_tile, 0, sk.fma(sk.widen(sums), factors, sk.load(y_tile, 0, width)))
            for r in range(live):
                row = sk.advance(y, (top + r) * outputs + o)
                if o + together <= outputs:
                    x_scale = sk.spread(sk.load(x_scales, r, 1), together)
                    sk.store(
                        row, 0, sk.fma(sk.load(y_tile, r * together, together), x_scale, sk.load(bias, o, together))
                    )
                    sk.prefetch(row, 2 * BLOCK)
                else:
                    for k in range(outputs - o):
                        row[k] = y_tile[r * together + k] * x_scales[r] + bias[o + k]

    return sk.Kernel(octet_matmul)
