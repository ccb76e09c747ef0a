"""Block sparsity. The blocks at a ragged edge are smaller, and count like the others."""

import math

import torch
from torch import Tensor

import sparseframe as sf
from sparseframe_masks import chunks, unstructured


def select(scores: Tensor, pattern: sf.Blocks, *, absolute: bool = False) -> Tensor:
    """Drop the blocks with the lowest mean score. A tie keeps the earlier block."""
    stack = chunks.as_stack(scores)
    height, width = map(min, pattern.shape, stack.shape[1:])
    row_blocks = torch.arange(stack.shape[1], device=stack.device) // height
    column_blocks = torch.arange(stack.shape[2], device=stack.device) // width
    means = stack.new_empty(_grid(stack, height, width), dtype=torch.float64)
    for matrices, rows, columns in chunks.slices(stack, height, width):
        chunk = chunks.scores_at(stack, (matrices, rows, columns), absolute).double()
        down = slice(rows.start // height, rows.stop // height)
        across = slice(columns.start // width, columns.stop // width)
        means[matrices, down, across] = chunks.to_blocks(chunk, height, width, 0.0).sum((2, 4))
    means.div_(row_blocks.bincount()[:, None] * column_blocks.bincount())
    kept = unstructured.select(means.nan_to_num_(math.inf, math.inf, -math.inf), sf.Unstructured(pattern.sparsity))
    return kept.index_select(2, column_blocks).index_select(1, row_blocks).view(scores.shape)


def check(kept: Tensor, pattern: sf.Blocks) -> str | None:
    """Say how many blocks of zeros are missing, if any are."""
    stack = chunks.as_stack(kept)
    height, width = map(min, pattern.shape, stack.shape[1:])
    empty = total = math.prod(_grid(stack, height, width))
    for index in chunks.slices(stack, height, width):
        empty -= int(chunks.to_blocks(stack[index], height, width, False).any(2).any(3).count_nonzero())
    needed = pattern.zeros(total)
    return None if empty >= needed else f"{empty} of {total} blocks are all zero; {pattern} needs {needed}"


def _grid(stack: Tensor, height: int, width: int) -> tuple[int, int, int]:
    return len(stack), -(-stack.shape[1] // height), -(-stack.shape[2] // width)
