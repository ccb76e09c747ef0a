"""Shares a budget among layers."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_BINS = 2**13


def allocate(costs: Sequence[Tensor], losses: Sequence[Tensor], budget: float) -> list[int]:
    """An option for each layer, so that the sum of their losses is least and that of their costs within the budget.

    It is the knapsack problem, with costs rounded up to a fine grid. If nothing fits, each takes its cheapest option.
    """
    spare = max(0.0, budget - sum(float(own.min()) for own in costs))
    room = torch.arange(_BINS + 1, device="cpu")
    least = torch.zeros(_BINS + 1, dtype=torch.float64, device="cpu")  # the loss so far, for each amount of room
    rounds = []
    for cost, loss in zip(costs, losses, strict=True):
        extra = (cost - cost.min()).double()
        bins = (extra * _BINS / spare - 1e-9).nan_to_num(0).ceil().clamp(0, _BINS + 1).long()
        left = room - bins[:, None]
        least, best = (least[left.clamp(min=0)].masked_fill(left < 0, math.inf) + loss[:, None]).min(0)
        rounds.append((best, bins))
    chosen = []
    at = _BINS
    for best, bins in reversed(rounds):
        chosen.append(int(best[at]))
        at -= int(bins[chosen[-1]])
    return chosen[::-1]
