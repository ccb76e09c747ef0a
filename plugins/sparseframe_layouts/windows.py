"""Narrow weights in any pattern: `BLOCK` outputs walk along the inputs together, one to a vector lane.

A step has a window of `WIDTH` inputs, which AVX-512 picks from with one permute. It starts at the next input of the
output that is furthest behind. Each output takes its next value if that lies in the window, and a zero if not.
Each `CHUNK` of outputs is sorted by length, so that few wait for the others in their block.

| index     | holds                                                                         |
|-----------|-------------------------------------------------------------------------------|
| starts    | where each block's words start; a word is `STEPS` steps                       |
| bases     | for each step, the first input of its window                                  |
| positions | for each word and lane, the place of each step's value in its window: 5 bits  |
| order     | for each lane of each block, its output within the chunk                      |
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

import sparseframe as sf
from sparseframe_layouts.schedule import Product, Work, scale_arguments

BLOCK, CHUNK = 16, 64
TALLEST_PICKING_TILE = 8
WIDTH, BITS, STEPS = 32, 5, 6

_MOST_INPUTS = 2**16
_WAITS_PER_WINDOW = 1.4  # the zeros that an output takes while the window moves on by its width
_WIDE_CYCLES, _CYCLES = (0.1, 0.14), (0.2, 1.0)  # for a stored value: once, and for each row
_TILE_CYCLES = {16: 2.8, 32: 4.4}
_INDICES = {"starts": torch.int64, "bases": torch.uint16, "positions": torch.int32, "order": torch.uint8}


class WindowLayout(sf.NarrowLayout):
    name = "windows"

    def pack(self, weight: Tensor) -> sf.PackedWeight:
        _check_width(weight.shape)
        (rows, columns), outputs = weight.indices(), len(weight)
        lengths = rows.bincount(minlength=outputs + -outputs % BLOCK)
        numbers = torch.arange(len(lengths), device=rows.device)
        order = (numbers // CHUNK * 2 * _MOST_INPUTS - lengths).argsort(stable=True)
        ends = lengths.cumsum(0)[order].view(-1, BLOCK)
        step_of, bases = _walk(columns, ends - lengths[order].view(-1, BLOCK), ends)
        counts = ((bases < _MOST_INPUTS).sum(1) + STEPS - 1) // STEPS
        starts, lanes = pad(counts.cumsum(0), (1, 0)), order.argsort()[rows]
        bases = bases[torch.arange(bases.shape[1], device=rows.device) < STEPS * counts[:, None]] % _MOST_INPUTS
        steps = step_of.add_(STEPS * starts[lanes // BLOCK])
        slots = steps * BLOCK + lanes % BLOCK
        values = weight.values().new_zeros(len(bases) * BLOCK).scatter_(0, slots, weight.values())
        places = torch.zeros_like(values, dtype=torch.int32).scatter_(0, slots, (columns - bases[steps]).int())
        positions = (places.view(-1, STEPS, BLOCK) << _shifts(rows.device)).sum(1, dtype=torch.int32).flatten()
        indices = {
            "starts": starts,
            "bases": bases.to(torch.uint16),
            "positions": positions,
            "order": (order % CHUNK).byte(),
        }
        return sf.PackedWeight(shape=weight.shape, values=values, indices=indices)

    def unpack(self, packed: sf.PackedWeight) -> tuple[Tensor, Tensor]:
        starts, bases, positions, order = (packed.indices[name] for name in _INDICES)
        places = positions.view(-1, 1, BLOCK) >> _shifts(positions.device) & WIDTH - 1
        rows = _outputs(order).view(-1, BLOCK).repeat_interleave(STEPS * starts.diff(), 0)
        return rows.flatten(), (bases.long().view(-1, STEPS, 1) + places).flatten()

    def check(self, packed: sf.PackedWeight) -> None:
        starts, bases, positions, order = packed.vectors(_INDICES)
        (outputs, inputs), words = packed.shape, len(positions) // BLOCK
        if (len(packed.values), len(bases), len(positions)) != (words * STEPS * BLOCK, words * STEPS, words * BLOCK):
            raise sf.TensorError(f"{len(packed.values)} values do not go with the bases and positions")
        blocks = -(-outputs // BLOCK)
        if len(starts) != blocks + 1 or starts[0] != 0 or starts[-1] != words or (starts[1:] < starts[:-1]).any():
            raise sf.TensorError(f"starts must be {blocks + 1} numbers that go from 0 to {words} and never fall")
        named, numbers = _outputs(order), torch.arange(blocks * BLOCK, device=order.device)
        if (order >= CHUNK).any() or not torch.equal(
            torch.cat([named[:outputs].sort().values, named[outputs:]]), numbers
        ):
            raise sf.TensorError("order must name each output once")
        if (bases.int() >= inputs).any():
            raise sf.TensorError("an index in bases is out of range")

    def estimate(self, weight: Tensor, rows: Sequence[int]) -> list[float]:
        _check_width(weight.shape)
        count = len(weight.values())
        stored = min(BLOCK * count, count + _WAITS_PER_WINDOW * weight.shape.numel() / WIDTH) + len(weight) * STEPS / 2
        return _work(weight.shape, round(stored), self.lanes).from_memory(stored * (weight.dtype.itemsize + 0.8), rows)

    def prepare_narrow(
        self, packed: sf.PackedWeight, scales: Tensor
    ) -> Callable[[Tensor, Tensor, Tensor, Tensor], None]:
        from sparseframe.kernels import LANES, thread_count
        from sparseframe_layouts.window_kernel import multiply, scratch_floats

        starts, bases, positions, order = (packed.indices[name] for name in _INDICES)
        return Product(
            work=_work(packed.shape, len(packed.values), LANES),
            unit=CHUNK,
            kernel=functools.partial(multiply, dtype=self.precision.weights),
            scratch_floats=functools.partial(scratch_floats, packed.shape[1]),
            thread_count=thread_count,
            # Copies, which writes that torch does not count cannot reach. No position can leave its window.
            indices=(starts.clone(), bases.clone(), positions, order.clone(), scale_arguments(scales, None)[0]),
        ).forward


def _walk(columns: Tensor, cursors: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """The step of each entry within its block, and each block's bases, which are `_MOST_INPUTS` once it is done."""
    spare, bases = len(columns), list[Tensor]()
    columns, steps = pad(columns, (0, 1), value=_MOST_INPUTS), columns.new_zeros(spare + 1)
    while len(bases) % STEPS or not bases or (cursors < ends).any():
        entries = cursors.where(cursors < ends, spare)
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


def _work(shape: Sequence[int], stored: int, lanes: int) -> Work:
    once, per_row = _WIDE_CYCLES if lanes == 16 else _CYCLES
    cycles = {height: once + per_row * height for height in ((1, 2, 4, 8) if lanes == 16 else (1, 2))}
    cycles |= {height: cost for height, cost in _TILE_CYCLES.items() if height <= 4 * lanes}
    return Work(outputs=shape[0], inputs=shape[1], stored=stored, cycles=cycles)
