"""Packs a weight in octets, and estimates their cost."""

from collections.abc import Sequence

import torch
from torch import Tensor

import sparseframe as sf
from sparseframe_layouts.indexing import group_slots
from sparseframe_layouts.nm import BLOCK
from sparseframe_layouts.nm.packing import check_counts
from sparseframe_layouts.schedule import CostModel, Forward, prepare_matmul, scale_arguments

_DECODING_CYCLES = 3.0  # for a register of weights, once
_CYCLES = 2.4  # for a register of weights and a row
_VNNI_CYCLES = 0.9
_NEON_CYCLES = 1.0
_PORTABLE_CYCLES = 20.0


class OctetLayout(sf.NarrowLayout):
    name = "octets"
    rounds_inputs = True

    def pack(self, weight: Tensor) -> sf.PackedWeight:
        blocks, pairs = _grid(weight.shape)
        slots = group_slots(_octets(weight), 4)
        values = weight.values().new_zeros(_stored(weight.shape)).scatter_(0, slots, weight.values())
        positions = torch.zeros_like(values, dtype=torch.uint8).scatter_(0, slots, (weight.indices()[1] & 7).byte())
        values, positions = (t.view(blocks, BLOCK, pairs, 2, 4).permute(0, 2, 3, 1, 4) for t in (values, positions))
        indices = {"positions": (positions[:, :, 0] | positions[:, :, 1] << 4).flatten()}
        return sf.PackedWeight(shape=weight.shape, values=values.flatten(), indices=indices)

    def unpack(self, packed: sf.PackedWeight) -> tuple[Tensor, Tensor]:
        blocks, pairs = _grid(packed.shape)
        both = packed.indices["positions"].view(blocks, pairs, BLOCK, 4)
        firsts = 8 * torch.arange(2 * pairs, device=packed.values.device).view(pairs, 2, 1, 1)
        columns = firsts + (torch.stack([both, both >> 4], 2) & 7)
        rows = torch.arange(blocks * BLOCK, device=packed.values.device).view(blocks, 1, 1, BLOCK, 1)
        return rows.expand_as(columns).flatten(), columns.flatten()

    def check(self, packed: sf.PackedWeight) -> None:
        packed.vectors({"positions": torch.uint8})
        check_counts(packed, _stored(packed.shape), _stored(packed.shape) // 2)

    def estimate(self, weight: Tensor, rows: Sequence[int]) -> list[float]:
        _octets(weight)
        return self._costs(weight.shape, self.lanes).from_memory(1.5 * _stored(weight.shape), rows)

    def prepare_narrow(self, packed: sf.PackedWeight, scales: Tensor) -> Forward:
        from sparseframe.kernels import LANES
        from sparseframe_layouts.nm.octets.kernel import matmul, scratch_floats

        costs = self._costs(packed.shape, LANES)
        indices = (packed.indices["positions"], *scale_arguments(scales, self.precision.group_size))
        # The kernel writes each block straight to y, so no tile of outputs limits a task.
        return prepare_matmul(costs, matmul, scratch_floats, indices, unit=BLOCK, output_tile_floats=2**62)

    def _costs(self, shape: Sequence[int], lanes: int) -> CostModel:
        per_row = _PORTABLE_CYCLES if lanes == 4 else _VNNI_CYCLES if self.has_vnni else _CYCLES
        once, per_row = (0.2, _NEON_CYCLES) if self.has_dotprod else (_DECODING_CYCLES, per_row)
        heights = [height for height in (1, 2, 4, 8, 16) if height <= max(8, lanes)]
        cycles = {height: (once + per_row * height) / (4 * lanes) for height in heights}
        return CostModel(shape, _stored(shape), cycles)


def _grid(shape: Sequence[int]) -> tuple[int, int]:
    return -(-shape[0] // BLOCK), -(-shape[1] // 16)


def _stored(shape: Sequence[int]) -> int:
    blocks, pairs = _grid(shape)
    return blocks * BLOCK * pairs * 8


def _octets(weight: Tensor) -> Tensor:
    """Return the number of each entry's octet, or raise `PatternError` if one is too full."""
    rows, columns = weight.indices()
    octets: Tensor = (columns >> 3).add_(rows, alpha=2 * _grid(weight.shape)[1])
    if (octets[4:] == octets[:-4]).any():
        raise sf.PatternError("octets hold at most 4:8")
    return octets
