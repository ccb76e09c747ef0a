"""How the flat indices of a sparse weight's entries are stored. A place is an index into the flattened matrix."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from sparseframe.errors import CheckpointError

Encoding = Literal["bitmask", "indices"]
PARTS: dict[Encoding, tuple[str, ...]] = {"bitmask": ("values", "bits"), "indices": ("values", "counts", "columns")}


def smallest(count: int, shape: tuple[int, int]) -> tuple[Encoding, int]:
    """The encoding that takes the fewest bytes for `count` flat indices, and those bytes."""
    outputs, inputs = shape
    bitmask, indices = -(-outputs * inputs // 8), 4 * outputs + count * _column_dtype(inputs).itemsize
    return ("bitmask", bitmask) if bitmask <= indices else ("indices", indices)


def encode(flat_indices: Tensor, shape: tuple[int, int], encoding: Encoding) -> dict[str, Tensor]:
    """The tensors that stand for ascending `flat_indices`."""
    outputs, inputs = shape
    if encoding == "bitmask":
        return {"bits": to_bits(torch.zeros(outputs * inputs, dtype=torch.bool).index_fill_(0, flat_indices, True))}
    counts = torch.bincount(flat_indices // inputs, minlength=outputs)
    return {"counts": counts.int(), "columns": (flat_indices % inputs).to(_column_dtype(inputs))}


def decode(
    part: Callable[[str], Tensor], shape: tuple[int, int], encoding: Encoding, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """The sorted rows and columns as (2, count), and their values, checked. `part` reads one of `PARTS`.

    The values are of `dtype`, or else any floats.
    """
    values = part("values")
    if values.dim() != 1 or not (values.dtype == dtype if dtype else values.is_floating_point()):
        raise CheckpointError(
            f"its values must be a 1-D {dtype or 'float'} tensor, not {values.dtype} {list(values.shape)}"
        )
    if encoding == "bitmask":
        indices = from_bits(part("bits"), shape[0] * shape[1]).view(shape).nonzero().T
    else:
        indices = _from_indices(part("counts"), part("columns"), shape)
    if indices.shape[1] != len(values):
        raise CheckpointError(f"it has {len(values)} values for {indices.shape[1]} places")
    return indices, values


def to_bits(mask: Tensor) -> Tensor:
    """Eight to a byte, the first in the lowest bit."""
    return torch.from_numpy(np.packbits(mask.flatten().cpu().numpy(), bitorder="little"))


def from_bits(bits: Tensor, size: int) -> Tensor:
    _expect("bits", bits, torch.uint8, -(-size // 8))
    return torch.from_numpy(np.unpackbits(bits.numpy(), count=size, bitorder="little").view(np.bool_))


def _from_indices(counts: Tensor, columns: Tensor, shape: tuple[int, int]) -> Tensor:
    outputs, inputs = shape
    _expect("counts", counts, torch.int32, outputs)
    if (counts < 0).any():
        raise CheckpointError("a row has a negative count")
    _expect("columns", columns, _column_dtype(inputs), int(counts.sum()))
    rows, columns = torch.repeat_interleave(counts.long()), columns.long()
    if ((columns < 0) | (columns >= inputs)).any() or ((rows * inputs + columns).diff() <= 0).any():
        raise CheckpointError(f"the columns of each row must rise, and stay below {inputs}")
    return torch.stack([rows, columns])


def _column_dtype(inputs: int) -> torch.dtype:
    return torch.uint16 if inputs <= 2**16 else torch.int32


def _expect(name: str, tensor: Tensor, dtype: torch.dtype, length: int) -> None:
    if tensor.dtype != dtype or tensor.shape != (length,):
        raise CheckpointError(f"its {name} must be {dtype} [{length}], not {tensor.dtype} {list(tensor.shape)}")
