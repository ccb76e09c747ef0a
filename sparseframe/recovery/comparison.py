"""Measures the student's distance from the teacher on a sample of the data, for the report."""

import math
import statistics

from torch import Tensor, nn

from sparseframe.calibration.data import Data
from sparseframe.calibration.fisher import real_scores
from sparseframe.calibration.products import FastProducts
from sparseframe.calibration.shelf import Shelf
from sparseframe.errors import ConfigError
from sparseframe.model.batch import Batch, explained
from sparseframe.recovery import losses
from sparseframe.recovery.budget import Clock, batch_at

DIVERGENCE = "KL divergence"

_LEAST_BATCHES, _MOST_BATCHES = 3, 24
_PREDICTIONS = 256  # a confident classifier's divergence comes from the few that flip, so three batches are too few
_SHARE_OF_TIME = 0.03


class Comparison:
    """Holds the teacher's scores for `count` of this rank's batches, which took it `forward_seconds` each."""

    def __init__(self, teacher: nn.Module, data: Data, clock: Clock) -> None:
        self._team, self._batches, self._targets = data.team, list[Batch](), Shelf()
        shares = data.team.gather(lambda: self._teach(teacher, data.batches, clock))
        self.count = max(map(len, shares))
        self.forward_seconds = max(1e-6, statistics.median(seconds for share in shares for seconds in share))

    def distance(self, model: nn.Module) -> tuple[float, str]:
        """The mean over all predictions, and the name of the measure."""
        shares = self._team.gather(lambda: [self._distance(model, k) for k in range(len(self._batches))])
        distances, counts, are_logits = zip(*(each for share in shares for each in share), strict=True)
        return statistics.fmean(distances, counts), DIVERGENCE if are_logits[0] else "relative error"

    def _teach(self, teacher: nn.Module, batches: list[Batch], clock: Clock) -> list[float]:
        seconds, predictions = list[float](), 0
        for k in range(min(len(batches), _MOST_BATCHES)):
            is_enough = predictions * self._team.size >= _PREDICTIONS or sum(seconds) > _SHARE_OF_TIME * clock.limit
            is_late = k > 0 and sum(seconds) > 2 * _SHARE_OF_TIME * clock.limit
            if is_late or (k * self._team.size >= _LEAST_BATCHES and is_enough):
                break
            start, batch = clock.now(), batches[batch_at(k, len(batches), 0)]
            with FastProducts(), explained(batch, "the teacher"):
                scores = real_scores(teacher, batch, batch.run(teacher))[0]
            seconds.append(clock.now() - start)
            predictions += _predictions(scores)
            self._batches.append(batch)
            self._targets.put(k, scores)
        return seconds

    def _distance(self, model: nn.Module, k: int) -> tuple[float, int, bool]:
        batch, target = self._batches[k], self._targets.get(k)
        with FastProducts(), explained(batch):
            scores, are_logits = real_scores(model, batch, batch.run(model))
        if scores.shape != target.shape:
            raise ConfigError(f"the model's output is {list(scores.shape)}, and the teacher's {list(target.shape)}")
        distance = losses.divergence(scores, target) if are_logits else float(losses.relative_error(scores, target))
        return distance, _predictions(scores), are_logits


def _predictions(scores: Tensor) -> int:
    return max(1, math.prod(scores.shape[:-1]))
