"""N:M along both the rows and the columns of each M x M block, so that the transposed weight is N:M too."""

from torch import Tensor

import sparseframe as sf
from sparseframe_masks import counting, groups
from sparseframe_masks.networks import Goal
from sparseframe_masks.solvers import LARGEST_BLOCK


def greedy(scores: Tensor, pattern: sf.NM, *, absolute: bool = False) -> Tensor:
    """Take the highest score whose row and column both have room, until there is none. Some may end below N."""
    return _select(scores, Goal.GREEDY, pattern, absolute)


def best(scores: Tensor, pattern: sf.NM, *, absolute: bool = False, at_most: bool = False) -> Tensor:
    """The largest sum with exactly N, or `at_most` N, in each row and column of a block that is padded with zeros."""
    return _select(scores, Goal.AT_MOST if at_most else Goal.EXACTLY, pattern, absolute)


def check(kept: Tensor, pattern: sf.NM) -> str | None:
    """Describe the first row of a block with more than N entries, or else the first such column."""
    return counting.first_violation(kept, pattern, columns_too=True)


def _select(scores: Tensor, goal: Goal, pattern: sf.NM, absolute: bool) -> Tensor:
    if pattern.m > LARGEST_BLOCK:
        raise sf.PatternError(f"the pattern {pattern} is above the 2D algorithms' limit of M = {LARGEST_BLOCK}")
    return groups.select(scores, goal, pattern.n, pattern.m, absolute)
