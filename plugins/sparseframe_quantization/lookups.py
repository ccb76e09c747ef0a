"""Recognizes the lookups in a graph, however they are spelled, and turns them into calls of our operators."""

import inspect
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import fx, nn
from torch.nn import functional

from sparseframe_quantization import operators, torch_private
from sparseframe_quantization.bags import MODES
from sparseframe_quantization.layers import EMBEDDINGS, Table
from sparseframe_quantization.packing import Norm

_aten = torch.ops.aten
_ROWS = {"weight": None, "indices": None, "padding_idx": -1, "scale_grad_by_freq": False, "sparse": False}
_BAGS = {"weight": None, "indices": None, "offsets": None, "scale_grad_by_freq": False, "mode": 0, "sparse": False}
_BAGS |= {"per_sample_weights": None, "include_last_offset": False, "padding_idx": None}
_SETTINGS = "mode", "sparse", "max_norm", "norm_type", "include_last_offset", "padding_idx"


@attrs.frozen(eq=False)
class Lookup:
    """A call that reads rows. Its `arguments` come from `bind`, and their "weight" is a node or a layer's key.

    `results` are the nodes that stand for its output: itself, or the items that are taken from its tuple.
    """

    node: fx.Node
    arguments: dict[str, Any]
    results: list[fx.Node]

    def key(self, sources: Mapping[fx.Node, str]) -> str:
        """Return the key of its table, which is empty if that is not a tensor of the model."""
        weight = self.arguments["weight"]
        return weight if isinstance(weight, str) else sources.get(weight, "")

    @property
    def norm(self) -> Norm:
        for step in map(renormalization, getattr(self.arguments["weight"], "users", ())):
            if step is not None and step.args[1] is self.arguments["indices"]:
                return norm_of(*step.args[2:])
        return norm_of(self.arguments.get("max_norm"), self.arguments.get("norm_type"))

    @property
    def skip_reason(self) -> str | None:
        for name in "mode", "max_norm", "norm_type":
            if isinstance(self.arguments.get(name), fx.Node):
                return f"its {name} is only known when the graph runs"
        others = [] if self.results == [self.node] else [user for user in self.node.users if user not in self.results]
        if any(user.target is not operator.getitem or user.users for user in others):
            return "the graph uses the float operator's other results"
        return None

    def rewrite(self, table: Table, rows: fx.Node, mapping: fx.Node | None, dtype: Any) -> None:
        """Change the results in place, so that they keep their names and shapes. `sparse` is never passed on."""
        given = self.arguments
        settings: tuple[Any, ...] = (mapping is not None, mapping)
        if "mode" in given:
            mode = MODES.index(given["mode"]) if isinstance(given["mode"], str) else given["mode"]
            settings = given["offsets"], False, mode, mapping is not None, given["per_sample_weights"], mapping
            settings += given["include_last_offset"], given["padding_idx"]
        for result in self.results:
            result.op = "call_function"
            result.target = operators.embedding_bag if "mode" in given else operators.embedding
            result.args = (rows, given["indices"], *settings, table.bits, table.shape[1], dtype)
            result.kwargs = {}
        if self.results != [self.node]:
            erase(self.node)


def find(graph: fx.Graph, root: nn.Module) -> list[Lookup]:
    """List the lookups in a graph, whose layers belong to `root`."""
    found = []
    for node in graph.nodes:
        if node.op == "call_module":
            layer = root.get_submodule(node.target)
            if type(layer) in EMBEDDINGS and not torch_private.forward_hooks(layer):
                settings = {name: getattr(layer, name) for name in _SETTINGS if hasattr(layer, name)}
                arguments = _bind_signature(layer.forward, node.args, node.kwargs) | settings
                found.append(Lookup(node, arguments | {"weight": f"{node.target}.weight"}, [node]))
        elif given := bind(node.target, node.args, node.kwargs):
            returns_tuple = "mode" in given and node.target is not functional.embedding_bag
            firsts = (user for user in node.users if user.target is operator.getitem and user.args[1] == 0)
            found.append(Lookup(node, given, list(firsts) if returns_tuple else [node]))
    return found


def bind(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
    """Name a call's arguments as the aten operator does, or return None if it is no lookup. Only bags have a mode."""
    function = getattr(function, "overloadpacket", function)
    if function in (functional.embedding, functional.embedding_bag):
        return _bind_signature(function, args, kwargs)
    is_public_bag = function in (_aten.embedding_bag, torch.embedding_bag)
    is_bag = is_public_bag or torch_private.is_internal_bag(function)
    if not is_bag and function not in (_aten.embedding, torch.embedding):
        return None
    defaults = _BAGS if is_bag else _ROWS
    given = defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)
    if not is_public_bag and given["padding_idx"] == -1:  # these operators take -1 for no padding
        given["padding_idx"] = None
    return given


def renormalization(node: fx.Node) -> fx.Node | None:
    """Return the call with which an exported graph applies max_norm, if this user of a table leads only to that."""
    if node.target is _aten.detach.default and len(node.users) == 1:
        node = next(iter(node.users))
    return node if node.target is _aten.embedding_renorm_.default and not node.users else None


def reads_metadata(node: fx.Node) -> bool:
    """Say whether the node reads only the shape, dtype or device of its input."""
    if node.target is getattr:
        return node.args[1] in ("shape", "ndim", "dtype", "device")
    return node.op == "call_method" and node.target in ("size", "dim", "numel")


def norm_of(max_norm: Any, norm_type: Any) -> Norm:
    return None if max_norm is None else (max_norm, norm_type)


def erase(node: fx.Node) -> None:
    """Remove a node, with all that still uses it."""
    for user in list(node.users):
        erase(user)
    node.graph.erase_node(node)


def _bind_signature(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments, indices=bound.arguments["input"])
