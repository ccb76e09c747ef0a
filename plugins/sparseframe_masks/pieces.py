"""Cuts a stack of matrices into pieces of whole blocks, so that no temporary is as large as the weight."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

import sparseframe as sf

Place = tuple[slice, slice, slice]

_PIECE = 2**19  # values
_WORTH_COMPILING = 2**16  # values; torch is through fewer before a kernel has been loaded


def as_stack(tensor: Tensor) -> Tensor:
    """(count, rows, columns), from that or from one matrix."""
    return tensor.detach()[None] if tensor.dim() == 2 else tensor.detach()


def places(stack: Tensor, height: int, width: int) -> Iterator[Place]:
    """The slices of each piece, in reading order. None of them cuts a block of `height` x `width`."""
    count, rows, columns = stack.shape
    across = min(_round_up(columns, width), _round_up(max(1, _PIECE // height), width))
    down = min(_round_up(rows, height), _round_up(max(1, _PIECE // across), height))
    deep = max(1, _PIECE // (down * across))
    for k, r, c in itertools.product(range(0, count, deep), range(0, rows, down), range(0, columns, across)):
        yield slice(k, k + deep), slice(r, r + down), slice(c, c + across)


def exact_float(stack: Tensor) -> torch.dtype:
    """The narrower of float32 and float64 that holds the values exactly."""
    return torch.float32 if stack.dtype == torch.float32 or stack.element_size() <= 2 else torch.float64


def scores_at(stack: Tensor, place: Place, absolute: bool) -> Tensor:
    """One piece as floats. Raises `TensorError` at NaN."""
    scores = stack[place].to(exact_float(stack)).resolve_neg()
    if scores.amax().isnan():
        count = sum(int(stack[other].float().isnan().count_nonzero()) for other in places(stack, 1, 1))
        raise sf.TensorError(f"{count} of {stack.numel()} values are NaN and cannot be ranked")
    return scores.abs() if absolute else scores


def blocked(piece: Tensor, height: int, width: int, fill: float) -> Tensor:
    """The piece as (count, blocks down, height, blocks across, width), with ragged edges filled up."""
    whole = padded(piece, height, width, fill)
    return whole.view(len(whole), -1, height, whole.shape[2] // width, width)


def padded(piece: Tensor, height: int, width: int, fill: float) -> Tensor:
    """The piece, contiguous, with its rows and columns filled up to multiples of `height` and `width`."""
    down, across = -piece.shape[1] % height, -piece.shape[2] % width
    return (pad(piece, (0, across, 0, down), value=fill) if down or across else piece).contiguous()


def cropped(blocks: Tensor, piece: Tensor) -> Tensor:
    """The reverse of `blocked`."""
    return blocks.flatten(3, 4).flatten(1, 2)[:, : piece.shape[1], : piece.shape[2]]


def suits_kernels(stack: Tensor) -> bool:
    return stack.is_cpu and stack.numel() >= _WORTH_COMPILING and sf.uses_kernels()


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
