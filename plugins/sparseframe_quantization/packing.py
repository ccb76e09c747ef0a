"""Turns a float table into a `Table`, a few rows at a time, so that it needs little memory of its own."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

import sparseframe as sf
from sparseframe_quantization import rows as row_format
from sparseframe_quantization.layers import Table

_VALUES_AT_ONCE = 2**17

Norm = tuple[float, float] | None
"""`max_norm` and `norm_type`."""


def packed(weight: Tensor, bits: int, norm: Norm, search: bool, kept: Tensor | None) -> Table:
    """`kept` is the bool mask of the rows that stay, if any are pruned."""
    width, count = weight.shape[1], len(weight) if kept is None else int(kept.sum())
    rows = empty_rows(count, row_format.row_bytes(width, bits), weight.device)
    done, flattened, change, whole = 0, 0, 0.0, 0.0
    for first, values in _pieces(weight, norm):
        own = row_format.pack(values, bits, search=search)
        found = row_format.unpack(own, width, bits)
        is_kept = values.new_ones(len(values), dtype=torch.bool) if kept is None else kept[first : first + len(values)]
        if (lost := ~found.sum(1, dtype=torch.float64).isfinite() & is_kept).any():
            kind = "float32" if bits == 8 else "float16"
            raise sf.TensorError(
                f"row {first + (k := int(lost.nonzero()[0]))} runs from {values[k].min():g} to {values[k].max():g}, "
                f"which a {kind} scale and bias cannot hold" + "; use 8 bits" * (bits < 8)
            )
        flattened += int((_is_flat(found) & ~_is_flat(values) & is_kept).sum())
        change += _squares(values - found.where(is_kept[:, None], 0))
        whole += _squares(values)
        own = own if kept is None else own[is_kept]
        rows[done : (done := done + len(own))] = own
    mapping = None if kept is None else kept.cumsum(0, dtype=torch.int32).sub_(1).masked_fill_(~kept, -1)
    table = Table(weight.shape, weight.dtype, bits, rows, mapping)
    table.error = (change / whole) ** 0.5 if whole else 0.0
    table.notes += [f"{flattened:,} of its rows vary too little for their scale, and became constant"] * bool(flattened)
    return table


def most_important(weight: Tensor, norm: Norm, uses: Tensor | None, share: float) -> Tensor:
    """The mask of the rows that stay. They rank by their `uses`, then by their norm, and then by the lower index."""
    if len(weight) >= 2**31:
        raise sf.TensorError(f"its {len(weight):,} rows are too many to prune: the map of rows is int32")
    sizes = torch.cat([values.norm(dim=1) for _, values in _pieces(weight, norm)])
    order = sizes.argsort(descending=True, stable=True)
    if uses is not None:
        order = order[uses[order].argsort(descending=True, stable=True)]
    count = max(1, len(weight) - round(share * len(weight)))
    return torch.zeros_like(sizes, dtype=torch.bool).index_fill_(0, order[:count], True)


def empty_rows(count: int, size: int, device: torch.device) -> Tensor:
    """NumPy asks Linux for huge pages, with which a lookup in a large table seldom misses the address cache."""
    if device.type == "cpu":
        return torch.from_numpy(np.empty((count, size), np.uint8))
    return torch.empty(count, size, dtype=torch.uint8, device=device)


def _pieces(weight: Tensor, norm: Norm) -> Iterator[tuple[int, Tensor]]:
    """The number of each piece's first row, and its values as the float operator would see them."""
    step = max(1, _VALUES_AT_ONCE // weight.shape[1])
    for first in range(0, len(weight), step):
        values = weight.detach()[first : first + step].float().contiguous()
        if (broken := ~values.abs().amax(1).isfinite()).any():
            raise sf.TensorError(f"row {first + int(broken.nonzero()[0])} holds NaN or infinity in float32")
        yield first, values if norm is None else values.renorm(norm[1], 0, norm[0])


def _is_flat(values: Tensor) -> Tensor:
    return values.amin(1) == values.amax(1)


def _squares(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64)) ** 2
