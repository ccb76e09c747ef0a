"""What the search has measured, and which of that meets the user's target."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import attrs
from attrs.validators import ge, gt, le, optional

from sparseframe.errors import ConfigError
from sparseframe.pipeline.search.margin import Answers, Margin, Measured

Kind = Literal["compress", "shrink", "prune", "recover"]

_SPEED_MARGIN = 1.02
_ROUNDING = 1e-9
_FURTHEST_GUESS = 4  # times the largest distance that has been measured
_BELOW_A_FAILURE = 0.8
_GRID, _GRID_POINTS = 0.99, 2000


@attrs.frozen(kw_only=True)
class Candidate(Measured):
    """The model of the candidate `parent`, or else the dense one, after one more `step`, and then compressed.

    `precision` is the number of that compression. `harm` and `saving` are what was foretold for the step.
    """

    number: int
    kind: Kind
    about: str
    precision: int
    parent: int | None = None
    step: dict[str, Any] | None = None
    report: tuple[str, dict[str, Any]] | None = attrs.field(default=None, eq=False, metadata={"data": False})
    harm: float = attrs.field(default=0.0, metadata={"data": False})
    saving: float = attrs.field(default=0.0, metadata={"data": False})

    @property
    def weights(self) -> int | None:
        """The number that its weights are kept under, or None for the dense model's."""
        return self.number if self.step else None


@attrs.frozen(kw_only=True)
class Goal:
    max_loss: float | None = attrs.field(default=None, validator=optional([ge(0), le(10**6)]))
    speedup: float | None = attrs.field(default=None, validator=optional([gt(0), le(10**6)]))

    def __attrs_post_init__(self) -> None:
        if (self.max_loss is None) == (self.speedup is None):
            raise ConfigError("give either max_loss or speedup")

    def __str__(self) -> str:
        if self.speedup is not None:
            return f"at least {self.speedup:g} times the dense model's speed"
        return f"a loss of at most {self.max_loss:g}"


class Standing:
    """The candidates so far, before the goal."""

    def __init__(self, goal: Goal, candidates: Sequence[Candidate], answers: Answers | None = None) -> None:
        self.goal = goal
        self.candidates = candidates
        usable = [each for each in candidates if math.isfinite(each.loss + each.distance) and each.distance > 0]
        near = [each for each in usable if each.loss <= 3 * (goal.max_loss or 0) + 2 * each.error]
        if not any(each.kind != "compress" for each in near):  # then the least ruined one tells most
            near += sorted((each for each in usable if each not in near), key=lambda each: each.distance)[:1]
        self._answers = answers
        self._margin = Margin(near, answers)
        self._furthest = _FURTHEST_GUESS * max((each.distance for each in usable), default=0)

    def meets(self, candidate: Candidate) -> bool:
        """A model that is only compressed is no lucky pick, so what comes after it does not change its verdict."""
        if not math.isfinite(candidate.loss + candidate.distance):
            return False
        if self.goal.speedup is not None:
            return candidate.speed >= _SPEED_MARGIN * self.goal.speedup
        is_alone = candidate.kind == "compress"
        margin = Margin([candidate] * (candidate.distance > 0), self._answers) if is_alone else self._margin
        return self._allows(max(candidate.loss, margin.bound(candidate.distance, candidate.loss)))

    @property
    def best(self) -> Candidate | None:
        """The fastest within `max_loss`, or the nearest to the dense model at the `speedup`."""
        passing = filter(self.meets, self.candidates)
        return min(passing, key=lambda c: -c.speed if self.goal.speedup is None else c.distance, default=None)

    @property
    def speed(self) -> float:
        """That to aim for, under a `speedup`."""
        return _SPEED_MARGIN**2 * (self.goal.speedup or 1)

    @functools.cached_property
    def distance(self) -> float:
        """The largest that is likely to meet `max_loss`. A candidate that failed below that lowers it."""
        grid = (self._furthest * _GRID**k for k in range(_GRID_POINTS))
        allowed = next((each for each in grid if self._allows(self._margin.bound(each))), 0)
        passed = max((each.distance for each in self.candidates if self.meets(each)), default=0)
        failed = min((c.distance for c in self.candidates if passed < c.distance < allowed), default=math.inf)
        return min(allowed, max(_BELOW_A_FAILURE * failed, math.sqrt(passed * failed) if passed else 0))

    def _allows(self, loss: float) -> bool:
        return loss <= (self.goal.max_loss or 0) + _ROUNDING
