"""N:M along the rows of a matrix. No group crosses a row's end: a shorter last group keeps up to N."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

import sparseframe as sf

_SORTED_AT_ONCE = 2**20  # a sort takes twelve bytes for each score


def select(scores: Tensor, pattern: sf.NM) -> Tensor:
    """Keep the N highest scores of each group; among equals, the lower index."""
    parts = scores.split(max(1, _SORTED_AT_ONCE // scores.shape[1]))
    return torch.cat([_select_rows(part, pattern) for part in parts])


def check(kept: Tensor, pattern: sf.NM) -> str | None:
    """Describe the first group with more than N entries, if there is one."""
    counts = _groups(kept, pattern.m, False).sum(-1, dtype=torch.int16)
    over = counts > pattern.n
    if not over.any():
        return None
    row, group = divmod(int(over.flatten().byte().argmax()), over.shape[1])
    first, last = group * pattern.m, min((group + 1) * pattern.m, kept.shape[1]) - 1
    return (
        f"row {row} has {int(counts[row, group])} non-zeros in inputs {first} to {last}; {pattern} allows {pattern.n}"
    )


def _select_rows(scores: Tensor, pattern: sf.NM) -> Tensor:
    groups = _groups(scores, pattern.m, -math.inf)  # the sort is stable, so padding loses even to a real -inf
    best = groups.argsort(dim=-1, descending=True, stable=True)[..., : pattern.n]
    return torch.zeros_like(groups, dtype=torch.bool).scatter_(-1, best, True).flatten(1)[:, : scores.shape[1]]


def _groups(matrix: Tensor, size: int, fill: float) -> Tensor:
    return pad(matrix, (0, -matrix.shape[1] % size), value=fill).reshape(len(matrix), -1, size)
