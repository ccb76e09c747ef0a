"""The verb `compress`."""

import statistics
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe import input_filters, layer_masks, layers, sharding
from sparseframe.activations.linear import ColumnLinear
from sparseframe.errors import ConfigError, TensorError, located
from sparseframe.reports import CompressReport, LayerReport, Progress, memory_bytes, no_progress
from sparseframe.sparse import choice
from sparseframe.sparse.checked import find_layout
from sparseframe.sparse.compressed import CompressedLinear
from sparseframe.sparse.linear import stand_in
from sparseframe.verbs.commit import commit
from sparseframe.verbs.selection import LEAST_SPARSITY, Candidate, Globs, select, weight_problem

MAX_ROWS = 10**9


def compress(
    model: nn.Module,
    *,
    layout: str | None = None,
    rows: int | Iterable[int] | None = None,
    include: Globs = None,
    exclude: Globs = None,
    progress: Progress | None = None,
) -> CompressReport:
    """Replace pruned layers by `SparseLinear`, in place, and drop their dense weights and masks.

    A layer stays dense, with the reason in the report, if sparse would be slower at any row count (the product of the
    input's leading sizes), or at any of `rows` if they are given. Naming a `layout` compresses whatever the speed.
    The zeros may come from anywhere, not only from `prune`. A layer with sparse inputs that would stay dense becomes
    one that skips their weights. On any error the model is as it was.

    >>> import sparseframe as sf
    >>> model = nn.Sequential(nn.Linear(768, 768))
    >>> _ = sf.prune(model, "2:4")
    >>> compress(model).layers[0].layout
    'nm'
    """
    counts, progress = read_rows(rows) or choice.ANY_ROWS, progress or no_progress
    if layout is not None:
        find_layout(layout)
    candidates = plan_layers(model, include, exclude)
    before, obstacles = memory_bytes(model, masks=False), _obstacles(model)
    reports, replacements = [], {}
    for done, candidate in enumerate(candidates):
        progress("compress", done, len(candidates))
        layer = candidate.module
        with located(candidate.name):
            result = candidate.left_out or _reason(candidate, obstacles) or _new_layer(layer, layout, counts)
        if isinstance(result, CompressedLinear):
            replacements[layer] = result
        reports.append(_layer_report(candidate, result))
    progress("compress", len(candidates), len(candidates))
    commit([lambda: layers.replace(model, replacements)])
    return CompressReport(layers=tuple(reports), bytes_before=before, bytes_after=memory_bytes(model, masks=False))


def read_rows(rows: object) -> tuple[int, ...] | None:
    """One row count, or several."""
    if rows is None:
        return None
    counts = tuple(rows) if isinstance(rows, Iterable) else (rows,)
    if not counts or not all(
        isinstance(c, Integral) and not isinstance(c, bool) and 1 <= int(c) <= MAX_ROWS for c in counts
    ):
        raise ConfigError(f"expected row counts from 1 to {MAX_ROWS:,}, found {rows!r:.80}")
    return tuple(map(int, counts))


def plan_layers(model: nn.Module, include: Globs, exclude: Globs) -> list[Candidate]:
    """The dense linear layers, and others with masks. Raises `ConfigError` if the selection has no linear layer."""
    candidates = select(model, include, exclude)
    if layers.is_linear(model):
        raise ConfigError(
            "a lone layer cannot be replaced in place: use SparseLinear.from_dense, or wrap it in a module"
        )
    if not any(
        not c.left_out and (layers.is_linear(c.module) or isinstance(c.module, CompressedLinear)) for c in candidates
    ):
        raise ConfigError("there is no layer to compress: the selection holds no nn.Linear or Conv1D")
    return [c for c in candidates if _is_linear(c) or (c.orientation is not None and c.slot.mask is not None)]


def _obstacles(model: nn.Module) -> dict[nn.Module, str]:
    """The layers whose place in the model rules out a swap."""
    found: dict[nn.Module, str] = {}
    for slots in layer_masks.sharers(model).values():
        for slot in slots:
            if slot.name == "weight" and (others := [other for other in slots if other != slot]):
                found[slot.module] = f"its weight is tied to {others[0].label}"
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention):
            found[module.out_proj] = "MultiheadAttention reads its weight directly"
    return found


def _is_linear(candidate: Candidate) -> bool:
    return layers.is_linear(candidate.module) and candidate.slot.name == "weight"


def _reason(candidate: Candidate, obstacles: dict[nn.Module, str]) -> str | None:
    layer = candidate.module
    if not _is_linear(candidate):
        return f"there is no sparse {type(layer).__name__}"
    if problem := weight_problem(candidate.slot):
        return problem
    if sharding.is_sharded(weight := candidate.slot.weight):
        return "its weight is sharded over several processes"
    if not input_filters.filters(layer) and not _is_pruned(weight):
        return "not pruned"
    if layer in obstacles:
        return obstacles[layer]
    if not layers.is_plain_linear(layer):
        return f"{type(layer).__name__} has a forward of its own"
    if input_filters.has_other_hooks(layer):
        return "it has hooks, which a new layer would lose"
    if extra := sorted(set(layer.state_dict()) - {"weight", "bias"}):
        return f"it holds {extra[0]}, which a new layer would lose"
    return None


def _is_pruned(weight: Tensor) -> bool:
    return int(weight.count_nonzero()) <= (1 - LEAST_SPARSITY) * weight.numel()


def _new_layer(layer: Any, layout: str | None, rows: tuple[int, ...]) -> CompressedLinear | str:
    weight, filters = layers.matrix(layer).detach(), input_filters.filters(layer)
    is_pruned, is_fast = _is_pruned(weight), weight.dtype == torch.float32 and weight.is_cpu
    reason = f"it is {weight.dtype} on {weight.device}, and the fast kernels take float32 on the CPU"
    if count := int(weight.isnan().count_nonzero()):
        raise TensorError(f"its weight holds {count} NaN")
    channels = filters[-1].channels(weight.shape[1]) if filters else None
    if is_pruned and (is_fast or layout is not None):
        read = weight if channels is None else weight.where(channels.to(weight.device), 0)
        packing = choice.choose(read.to_sparse(), layout, rows)
        kept = 1 if channels is None else float(channels.float().mean())
        beats_columns = channels is None or kept * statistics.geometric_mean(packing.speedups.values()) > 1
        if layout is not None or (beats_columns and not packing.loses):
            return stand_in(layer, packing.packed, packing.layout)
        reason = _slower(packing.speedups)
    if channels is not None or (filters and is_fast):
        return ColumnLinear(layer, layer.weight, filters)
    return reason


def _slower(ratios: dict[int, float]) -> str:
    worst, best = min(ratios, key=ratios.__getitem__), max(ratios, key=ratios.__getitem__)
    reason = f"sparse would be slower, about {ratios[worst]:.1f} times dense speed at rows={worst}"
    return reason + (
        f" (and {ratios[best]:.1f} at rows={best}: set rows to choose for that)" if ratios[best] > 1.1 else ""
    )


def _layer_report(candidate: Candidate, result: CompressedLinear | str) -> LayerReport:
    if isinstance(result, str):
        return LayerReport(name=candidate.name, action="skipped", note=result)
    return LayerReport(
        name=candidate.name,
        action="compressed",
        sparsity=1 - int(result.values.count_nonzero()) / (result.in_features * result.out_features),
        layout=result.layout,
        bytes_before=sum(parameter.nbytes for parameter in candidate.module.parameters()),
        bytes_after=memory_bytes(result),
    )
