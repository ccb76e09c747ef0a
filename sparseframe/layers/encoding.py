"""How a matrix is stored as its entries. A flat index is one into the flattened matrix of (outputs, inputs)."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import attrs
import numpy as np
import torch
from torch import Tensor

from sparseframe.errors import CheckpointError
from sparseframe.model.packed import StoredWeight

Encoding = Literal["bitmask", "indices"]
PARTS: dict[Encoding, tuple[str, ...]] = {"bitmask": ("values", "bits"), "indices": ("values", "counts", "columns")}

_AT_ONCE = 2**20  # weights
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

WHOLE = "dense"
"""The name of a tensor that is stored under the weight's own key."""


@attrs.frozen(kw_only=True)
class Settings:
    """Without an `encoding`, the weight is stored whole. A weight of a higher rank is flattened from axis 1."""

    transposed: bool
    encoding: Encoding | None

    def matrix_shape(self, shape: Sequence[int]) -> tuple[int, int]:
        if len(shape) < 2 or (self.transposed and len(shape) > 2):
            raise CheckpointError(f"the shape {list(shape)} does not go with the other fields")
        return (shape[1], shape[0]) if self.transposed else (shape[0], math.prod(shape[1:]))

    def dense(self, matrix: Tensor, shape: Sequence[int]) -> Tensor:
        """The weight as its layer holds it, from the dense or sparse matrix."""
        return matrix.to_dense().T.contiguous() if self.transposed else matrix.to_dense().view(shape)


def smallest(count: int, shape: tuple[int, int]) -> tuple[Encoding, int]:
    """The encoding that takes the fewest bytes for `count` entries, and those bytes."""
    outputs, inputs = shape
    bitmask = -(-outputs * inputs // 8)
    indices = 4 * outputs + count * _column_dtype(inputs).itemsize
    return ("bitmask", bitmask) if bitmask <= indices else ("indices", indices)


def is_smaller(count: int, shape: tuple[int, int], bits: int) -> bool:
    """Whether so many entries of that size take fewer bytes than the whole matrix."""
    return count * bits + 8 * smallest(count, shape)[1] < math.prod(shape) * bits


def encode(flat_indices: Tensor, values: Tensor, shape: tuple[int, int], **settings: Any) -> StoredWeight:
    """The entries at ascending `flat_indices`, in the smaller encoding, with further `settings`."""
    outputs, inputs = shape
    flat_indices = flat_indices.cpu()
    encoding = smallest(len(values), shape)[0]
    if encoding == "bitmask":
        indices = {"bits": to_bits(torch.zeros(outputs * inputs, dtype=torch.bool).index_fill_(0, flat_indices, True))}
    else:
        counts = torch.bincount(flat_indices // inputs, minlength=outputs)
        indices = {"counts": counts.int(), "columns": (flat_indices % inputs).to(_column_dtype(inputs))}
    return StoredWeight(tensors={"values": values, **indices}, settings={"encoding": encoding, **settings})


def encode_kept(matrix: Tensor, kept: Tensor, **settings: Any) -> StoredWeight:
    """`encode` for the entries of a dense matrix. A bitmask needs no flat indices, which take eight bytes each."""
    shape = matrix.shape[0], matrix.shape[1]
    flags = kept.cpu().flatten().numpy()
    pairs = zip(matrix.cpu().flatten().split(_AT_ONCE), torch.from_numpy(flags).split(_AT_ONCE), strict=True)
    runs = [_bits_of(run).compress(own.numpy()) for run, own in pairs]
    values = torch.from_numpy(np.concatenate(runs)).view(matrix.dtype)
    if smallest(len(values), shape)[0] == "indices":
        return encode(torch.from_numpy(np.flatnonzero(flags)), values, shape, **settings)
    return StoredWeight(tensors={"values": values, "bits": to_bits(kept)}, settings={"encoding": "bitmask", **settings})


def encode_dense(weight: Tensor, kept: Tensor, transposed: bool) -> StoredWeight:
    """A layer's dense weight: as the entries that are `kept` if that is smaller, and else whole."""
    matrix, kept = (each.T if transposed else each.flatten(1) for each in (weight.detach(), kept))
    shape = matrix.shape[0], matrix.shape[1]
    if not is_smaller(int(kept.count_nonzero()), shape, 8 * matrix.element_size()):
        return StoredWeight(tensors={WHOLE: weight}, settings={"encoding": None, "transposed": transposed})
    return encode_kept(matrix, kept, transposed=transposed)


def decode(stored: StoredWeight, settings: Settings, dtype: torch.dtype | None = None) -> Tensor:
    """The checked entries as a coalesced COO matrix. The values are of `dtype`, or else any floats."""
    shape = settings.matrix_shape(stored.shape)
    values = _values(stored, dtype)
    if settings.encoding == "bitmask":
        indices = from_bits(part(stored, "bits"), shape[0] * shape[1]).view(shape).nonzero().T
    else:
        indices = _from_indices(part(stored, "counts"), part(stored, "columns"), shape)
    _expect_count(values, indices.shape[1])
    return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=True, check_invariants=False)


def decode_matrix(stored: StoredWeight, settings: Settings, dtype: torch.dtype | None = None) -> Tensor:
    """The matrix of `decode`, dense."""
    if settings.encoding != "bitmask":
        entries = decode(stored, settings, dtype)
        return entries.values().new_zeros(entries.shape).index_put_(tuple(entries.indices()), entries.values())
    shape = settings.matrix_shape(stored.shape)
    values = _values(stored, dtype)
    kept = from_bits(part(stored, "bits"), shape[0] * shape[1])
    _expect_count(values, int(kept.count_nonzero()))
    matrix = values.new_zeros(len(kept))
    done = 0
    for target, flags in zip(matrix.split(_AT_ONCE), kept.split(_AT_ONCE), strict=True):
        flat_indices = np.flatnonzero(flags.numpy())
        _bits_of(target)[flat_indices] = _bits_of(values)[done : done + len(flat_indices)]
        done += len(flat_indices)
    return matrix.view(shape)


def entries_of(matrix: Tensor) -> Tensor:
    """What `to_sparse` gives, without its temporaries of as many bytes again."""
    if matrix.is_sparse:
        return matrix
    values = matrix.new_empty(int(matrix.count_nonzero()))
    indices = values.new_empty(2, len(values), dtype=torch.int64)
    height = max(1, _AT_ONCE // matrix.shape[1])
    end = 0
    for top in range(0, len(matrix), height):
        band = matrix[top : top + height].to_sparse()
        own = slice(end, end := end + len(band.values()))
        values[own] = band.values()
        indices[:, own] = band.indices()
        indices[0, own] += top
    return torch.sparse_coo_tensor(indices, values, matrix.shape, is_coalesced=True, check_invariants=False)


def count_of(stored: StoredWeight, settings: Settings) -> int:
    """That of the entries, by their unchecked positions."""
    if settings.encoding == "bitmask":
        return int(from_bits(part(stored, "bits"), math.prod(stored.shape)).count_nonzero())
    return part(stored, "columns").numel()


def decode_dense(stored: StoredWeight, settings: Settings) -> Tensor:
    """The weight as its layer holds it, with each stored value as it is, also a negative zero."""
    if settings.encoding is None:
        weight = part(stored, WHOLE)
        if weight.shape != stored.shape or not weight.is_floating_point():
            raise CheckpointError(f"it must be {list(stored.shape)} floats, not {weight.dtype} {list(weight.shape)}")
        return weight
    return settings.dense(decode_matrix(stored, settings), stored.shape)


def part(stored: StoredWeight, name: str) -> Tensor:
    if name not in stored.tensors:
        raise CheckpointError(f'it lacks the tensor "{name}"')
    return stored.tensors[name]


def to_bits(mask: Tensor) -> Tensor:
    """Eight to a byte, the first in the lowest bit."""
    return torch.from_numpy(np.packbits(mask.flatten().cpu().numpy(), bitorder="little"))


def from_bits(bits: Tensor, size: int) -> Tensor:
    _expect("bits", bits, torch.uint8, -(-size // 8))
    return torch.from_numpy(np.unpackbits(bits.numpy(), count=size, bitorder="little").view(np.bool_))


def to_nibbles(codes: Tensor) -> Tensor:
    """Codes from -8 to 7, two to a byte along the last axis, with the first in the lowest bits."""
    bits = (torch.nn.functional.pad(codes, (0, 1)) if codes.shape[-1] % 2 else codes).view(torch.uint8)
    return bits[..., ::2] & 15 | bits[..., 1::2] << 4


def from_nibbles(pairs: Tensor) -> Tensor:
    signed = pairs.view(torch.int8)
    return torch.stack([signed << 4, signed], -1).flatten(-2) >> 4


def _bits_of(values: Tensor) -> np.ndarray[Any, Any]:
    """NumPy has no bfloat16."""
    return values.detach().view(_INTEGERS[values.element_size()]).numpy()


def _values(stored: StoredWeight, dtype: torch.dtype | None) -> Tensor:
    values = part(stored, "values")
    if values.dim() != 1 or not (values.dtype == dtype if dtype else values.is_floating_point()):
        found = f"{values.dtype} {list(values.shape)}"
        raise CheckpointError(f"its values must be a 1-D {dtype or 'float'} tensor, not {found}")
    return values


def _expect_count(values: Tensor, positions: int) -> None:
    if positions != len(values):
        raise CheckpointError(f"it has {len(values)} values for {positions} positions")


def _from_indices(counts: Tensor, columns: Tensor, shape: tuple[int, int]) -> Tensor:
    outputs, inputs = shape
    _expect("counts", counts, torch.int32, outputs)
    if (counts < 0).any():
        raise CheckpointError("a row has a negative count")
    _expect("columns", columns, _column_dtype(inputs), int(counts.sum()))
    rows = torch.repeat_interleave(counts.long())
    columns = columns.long()
    if ((columns < 0) | (columns >= inputs)).any() or ((rows * inputs + columns).diff() <= 0).any():
        raise CheckpointError(f"the columns of each row must rise, and stay below {inputs}")
    return torch.stack([rows, columns])


def _column_dtype(inputs: int) -> torch.dtype:
    return torch.uint16 if inputs <= 2**16 else torch.int32


def _expect(name: str, tensor: Tensor, dtype: torch.dtype, length: int) -> None:
    if tensor.dtype != dtype or tensor.shape != (length,):
        raise CheckpointError(f"its {name} must be {dtype} [{length}], not {tensor.dtype} {list(tensor.shape)}")
