"""The matmul of quantized inputs with a weight of quads. Each lane is a row, and holds four of its int8 values."""

import functools

import sparseframe.kernels as sk
from sparseframe.kernels import CODE_BIAS, LANES, Bytes, Floats, Offsets, Words
from sparseframe_layouts.csr import BYTE_RANGE, SLICE, WINDOW
from sparseframe_layouts.tiles import LINE, clear, from_tile, locate, prefetch_range, to_tile

_TALLEST = 64
_AHEAD = 512  # entries
_SLICES = WINDOW // SLICE


def scratch_floats(inputs: int, height: int, span: int) -> int:
    """Make room for the rows' scales, tiles of inputs and outputs as large as a byte can index, and the int8 rows."""
    return _TALLEST + (BYTE_RANGE + span + BYTE_RANGE + inputs // 4 + 2 * LINE + 1) * height


@functools.cache
def matmul(height: int, panel: int) -> sk.Kernel:
    """Compile the kernel. Its integer sums cover one panel, so they are exact even as floats."""
    together = min(SLICE, 8 * LANES // height)
    width = together * height

    def quad_matmul(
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
        cells: Offsets,
        starts: Offsets,
        targets: Bytes,
        columns: Bytes,
        scales: Floats,
        stride: int,
        group_shift: int,
        corrections: Floats,
    ) -> None:
        top, live, first, count = locate(task, rows, height, outputs, span)
        quads = (inputs + 3) // 4
        windows = (outputs + WINDOW - 1) // WINDOW
        x_scales = scratch
        y_tile = sk.advance(scratch, _TALLEST + BYTE_RANGE * height)
        x_tile = sk.retyped(sk.advance(scratch, _TALLEST), values)
        codes = sk.retyped(sk.advance(y_tile, (span + BYTE_RANGE) * height), values)
        pitch = ((quads + LINE - 1) // LINE | 1) * LINE  # an odd count of lines puts the rows in different cache sets
        clear(x_scales, height)
        for r in range(live):
            x_row = sk.advance(x, (top + r) * inputs)
            x_scales[r] = sk.round_row(x_row, inputs, sk.advance(codes, r * pitch), CODE_BIAS)

        for left in range(0, quads, panel):
            to_tile(sk.advance(codes, left), pitch, x_tile, height, live, min(panel, quads - left))
            for o in range(0, count, WINDOW):
                cell = left // panel * windows + (first + o) // WINDOW
                length = min(WINDOW, count - o)
                window = sk.advance(y_tile, o * height)
                cell_scales = sk.advance(scales, (4 * left >> group_shift) * stride + first + o)
                if left == 0:
                    clear(window, WINDOW * height)
                for s in range(cells[cell], cells[cell + 1]):
                    prefetch_range(columns, starts[s] + _AHEAD, starts[s + 1] - starts[s], 4 * LINE)
                    if height >= _SLICES and left + panel >= quads:  # each slice prefetches some rows of y
                        row = (s - cells[cell]) * (height // _SLICES)
                        for r in range(row, min(row + height // _SLICES, live)):
                            prefetch_range(y, (top + r) * outputs + first + o, WINDOW, LINE)
                    for lane in range(0, SLICE, together):
                        sums = sk.integer_zeros(width)
                        at = starts[s] + lane
                        end = starts[s + 1]
                        while at < end:
                            sk.prefetch(values, at + _AHEAD)
                            weights = sk.spread(sk.load(values, at, together), height)
                            gathered = sk.gather(x_tile, sk.advance(columns, at), together, height)
                            sums = sk.dot_codes(sums, gathered, weights)
                            at += SLICE
                        where = sk.advance(targets, s * SLICE + lane)
                        scaled = sk.times(sk.widen(sums), sk.spread(sk.gather(cell_scales, where, together, 1), height))
                        sk.scatter_add(window, where, scaled, height)
                if left + panel >= quads:
                    for k in range(length):
                        total = sk.load(window, k * height, height)
                        if CODE_BIAS:
                            total = sk.add(total, sk.spread(sk.load(corrections, first + o + k, 1), height))
                        biases = sk.spread(sk.load(bias, first + o + k, 1), height)
                        sk.store(window, k * height, sk.fma(total, sk.load(x_scales, 0, height), biases))
                    from_tile(window, height, sk.advance(y, top * outputs + first + o), outputs, live, length)

    return sk.Kernel(quad_matmul)
