"""The matmul with a CSR weight. One body serves every row count: the fewer the rows, the more outputs at once."""

import functools

import sparseframe.kernels as sk
from sparseframe.kernels import LANES, Bytes, Floats, Offsets
from sparseframe_layouts.csr import BYTE_RANGE, PADDING, SLICE, WINDOW
from sparseframe_layouts.tiles import clear, from_tile, locate, prefetch_range, to_tile

_BYTES_AHEAD = 2048
_COLUMNS_AHEAD = 768
_LINE = 64  # bytes


def scratch_floats(inputs: int, height: int, span: int) -> int:
    """Make room for a tile of inputs and one of outputs, each as large as a byte can index."""
    return (BYTE_RANGE + span + BYTE_RANGE) * height


@functools.cache
def matmul(height: int, dtype: str, panel: int) -> sk.Kernel:
    together = min(SLICE, 8 * LANES // height)  # eight accumulators hide the latency of the multiply-add
    width = together * height
    is_scaled = dtype == "int8"
    pointer = sk.POINTERS[dtype]
    values_ahead = _BYTES_AHEAD // (pointer.dtype.bitwidth // 8)

    def csr_matmul(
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
        x_tile = scratch
        y_tile = sk.advance(scratch, BYTE_RANGE * height)
        windows = (outputs + WINDOW - 1) // WINDOW
        if live < height:
            clear(x_tile, panel * height)  # idle lanes must not hold denormals, which are slow
        sk.store(x_tile, PADDING * height, sk.zeros(height))
        for o in range(count):
            sk.store(y_tile, o * height, sk.spread(sk.load(bias, first + o, 1), height))

        for left in range(0, inputs, panel):
            to_tile(sk.advance(x, top * inputs + left), inputs, x_tile, height, live, min(panel, inputs - left))
            for o in range(0, count, WINDOW):
                cell = left // panel * windows + (first + o) // WINDOW
                for s in range(cells[cell], cells[cell + 1]):
                    prefetch_range(columns, starts[s] + _COLUMNS_AHEAD, starts[s + 1] - starts[s], _LINE)
                    if height > SLICE:  # each slice prefetches a little of x's next panel, and at the end of y's rows
                        nth = s - cells[cell]
                        beyond = inputs - left - panel
                        ahead = left + panel if beyond > 0 else height * inputs
                        row, half = divmod(o // SLICE + nth, 2)
                        if row < live:
                            prefetch_range(x, (top + row) * inputs + ahead + half * panel // 2, panel // 2, _LINE // 4)
                        row = 2 * nth + (beyond <= 0)
                        if row < live and beyond <= panel:
                            prefetch_range(y, (top + row) * outputs + first + o, WINDOW, _LINE // 4)
                    for lane in range(0, SLICE, together):
                        sums = sk.zeros(width)
                        at = starts[s] + lane
                        end = starts[s + 1]
                        while at < end:
                            if together == SLICE:
                                sk.prefetch(values, at + values_ahead)
                            weights = sk.spread(sk.widen(sk.load(values, at, together)), height)
                            sums = sk.fma(weights, sk.gather(x_tile, sk.advance(columns, at), together, height), sums)
                            at += SLICE
                        where = sk.advance(targets, s * SLICE + lane)
                        if is_scaled:
                            cell_scales = sk.advance(scales, (left >> group_shift) * stride + first + o)
                            sums = sk.times(sums, sk.spread(sk.gather(cell_scales, where, together, 1), height))
                        sk.scatter_add(sk.advance(y_tile, o * height), where, sums, height)

        from_tile(y_tile, height, sk.advance(y, top * outputs + first), outputs, live, count)

    return sk.Kernel(csr_matmul)
