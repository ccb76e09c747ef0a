"""A mask algorithm and its checker: every output gets the same sparsity."""

import math

import torch
from torch import Tensor

import sparseframe as sf


def select(scores: Tensor, pattern: sf.Unstructured) -> Tensor:
    # A pruner may ask for some columns at a time. Rounding up gives the whole row enough zeros then too.
    zeros = math.ceil(pattern.sparsity * scores.shape[1] - 1e-9)
    best = scores.argsort(dim=1, descending=True, stable=True)[:, : scores.shape[1] - zeros]
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, best, True)


def check(kept: Tensor, pattern: sf.Unstructured) -> str | None:
    counts, allowed = kept.sum(1), kept.shape[1] - pattern.zeros(kept.shape[1])
    if counts.max() <= allowed:
        return None
    return f"row {int(counts.argmax())} has {int(counts.max())} non-zeros; {pattern} allows {allowed}"
