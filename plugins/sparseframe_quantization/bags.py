"""The arguments of a lookup in quantized rows, their checks, and the plain torch implementation."""

from typing import NamedTuple

import torch
from torch import Tensor

import sparseframe as sf
from sparseframe_quantization import rows as row_format

MODES = "sum", "mean", "max"


class Bags(NamedTuple):
    """The arguments of the operator `embedding_bag`, in its order."""

    rows: Tensor
    indices: Tensor
    offsets: Tensor | None
    scale_grad_by_freq: bool
    mode: int
    pruned: bool
    weights: Tensor | None
    mapping: Tensor | None
    include_last_offset: bool
    padding_idx: int | None
    bits: int
    width: int
    dtype: torch.dtype

    @property
    def row_count(self) -> int:
        """The number of rows of the float table, pruned ones included."""
        return (self.rows if self.mapping is None else self.mapping).shape[0]

    @property
    def padding_row(self) -> int:
        """The row that `padding_idx` stands for, or -1 if there is none."""
        return -1 if self.padding_idx is None else self.padding_idx % self.row_count


def check_table(rows: Tensor, pruned: bool, mapping: Tensor | None, bits: int, width: int) -> None:
    if bits not in (8, 4, 2) or width < 1:
        raise sf.TensorError(f"a table has 8, 4 or 2 bits and a width of at least 1, not {bits} and {width}")
    size = row_format.row_bytes(width, bits)
    if rows.shape[1:] != (size,) or rows.dtype != torch.uint8:
        raise sf.TensorError(f"{width} values of {bits} bits take rows of {size} bytes, not {_describe(rows)}")
    if pruned != (mapping is not None):
        raise sf.TensorError("pruned_weights must be True with a row mapping, and False without one")
    if mapping is not None and (mapping.dtype != torch.int32 or mapping.dim() != 1):
        raise sf.TensorError(f"the row mapping must be 1-D int32, not {_describe(mapping)}")


def result_shape(bags: Bags) -> tuple[int, int]:
    """Return (bags, width), after checking all that the arguments' shapes and dtypes show."""
    rows, indices, offsets, _, mode, pruned, weights, mapping, include_last_offset, padding_idx, bits, width, _ = bags
    check_table(rows, pruned, mapping, bits, width)
    if any(t is not None and t.device != rows.device for t in (indices, offsets, weights, mapping)):
        raise sf.TensorError(f"the indices, offsets and weights must be on the table's device, {rows.device}")
    for name, tensor in ("indices", indices), ("offsets", offsets):
        if tensor is not None and tensor.dtype not in (torch.int64, torch.int32):
            raise sf.TensorError(f"{name} must be int64 or int32, not {tensor.dtype}")
    if indices.dim() != (2 if offsets is None else 1) or (offsets is not None and offsets.dim() != 1):
        found = f"{list(indices.shape)} and {'none' if offsets is None else list(offsets.shape)}"
        raise sf.TensorError(f"bags are 2-D indices, or 1-D ones with 1-D offsets, not {found}")
    if mode not in range(len(MODES)):
        raise sf.TensorError(f"the mode is 0 for sum, 1 for mean or 2 for max, not {mode}")
    if weights is not None and (mode != 0 or weights.shape != indices.shape or not weights.is_floating_point()):
        raise sf.TensorError(
            f'per_sample_weights need the mode "sum", and a float for each of {list(indices.shape)} indices; '
            f'found "{MODES[mode]}" and {_describe(weights)}'
        )
    if padding_idx is not None and not -bags.row_count <= padding_idx < bags.row_count:
        raise sf.TensorError(f"padding_idx is {padding_idx}, and the table has {bags.row_count} rows")
    if offsets is not None and include_last_offset and offsets.shape[0] == 0:
        raise sf.TensorError("include_last_offset needs at least one offset")
    return indices.shape[0] if offsets is None else offsets.shape[0] - include_last_offset, width


def reference(bags: Bags) -> Tensor:
    """Dequantize the rows that are used, and run the float operator. This also raises the errors for the kernel."""
    count = bags.indices.numel()
    if bags.offsets is None:
        offsets = ends = torch.arange(len(bags.indices) + 1, device=bags.rows.device) * bags.indices.shape[1]
    else:
        offsets = bags.offsets.long()
        ends = offsets if bags.include_last_offset else torch.cat([offsets, offsets.new_full((1,), count)])
    if ends[0] != 0 or offsets.max() > count or (ends[1:] < ends[:-1]).any():
        shown = f"{offsets[:8].tolist()}"[:-1] + ", ...]" if len(offsets) > 8 else offsets.tolist()
        raise sf.TensorError(f"offsets must start at 0, never fall, and stay within the {count} indices; found {shown}")
    used, inverse = bags.indices.long().flatten()[: int(ends[-1])].unique(return_inverse=True)
    if wrong := used[(used < 0) | (used >= bags.row_count)].tolist():
        raise sf.TensorError(f"the index {wrong[0]} is out of range for a table of {bags.row_count} rows")
    stored = used if bags.mapping is None else bags.mapping[used].long()
    if wrong := stored[(stored < -1) | (stored >= len(bags.rows))].tolist():
        raise sf.TensorError(f"the row mapping holds {wrong[0]}, and {len(bags.rows)} rows are stored")
    table = used.new_zeros(len(used) + 1, bags.width, dtype=torch.float32)  # the last row stands for padding
    table[:-1][stored >= 0] = row_format.unpack(bags.rows[stored[stored >= 0]], bags.width, bags.bits)
    inverse = inverse.masked_fill(used[inverse] == bags.padding_row, len(used))
    weights = None if bags.weights is None else bags.weights.float().contiguous().flatten()[: len(inverse)]
    return torch.nn.functional.embedding_bag(
        inverse, table, ends[:-1], mode=MODES[bags.mode], per_sample_weights=weights, padding_idx=len(used)
    )


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"
