"""The hook with which an ActivationSparsifier watches a layer."""

import weakref
from collections.abc import Iterable
from operator import index
from typing import Any

import torch
from torch import Tensor

from sparseframe.activations.aggregate import aggregated
from sparseframe.activations.filters import Features, feature_index
from sparseframe.errors import ConfigError, located
from sparseframe.model.input_filters import InputHook

_collectors: weakref.WeakValueDictionary[int, "Collector"] = weakref.WeakValueDictionary()


class Collector(InputHook):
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
        config, features = self.config, read_features(self.config["features"])
        with located(self.name or "the model"), torch.inference_mode(False), torch.no_grad():
            x, dim = x.detach(), config["feature_dim"]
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
