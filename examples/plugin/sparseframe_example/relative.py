"""An activation strategy: one threshold serves loud and quiet tokens, since it is relative to each one's mean size."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

import sparseframe as sf

BINS_PER_UNIT, BINS = 256, 2048


class Relative(sf.InputRule):
    def measure(self, rows: Tensor) -> Mapping[str, Tensor]:
        """A histogram adds up over batches, which a quantile does not."""
        bins = (_relative(rows).nan_to_num() * BINS_PER_UNIT).ceil().long().clamp(max=BINS - 1)
        return {"histogram": bins.flatten().bincount(minlength=BINS)}

    def fit(self, pattern: Any, sums: Mapping[str, Tensor], norms: Tensor) -> Mapping[str, Tensor]:
        ends = sums["histogram"].cumsum(0)
        return {"factor": (ends < pattern.sparsity * ends[-1]).sum() / BINS_PER_UNIT}

    def apply(self, x: Tensor, pattern: Any, state: Mapping[str, Tensor]) -> Tensor:
        return x.masked_fill(_relative(x) <= state["factor"], 0)


def _relative(x: Tensor) -> Tensor:
    sizes = x.detach().abs().float()
    return sizes / sizes.mean(-1, keepdim=True)
