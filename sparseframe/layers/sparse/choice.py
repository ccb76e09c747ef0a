"""Chooses a layout for a weight, by estimated speed against the fastest dense matmul."""

import statistics
import warnings
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from sparseframe.errors import PatternError, PluginError, PluginWarning, SparseframeError, describe
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import LayoutHandler
from sparseframe.layers.sparse.checked import find_layout
from sparseframe.layers.sparse.layout import Layout, PackedWeight

ANY_ROWS = (1, 2, 3, 5, 9, 13, 17, 64, 512)
"""Stands for every row count: the few at which sparse does worst, and many."""

BREAK_EVEN = 0.95

# Cycles of one AVX2 core, fitted to `benchmarks/sweep.py`.
_SPARSE_CALL = 45_000
_LINEAR_CALL = 37_000
_ONEDNN_CALL = 105_000
_MULTIPLIES_BFLOAT16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))  # twice as fast as float32


@attrs.frozen(kw_only=True, eq=False)
class Packing:
    """A weight in one layout, with its estimated speed over dense at some row counts."""

    layout: str
    packed: PackedWeight
    speedups: dict[int, float]

    @property
    def loses(self) -> bool:
        return min(self.speedups.values()) < BREAK_EVEN


def packings(weight: Tensor, layout: str | None, rows: Sequence[int] = ANY_ROWS) -> list[Packing]:
    """A COO matrix in `layout`, or else in each one that can hold it and states a cost."""
    registry = default_registry()
    if layout is not None:
        return [_pack(weight, registry.full_name(LayoutHandler, layout), rows)]
    found = []
    refusals = []
    for name in registry.offers(LayoutHandler):
        try:
            if type(find_layout(name)).cost is not Layout.cost:
                found.append(_pack(weight, name, rows))
        except PatternError as error:
            refusals.append(str(error))
        except PluginError as error:
            warnings.warn(str(error), PluginWarning, stacklevel=1)
    if not found:
        raise PluginError(f"no installed layout can hold this weight. {' '.join(refusals)}")
    return found


def best(found: Sequence[Packing]) -> Packing:
    """The fastest over the row counts, favouring any that never loses."""
    return max(found, key=lambda p: (not p.loses, statistics.geometric_mean(s + 1e-9 for s in p.speedups.values())))


def _pack(weight: Tensor, name: str, rows: Sequence[int]) -> Packing:
    layout = find_layout(name)
    try:
        packed = layout.pack(weight)
        costs = {count: _SPARSE_CALL + layout.cost(packed, count) for count in rows}
    except (SparseframeError, MemoryError):
        raise
    except Exception as error:
        raise PluginError(f'the layout "{name}" failed: {describe(error)}') from error
    speedups = {count: _dense_cost(weight.numel(), count, weight.dtype) / cost for count, cost in costs.items()}
    return Packing(layout=name, packed=packed, speedups=speedups)


def _dense_cost(size: int, rows: int, dtype: torch.dtype) -> float:
    """The faster of nn.Linear and prepacked oneDNN. For each weight they pay to read it, and then for each row."""
    if dtype == torch.bfloat16 and _MULTIPLIES_BFLOAT16:
        rows = -(-rows // 2)
    linear = _LINEAR_CALL + size * (0.28 if rows == 1 else 0.3 + 0.085 * rows)
    return min(linear, _ONEDNN_CALL + size * (0.22 + 0.07 * rows))
