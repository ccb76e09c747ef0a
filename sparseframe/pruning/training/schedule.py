"""A schedule that prunes a little at a time while the model trains."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import attrs
import torch
from torch import nn

from sparseframe.errors import ConfigError
from sparseframe.host.patterns import NM, Pattern, Patterns, parse_patterns
from sparseframe.model import layer_masks
from sparseframe.model.reports import no_progress
from sparseframe.model.selection import read_globs
from sparseframe.pruning.masks.models import not_adoptable
from sparseframe.pruning.weights.planning import Rule, plan_layers
from sparseframe.pruning.weights.prune import PruneReport, Scope, bind_pruners, carry_out, require_data
from sparseframe.pruning.weights.pruners import BoundPruner


@attrs.frozen
class Gradual:
    """For `keep_masks`: prune after optimizer steps `start + every`, `start + 2 * every` and so on, and after `end`.

    At the fraction t of the way from `start` to `end`, the sparsity is the target's times 1 - (1 - t)^3 (Zhu and
    Gupta, 2017). N:M lowers N from M along that curve. `every` defaults to a twentieth of the way. The other arguments
    are those of `prune`.

    >>> schedule = Gradual(0.8, end=100)
    >>> [str(schedule.pattern_at(step)) for step in (0, 50, 100)]
    ['0%', '70%', '80%']
    """

    pattern: Patterns = attrs.field(converter=parse_patterns)
    end: int = attrs.field(kw_only=True)
    start: int = attrs.field(default=0, kw_only=True)
    every: int | None = attrs.field(default=None, kw_only=True)
    method: str = attrs.field(default="magnitude", kw_only=True)
    algorithm: str | None = attrs.field(default=None, kw_only=True)
    scope: Scope = attrs.field(default="layer", kw_only=True)
    include: tuple[str, ...] | None = attrs.field(default=None, kw_only=True, converter=read_globs)
    exclude: tuple[str, ...] | None = attrs.field(default=None, kw_only=True, converter=read_globs)
    options: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True)
    algorithm_options: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        every = 1 if self.every is None else self.every
        for name, value, least in ("start", self.start, 0), ("end", self.end, 1), ("every", every, 1):
            if not isinstance(value, Integral) or isinstance(value, bool) or value < least:
                raise ConfigError(f"{name}: expected a whole number of steps, at least {least}, found {value!r:.80}")
        if self.end < self.start:
            raise ConfigError(f"the schedule would end at step {self.end}, before its start at {self.start}")
        pruner = next(iter(_pruners(self, self.end).values()))
        require_data(pruner, self.scope, "a schedule has none, so call prune between rounds of training")

    def pattern_at(self, step: int) -> Patterns:
        """Look up a point of the curve.

        :param step: A count of optimizer steps.
        :returns: The pattern at that step, or a mapping of them if `pattern` is one.
        """
        if isinstance(self.pattern, dict):
            return {glob: _part_way(self, pattern, step) for glob, pattern in self.pattern.items()}
        return _part_way(self, self.pattern, step)


def check_schedule(schedule: Gradual, model: nn.Module) -> None:
    """Raise now the errors that the model's layers give away."""
    if not isinstance(schedule, Gradual):
        raise ConfigError(f"schedule: expected a sparseframe.Gradual, not {schedule!r:.80}")
    plan_layers(model, schedule.pattern, schedule.include, schedule.exclude)


def prepare(schedule: Gradual, model: nn.Module) -> None:
    """Give dense layers masks that keep all: code that pairs two copies' buffers fails if some appear later."""
    for candidate, rule in plan_layers(model, schedule.pattern, schedule.include, schedule.exclude).items():
        if isinstance(rule, Rule) and candidate.slot.mask is None and not_adoptable(candidate):
            weight = candidate.slot.weight
            candidate.slot.set_mask(torch.ones(weight.shape, dtype=torch.bool, device=weight.device))


def follow(schedule: Gradual, model: nn.Module, step: int) -> PruneReport | None:
    """Prune, if the schedule says so after this step."""
    since = step - schedule.start
    every = schedule.every or max(1, (schedule.end - schedule.start) // 20)
    if step != schedule.end and not (schedule.start < step < schedule.end and since % every == 0):
        return None
    # The target decides which layers take part, so that none is pruned on the way and skipped at the end.
    plan = plan_layers(model, schedule.pattern, schedule.include, schedule.exclude)
    for candidate, rule in plan.items():
        if isinstance(rule, Rule):
            plan[candidate] = attrs.evolve(rule, pattern=_part_way(schedule, rule.pattern, step))
    earlier = layer_masks.masks(model)
    report = carry_out(model, plan, _pruners(schedule, step), schedule.scope, no_progress)
    for slot, mask in earlier.items() if step < schedule.end else ():  # a model that starts out sparse stays so
        latest = slot.mask
        if latest is not None:
            latest &= mask
    return report


def _pruners(schedule: Gradual, step: int) -> dict[Pattern, BoundPruner]:
    names = schedule.method, schedule.algorithm, schedule.options, schedule.algorithm_options
    return bind_pruners(schedule.pattern_at(step), schedule.scope, *names)


def _part_way(schedule: Gradual, target: Pattern, step: int) -> Pattern:
    if step >= schedule.end:
        return target
    reached = 1 - (1 - max(0, step - schedule.start) / max(1, schedule.end - schedule.start)) ** 3
    if isinstance(target, NM):
        return NM(target.m - round(reached * (target.m - target.n)), target.m)
    return attrs.evolve(target, sparsity=target.sparsity * reached)
