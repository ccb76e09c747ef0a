"""The rewrite of modules: torch.fx graphs, and ordinary models."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor, fx, nn

import sparseframe as sf
from sparseframe_quantization.calls import erase, renormalization
from sparseframe_quantization.layers import EMBEDDINGS, Table, quantized
from sparseframe_quantization.survey import Found, Survey, calls_in, table_key

_TRACED_NOTE = "the model was traced in eval mode, so report.model is a new graph"


def survey(model: nn.Module) -> list[Found]:
    state = {key: item for key, item in model.state_dict(keep_vars=True).items() if isinstance(item, Tensor)}
    found, graph = Survey(state), model if isinstance(model, fx.GraphModule) else _traced(model)
    found.add_layers(model)
    if graph is None:
        found.add_ties(model, [""])
    else:
        found.add_graph(graph.graph, graph, _sources(graph))
        found.add_ties(model, [node.target for node in graph.graph.nodes if node.op == "call_module"])
    if graph is model:
        found.add_nested_graphs(graph)
    return found.tables


def install(model: nn.Module, tables: Mapping[str, Table]) -> nn.Module:
    """An ordinary model becomes a graph only if it hands a table to a function. Otherwise its layers are swapped."""
    graph = _copied(model) if isinstance(model, fx.GraphModule) else _traced(model)
    sources = {} if graph is None else {node: key for node, key in _sources(graph).items() if key in tables}
    if graph is None or not (sources or isinstance(model, fx.GraphModule)):
        if others := [key for key in tables if not _is_a_layers(model, key)]:
            raise sf.ConfigError(f"{others[0]} is no embedding's weight, and no trace of the model shows its use")
        return _swapped(model, tables)

    calls, nodes = calls_in(graph.graph, graph), dict[Table, tuple[fx.Node, fx.Node | None]]()
    _swapped(graph, tables)
    with graph.graph.inserting_before(next(node for node in graph.graph.nodes if node.op != "placeholder")):
        for key, table in tables.items():
            graph.graph.get_attr(name := f"{key}_quantized")  # a copy of a graph keeps only the modules that it names
            if table not in nodes:
                mapping = None if table.mapping is None else graph.graph.get_attr(f"{name}.mapping")
                nodes[table] = graph.graph.get_attr(f"{name}.rows"), mapping
                table.notes += [] if isinstance(model, fx.GraphModule) else [_TRACED_NOTE]
    for call in calls:
        if (key := table_key(call, sources)) in tables:
            call.rewrite(tables[key], *nodes[tables[key]])
    for node, key in sources.items():
        if not all(map(renormalization, node.users)):
            raise sf.ConfigError(f"the model uses {key} for more than lookups, so it needs it in float")
        erase(node)
    graph.graph.lint()
    graph.recompile()
    return graph


def _swapped(model: nn.Module, tables: Mapping[str, Table]) -> nn.Module:
    new: dict[Any, nn.Module] = {}
    for key, table in tables.items():
        path, _, name = key.rpartition(".")
        owner = model.get_submodule(path)
        if _is_a_layers(model, key):
            new[owner] = quantized(owner, table)
        else:
            owner._parameters.pop(name, None)
            owner._buffers.pop(name, None)
            owner._modules[f"{name}_quantized"] = table
    for parent in list(model.modules()):
        parent._modules.update({name: new[child] for name, child in parent._modules.items() if child in new})
    return new.get(model, model)


def _is_a_layers(model: nn.Module, key: str) -> bool:
    path, _, name = key.rpartition(".")
    return name == "weight" and isinstance(model.get_submodule(path), EMBEDDINGS)


def _sources(graph: fx.GraphModule) -> dict[fx.Node, str]:
    return {node: node.target for node in graph.graph.nodes if node.op == "get_attr"}


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        """Only code that may hand a table to a function is traced, so the rest need not be traceable."""
        return isinstance(module, EMBEDDINGS) or not any(map(_may_hold_a_table, module.modules()))


def _may_hold_a_table(module: nn.Module) -> bool:
    is_known = type(module).__module__.startswith(("torch.nn.", "sparseframe"))
    if is_known and not isinstance(module, (*EMBEDDINGS, nn.ParameterList, nn.ParameterDict)):
        return False
    return any(tensor.dim() == 2 for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)))


def _traced(model: nn.Module) -> fx.GraphModule | None:
    """A graph of a copy of the model, with the same state, or None if it cannot be traced."""
    if isinstance(model, EMBEDDINGS) or model._forward_hooks or model._forward_pre_hooks:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            twin = copy.deepcopy(model, _same_tensors(model)).eval()
            graph = fx.GraphModule(twin, _Tracer().trace(twin), type(model).__name__)
    except Exception:  # the model's own code fails on symbols in countless ways
        return None
    graph._non_persistent_buffers_set |= graph._buffers.keys() - twin._buffers.keys()
    return _with_state(graph, twin)


def _copied(graph: fx.GraphModule) -> fx.GraphModule:
    memo, holder = _same_tensors(graph), nn.Module()
    for name in "_modules", "_parameters", "_buffers", "_non_persistent_buffers_set":
        vars(holder)[name] = copy.deepcopy(vars(graph)[name], memo)
    return _with_state(copy.deepcopy(graph, memo), holder)


def _with_state(graph: fx.GraphModule, source: nn.Module) -> fx.GraphModule:
    """A new graph holds only what it uses. It needs all, under the same keys, to be saved and loaded."""
    for name in "_modules", "_parameters", "_buffers", "_non_persistent_buffers_set":
        vars(graph)[name].update(vars(source)[name])
    return graph


def _same_tensors(model: nn.Module) -> dict[int, Any]:
    """The memo with which deepcopy shares them."""
    return {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
