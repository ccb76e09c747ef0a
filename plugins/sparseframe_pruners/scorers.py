"""Scores for whole heads and neurons, from the layer that reads them."""

import torch
from torch import Tensor

import sparseframe as sf

_AT_ONCE = 1 / 12  # of the units that are left
_FEWEST_AT_ONCE = 16  # inputs


def activation(weight: Tensor, statistics: sf.Statistics, size: int) -> Tensor:
    """Return what each unit adds to the output by itself."""
    return (weight.square().sum(0) * statistics.squares[0]).view(-1, size).sum(1)


def obs(weight: Tensor, statistics: sf.Statistics, size: int) -> Tensor:
    """Remove in turn the units that the others can best make up for, and return the loss when each one goes.

    This is Optimal Brain Surgeon for whole columns, as in Kurtic et al., "ZipLM", 2023. With the inverse Hessian A,
    removing the inputs S costs the trace of W[S] A[S, S]^-1 W[S]', and changes W by -W[S] A[S, S]^-1 A[S].
    """
    assert statistics.hessian is not None
    norms = statistics.squares[0].sqrt()
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(statistics.hessian[0] / norms / norms[:, None])).contiguous()
    columns = (weight * norms).T.contiguous()
    left = torch.arange(len(columns) // size, device=weight.device)
    scores = torch.empty(len(left), dtype=torch.float64, device="cpu")
    loss = 0.0
    while len(left):
        blocks = inverse.view(len(left), size, len(left), size).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        own = columns.view(len(left), size, -1)
        costs = (own / blocks if size == 1 else torch.linalg.solve(blocks, own)).mul_(own).sum((1, 2)).abs_()
        at_once = max(1, int(len(left) * _AT_ONCE), min(_FEWEST_AT_ONCE // size, len(left) // 16))
        order = costs.argsort(stable=True)
        going = order[:at_once]
        staying = order[at_once:].sort().values
        scores[left[going].cpu()] = loss + costs[going].cpu().double().cumsum(0)
        loss += float(costs[going].sum())
        gone, kept = (
            (each[:, None] * size + torch.arange(size, device=each.device)).flatten() for each in (going, staying)
        )
        between = inverse[gone][:, kept]
        update = torch.linalg.solve(inverse[gone][:, gone], between).T
        columns = columns[kept].addmm_(update, columns[gone], alpha=-1)
        inverse = inverse[kept][:, kept].addmm_(update, between, alpha=-1)
        left = left[staying]
    return scores
