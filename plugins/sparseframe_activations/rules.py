"""The rules by which the built-in strategies zero a layer's inputs."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import sparseframe as sf

_LOW_BITS = 16  # of a float32; the others, less the sign, number its histogram bin, which is under 0.8% of it wide
_LARGEST_COMPARED = 8  # groups up to this size are ranked by comparing all pairs, which is faster than topk


class Threshold(sf.InputRule):
    """Zeroes the inputs below a quantile, found from a histogram that takes the same memory for any amount of data.

    See Liu et al., "Training-Free Activation Sparsity in Large Language Models", 2024.
    """

    def measure(self, rows: Tensor) -> Mapping[str, Tensor]:
        # Zero has a bin of its own, and each other bin ends with a value whose low bits are zero.
        bins = (rows.abs().view(torch.int32).flatten() + (2**_LOW_BITS - 1)) >> _LOW_BITS
        return {"histogram": bins.bincount(minlength=2 ** (31 - _LOW_BITS))}

    def fit(self, pattern: Any, sums: Mapping[str, Tensor], norms: Tensor) -> Mapping[str, Tensor]:
        counts = sums["histogram"]
        ends = counts.cumsum(0)
        wanted = pattern.sparsity * int(ends[-1])
        last = int((ends < wanted).sum())
        excess = (int(ends[last]) - wanted) / max(1, int(counts[last]))
        bits = max(0, round((last - excess) * 2**_LOW_BITS))
        return {"threshold": torch.tensor(bits, dtype=torch.int32).view(torch.float32)}

    def apply(self, x: Tensor, pattern: sf.NM | sf.Unstructured, state: Mapping[str, Tensor]) -> Tensor:
        if x.dtype == torch.float32 and x.is_cpu and not torch.compiler.is_compiling():
            return torch.nn.functional.hardshrink(x, self.threshold(state))  # the same in one pass
        return x.masked_fill(x.abs().float() <= state["threshold"], 0)

    def threshold(self, state: Mapping[str, Tensor]) -> float:
        return float(state["threshold"])


class Channels(sf.InputRule):
    """Zeroes fixed channels. A channel scores its root mean square times the norm of the weights that read it."""

    def measure(self, rows: Tensor) -> Mapping[str, Tensor]:
        return {"squares": rows.double().square_().sum(0)}

    def fit(self, pattern: sf.NM | sf.Unstructured, sums: Mapping[str, Tensor], norms: Tensor) -> Mapping[str, Tensor]:
        if isinstance(pattern, sf.Unstructured) and pattern.zeros(len(norms)) == len(norms):
            pattern = sf.Unstructured(1 - 1 / len(norms))
        return {"mask": sf.create_mask((sums["squares"].sqrt() * norms)[None], pattern)[0]}

    def apply(self, x: Tensor, pattern: sf.NM | sf.Unstructured, state: Mapping[str, Tensor]) -> Tensor:
        return x.where(state["mask"], 0)

    def channels(self, state: Mapping[str, Tensor]) -> Tensor:
        return state["mask"]


class TopK(sf.InputRule):
    """Keeps the largest inputs of each token or group. A tie keeps the lower index, and NaN counts as infinite."""

    def apply(self, x: Tensor, pattern: sf.NM | sf.Unstructured, state: Mapping[str, Tensor]) -> Tensor:
        magnitudes = x.detach().abs().nan_to_num(math.inf, math.inf)  # NaN is kept, so that it shows in the output
        count = x.shape[-1]
        if isinstance(pattern, sf.Unstructured):
            return x.where(_top_mask(magnitudes, max(1, count - pattern.zeros(count))), 0)
        groups = torch.nn.functional.pad(magnitudes, (0, -count % pattern.m), value=-1).unflatten(-1, (-1, pattern.m))
        return x.where(_top_mask(groups, pattern.n).flatten(-2)[..., :count], 0)


def _top_mask(magnitudes: Tensor, n: int) -> Tensor:
    m = magnitudes.shape[-1]
    if m <= _LARGEST_COMPARED:
        each = magnitudes.unbind(-1)
        beaten_by = [[each[j] >= each[k] if j < k else each[j] > each[k] for j in range(m)] for k in range(m)]
        return torch.stack([torch.stack(others).sum(0, dtype=torch.int8) < n for others in beaten_by], -1)
    last = magnitudes.topk(n, sorted=False).values.amin(-1, keepdim=True)
    above = magnitudes > last
    equal = magnitudes == last
    return above | (equal & (equal.cumsum(-1) <= n - above.sum(-1, keepdim=True)))
