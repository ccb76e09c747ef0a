"""int8 weights for int8 inputs, in any pattern: compressed rows whose entries are quads, four neighbouring inputs.

A quad is stored if any of its weights is, so blocks of 1 x 4 waste nothing. The indices are those of `csr`.
"""

import functools
from collections.abc import Callable, Sequence

import attrs
import torch
from torch import Tensor

import sparseframe as sf
from sparseframe_layouts.csr import WINDOW, CsrLayout, expected_steps, safe_indices, steps
from sparseframe_layouts.schedule import OUTPUT_TILE_FLOATS, Product, Work, scale_arguments

_PANEL = 96  # quads; times a tile of 64 rows is 24 KiB
_LOAD_CYCLES = {1: 1.1, 2: 1.2, 4: 1.4, 8: 1.5, 16: 2.1, 32: 2.6, 64: 4.1}
_CYCLES_WITHOUT_VNNI = 2.6  # for a register


class QuadLayout(sf.NarrowLayout):
    name = "quads"
    rounds_inputs = True

    def __init__(self, precision: sf.Precision) -> None:
        super().__init__(precision)
        self._csr = CsrLayout()
        self._csr.panel = min(precision.group_size // 4, 64) if precision.group_size else _PANEL

    def pack(self, weight: Tensor) -> sf.PackedWeight:
        outputs, width = _in_quads(weight.shape)
        places, members = _places(weight).unique_consecutive(return_inverse=True)
        quads = weight.values().new_zeros(4 * len(places))
        quads[members.mul_(4).add_(weight.indices()[1] % 4)] = weight.values()
        indices, words = torch.stack([places // width, places % width]), quads.view(torch.int32)
        matrix = torch.sparse_coo_tensor(indices, words, (outputs, width), is_coalesced=True, check_invariants=False)
        packed = self._csr.pack(matrix)
        return attrs.evolve(packed, shape=weight.shape, values=packed.values.view(torch.int8))

    def unpack(self, packed: sf.PackedWeight) -> tuple[Tensor, Tensor]:
        rows, quads = self._csr.unpack(_as_csr(packed))
        return rows.repeat_interleave(4), (4 * quads[:, None] + torch.arange(4, device=quads.device)).flatten()

    def check(self, packed: sf.PackedWeight) -> None:
        if len(packed.values) % 4:
            raise sf.TensorError(f"{len(packed.values)} values are not whole quads")
        self._csr.check(_as_csr(packed))

    def estimate(self, weight: Tensor, rows: Sequence[int]) -> list[float]:
        count = len(_places(weight).unique_consecutive())
        work = self._work(weight.shape, expected_steps(_in_quads(weight.shape), count, self._csr.panel), self.lanes)
        return work.from_memory(5 * count, rows)

    def prepare_narrow(
        self, packed: sf.PackedWeight, scales: Tensor
    ) -> Callable[[Tensor, Tensor, Tensor, Tensor], None]:
        from sparseframe.kernels import CODE_BIAS, LANES, thread_count
        from sparseframe_layouts.quad_kernel import multiply, scratch_floats

        corrections = -CODE_BIAS * self._row_sums(packed, scales) if CODE_BIAS else scales.new_zeros(len(scales))
        return Product(
            work=self._work(packed.shape, steps(packed), LANES),
            unit=WINDOW,
            kernel=functools.partial(multiply, panel=self._csr.panel),
            scratch_floats=functools.partial(scratch_floats, packed.shape[1]),
            thread_count=thread_count,
            indices=(*safe_indices(packed), *scale_arguments(scales, self.precision.group_size), corrections),
            output_tile_floats=OUTPUT_TILE_FLOATS * (2 if LANES == 16 else 1),
        ).forward

    def _row_sums(self, packed: sf.PackedWeight, scales: Tensor) -> Tensor:
        (rows, quads), (outputs, width) = self._csr.unpack(_as_csr(packed)), _in_quads(packed.shape)
        real, groups = (rows < outputs) & (quads < width), 4 * quads // (self.precision.group_size or packed.shape[1])
        sums = torch.zeros_like(scales, dtype=torch.int64)
        sums.index_put_((rows[real], groups[real]), packed.values.view(-1, 4).sum(1)[real], accumulate=True)
        return (sums * scales.double()).sum(1).float()

    def _work(self, shape: Sequence[int], stored: float, lanes: int) -> Work:
        per_row = 0 if self.has_vnni else _CYCLES_WITHOUT_VNNI / lanes * (4 if lanes == 4 else 1)
        cycles = {height: max(cost, per_row * height) for height, cost in _LOAD_CYCLES.items() if height <= 4 * lanes}
        return Work(outputs=shape[0], inputs=shape[1], stored=round(stored), cycles=cycles)


def _in_quads(shape: Sequence[int]) -> tuple[int, int]:
    return shape[0], -(-shape[1] // 4)


def _places(weight: Tensor) -> Tensor:
    indices = weight.indices()
    return (indices[1] >> 2).add_(indices[0], alpha=_in_quads(weight.shape)[1])


def _as_csr(packed: sf.PackedWeight) -> sf.PackedWeight:
    return attrs.evolve(packed, shape=_in_quads(packed.shape), values=packed.values[::4])
