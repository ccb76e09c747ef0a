"""Measures how far a model's outputs are from its teacher's."""

import math
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sparseframe.calibration.data import Data, batch_at
from sparseframe.calibration.devices import on_device
from sparseframe.calibration.fisher import Objective
from sparseframe.errors import ConfigError
from sparseframe.model.batch import Batch, explained
from sparseframe.model.fast_matmul import FastMatmuls
from sparseframe.model.offload import OffloadStore
from sparseframe.model.padding import Padding

DIVERGENCE = "KL divergence"

_LEAST_BATCHES = 3
MOST_BATCHES = 24
_PREDICTIONS = 256  # a confident classifier's divergence comes from the few that flip, so three batches are too few
_SHARE_OF_TIME = 0.03


class Gap(NamedTuple):
    """The mean `distance` from the teacher by that `measure`. `sharp` is a divergence at a temperature of one."""

    distance: float
    measure: str
    sharp: float


class Comparison:
    """Holds the teacher's scores for some of this rank's `batches`, which took it `forward_seconds` each.

    It takes a small part of the `budget`, which is in seconds. `count` is the most batches that a rank has taken.
    """

    def __init__(self, teacher: nn.Module, data: Data, objective: Objective, budget: float = math.inf) -> None:
        self.batches = list[Batch]()
        self._group = data.group
        self._objective = objective
        self._targets = OffloadStore()
        shares = data.group.gather(lambda: self._teach(teacher, data.batches, budget))
        self.count = max(map(len, shares))
        self.forward_seconds = max(1e-6, statistics.median(seconds for share in shares for seconds in share))

    def gap(self, model: nn.Module) -> Gap:
        """Over all predictions."""
        shares = self._group.gather(lambda: [self._gap(model, k) for k in range(len(self.batches))])
        gaps, counts = zip(*(each for share in shares for each in share), strict=True)
        distances, measures, sharps = zip(*gaps, strict=True)
        return Gap(statistics.fmean(distances, counts), measures[0], statistics.fmean(sharps, counts))

    def _teach(self, teacher: nn.Module, batches: list[Batch], budget: float) -> list[float]:
        seconds = list[float]()
        predictions = 0
        for k in range(min(len(batches), MOST_BATCHES)):
            is_enough = predictions * self._group.size >= _PREDICTIONS or sum(seconds) > _SHARE_OF_TIME * budget
            is_late = k > 0 and sum(seconds) > 2 * _SHARE_OF_TIME * budget
            if is_late or (k * self._group.size >= _LEAST_BATCHES and is_enough):
                break
            start = time.monotonic()
            batch = batches[batch_at(k, len(batches), 0)]
            with FastMatmuls(), on_device(teacher), explained(batch, "the teacher"):
                output = batch.run(teacher)
                scores = self._objective.scores(teacher, batch, output)[0]
            seconds.append(time.monotonic() - start)
            predictions += _predictions(scores)
            self.batches.append(batch)
            self._targets.put(k, (scores, self._objective.others(teacher, batch, output)))
        return seconds

    def _gap(self, model: nn.Module, k: int) -> tuple[Gap, int]:
        batch = self.batches[k]
        target, other_targets = self._targets.get(k)
        with FastMatmuls(), on_device(model), explained(batch):
            output = batch.run(model)
            scores, are_logits = self._objective.scores(model, batch, output)
        others = self._objective.others(model, batch, output)
        if others and not are_logits:
            error = mean_error((scores, *others), (target, *other_targets))
            return Gap(float(error), "relative error", math.inf), _predictions(target)
        if scores.shape != target.shape:
            raise ConfigError(f"the model's output is {list(scores.shape)}, and the teacher's {list(target.shape)}")
        if not are_logits:
            return Gap(float(relative_error(scores, target)), "relative error", math.inf), _predictions(scores)
        distance = divergence(scores, target)
        factor = self._objective.temperature
        sharp = distance if factor == 1 else divergence(scores * factor, target * factor)
        return Gap(distance, DIVERGENCE, sharp), _predictions(scores)


def _predictions(scores: Tensor) -> int:
    return max(1, math.prod(scores.shape[:-1]))


def relative_error(found: Tensor, target: Tensor, padding: Padding | None = None, name: str = "") -> Tensor:
    """The mean squared error of each token or image, over its squared norm or the median one, whichever is larger.

    A few tokens of a language model have norms hundreds of times the others', and would drown them out.
    """
    if padding is not None:
        found, target = (padding.dropped_from(x, x.dim() - 1, name) for x in (found, target))
    if target.dim() > 3:
        found = found.flatten(1)
        target = target.flatten(1)
    norms = torch.linalg.vector_norm(torch.atleast_1d(target), dim=-1).square()
    floor = float(norms.median()) or float(norms.mean()) or 1.0
    return torch.mean((found - target).square().sum(-1) / norms.clamp(min=floor))


def mean_error(found: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
    """The `relative_error` of a nested output's tensors. Of a detector's, those count that both models have found."""
    if len(found) != len(targets):
        raise ConfigError(f"the model's output has {len(found)} more tensors, and the teacher's {len(targets)}")
    errors = []
    for ours, theirs in zip(found, targets, strict=True):
        if ours.dim() != theirs.dim() or ours.shape[2:] != theirs.shape[2:]:
            raise ConfigError(f"the model's output is {list(ours.shape)}, and the teacher's {list(theirs.shape)}")
        common = tuple(slice(min(sizes)) for sizes in zip(ours.shape, theirs.shape, strict=True))
        is_masked = theirs[common].isinf()
        if is_masked.numel():
            ours, theirs = (each[common].masked_fill(is_masked, 0) for each in (ours, theirs))
            errors.append(relative_error(ours, theirs))
    nothing = sum((each[:0].sum() for each in found if each.dim()), torch.zeros((), device="cpu"))  # with a gradient
    return torch.stack(errors).mean() if errors else nothing


def divergence(logits: Tensor, target: Tensor) -> float:
    """The mean Kullback-Leibler divergence from the target's predictions."""
    chances = target.softmax(-1)
    terms = (target.log_softmax(-1) - logits.log_softmax(-1)).mul_(chances).masked_fill_(chances == 0, 0)
    return float(terms.sum(-1).mean().clamp(min=0))
