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
    """A weight in some layout.

    :ivar shape: (outputs, inputs).
    :ivar values: The stored values, in one dimension.
    :ivar indices: Integer tensors, by name, that say where the values lie.
    """

    shape: tuple[int, int] = attrs.field(converter=_two_sizes)
    values: Tensor
    indices: Mapping[str, Tensor]

    def vectors(self, dtypes: Mapping[str, torch.dtype]) -> list[Tensor]:
        """Check the kinds of the indices.

        :param dtypes: The dtype that each index tensor must have, by its name.
        :returns: The index tensors, in that order.
        :raises TensorError: Unless these are all there is, and each is contiguous, 1-D and of its dtype.
        """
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
        """Write `grad @ weight`.

        :param grad: The output's gradient, as (rows, outputs).
        :param values: The weight's values.
        :param result: Where to write, with the input's shape.
        """

    @abc.abstractmethod
    def of_values(self, grad: Tensor, x: Tensor, result: Tensor) -> None:
        """Write the entries of `grad.T @ x` at the stored positions, and zero for padding.

        :param grad: The output's gradient, as (rows, outputs).
        :param x: The input, as (rows, inputs).
        :param result: Where to write, with the shape of the values.
        """

    def of_both(self, grad: Tensor, x: Tensor, values: Tensor, of_input: Tensor, of_values: Tensor) -> None:
        """Write both gradients. A layout overrides this if it can share their work.

        :param grad: The output's gradient, as (rows, outputs).
        :param x: The input, as (rows, inputs).
        :param values: The weight's values.
        :param of_input: Where to write the input's gradient.
        :param of_values: Where to write the gradient of the values.
        """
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
        """Put a weight into this layout.

        :param weight: A coalesced COO matrix of (outputs, inputs), of any dtype.
        :returns: The packed weight.
        :raises PatternError: If this layout cannot hold it.
        """

    @abc.abstractmethod
    def unpack(self, packed: PackedWeight) -> tuple[Tensor, Tensor]:
        """Say where each value lies. A position beyond the shape is padding, and repeated positions add up.

        :param packed: A weight that has passed `check`.
        :returns: The row and the column of each value, as int64.
        """

    @abc.abstractmethod
    def check(self, packed: PackedWeight) -> None:
        """Check indices that may come from a damaged file.

        :param packed: The weight to check.
        :raises TensorError: Unless the other methods, and the kernels, can safely use it.
        """

    def prepare_forward(self, packed: PackedWeight) -> Callable[[Tensor, Tensor, Tensor, Tensor], None] | None:
        """Set up the kernel for one set of indices. The values may differ from call to call.

        :param packed: A weight that has passed `check`.
        :returns: None for plain torch, or `forward(x, values, bias, y)`, which writes `x @ weight.T + bias` into `y`.
            All four are contiguous float32 on the CPU, of checked sizes. `x` and `y` have any rank and are not empty.
        """
        return None

    def prepare_backward(self, packed: PackedWeight) -> Gradients | None:
        """Set up the kernels for the gradients, for one set of indices.

        :param packed: A weight that has passed `check`.
        :returns: The kernels, or None for plain torch.
        """
        return None

    def cost(self, packed: PackedWeight, rows: int) -> float:
        """Estimate the time of the forward kernel, which `compress` compares with that of a dense layer.

        :param packed: The weight.
        :param rows: The input's row count.
        :returns: Cycles of one AVX2 core. By default it is infinite, so the layout is used only when it is named.
        """
        return math.inf

    def narrow(self, precision: Precision) -> Sequence["NarrowLayout"]:
        """List this layout's low-precision kernels. `compress` takes the fastest for each weight.

        :param precision: The precision that is asked for.
        :returns: Those that serve it; by default none.
        """
        return ()


class NarrowLayout(Layout):
    """A packing of bfloat16 or int8 values, with its kernel. `name` tells it from the others of its layout.

    If it is a subclass of that layout, it must pack alike, since it then also serves a `SparseLinear` in bfloat16.
    A kernel that does not say that it `rounds_inputs` gets them rounded already, if the precision asks for that.
    `lanes`, the floats in a register, `has_vnni` and ARM's `has_dotprod` describe this processor, for `estimate`.
    """

    name: ClassVar[str]
    rounds_inputs: ClassVar[bool] = False
    lanes: ClassVar[int] = 16 if _FEATURES.get("avx512_bw") else 8 if _FEATURES.get("avx2") else 4
    has_vnni: ClassVar[bool] = bool(_FEATURES.get("avx512_vnni") or _FEATURES.get("avx_vnni"))
    has_dotprod: ClassVar[bool] = bool(_FEATURES.get("dot"))

    def __init__(self, precision: Precision) -> None:
        """Make the kernel for one precision.

        :param precision: It is kept as `self.precision`.
        """
        self.precision = precision

    @abc.abstractmethod
    def estimate(self, weight: Tensor, rows: Sequence[int]) -> list[float]:
        """Estimate the kernel's time, with the weight in memory and not in the cache.

        :param weight: A COO matrix of rounded values.
        :param rows: Row counts of the input.
        :returns: Cycles of one core for each row count.
        :raises PatternError: If `pack` would.
        """

    @abc.abstractmethod
    def prepare_narrow(self, packed: PackedWeight, scales: Tensor) -> Callable[[Tensor, Tensor, Tensor, Tensor], None]:
        """Set up the kernel for one weight.

        :param packed: The rounded values, which have passed `check`.
        :param scales: A float32 matrix of (outputs, groups). It is empty for bfloat16.
        :returns: A function like that of `prepare_forward`.
        """


class TorchLayout(Layout):
    """One of torch's own sparse layouts. `linear` and `to_dense` find it by its handler's `torch_layout`.

    A tensor may have batch axes and dense axes. Its values are taken as (count, dense axes...).
    """

    @abc.abstractmethod
    def split(self, tensor: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Take a sparse tensor apart, without checking it.

        :param tensor: A tensor in this layout.
        :returns: Its indices and its values. For a matrix, they make its `PackedWeight`.
        """

    @abc.abstractmethod
    def join(self, indices: Mapping[str, Tensor], values: Tensor, shape: Sequence[int]) -> Tensor:
        """Undo `split`.

        :param indices: Indices that are checked and merged.
        :param values: The values, as (count, dense axes...).
        :param shape: The tensor's whole shape.
        :returns: A tensor in this layout.
        """

    @abc.abstractmethod
    def places(self, indices: Mapping[str, Tensor], shape: Sequence[int]) -> Tensor:
        """Check indices, and turn them into flat indices.

        :param indices: What `split` gave.
        :param shape: The tensor's shape without its dense axes.
        :returns: Each value's index in that shape, flattened.
        :raises TensorError: If an index is out of range or out of order.
        """

    def merged(self, indices: Mapping[str, Tensor], places: Tensor) -> tuple[dict[str, Tensor], Tensor] | None:
        """Sort indices and drop their repeats, for a layout that allows those.

        :param indices: What `split` gave.
        :param places: Their flat indices.
        :returns: None if there is nothing to do. Otherwise the new indices, and where in them each value goes.
        """
        return None

    def unpack(self, packed: PackedWeight) -> tuple[Tensor, Tensor]:
        flat_indices = self.places(packed.indices, packed.shape)
        return flat_indices // packed.shape[1], flat_indices % packed.shape[1]

    def check(self, packed: PackedWeight) -> None:
        count = len(self.places(packed.indices, packed.shape))
        if count != len(packed.values):
            raise TensorError(f"the indices are for {count} values, not {len(packed.values)}")
