"""The `csr` layout, in float32 and at a low precision."""

import functools
from collections.abc import Sequence

from torch import Tensor

import sparseframe as sf
from sparseframe_layouts.csr import PANEL, WINDOW
from sparseframe_layouts.csr.packing import PADDING_FACTOR, CsrPacking, safe_indices, steps
from sparseframe_layouts.csr.quads.layout import QuadLayout
from sparseframe_layouts.csr.windows.layout import WindowLayout
from sparseframe_layouts.schedule import CostModel, Forward, prepare_matmul, scale_arguments
from sparseframe_layouts.torch_layouts.strips import StripMatmuls

_CYCLES = {1: 0.92, 2: 1.1, 4: 1.4, 8: 1.5, 16: 2.1, 32: 3.3}
_UPCAST_FACTOR = 1.1  # the time of low-precision values over that of floats


class CsrLayout(CsrPacking):
    """Holds any pattern, at a little over five bytes for each non-zero."""

    def prepare_backward(self, packed: sf.PackedWeight) -> sf.Gradients:
        return StripMatmuls(lambda: self.unpack(packed), packed.shape)

    def cost(self, packed: sf.PackedWeight, rows: int) -> float:
        return _costs(packed.shape, steps(packed), lanes=8).cost(rows)

    def prepare_forward(self, packed: sf.PackedWeight) -> Forward:
        return self._prepare(packed, "float32", (0, 0, 0))

    def narrow(self, precision: sf.Precision) -> Sequence[sf.NarrowLayout]:
        quads = [QuadLayout(precision)] if precision.activations else []
        windows = [] if precision.group_size else [WindowLayout(precision)]
        return [LowPrecisionCsrLayout(precision), *quads, *windows]

    def _prepare(self, packed: sf.PackedWeight, dtype: str, scales: Sequence[Tensor | int]) -> Forward:
        from sparseframe.kernels import LANES
        from sparseframe_layouts.csr.kernel import matmul, scratch_floats

        costs = _costs(packed.shape, steps(packed), LANES)
        kernel = functools.partial(matmul, dtype=dtype, panel=self.panel)
        return prepare_matmul(costs, kernel, scratch_floats, (*safe_indices(packed), *scales), unit=WINDOW)


class LowPrecisionCsrLayout(CsrLayout, sf.NarrowLayout):
    """Holds bfloat16 or int8 values. A panel lies within one group, so each run of a row has one scale."""

    name = "csr"

    def __init__(self, precision: sf.Precision) -> None:
        super().__init__(precision)
        self.panel = min(precision.group_size, 128) if precision.group_size else PANEL

    def estimate(self, weight: Tensor, rows: Sequence[int]) -> list[float]:
        count = len(weight.values())
        costs = _costs(weight.shape, _UPCAST_FACTOR * self._expected_steps(weight.shape, count), self.lanes)
        return costs.from_memory(PADDING_FACTOR * count * (1 + weight.dtype.itemsize), rows)

    def prepare_narrow(self, packed: sf.PackedWeight, scales: Tensor) -> Forward:
        return self._prepare(packed, self.precision.weights, scale_arguments(scales, self.precision.group_size))


def _costs(shape: Sequence[int], stored: float, lanes: int) -> CostModel:
    return CostModel(shape, stored, {height: cost for height, cost in _CYCLES.items() if height <= 4 * lanes})
