"""What a layout plugin implements."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import attrs
import torch
from torch import Tensor

from sparseframe.errors import TensorError
from sparseframe.layers.precision import Precision

_FEATURES = torch.cpu.get_capabilities()


def _two_sizes(shape: tuple[int, ...]) -> tuple[int, int]:
    outputs, inputs = shape
    return outputs, inputs


@attrs.frozen(kw_only=True, eq=False)
class PackedWeight:
    """A weight of `shape` (outputs, inputs) in some layout: 1-D `values`, and named integer tensors that say where they lie."""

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


class Gradients(abc.ABC):
    """The backward matmuls of one weight. All tensors are contiguous float32 on the CPU, of checked sizes."""

    @abc.abstractmethod
    def of_input(self, grad: Tensor, values: Tensor, result: Tensor) -> None:
        """Write `grad @ weight` into `result`."""

    @abc.abstractmethod
    def of_values(self, grad: Tensor, x: Tensor, result: Tensor) -> None:
        """Write the entries of `grad.T @ x` at the stored positions into `result`, and zero for padding."""

    def of_both(self, grad: Tensor, x: Tensor, values: Tensor, of_input: Tensor, of_values: Tensor) -> None:
        """Write both. A layout overrides this if it can share their work."""
        self.of_input(grad, values, of_input)
        self.of_values(grad, x, of_values)


class Layout(abc.ABC):
    """A way to hold a sparse weight in memory.

    `pack`, `unpack` and `check` are enough for the host to run, differentiate and save a layer with plain torch.
    `prepare_forward`, `prepare_backward` and `cost` make it fast. Checkpoints never hold a packed weight, so a layout
    may change freely.
    """

    @abc.abstractmethod
    def pack(self, weight: Tensor) -> PackedWeight:
        """Pack a coalesced COO matrix of any dtype. Raises `PatternError` if this layout cannot hold it."""

    @abc.abstractmethod
    def unpack(self, packed: PackedWeight) -> tuple[Tensor, Tensor]:
        """The row and column of each value, as int64. A position beyond the shape is padding; repeated positions add up."""

    @abc.abstractmethod
    def check(self, packed: PackedWeight) -> None:
        """Raise `TensorError` unless the other methods, and the kernel, can safely use these indices."""

    def prepare_forward(self, packed: PackedWeight) -> Callable[[Tensor, Tensor, Tensor, Tensor], None] | None:
        """Return `forward(x, values, bias, y)`, which writes `x @ weight.T + bias` into `y`, or None for plain torch.

        This is called once for each set of indices, after `check`; the values may differ from call to call. The four
        tensors are contiguous float32 on the CPU, of checked sizes. `x` and `y` have any rank and are not empty.
        """
        return None

    def prepare_backward(self, packed: PackedWeight) -> Gradients | None:
        """Return the kernels for the gradients, or None for plain torch. It is called like `prepare_forward`."""
        return None

    def cost(self, packed: PackedWeight, rows: int) -> float:
        """Estimated cycles of one AVX2 core for `forward` on `rows` rows. `compress` compares these with dense."""
        return math.inf

    def narrow(self, precision: Precision) -> Sequence["NarrowLayout"]:
        """The ways in which this layout can run at a low precision. `compress` takes the fastest for each weight."""
        return ()


class NarrowLayout(Layout):
    """A packing of bfloat16 or int8 values, with its kernel. `name` tells it from the others of its layout.

    If it is a subclass of that layout, it must pack alike, since it then also serves a `SparseLinear` in bfloat16.
    A kernel that does not say that it `rounds_inputs` gets them rounded already, if the precision asks for that.
    `lanes`, the floats in a register, and `has_vnni` describe this processor, for `estimate`.
    """

    name: ClassVar[str]
    rounds_inputs: ClassVar[bool] = False
    lanes: ClassVar[int] = 16 if _FEATURES.get("avx512_bw") else 8 if _FEATURES.get("avx2") else 4
    has_vnni: ClassVar[bool] = bool(_FEATURES.get("avx512_vnni") or _FEATURES.get("avx_vnni"))

    def __init__(self, precision: Precision) -> None:
        self.precision = precision

    @abc.abstractmethod
    def estimate(self, weight: Tensor, rows: Sequence[int]) -> list[float]:
        """Cycles of one core for each row count, with the weight in memory. Raises `PatternError` as `pack`."""

    @abc.abstractmethod
    def prepare_narrow(self, packed: PackedWeight, scales: Tensor) -> Callable[[Tensor, Tensor, Tensor, Tensor], None]:
        """Like `prepare_forward`, for rounded values. `scales` is float32, outputs by groups; empty for bfloat16."""


class TorchLayout(Layout):
    """One of torch's own sparse layouts. `linear` and `to_dense` find it by its handler's `torch_layout`.

    A tensor may have batch axes and dense axes. Its values are taken as (count, dense axes...).
    """

    @abc.abstractmethod
    def split(self, tensor: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """A tensor's indices and values, unchecked. For a matrix, they make its `PackedWeight`."""

    @abc.abstractmethod
    def join(self, indices: Mapping[str, Tensor], values: Tensor, shape: Sequence[int]) -> Tensor:
        """The reverse of `split`, for indices that are checked and merged."""

    @abc.abstractmethod
    def places(self, indices: Mapping[str, Tensor], shape: Sequence[int]) -> Tensor:
        """Each value's index in the flattened `shape`, which has no dense axes. Raises `TensorError` at bad indices."""

    def merged(self, indices: Mapping[str, Tensor], places: Tensor) -> tuple[dict[str, Tensor], Tensor] | None:
        """If `places` repeat or must be sorted: indices that have each once, and where in them each value goes."""
        return None

    def unpack(self, packed: PackedWeight) -> tuple[Tensor, Tensor]:
        flat_indices = self.places(packed.indices, packed.shape)
        return flat_indices // packed.shape[1], flat_indices % packed.shape[1]

    def check(self, packed: PackedWeight) -> None:
        if (count := len(self.places(packed.indices, packed.shape))) != len(packed.values):
            raise TensorError(f"the indices are for {count} values, not {len(packed.values)}")
