"""Recognizes the lookups in a graph, however they are spelt, and turns them into calls of our operators."""

import inspect
import operator
from typing import Any

import attrs
import torch
from torch import fx, nn
from torch.nn import functional

from sparseframe_quantization import operators
from sparseframe_quantization.layers import EMBEDDINGS, Table
from sparseframe_quantization.packing import Norm

_aten = torch.ops.aten
_ROWS = {"weight": None, "indices": None, "padding_idx": -1, "scale_grad_by_freq": False, "sparse": False}
_BAGS = {"weight": None, "indices": None, "offsets": None, "scale_grad_by_freq": False, "mode": 0, "sparse": False}
_BAGS |= {"per_sample_weights": None, "include_last_offset": False, "padding_idx": None}
_INNER_BAGS = {_aten._embedding_bag, _aten._embedding_bag_forward_only, torch._embedding_bag}  # -1 is no padding
_SETTINGS = "mode", "sparse", "max_norm", "norm_type", "include_last_offset", "padding_idx"


@attrs.frozen(kw_only=True, eq=False)
class Call:
    """A lookup in `table`, a node or a layer's key. `arguments` go by the aten operator's names, and max_norm's.

    `results` are the nodes that stand for its output: itself, or the items that are taken from its tuple.
    """

    node: fx.Node
    table: Any
    arguments: dict[str, Any]
    results: list[fx.Node]

    @property
    def norm(self) -> Norm:
        for step in map(renormalization, getattr(self.table, "users", ())):
            if step is not None and step.args[1] is self.arguments["indices"]:
                return norm_of(*step.args[2:])
        return norm_of(self.arguments.get("max_norm"), self.arguments.get("norm_type"))

    @property
    def obstacle(self) -> str | None:
        if varying := [
            key for key in ("mode", "max_norm", "norm_type") if isinstance(self.arguments.get(key), fx.Node)
        ]:
            return f"its {varying[0]} is only known when the graph runs"
        others = [] if self.results == [self.node] else [user for user in self.node.users if user not in self.results]
        if any(user.target is not operator.getitem or user.users for user in others):
            return "the graph uses the float operator's other results"
        return None

    def rewrite(self, table: Table, rows: fx.Node, mapping: fx.Node | None, dtype: Any) -> None:
        """The results are changed in place, so they keep their names and shapes. `sparse` is never passed on."""
        given, pruned = self.arguments, mapping is not None
        target, arguments = operators.embedding, (rows, given["indices"], pruned, mapping)
        if "mode" in given:
            mode = operators.MODES.index(given["mode"]) if isinstance(given["mode"], str) else given["mode"]
            target, arguments = operators.embedding_bag, (  # type: ignore[assignment]
                *(rows, given["indices"], given["offsets"], False, mode, pruned, given["per_sample_weights"]),
                *(mapping, given["include_last_offset"], given["padding_idx"]),
            )  # fmt: skip
        for result in self.results:
            result.op, result.target = "call_function", target
            result.args, result.kwargs = (*arguments, table.bits, table.shape[1], dtype), {}
        if self.results != [self.node]:
            erase(self.node)


def recognize(node: fx.Node, root: nn.Module) -> Call | None:
    target: Any = getattr(node.target, "overloadpacket", node.target)
    if node.op == "call_module":
        layer = root.get_submodule(target)
        if type(layer) not in EMBEDDINGS or layer._forward_hooks or layer._forward_pre_hooks:
            return None
        given = _bound(layer.forward, node) | {key: getattr(layer, key) for key in _SETTINGS if hasattr(layer, key)}
        return Call(node=node, table=f"{target}.weight", arguments=given, results=[node])
    if node.op != "call_function":
        return None
    if target in (functional.embedding, functional.embedding_bag):
        given, results = _bound(target, node), [node]
    elif target in (_aten.embedding, torch.embedding):
        given, results = _ROWS | dict(zip(_ROWS, node.args, strict=False)) | node.kwargs, [node]
    elif target in (_aten.embedding_bag, torch.embedding_bag, *_INNER_BAGS):
        given = _BAGS | dict(zip(_BAGS, node.args, strict=False)) | node.kwargs
        given |= {"padding_idx": None} if target in _INNER_BAGS and given["padding_idx"] == -1 else {}
        results = [user for user in node.users if user.target is operator.getitem and user.args[1] == 0]
    else:
        return None
    return Call(node=node, table=given["weight"], arguments=given, results=results)


def renormalization(node: fx.Node) -> fx.Node | None:
    """The call with which an exported graph applies max_norm, if that is all that this user of a table leads to."""
    if node.target is _aten.detach.default and len(node.users) == 1:
        node = next(iter(node.users))
    return node if node.target is _aten.embedding_renorm_.default and not node.users else None


def describes(node: fx.Node) -> bool:
    """Whether the node reads only the shape, dtype or device of its input."""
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


def _bound(function: Any, node: fx.Node) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    return dict(bound.arguments, indices=bound.arguments["input"])
