"""Times the layers that could stand in for one, on this machine and with its thread count."""

import copy
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
from torch import Tensor, nn

from sparseframe.errors import ConfigError
from sparseframe.evaluation.timing import median_seconds
from sparseframe.model import input_filters, layers

_SECONDS = 0.1  # for each row count
_MOST_ROWS = 2048  # more take proportionally longer
_MOST_VALUES = 2**25
_FEW_ROWS = 16
_MOST_CYCLED = 2**26  # weights
_MOST_COPIES = 128  # layers

Seconds = dict[str, dict[int, float]]


class Tuner:
    """Like layers are timed once. `weights` is the count in the whole model."""

    def __init__(self, weights: int) -> None:
        self._weights = weights
        self._known = dict[Hashable, Seconds]()

    def seconds(
        self, like: Tensor, density: float, makers: Mapping[str, Callable[[], nn.Module]], rows: Sequence[int]
    ) -> Seconds:
        """The time of a call, by name and row count. `like` has the matrix's shape, dtype and device."""
        if not like.is_cpu:
            raise ConfigError(f"tune times kernels on the CPU, and the layer is on {like.device}")
        key = like.shape, like.dtype, round(8 * math.log2(density + 1e-9)), *sorted(makers), *rows
        if key not in self._known:
            self._known[key] = self._timed(like, {name: _bare(make()) for name, make in makers.items()}, rows)
        return self._known[key]

    def _timed(self, like: Tensor, baselines: Mapping[str, nn.Module], rows: Sequence[int]) -> Seconds:
        # In a model, the other layers push a weight out of the cache, which is what limits a few rows.
        count = min(_MOST_COPIES, min(self._weights, _MOST_CYCLED) // like.numel()) if min(rows) <= _FEW_ROWS else 1
        copies = {name: [layer, *(copy.deepcopy(layer) for _ in range(count - 1))] for name, layer in baselines.items()}
        found: Seconds = {name: {} for name in baselines}
        for wanted in rows:
            shape = max(1, min(wanted, _MOST_ROWS, _MOST_VALUES // max(like.shape))), like.shape[1]
            x = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=like.dtype, device="cpu")
            calls = {
                n: functools.partial(_turn, own if wanted <= _FEW_ROWS else own[:1], x) for n, own in copies.items()
            }
            for name, seconds in median_seconds(calls, _SECONDS).items():
                found[name][wanted] = seconds
        return found


def _bare(layer: nn.Module) -> nn.Module:
    bare = layers.detached_copy(layer)[0]
    input_filters.remove(bare)
    return bare


@torch.no_grad()
def _turn(copies: Sequence[nn.Module], x: Tensor) -> None:
    for layer in copies:
        layer.forward(x)
