"""Pruning by absolute value."""

from collections.abc import Callable

from torch import Tensor


def prune(
    weight: Tensor, statistics: object, pattern: object, select: Callable[[Tensor, object], Tensor]
) -> tuple[Tensor, Tensor]:
    """Score each weight by its absolute value, and leave the kept ones as they are."""
    return weight, select(weight.abs(), pattern)
