"""Wanda: Sun, Liu, Bair and Kolter, "A Simple and Effective Pruning Approach for Large Language Models", 2023."""

import torch
from torch import Tensor

import sparseframe as sf
from sparseframe_pruners.problem import Pattern, Select
from sparseframe_pruners.smoothing import smoothed_squares


def prune(
    weight: Tensor, statistics: sf.Statistics, pattern: Pattern, select: Select, *, smoothing: float = 0
) -> tuple[Tensor, Tensor]:
    """Score each weight by its size times its input's norm. For a share of zeros, each output loses the same share."""
    norms = smoothed_squares(statistics, smoothing).sqrt()[:, None]
    scores = (weight.abs().view(len(norms), -1, weight.shape[1]) * norms).view(weight.shape)
    if isinstance(pattern, sf.Unstructured):
        order = scores.argsort(dim=1, descending=True, stable=True)
        ranks = -torch.arange(weight.shape[1], dtype=scores.dtype, device=scores.device)
        scores.scatter_(1, order, ranks.expand_as(order))
    return weight, select(scores, pattern)
