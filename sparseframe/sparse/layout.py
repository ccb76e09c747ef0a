"""What a layout plugin implements."""

import abc
import math
from collections.abc import Callable, Mapping

import attrs
import torch
from torch import Tensor

from sparseframe.errors import TensorError


def _two_sizes(shape: tuple[int, ...]) -> tuple[int, int]:
    outputs, inputs = shape
    return outputs, inputs


@attrs.frozen(kw_only=True, eq=False)
class PackedWeight:
    """A weight of `shape` (outputs, inputs) in some layout: 1-D `values`, and named integer tensors that place them."""

    shape: tuple[int, int] = attrs.field(converter=_two_sizes)
    values: Tensor
    indices: Mapping[str, Tensor]

    def vectors(self, dtypes: Mapping[str, torch.dtype]) -> list[Tensor]:
        """The indices named in `dtypes`. Raises `TensorError` unless they are all there is, 1-D, of those dtypes."""
        if set(dtypes) != set(self.indices):
            raise TensorError(f"expected the indices {sorted(dtypes)}, found {sorted(self.indices)}")
        for name, dtype in dtypes.items():
            index = self.indices[name]
            if index.dtype != dtype or index.dim() != 1 or not index.is_contiguous():
                raise TensorError(f"{name} must be a contiguous 1-D {dtype}, not {index.dtype} {list(index.shape)}")
        return [self.indices[name] for name in dtypes]


class Layout(abc.ABC):
    """A way to hold a sparse weight in memory.

    `pack`, `unpack` and `check` are enough for the host to run, differentiate and save a layer with plain torch.
    `prepare_forward` and `cost` make it fast. Checkpoints never hold a packed weight, so a layout may change freely.
    """

    @abc.abstractmethod
    def pack(self, weight: Tensor) -> PackedWeight:
        """Pack a coalesced COO matrix of any dtype. Raises `PatternError` if this layout cannot hold it."""

    @abc.abstractmethod
    def unpack(self, packed: PackedWeight) -> tuple[Tensor, Tensor]:
        """The row and column of each value, as int64. A place beyond the shape is padding; repeated places add up."""

    @abc.abstractmethod
    def check(self, packed: PackedWeight) -> None:
        """Raise `TensorError` unless the other methods, and the kernel, can safely use these indices."""

    def prepare_forward(self, packed: PackedWeight) -> Callable[[Tensor, Tensor, Tensor, Tensor], None] | None:
        """Return `forward(x, values, bias, y)`, which writes `x @ weight.T + bias` into `y`, or None for plain torch.

        This is called once for each set of indices, after `check`; the values may differ from call to call. The four
        tensors are contiguous float32 on the CPU, of checked sizes. `x` and `y` have any rank and are not empty.
        """
        return None

    def cost(self, packed: PackedWeight, rows: int) -> float:
        """Estimated cycles of one AVX2 core for `forward` on `rows` rows. `compress` compares these with dense."""
        return math.inf
