"""Bounds a candidate's true loss, of which a few hundred examples tell little."""

import math
from collections.abc import Sequence

import attrs

from sparseframe.evaluation.quality import Quality

_PRIOR_CHANGES = 32  # changed answers, which the prior is worth: it is off by about a sixth of them
_ERRORS = 0.5  # with the prior; in simulations, the limit then holds as often as one standard error should make it
_LEAST_SHARE = 0.25  # since not all of the dense model's mistakes are near misses


@attrs.frozen(kw_only=True)
class Measured:
    """`speed` is the ratio to the dense model's, and `score` the main metric, of which it has that `loss`.

    `error` is the standard error of that loss. `distance` is that of its outputs from the dense model's, which has far
    less noise.
    """

    speed: float
    score: float
    loss: float
    error: float
    distance: float


@attrs.frozen(kw_only=True)
class Answers:
    """For a metric that is the share of `count` answers that are right. The dense model has `wrong` percent wrong."""

    count: int
    wrong: float

    @classmethod
    def of(cls, quality: Quality) -> "Answers | None":
        return cls(count=quality.count, wrong=100 * (1 - quality.before)) if quality.definition._is_share else None

    def prior(self, error: float) -> tuple[float, float, float]:
        """At that standard error: the percent of changed answers, their share that is lost, and this guess's weight.

        Answers change both ways, and mostly cancel. If the model's margins thin out exponentially toward the wrong
        side, then noise that changes D answers, where E were wrong, loses pi D^2 / 4 E of them.
        """
        changes = (self.count * error / 100) ** 2
        changed = 100 * changes / self.count
        share = math.pi / 4 * changed / self.wrong if self.wrong > 0 else 1
        return changed, min(max(share, _LEAST_SHARE), 1), _PRIOR_CHANGES / (changes + _PRIOR_CHANGES)


class Margin:
    """The best of many noisy scores is a lucky one. So all `candidates` together say what a distance costs.

    The loss grows as the distance, and so does its variance. That of changed `answers` grows as the root.
    """

    def __init__(self, candidates: Sequence[Measured], answers: Answers | None) -> None:
        self._answers = answers
        self._power = 1 if answers is None else 0.5
        self._rate = self._variance = 0.0
        if candidates:
            self._rate = max(0, sum(c.loss for c in candidates) / sum(c.distance for c in candidates))
            self._variance = sum(c.error**2 for c in candidates) / sum(c.distance**self._power for c in candidates)

    def bound(self, distance: float, loss: float = 0) -> float:
        """The loss to expect at that distance, with a margin for noise. A measured `loss` can only raise it."""
        loss = max(loss, self._rate * distance)
        error = math.sqrt(self._variance * max(distance, 0) ** self._power)
        if self._answers is None:
            return loss + error
        changed, share, weight = self._answers.prior(error)
        expected = (1 - weight) * loss + weight * share * changed
        return expected + _ERRORS * error * math.sqrt(1 - weight * (1 - share**2))
