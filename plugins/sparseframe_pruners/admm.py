"""Pruning by ADMM: Boza, "Fast and Effective Weight Update for Pruned Large Language Models", 2024.

One copy of the weight fits the layer's output, another is sparse, and a dual variable U draws them together. With the
dense weight W, the damped Hessian H, the sparse copy Z and a penalty of one, the fit is W + (Z - U - W) (H + I)^-1.
The fit plus U is then split by the mask into the next Z and U.
"""

import attrs
import torch
from torch import Tensor

import sparseframe as sf
from sparseframe_pruners.least_squares import Pattern, Problem, Select
from sparseframe_pruners.torch_private import batched_linear

_PRUNING = 0.75  # the fraction of the iterations that change the mask; the rest fit the weights to it
_SAMPLE = 2**13  # scores from which an intermediate threshold is estimated


def prune(
    weight: Tensor,
    statistics: sf.Statistics,
    pattern: Pattern,
    select: Select,
    *,
    damping: float,
    iterations: int,
    max_gain: float,
    smoothing: float = 0,
) -> tuple[Tensor, Tensor]:
    """Raise the sparsity from the weight's own along a parabola: fast at first, and slowly where it hurts."""
    problem = Problem(weight, statistics, damping, smoothing)
    inverse = torch.cholesky_inverse(problem.cholesky(problem.hessian, shift=1)).contiguous()
    pruning_steps = max(1, round(_PRUNING * iterations))
    start = 1 - sf.calculate_density(weight)
    dense = problem.weight
    both = dense.clone()  # the fit plus U
    for step in range(1, iterations + 1):
        if step <= pruning_steps:
            mask = _mask(both.square().view(weight.shape), pattern, select, start, (1 - step / pruning_steps) ** 2)
            kept = mask.view(torch.uint8).to(dense.dtype).reshape(dense.shape)
        sparse = both * kept
        dual = both.sub_(sparse)
        both = batched_linear(sparse.sub_(dual).sub_(dense), inverse).add_(dense).add_(dual)
    return problem.unscaled(both.mul_(_gains(problem, both * kept, max_gain))), mask


def _gains(problem: Problem, sparse: Tensor, max_gain: float) -> Tensor:
    """Return a factor for each output that makes its regression on the dense output have a slope of one.

    A least-squares fit shrinks an output by the fraction of it that it cannot explain. Noise averages out from layer to
    layer, but that shrinking multiplies.
    """
    problem.hessian.diagonal(dim1=1, dim2=2).fill_(1 + problem.damping)
    moments = batched_linear(problem.weight, problem.hessian)
    whole, explained = (torch.linalg.vecdot(moments, other)[..., None] for other in (problem.weight, sparse))
    return torch.where(explained > 0, whole / explained, 1).clamp_(1, max_gain)


def _mask(scores: Tensor, pattern: Pattern, select: Select, start: float, left: float) -> Tensor:
    """Return an intermediate mask. `left` is the fraction of the way from the sparsity `start` that is still to go."""
    if not isinstance(pattern, sf.NM):
        sparsity = pattern.sparsity - left * max(0, pattern.sparsity - start)
        return select(scores, attrs.evolve(pattern, sparsity=sparsity))
    # What N:M would keep now is safe, and the rest competes across the layer.
    safe = select(scores, pattern)
    generator = torch.Generator().manual_seed(0)
    flat_indices = torch.randint(scores.numel(), (_SAMPLE,), generator=generator, device="cpu").to(scores.device)
    rest = scores.take(flat_indices)[~safe.take(flat_indices)]
    return safe | (scores > rest.kthvalue(1 + int((1 - left) * (len(rest) - 1))).values) if left and len(rest) else safe
