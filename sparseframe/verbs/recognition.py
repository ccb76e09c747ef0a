"""Names the pattern that a weight's zeros have."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from sparseframe.model.axes import Axes
from sparseframe.patterns import NM
from sparseframe.selection import LEAST_SPARSITY
from sparseframe.verbs.algorithms import BoundChecker

_LARGEST_GROUP = 32
_SAMPLE = 2**16  # values from which candidates are drawn; the whole weight then confirms one
_BY_CHANCE = math.log(1e-6)
_STRAYS = 0.01  # the share of a kept block's weights that may happen to be zero


def recognize(kept: Tensor, axes: Axes) -> str:
    """ "dense", "2:4", "2:4 in 2D", "4x4 blocks", "unstructured" or "all zero", for a bool tensor of non-zeros."""
    density = int(kept.count_nonzero()) / kept.numel()
    if density == 0:
        return "all zero"
    stack = axes.stack(kept)
    if density < 1:
        height, width = _block_side(stack.mT), _block_side(stack)
        if height * width > 1 and density <= 1 - LEAST_SPARSITY:
            return f"{height}x{width} blocks"
        for pattern in _candidates(stack):
            if BoundChecker("1d", pattern).in_stack(stack, pattern, axes, kept.shape) is None:
                in_2d = stack.shape[1] > pattern.n and not BoundChecker("2d", pattern).violation(kept, pattern, axes)
                return f"{pattern} in 2D" if in_2d else str(pattern)
    return "dense" if density > 1 - LEAST_SPARSITY else "unstructured"


def _candidates(stack: Tensor) -> list[NM]:
    """The N:M that a sample fills exactly, or that scattered zeros would hardly fit; the least likely first."""
    rows = stack.flatten(0, 1)
    sample = rows[:: max(1, rows.numel() // _SAMPLE)]
    density, chances = float(sample.float().mean()), {}
    for m in range(2, min(_LARGEST_GROUP, sample.shape[1] + 1) + 1):
        counts = pad(sample, (0, -sample.shape[1] % m)).view(len(sample), -1, m).sum(2)
        whole, n = counts[:, : sample.shape[1] // m], int(counts.max())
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
        even, odd = stack[..., : 2 * pairs : 2], stack[..., 1 : 2 * pairs : 2]
        stack = torch.logical_or(even, odd)
        if int((even != odd).count_nonzero()) >= _STRAYS * int(stack.count_nonzero()):
            break
        side *= 2
    return side
