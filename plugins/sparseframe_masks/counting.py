"""Finds the first group of M that holds more than N entries."""

import torch
from torch import Tensor

import sparseframe as sf
from sparseframe_masks import networks, pieces


def first_violation(kept: Tensor, pattern: sf.NM, *, columns_too: bool) -> str | None:
    """Describe the first over-full group along a row, or else, if asked, the first one along a column."""
    stack = pieces.as_stack(kept)
    if pattern.m <= networks.LARGEST_ROW and pieces.suits_kernels(stack):
        from sparseframe_masks import loops

        if not loops.is_over_full(stack, pattern.n, pattern.m, columns_too):
            return None
    in_rows = _along_rows(stack, pattern, "row", "inputs")
    return in_rows or (_along_rows(stack.mT, pattern, "column", "outputs") if columns_too else None)


def _along_rows(stack: Tensor, pattern: sf.NM, line: str, members: str) -> str | None:
    length = stack.shape[2]
    size = min(pattern.m, length)
    for place in pieces.places(stack, 1, size):
        counts = pieces.blocked(stack[place], 1, size, False).sum((2, 4), dtype=torch.int16)
        if len(over := (counts > pattern.n).nonzero()):
            matrix, row, group = over[0].tolist()
            first = place[2].start + group * size
            return (
                f"{line} {place[1].start + row} has {int(counts[matrix, row, group])} non-zeros in "
                f"{members} {first} to {min(first + size, length) - 1}; {pattern} allows {pattern.n}"
            )
    return None
