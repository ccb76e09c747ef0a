"""Finds a model's tables, how they are used, and what stands in the way of quantizing them."""

from collections import defaultdict
from collections.abc import Container, Hashable, Mapping

import attrs
import torch
from torch import Tensor, fx, nn

import sparseframe as sf
from sparseframe_quantization import lookups, operators
from sparseframe_quantization.layers import EMBEDDINGS
from sparseframe_quantization.packing import Norm

_FLOATS = torch.float32, torch.float16, torch.bfloat16, torch.float64


@attrs.define(eq=False)
class Candidate:
    """A table that may be quantized. `norms` are those that its uses ask for."""

    weight: Tensor | None = None
    problems: list[str] = attrs.Factory(list)
    norms: set[Norm] = attrs.Factory(set)
    is_sparse: bool = False

    @property
    def skip_reason(self) -> str | None:
        weight = self.weight
        if self.problems or weight is None:
            return self.problems[0]
        if nn.parameter.is_lazy(weight) or weight.is_meta:
            return "its weight has no values yet"
        if not _is_plain(weight) or weight.dtype not in _FLOATS:
            return "its weight is not an ordinary dense float tensor"
        if weight.dim() != 2 or not weight.numel():
            return f"its weight has the shape {list(weight.shape)}"
        return "its uses have different max_norm" if len(self.norms) > 1 else None


class Candidates(dict[tuple[str, ...], Candidate]):
    """A model's tables, each under all of its keys in `state`. The methods add what its modules and its graph show."""

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        self._state = state
        self._keys = defaultdict[Hashable, list[str]](list)
        for key, tensor in state.items():
            self._keys[_identity(tensor)].append(key)

    def add_graph(self, graph: fx.Graph, root: nn.Module, sources: Mapping[fx.Node, str]) -> None:
        """`sources` has the key of each node that stands for a tensor of the model."""
        reads = {}  # the table that each lookup reads
        for lookup in lookups.find(graph, root):
            reads[lookup.node] = lookup.arguments["weight"]
            key = lookup.key(sources)
            if key not in self._state:
                self.skip(key or lookup.node.name, "its table is an input, is computed, or is not part of the state")
                continue
            table = self._add_use(key, lookup.norm, lookup.arguments["sparse"] is True)
            table.problems += filter(None, [lookup.skip_reason])
        for node in graph.nodes:
            if node.target in (operators.embedding, operators.embedding_bag):
                self.skip(sources.get(node.args[0], node.name).removesuffix("_quantized.rows"), "already quantized")
        for node, key in sources.items():
            if key in self._state and self._aliases(key) in self:
                table = self[self._aliases(key)]
                for user in node.users:
                    if step := lookups.renormalization(user):
                        table.norms.add(lookups.norm_of(*step.args[2:]))
                    elif not lookups.reads_metadata(user) and reads.get(user) is not node:
                        table.problems.append(f"it is tied to another use in the graph, {user.name}")

    def add_layers(self, model: nn.Module) -> None:
        for path, module in model.named_modules(remove_duplicate=False):
            key = f"{path}.weight" if path else "weight"
            if isinstance(module, sf.QuantizedWeight):
                self.skip(path.removesuffix("_quantized"), "already quantized")
            elif isinstance(module, EMBEDDINGS) and not hasattr(module, "weight_quantized"):
                if key not in self._state:
                    self.skip(key, "its weight is computed by a parametrization or a hook; remove that first")
                    continue
                table = self._add_use(key, lookups.norm_of(module.max_norm, module.norm_type), module.sparse)
                if "forward" in vars(module):
                    table.problems.append("its forward has been replaced")

    def add_nested_graphs(self, root: fx.GraphModule) -> None:
        for path, module in root.named_modules():
            for lookup in lookups.find(module.graph, module) if path and isinstance(module, fx.GraphModule) else ():
                if isinstance(lookup.arguments["weight"], fx.Node):
                    self.skip(f"{path}.{lookup.node.name}", "it is in a nested graph, as of cond, no_grad or autocast")

    def add_ties(self, model: nn.Module, opaque: Container[nn.Module]) -> None:
        """The `opaque` modules run code that no graph shows, so they need their float tensors."""
        for keys, table in self.items():
            for key in keys if table.weight is not None else ():
                owner = model.get_submodule(key.rpartition(".")[0])
                if owner in opaque and not is_layer_weight(model, key):
                    table.problems.append(f"it is tied to {key.removesuffix('.weight')}, which needs it in float")

    def skip(self, name: str, reason: str) -> None:
        self.setdefault((name,), Candidate()).problems.append(reason)

    def _aliases(self, key: str) -> tuple[str, ...]:
        return tuple(self._keys[_identity(self._state[key])])

    def _add_use(self, key: str, norm: Norm, is_sparse: bool) -> Candidate:
        table = self.setdefault(self._aliases(key), Candidate(self._state[key]))
        table.norms.add(norm)
        table.is_sparse |= is_sparse
        return table


def is_layer_weight(model: nn.Module, key: str) -> bool:
    """Say whether `key` names the weight of an nn.Embedding or an nn.EmbeddingBag."""
    path, _, name = key.rpartition(".")
    return name == "weight" and isinstance(model.get_submodule(path), EMBEDDINGS)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided


def _identity(tensor: Tensor) -> Hashable:
    return (tensor.data_ptr(), tensor.shape, tensor.stride()) if _is_plain(tensor) and tensor.data_ptr() else id(tensor)
