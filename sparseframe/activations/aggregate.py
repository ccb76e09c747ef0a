"""The running aggregate of a layer's inputs, under a user's function."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sparseframe.errors import TensorError

Aggregate = Callable[[Tensor, Tensor], Tensor]


def aggregated(function: Aggregate, running: Tensor | None, x: Tensor) -> Tensor:
    """`function(running, x)`, where an input of another size updates the part of the aggregate that it covers."""
    if running is None:
        first = function(torch.zeros_like(x), x.clone())
        start = _start(function, x, first)
        return function(torch.full_like(x, start), x.clone()) if start else first
    if not isinstance(running, Tensor) or running.shape == x.shape or not _is_elementwise(function, running, x):
        return function(running, x.clone())
    if running.dim() != x.dim():
        raise TensorError(f"an input of shape {list(x.shape)} cannot join an aggregate of {list(running.shape)}")
    start, axes = 0.0, [k for k, size in enumerate(x.shape) if size != running.shape[k]]
    if (shape := tuple(map(max, running.shape, x.shape))) != running.shape:
        grown = running.new_full(shape, start := _start(function, x, function(torch.zeros_like(x), x.clone())))
        grown[*map(slice, running.shape)] = running
        running = grown
    covered = running[*map(slice, x.shape)]
    covered.copy_(function(covered, x.clone()))
    if math.isinf(start):  # a corner that no input has covered must not stay infinite
        return running.where(running != start, (running.amin if start > 0 else running.amax)(axes, keepdim=True))
    return running


def _start(function: Aggregate, x: Tensor, first: object) -> float:
    """The value that the function ignores: zero, unless `first`, its result from zeros, shows that they got in the way.

    They do for a minimum, a maximum and a product. Only then is the function tried on anything else.
    """
    if not isinstance(first, Tensor) or (first.shape, first.dtype) != (x.shape, x.dtype) or not x.is_floating_point():
        return 0
    if not ((first == 0) & (x != 0)).any():
        return 0
    real = x.isfinite()
    for start, bound in (math.inf, torch.minimum), (-math.inf, torch.maximum):
        other = function(torch.full_like(x, start), x.clone())[real]
        if other.isfinite().all() and torch.equal(bound(other, other.new_zeros(())), first[real]):
            return start
    return int(not first[real].any() and torch.equal(function(torch.ones_like(x), x.clone())[real], x[real]))


def _is_elementwise(function: Aggregate, running: Tensor, x: Tensor) -> bool:
    """A function that joins or reduces its inputs takes sizes of 2 and 3 on the axes that differ. A sum does not."""
    ours, theirs = list(running.shape), list(x.shape)
    for k in range(-min(len(ours), len(theirs)), 0):
        if ours[k] != theirs[k]:
            ours[k], theirs[k] = 2, 3
    try:
        result = function(running.new_ones(ours), x.new_ones(theirs))
    except RuntimeError:
        return True
    return len(ours) != len(theirs) and list(result.shape) == max(ours, theirs, key=len)  # it was broadcast
