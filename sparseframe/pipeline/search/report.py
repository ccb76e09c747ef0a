"""The report of a search, and its table."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import attrs
from torch import nn

from sparseframe.checkpoint.manifest import MANIFEST
from sparseframe.evaluation.metrics import Metric
from sparseframe.host.text import columns, counted
from sparseframe.model.reports import Report
from sparseframe.model.steps import Step
from sparseframe.pipeline.destinations import Destinations
from sparseframe.pipeline.report.summary import PipelineReport, title_of
from sparseframe.pipeline.search.candidates import Candidate, Goal
from sparseframe.pipeline.search.margin import Answers


@attrs.frozen(kw_only=True, repr=False)
class OptimizeReport(Report):
    """`best` is the one of the `candidates` that became the `model`, by these `steps`. `result` is its run's report.

    All speeds, those of the `baselines` too, are ratios to the dense model's, which takes `dense_ms` on an input of
    `shape`, and has the `dense_score` in the main `metric`. `passing` are the numbers of the candidates that meet the
    `goal`. If there are none, there is no result.
    """

    kind: ClassVar[str] = "optimize"
    goal: Goal
    metric: str
    definition: Metric = attrs.field(repr=False, eq=False, metadata={"data": False})
    dense_score: float
    dense_ms: float
    shape: tuple[int, ...]
    threads: int
    baselines: dict[str, float]
    candidates: tuple[Candidate, ...]
    passing: tuple[int, ...]
    best: Candidate | None
    steps: tuple[Step, ...] = attrs.field(default=(), metadata={"data": False})
    result: PipelineReport | None = attrs.field(default=None, metadata={"data": False})
    seconds: float
    stopped: bool
    html: Path | None = None
    notes: tuple[str, ...]

    @property
    def model(self) -> nn.Module | None:
        return None if self.result is None else self.result.model

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"result": self.result and self.result.to_dict()}

    def __str__(self) -> str:
        lines = [] if self.result is None else [str(self.result), ""]
        lines += columns([self.header(), *self.rows()], right=(2, 3, 4, 5))
        lines += ["", *self.notes, self.verdict()]
        return "\n".join([*lines, *([f"The plot is in {self.html}"] if self.html else [])])

    def header(self) -> tuple[str, ...]:
        return "", "", "ms", "speed", title_of(self.metric), "loss", ""

    def rows(self) -> Iterator[tuple[str, ...]]:
        """The baselines, and then the candidates from the slowest on."""
        yield "", "dense", *self._times(1), self.definition.text(self.dense_score), "", ""
        for name, speed in self.baselines.items():
            yield "", name, *self._times(speed), "", "", ""
        for number, each in enumerate(self.in_order(), 1):
            remark = "chosen" if each == self.best else "" if each.number in self.passing else self._miss(each)
            score = self.definition.text(each.score)
            yield str(number), each.about, *self._times(each.speed), score, f"{each.loss:.2f}", remark

    def in_order(self) -> list[Candidate]:
        return sorted(self.candidates, key=lambda each: each.speed)

    def verdict(self) -> str:
        searched = f"{counted(len(self.candidates), 'candidate')} in {self.seconds / 60:.1f} minutes"
        searched += " (it was stopped)" * self.stopped
        if self.best is None:
            return f"No model has {self.goal}, of {searched}. Nothing was saved."
        others = "".join(f", and {self.best.speed / speed:.2f} times {name}" for name, speed in self.baselines.items())
        setting = f"on an input of {' x '.join(map(str, self.shape))} with {counted(self.threads, 'thread')}"
        return (
            f"The best of {searched} is {self.best.speed:.2f} times as fast as the dense model{others}, {setting}. "
            f"It has lost {self.best.loss:.2f} in {title_of(self.metric)}."
        )

    def _times(self, speed: float) -> tuple[str, str]:
        return f"{self.dense_ms / speed:.{1 if self.dense_ms >= 30 else 3}f}", f"{speed:.2f}"

    def _miss(self, candidate: Candidate) -> str:
        if self.goal.max_loss is None:
            return "too slow"
        return "too near the limit" if candidate.loss <= self.goal.max_loss else "loses too much"


def remarks(report: OptimizeReport, answers: Answers | None, destinations: Destinations) -> Iterator[str]:
    """On what the evaluation cannot show, and on what is on the disk."""
    limit = report.goal.max_loss
    if limit and answers and (step := 100 / answers.count) > limit:
        yield (
            f"Each of the {answers.count} answers counts {step:.2g} points, so this data is too little to show "
            f"{report.goal}. Check the result on more."
        )
    if limit and report.result and any(each.interval is None for each in report.result.quality[:1]):
        yield "The evaluation gives one number, so no margin was left for its noise; return one for each example."
    if report.stopped and destinations.progress:
        yield f"The same command goes on from {destinations.progress}."
    if report.result is None and destinations.checkpoint and (destinations.checkpoint / MANIFEST).exists():
        yield f"{destinations.checkpoint} still holds an earlier result."
