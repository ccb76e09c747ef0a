"""The product with a CSR weight. One body serves every row count: the fewer the rows, the more outputs at once."""

import functools

from sparseframe.kernels import (
    LANES,
    POINTERS,
    Bytes,
    Floats,
    Kernel,
    Offsets,
    advance,
    fma,
    gather,
    load,
    prefetch,
    scatter_add,
    spread,
    store,
    subroutine,
    times,
    widen,
    zeros,
)
from sparseframe_layouts.csr import PADDING, SLICE, WINDOW
from sparseframe_layouts.tiles import clear, from_tile, locate, to_tile

BYTE_RANGE = 256
_BYTES_AHEAD = 2048
_COLUMNS_AHEAD = 768
_LINE = 64  # bytes


def scratch_floats(height: int, span: int) -> int:
    """A tile of inputs and one of outputs, each with room for whatever a byte can name."""
    return (BYTE_RANGE + span + BYTE_RANGE) * height


@subroutine
def fetch(memory: "Floats | Bytes", start: int, count: int, per_line: int) -> None:
    for at in range(start, start + count, per_line):
        prefetch(memory, at)


@functools.cache
def multiply(height: int, dtype: str, panel: int) -> Kernel:
    """The kernel for tiles of `height` rows."""
    together = min(SLICE, 8 * LANES // height)  # eight accumulators hide the latency of the multiply-add
    width, is_scaled, pointer = together * height, dtype == "int8", POINTERS[dtype]
    values_ahead = _BYTES_AHEAD // (pointer.dtype.bitwidth // 8)

    def csr_product(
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
        cells: Offsets,
        starts: Offsets,
        targets: Bytes,
        columns: Bytes,
        scales: Floats,
        stride: int,
        group_shift: int,
    ) -> None:
        top, live, first, count = locate(task, rows, height, outputs, span)
        x_tile, y_tile = scratch, advance(scratch, BYTE_RANGE * height)
        windows = (outputs + WINDOW - 1) // WINDOW
        if live < height:
            clear(x_tile, panel * height)  # idle lanes must not hold denormals, which are slow
        store(x_tile, PADDING * height, zeros(height))
        for o in range(count):
            store(y_tile, o * height, spread(load(bias, first + o, 1), height))

        for left in range(0, inputs, panel):
            to_tile(advance(x, top * inputs + left), inputs, x_tile, height, live, min(panel, inputs - left))
            for o in range(0, count, WINDOW):
                cell = left // panel * windows + (first + o) // WINDOW
                for s in range(cells[cell], cells[cell + 1]):
                    fetch(columns, starts[s] + _COLUMNS_AHEAD, starts[s + 1] - starts[s], _LINE)
                    if height > SLICE:  # a little with each slice, fetch the next panel of x, and at the end y's rows
                        nth, beyond = s - cells[cell], inputs - left - panel
                        ahead = left + panel if beyond > 0 else height * inputs
                        row, half = divmod(o // SLICE + nth, 2)
                        if row < live:
                            fetch(x, (top + row) * inputs + ahead + half * panel // 2, panel // 2, _LINE // 4)
                        row = 2 * nth + (beyond <= 0)
                        if row < live and beyond <= panel:
                            fetch(y, (top + row) * outputs + first + o, WINDOW, _LINE // 4)
                    for lane in range(0, SLICE, together):
                        sums, at, end = zeros(width), starts[s] + lane, starts[s + 1]
                        while at < end:
                            if together == SLICE:
                                prefetch(values, at + values_ahead)
                            weights = spread(widen(load(values, at, together)), height)
                            sums = fma(weights, gather(x_tile, advance(columns, at), together, height), sums)
                            at += SLICE
                        where = advance(targets, s * SLICE + lane)
                        if is_scaled:
                            own = gather(
                                advance(scales, (left >> group_shift) * stride + first + o), where, together, 1
                            )
                            sums = times(sums, spread(own, height))
                        scatter_add(advance(y_tile, o * height), where, sums, height)

        from_tile(y_tile, height, advance(y, top * outputs + first), outputs, live, count)

    return Kernel(csr_product)
