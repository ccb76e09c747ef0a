"""The largest inputs of each token, or of each group in it."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

import sparseframe as sf

_LARGEST_COMPARED = 8  # groups up to this size are ranked by comparing all pairs, which is faster than topk


class Largest(sf.InputRule):
    """Equal magnitudes keep the lower index. NaN counts as infinite, so that it shows in the output."""

    def apply(self, x: Tensor, pattern: sf.NM | sf.Unstructured, state: Mapping[str, Tensor]) -> Tensor:
        sizes, count = x.detach().abs().nan_to_num(math.inf, math.inf), x.shape[-1]
        if isinstance(pattern, sf.Unstructured):
            return x.where(_largest(sizes, max(1, count - pattern.zeros(count))), 0)
        groups = torch.nn.functional.pad(sizes, (0, -count % pattern.m), value=-1).unflatten(-1, (-1, pattern.m))
        return x.where(_largest(groups, pattern.n).flatten(-2)[..., :count], 0)


def _largest(sizes: Tensor, n: int) -> Tensor:
    if (m := sizes.shape[-1]) <= _LARGEST_COMPARED:
        each = sizes.unbind(-1)
        rivals = [[each[j] >= each[k] if j < k else each[j] > each[k] for j in range(m)] for k in range(m)]
        return torch.stack([torch.stack(own).sum(0, dtype=torch.int8) < n for own in rivals], -1)
    last = sizes.topk(n, sorted=False).values.amin(-1, keepdim=True)
    above, equal = sizes > last, sizes == last
    return above | (equal & (equal.cumsum(-1) <= n - above.sum(-1, keepdim=True)))
