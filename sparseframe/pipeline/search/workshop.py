"""Turns a move into a step, and applies that."""

import functools
import math
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

import attrs
from torch import nn

from sparseframe.calibration.blocks import is_layer, plainly
from sparseframe.calibration.data import Data, spread_sample
from sparseframe.calibration.devices import working_on
from sparseframe.errors import ConfigError
from sparseframe.host.patterns import NM, Blocks
from sparseframe.model import layers, structure
from sparseframe.model.heap import off_the_heap
from sparseframe.model.reports import Report, memory_bytes
from sparseframe.model.steps import Step, StepContext
from sparseframe.pipeline.search import frontier
from sparseframe.pipeline.search.candidates import Candidate, Standing
from sparseframe.pipeline.search.frontier import Forecast, Trade
from sparseframe.pipeline.search.journal import Journal, State
from sparseframe.pipeline.search.latencies import PATTERNS, Latencies
from sparseframe.pipeline.search.script import Move
from sparseframe.pruning.structure.planning import Plan, plan_parts
from sparseframe.pruning.structure.shrink import Shrink
from sparseframe.pruning.structure.survey import Survey
from sparseframe.pruning.weights.estimates import Estimate, estimates
from sparseframe.pruning.weights.prune import Prune
from sparseframe.recovery.recover import Recover

FIRST_PACES = {"survey": 7.5, "shrink": 4.0, "estimate": 6.0, "prune": 9.0, "recover": 4.5}
"""Forward passes of the dense model for each batch, until a step of that kind has been timed."""

_Result = TypeVar("_Result")
_ESTIMATED_BATCHES = 12
_SOLVING = 8, 24  # what estimating and pruning take beside the data, in batches
_LEAST_WORK = 0.2  # of the dense model's, however little is left of it
_OTHER_BASE, _OTHER_RESULT = 0.12, 0.035  # a speed that is nearer than this to one that was tried is not worth a try
_RESULT = 0.9  # of the allowance; a model that is shrunk less is a base for zeros
_RECOVERABLE = 1.6  # times the allowed distance
_FEWEST_STEPS, _MOST_STEPS = 32, 4096
_OF_THE_TIME = 0.85
_ROOM, _MORE_ROOM = 2.25, 2**26  # times the dense model's bytes, and bytes, that recovery may take


@attrs.frozen(kw_only=True, eq=False)
class Made:
    """A model that is not compressed yet, and how it came about."""

    model: nn.Module
    parent: Candidate
    step: Step
    report: Report
    about: str
    trade: Trade | None = None


class Workshop:
    """`context` has all of the calibration data, and `data` is that as the dense model reads it."""

    def __init__(
        self, dense: nn.Module, context: StepContext, data: Data, journal: Journal, state: State, device: str | None
    ) -> None:
        self._device = device
        self._dense = dense
        self._context = context
        self._data = data
        self._journal = journal
        self._state = state
        self._survey: Survey | None = None
        self._estimates = dict[int, list[Estimate]]()

    @functools.cached_property
    def plan(self) -> Plan | None:
        """None if nothing can be shrunk."""
        try:
            with plainly(self._dense), off_the_heap():
                return plan_parts(self._dense, self._data.probe, None, None)
        except ConfigError as error:
            self._state.notes.append(f"Shrinking was not tried: {error}.")
            return None

    def made(self, move: Move, standing: Standing, root: Candidate, seconds: float, seed: int) -> Made | None:
        """None if it would take over `seconds`, or give nothing new."""
        table = self._state.latencies
        assert table is not None
        if move.kind == "shrink":
            return self._shrunk(
                move, Forecast(standing=standing, root=root, parent=root, kind="shrink"), table, seconds
            )
        if move.kind == "prune":
            forecast = Forecast(standing=standing, root=root, parent=_base(move, standing, root), kind="prune")
            return self._pruned(move, forecast, table, seconds)
        return self._recovered(standing, move.reach * seconds, seed)

    def _shrunk(self, move: Move, forecast: Forecast, table: Latencies, seconds: float) -> Made | None:
        batches = self._state.batches
        plan = self.plan
        needed = self._seconds("shrink", batches if move.share else 0) + self._seconds("survey", batches) * (
            self._survey is None
        )
        if plan is None or not any(table.units.values()) or needed > seconds or _is_done(forecast):
            return None
        step = Shrink(1, batches=batches)
        if self._survey is None:
            self._survey = self._timed(
                "survey", batches, functools.partial(step._survey, self._dense, plan, self._data, self._context)
            )
        survey = self._survey
        self._state.excess = {name: curve.excess for curve in survey.curves for name in curve.part.layers}
        trade = forecast.chosen(frontier.shrinking_trades(survey, table), move.share or 0)
        is_result = not move.share or move.share > _RESULT
        if trade is None or not _is_new(forecast, trade, _OTHER_RESULT if is_result else _OTHER_BASE):
            return None
        if is_result and _is_beaten(forecast, trade):
            return None
        options = zip(survey.curves, trade.options, strict=True)
        step = attrs.evolve(step, keep={c.part.name: c.widths[k].units / c.part.width.units for c, k in options})
        model = layers.detached_copy(self._dense)[0]
        refitted = batches if trade.harm else 0
        report = self._timed("shrink", refitted, lambda: step._cut(model, survey, self._context.progress))
        about = f"{report.kept:.0%} of the weights" if report.kept < 1 else "without the unread tokens"
        return Made(model=model, parent=forecast.parent, step=step, report=report, about=about, trade=trade)

    def _pruned(self, move: Move, forecast: Forecast, table: Latencies, seconds: float) -> Made | None:
        parent = forecast.parent
        size = _size(parent, forecast.root)
        estimating = size * (min(self._state.batches, _ESTIMATED_BATCHES) + _SOLVING[0])
        solving = size * (self._state.batches + _SOLVING[1])
        needed = self._seconds("prune", solving) + self._seconds("estimate", estimating) * (
            parent.number not in self._estimates
        )
        if not any(table.patterns) or needed > seconds or _is_done(forecast):
            return None
        model = self._journal.model(parent.weights)
        if parent.number not in self._estimates:
            self._estimates[parent.number] = self._timed("estimate", estimating, lambda: self._estimated(model))
        found = self._estimates[parent.number]
        trade = forecast.chosen(frontier.pruning_trades(found, table, bool(structure.recorded(model))), move.reach)
        if trade is None or not _is_new(forecast, trade, _OTHER_RESULT) or _is_beaten(forecast, trade):
            return None
        patterns = {each.name: PATTERNS[k - 1] for each, k in zip(found, trade.options, strict=True) if k}
        step = Prune(patterns, "admm", batches=self._state.batches)
        report = self._timed("prune", solving, lambda: step.apply(model, self._context))
        zeros = sum(each.weights * _sparsity(patterns[each.name]) for each in found if each.name in patterns)
        about = f"{zeros / sum(each.weights for each in found):.0%} zeros"
        return Made(model=model, parent=parent, step=step, report=report, about=about, trade=trade)

    def _estimated(self, model: nn.Module) -> list[Estimate]:
        data = attrs.evolve(self._data, batches=spread_sample(self._data, min(self._state.batches, _ESTIMATED_BATCHES)))
        with plainly(model):
            found = estimates(model, PATTERNS, data, self._context.loss, self._context.progress)
        excess = self._state.excess  # zeros are foretold by second moments too, which err alike for a part's layers
        return [attrs.evolve(each, losses=each.losses * excess.get(each.name, 1)) for each in found]

    def _recovered(self, standing: Standing, seconds: float, seed: int) -> Made | None:
        parent = _recoverable(standing)
        steps = min(_MOST_STEPS, int(_OF_THE_TIME * seconds / self._seconds("recover", 1)) - _FEWEST_STEPS // 2)
        if parent is None or steps < _FEWEST_STEPS:
            return None
        model = self._journal.model(parent.number)
        step = Recover(steps=steps, seed=seed, reconstruction=None if self._has_room_to_distil(model) else 1)
        report = self._timed("recover", steps + _FEWEST_STEPS // 2, lambda: step.apply(model, self._context))
        return Made(model=model, parent=parent, step=step, report=report, about=f"{steps} steps of recovery")

    def _has_room_to_distil(self, model: nn.Module) -> bool:
        """That takes three more copies of the layers. Rebuilding one block at a time takes one."""
        trained = sum(memory_bytes(module) for module in model.modules() if is_layer(module))
        return memory_bytes(model) + 3 * trained <= _ROOM * memory_bytes(self._dense) + _MORE_ROOM

    def _seconds(self, kind: str, units: float) -> float:
        return self._state.pace[kind] * units

    def _timed(self, kind: str, units: float, work: Callable[[], _Result]) -> _Result:
        start = time.monotonic()
        with working_on(self._device):
            result = work()
        if units:
            self._state.pace[kind] = (time.monotonic() - start) / units
        return result


def _sparsity(pattern: NM | Blocks) -> float:
    return 1 - pattern.n / pattern.m if isinstance(pattern, NM) else pattern.sparsity


def _size(candidate: Candidate, root: Candidate) -> float:
    return _LEAST_WORK + (1 - _LEAST_WORK) * min(1, root.speed / candidate.speed)


def _base(move: Move, standing: Standing, root: Candidate) -> Candidate:
    """The model to prune: the best one before its zeros, or the shrunk one that is nearest to the move's share."""
    by_number = {each.number: each for each in standing.candidates}
    if move.share is None:
        found = standing.best or root
        while found.kind in ("prune", "recover"):
            found = root if found.parent is None else by_number[found.parent]
        return found
    bases = [each for each in standing.candidates if each.kind == "shrink"]
    bases = [root] * all(each.harm for each in bases) + bases  # one that cut nothing takes its place
    return min(
        _with_room(bases, standing) or [root], key=lambda each: abs(_share(each, standing, root) - (move.share or 0))
    )


def _with_room(bases: Iterable[Candidate], standing: Standing) -> list[Candidate]:
    if standing.goal.speedup is not None:
        return [each for each in bases if each.speed < standing.speed]
    return [each for each in bases if each.distance < standing.distance]


def _share(candidate: Candidate, standing: Standing, root: Candidate) -> float:
    """How far it has come from the root to the goal."""
    if standing.goal.speedup is not None:
        return math.log(candidate.speed / root.speed) / max(math.log(standing.speed / root.speed), 1e-9)
    return (candidate.distance - root.distance) / max(standing.distance - root.distance, 1e-30)


def _is_done(forecast: Forecast) -> bool:
    """Whether the parent has the speed that was asked for."""
    return forecast.standing.goal.speedup is not None and forecast.standing.meets(forecast.parent)


def _is_new(forecast: Forecast, trade: Trade, tolerance: float) -> bool:
    """Under a `speedup`, one that would reach it differs from any that has not."""
    standing = forecast.standing
    speed = forecast.speed(trade)
    tried = [forecast.parent, *forecast.children]
    if standing.goal.speedup is not None and speed >= standing.speed:
        tried = list(filter(standing.meets, tried))
    is_repeated = any((each.harm, each.saving) == (trade.harm, trade.saving) for each in forecast.children)
    return trade.saving > 0 and not is_repeated and all(abs(math.log(speed / each.speed)) > tolerance for each in tried)


def _is_beaten(forecast: Forecast, trade: Trade) -> bool:
    """Whether, by what its own parent's children have shown, it would be no faster than the best."""
    best = forecast.standing.best
    is_known = bool(forecast.children) and forecast.standing.goal.speedup is None
    return is_known and best is not None and forecast.speed(trade) < best.speed


def _recoverable(standing: Standing) -> Candidate | None:
    """The best, under a `speedup`. Else the one that is nearest to meeting the goal, of those that are faster."""
    best = standing.best
    replaced = {each.parent for each in standing.candidates if each.kind == "recover"}
    distances = {each.number: each.distance for each in standing.candidates}
    changed = [
        each
        for each in standing.candidates
        if each.step and each.number not in replaced
        if each.kind != "recover" or each.distance < distances[each.parent or 0]
    ]
    if standing.goal.speedup is not None:
        return best if best in changed else None
    faster = [c for c in changed if c.speed > (1 + _OTHER_RESULT) * (best.speed if best else 0)]
    near = [each for each in faster if each.distance <= _RECOVERABLE * standing.distance]
    return min(near, key=lambda each: each.distance / each.speed**2, default=best if best in changed else None)
