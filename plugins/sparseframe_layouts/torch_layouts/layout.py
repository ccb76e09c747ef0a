"""torch's five sparse layouts, with their indices as torch holds them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

import sparseframe as sf
from sparseframe_layouts.schedule import Forward
from sparseframe_layouts.torch_layouts.strips import StripMatmuls

_LARGEST_BLOCK = 32  # that `pack` looks for; a tensor may bring any


class _StripLayout(sf.TorchLayout):
    _prepared: tuple[Mapping[str, Tensor], StripMatmuls] | None = None

    def prepare_forward(self, packed: sf.PackedWeight) -> Forward:
        return self.prepare_backward(packed).forward

    def prepare_backward(self, packed: sf.PackedWeight) -> StripMatmuls:
        # Both kinds of preparation get the same object, and so share their orders.
        prepared = self._prepared
        if prepared is None or prepared[0] is not packed.indices:
            matmuls = StripMatmuls(lambda: type(self)().unpack(packed), packed.shape, _block(packed.indices))
            prepared = self._prepared = (packed.indices, matmuls)
        return prepared[1]


class CooLayout(_StripLayout):
    """Holds the coordinates of each entry, in any order. Entries with the same coordinates add up."""

    def pack(self, weight: Tensor) -> sf.PackedWeight:
        indices = {"coordinates": weight.indices().clone(memory_format=torch.contiguous_format)}
        return sf.PackedWeight(shape=weight.shape, values=weight.values().clone(), indices=indices)

    def split(self, tensor: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        return {"coordinates": tensor._indices()}, tensor._values()

    def join(self, indices: Mapping[str, Tensor], values: Tensor, shape: Sequence[int]) -> Tensor:
        coordinates = indices["coordinates"]
        return torch.sparse_coo_tensor(coordinates, values, tuple(shape), is_coalesced=True, check_invariants=False)

    def places(self, indices: Mapping[str, Tensor], shape: Sequence[int]) -> Tensor:
        (coordinates,) = _integers(indices, ["coordinates"])
        if coordinates.dim() != 2 or len(coordinates) != len(shape):
            raise sf.TensorError(f"the coordinates must be {len(shape)} rows, not of shape {list(coordinates.shape)}")
        flat_indices = coordinates.new_zeros(coordinates.shape[1], dtype=torch.int64)
        for axis, (index, size) in enumerate(zip(coordinates, shape, strict=True)):
            _check_range(f"an index along axis {axis}", index, size)
            flat_indices.mul_(size).add_(index)
        return flat_indices

    def merged(self, indices: Mapping[str, Tensor], places: Tensor) -> tuple[dict[str, Tensor], Tensor] | None:
        if (places[1:] > places[:-1]).all():
            return None
        distinct, targets = places.unique(return_inverse=True)
        coalesced = indices["coordinates"].new_empty(len(indices["coordinates"]), len(distinct))
        return {"coordinates": coalesced.index_copy_(1, targets, indices["coordinates"])}, targets


class _CompressedLayout(_StripLayout):
    """`pointers` says where each row's entries start, and `positions` gives their columns; or the other way round."""

    torch_layout: ClassVar[torch.layout]

    def __init__(self) -> None:
        self._by_rows = self.torch_layout in (torch.sparse_csr, torch.sparse_bsr)
        self._has_blocks = self.torch_layout in (torch.sparse_bsr, torch.sparse_bsc)

    def pack(self, weight: Tensor) -> sf.PackedWeight:
        rows, columns = weight.indices()
        outputs, inputs = weight.shape
        height = _block_side(columns * outputs + rows, outputs) if self._has_blocks else 1
        width = _block_side(rows * inputs + columns, inputs) if self._has_blocks else 1
        axes = [(rows // height, outputs // height), (columns // width, inputs // width)]
        (compressed, count), (positions, length) = axes if self._by_rows else axes[::-1]
        size = height * width
        keys, order = ((compressed * length + positions) * size + rows % height * width + columns % width).sort()
        blocks = keys[::size] // size
        pointers = torch.searchsorted(blocks, torch.arange(count + 1, device=keys.device) * length)
        dtype = torch.int32 if max(len(blocks), length) < 2**31 else torch.int64
        indices = {"pointers": pointers.to(dtype), "positions": (blocks % length).to(dtype)}
        indices |= {"block": keys.new_tensor([height, width])} if self._has_blocks else {}
        return sf.PackedWeight(shape=weight.shape, values=weight.values()[order], indices=indices)

    def split(self, tensor: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        pointers = tensor.crow_indices() if self._by_rows else tensor.ccol_indices()
        positions = tensor.col_indices() if self._by_rows else tensor.row_indices()
        values = tensor.values()
        rank = positions.dim() + 2 * self._has_blocks
        if positions.dim() == 0 or values.dim() < rank or values.shape[: positions.dim()] != positions.shape:
            raise sf.TensorError(f"values of shape {[*values.shape]} do not go with indices of {[*positions.shape]}")
        indices = {"pointers": pointers, "positions": positions}
        if self._has_blocks:
            indices["block"] = torch.tensor(values.shape[rank - 2 : rank], device=values.device)
        return indices, values.flatten(0, rank - 1)

    def join(self, indices: Mapping[str, Tensor], values: Tensor, shape: Sequence[int]) -> Tensor:
        positions = indices["positions"]
        block = _block(indices) if self._has_blocks else ()
        values = values.reshape(*positions.shape, *block, *values.shape[1:])
        options: Any = {"layout": self.torch_layout, "device": values.device, "check_invariants": False}
        return torch.sparse_compressed_tensor(indices["pointers"], positions, values, tuple(shape), **options)

    def places(self, indices: Mapping[str, Tensor], shape: Sequence[int]) -> Tensor:
        pointers, positions, *_ = _integers(indices, ["pointers", "positions", *["block"] * self._has_blocks])
        *batch, outputs, inputs = shape
        height, width = _block(indices)
        if outputs % height or inputs % width:
            raise sf.TensorError(f"blocks of {height} x {width} do not divide the shape {list(shape)}")
        axes = [(outputs // height, height * inputs), (inputs // width, width)]
        (count, stride), (length, position_stride) = axes if self._by_rows else axes[::-1]
        if list(pointers.shape) != [*batch, count + 1] or positions.dim() == 0 or list(positions.shape[:-1]) != batch:
            found = f"pointers of shape {list(pointers.shape)} and indices of {list(positions.shape)}"
            raise sf.TensorError(f"{found} do not go with the shape {list(shape)}")
        lengths = pointers.long().diff()
        has_wrong_ends = (pointers[..., 0] != 0).any() or (pointers[..., -1] != positions.shape[-1]).any()
        if has_wrong_ends or (pointers < 0).any() or (lengths < 0).any():
            raise sf.TensorError(f"the pointers must go from 0 to {positions.shape[-1]} and never fall")
        _check_range("a column index" if self._by_rows else "a row index", positions, length)
        compressed = torch.repeat_interleave(lengths.flatten())
        positions = positions.flatten().long()
        keys = compressed * length + positions
        if not (keys[1:] > keys[:-1]).all() and len(keys.unique()) < len(keys):
            raise sf.TensorError("an index is repeated, which only the COO layout allows")
        corners = compressed // max(count, 1) * (outputs * inputs) + compressed % max(count, 1) * stride
        corners += positions * position_stride
        within = torch.arange(height, device=keys.device)[:, None] * inputs + torch.arange(width, device=keys.device)
        return (corners[:, None] + within.flatten()).flatten()


class TorchCsrLayout(_CompressedLayout):
    torch_layout = torch.sparse_csr


class CscLayout(_CompressedLayout):
    torch_layout = torch.sparse_csc


class BsrLayout(_CompressedLayout):
    torch_layout = torch.sparse_bsr


class BscLayout(_CompressedLayout):
    torch_layout = torch.sparse_bsc


def _block(indices: Mapping[str, Tensor]) -> tuple[int, int]:
    if "block" not in indices:
        return 1, 1
    if indices["block"].shape != (2,) or min(indices["block"].tolist()) < 1:
        raise sf.TensorError("a block must have two sides of at least 1")
    height, width = indices["block"].tolist()
    return height, width


def _block_side(flat_indices: Tensor, length: int) -> int:
    """Find the largest side of a block that the entries fill, along an axis of that length."""
    ordered = flat_indices.sort().values
    common = math.gcd(length, len(ordered))
    for side in (side for side in range(_LARGEST_BLOCK, 1, -1) if common % side == 0):
        firsts = ordered[::side]
        if (firsts % side == 0).all() and (ordered[side - 1 :: side] - firsts == side - 1).all():
            return side
    return 1


def _integers(indices: Mapping[str, Tensor], names: list[str]) -> list[Tensor]:
    if set(indices) != set(names):
        raise sf.TensorError(f"expected the indices {sorted(names)}, found {sorted(indices)}")
    for name in names:
        if indices[name].dtype not in (torch.int32, torch.int64):
            raise sf.TensorError(f"the {name} must be int32 or int64, not {indices[name].dtype}")
    return [indices[name] for name in names]


def _check_range(what: str, index: Tensor, size: int) -> None:
    for bound in map(int, index.aminmax()) if index.numel() else ():
        if not 0 <= bound < size:
            raise sf.TensorError(f"{what} is {bound}, outside 0 to {size - 1}")
