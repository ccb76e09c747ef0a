"""Packs, unpacks and checks compressed rows. The CSR layouts and the quads share this."""

from collections.abc import Sequence

import torch
from torch import Tensor

import sparseframe as sf
from sparseframe_layouts.csr import PADDING, PANEL, SLICE, WINDOW
from sparseframe_layouts.indexing import check_offsets, offsets

PADDING_FACTOR = 1.05  # entries stored for each real one
_INDICES = {"cells": torch.int64, "starts": torch.int64, "targets": torch.uint8, "columns": torch.uint8}


class CsrPacking(sf.Layout):
    panel = PANEL

    def pack(self, weight: Tensor) -> sf.PackedWeight:
        rows, columns = weight.indices()
        windows, panels = self._grid(weight.shape)
        runs = (columns // self.panel).add_(rows, alpha=panels)  # a run is one row in one panel; these come sorted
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
        windows, _ = self._grid(packed.shape)
        cell = torch.repeat_interleave(cells.diff())
        slice_of_step = torch.repeat_interleave(starts.diff() // SLICE)
        rows = ((cell % windows * WINDOW)[:, None] + targets.view(-1, SLICE))[slice_of_step]
        columns = ((cell // windows * self.panel)[slice_of_step, None] + local.view(-1, SLICE)).flatten()
        return rows.flatten(), columns.masked_fill_(local == PADDING, packed.shape[1])

    def check(self, packed: sf.PackedWeight) -> None:
        cells, starts, targets, local = packed.vectors(_INDICES)
        windows, panels = self._grid(packed.shape)
        if len(local) != len(packed.values) or len(targets) % SLICE:
            found = f"{len(local)} columns, {len(targets)} targets"
            raise sf.TensorError(f"{len(packed.values)} values do not go with {found}")
        check_offsets("cells", cells, windows * panels, len(targets) // SLICE)
        check_offsets("starts", starts, len(targets) // SLICE, len(local), step=SLICE)
        if (targets >= WINDOW).any():
            raise sf.TensorError("an index in targets is out of range")
        last_panel = local[int(starts[cells[-1 - windows]]) :]
        for part, width in (local, self.panel), (last_panel, packed.shape[1] - (panels - 1) * self.panel):
            if ((part >= width) & (part != PADDING)).any():
                raise sf.TensorError("an index in columns is out of range")

    def _expected_steps(self, shape: Sequence[int], count: int) -> float:
        """Estimate `steps` for a weight with `count` entries, without packing it."""
        return PADDING_FACTOR * count + 2 * min(count, shape[0] * self._grid(shape)[1])

    def _grid(self, shape: Sequence[int]) -> tuple[int, int]:
        return -(-shape[0] // WINDOW), -(-shape[1] // self.panel)


def steps(packed: sf.PackedWeight) -> int:
    """Count a kernel's steps. Each row of a slice ends with an addition, which costs about as much as two entries."""
    return len(packed.indices["columns"]) + 2 * len(packed.indices["targets"])


def safe_indices(packed: sf.PackedWeight) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Copy the offsets, so that even a write through NumPy cannot misdirect a kernel. No byte points outside a tile."""
    cells, starts, targets, columns = (packed.indices[name] for name in _INDICES)
    return cells.clone(), starts.clone(), targets, columns


def _slices(runs: Tensor, lengths: Tensor, windows: int, panels: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the cells, starts and targets for these runs, and each entry's slot less `SLICE` times its number.

    A very sparse weight has as many runs as entries, so temporaries are reused.
    """
    rows = runs // panels
    cell = runs.remainder_(panels).mul_(windows).add_(rows // WINDOW)
    counts = cell.bincount(minlength=windows * panels)
    cells = offsets((counts + SLICE - 1) // SLICE)
    lanes = (cells * SLICE - offsets(counts))[cell]  # becomes each run's slice times SLICE, plus its row in that
    order = cell.mul_(PANEL).sub_(lengths).argsort(stable=True)
    lanes.index_add_(0, order, torch.arange(len(order), out=cell))
    by_lane = lanes.new_zeros(int(cells[-1]) * SLICE, dtype=torch.uint8)
    targets = by_lane.index_copy(0, lanes, rows.remainder_(WINDOW).byte())
    starts = offsets(by_lane.index_copy_(0, lanes, lengths.byte())[::SLICE].long() * SLICE)
    firsts = torch.index_select(starts, 0, torch.floor_divide(lanes, SLICE, out=cell), out=order)
    firsts.add_(lanes.remainder_(SLICE)).sub_(torch.cumsum(lengths, 0, out=rows).sub_(lengths), alpha=SLICE)
    return cells, starts, targets, firsts.repeat_interleave(lengths)
