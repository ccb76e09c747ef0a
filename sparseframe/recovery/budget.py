"""Cuts a budget of steps or minutes into phases, and holds what those share."""

import math
import time
from collections.abc import Iterator

import attrs
import torch
from torch import nn

from sparseframe.calibration.data import Data
from sparseframe.calibration.fisher import Objective
from sparseframe.model.process_group import ProcessGroup
from sparseframe.model.reports import Progress
from sparseframe.model.steps import Loss
from sparseframe.recovery.journal import Journal
from sparseframe.recovery.lessons import Lessons
from sparseframe.recovery.student import Student

_DEFAULT_STEPS = 24  # times the root of the count of batches
_MOST_PASSES = 32  # over the data, under a budget of time alone
_FORWARDS_PER_STEP = 3.5
_FIRST_BLOCK_STEPS = 128  # most of a small budget goes to the blocks, and a fifth of what is beyond it
_LATER_BLOCK_SHARE = 0.2
_MOST_BLOCK_SHARE = 0.8


@attrs.frozen(kw_only=True)
class Plan:
    """Each block gets `block_steps` on `block_batches` batches, all blocks `block_share` of the time, if it is limited.

    Distillation then gets `steps`, of which about `expected_steps` fit into the time.
    """

    block_steps: int
    block_batches: int
    block_share: float
    steps: int
    expected_steps: int

    @classmethod
    def of(
        cls, steps: int | None, seconds: float | None, share: float | None, batches: int, forward_seconds: float
    ) -> "Plan":
        """`batches` is the count that a rank has, and `forward_seconds` the dense model's time for one."""
        if steps is None:
            steps = round(_DEFAULT_STEPS * math.sqrt(batches)) * (1 if seconds is None else 4)
            steps = steps if seconds is None else max(steps, _MOST_PASSES * batches)
        expected = steps if seconds is None else max(1, min(steps, int(seconds / _FORWARDS_PER_STEP / forward_seconds)))
        if share is None:
            share = min(
                _MOST_BLOCK_SHARE, _LATER_BLOCK_SHARE + (1 - _LATER_BLOCK_SHARE) * _FIRST_BLOCK_STEPS / expected
            )
        return cls(
            block_steps=round(share * steps),
            block_batches=min(batches, math.ceil(share * expected / 2)),
            block_share=share,
            steps=steps - round(share * steps),
            expected_steps=expected - round(share * expected),
        )


class Clock:
    """Seconds since the start, with those of earlier attempts. `limit` may be infinite."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._start = time.monotonic()

    def now(self) -> float:
        return time.monotonic() - self._start

    def set(self, seconds: float) -> None:
        self._start = time.monotonic() - seconds


def schedule(
    steps: int, clock: Clock, deadline: float, group: ProcessGroup, step: int = 0, fraction: float = 0
) -> Iterator[tuple[int, float]]:
    """From `step` on, each step's number and the fraction of the phase that is over, the same on all ranks."""
    start = latest = clock.now()
    for number in range(step, steps):
        over = number / steps
        if deadline < math.inf:
            now = clock.now()
            by_time = fraction + (1 - fraction) * (now - start) / max(deadline - start, 1e-9)
            votes = torch.tensor([by_time, 2 * now - latest >= deadline], dtype=torch.float64)
            by_time, too_late = group.add_up(votes).tolist()
            if too_late:
                return
            over = max(over, by_time / group.size)
            latest = now
        yield number, over


@attrs.frozen(kw_only=True, eq=False)
class Run:
    """`pace` multiplies the learning rates. The phases append to `notes` what the user should know."""

    student: Student
    teacher: nn.Module
    data: Data
    plan: Plan
    clock: Clock
    journal: Journal
    pace: float
    seed: int
    loss: Loss | None
    objective: Objective
    lessons: Lessons
    progress: Progress
    notes: list[str]
