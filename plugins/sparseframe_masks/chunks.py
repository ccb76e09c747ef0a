"""Cuts a stack of matrices into chunks of whole blocks, so that no temporary is as large as the weight."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

import sparseframe as sf

_CHUNK_SIZE = 2**19  # values


def as_stack(tensor: Tensor) -> Tensor:
    """View a matrix, or a stack of them, as (count, rows, columns)."""
    return tensor.detach()[None] if tensor.dim() == 2 else tensor.detach()


def slices(stack: Tensor, height: int = 1, width: int = 1) -> Iterator[tuple[slice, slice, slice]]:
    """Yield the index of each chunk, in row-major order. No chunk cuts a block of `height` x `width`."""
    count, rows, columns = stack.shape
    across = _round_up(min(columns, max(1, _CHUNK_SIZE // height)), width)
    down = _round_up(min(rows, max(1, _CHUNK_SIZE // across)), height)
    deep = max(1, _CHUNK_SIZE // (down * across))
    for k, r, c in itertools.product(range(0, count, deep), range(0, rows, down), range(0, columns, across)):
        yield slice(k, k + deep), slice(r, r + down), slice(c, c + across)


def exact_float(stack: Tensor) -> torch.dtype:
    """Return float32 if it holds the values exactly, and float64 otherwise."""
    return torch.float32 if stack.dtype == torch.float32 or stack.element_size() <= 2 else torch.float64


def scores_at(stack: Tensor, index: tuple[slice, slice, slice], absolute: bool) -> Tensor:
    """Return one chunk as floats. Raises `TensorError` if it holds NaN."""
    scores = stack[index].to(exact_float(stack)).resolve_neg()
    if scores.amax().isnan():
        count = sum(int(stack[other].float().isnan().count_nonzero()) for other in slices(stack))
        raise sf.TensorError(f"{count} of {stack.numel()} values are NaN and cannot be ranked")
    return scores.abs() if absolute else scores


def to_blocks(chunk: Tensor, height: int, width: int, fill: float) -> Tensor:
    """Reshape a chunk to contiguous (count, blocks down, height, blocks across, width), padding its ragged edges."""
    padding = (0, -chunk.shape[2] % width, 0, -chunk.shape[1] % height)
    padded = pad(chunk, padding, value=fill) if any(padding) else chunk
    return padded.contiguous().view(len(chunk), -1, height, padded.shape[2] // width, width)


def from_blocks(blocks: Tensor, chunk: Tensor) -> Tensor:
    """Undo `to_blocks`, so that the result has the shape of `chunk`."""
    return blocks.flatten(3, 4).flatten(1, 2)[:, : chunk.shape[1], : chunk.shape[2]]


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
