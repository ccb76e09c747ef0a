"""An exact count of zeros, anywhere in a matrix."""

import torch
from torch import Tensor

import sparseframe as sf
from sparseframe_masks import pieces


def select(scores: Tensor, pattern: sf.Unstructured, *, absolute: bool = False) -> Tensor:
    """Drop exactly `pattern.zeros` of the lowest scores; among equals, keep the lower index."""
    stack = pieces.as_stack(scores)
    mask, zeros = stack.new_ones(stack.shape, dtype=torch.bool), pattern.zeros(stack.numel())
    threshold, tied_to_keep = _threshold(stack, zeros, absolute)
    for place in pieces.places(stack, 1, 1) if zeros else ():
        piece = pieces.scores_at(stack, place, absolute)
        kept = (piece > threshold).contiguous()
        if tied_to_keep:
            tied = (piece == threshold).flatten().nonzero().flatten()[:tied_to_keep]
            kept.view(-1)[tied] = True
            tied_to_keep -= len(tied)
        mask[place] = kept
    return mask.view(scores.shape)


def check(kept: Tensor, pattern: sf.Unstructured) -> str | None:
    """Say how many zeros are missing, if any are."""
    size = kept.numel()
    zeros, needed = size - int(kept.count_nonzero()), pattern.zeros(size)
    return None if zeros >= needed else f"{zeros} of {size} values are zero; {pattern} needs {needed}"


def _threshold(stack: Tensor, zeros: int, absolute: bool) -> tuple[float, int]:
    """The highest score that is dropped, and how many that equal it are kept."""
    copy = torch.empty(stack.shape, dtype=pieces.exact_float(stack), device="cpu")
    for place in pieces.places(stack, 1, 1):
        copy[place] = pieces.scores_at(stack, place, absolute)
    flat = copy.view(-1).numpy()
    flat.partition(zeros - 1)  # in place; torch's kthvalue takes three more copies
    return float(flat[zeros - 1]), int((flat[zeros:] == flat[zeros - 1]).sum())
