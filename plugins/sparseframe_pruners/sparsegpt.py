"""SparseGPT: Frantar and Alistarh, "Massive Language Models Can Be Accurately Pruned in One-Shot", 2023.

The inputs are pruned from first to last. With U the upper Cholesky factor of the inverse Hessian, removing the weight
w of input j costs (w / U[j, j])^2, if the later weights of that output move by -w U[j] / U[j, j].
"""

import torch
from torch import Tensor

import sparseframe as sf
from sparseframe_pruners.least_squares import Pattern, Problem, Select

_RUN = 32  # inputs that are pruned one by one
_RUNS_IN_PANEL = 4  # a panel's effect on all later inputs is one matmul


def prune(
    weight: Tensor, statistics: sf.Statistics, pattern: Pattern, select: Select, *, damping: float, smoothing: float = 0
) -> tuple[Tensor, Tensor]:
    """Choose N:M run by run and unstructured masks panel by panel, as the weights move. Choose blocks at once."""
    problem = Problem(weight, statistics, damping, smoothing)
    outputs, inputs = weight.shape
    # The Hessian is R R' for an upper R, which is its factor in reverse order; U is the inverse of R.
    reverse = problem.cholesky(problem.hessian.flip(1, 2)).flip(1, 2)
    identity = torch.eye(inputs, dtype=reverse.dtype, device=reverse.device)
    upper = torch.linalg.solve_triangular(reverse, identity, upper=True)
    pivots = upper.diagonal(dim1=1, dim2=2)[..., None].clone()
    moves = upper.div_(pivots).mT.contiguous()  # (groups, the input that moves, the input that is pruned)
    columns = problem.weight.mT.contiguous()  # (groups, inputs, outputs)
    lost = torch.empty_like(columns)
    mask = torch.empty_like(weight, dtype=torch.bool)

    run = max(1, _RUN // pattern.m) * pattern.m if isinstance(pattern, sf.NM) else _RUN
    panel = _RUNS_IN_PANEL * run
    step = run if isinstance(pattern, sf.NM) else panel if isinstance(pattern, sf.Unstructured) else inputs
    for left in range(0, inputs, panel):
        right = min(inputs, left + panel)
        for first in range(left, right, run):
            if first % step == 0:
                chosen = slice(first, first + step)
                costs = (columns[:, chosen] / pivots[:, chosen]).square_().mT.reshape(outputs, -1)
                mask[:, chosen] = select(costs, _panel_pattern(pattern, outputs * first, costs.numel()))
            own = slice(first, first + run)
            rest = slice(first + run, right)
            lost[:, own] = mask[:, own].logical_not().view(len(columns), outputs // len(columns), -1).mT
            _prune_run(columns[:, own], lost[:, own], moves[:, own, own])
            columns[:, rest].baddbmm_(moves[:, rest, own], lost[:, own], alpha=-1)
        columns[:, right:].baddbmm_(moves[:, right:, left:right], lost[:, left:right], alpha=-1)
    return problem.unscaled(columns.mT), mask


def _prune_run(columns: Tensor, lost: Tensor, moves: Tensor) -> None:
    """Remove a run's weights in turn. `lost` comes with a one for each of them, and leaves with their values."""
    for column, removed, move in zip(columns.split(1, 1), lost.split(1, 1), moves.split(1, 2), strict=True):
        columns.addcmul_(move, removed.mul_(column), value=-1)


def _panel_pattern(pattern: Pattern, before: int, size: int) -> Pattern:
    """Return the pattern for `size` weights that follow `before` others, so that rounding errors do not add up."""
    if not isinstance(pattern, sf.Unstructured):
        return pattern
    return sf.Unstructured(min(pattern.zeros(before + size) - pattern.zeros(before), size - 0.25) / size)
