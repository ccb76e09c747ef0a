"""Decides, before any work, which pattern each weight gets, or why it gets none."""

import math
import re
from collections.abc import Sequence

import attrs
from torch import nn

from sparseframe.errors import ConfigError
from sparseframe.host.patterns import NM, Blocks, Pattern, Patterns
from sparseframe.model import layer_masks
from sparseframe.model.axes import Axes
from sparseframe.model.reports import LayerReport, skip_reasons
from sparseframe.model.selection import (
    Candidate,
    Globs,
    matches,
    select,
    skipped_by_default,
    type_problem,
    weight_problem,
)


@attrs.frozen
class Rule:
    """A pattern, and the glob that gave it to a layer. `named` says that the glob singles that layer out."""

    pattern: Pattern
    glob: str = "*"
    named: bool = attrs.field(default=False, eq=False)


Plan = dict[Candidate, Rule | str]


def plan_layers(model: nn.Module, patterns: Patterns, include: Globs, exclude: Globs) -> Plan:
    """Each layer, with its rule or the reason why it is not pruned. Raises `ConfigError` if none would be."""
    candidates = select(model, include, exclude)
    special = skipped_by_default(model)
    rules = _rules(candidates, patterns, special) if isinstance(patterns, dict) else [Rule(patterns)] * len(candidates)
    plan: Plan = {}
    for candidate, rule in zip(candidates, rules, strict=True):
        if candidate.left_out or rule is None:
            plan[candidate] = candidate.left_out or "no pattern is given for it"
        else:
            plan[candidate] = _reason(candidate, rule, special) or rule
    plan |= _tied(model, plan)
    if not any(isinstance(verdict, Rule) for verdict in plan.values()):
        skips = [
            LayerReport(name=c.name, action="skipped", note=str(r)) for c, r in plan.items() if r != "not included"
        ]
        why = skip_reasons(skips) or "the model has no layer with a matrix"
        raise ConfigError(f"there is no layer to prune: {why}")
    return plan


def too_small(pattern: Pattern, shape: Sequence[int], axes: Axes, *, asked_for: bool) -> str | None:
    """Why a weight of this shape is too small for the pattern, if it is."""
    outputs = shape[axes.outputs] // axes.groups
    inputs = shape[axes.inputs]
    if isinstance(pattern, Blocks):
        height, width = pattern.shape
        count = math.prod(shape) // (outputs * inputs) * -(-outputs // height) * -(-inputs // width)
        return f"it has so few blocks that {pattern} would leave none" if pattern.zeros(count) == count else None
    if isinstance(pattern, NM) and inputs <= pattern.n < pattern.m:
        return f"it has too few inputs for {pattern} to remove any"
    if isinstance(pattern, NM) and inputs < pattern.m and len(shape) > 2 and not asked_for:
        return f"it has fewer than {pattern.m} input channels, so it counts only if include names it"
    return None


def _rules(
    candidates: Sequence[Candidate], patterns: dict[str, Pattern], special: dict[nn.Module, str]
) -> list[Rule | None]:
    """Of the globs that match a layer, the one whose layers lie within those of all the others decides."""
    names = [candidate.names for candidate in candidates]
    covered = {glob: matches("pattern", glob, names) for glob in patterns}
    only_special = {glob: all(candidates[k].module in special for k in hits) for glob, hits in covered.items()}
    rules: list[Rule | None] = []
    for k, candidate in enumerate(candidates):
        globs = sorted((g for g in patterns if k in covered[g]), key=lambda g: (len(covered[g]), -_literal_length(g)))
        for other in globs[1:] if not candidate.left_out and candidate.orientation else ():
            mine = covered[globs[0]]
            theirs = covered[other]
            narrower = mine < theirs or (mine == theirs and _literal_length(globs[0]) > _literal_length(other))
            if not narrower and patterns[other] != patterns[globs[0]]:
                raise ConfigError(
                    f'pattern: "{globs[0]}" and "{other}" both match {candidate.name}, and neither is narrower than '
                    "the other; add a key for the layers that they share"
                )
        named = bool(globs) and (globs[0] in candidate.names or only_special[globs[0]])
        rules.append(Rule(patterns[globs[0]], globs[0], named) if globs else None)
    return rules


def _literal_length(glob: str) -> int:
    return len(re.sub(r"\[.*?\]|[*?]", "", glob))


def _reason(candidate: Candidate, rule: Rule, special: dict[nn.Module, str]) -> str | None:
    slot = candidate.slot
    asked_for = candidate.asked_for or rule.named
    if problem := type_problem(candidate):
        return problem
    if slot.module in special and not asked_for:
        return f"{special[slot.module]}; name it in include to prune it"
    if problem := weight_problem(slot):
        return problem
    if slot.is_blocked:
        return f"it has a {slot.name}_mask of its own"
    return too_small(rule.pattern, slot.weight.shape, candidate.axes, asked_for=asked_for)


def _tied(model: nn.Module, plan: Plan) -> dict[Candidate, str]:
    """The weights that must stay as they are for the sake of another layer that holds them."""
    by_slot = {candidate.slot: verdict for candidate, verdict in plan.items()}
    sharers = layer_masks.sharers(model)
    found = {}
    for candidate, rule in plan.items():
        if not isinstance(rule, Rule):
            continue
        for other in sharers[id(candidate.slot.weight)]:
            theirs = by_slot.get(other) or by_slot.get(layer_masks.Slot(other.module, "weight"))
            if theirs == "excluded" or not (isinstance(theirs, Rule) or candidate.asked_for or rule.named):
                state = "excluded" if theirs == "excluded" else "not pruned"
                found[candidate] = f"its weight is tied to {other.label}, which is {state}"
            elif isinstance(theirs, Rule) and theirs.pattern != rule.pattern:
                raise ConfigError(
                    f"{candidate.name} and {other.label} share a weight, and cannot get both {rule.pattern} and "
                    f"{theirs.pattern}"
                )
    return found
