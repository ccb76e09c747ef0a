"""The product of rounded inputs with a weight of quads. Each lane is a row, and holds four of its codes."""

import functools

from sparseframe.kernels import (
    CODE_BIAS,
    LANES,
    Bytes,
    Floats,
    Kernel,
    Offsets,
    Words,
    add,
    advance,
    dot_codes,
    fma,
    gather,
    integer_zeros,
    load,
    prefetch,
    retyped,
    round_row,
    scatter_add,
    spread,
    store,
    subroutine,
    times,
    widen,
)
from sparseframe_layouts.csr import SLICE, WINDOW
from sparseframe_layouts.csr_kernel import BYTE_RANGE, fetch
from sparseframe_layouts.tiles import clear, from_tile, locate, to_tile

_TALLEST = 64
_AHEAD = 512  # entries
_LINE = 16  # words
_SLICES = WINDOW // SLICE


def scratch_floats(inputs: int, height: int, span: int) -> int:
    """The rows' steps, tiles of inputs and outputs with room for whatever a byte can name, and the rows' codes."""
    return _TALLEST + (BYTE_RANGE + span + BYTE_RANGE + inputs // 4 + 2 * _LINE + 1) * height


@subroutine
def _pitch(quads: int) -> int:
    """An odd count of cache lines, so that the rows fall into different sets."""
    return ((quads + _LINE - 1) // _LINE | 1) * _LINE


@functools.cache
def multiply(height: int, panel: int) -> Kernel:
    """The kernel for tiles of `height` rows. The integer sums cover one panel, so they are exact even as floats."""
    together = min(SLICE, 8 * LANES // height)
    width = together * height

    def quad_product(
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
        quads, windows = (inputs + 3) // 4, (outputs + WINDOW - 1) // WINDOW
        steps, y_tile = scratch, advance(scratch, _TALLEST + BYTE_RANGE * height)
        x_tile = retyped(advance(scratch, _TALLEST), values)
        codes, pitch = retyped(advance(y_tile, (span + BYTE_RANGE) * height), values), _pitch(quads)
        clear(steps, height)
        for r in range(live):
            steps[r] = round_row(advance(x, (top + r) * inputs), inputs, advance(codes, r * pitch), CODE_BIAS)

        for left in range(0, quads, panel):
            to_tile(advance(codes, left), pitch, x_tile, height, live, min(panel, quads - left))
            for o in range(0, count, WINDOW):
                cell, length = left // panel * windows + (first + o) // WINDOW, min(WINDOW, count - o)
                window, own = (
                    advance(y_tile, o * height),
                    advance(scales, (4 * left >> group_shift) * stride + first + o),
                )
                if left == 0:
                    clear(window, WINDOW * height)
                for s in range(cells[cell], cells[cell + 1]):
                    fetch(columns, starts[s] + _AHEAD, starts[s + 1] - starts[s], 4 * _LINE)
                    if height >= _SLICES and left + panel >= quads:  # with each slice, some of the rows to be written
                        row = (s - cells[cell]) * (height // _SLICES)
                        for r in range(row, min(row + height // _SLICES, live)):
                            fetch(y, (top + r) * outputs + first + o, WINDOW, _LINE)
                    for lane in range(0, SLICE, together):
                        sums, at, end = integer_zeros(width), starts[s] + lane, starts[s + 1]
                        while at < end:
                            prefetch(values, at + _AHEAD)
                            weights = spread(load(values, at, together), height)
                            sums = dot_codes(sums, gather(x_tile, advance(columns, at), together, height), weights)
                            at += SLICE
                        where = advance(targets, s * SLICE + lane)
                        scaled = times(widen(sums), spread(gather(own, where, together, 1), height))
                        scatter_add(window, where, scaled, height)
                if left + panel >= quads:
                    for k in range(length):
                        total = load(window, k * height, height)
                        if CODE_BIAS:
                            total = add(total, spread(load(corrections, first + o + k, 1), height))
                        shifts = spread(load(bias, first + o + k, 1), height)
                        store(window, k * height, fma(total, load(steps, 0, height), shifts))
                    from_tile(window, height, advance(y, top * outputs + first + o), outputs, live, length)

    return Kernel(quad_product)
