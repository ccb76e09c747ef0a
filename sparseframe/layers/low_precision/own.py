"""The base of the host's own low-precision kernels, which belong to no plugin's layout."""

import abc
from collections.abc import Sequence

from torch import Tensor

from sparseframe.errors import TensorError
from sparseframe.layers.precision import dequantized
from sparseframe.layers.sparse.layout import NarrowLayout, PackedWeight


class OwnLayout(NarrowLayout):
    """It has no indices, so any values of the right count are safe. Its `pack` also takes a dense matrix."""

    rounds_inputs = True

    @abc.abstractmethod
    def rows(self, packed: PackedWeight, outputs: Tensor | None) -> Tensor:
        """The matrix of codes, or its rows for a vector of checked `outputs`."""

    @abc.abstractmethod
    def _values(self, codes: Tensor) -> Tensor:
        """The matrix in the kernel's order, in any shape and any dtype of the same size."""

    @abc.abstractmethod
    def _size(self, shape: Sequence[int]) -> int:
        """The count of values."""

    def look_up(self, packed: PackedWeight, scales: Tensor, outputs: Tensor) -> Tensor:
        """Those `rows` as floats."""
        return dequantized(self.rows(packed, outputs), scales.index_select(0, outputs), self.precision)

    def pack(self, weight: Tensor) -> PackedWeight:
        values = self._values(weight).flatten().view(self.precision.dtype)
        return PackedWeight(shape=weight.shape, values=values, indices={})

    def unpack(self, packed: PackedWeight) -> tuple[Tensor, Tensor]:
        raise TensorError(f'a value of the kernel "{self.name}" need not be one weight; use rows')

    def check(self, packed: PackedWeight) -> None:
        packed.vectors({})
        if len(packed.values) != self._size(packed.shape):
            raise TensorError(f"{len(packed.values)} values do not fill the shape {packed.shape}")
