"""Packs a weight in windows, and estimates their cost."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

import sparseframe as sf
from sparseframe_layouts.csr.windows import BITS, BLOCK, CHUNK, STEPS, WIDTH
from sparseframe_layouts.indexing import check_offsets, offsets
from sparseframe_layouts.schedule import CostModel, Forward, prepare_matmul, scale_arguments

_MOST_INPUTS = 2**16
_WAITS_PER_WINDOW = 1.4  # the zeros that an output takes while the window moves on by its width
_AVX512_CYCLES = (0.1, 0.14)  # for a stored value: once, and for each row
_CYCLES = (0.2, 1.0)
_TILE_CYCLES = {16: 2.8, 32: 4.4}
_INDICES = {"starts": torch.int64, "bases": torch.uint16, "positions": torch.int32, "order": torch.uint8}


class WindowLayout(sf.NarrowLayout):
    name = "windows"

    def pack(self, weight: Tensor) -> sf.PackedWeight:
        _check_width(weight.shape)
        rows, columns = weight.indices()
        lengths = rows.bincount(minlength=len(weight) + -len(weight) % BLOCK)
        numbers = torch.arange(len(lengths), device=rows.device)
        order = (numbers // CHUNK * 2 * _MOST_INPUTS - lengths).argsort(stable=True)
        ends = lengths.cumsum(0)[order].view(-1, BLOCK)
        step_of, bases = _walk(columns, ends - lengths[order].view(-1, BLOCK), ends)
        counts = ((bases < _MOST_INPUTS).sum(1) + STEPS - 1) // STEPS
        starts = offsets(counts)
        lanes = order.argsort()[rows]
        bases = bases[torch.arange(bases.shape[1], device=rows.device) < STEPS * counts[:, None]] % _MOST_INPUTS
        steps = step_of.add_(STEPS * starts[lanes // BLOCK])
        slots = steps * BLOCK + lanes % BLOCK
        values = weight.values().new_zeros(len(bases) * BLOCK).scatter_(0, slots, weight.values())
        within = torch.zeros_like(values, dtype=torch.int32).scatter_(0, slots, (columns - bases[steps]).int())
        positions = (within.view(-1, STEPS, BLOCK) << _shifts(rows.device)).sum(1, dtype=torch.int32).flatten()
        order = (order % CHUNK).byte()
        indices = {"starts": starts, "bases": bases.to(torch.uint16), "positions": positions, "order": order}
        return sf.PackedWeight(shape=weight.shape, values=values, indices=indices)

    def unpack(self, packed: sf.PackedWeight) -> tuple[Tensor, Tensor]:
        starts, bases, positions, order = (packed.indices[name] for name in _INDICES)
        within = positions.view(-1, 1, BLOCK) >> _shifts(positions.device) & WIDTH - 1
        rows = _outputs(order).view(-1, BLOCK).repeat_interleave(STEPS * starts.diff(), 0)
        return rows.flatten(), (bases.long().view(-1, STEPS, 1) + within).flatten()

    def check(self, packed: sf.PackedWeight) -> None:
        starts, bases, positions, order = packed.vectors(_INDICES)
        outputs, inputs = packed.shape
        words = len(positions) // BLOCK
        if (len(packed.values), len(bases), len(positions)) != (words * STEPS * BLOCK, words * STEPS, words * BLOCK):
            raise sf.TensorError(f"{len(packed.values)} values do not go with the bases and positions")
        blocks = -(-outputs // BLOCK)
        check_offsets("starts", starts, blocks, words)
        named = _outputs(order)
        named[:outputs] = named[:outputs].sort().values
        if (order >= CHUNK).any() or not torch.equal(named, torch.arange(blocks * BLOCK, device=order.device)):
            raise sf.TensorError("order must name each output once")
        if (bases.int() >= inputs).any():
            raise sf.TensorError("an index in bases is out of range")

    def estimate(self, weight: Tensor, rows: Sequence[int]) -> list[float]:
        _check_width(weight.shape)
        count = len(weight.values())
        stored = min(BLOCK * count, count + _WAITS_PER_WINDOW * weight.shape.numel() / WIDTH) + len(weight) * STEPS / 2
        return _costs(weight.shape, stored, self.lanes).from_memory(stored * (weight.dtype.itemsize + 0.8), rows)

    def prepare_narrow(self, packed: sf.PackedWeight, scales: Tensor) -> Forward:
        from sparseframe.kernels import LANES
        from sparseframe_layouts.csr.windows.kernel import matmul, scratch_floats

        starts, bases, positions, order = (packed.indices[name] for name in _INDICES)
        # Even a write through NumPy cannot reach these copies, and no position can leave its window.
        indices = (starts.clone(), bases.clone(), positions, order.clone(), scale_arguments(scales, None)[0])
        costs = _costs(packed.shape, len(packed.values), LANES)
        kernel = functools.partial(matmul, dtype=self.precision.weights)
        return prepare_matmul(costs, kernel, scratch_floats, indices, unit=CHUNK)


def _walk(columns: Tensor, cursors: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Return each entry's step within its block, and each block's bases, which are `_MOST_INPUTS` once it is done."""
    sentinel = len(columns)
    bases: list[Tensor] = []
    columns = torch.nn.functional.pad(columns, (0, 1), value=_MOST_INPUTS)
    steps = torch.zeros_like(columns)
    while len(bases) % STEPS or not bases or (cursors < ends).any():
        entries = cursors.where(cursors < ends, sentinel)
        nexts = columns[entries]
        bases.append(nexts.amin(1, keepdim=True))
        steps[entries] = len(bases) - 1  # the last step that sees an entry takes it
        cursors = cursors + (nexts < bases[-1] + WIDTH)
    return steps[:-1], torch.cat(bases, 1)


def _outputs(order: Tensor) -> Tensor:
    return (torch.arange(len(order), device=order.device) & -CHUNK) + order


def _shifts(device: torch.device) -> Tensor:
    return BITS * torch.arange(STEPS, dtype=torch.int32, device=device)[:, None]


def _check_width(shape: Sequence[int]) -> None:
    if shape[1] > _MOST_INPUTS:
        raise sf.PatternError(f"windows hold at most {_MOST_INPUTS:,} inputs")


def _costs(shape: Sequence[int], stored: float, lanes: int) -> CostModel:
    once, per_row = _AVX512_CYCLES if lanes == 16 else _CYCLES
    cycles = {height: once + per_row * height for height in ((1, 2, 4, 8) if lanes == 16 else (1, 2))}
    cycles |= {height: cost for height, cost in _TILE_CYCLES.items() if height <= 4 * lanes}
    return CostModel(shape, stored, cycles)
