"""Chooses the experts that `shrink` drops: those to which the routers give the least weight on the data."""

import functools
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from sparseframe.calibration.data import Data, spread_sample
from sparseframe.errors import ConfigError, describe
from sparseframe.host.text import counted
from sparseframe.model import layers, routers
from sparseframe.model.batch import Batch, explained
from sparseframe.model.fast_matmul import FastMatmuls
from sparseframe.model.padding import Padding
from sparseframe.model.reports import Progress, tracked
from sparseframe.model.selection import Globs, select, skipped_by_default, weight_problem

_ROUNDING = 1e-9
_ALIKE = 0.75  # of the tokens whose experts all stay; a router that goes by groups may choose others for some


@attrs.frozen(kw_only=True)
class ExpertPlan:
    """The modules with these `names` keep `kept` of their `count` experts, which lie in so many `groups`.

    An expert of each has `each` weights in all, and the other chosen layers have `others`.
    """

    names: tuple[str, ...]
    count: int
    kept: int
    groups: int
    each: int
    others: int
    skipped: dict[str, str]

    def weights(self, count: int) -> int:
        return self.others + count * self.each


def plan_experts(
    model: nn.Module, keep: float | Mapping[str, float], include: Globs, exclude: Globs
) -> ExpertPlan | None:
    """None if no experts are to go. transformers has one count for all layers, so they all keep equally many."""
    candidates = select(model, include, exclude)
    parents = routers.mixtures(model)
    stacks = [c for c in candidates if c.module in parents and c.orientation]
    if all(c.left_out for c in stacks):
        return None
    outputs = [c.name for c in stacks if c.slot.name == "down_proj"]
    if isinstance(keep, Mapping):
        named = {glob: [n for n in outputs if fnmatchcase(n, glob) or fnmatchcase(n, f"{glob}.*")] for glob in keep}
        if not any(named.values()):
            return None
        if not all(named.values()) or len(set(keep.values())) > 1 or set().union(*named.values()) != set(outputs):
            raise ConfigError("keep: give all layers' experts one fraction, and shrink other parts in another call")
    for candidate in stacks:
        is_pruned = candidate.slot.mask is not None and "it is pruned; shrink comes first"
        if reason := candidate.left_out or is_pruned or weight_problem(candidate.slot):
            raise ConfigError(f"all layers must keep equally many experts, but {candidate.name} cannot: {reason}")
    count, *different = set(map(routers.count_of, parents))
    if different:
        raise ConfigError("the layers have different counts of experts; exclude those")

    special = skipped_by_default(model)
    rest = [c for c in candidates if c not in stacks and c.orientation and c.module not in special]
    groups = max(map(routers.groups_of, parents.values()))
    each = sum(c.slot.weight.numel() for c in stacks) // count
    others = sum(c.slot.weight.numel() for c in rest if not c.left_out and not weight_problem(c.slot))
    if isinstance(keep, Mapping):
        kept = round(next(iter(keep.values())) * count / groups)
    else:
        kept = math.floor((keep * (others + count * each) - others) / (each * groups) + _ROUNDING)
    return ExpertPlan(
        names=tuple(name.rpartition(".")[0] for name in outputs),
        count=count,
        kept=kept * groups,
        groups=groups,
        each=each,
        others=others,
        skipped={c.name: c.left_out or "only experts were dropped; exclude them to cut it" for c in rest},
    )


def choose_experts(
    model: nn.Module, plan: ExpertPlan, data: Data, batches: int, progress: Progress
) -> tuple[dict[str, Tensor], float]:
    """The numbers of those that each module keeps, and their share of the routers' weight."""
    usage = torch.zeros(len(plan.names), plan.count, dtype=torch.float64, device="cpu")

    def measure() -> int:
        per_token = 1
        for batch in tracked(spread_sample(data, batches), "calibrate", progress):
            padding = Padding(model, batch)
            for own, (name, calls) in zip(usage, _routes(model, plan.names, batch).items(), strict=True):
                for call in calls:
                    chosen, weights = (padding.dropped_from(each, 1, name).cpu() for each in call)
                    own += chosen.flatten().bincount(weights.flatten().double().abs(), plan.count)[: plan.count]
                    per_token = max(per_token, chosen.shape[-1])
        return per_token

    per_token = max(data.group.gather(measure))
    data.group.add_up(usage)
    if plan.kept < per_token:
        least = plan.weights(per_token + -per_token % plan.groups) / plan.weights(plan.count)
        raise ConfigError(f"keep is too little: a token needs {counted(per_token, 'expert')}, so {least:.1%} must stay")
    for name, total in zip(plan.names, usage.sum(1), strict=True):
        if not 0 < total < math.inf:
            raise ConfigError(f"{name}: the data never reaches it, or gives it weights that are not finite")
    ranked = usage.unflatten(1, (plan.groups, -1)).argsort(dim=2, descending=True, stable=True)
    firsts = torch.arange(0, plan.count, plan.count // plan.groups, device="cpu")[:, None]
    numbers = (ranked[..., : plan.kept // plan.groups] + firsts).flatten(1).sort().values
    kept = dict(zip(plan.names, numbers, strict=True))
    _check_routers(model, kept, data.probe)
    return kept, float(usage.gather(1, numbers).sum() / usage.sum())


def _check_routers(model: nn.Module, kept: Mapping[str, Tensor], batch: Batch) -> None:
    """Raise `ConfigError` unless tokens still reach the experts that stay, in a copy of each block."""
    parents = routers.mixtures(model)
    calls: dict[str, tuple[Any, Any]] = {}
    with ExitStack() as stack:
        for name in kept:
            hook = functools.partial(lambda name, _, *call: calls.update({name: call}), name)
            stack.enter_context(parents[model.get_submodule(name)].register_forward_pre_hook(hook, with_kwargs=True))
        before = _routes(model, list(kept), batch)
    for name, (args, kwargs) in calls.items():
        path, _, own = name.rpartition(".")
        parent = layers.shallow_copy(model.get_submodule(path))
        try:
            routers.keep_experts(parent, {parent.get_submodule(own): kept[name]})
            after = kept[name][_routes(parent, [own], Batch(args, kwargs))[own][-1][0].cpu()]
        except Exception as error:
            raise ConfigError(f"{name}: its router fails with {len(kept[name])} experts: {describe(error)}") from error
        chosen = before[name][-1][0].cpu()
        stay = torch.isin(chosen, kept[name]).all(-1)
        if (chosen[stay].sort().values == after[stay].sort().values).all(-1).float().mean() < _ALIKE:
            raise ConfigError(f"{name}: its router is of a kind that chooses other experts once some are gone")


def _routes(model: nn.Module, names: Sequence[str], batch: Batch) -> dict[str, list[tuple[Tensor, Tensor]]]:
    """For each call of these modules, each token's experts and their weights."""
    found: dict[str, list[Any]] = {name: [] for name in names}

    def note(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        found[name].append((*args, *kwargs.values())[1:3])

    with ExitStack() as stack, FastMatmuls(), explained(batch):
        for name in names:
            hook = functools.partial(note, name)
            stack.enter_context(model.get_submodule(name).register_forward_pre_hook(hook, with_kwargs=True))
        batch.run(model)
    return found
