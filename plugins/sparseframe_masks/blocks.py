"""Whole blocks of zeros. The blocks at a ragged edge are smaller, and count like the others."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

import sparseframe as sf
from sparseframe_masks import pieces, unstructured


def select(scores: Tensor, pattern: sf.Blocks, *, absolute: bool = False) -> Tensor:
    """Drop the blocks of the lowest mean score; among equals, keep the earlier block."""
    stack = pieces.as_stack(scores)
    (_, rows, columns), (height, width) = stack.shape, _fitted(pattern, stack)

    def sums(place: pieces.Place) -> Tensor:
        return pieces.blocked(pieces.scores_at(stack, place, absolute).double(), height, width, 0.0).sum((2, 4))

    row_blocks = torch.arange(rows, device=stack.device) // height
    column_blocks = torch.arange(columns, device=stack.device) // width
    means = _each_block(stack, height, width, sums, torch.float64)
    means.div_(row_blocks.bincount()[:, None] * column_blocks.bincount())
    kept = unstructured.select(means.nan_to_num_(math.inf, math.inf, -math.inf), sf.Unstructured(pattern.sparsity))
    return kept.index_select(2, column_blocks).index_select(1, row_blocks).view(scores.shape)


def check(kept: Tensor, pattern: sf.Blocks) -> str | None:
    """Say how many blocks of zeros are missing, if any are."""
    stack = pieces.as_stack(kept)
    height, width = _fitted(pattern, stack)

    def any_kept(place: pieces.Place) -> Tensor:
        return pieces.blocked(stack[place], height, width, False).any(2).any(3)

    used = _each_block(stack, height, width, any_kept, torch.bool)
    empty, needed = used.numel() - int(used.count_nonzero()), pattern.zeros(used.numel())
    return None if empty >= needed else f"{empty} of {used.numel()} blocks are all zero; {pattern} needs {needed}"


def _fitted(pattern: sf.Blocks, stack: Tensor) -> tuple[int, int]:
    return min(pattern.shape[0], stack.shape[1]), min(pattern.shape[1], stack.shape[2])


def _each_block(
    stack: Tensor, height: int, width: int, reduce: Callable[[pieces.Place], Tensor], dtype: torch.dtype
) -> Tensor:
    result = stack.new_empty((len(stack), -(-stack.shape[1] // height), -(-stack.shape[2] // width)), dtype=dtype)
    for place in pieces.places(stack, height, width):
        matrices, rows, columns = place
        down, across = (
            slice(rows.start // height, rows.stop // height),
            slice(columns.start // width, columns.stop // width),
        )
        result[matrices, down, across] = reduce(place)
    return result
