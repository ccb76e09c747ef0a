"""The rewrite of modules: torch.fx graphs, and ordinary models."""

from collections.abc import Mapping

from torch import Tensor, fx, nn

import sparseframe as sf
from sparseframe_quantization import tracing
from sparseframe_quantization.calls import describes, erase, renormalization
from sparseframe_quantization.layers import EMBEDDINGS, Table, swap
from sparseframe_quantization.survey import Found, Survey, calls_in, table_key

_TRACED_NOTE = "the model was traced by torch.fx in eval mode, so report.model is a new graph"


def survey(model: nn.Module) -> list[Found]:
    state = {key: item for key, item in model.state_dict(keep_vars=True).items() if isinstance(item, Tensor)}
    found, graph = Survey(state), model if isinstance(model, fx.GraphModule) else tracing.traced(model)
    found.add_layers(model)
    called = [""] if isinstance(graph, str) else [node.target for node in graph.graph.nodes if node.op == "call_module"]
    unseen = {module for name in called for module in model.get_submodule(name).modules()}
    if not isinstance(graph, str):
        found.add_graph(graph.graph, graph, _sources(graph))
    found.add_ties(model, unseen | {module for module in model.modules() if not tracing.is_a_holder(module)})
    if graph is model:
        found.add_nested_graphs(graph)
    for name, module in model.named_modules():
        if module in unseen and tracing.calls_a_lookup(module):
            why = graph if isinstance(graph, str) else "it has hooks, or is a layer"
            found.skip(f"{name}.forward".lstrip("."), f"its own lookups are not rewritten, for lack of a trace ({why})")
    return found.tables


def install(model: nn.Module, tables: Mapping[str, Table]) -> nn.Module:
    """An ordinary model becomes a graph only if it hands a table to a function. Otherwise its layers are swapped."""
    graph = tracing.copied(model) if isinstance(model, fx.GraphModule) else tracing.traced(model)
    bare = [key for key in tables if not _is_a_layers(model, key)]
    if isinstance(graph, str) and bare:
        raise sf.ConfigError(f"{bare[0]} is no embedding's weight, and the model cannot be traced ({graph})")
    sources = {} if isinstance(graph, str) else {node: key for node, key in _sources(graph).items() if key in tables}
    is_handed_on = any(not describes(user) for node in sources for user in node.users)
    if isinstance(graph, str) or not (bare or is_handed_on or isinstance(model, fx.GraphModule)):
        _put_in(model, tables)
        return model
    for table in set() if isinstance(model, fx.GraphModule) else set(tables.values()):
        table.notes.append(_TRACED_NOTE)
    _rewrite(graph, tables, sources)
    return graph


def _rewrite(root: fx.GraphModule, tables: Mapping[str, Table], sources: Mapping[fx.Node, str]) -> None:
    graph, calls = root.graph, calls_in(root.graph, root)
    _put_in(root, tables)
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for name in *dict(root.named_children()), *root._parameters, *root._buffers:
            graph.create_node("get_attr", name)  # a copy of a graph keeps only what it names
        modules = {table: graph.get_attr(f"{key}_quantized") for key, table in tables.items()}
        operands = {
            table: (
                graph.get_attr(f"{module.target}.rows"),
                None if table.mapping is None else graph.get_attr(f"{module.target}.mapping"),
                graph.call_function(getattr, (module, "dtype")),
            )
            for table, module in modules.items()
        }
    for call in calls:
        if (key := table_key(call, sources)) in tables:
            call.rewrite(tables[key], *operands[tables[key]])
    for node, key in sources.items():
        for user in filter(describes, list(node.users)):
            with graph.inserting_before(user):
                user.replace_input_with(node, graph.call_method("view", (modules[tables[key]],)))
        if not all(map(renormalization, node.users)):
            raise sf.ConfigError(f"the model uses {key} for more than lookups, so it needs it in float")
        erase(node)
    graph.lint()
    root.recompile()


def _put_in(model: nn.Module, tables: Mapping[str, Table]) -> None:
    for key, table in tables.items():
        path, _, name = key.rpartition(".")
        owner = model.get_submodule(path)
        if _is_a_layers(model, key):
            swap(owner, table)
            continue
        if isinstance(owner, nn.ParameterList | nn.ParameterDict):  # which would look for the missing member
            owner.__class__ = nn.Module  # type: ignore[assignment]
        owner._parameters.pop(name, None)
        owner._buffers.pop(name, None)
        owner._modules[f"{name}_quantized"] = table


def _is_a_layers(model: nn.Module, key: str) -> bool:
    path, _, name = key.rpartition(".")
    return name == "weight" and isinstance(model.get_submodule(path), EMBEDDINGS)


def _sources(graph: fx.GraphModule) -> dict[fx.Node, str]:
    return {node: node.target for node in graph.graph.nodes if node.op == "get_attr"}
