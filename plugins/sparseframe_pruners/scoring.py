"""The pruners that only score the weights, and leave the kept ones as they are."""

import torch
from torch import Tensor

import sparseframe as sf
from sparseframe_pruners.least_squares import Pattern, Select
from sparseframe_pruners.smoothing import smoothed_squares


def magnitude(weight: Tensor, statistics: object, pattern: Pattern, select: Select) -> tuple[Tensor, Tensor]:
    """Score each weight by its absolute value."""
    return weight, select(weight.abs(), pattern)


def wanda(
    weight: Tensor, statistics: sf.Statistics, pattern: Pattern, select: Select, *, smoothing: float = 0
) -> tuple[Tensor, Tensor]:
    """Score each weight by its magnitude times its input's norm. Unstructured sparsity is the same for each output.

    See Sun, Liu, Bair and Kolter, "A Simple and Effective Pruning Approach for Large Language Models", 2023.
    """
    norms = smoothed_squares(statistics, smoothing).sqrt()[:, None]
    scores = (weight.abs().view(len(norms), -1, weight.shape[1]) * norms).view(weight.shape)
    if isinstance(pattern, sf.Unstructured):
        order = scores.argsort(dim=1, descending=True, stable=True)
        ranks = -torch.arange(weight.shape[1], dtype=scores.dtype, device=scores.device)
        scores.scatter_(1, order, ranks.expand_as(order))
    return weight, select(scores, pattern)
