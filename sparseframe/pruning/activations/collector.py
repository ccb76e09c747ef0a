"""The hook with which an `ActivationSparsifier` aggregates a layer's inputs."""

import math
import weakref
from collections.abc import Callable, Iterable
from operator import index
from typing import Any

import torch
from torch import Tensor

from sparseframe.errors import ConfigError, TensorError, located
from sparseframe.layers.sparse_inputs.filters import Features, feature_index
from sparseframe.model.input_filters import Observer

_collectors: weakref.WeakValueDictionary[int, "Collector"] = weakref.WeakValueDictionary()


class Collector(Observer):
    """Updates a layer's entries of the sparsifier's `data_groups` and `state`. A copy of the model gets its own."""

    def __init__(self, name: str, config: dict[str, Any], state: dict[str, Any]) -> None:
        self.__setstate__({"name": name, "config": config, "state": state})

    def __setstate__(self, fields: dict[str, Any]) -> None:
        super().__setstate__(fields)
        _collectors[id(self)] = self

    name: str
    config: dict[str, Any]
    state: dict[str, Any]

    def apply(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.ops.sparseframe.collect(x, id(self))  # type: ignore[no-any-return]
        self.collect(x)
        return x

    def apply_nested(self, x: Tensor) -> Tensor:
        self.collect(torch.nested.to_padded_tensor(x, 0.0))
        return x

    def collect(self, x: Tensor) -> None:
        config = self.config
        features = read_features(self.config["features"])
        with located(self.name or "the model"), torch.inference_mode(False), torch.no_grad():
            x = x.detach()
            dim = config["feature_dim"]
            parts = [x] if features is None else [x.index_select(dim, feature_index(x, f, dim)) for f in features]
            earlier = as_list(config["data"], config) if "data" in config else [None] * len(parts)
            data = [aggregated(config["aggregate_fn"], *pair) for pair in zip(earlier, parts, strict=True)]
            config["data"] = data[0] if features is None else data
            config["shapes"] = [[*part.shape] for part in parts]
            if self.state["mask"] is None:
                ones = [torch.ones_like(part) for part in parts]
                self.state["mask"] = ones[0] if features is None else ones


def as_list(item: Any, config: dict[str, Any]) -> list[Any]:
    """A layer's masks or aggregates, which are a list only if it has features."""
    return [item] if config["features"] is None else list(item)


def read_features(features: Any) -> Features | None:
    """Each feature is an index, or a list of them that share a mask."""
    if features is None:
        return None
    try:
        plain = features.tolist() if hasattr(features, "tolist") else features
        found = tuple(tuple(map(index, f)) if isinstance(f, Iterable) else (index(f),) for f in plain)
    except TypeError:
        found = ()
    if not found or not all(found):
        raise ConfigError(f"features: expected a list of indices, or of lists of them, found {features!r:.80}")
    return found


# The user's function cannot be traced, so a compiled model calls it through an operator. The layer reads the
# operator's result, which keeps it in the graph.
def _collect(x: Tensor, collector: int) -> Tensor:
    _collectors[collector].collect(x)
    return x.clone()


torch.library.define("sparseframe::collect", "(Tensor x, int collector) -> Tensor")
torch.library.impl("sparseframe::collect", "default", _collect)
torch.library.register_fake("sparseframe::collect", lambda x, collector: torch.empty_like(x))
torch.library.register_autograd("sparseframe::collect", lambda ctx, grad: (grad, None))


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
    start = 0.0
    axes = [k for k, size in enumerate(x.shape) if size != running.shape[k]]
    shape = tuple(map(max, running.shape, x.shape))
    if shape != running.shape:
        start = _start(function, x, function(torch.zeros_like(x), x.clone()))
        grown = running.new_full(shape, start)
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
    ours = list(running.shape)
    theirs = list(x.shape)
    for k in range(-min(len(ours), len(theirs)), 0):
        if ours[k] != theirs[k]:
            ours[k] = 2
            theirs[k] = 3
    try:
        result = function(running.new_ones(ours), x.new_ones(theirs))
    except RuntimeError:
        return True
    return len(ours) != len(theirs) and list(result.shape) == max(ours, theirs, key=len)  # it was broadcast
