"""The function `sparsify_activations`."""

import functools
import statistics
from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar, Literal

import attrs
from attrs.validators import ge, optional
from torch import nn

from sparseframe.calibration.blocks import plainly
from sparseframe.calibration.comparison import Comparison
from sparseframe.calibration.data import Data, prepare, spread_sample
from sparseframe.calibration.fisher import Objective
from sparseframe.errors import ConfigError, PatternError, located
from sparseframe.host.patterns import NM, Pattern, PatternLike, Unstructured, parse_pattern
from sparseframe.host.records import READ, build
from sparseframe.host.text import counted
from sparseframe.layers.sparse_inputs.filters import Strategy, StrategyFilter
from sparseframe.model import input_filters
from sparseframe.model.commit import commit
from sparseframe.model.layers import unwrapped
from sparseframe.model.process_group import ProcessGroup
from sparseframe.model.reports import LayerReport, Progress, Report, no_progress, note_lines, tracked
from sparseframe.model.selection import Globs
from sparseframe.model.steps import GIVE_DATA, Step, StepContext, arguments, globs_field
from sparseframe.pruning.activations.fitting import Fitting, is_empty
from sparseframe.pruning.activations.sites import plan_sites, require_some
from sparseframe.pruning.activations.trial import Site, Trial

Scope = Literal["layer", "sensitivity"]

_COUNTED_BATCHES = 8
_HELD_OUT = 8  # one batch in so many


@attrs.frozen(kw_only=True)
class Settings:
    """The arguments that are checked by their type."""

    strategy: str | None = None
    scope: Scope = "layer"
    max_tokens: int | None = attrs.field(default=None, validator=optional(ge(1)))


@attrs.frozen(kw_only=True, repr=False)
class ActivationReport(Report):
    """What was measured on `data`, with every token sparsified; without any data, those fields are None.

    `sparsity` is the sparsity in the layers' inputs, where a layer counts by its weights. `distance` is the
    change in the model's output, by `measure`.
    """

    kind: ClassVar[str] = "sparsify_activations"
    pattern: str
    strategy: str
    scope: str
    layers: tuple[LayerReport, ...]
    sparsity: float | None
    data: str | None
    measure: str | None
    distance: float | None
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        count = sum(layer.action == "sparsified" for layer in self.layers)
        how = self.strategy + ", shared by sensitivity" * (self.scope == "sensitivity")
        found = f": {self.sparsity:.1%} zeros on {self.data}" if self.sparsity is not None else ""
        change = f" The {self.measure} from the model as it was is {self.distance:.3g}." if self.data else ""
        return "\n".join([
            f"Sparsified the inputs of {counted(count, 'layer')} to {self.pattern} by {how}{found}.{change}",
            *note_lines(self.layers),
            *(f"  {note}" for note in self.notes),
        ])  # fmt: skip


def sparsify_activations(
    model: nn.Module,
    pattern: PatternLike,
    strategy: str | None = None,
    data: Iterable[Any] | None = None,
    *,
    evaluation: Iterable[Any] | None = None,
    scope: Scope = "layer",
    max_tokens: int | None = None,
    include: Globs = None,
    exclude: Globs = None,
    options: Mapping[str, Any] | None = None,
    distributed: bool = True,
    progress: Progress | None = None,
) -> ActivationReport:
    """Give linear layers a hook, in place, that makes part of their input zero. `compress` turns that into speed.

    A layer's earlier strategy is replaced, and a sparsity of 0 removes it. On any error the model is as it was.

    >>> import torch
    >>> model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8))
    >>> report = sparsify_activations(model, 0.4, data=torch.randn(16, 128, 64).unbind())
    >>> report.strategy, round(report.sparsity, 1)
    ('threshold', 0.4)

    :param model: The model to change.
    :param pattern: A sparsity, or "N:M".
    :param strategy: "threshold", the default for a sparsity, and "channels" are calibrated on `data`. "top_k", and
        "nm", the default for N:M, need none.
    :param data: Batches of inputs, each a tensor, a tuple of arguments or a mapping of keyword arguments.
    :param evaluation: Batches on which to measure the zeros and the change in the output. By default, every eighth
        batch of `data` is held out for that.
    :param scope: With "layer", each layer gets the sparsity. With "sensitivity", all layers together reach it.
    :param max_tokens: The length above which a sequence, such as a prompt, stays dense.
    :param include: Glob patterns on module names. Only layers that match, or lie within a match, are taken.
    :param exclude: Glob patterns for layers to leave alone. It wins over `include`.
    :param options: The strategy's options.
    :param distributed: Whether all ranks of a process group share the work. Each must then make this call.
    :param progress: A callback `progress(stage, done, total)`.
    :returns: A report with the measured `sparsity`, the output's `distance` from before, and the `layers`.
    :raises ConfigError: If an argument or the data is wrong, or no layer qualifies.
    :raises TensorError: If a layer's input on the data is not finite.
    :raises PluginError: If the name is unknown, or the plugin fails.
    """
    target, chosen = read_arguments(pattern, options, strategy=strategy, scope=scope, max_tokens=max_tokens)
    if data is None:
        require_data(target, chosen, scope, "pass data, an iterable of batches")
    group = ProcessGroup.current(distributed)
    group = ProcessGroup() if data is None and evaluation is None else group
    with group.together():
        plan = plan_sites(model, include, exclude)
    sites = [site for site in plan.values() if isinstance(site, Site)]
    fitting = Fitting(chosen, progress or no_progress)
    measured = {}
    notes = []
    with group.together(), plainly(model):
        own = None if data is None else prepare(unwrapped(model), data, group)
        other = None if evaluation is None else prepare(unwrapped(model), evaluation, group, "evaluation")
        own, other, where = _held_out(own, other)
        trial = Trial(unwrapped(model), sites, group)
        comparison = None if other is None else Comparison(trial.model, other, Objective())
        patterns = fitting.run(trial, dict.fromkeys(sites, target), own, scope)
        if other is not None and comparison is not None:
            counts = trial.count_zeros(tracked(spread_sample(other, _COUNTED_BATCHES), "count", progress))
            measured = {site: float(sums["zeros"] / sums["inputs"]) for site, sums in counts.items()}
            distance, measure = comparison.gap(trial.model)[:2]
    plan |= {site.name: "no sample reached it" for site in sites if site not in patterns}
    require_some(plan)
    filters = {site: attrs.evolve(each, max_tokens=max_tokens) for site, each in trial.filters.items()}
    commit([functools.partial(_replace, site.module, filters.get(site)) for site in patterns])

    if max_tokens is not None:
        notes.append(f"Sequences above max_tokens = {max_tokens} stay dense, so your own tests on them show no loss.")
    weights = {site: site.weights for site in patterns if site in measured}
    return ActivationReport(
        pattern=str(target),
        strategy=chosen.name.rpartition(":")[2],
        scope=scope,
        layers=tuple(_layer_report(name, site, patterns, measured) for name, site in plan.items()),
        sparsity=statistics.fmean(map(measured.__getitem__, weights), [*weights.values()]) if weights else None,
        data=where,
        measure=measure if where else None,
        distance=distance if where else None,
        notes=tuple(notes),
    )


def read_arguments(pattern: object, options: Mapping[str, Any] | None, **settings: Any) -> tuple[Any, Strategy]:
    """The pattern and the strategy. Raises every error that can be known without a model."""
    checked = build(Settings, settings)
    target = parse_pattern(pattern)
    if checked.scope == "sensitivity" and isinstance(target, NM):
        raise PatternError(f"sensitivity shares out zeros, and {target} is the same in every layer")
    default = "nm" if isinstance(target, NM) else "threshold"
    return target, Strategy.find(default if checked.strategy is None else checked.strategy, target, options)


def require_data(pattern: NM | Unstructured, strategy: Strategy, scope: str, advice: str) -> None:
    if not is_empty(pattern) and (strategy.needs_data or scope == "sensitivity"):
        who = f'the strategy "{strategy.name.rpartition(":")[2]}"' if strategy.needs_data else 'scope "sensitivity"'
        raise ConfigError(f"{who} needs calibration data: {advice}")


def _held_out(data: Data | None, evaluation: Data | None) -> tuple[Data | None, Data | None, str | None]:
    """The data to calibrate on, the data to measure on, and what the latter is."""
    if evaluation is not None:
        return data, evaluation, "the evaluation data"
    if data is None or data.most < _HELD_OUT:
        return data, data, None if data is None else "the calibration data itself"
    own = [batch for k, batch in enumerate(data.batches, 1) if k % _HELD_OUT]
    other = data.batches[_HELD_OUT - 1 :: _HELD_OUT]
    return attrs.evolve(data, batches=own), attrs.evolve(data, batches=other), "held-out batches"


def _replace(layer: nn.Module, new: StrategyFilter | None) -> None:
    input_filters.remove(layer, StrategyFilter)
    if new is not None:
        new.attach(layer)


def _layer_report(
    name: str, site: Site | str, patterns: Mapping[Site, object], zeros: Mapping[Site, float]
) -> LayerReport:
    if isinstance(site, str):
        return LayerReport(name=name, action="skipped", note=site)
    return LayerReport(name=name, action="sparsified", pattern=str(patterns[site]), sparsity=zeros.get(site))


@attrs.frozen
class SparsifyActivations(Step):
    """Calls `sparsify_activations` with these arguments, and with the run's evaluation data."""

    kind: ClassVar[str] = "sparsify_activations"
    needs: ClassVar[Collection[str]] = ("evaluation",)
    pattern: Pattern = attrs.field(converter=parse_pattern, metadata={READ: parse_pattern})
    strategy: str | None = None
    scope: Scope = attrs.field(default="layer", kw_only=True)
    max_tokens: int | None = attrs.field(default=None, kw_only=True)
    include: tuple[str, ...] | None = globs_field()
    exclude: tuple[str, ...] | None = globs_field()
    options: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True)

    def check(self, path: str) -> None:
        with located(path):
            self._arguments()

    def reads_data(self, has_data: bool) -> bool:
        if not has_data:
            require_data(*self._arguments(), self.scope, GIVE_DATA)
        return True

    def check_model(self, model: nn.Module) -> None:
        plan_sites(model, self.include, self.exclude)

    def apply(self, model: nn.Module, context: StepContext) -> Report:
        given: dict[str, Any] = {"data": context.data, "evaluation": context.evaluation, "progress": context.progress}
        return sparsify_activations(model, **arguments(self) | given)

    def dry_run(self, model: nn.Module, context: StepContext) -> Report | None:
        return Step.dry_run(attrs.evolve(self, scope="layer"), model, attrs.evolve(context, evaluation=None))

    def _arguments(self) -> tuple[Any, Any]:
        settings = {"strategy": self.strategy, "scope": self.scope, "max_tokens": self.max_tokens}
        return read_arguments(self.pattern, self.options, **settings)
