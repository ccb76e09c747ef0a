"""The verb `prune`."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import attrs
import torch
from torch import Tensor, nn

from sparseframe import layer_masks, sharding
from sparseframe.errors import ConfigError, PatternError, TensorError, located, suggest
from sparseframe.layer_masks import Slot
from sparseframe.patterns import Pattern, PatternLike, Patterns, Unstructured, each_pattern, parse_patterns
from sparseframe.reports import LayerReport, Progress, PruneReport, memory_bytes, no_progress
from sparseframe.sparse.linear import SparseLinear
from sparseframe.verbs.commit import commit
from sparseframe.verbs.planning import Plan, Rule, plan_layers
from sparseframe.verbs.pruners import BoundPruner
from sparseframe.verbs.selection import Candidate, Globs
from sparseframe.verbs.threshold import count_lowest

Scope = Literal["layer", "global"]


@attrs.frozen(kw_only=True, eq=False)
class _Change:
    """A mask for all slots that share a weight. The other tensors are this process's part of it."""

    slots: list[Slot]
    mask: Tensor
    weight: Tensor
    kept: Tensor
    values: Tensor | None

    def apply(self) -> None:
        with torch.inference_mode():  # allows the write whichever mode the weight was made in
            if self.values is not None:
                self.weight.copy_(self.values)
            self.weight.masked_fill_(~self.kept, 0)  # a product would turn infinity into NaN
        for slot in self.slots:
            slot.set_mask(self.mask)


def prune(
    model: nn.Module,
    pattern: PatternLike | Mapping[str, PatternLike],
    method: str = "magnitude",
    *,
    algorithm: str | None = None,
    scope: Scope = "layer",
    include: Globs = None,
    exclude: Globs = None,
    options: Mapping[str, Any] | None = None,
    algorithm_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> PruneReport:
    """Set weights of linear, convolutional, attention and recurrent layers to zero, in place, and leave each a mask.

    `pattern` is one for all layers, or a mapping from globs to patterns. With `scope="global"`, a share of zeros is
    reached by one threshold over all its layers. `method` names the pruner and `algorithm` the mask algorithm;
    `options` and `algorithm_options` go to them. `include` and `exclude` are glob patterns on module names. Output
    heads, and weights that are tied to a layer that is not pruned, are pruned only if `include` names them. On any
    error the model is as it was.

    >>> model = nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 4))
    >>> prune(model, "2:4", exclude=["2"]).sparsity
    0.5
    >>> [layer.sparsity for layer in prune(model, {"*": "2:4", "2": 0.75}).layers]
    [0.5, 0.75]
    """
    patterns = parse_patterns(pattern)
    pruners = bind_pruners(patterns, scope, method, algorithm, options, algorithm_options)
    return carry_out(model, plan_layers(model, patterns, include, exclude), pruners, scope, progress or no_progress)


def carry_out(
    model: nn.Module, plan: Plan, pruners: dict[Pattern, BoundPruner], scope: Scope, progress: Progress
) -> PruneReport:
    """Prune each layer of the plan by its rule."""
    sharers = layer_masks.sharers(model)
    firsts = {id(c.slot.weight): (c, rule) for c, rule in reversed(plan.items()) if isinstance(rule, Rule)}
    chosen = dict(reversed(firsts.values()))
    for candidate in chosen:
        if count := sharding.count_nonzero(candidate.slot.weight.isnan()):
            raise TensorError(f"{candidate.name or 'the model'}: its weight holds {count} NaN, which cannot be ranked")

    changes = []
    with torch.inference_mode(False), torch.no_grad():
        targets = _global_shares(chosen, pruners) if scope == "global" else {c: r.pattern for c, r in chosen.items()}
        for done, (candidate, rule) in enumerate(chosen.items()):
            progress("prune", done, len(chosen))
            with located(candidate.name or "the model"):
                changes.append(_change(candidate, pruners[rule.pattern], targets[candidate], sharers))
    progress("prune", len(chosen), len(chosen))
    loosened = {slot for change in changes for slot in change.slots if _keeps_more(change.mask, slot.mask)}
    commit([change.apply for change in changes])

    zeros = {id(c.slot.weight): c.slot.weight.numel() - sharding.count_nonzero(c.slot.weight) for c in chosen}
    return PruneReport(
        pattern=" and ".join(map(str, dict.fromkeys(rule.pattern for rule in chosen.values()))),
        method=next(iter(pruners.values())).method,
        scope=scope,
        layers=tuple(_layer_report(c, verdict, zeros, sharers, c.slot in loosened) for c, verdict in plan.items()),
        sparsity=sum(zeros.values()) / sum(candidate.slot.weight.numel() for candidate in chosen),
        model_sparsity=model_sparsity(model),
        model_bytes=memory_bytes(model),
    )


def bind_pruners(
    patterns: Patterns,
    scope: str,
    method: str,
    algorithm: str | None,
    options: Mapping[str, Any] | None,
    algorithm_options: Mapping[str, Any] | None,
) -> dict[Pattern, BoundPruner]:
    """Resolve the names and options for each pattern. Raises every error that can be known without a model."""
    if scope not in ("layer", "global"):
        raise ConfigError(f"scope: {scope!r:.80} is not allowed. {suggest(str(scope), ['layer', 'global'])}")
    for pattern in each_pattern(patterns) if scope == "global" else ():
        if not isinstance(pattern, Unstructured):
            raise PatternError(f"a global threshold takes a share of zeros, such as 0.9, not {pattern}")
    return {p: BoundPruner(p, method, algorithm, options, algorithm_options) for p in each_pattern(patterns)}


def model_sparsity(model: nn.Module) -> float:
    """The share of zeros among all parameters, with compressed weights counted at their dense size."""
    sizes = {id(m.values): m.in_features * m.out_features for m in model.modules() if isinstance(m, SparseLinear)}
    known = [
        p for p in model.parameters() if not nn.parameter.is_lazy(p) and not p.is_meta and p.layout == torch.strided
    ]
    total = sum(sizes.get(id(parameter), parameter.numel()) for parameter in known)
    return 1 - sum(map(sharding.count_nonzero, known)) / total if total else 0.0


def _global_shares(chosen: dict[Candidate, Rule], pruners: dict[Pattern, BoundPruner]) -> dict[Candidate, Pattern]:
    """For each layer, the share of its weights that lie below the threshold of all layers with the same rule."""
    shares: dict[Candidate, Pattern] = {}
    for rule in dict.fromkeys(chosen.values()):
        members = [candidate for candidate in chosen if chosen[candidate] == rule]
        scores, dtypes = zip(*(_scores(member, pruners[rule.pattern], rule.pattern) for member in members), strict=True)
        sizes = [member.slot.weight.numel() for member in members]
        total = rule.pattern.zeros(sum(sizes)) if isinstance(rule.pattern, Unstructured) else 0
        counts = count_lowest(scores, total, torch.float64 if torch.float64 in dtypes else torch.float32)
        for member, count, size in zip(members, counts, sizes, strict=True):
            shares[member] = Unstructured(min(count / size, math.nextafter(1, 0)))  # which still rounds to all
    return shares


def _scores(candidate: Candidate, pruner: BoundPruner, pattern: Pattern) -> tuple[Callable[[], Tensor], torch.dtype]:
    """A way to get the layer's scores, and their dtype. Magnitudes take no memory in between."""
    weight = sharding.whole(candidate.slot.weight)
    with located(candidate.name or "the model"):
        scores = pruner.scores(weight, candidate.axes, pattern)
    if torch.equal(scores, weight.abs()):
        return lambda: sharding.whole(candidate.slot.weight).abs(), weight.dtype
    return scores.detach, scores.dtype


def _change(candidate: Candidate, pruner: BoundPruner, pattern: Pattern, sharers: dict[int, list[Slot]]) -> _Change:
    weight = candidate.slot.weight
    values, mask = pruner.prune(sharding.whole(weight), candidate.axes, pattern)
    mask = sharding.agreed(mask.to(weight.device).contiguous(), weight)
    return _Change(
        slots=[slot for slot in sharers[id(weight)] if not slot.is_blocked],
        mask=mask,
        weight=sharding.local(weight),
        kept=sharding.local_part(mask, weight),
        values=None if values is None else sharding.local_part(values, weight),
    )


def _keeps_more(mask: Tensor, earlier: Tensor | None) -> bool:
    return earlier is not None and int(mask.count_nonzero()) > int(earlier.count_nonzero())


def _layer_report(
    candidate: Candidate, verdict: Rule | str, zeros: dict[int, int], sharers: dict[int, list[Slot]], loosened: bool
) -> LayerReport:
    weight = candidate.module._parameters.get(candidate.slot.name)
    if weight is None or id(weight) not in zeros:
        return LayerReport(name=candidate.name, action="skipped", note=str(verdict))
    others = [slot.label for slot in sharers[id(weight)] if slot != candidate.slot]
    notes = {
        f"its weight and mask are shared with {', '.join(others)}": others,
        "every one of its weights is zero": zeros[id(weight)] == weight.numel(),
        "its mask replaces one that kept fewer, so training can fill some zeros": loosened,
    }
    return LayerReport(
        name=candidate.name,
        action="pruned",
        note="; ".join(note for note, applies in notes.items() if applies) or None,
        pattern=str(verdict.pattern) if isinstance(verdict, Rule) else None,
        sparsity=zeros[id(weight)] / weight.numel(),
    )
