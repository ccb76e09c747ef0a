"""A pruner: relative importance and activations, from "Plug-and-Play" (Zhang et al., ICLR 2024)."""

from collections.abc import Callable

from torch import Tensor

import sparseframe as sf


def prune(
    weight: Tensor,
    statistics: sf.Statistics,
    pattern: object,
    select: Callable[[Tensor, object], Tensor],
    *,
    power: float,
) -> tuple[Tensor, Tensor]:
    norms = statistics.squares.sqrt()[:, None]
    sizes = weight.abs().float().view(len(norms), -1, weight.shape[1])  # each group of outputs has its own inputs
    shares = (sizes / sizes.sum(1, keepdim=True)).nan_to_num() + (sizes / sizes.sum(2, keepdim=True)).nan_to_num()
    return weight, select((shares * norms**power).view(weight.shape), pattern)
