"""Names the pattern that a weight's zeros have."""

import functools
import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from sparseframe.host.patterns import NM
from sparseframe.model.axes import Axes
from sparseframe.model.selection import LEAST_SPARSITY

_LARGEST_GROUP = 32
_SAMPLE = 2**16  # values from which candidates are drawn; the whole weight then confirms one
_BY_CHANCE = math.log(1e-6)
_STRAYS = 0.01  # the fraction of a kept block's weights that may happen to be zero


def recognize(kept: Tensor, axes: Axes) -> str:
    """ "dense", "2:4", "2:4 in 2D", "4x4 blocks", "unstructured" or "all zero", for a bool tensor of non-zeros."""
    density = int(kept.count_nonzero()) / kept.numel()
    if density == 0:
        return "all zero"
    stack = axes.stack(kept)
    if density < 1:
        height = _block_side(stack.mT)
        width = _block_side(stack)
        if height * width > 1 and density <= 1 - LEAST_SPARSITY:
            return f"{height}x{width} blocks"
        for pattern in _candidates(stack):
            if _group_counts(stack, pattern.m).max() <= pattern.n:
                in_2d = stack.shape[1] > pattern.n and _group_counts(stack.mT, pattern.m).max() <= pattern.n
                return f"{pattern} in 2D" if in_2d else str(pattern)
    return "dense" if density > 1 - LEAST_SPARSITY else "unstructured"


def _candidates(stack: Tensor) -> list[NM]:
    """The N:M that a sample fills exactly, or that scattered zeros would hardly fit; the least likely first."""
    rows = stack.flatten(0, 1)
    sample = rows[:: max(1, rows.numel() // _SAMPLE)]
    density = float(sample.float().mean())
    chances = {}
    for m in range(2, min(_LARGEST_GROUP, sample.shape[1] + 1) + 1):
        counts = _group_counts(sample, m)
        whole = counts[:, : sample.shape[1] // m]
        n = int(counts.max())
        if 0 < n < m and whole.numel():
            fits = sum(math.comb(m, k) * density**k * (1 - density) ** (m - k) for k in range(n + 1))
            chance = whole.numel() * math.log(fits)
            if chance < _BY_CHANCE or (whole.numel() > 1 and bool((whole == n).all())):
                chances[NM(n, m)] = chance
    return sorted(chances, key=chances.__getitem__)


def _block_side(stack: Tensor) -> int:
    """The largest power of two of neighbours along the last axis that are all kept or all zero."""
    side = 1
    while (pairs := stack.shape[2] // 2) > 0:
        even = stack[..., : 2 * pairs : 2]
        odd = stack[..., 1 : 2 * pairs : 2]
        stack = torch.logical_or(even, odd)
        if int((even != odd).count_nonzero()) >= _STRAYS * int(stack.count_nonzero()):
            break
        side *= 2
    return side


def _group_counts(kept: Tensor, m: int) -> Tensor:
    """The non-zeros in every `m` along the last axis."""
    groups = torch.unflatten(pad(kept, (0, -kept.shape[-1] % m)), -1, (-1, m))
    return functools.reduce(torch.add, groups.view(torch.uint8).unbind(-1))  # `sum` is slow along so short an axis
