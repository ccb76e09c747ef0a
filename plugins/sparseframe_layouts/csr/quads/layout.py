"""Packs quads as the 32-bit entries of a CSR matrix, and estimates their cost."""

import functools
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

import sparseframe as sf
from sparseframe_layouts.csr import WINDOW
from sparseframe_layouts.csr.packing import CsrPacking, safe_indices, steps
from sparseframe_layouts.schedule import OUTPUT_TILE_FLOATS, CostModel, Forward, prepare_matmul, scale_arguments

_PANEL = 96  # quads; times a tile of 64 rows is 24 KiB
_LOAD_CYCLES = {1: 1.1, 2: 1.2, 4: 1.4, 8: 1.5, 16: 2.1, 32: 2.6, 64: 4.1}
_CYCLES_WITHOUT_VNNI = 2.6  # for a register


class QuadLayout(CsrPacking, sf.NarrowLayout):
    name = "quads"
    rounds_inputs = True

    def __init__(self, precision: sf.Precision) -> None:
        super().__init__(precision)
        self.panel = min(precision.group_size // 4, 64) if precision.group_size else _PANEL

    def pack(self, weight: Tensor) -> sf.PackedWeight:
        outputs, width = _in_quads(weight.shape)
        flat_indices, members = _flat_indices(weight).unique_consecutive(return_inverse=True)
        words = weight.values().new_zeros(len(flat_indices), dtype=torch.int32)
        words.view(torch.int8)[members.mul_(4).add_(weight.indices()[1] % 4)] = weight.values()
        indices = torch.stack([flat_indices // width, flat_indices % width])
        matrix = torch.sparse_coo_tensor(indices, words, (outputs, width), is_coalesced=True, check_invariants=False)
        packed = super().pack(matrix)
        return attrs.evolve(packed, shape=weight.shape, values=packed.values.view(torch.int8))

    def unpack(self, packed: sf.PackedWeight) -> tuple[Tensor, Tensor]:
        rows, quads = super().unpack(_as_csr(packed))
        return rows.repeat_interleave(4), (4 * quads[:, None] + torch.arange(4, device=quads.device)).flatten()

    def check(self, packed: sf.PackedWeight) -> None:
        if len(packed.values) % 4:
            raise sf.TensorError(f"{len(packed.values)} values are not whole quads")
        super().check(_as_csr(packed))

    def estimate(self, weight: Tensor, rows: Sequence[int]) -> list[float]:
        count = len(_flat_indices(weight).unique_consecutive())
        costs = self._costs(weight.shape, self._expected_steps(_in_quads(weight.shape), count), self.lanes)
        return costs.from_memory(5 * count, rows)

    def prepare_narrow(self, packed: sf.PackedWeight, scales: Tensor) -> Forward:
        from sparseframe.kernels import CODE_BIAS, LANES
        from sparseframe_layouts.csr.quads.kernel import matmul, scratch_floats

        costs = self._costs(packed.shape, steps(packed), LANES)
        kernel = functools.partial(matmul, panel=self.panel)
        corrections = -CODE_BIAS * self._row_sums(packed, scales) if CODE_BIAS else scales.new_zeros(len(scales))
        indices = (*safe_indices(packed), *scale_arguments(scales, self.precision.group_size), corrections)
        tile_floats = OUTPUT_TILE_FLOATS * (2 if LANES == 16 else 1)  # AVX-512 comes with a larger L2 cache
        return prepare_matmul(costs, kernel, scratch_floats, indices, unit=WINDOW, output_tile_floats=tile_floats)

    def _row_sums(self, packed: sf.PackedWeight, scales: Tensor) -> Tensor:
        rows, quads = super().unpack(_as_csr(packed))
        outputs, width = _in_quads(packed.shape)
        real = (rows < outputs) & (quads < width)
        groups = 4 * quads // (self.precision.group_size or packed.shape[1])
        sums = torch.zeros_like(scales, dtype=torch.int64)
        sums.index_put_((rows[real], groups[real]), packed.values.view(-1, 4).sum(1)[real], accumulate=True)
        return (sums * scales.double()).sum(1).float()

    def _costs(self, shape: Sequence[int], stored: float, lanes: int) -> CostModel:
        per_row = 0 if self.has_vnni or self.has_dotprod else _CYCLES_WITHOUT_VNNI / lanes * (4 if lanes == 4 else 1)
        cycles = {height: max(cost, per_row * height) for height, cost in _LOAD_CYCLES.items() if height <= 4 * lanes}
        return CostModel(shape, stored, cycles)


def _in_quads(shape: Sequence[int]) -> tuple[int, int]:
    return shape[0], -(-shape[1] // 4)


def _flat_indices(weight: Tensor) -> Tensor:
    indices = weight.indices()
    return (indices[1] >> 2).add_(indices[0], alpha=_in_quads(weight.shape)[1])


def _as_csr(packed: sf.PackedWeight) -> sf.PackedWeight:
    return attrs.evolve(packed, shape=_in_quads(packed.shape), values=packed.values[::4])
