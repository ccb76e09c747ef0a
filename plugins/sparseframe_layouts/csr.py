"""Compressed sparse rows, cut up for the cache and for vector lanes.

The weight is cut into cells of `WINDOW` outputs by `PANEL` inputs, so that one byte can name either. Within a cell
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

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

import sparseframe as sf
from sparseframe_layouts.schedule import Product, Work
from sparseframe_layouts.strips import Products

SLICE = 8
WINDOW = 128
PANEL = 192  # times a tile of 32 rows is 24 KiB, which stays in the L1 cache
PADDING = 255  # the kernel keeps this input at zero

_CYCLES = {1: 0.92, 2: 1.1, 4: 1.4, 8: 1.5, 16: 2.1, 32: 3.3}
_INDICES = {"cells": torch.int64, "starts": torch.int64, "targets": torch.uint8, "columns": torch.uint8}


class CsrLayout(sf.Layout):
    """Any pattern, at a little over five bytes for each non-zero."""

    def pack(self, weight: Tensor) -> sf.PackedWeight:
        (rows, columns), (windows, panels) = weight.indices(), _grid(weight.shape)
        runs = (columns // PANEL).add_(rows, alpha=panels)  # a run is one row in one panel; entries come sorted by it
        distinct, lengths = runs.unique_consecutive(return_counts=True)
        cells, starts, targets, slots = _slices(distinct, lengths, windows, panels)
        slots += torch.arange(0, len(runs) * SLICE, SLICE, out=runs)
        within = torch.remainder(columns, PANEL, out=runs).byte()
        values = weight.values().new_zeros(int(starts[-1])).scatter_(0, slots, weight.values())
        local = torch.full_like(values, PADDING, dtype=torch.uint8).scatter_(0, slots, within)
        indices = {"cells": cells, "starts": starts, "targets": targets, "columns": local}
        return sf.PackedWeight(shape=weight.shape, values=values, indices=indices)

    def unpack(self, packed: sf.PackedWeight) -> tuple[Tensor, Tensor]:
        cells, starts, targets, local = (packed.indices[name] for name in _INDICES)
        windows = _grid(packed.shape)[0]
        cell, slice_of_step = torch.repeat_interleave(cells.diff()), torch.repeat_interleave(starts.diff() // SLICE)
        rows = ((cell % windows * WINDOW)[:, None] + targets.view(-1, SLICE))[slice_of_step]
        columns = ((cell // windows * PANEL)[slice_of_step, None] + local.view(-1, SLICE)).flatten()
        return rows.flatten(), columns.masked_fill_(local == PADDING, packed.shape[1])

    def check(self, packed: sf.PackedWeight) -> None:
        cells, starts, targets, local = packed.vectors(_INDICES)
        windows, panels = _grid(packed.shape)
        if len(local) != len(packed.values) or len(targets) % SLICE:
            raise sf.TensorError(
                f"{len(packed.values)} values do not go with {len(local)} columns, {len(targets)} targets"
            )
        _check_starts("cells", cells, windows * panels, len(targets) // SLICE, step=1)
        _check_starts("starts", starts, len(targets) // SLICE, len(local), step=SLICE)
        if (targets >= WINDOW).any():
            raise sf.TensorError("an index in targets is out of range")
        last_panel = local[int(starts[cells[-1 - windows]]) :]
        for part, width in (local, PANEL), (last_panel, packed.shape[1] - (panels - 1) * PANEL):
            if ((part >= width) & (part != PADDING)).any():
                raise sf.TensorError("an index in columns is out of range")

    def prepare_backward(self, packed: sf.PackedWeight) -> sf.Gradients:
        return Products(lambda: self.unpack(packed), packed.shape, (1, 1))

    def cost(self, packed: sf.PackedWeight, rows: int) -> float:
        return _work(packed, lanes=8).cost(rows)

    def prepare_forward(self, packed: sf.PackedWeight) -> Callable[[Tensor, Tensor, Tensor, Tensor], None]:
        from sparseframe.kernels import LANES, thread_count
        from sparseframe_layouts.csr_kernel import multiply, scratch_floats

        cells, starts, targets, columns = (packed.indices[name] for name in _INDICES)
        return Product(
            work=_work(packed, lanes=LANES),
            unit=WINDOW,
            kernel=multiply,
            scratch_floats=scratch_floats,
            thread_count=thread_count,
            # No byte can point outside a tile, so with its own copy of the offsets the kernel is safe even from
            # writes that torch does not count, such as through NumPy.
            indices=(cells.clone(), starts.clone(), targets, columns),
        ).forward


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


def _grid(shape: tuple[int, ...]) -> tuple[int, int]:
    return -(-shape[0] // WINDOW), -(-shape[1] // PANEL)


def _starts(sizes: Tensor) -> Tensor:
    return pad(sizes.cumsum(0), (1, 0))


def _check_starts(name: str, starts: Tensor, count: int, end: int, step: int) -> None:
    fits = len(starts) == count + 1 and starts[0] == 0 and starts[-1] == end
    if not fits or (starts[1:] < starts[:-1]).any() or (starts % step).any():
        raise sf.TensorError(f"{name} must be {count + 1} multiples of {step} that go from 0 to {end} and never fall")


def _work(packed: sf.PackedWeight, lanes: int) -> Work:
    # Each row of a slice ends with an addition to the output, which costs about as much as two entries.
    stored = len(packed.values) + 2 * len(packed.indices["targets"])
    cycles = {height: cost for height, cost in _CYCLES.items() if height <= 4 * lanes}
    return Work(outputs=packed.shape[0], inputs=packed.shape[1], stored=stored, cycles=cycles)
