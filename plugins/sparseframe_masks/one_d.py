"""N:M along the rows of a matrix. No group crosses a row's end: a shorter last group keeps up to N."""

from torch import Tensor

import sparseframe as sf
from sparseframe_masks import counting, groups
from sparseframe_masks.networks import Goal


def select(scores: Tensor, pattern: sf.NM, *, absolute: bool = False) -> Tensor:
    """Keep the N highest scores of each group; among equals, the lower index."""
    return groups.select(scores, Goal.ROW, pattern.n, min(pattern.m, scores.shape[-1]), absolute)


def check(kept: Tensor, pattern: sf.NM) -> str | None:
    """Describe the first group with more than N entries, if there is one."""
    return counting.first_violation(kept, pattern, columns_too=False)
