"""Compressed sparse rows, cut up for the cache and for vector lanes.

The weight is cut into cells of `WINDOW` outputs by a panel of inputs, so that one byte can name either. Within a cell
the rows are sorted by length and taken `SLICE` at a time. A slice stores the first entry of each of its rows, then
the second of each, and so on, with short rows padded. Neighbours in that order are nearly equal in length, so the
padding is a few percent, and every loop serves a whole slice.

| index   | holds                                                              |
|---------|--------------------------------------------------------------------|
| cells   | where each cell's slices start; cells go panel by panel            |
| starts  | where each slice's values start                                    |
| targets | for each row of each slice, its output within the window           |
| columns | for each value, its input within the panel, or `PADDING`           |
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

import sparseframe as sf
from sparseframe_layouts.schedule import Product, Work, scale_arguments
from sparseframe_layouts.strips import Products

SLICE = 8
WINDOW = 128
PANEL = 192  # times a tile of 32 rows is 24 KiB, which stays in the L1 cache
PADDING = 255  # the kernel keeps this input at zero

_CYCLES = {1: 0.92, 2: 1.1, 4: 1.4, 8: 1.5, 16: 2.1, 32: 3.3}
_PADDED, _WIDENING = 1.05, 1.1  # entries stored for each real one, and the time of narrow values over floats
_INDICES = {"cells": torch.int64, "starts": torch.int64, "targets": torch.uint8, "columns": torch.uint8}


class CsrLayout(sf.Layout):
    """Any pattern, at a little over five bytes for each non-zero."""

    panel = PANEL

    def pack(self, weight: Tensor) -> sf.PackedWeight:
        (rows, columns), (windows, panels) = weight.indices(), _grid(weight.shape, self.panel)
        runs = (columns // self.panel).add_(
            rows, alpha=panels
        )  # a run is one row in one panel; entries come sorted by it
        distinct, lengths = runs.unique_consecutive(return_counts=True)
        cells, starts, targets, slots = _slices(distinct, lengths, windows, panels)
        slots += torch.arange(0, len(runs) * SLICE, SLICE, out=runs)
        within = torch.remainder(columns, self.panel, out=runs).byte()
        values = weight.values().new_zeros(int(starts[-1])).scatter_(0, slots, weight.values())
        local = torch.full_like(values, PADDING, dtype=torch.uint8).scatter_(0, slots, within)
        indices = {"cells": cells, "starts": starts, "targets": targets, "columns": local}
        return sf.PackedWeight(shape=weight.shape, values=values, indices=indices)

    def unpack(self, packed: sf.PackedWeight) -> tuple[Tensor, Tensor]:
        cells, starts, targets, local = (packed.indices[name] for name in _INDICES)
        windows = _grid(packed.shape, self.panel)[0]
        cell, slice_of_step = torch.repeat_interleave(cells.diff()), torch.repeat_interleave(starts.diff() // SLICE)
        rows = ((cell % windows * WINDOW)[:, None] + targets.view(-1, SLICE))[slice_of_step]
        columns = ((cell // windows * self.panel)[slice_of_step, None] + local.view(-1, SLICE)).flatten()
        return rows.flatten(), columns.masked_fill_(local == PADDING, packed.shape[1])

    def check(self, packed: sf.PackedWeight) -> None:
        cells, starts, targets, local = packed.vectors(_INDICES)
        windows, panels = _grid(packed.shape, self.panel)
        if len(local) != len(packed.values) or len(targets) % SLICE:
            raise sf.TensorError(
                f"{len(packed.values)} values do not go with {len(local)} columns, {len(targets)} targets"
            )
        _check_starts("cells", cells, windows * panels, len(targets) // SLICE, step=1)
        _check_starts("starts", starts, len(targets) // SLICE, len(local), step=SLICE)
        if (targets >= WINDOW).any():
            raise sf.TensorError("an index in targets is out of range")
        last_panel = local[int(starts[cells[-1 - windows]]) :]
        for part, width in (local, self.panel), (last_panel, packed.shape[1] - (panels - 1) * self.panel):
            if ((part >= width) & (part != PADDING)).any():
                raise sf.TensorError("an index in columns is out of range")

    def prepare_backward(self, packed: sf.PackedWeight) -> sf.Gradients:
        return Products(lambda: self.unpack(packed), packed.shape, (1, 1))

    def cost(self, packed: sf.PackedWeight, rows: int) -> float:
        return _work(packed.shape, steps(packed), lanes=8).cost(rows)

    def prepare_forward(self, packed: sf.PackedWeight) -> Callable[[Tensor, Tensor, Tensor, Tensor], None]:
        return self._product(packed, "float32", (0, 0, 0))

    def narrow(self, precision: sf.Precision) -> Sequence[sf.NarrowLayout]:
        from sparseframe_layouts.quads import QuadLayout
        from sparseframe_layouts.windows import WindowLayout

        quads = [QuadLayout(precision)] if precision.activations else []
        return [NarrowCsrLayout(precision), *quads, *([] if precision.group_size else [WindowLayout(precision)])]

    def _product(
        self, packed: sf.PackedWeight, dtype: str, scales: Sequence[Tensor | int]
    ) -> Callable[[Tensor, Tensor, Tensor, Tensor], None]:
        from sparseframe.kernels import LANES, thread_count
        from sparseframe_layouts.csr_kernel import multiply, scratch_floats

        return Product(
            work=_work(packed.shape, steps(packed), LANES),
            unit=WINDOW,
            kernel=functools.partial(multiply, dtype=dtype, panel=self.panel),
            scratch_floats=scratch_floats,
            thread_count=thread_count,
            indices=(*safe_indices(packed), *scales),
        ).forward


class NarrowCsrLayout(CsrLayout, sf.NarrowLayout):
    """The same with narrow values. A panel lies within one group, so each run of a row has one scale."""

    name = "csr"

    def __init__(self, precision: sf.Precision) -> None:
        super().__init__(precision)
        self.panel = min(precision.group_size, 128) if precision.group_size else PANEL

    def estimate(self, weight: Tensor, rows: Sequence[int]) -> list[float]:
        count = len(weight.values())
        work = _work(weight.shape, _WIDENING * expected_steps(weight.shape, count, self.panel), self.lanes)
        return work.from_memory(_PADDED * count * (1 + weight.dtype.itemsize), rows)

    def prepare_narrow(
        self, packed: sf.PackedWeight, scales: Tensor
    ) -> Callable[[Tensor, Tensor, Tensor, Tensor], None]:
        return self._product(packed, self.precision.weights, scale_arguments(scales, self.precision.group_size))


def safe_indices(packed: sf.PackedWeight) -> tuple[Tensor, ...]:
    """No byte can point outside a tile, so with its own copy of the offsets a kernel is safe even from writes that
    torch does not count, such as through NumPy.
    """
    cells, starts, targets, columns = (packed.indices[name] for name in _INDICES)
    return cells.clone(), starts.clone(), targets, columns


def steps(packed: sf.PackedWeight) -> int:
    """Each row of a slice ends with an addition to the output, which costs about as much as two entries."""
    return len(packed.indices["columns"]) + 2 * len(packed.indices["targets"])


def expected_steps(shape: Sequence[int], count: int, panel: int) -> float:
    """`steps`, before a weight with `count` entries is packed."""
    return _PADDED * count + 2 * min(count, shape[0] * -(-shape[1] // panel))


def _slices(runs: Tensor, lengths: Tensor, windows: int, panels: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The cells, starts and targets for runs of those lengths, and each entry's slot less SLICE times its number.

    A very sparse weight has as many runs as entries, so temporaries are reused.
    """
    rows = runs // panels
    cell = runs.remainder_(panels).mul_(windows).add_(rows // WINDOW)
    counts = cell.bincount(minlength=windows * panels)
    cells = _starts((counts + SLICE - 1) // SLICE)
    lanes = (cells * SLICE - _starts(counts))[cell]  # each run's slice, times SLICE, and its place in that
    order = cell.mul_(PANEL).sub_(lengths).argsort(stable=True)
    lanes.index_add_(0, order, torch.arange(len(order), out=cell))
    by_lane = lanes.new_zeros(int(cells[-1]) * SLICE, dtype=torch.uint8)
    targets = by_lane.index_copy(0, lanes, rows.remainder_(WINDOW).byte())
    starts = _starts(by_lane.index_copy_(0, lanes, lengths.byte())[::SLICE].long() * SLICE)
    firsts = torch.index_select(starts, 0, torch.floor_divide(lanes, SLICE, out=cell), out=order)
    firsts.add_(lanes.remainder_(SLICE)).sub_(torch.cumsum(lengths, 0, out=rows).sub_(lengths), alpha=SLICE)
    return cells, starts, targets, firsts.repeat_interleave(lengths)


def _grid(shape: tuple[int, ...], panel: int) -> tuple[int, int]:
    return -(-shape[0] // WINDOW), -(-shape[1] // panel)


def _starts(sizes: Tensor) -> Tensor:
    return pad(sizes.cumsum(0), (1, 0))


def _check_starts(name: str, starts: Tensor, count: int, end: int, step: int) -> None:
    fits = len(starts) == count + 1 and starts[0] == 0 and starts[-1] == end
    if not fits or (starts[1:] < starts[:-1]).any() or (starts % step).any():
        raise sf.TensorError(f"{name} must be {count + 1} multiples of {step} that go from 0 to {end} and never fall")


def _work(shape: Sequence[int], stored: float, lanes: int) -> Work:
    cycles = {height: cost for height, cost in _CYCLES.items() if height <= 4 * lanes}
    return Work(outputs=shape[0], inputs=shape[1], stored=round(stored), cycles=cycles)
