"""One threshold over the scores of many layers, found digit by digit without joining them."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparseframe.errors import located
from sparseframe.host.patterns import Pattern, Unstructured
from sparseframe.model import sharding
from sparseframe.model.selection import Candidate
from sparseframe.pruning.weights.planning import Rule
from sparseframe.pruning.weights.pruners import BoundPruner

_DIGIT = 16  # bits
_PIECE = 2**20  # scores


def global_sparsities(chosen: dict[Candidate, Rule], pruners: dict[Pattern, BoundPruner]) -> dict[Candidate, Pattern]:
    """For each layer, the fraction of its weights that lie below the threshold of all layers with the same rule."""
    sparsities: dict[Candidate, Pattern] = {}
    for rule in dict.fromkeys(chosen.values()):
        members = [candidate for candidate in chosen if chosen[candidate] == rule]
        scores, dtypes = zip(*(_scores(member, pruners[rule.pattern], rule.pattern) for member in members), strict=True)
        sizes = [member.slot.weight.numel() for member in members]
        total = rule.pattern.zeros(sum(sizes)) if isinstance(rule.pattern, Unstructured) else 0
        counts = count_lowest(scores, total, torch.float64 if torch.float64 in dtypes else torch.float32)
        for member, count, size in zip(members, counts, sizes, strict=True):
            sparsities[member] = Unstructured(min(count / size, math.nextafter(1, 0)))  # which still rounds to all
    return sparsities


def _scores(candidate: Candidate, pruner: BoundPruner, pattern: Pattern) -> tuple[Callable[[], Tensor], torch.dtype]:
    """A way to get the layer's scores, and their dtype. Magnitudes take no memory in between."""
    weight = sharding.whole(candidate.slot.weight)
    with located(candidate.name or "the model"):
        scores = pruner.scores(candidate, pattern)
    if torch.equal(scores, weight.abs()):
        return lambda: sharding.whole(candidate.slot.weight).abs(), weight.dtype
    return scores.detach, scores.dtype


def count_lowest(layers: Sequence[Callable[[], Tensor]], total: int, dtype: torch.dtype) -> list[int]:
    """How many of the `total` lowest scores each layer has. Among equals, the later layer's are the lower.

    Each function gives a layer's scores, which `dtype`, float32 or float64, must hold exactly.
    """
    prefix = 0
    missing = total
    for shift in range(8 * dtype.itemsize - _DIGIT, -1, -_DIGIT):
        histogram = np.zeros(2**_DIGIT, np.int64)
        for keys in (keys >> shift for scores in layers for keys in _keys(scores(), dtype)):
            digits = keys[keys >> _DIGIT == prefix] & (2**_DIGIT - 1)
            histogram += np.bincount(digits.astype(np.int64), minlength=2**_DIGIT)
        digit = int(histogram.cumsum().searchsorted(missing))
        prefix = prefix << _DIGIT | digit
        missing = missing - int(histogram[:digit].sum())

    counts = []
    for scores in reversed(layers):
        below, equal = np.sum([((k < prefix).sum(), (k == prefix).sum()) for k in _keys(scores(), dtype)], 0).tolist()
        counts.append(below + min(equal, missing))
        missing -= min(equal, missing)
    return counts[::-1]


def _keys(scores: Tensor, dtype: torch.dtype) -> Iterator[Any]:
    """Unsigned integers in the order of the scores."""
    sign = 1 << (8 * dtype.itemsize - 1)
    for piece in scores.flatten().split(_PIECE):
        bits = (piece.to("cpu", dtype) + 0.0).numpy().view(f"u{dtype.itemsize}")  # the sum turns -0.0 into 0.0
        yield np.where(bits >= sign, ~bits, bits | sign)
