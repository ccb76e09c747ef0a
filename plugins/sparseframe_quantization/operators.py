"""Lookups in quantized rows, as torch operators. Importing this module registers them.

The first nine arguments of `embedding_bag` are those of torch's quantized operator, so `pruned_weights` stands where
the float operator has `sparse`. A pruned row counts as a row of zeros.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack

import sparseframe as sf
from sparseframe_quantization import rows as row_format

MODES = "sum", "mean", "max"

_FORMAT = "int bits, int width, ScalarType dtype"
torch.library.define(
    "sparseframe::embedding_bag",
    "(Tensor weight, Tensor indices, Tensor? offsets, bool scale_grad_by_freq, int mode, bool pruned_weights, "
    "Tensor? per_sample_weights, Tensor? compressed_indices_mapping, bool include_last_offset, int? padding_idx, "
    f"{_FORMAT}) -> Tensor",
)
torch.library.define(
    "sparseframe::embedding",
    f"(Tensor weight, Tensor indices, bool pruned_weights, Tensor? compressed_indices_mapping, {_FORMAT}) -> Tensor",
)
embedding_bag, embedding = torch.ops.sparseframe.embedding_bag.default, torch.ops.sparseframe.embedding.default


def bags(*arguments: Any) -> Tensor:
    """`embedding_bag`. torch's dispatcher costs as much as thousands of rows, so it is used only if someone watches."""
    indices, weights = arguments[1], arguments[6]
    is_direct = (
        not torch.compiler.is_compiling()
        and type(indices) is Tensor
        and indices.is_cpu
        and (weights is None or (type(weights) is Tensor and not weights.requires_grad))
        and not (_len_torch_dispatch_stack() or _is_tracing() or _are_functorch_transforms_active())
    )
    return _bags(*arguments) if is_direct else embedding_bag(*arguments)


def check_table(rows: Tensor, pruned: bool, mapping: Tensor | None, bits: int, width: int) -> None:
    if bits not in (8, 4, 2) or width < 1:
        raise sf.TensorError(f"a table has 8, 4 or 2 bits and a width of at least 1, not {bits} and {width}")
    if rows.shape[1:] != (size := row_format.row_bytes(width, bits),) or rows.dtype != torch.uint8:
        raise sf.TensorError(f"{width} values of {bits} bits take rows of {size} bytes, not {_kind(rows)}")
    if pruned != (mapping is not None):
        raise sf.TensorError("pruned_weights must be True with a map of rows, and False without one")
    if mapping is not None and (mapping.dtype != torch.int32 or mapping.dim() != 1):
        raise sf.TensorError(f"the map of rows must be 1-D int32, not {_kind(mapping)}")


def _empty_result(
    rows: Tensor,
    indices: Tensor,
    offsets: Tensor | None,
    scale_grad_by_freq: bool,
    mode: int,
    pruned: bool,
    weights: Tensor | None,
    mapping: Tensor | None,
    has_last: bool,
    padding: int | None,
    bits: int,
    width: int,
    dtype: torch.dtype,
) -> Tensor:
    """Also checks all that the arguments' shapes and dtypes show."""
    check_table(rows, pruned, mapping, bits, width)
    if any(t is not None and t.device != rows.device for t in (indices, offsets, weights, mapping)):
        raise sf.TensorError(f"the indices, offsets and weights must be on the table's device, {rows.device}")
    for name, tensor in ("indices", indices), ("offsets", offsets):
        if tensor is not None and tensor.dtype not in (torch.int64, torch.int32):
            raise sf.TensorError(f"{name} must be int64 or int32, not {tensor.dtype}")
    if indices.dim() != (2 if offsets is None else 1) or (offsets is not None and offsets.dim() != 1):
        found = "none" if offsets is None else list(offsets.shape)
        raise sf.TensorError(
            f"bags are 2-D indices, or 1-D ones with 1-D offsets, not {list(indices.shape)} and {found}"
        )
    if mode not in range(len(MODES)):
        raise sf.TensorError(f"the mode is 0 for sum, 1 for mean or 2 for max, not {mode}")
    if weights is not None and (mode != 0 or weights.shape != indices.shape or not weights.is_floating_point()):
        raise sf.TensorError(
            f'per_sample_weights need the mode "sum", and a float for each of {list(indices.shape)} indices; '
            f'found "{MODES[mode]}" and {_kind(weights)}'
        )
    count = (rows if mapping is None else mapping).shape[0]
    if padding is not None and not -count <= padding < count:
        raise sf.TensorError(f"padding_idx is {padding}, and the table has {count} rows")
    if offsets is not None and has_last and offsets.shape[0] == 0:
        raise sf.TensorError("include_last_offset needs at least one offset")
    bags = indices.shape[0] if offsets is None else offsets.shape[0] - has_last
    return rows.new_empty(bags, width, dtype=dtype)


def _bags(*arguments: Any) -> Tensor:
    rows, indices, offsets, _, mode, _, weights, mapping, _, padding, bits, _, dtype = arguments
    y = _empty_result(*arguments[:-1], dtype=torch.float32)  # type: ignore[misc]
    padding = -1 if padding is None else padding % len(rows if mapping is None else mapping)
    tensors = (
        rows.contiguous(),
        indices.long().contiguous(),
        None if offsets is None else offsets.long().contiguous(),
        None if weights is None else weights.float().contiguous(),
        None if mapping is None else mapping.contiguous(),
    )
    if not y.numel():
        return y.to(dtype)
    if rows.is_cpu and sf.uses_kernels() and _kernel()(*tensors, y, mode, padding, bits):
        return y if dtype is torch.float32 else y.to(dtype)
    return _plain(*tensors, y, mode, padding, bits).to(dtype)


@functools.cache
def _kernel() -> Callable[..., bool]:
    from sparseframe_quantization import kernel  # which imports Numba

    return kernel.run


def _plain(
    rows: Tensor,
    indices: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    mapping: Tensor | None,
    y: Tensor,
    mode: int,
    padding: int,
    bits: int,
) -> Tensor:
    """The float operator on the rows that are used. It also words the errors for the kernel."""
    (bags, width), count = y.shape, indices.numel()
    if offsets is None:
        offsets = torch.arange(bags, device=y.device) * indices.shape[1]
    ends = offsets if len(offsets) > bags else torch.cat([offsets, offsets.new_full((1,), count)])
    if ends[0] != 0 or offsets.max() > count or (ends[1:] < ends[:-1]).any():
        shown = f"{offsets[:8].tolist()}"[:-1] + ", ...]" if len(offsets) > 8 else offsets.tolist()
        raise sf.TensorError(f"offsets must start at 0, never fall, and stay within the {count} indices; found {shown}")
    used, places = indices.flatten()[: int(ends[-1])].unique(return_inverse=True)
    limit = len(rows if mapping is None else mapping)
    if len(wrong := used[(used < 0) | (used >= limit)]):
        raise sf.TensorError(f"the index {int(wrong[0])} is out of range for a table of {limit} rows")
    stored = used if mapping is None else mapping[used].long()
    if len(wrong := stored[(stored < -1) | (stored >= len(rows))]):
        raise sf.TensorError(f"the map of rows holds {int(wrong[0])}, and {len(rows)} rows are stored")
    table = y.new_zeros(len(used) + 1, width)
    table[:-1][stored >= 0] = row_format.unpack(rows[stored[stored >= 0]], width, bits)
    places = places.masked_fill(used[places] == padding, len(used))
    weights = None if weights is None else weights.flatten()[: len(places)]
    return torch.nn.functional.embedding_bag(
        places, table, ends[:-1], mode=MODES[mode], per_sample_weights=weights, padding_idx=len(used)
    )


def _single(of_bags: Any) -> Any:
    """The lookup of single rows, as bags of one."""

    def lookup(rows: Tensor, indices: Tensor, pruned: bool, mapping: Tensor | None, *format: Any) -> Tensor:
        y = of_bags(rows, indices.reshape(-1, 1), None, False, 0, pruned, None, mapping, False, None, *format)
        return torch.ops.aten._unsafe_view(y, (*indices.shape, y.shape[1]))  # type: ignore[no-any-return]

    return lookup


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3], inputs[7])
    ctx.settings = inputs[8:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Only per_sample_weights have a gradient."""
    (rows, indices, offsets, mapping), (has_last, padding, bits, width, _) = ctx.saved_tensors, ctx.settings
    counts = torch.ones_like(indices, dtype=torch.bool)
    if padding is not None:
        counts = indices != padding % (rows if mapping is None else mapping).shape[0]
    if offsets is None:
        own = grad[:, None]
    else:
        places = torch.arange(indices.shape[0], device=grad.device)
        own = torch.nn.functional.pad(grad, (0, 0, 0, 1))[torch.bucketize(places, offsets.contiguous(), right=True) - 1]
        counts = counts & (places < offsets[-1]) if has_last else counts
    values = embedding(rows, indices * counts, mapping is not None, mapping, bits, width, grad.dtype)
    return *[None] * 6, (values * own).sum(-1).where(counts, 0), *[None] * 6


def _kind(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"


torch.library.impl("sparseframe::embedding_bag", "default", _bags)
torch.library.impl("sparseframe::embedding", "default", _single(_bags))
torch.library.register_fake("sparseframe::embedding_bag", _empty_result)
torch.library.register_fake("sparseframe::embedding", _single(_empty_result))
torch.library.register_autograd("sparseframe::embedding_bag", _backward, setup_context=_remember)
