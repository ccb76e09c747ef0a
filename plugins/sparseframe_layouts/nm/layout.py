"""The `nm` layout, in float32 and at a low precision."""

import functools
import math
from collections.abc import Sequence

from torch import Tensor

import sparseframe as sf
from sparseframe_layouts.nm import BLOCK, TALLEST_PERMUTING_TILE
from sparseframe_layouts.nm.octets.layout import OctetLayout
from sparseframe_layouts.nm.packing import Geometry, NmPacking, geometry_of, tightest_geometry
from sparseframe_layouts.schedule import OUTPUT_TILE_FLOATS, CostModel, Forward, prepare_matmul, scale_arguments
from sparseframe_layouts.torch_layouts.strips import StripMatmuls

_TILE_CYCLES = {16: 2.2, 24: 2.7, 32: 3.2, 48: 4.2, 64: 5.2}
_PERMUTING_CYCLES = {4: (0.14, 0.16), 8: (0.08, 0.27), 16: (0.05, 0.62)}  # by M: once, and for each row
_AVX512_PERMUTING_CYCLES = (0.07, 0.085)  # one permute selects from a group of any size
_AVX512_TILE_CYCLES = {64: 6.0, 128: 10.0}  # only the tallest tiles beat that
_UPCAST_CYCLES = 1.0  # for a register


class NmLayout(NmPacking):
    """Holds N:M with M of 4, 8 or 16 and N up to 8. The pattern is read from the weight; 2:4 takes 53% of dense."""

    def prepare_backward(self, packed: sf.PackedWeight) -> sf.Gradients:
        return StripMatmuls(lambda: self.unpack(packed), packed.shape)

    def cost(self, packed: sf.PackedWeight, rows: int) -> float:
        return _costs(packed.shape, geometry_of(packed), lanes=8).cost(rows)

    def prepare_forward(self, packed: sf.PackedWeight) -> Forward:
        return _prepare(packed, "float32", False, (0, 0, 0))

    def narrow(self, precision: sf.Precision) -> Sequence[sf.NarrowLayout]:
        return [LowPrecisionNmLayout(precision), *([OctetLayout(precision)] if precision.activations else [])]


class LowPrecisionNmLayout(NmLayout, sf.NarrowLayout):
    name = "nm"

    def estimate(self, weight: Tensor, rows: Sequence[int]) -> list[float]:
        geometry = tightest_geometry(weight)
        costs = _costs(weight.shape, geometry, self.lanes, _UPCAST_CYCLES / self.lanes)
        return costs.from_memory(costs.stored * (weight.dtype.itemsize + geometry.bits / 8), rows)

    def prepare_narrow(self, packed: sf.PackedWeight, scales: Tensor) -> Forward:
        size = self.precision.group_size
        return _prepare(packed, self.precision.weights, size is not None, scale_arguments(scales, size))


def _prepare(packed: sf.PackedWeight, dtype: str, has_groups: bool, scales: Sequence[Tensor | int]) -> Forward:
    from sparseframe.kernels import LANES
    from sparseframe_layouts.nm.kernel import matmul, scratch_floats

    geometry = geometry_of(packed)
    costs = _costs(packed.shape, geometry, LANES)
    kernel = functools.partial(matmul, geometry, dtype=dtype, has_groups=has_groups)
    indices = (packed.indices["positions"], *scales)
    tile_floats = OUTPUT_TILE_FLOATS * (2 if LANES == 16 else 1)  # AVX-512 comes with a larger L2 cache
    return prepare_matmul(costs, kernel, scratch_floats, indices, unit=BLOCK, output_tile_floats=tile_floats)


def _costs(shape: Sequence[int], geometry: Geometry, lanes: int, upcast: float = 0) -> CostModel:
    once, per_row = _AVX512_PERMUTING_CYCLES if lanes == 16 else _PERMUTING_CYCLES[geometry.m]
    once, per_row = (2 * once, 2 * per_row) if lanes == 4 else (once, per_row)
    tiles = _AVX512_TILE_CYCLES if lanes == 16 else _TILE_CYCLES
    cycles = {height: once + per_row * height for height in range(1, TALLEST_PERMUTING_TILE + 1)}
    cycles |= {height: cost for height, cost in tiles.items() if height % lanes == 0 and height <= 8 * lanes}
    stored = math.prod(geometry.grid(shape)) * BLOCK * geometry.groups * geometry.n
    return CostModel(shape, stored, {height: cost + upcast for height, cost in cycles.items()})
