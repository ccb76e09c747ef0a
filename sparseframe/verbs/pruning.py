"""The verb `prune`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from sparseframe import layers
from sparseframe.errors import ConfigError, PluginError, TensorError, located
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import Pruner
from sparseframe.patterns import NM, Pattern, PatternLike, parse_pattern
from sparseframe.reports import LayerReport, Progress, PruneReport, memory_bytes, no_progress, note_lines
from sparseframe.sparse.linear import SparseLinear
from sparseframe.verbs.commit import commit
from sparseframe.verbs.masks import check_mask, mask_checker, mask_selector
from sparseframe.verbs.selection import Candidate, Globs, output_heads, select, weight_problem


@attrs.frozen(kw_only=True, eq=False)
class _Change:
    """A mask, and new values if the pruner made any, in the shape of the weight that `holders` share."""

    weight: Tensor
    mask: Tensor
    values: Tensor | None
    holders: list[nn.Module]

    def apply(self) -> None:
        with torch.inference_mode():  # allows the write whichever mode the weight was made in
            if self.values is not None:
                self.weight.copy_(self.values)
            self.weight.masked_fill_(~self.mask, 0)  # a product would turn infinity into NaN
        for holder in self.holders:
            layers.set_mask(holder, self.mask)


def prune(
    model: nn.Module,
    pattern: PatternLike,
    method: str = "magnitude",
    *,
    algorithm: str | None = None,
    include: Globs = None,
    exclude: Globs = None,
    options: Mapping[str, Any] | None = None,
    algorithm_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> PruneReport:
    """Set weights of nn.Linear and GPT-2 Conv1D layers to zero, in place, and leave each layer a `weight_mask`.

    `method` names the pruner and `algorithm` the mask algorithm; `options` and `algorithm_options` go to them.
    `include` and `exclude` are glob patterns on module names. Output heads, and weights that are tied to a layer that
    is not pruned, are pruned only if `include` names them. On any error the model is as it was.

    >>> model = nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 4))
    >>> prune(model, "2:4", exclude=["2"]).sparsity
    0.5
    """
    pattern, progress = parse_pattern(pattern), progress or no_progress
    prune_matrix = matrix_pruner(pattern, method, algorithm, options, algorithm_options)
    plan = plan_layers(model, pattern, include, exclude)
    chosen, holders = [candidate for candidate, reason in plan.items() if reason is None], layers.holders(model)
    for candidate in chosen:
        if count := int(layers.matrix(candidate.module).isnan().count_nonzero()):
            raise TensorError(f"{candidate.name or 'the model'}: its weight holds {count} NaN, which cannot be ranked")

    changes: dict[int, _Change] = {}
    for done, candidate in enumerate(chosen):
        progress("prune", done, len(chosen))
        if (key := id(candidate.module.weight)) not in changes:
            with located(candidate.name or "the model"):
                changes[key] = _change(candidate.module, prune_matrix, list(holders[key]))
    progress("prune", len(chosen), len(chosen))
    commit([change.apply for change in changes.values()])

    zeros = {key: change.weight.numel() - int(change.weight.count_nonzero()) for key, change in changes.items()}
    return PruneReport(
        pattern=str(pattern),
        method=method,
        layers=tuple(_layer_report(candidate, reason, zeros, holders) for candidate, reason in plan.items()),
        sparsity=sum(zeros.values()) / sum(change.weight.numel() for change in changes.values()),
        model_sparsity=model_sparsity(model),
        model_bytes=memory_bytes(model),
    )


def matrix_pruner(
    pattern: Pattern,
    method: str,
    algorithm: str | None,
    options: Mapping[str, Any] | None,
    algorithm_options: Mapping[str, Any] | None,
) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Resolve the names and options to a function from a matrix to its new values and its mask, both checked."""
    pruner = default_registry().get(Pruner, method).bind(options)
    select_mask, check = mask_selector(algorithm, pattern, algorithm_options), mask_checker(algorithm, pattern)

    def prune_matrix(matrix: Tensor) -> tuple[Tensor, Tensor]:
        result = pruner(matrix, None, pattern, select_mask)
        if not isinstance(result, tuple) or len(result) != 2 or getattr(result[0], "shape", None) != matrix.shape:
            raise PluginError(f'the pruner "{method}" must return a weight of shape {list(matrix.shape)} and its mask')
        check_mask(result[1], matrix.shape, lambda kept: check(kept, pattern), f'the pruner "{method}"')
        if result[0].isnan().any():
            raise PluginError(f'the pruner "{method}" returned a weight that holds NaN')
        return result

    return prune_matrix


def plan_layers(model: nn.Module, pattern: Pattern, include: Globs, exclude: Globs) -> dict[Candidate, str | None]:
    """Each layer, with the reason why it is not pruned or else None. Raises `ConfigError` if none would be."""
    candidates = select(model, include, exclude)
    reason_for = functools.partial(_reason, pattern=pattern, heads=output_heads(model))
    plan = {candidate: candidate.left_out or reason_for(candidate) for candidate in candidates}
    free = {candidate.module for candidate, reason in plan.items() if reason is None}
    excluded = {candidate.module for candidate in candidates if candidate.left_out == "excluded"}
    holders = layers.holders(model)
    for candidate in candidates:
        if candidate.module in free:
            for other, name in holders[id(candidate.module.weight)].items():
                if other in excluded or (other not in free and not candidate.asked_for):
                    plan[candidate] = (
                        f"its weight is tied to {name}, which is {'excluded' if other in excluded else 'not pruned'}"
                    )
    if None not in plan.values():
        skips = [LayerReport(name=c.name, action="skipped", note=r) for c, r in plan.items() if r != "not included"]
        why = "; ".join(line.strip() for line in note_lines(skips)[:3]) or "the model has no nn.Linear or Conv1D"
        raise ConfigError(f"there is no layer to prune: {why}")
    return plan


def model_sparsity(model: nn.Module) -> float:
    """The share of zeros among all parameters, with compressed weights counted at their dense size."""
    sizes = {id(m.values): m.in_features * m.out_features for m in model.modules() if isinstance(m, SparseLinear)}
    known = [
        p for p in model.parameters() if not nn.parameter.is_lazy(p) and not p.is_meta and p.layout == torch.strided
    ]
    total = sum(sizes.get(id(parameter), parameter.numel()) for parameter in known)
    return 1 - sum(int(parameter.count_nonzero()) for parameter in known) / total if total else 0.0


def _reason(candidate: Candidate, pattern: Pattern, heads: set[nn.Module]) -> str | None:
    module = candidate.module
    if isinstance(module, SparseLinear):
        return "already compressed"
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return "an embedding"
    if not layers.is_linear(module):
        return f"{type(module).__name__} is not a layer type that can be pruned"
    if module in heads and not candidate.asked_for:
        return "an output head; name it in include to prune it"
    if problem := weight_problem(module):
        return problem
    if hasattr(module, layers.MASK) and layers.mask_of(module) is None:
        return f"it has a {layers.MASK} of its own"
    if isinstance(pattern, NM) and layers.matrix(module).shape[1] <= pattern.n < pattern.m:
        return f"it has too few inputs for {pattern} to remove any"
    return None


def _change(layer: Any, prune_matrix: Callable[[Tensor], tuple[Tensor, Tensor]], holders: list[nn.Module]) -> _Change:
    # The pruner gets a copy, so that even one that writes to its argument and then fails leaves the model alone.
    original = layers.matrix(layer).detach()
    with torch.inference_mode(False), torch.no_grad():
        values, mask = prune_matrix(original.clone(memory_format=torch.contiguous_format))
        return _Change(
            weight=layer.weight,
            mask=layers.oriented(layer, mask).to(original.device).contiguous(),
            values=None if torch.equal(values, original) else layers.oriented(layer, values),
            holders=[holder for holder in holders if holder._parameters.get("weight") is layer.weight],
        )


def _layer_report(
    candidate: Candidate, reason: str | None, zeros: dict[int, int], holders: dict[int, dict[nn.Module, str]]
) -> LayerReport:
    weight = candidate.module._parameters.get("weight")
    if weight is None or id(weight) not in zeros:
        return LayerReport(name=candidate.name, action="skipped", note=reason)
    others = [name for module, name in holders[id(weight)].items() if module is not candidate.module]
    note = f"its weight and mask are shared with {', '.join(others)}" if others else None
    return LayerReport(name=candidate.name, action="pruned", note=note, sparsity=zeros[id(weight)] / weight.numel())
