"""An exact count of zeros, anywhere in a matrix."""

import torch
from torch import Tensor

import sparseframe as sf


def select(scores: Tensor, pattern: sf.Unstructured) -> Tensor:
    """Drop exactly `pattern.zeros` of the lowest scores; among equals, keep the lower index."""
    flat = scores.flatten()
    zeros = pattern.zeros(len(flat))
    if zeros == 0:
        return torch.ones_like(scores, dtype=torch.bool)
    threshold = flat.kthvalue(zeros).values
    mask = flat > threshold
    tied = (flat == threshold).nonzero().flatten()
    mask[tied[: len(flat) - zeros - int(mask.count_nonzero())]] = True
    return mask.view(scores.shape)


def check(kept: Tensor, pattern: sf.Unstructured) -> str | None:
    """Say how many zeros are missing, if any are."""
    size = kept.numel()
    zeros, needed = size - int(kept.count_nonzero()), pattern.zeros(size)
    return None if zeros >= needed else f"{zeros} of {size} values are zero; {pattern} needs {needed}"
