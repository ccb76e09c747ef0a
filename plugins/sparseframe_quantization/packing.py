"""Turns a float table into a `Table`, a few rows at a time, so that it needs little memory of its own."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

import sparseframe as sf
from sparseframe_quantization import rows as row_format
from sparseframe_quantization.layers import Table

_CHUNK_SIZE = 2**17  # values

Norm = tuple[float, float] | None  # max_norm and norm_type


def pack_table(weight: Tensor, bits: int, norm: Norm, search: bool, kept: Tensor | None) -> Table:
    """`kept` is the bool mask of the rows that stay, if any are pruned."""
    width = weight.shape[1]
    count = len(weight) if kept is None else int(kept.sum())
    rows = empty_rows(count, row_format.row_bytes(width, bits), weight.device)
    done = flattened = 0
    change = whole = 0.0
    for first, values in chunks(weight, norm):
        packed = row_format.pack(values, bits, search=search)
        restored = row_format.unpack(packed, width, bits)
        is_kept = values.new_ones(len(values), dtype=torch.bool) if kept is None else kept[first : first + len(values)]
        overflows = ~restored.sum(1, dtype=torch.float64).isfinite() & is_kept
        if overflows.any():
            k = int(overflows.nonzero()[0])
            raise sf.TensorError(
                f"row {first + k} runs from {values[k].min():g} to {values[k].max():g}, which a "
                f"float{32 if bits == 8 else 16} scale and bias cannot hold{'; use 8 bits' if bits < 8 else ''}"
            )
        flattened += int((_is_constant(restored) & ~_is_constant(values) & is_kept).sum())
        change += _sum_of_squares(values - restored.where(is_kept[:, None], 0))
        whole += _sum_of_squares(values)
        packed = packed if kept is None else packed[is_kept]
        rows[done : done + len(packed)] = packed
        done += len(packed)
    mapping = None if kept is None else kept.cumsum(0, dtype=torch.int32).sub_(1).masked_fill_(~kept, -1)
    table = Table(weight.shape, weight.dtype, bits, rows, mapping)
    table.error = (change / whole) ** 0.5 if whole else 0.0
    if flattened:
        table.notes.append(f"{flattened:,} of its rows vary too little for their scale, and became constant")
    return table


def empty_rows(count: int, size: int, device: torch.device) -> Tensor:
    """NumPy asks Linux for huge pages, with which a lookup in a large table seldom misses the TLB."""
    if device.type == "cpu":
        return torch.from_numpy(np.empty((count, size), np.uint8))
    return torch.empty(count, size, dtype=torch.uint8, device=device)


def chunks(weight: Tensor, norm: Norm) -> Iterator[tuple[int, Tensor]]:
    """Yield the index of each chunk's first row, and its values as the float operator would see them."""
    step = max(1, _CHUNK_SIZE // weight.shape[1])
    for first in range(0, len(weight), step):
        values = weight.detach()[first : first + step].float().contiguous()
        broken = ~values.abs().amax(1).isfinite()
        if broken.any():
            raise sf.TensorError(f"row {first + int(broken.nonzero()[0])} holds NaN or infinity in float32")
        yield first, values if norm is None else values.renorm(norm[1], 0, norm[0])


def _is_constant(values: Tensor) -> Tensor:
    return values.amin(1) == values.amax(1)


def _sum_of_squares(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64)) ** 2
