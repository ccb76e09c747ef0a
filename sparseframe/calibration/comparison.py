"""Measures how far a model's outputs are from its teacher's."""

import math
import statistics
import time

import torch
from torch import Tensor, nn

from sparseframe.calibration.data import Data, batch_at
from sparseframe.calibration.fisher import real_scores
from sparseframe.calibration.offload import OffloadStore
from sparseframe.errors import ConfigError
from sparseframe.model.batch import Batch, explained
from sparseframe.model.fast_matmul import FastMatmuls
from sparseframe.model.padding import Padding

DIVERGENCE = "KL divergence"

_LEAST_BATCHES = 3
_MOST_BATCHES = 24
_PREDICTIONS = 256  # a confident classifier's divergence comes from the few that flip, so three batches are too few
_SHARE_OF_TIME = 0.03


class Comparison:
    """Holds the teacher's scores for `count` of this rank's batches, which took it `forward_seconds` each.

    It takes a small part of the `budget`, which is in seconds.
    """

    def __init__(self, teacher: nn.Module, data: Data, budget: float = math.inf) -> None:
        self._group = data.group
        self._batches = list[Batch]()
        self._targets = OffloadStore()
        shares = data.group.gather(lambda: self._teach(teacher, data.batches, budget))
        self.count = max(map(len, shares))
        self.forward_seconds = max(1e-6, statistics.median(seconds for share in shares for seconds in share))

    def distance(self, model: nn.Module) -> tuple[float, str]:
        """The mean over all predictions, and the name of the measure."""
        shares = self._group.gather(lambda: [self._distance(model, k) for k in range(len(self._batches))])
        distances, counts, are_logits = zip(*(each for share in shares for each in share), strict=True)
        return statistics.fmean(distances, counts), DIVERGENCE if are_logits[0] else "relative error"

    def _teach(self, teacher: nn.Module, batches: list[Batch], budget: float) -> list[float]:
        seconds = list[float]()
        predictions = 0
        for k in range(min(len(batches), _MOST_BATCHES)):
            is_enough = predictions * self._group.size >= _PREDICTIONS or sum(seconds) > _SHARE_OF_TIME * budget
            is_late = k > 0 and sum(seconds) > 2 * _SHARE_OF_TIME * budget
            if is_late or (k * self._group.size >= _LEAST_BATCHES and is_enough):
                break
            start = time.monotonic()
            batch = batches[batch_at(k, len(batches), 0)]
            with FastMatmuls(), explained(batch, "the teacher"):
                scores = real_scores(teacher, batch, batch.run(teacher))[0]
            seconds.append(time.monotonic() - start)
            predictions += _predictions(scores)
            self._batches.append(batch)
            self._targets.put(k, scores)
        return seconds

    def _distance(self, model: nn.Module, k: int) -> tuple[float, int, bool]:
        batch = self._batches[k]
        target = self._targets.get(k)
        with FastMatmuls(), explained(batch):
            scores, are_logits = real_scores(model, batch, batch.run(model))
        if scores.shape != target.shape:
            raise ConfigError(f"the model's output is {list(scores.shape)}, and the teacher's {list(target.shape)}")
        distance = divergence(scores, target) if are_logits else float(relative_error(scores, target))
        return distance, _predictions(scores), are_logits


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


def divergence(logits: Tensor, target: Tensor) -> float:
    """The mean Kullback-Leibler divergence from the target's predictions."""
    chances = target.softmax(-1)
    terms = (target.log_softmax(-1) - logits.log_softmax(-1)).mul_(chances).masked_fill_(chances == 0, 0)
    return float(terms.sum(-1).mean().clamp(min=0))
