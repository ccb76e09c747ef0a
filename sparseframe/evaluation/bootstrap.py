"""Paired bootstrap intervals: both models are scored on the same random samples of the examples."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from sparseframe.evaluation.metrics import Metric

_CONFIDENCE = 0.95
_MOST_SAMPLES = 1000
_FEWEST_SAMPLES = 200
_EXAMPLES_IN_ALL = 10**7  # past this, fewer samples are drawn


@attrs.frozen
class _Units:
    """`count` examples or batches, of which `pick` makes the observations of any choice."""

    count: int
    pick: Callable[[Tensor], Sequence[Any]]


def loss_interval(metric: Metric, old: Sequence[Any], new: Sequence[Any]) -> tuple[float, float] | None:
    """The percentile interval of `metric.loss`, or None if there is nothing to sample from.

    `old` and `new` are what the metric has collected of the two models. It needs no `old` if it has an `of_dense`.
    """
    sides = [new] if metric.of_dense is not None else [new, old]
    units = _by_rows(sides) or [_by_items(side) for side in sides]
    count = units[0].count
    if count < 2:
        return None
    generator = torch.Generator().manual_seed(0)
    losses = []
    for _ in range(max(_FEWEST_SAMPLES, min(_MOST_SAMPLES, _EXAMPLES_IN_ALL // count))):
        chosen = torch.randint(count, (count,), generator=generator, device="cpu")
        before = float(metric.score(units[1].pick(chosen))) if metric.of_dense is None else metric.of_dense
        losses.append(metric.loss(before, float(metric.score(units[0].pick(chosen)))))
    tails = torch.tensor([(1 - _CONFIDENCE) / 2, (1 + _CONFIDENCE) / 2], dtype=torch.float64, device="cpu")
    low, high = torch.tensor(losses, dtype=torch.float64, device="cpu").nanquantile(tails).tolist()
    return (low, high) if low <= high else None


def _by_rows(sides: Sequence[Sequence[Any]]) -> list[_Units] | None:
    """None unless all are tensors, with rows of one shape, and as many for one model as for the other."""
    if not all(isinstance(each, Tensor) and each.dim() for side in sides for each in side):
        return None
    if any(len({each.shape[1:] for each in side}) > 1 for side in sides):
        return None
    tables = [torch.cat(list(side)) for side in sides]
    if len(set(map(len, tables))) > 1:
        return None
    return [_Units(len(rows), lambda chosen, rows=rows: [rows[chosen]]) for rows in tables]  # type: ignore[misc]


def _by_items(observations: Sequence[Any]) -> _Units:
    return _Units(len(observations), lambda chosen: [observations[k] for k in chosen.tolist()])
