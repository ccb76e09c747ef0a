"""Unstructured sparsity, with an exact count of zeros."""

import torch
from torch import Tensor

import sparseframe as sf
from sparseframe_masks import chunks


def select(scores: Tensor, pattern: sf.Unstructured, *, absolute: bool = False) -> Tensor:
    """Drop exactly `pattern.zeros` of the lowest scores. A tie keeps the lower index."""
    stack = chunks.as_stack(scores)
    zeros = pattern.zeros(stack.numel())
    threshold, ties_to_keep = _threshold(stack, zeros, absolute)
    mask = stack.new_ones(stack.shape, dtype=torch.bool)
    for index in chunks.slices(stack) if zeros else ():
        chunk = chunks.scores_at(stack, index, absolute)
        kept = (chunk > threshold).contiguous()
        if ties_to_keep:
            ties = (chunk == threshold).flatten().nonzero().flatten()[:ties_to_keep]
            kept.view(-1)[ties] = True
            ties_to_keep -= len(ties)
        mask[index] = kept
    return mask.view(scores.shape)


def check(kept: Tensor, pattern: sf.Unstructured) -> str | None:
    """Say how many zeros are missing, if any are."""
    zeros = kept.numel() - int(kept.count_nonzero())
    needed = pattern.zeros(kept.numel())
    return None if zeros >= needed else f"{zeros} of {kept.numel()} values are zero; {pattern} needs {needed}"


def _threshold(stack: Tensor, zeros: int, absolute: bool) -> tuple[float, int]:
    """Return the highest score that is dropped, and how many scores that equal it are kept."""
    copy = torch.empty(stack.shape, dtype=chunks.exact_float(stack), device="cpu")
    for index in chunks.slices(stack):
        copy[index] = chunks.scores_at(stack, index, absolute)
    flat = copy.view(-1).numpy()
    flat.partition(zeros - 1)  # in place; torch's kthvalue takes three more copies
    return float(flat[zeros - 1]), int((flat[zeros:] == flat[zeros - 1]).sum())
