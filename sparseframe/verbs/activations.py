"""The verb `sparsify_activations`."""

import functools
import math
import statistics
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import attrs
from attrs.validators import ge, optional
from torch import nn

from sparseframe.activations.filters import Strategy, StrategyFilter
from sparseframe.activations.trial import Site, Trial
from sparseframe.calibration.blocks import plainly, unwrapped
from sparseframe.calibration.data import Data, prepare
from sparseframe.calibration.fisher import spread_sample
from sparseframe.errors import ConfigError, PatternError
from sparseframe.model import input_filters
from sparseframe.patterns import NM, PatternLike, Unstructured, parse_pattern
from sparseframe.records import build
from sparseframe.recovery.budget import Clock
from sparseframe.recovery.comparison import Comparison
from sparseframe.reports import ActivationReport, LayerReport, Progress, no_progress
from sparseframe.selection import Globs
from sparseframe.team import Team
from sparseframe.verbs.commit import commit
from sparseframe.verbs.fitting import Fitting, is_empty
from sparseframe.verbs.sites import plan_sites, require_some

Scope = Literal["layer", "sensitivity"]

_COUNTED_BATCHES = 8
_HELD_OUT = 8  # one batch in so many


@attrs.frozen(kw_only=True)
class Settings:
    """The arguments that are checked by their type."""

    strategy: str | None = None
    scope: Scope = "layer"
    max_tokens: int | None = attrs.field(default=None, validator=optional(ge(1)))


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

    `pattern` is a share of zeros or "N:M". `strategy` is "threshold", the default for a share, or "channels", which
    are calibrated on `data`; or "top_k" or "nm", which need none. With `scope="sensitivity"` the share holds for all
    layers together. A sequence of more than `max_tokens`, such as a prompt, stays dense.

    The zeros and the change in the output are measured on `evaluation`, or else on every eighth batch of `data`, which
    is then left out of calibration. A layer's earlier strategy is replaced, and a share of 0 removes it. On any error
    the model is as it was.

    >>> import torch
    >>> model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8))
    >>> report = sparsify_activations(model, 0.4, data=torch.randn(16, 128, 64).unbind())
    >>> report.strategy, round(report.sparsity, 1)
    ('threshold', 0.4)
    """
    target, chosen = read_arguments(pattern, options, strategy=strategy, scope=scope, max_tokens=max_tokens)
    if data is None:
        require_data(target, chosen, scope, "pass data, an iterable of batches")
    team = Team.current(distributed)
    team = Team() if data is None and evaluation is None else team
    with team.together():
        plan = plan_sites(model, include, exclude)
    sites = [site for site in plan.values() if isinstance(site, Site)]
    fitting, measured, notes = Fitting(chosen, progress or no_progress), {}, []
    with team.together(), plainly(model):
        own = None if data is None else prepare(unwrapped(model), data, team)
        other = None if evaluation is None else prepare(unwrapped(model), evaluation, team, "evaluation")
        own, other, where = _held_out(own, other)
        trial = Trial(unwrapped(model), sites, team)
        comparison = None if other is None else Comparison(trial.model, other, Clock(math.inf))
        patterns = fitting.run(trial, dict.fromkeys(sites, target), own, scope)
        if other is not None and comparison is not None:
            counts = trial.count_zeros(fitting.shown("count", spread_sample(other, _COUNTED_BATCHES)))
            measured = {site: float(sums["zeros"] / sums["inputs"]) for site, sums in counts.items()}
            distance, measure = comparison.distance(trial.model)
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
    checked, target = build(Settings, settings), parse_pattern(pattern)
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
