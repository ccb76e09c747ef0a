"""The part of `compress` that makes float layers which skip zeros, if those are faster."""

import functools
import statistics
from typing import Any

import attrs
import torch

from sparseframe.compression.tuning import Tuner
from sparseframe.errors import TensorError
from sparseframe.layers.linear import CompressedLinear
from sparseframe.layers.sparse import choice
from sparseframe.layers.sparse.linear import stand_in
from sparseframe.layers.sparse_inputs.linear import ColumnLinear
from sparseframe.model import input_filters, layers
from sparseframe.model.selection import is_pruned

_TIMED_ROWS = (1, 16, 512)


def sparse_layer(
    layer: Any, layout: str | None, rows: tuple[int, ...] | None, tuner: Tuner | None
) -> tuple[CompressedLinear, list[str]] | str:
    weight = layers.matrix(layer).detach()
    filters = input_filters.filters(layer)
    is_fast = weight.dtype in (torch.float32, torch.bfloat16) and weight.is_cpu
    reason = f"it is {weight.dtype} on {weight.device}, and the fast kernels take float32 or bfloat16 on the CPU"
    if count := int(weight.isnan().count_nonzero()):
        raise TensorError(f"its weight holds {count} NaN")
    channels = filters[-1].channels(weight.shape[1]) if filters else None
    if is_pruned(weight) and (is_fast or layout is not None):
        read = weight if channels is None else weight.where(channels.to(weight.device), 0)
        packings = choice.packings(read.to_sparse(), layout, rows or choice.ANY_ROWS)
        if tuner is not None and layout is None:
            packings = _timed(layer, packings, rows or _TIMED_ROWS, tuner)
        packing = choice.best(packings)
        kept = 1 if channels is None else float(channels.float().mean())
        beats_columns = channels is None or kept * statistics.geometric_mean(packing.speedups.values()) > 1
        if layout is not None or (beats_columns and not packing.loses):
            return stand_in(layer, packing.packed, packing.layout), []
        reason = _slower(packing.speedups)
    if channels is not None or (filters and is_fast and weight.dtype == torch.float32):
        return ColumnLinear(layer, layer.weight, filters), []
    return (
        "not pruned, and only float32 kernels skip the zeros of inputs" if is_fast and not is_pruned(weight) else reason
    )


def _timed(layer: Any, packings: list[choice.Packing], rows: tuple[int, ...], tuner: Tuner) -> list[choice.Packing]:
    makers: Any = {p.layout: functools.partial(stand_in, layer, p.packed, p.layout) for p in packings}
    weight = layers.matrix(layer).detach()
    seconds = tuner.seconds(weight, int(weight.count_nonzero()) / weight.numel(), makers | {"": lambda: layer}, rows)
    return [attrs.evolve(p, speedups={n: seconds[""][n] / seconds[p.layout][n] for n in rows}) for p in packings]


def _slower(ratios: dict[int, float]) -> str:
    worst = min(ratios, key=ratios.__getitem__)
    best = max(ratios, key=ratios.__getitem__)
    reason = f"sparse would be slower, about {ratios[worst]:.1f} times dense speed at rows={worst}"
    return reason + (
        f" (and {ratios[best]:.1f} at rows={best}: set rows to choose for that)" if ratios[best] > 1.1 else ""
    )
