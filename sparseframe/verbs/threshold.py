"""One threshold over the scores of many layers, found digit by digit without joining them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_DIGIT = 16  # bits
_PIECE = 2**20  # scores


def count_lowest(layers: Sequence[Callable[[], Tensor]], total: int, dtype: torch.dtype) -> list[int]:
    """How many of the `total` lowest scores each layer has. Among equals, the later layer's are the lower.

    Each function gives a layer's scores, which `dtype`, float32 or float64, must hold exactly.
    """
    prefix, missing = 0, total
    for shift in range(8 * dtype.itemsize - _DIGIT, -1, -_DIGIT):
        histogram = np.zeros(2**_DIGIT, np.int64)
        for keys in (keys >> shift for scores in layers for keys in _keys(scores(), dtype)):
            digits = keys[keys >> _DIGIT == prefix] & (2**_DIGIT - 1)
            histogram += np.bincount(digits.astype(np.int64), minlength=2**_DIGIT)
        digit = int(histogram.cumsum().searchsorted(missing))
        prefix, missing = prefix << _DIGIT | digit, missing - int(histogram[:digit].sum())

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
