"""One threshold for each layer: Liu et al., "Training-Free Activation Sparsity in Large Language Models", 2024."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import sparseframe as sf

_LOW_BITS = 16  # of a float32; the others, less the sign, number its bin, which is under 0.8% of it wide


class Threshold(sf.InputRule):
    """The quantile comes from a histogram of the magnitudes, which takes the same memory for any amount of data."""

    def measure(self, rows: Tensor) -> Mapping[str, Tensor]:
        # Zero has a bin of its own, and each other bin ends with a value whose low bits are zero.
        bins = (rows.abs().view(torch.int32).flatten() + (2**_LOW_BITS - 1)) >> _LOW_BITS
        return {"histogram": bins.bincount(minlength=2 ** (31 - _LOW_BITS))}

    def fit(self, pattern: Any, sums: Mapping[str, Tensor], norms: Tensor) -> Mapping[str, Tensor]:
        counts = sums["histogram"]
        ends = counts.cumsum(0)
        wanted = pattern.sparsity * int(ends[-1])
        last = int((ends < wanted).sum())
        spare = (int(ends[last]) - wanted) / max(1, int(counts[last]))
        bits = max(0, round((last - spare) * 2**_LOW_BITS))
        return {"threshold": torch.tensor(bits, dtype=torch.int32).view(torch.float32)}

    def apply(self, x: Tensor, pattern: sf.NM | sf.Unstructured, state: Mapping[str, Tensor]) -> Tensor:
        if x.dtype == torch.float32 and x.is_cpu and not torch.compiler.is_compiling():
            return torch.nn.functional.hardshrink(x, self.threshold(state))  # the same in one pass
        return x.masked_fill(x.abs().float() <= state["threshold"], 0)

    def threshold(self, state: Mapping[str, Tensor]) -> float:
        return float(state["threshold"])
