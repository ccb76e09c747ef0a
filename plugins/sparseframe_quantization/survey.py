"""Finds a model's tables, how they are used, and what stands in the way of quantizing them."""

from collections import defaultdict
from collections.abc import Container, Hashable, Mapping

import attrs
import torch
from torch import Tensor, fx, nn

from sparseframe_quantization import operators
from sparseframe_quantization.calls import Call, describes, norm_of, recognize, renormalization
from sparseframe_quantization.layers import EMBEDDINGS, Table
from sparseframe_quantization.packing import Norm

_FLOATS = torch.float32, torch.float16, torch.bfloat16, torch.float64


@attrs.define(eq=False)
class Found:
    """A table with all of its `keys`. `norms` are those that its uses ask for."""

    keys: tuple[str, ...]
    weight: Tensor | None = None
    obstacles: list[str] = attrs.Factory(list)
    norms: set[Norm] = attrs.Factory(set)
    is_sparse: bool = False

    @property
    def obstacle(self) -> str | None:
        weight = self.weight
        if self.obstacles or weight is None:
            return self.obstacles[0]
        if nn.parameter.is_lazy(weight) or weight.is_meta:
            return "its weight has no values yet"
        if type(weight) not in (Tensor, nn.Parameter) or weight.layout != torch.strided or weight.dtype not in _FLOATS:
            return "its weight is not an ordinary dense float tensor"
        if weight.dim() != 2 or not weight.numel():
            return f"its weight has the shape {list(weight.shape)}"
        return "its uses have different max_norm" if len(self.norms) > 1 else None


class Survey:
    """`state` has the model's tensors by key. The methods add what its modules and its graph show."""

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        self._state, self._keys = state, defaultdict[Hashable, list[str]](list)
        self._found: dict[tuple[str, ...], Found] = {}
        for key, tensor in state.items():
            self._keys[_identity(tensor)].append(key)

    @property
    def tables(self) -> list[Found]:
        return list(self._found.values())

    def add_graph(self, graph: fx.Graph, root: nn.Module, sources: Mapping[fx.Node, str]) -> None:
        """`sources` has the key of each node that stands for a tensor of the model."""
        lookups = {call.node: call for call in calls_in(graph, root)}
        for call in lookups.values():
            if (key := table_key(call, sources)) not in self._state:
                self.skip(key or call.node.name, "its table is an input, is computed, or is not part of the state")
                continue
            found = self._table(key)
            found.obstacles += filter(None, [call.obstacle])
            found.is_sparse |= call.arguments["sparse"] is True
            found.norms.add(call.norm)
        for node in graph.nodes:
            if node.target in (operators.embedding, operators.embedding_bag):
                self.skip(sources.get(node.args[0], node.name).removesuffix("_quantized.rows"), "already quantized")
        for node, key in sources.items():
            if key in self._state and (own := self._found.get(self._aliases(key))):
                for user in node.users:
                    if step := renormalization(user):
                        own.norms.add(norm_of(*step.args[2:]))
                    elif not describes(user) and (user not in lookups or lookups[user].table is not node):
                        own.obstacles.append(f"it is tied to another use in the graph, {user.name}")

    def add_layers(self, model: nn.Module) -> None:
        for path, module in model.named_modules(remove_duplicate=False):
            key = f"{path}.weight" if path else "weight"
            if isinstance(module, Table):
                self.skip(path.removesuffix("_quantized"), "already quantized")
            elif isinstance(module, EMBEDDINGS) and "weight_quantized" not in module._modules:
                if key not in self._state:
                    self.skip(key, "its weight is computed by a parametrization or a hook; remove that first")
                    continue
                found = self._table(key)
                found.norms.add(norm_of(module.max_norm, module.norm_type))
                found.is_sparse |= module.sparse
                found.obstacles += ["its forward has been replaced"] * ("forward" in vars(module))

    def add_nested_graphs(self, root: fx.GraphModule) -> None:
        for path, module in root.named_modules():
            for call in calls_in(module.graph, module) if path and isinstance(module, fx.GraphModule) else ():
                if isinstance(call.table, fx.Node):
                    self.skip(f"{path}.{call.node.name}", "it is in a nested graph, as of cond, no_grad or autocast")

    def add_ties(self, model: nn.Module, hidden: Container[nn.Module]) -> None:
        """The `hidden` modules run code that no graph shows, so they need their float tensors."""
        for found in self._found.values():
            for key in found.keys if found.weight is not None else ():
                path, _, name = key.rpartition(".")
                owner = model.get_submodule(path)
                if owner in hidden and not (isinstance(owner, EMBEDDINGS) and name == "weight"):
                    found.obstacles.append(f"it is tied to {key.removesuffix('.weight')}, which needs it in float")

    def _aliases(self, key: str) -> tuple[str, ...]:
        return tuple(self._keys[_identity(self._state[key])])

    def _table(self, key: str) -> Found:
        return self._found.setdefault(keys := self._aliases(key), Found(keys, self._state[key]))

    def skip(self, name: str, reason: str) -> None:
        self._found.setdefault((name,), Found((name,))).obstacles.append(reason)


def calls_in(graph: fx.Graph, root: nn.Module) -> list[Call]:
    return [call for node in graph.nodes if (call := recognize(node, root))]


def table_key(call: Call, sources: Mapping[fx.Node, str]) -> str:
    """The key of a call's table, or nothing if it is not a tensor of the model."""
    return call.table if isinstance(call.table, str) else sources.get(call.table, "")


def _identity(tensor: Tensor) -> Hashable:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return (tensor.data_ptr(), tensor.shape, tensor.stride()) if is_plain and tensor.data_ptr() else id(tensor)
