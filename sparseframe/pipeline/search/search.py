"""Works through the script within the budget of time, on one rank or several."""

import functools
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import attrs
from torch import nn

from sparseframe.calibration.blocks import plainly
from sparseframe.calibration.data import Data, prepare, spread_sample
from sparseframe.calibration.fisher import Objective
from sparseframe.calibration.taps import survey
from sparseframe.compression.compress import Compress
from sparseframe.compression.report import CompressReport
from sparseframe.errors import CheckpointError, MissingLibrary, SparseframeError, describe
from sparseframe.evaluation.measurement import Measurement
from sparseframe.model.fast_matmul import FastMatmuls
from sparseframe.model.heap import off_the_heap
from sparseframe.model.process_group import ProcessGroup, alone
from sparseframe.model.reports import Report
from sparseframe.model.steps import Step, StepContext, outcome, read_step
from sparseframe.pipeline.preparation import seeded
from sparseframe.pipeline.report.record import plain_table
from sparseframe.pipeline.resuming import kept_report, restored_report
from sparseframe.pipeline.search import baselines
from sparseframe.pipeline.search.candidates import Candidate, Goal, Standing
from sparseframe.pipeline.search.journal import Journal, State
from sparseframe.pipeline.search.judge import COMPENSATED, PRECISIONS, WITH_OUTLIERS, Judge, final_steps
from sparseframe.pipeline.search.latencies import measure_latencies
from sparseframe.pipeline.search.margin import Answers
from sparseframe.pipeline.search.recipes import recipes
from sparseframe.pipeline.search.script import Move, rounds
from sparseframe.pipeline.search.workshop import FIRST_PACES, Workshop
from sparseframe.recovery.budget import Clock

ONNX_RUNTIME = "ONNX Runtime int8"

_FOR_THE_SURVEY = 0.1  # of the budget
_FEWEST_BATCHES, _MOST_BATCHES = 4, 256
_FOR_A_TIMING = 1 / 600  # of the budget
_LONGEST_TIMING = 2.0  # seconds
_FOR_THE_END = 2  # times a judgement, beside the last timing
_LAST_TIMING = 3.0  # seconds
_LEAST_FOR_ONNX = 240  # seconds of budget
_FOR_AN_EXPORT = 12, 40  # seconds, and forward passes
_FOR_OUTLIERS = 2  # times the distance without them
_GRACE = 0.04  # of the budget, by which a step that has begun may overrun

Finished = tuple[nn.Module, list[Report]]


class _OutOfTime(BaseException):
    """It is no Exception, which a step might catch."""


class Search:
    """The first of the `contexts` has all of the calibration data, and the second what `compress` gets."""

    def __init__(
        self,
        goal: Goal,
        state: State,
        journal: Journal,
        measurement: Measurement,
        contexts: tuple[StepContext, StepContext],
        clock: Clock,
        group: ProcessGroup,
    ) -> None:
        assert measurement.before is not None
        self.state = state
        self._goal = goal
        self._dense = measurement.before
        self._journal = journal
        self._measurement = measurement
        self._show = contexts[0].progress
        self._context, self._few = (attrs.evolve(each, progress=self._progress, folder=None) for each in contexts)
        self._clock = clock
        self._group = group
        self._deadline = math.inf

    @property
    def standing(self) -> Standing:
        return Standing(self._goal, self.state.candidates, self.state.answers)

    @functools.cached_property
    def judge(self) -> Judge:
        with plainly(self._dense):
            objective = Objective.of(self._dense, self._data, self._context.loss)
        return Judge(self._measurement, objective, min(_LONGEST_TIMING, _FOR_A_TIMING * self._clock.limit))

    def run(self, device: str | None) -> None:
        state = self.state
        workshop = Workshop(self._dense, self._context, self._data, self._journal, state, device)
        try:
            if not state.candidates:
                self._share(self._begin)
            if self._clock.limit > state.limit:  # there is time now for what was left out
                state.limit, state.first_round = self._clock.limit, state.rounds
                state.batches = self._group.first(lambda: _batches(state.limit, state.pace))
            if state.latencies is None and self._goes_on():
                self._share(functools.partial(self._measure_latencies, workshop))
            script = list(rounds(self._group.size, self._goal.speedup is not None))
            for moves in script[state.rounds - state.first_round :] if state.latencies else ():
                self._round(workshop, moves)
            self._show("search", 100, 100)
        finally:
            self._deadline = math.inf

    def result(self, candidate: Candidate) -> tuple[list[Step], nn.Module, list[Report]]:
        """All of its steps, its model, and their reports."""
        model, reports = self._finish(candidate)
        steps = final_steps(self._dense, self._steps(candidate.precision))
        by_number = {each.number: each for each in self.state.candidates}
        link: Candidate | None = candidate
        while link is not None and link.step and link.report:
            steps = [read_step(link.step, "step"), *steps]
            reports = [restored_report(*link.report, model), *reports]
            link = None if link.parent is None else by_number[link.parent]
        return steps, model, reports

    def other_runtimes(self) -> dict[str, float]:
        """Their speeds. They come last, since an export leaves much memory in use."""
        if self._measurement.times_generation:
            return {}
        try:
            if self._clock.limit >= _LEAST_FOR_ONNX:
                self._show("export", 0, 1)
                with off_the_heap():
                    call = baselines.onnx_runtime(self._dense, self._measurement.timed)
                seconds = self.judge.seconds({"other": call, "reference": self.judge.call(self._reference())})
                self._show("export", 1, 1)
                return {ONNX_RUNTIME: self._root.speed * seconds["reference"] / seconds["other"]}
            reason = f"that takes a budget of {_LEAST_FOR_ONNX // 60} minutes"
        except MissingLibrary:
            reason = 'it comes with the extra "onnx"'
        except Exception as error:
            reason = _cause(error)
        self.state.notes.append(f"ONNX Runtime was not timed: {reason}.")
        return {}

    @functools.cached_property
    def _data(self) -> Data:
        with plainly(self._dense):
            return prepare(self._dense, self._context.data, ProcessGroup(), decoded=_MOST_BATCHES)

    @property
    def _root(self) -> Candidate:
        return next(each for each in self.state.candidates if each.precision == self.state.precision and not each.step)

    def _reference(self) -> nn.Module:
        """What every other model is timed against. It waits on the disk, since the steps need the memory."""
        root = self._root
        if self._journal.has(root.number):
            return self._journal.model(root.number)
        return self._kept(root, self._finish(root)[0])

    def _kept(self, root: Candidate, model: nn.Module) -> nn.Module:
        with alone(), suppress(OSError, CheckpointError):  # it is then made anew each time
            self._journal.keep(root.number, model)
        return model

    def _progress(self, stage: str, done: int, total: int) -> None:
        self._show(stage, done, total)
        if self._clock.now() > self._deadline:
            raise _OutOfTime

    def _left(self) -> float:
        pace = self.state.pace
        for_onnx = pace["export"] * (self._clock.limit >= _LEAST_FOR_ONNX and not self._measurement.times_generation)
        return self._clock.limit - self._clock.now() - _FOR_THE_END * pace["judge"] - _LAST_TIMING - for_onnx

    def _goes_on(self) -> bool:
        standing = self.standing
        is_fast_enough = self._goal.speedup is not None and standing.best is not None
        return not is_fast_enough and (self._goal.speedup is not None or standing.meets(self._root))

    def _share(self, work: Callable[[], None]) -> None:
        """Rank 0 does it, while the others are idle and leave its timings alone."""

        def first() -> State:
            with alone():
                work()
            return self.state

        shared = self._group.first(first)
        for field in attrs.fields(State):
            setattr(self.state, field.name, getattr(shared, field.name))
        self._keep()

    def _keep(self) -> None:
        self.state.seconds = self._clock.now()
        self._journal.write(self.state)
        self._show("search", min(99, round(100 * self._clock.now() / self._clock.limit)), 100)

    def _begin(self) -> None:
        """Time the dense model, and choose a precision."""
        state = self.state
        sample = spread_sample(self._data, _FEWEST_BATCHES)
        with plainly(self._dense), FastMatmuls():
            sample[0].run(self._dense)
            start = time.monotonic()
            for batch in sample:
                batch.run(self._dense)
        forward = (time.monotonic() - start) / len(sample)
        state.pace = {kind: passes * forward for kind, passes in FIRST_PACES.items()}
        state.pace["export"] = _FOR_AN_EXPORT[0] + _FOR_AN_EXPORT[1] * forward
        state.batches = _batches(self._clock.limit, state.pace)
        if self._measurement.times_generation:
            self._try_recipes()
        else:
            self._try_precisions()

    def _try_precisions(self) -> None:
        """Up to the first that keeps the quality and is faster."""
        has_outliers = is_usable = False
        for precision, (about, _) in enumerate(PRECISIONS):
            if (precision == WITH_OUTLIERS and not has_outliers) or (precision in COMPENSATED and is_usable):
                continue
            has_float_inputs = self._add_root(precision, about, lambda: self._dense, 1)
            is_usable = any(map(self._is_usable, self.state.candidates))
            has_outliers = not precision and is_usable and has_float_inputs
            if is_usable and self._root.speed >= 1 and not has_outliers:
                return

    def _try_recipes(self) -> None:
        """The first is always finished. The others are timed against the best so far, which takes less time."""
        state = self.state
        try:
            for about, steps in recipes(self._dense, self._data, lambda: self.standing, self._progress):
                state.recipes.append([plain_table(step.table()) for step in steps])
                reference = (self._reference, self._root.speed) if state.candidates else (lambda: self._dense, 1)
                self._add_root(len(PRECISIONS) + len(state.recipes) - 1, about, *reference)
                self._deadline = self._clock.now() + self._left()
        except _OutOfTime:
            state.notes.append("The time ran out before all precisions were tried.")
        finally:
            self._deadline = math.inf

    def _add_root(self, precision: int, about: str, reference: Callable[[], nn.Module], its_speed: float) -> bool:
        """A candidate that is only compressed. Returns whether some of its int8 layers have float inputs."""
        state = self.state
        start = time.monotonic()
        model, reports = self._compressed(self._journal.model(None), precision)
        quality = self.judge.quality(model, self._progress)
        other = reference()  # which stands in for the dense one
        seconds = self.judge.seconds({"dense": self.judge.call(other), "ours": self.judge.call(model)})
        state.answers = Answers.of(self.judge.main_metric(self._progress))
        if other is self._dense:
            state.dense_ms = 1e3 * seconds["dense"]
        speed = its_speed * seconds["dense"] / seconds["ours"]
        root = Candidate(number=precision, kind="compress", about=about, precision=precision, speed=speed, **quality)
        state.candidates.append(root)
        if max(filter(self._is_usable, state.candidates), key=lambda each: each.speed, default=root) is root:
            state.precision = precision
            spent = time.monotonic() - start
            state.pace["judge"] = spent / 3 if other is self._dense else spent  # that one is slow, and compiled kernels
            self._kept(root, model)
        return _has_float_inputs(reports[-1])

    def _steps(self, precision: int) -> list[Step]:
        if precision < len(PRECISIONS):
            return [PRECISIONS[precision][1]]
        return [read_step(table, "step") for table in self.state.recipes[precision - len(PRECISIONS)]]

    def _is_usable(self, root: Candidate) -> bool:
        """Rounding the outliers is worth it only if the outputs hardly change any more for that."""
        if root.precision == WITH_OUTLIERS and not root.distance <= _FOR_OUTLIERS * self.state.candidates[0].distance:
            return False
        return self._goal.speedup is not None or self.standing.meets(root)

    def _measure_latencies(self, workshop: Workshop) -> None:
        self._deadline = self._clock.now() + self._left()
        shape = self._measurement.timed.shape
        with plainly(self._dense):
            places = survey(self._dense, self._data.probe)
        try:
            self.state.latencies = measure_latencies(
                self._dense,
                workshop.plan.everything if workshop.plan else (),
                places,
                [step for step in self._steps(self.state.precision) if isinstance(step, Compress)],
                shape[1] if len(shape) == 2 else 2**16,
                functools.partial(self.judge.ratio, reference=self._reference()),
                self._progress,
            )
        except _OutOfTime:
            self.state.notes.append("The time ran out before any shrinking or pruning could be tried.")

    def _round(self, workshop: Workshop, moves: list[Move]) -> None:
        state = self.state
        group = self._group
        left = group.first(self._left)
        self._deadline = self._clock.now() + left + _GRACE * self._clock.limit
        number = len(PRECISIONS) + len(state.recipes) + state.rounds * group.size + group.rank
        own: list[tuple[Candidate, nn.Module]] = []

        def work() -> None:
            if group.rank < len(moves):
                move = moves[group.rank]
                with alone():
                    own.extend(self._tried(workshop, move, number, left - move.spare * self._clock.limit))

        def timed() -> tuple[Candidate, dict[str, bytes]] | None:
            if not own:
                return None
            candidate, model = own.pop()
            speed = self._root.speed / self.judge.ratio(model, self._reference())
            return attrs.evolve(candidate, speed=speed), self._journal.files(number) if group.size > 1 else {}

        group.gather(work)
        self._deadline = math.inf
        found = []
        for rank in range(group.size):  # in turn, so that no timing disturbs another
            if shared := group.gather(lambda rank=rank: timed() if rank == group.rank else None)[rank]:  # type: ignore[misc]
                found.append(shared[0])
                self._journal.take(shared[0].number, shared[1] if rank != group.rank else {})
        state.candidates += found
        state.rounds += 1
        self._keep()

    def _tried(self, workshop: Workshop, move: Move, number: int, seconds: float) -> list[tuple[Candidate, nn.Module]]:
        """The candidate, without its speed, and its compressed model, if the move gives one."""
        state = self.state
        try:
            with seeded(self._context.seed):
                made = workshop.made(move, self.standing, self._root, seconds - state.pace["judge"], number)
            if made is None:
                return []
            start = time.monotonic()
            self._journal.keep(number, made.model)
            parent = made.parent
            fields: dict[str, Any] = {
                "number": number,
                "kind": move.kind,
                "about": f"{parent.about}, {made.about}",
                "precision": state.precision,
                "parent": parent.weights,
                "step": plain_table(made.step.table()),
                "report": kept_report(made.report),
                "harm": made.trade.harm if made.trade else 0.0,
                "saving": made.trade.saving if made.trade else 0.0,
            }
            del made
            model = self._compressed(self._journal.model(number), state.precision)[0]
            quality = self.judge.quality(model, self._progress)
        except _OutOfTime:
            return []
        except Exception as error:  # such as a full disk, which must not cost the best so far
            note = f"One attempt to {move.kind} failed: {_cause(error)}."
            state.notes += [note] * (note not in state.notes)
            return []
        state.pace["judge"] = time.monotonic() - start + _LONGEST_TIMING
        return [(Candidate(speed=0, **fields, **quality), model)]

    def _finish(self, candidate: Candidate) -> Finished:
        return self._compressed(self._journal.model(candidate.weights), candidate.precision)

    def _compressed(self, model: nn.Module, precision: int) -> Finished:
        reports = []
        for step in final_steps(self._dense, self._steps(precision)):
            context = self._few if step.reads_data(True) else attrs.evolve(self._few, data=None)
            with alone(), seeded(self._context.seed):
                model, report = outcome(step, model, step.apply(model, context))
            reports.append(report)
        return model, reports


def _has_float_inputs(report: Report) -> bool:
    return isinstance(report, CompressReport) and any(each.precision == "int8 weights" for each in report.layers)


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, SparseframeError) else describe(error)


def _batches(seconds: float, pace: dict[str, float]) -> int:
    """How many each step reads, under that budget."""
    return min(max(round(_FOR_THE_SURVEY * seconds / pace["survey"]), _FEWEST_BATCHES), _MOST_BATCHES)
