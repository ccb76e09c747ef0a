"""The rewrite of modules: torch.fx graphs, and ordinary models."""

import contextlib
from collections.abc import Mapping

from torch import Tensor, fx, nn

import sparseframe as sf
from sparseframe_quantization import lookups, tracing
from sparseframe_quantization.candidates import Candidates, is_layer_weight
from sparseframe_quantization.layers import Table, swap


def find(model: nn.Module) -> Candidates:
    tables = Candidates({key: t for key, t in model.state_dict(keep_vars=True).items() if isinstance(t, Tensor)})
    graph = model if isinstance(model, fx.GraphModule) else tracing.trace(model)
    tables.add_layers(model)
    leaves = [""]  # without a graph, the whole model is one
    if not isinstance(graph, str):
        tables.add_graph(graph.graph, graph, _sources(graph))
        leaves = [node.target for node in graph.graph.nodes if node.op == "call_module"]
    untraced = {module for name in leaves for module in model.get_submodule(name).modules()}
    tables.add_ties(model, untraced | {module for module in model.modules() if not tracing.may_lend_tensors(module)})
    if graph is model:
        tables.add_nested_graphs(graph)
    why = graph if isinstance(graph, str) else "it has hooks, or is a layer"
    note = f"its own lookups are not rewritten, for lack of a trace ({why})"
    for name, module in model.named_modules():
        if module in untraced and tracing.calls_a_lookup(module):
            tables.skip(f"{name}.forward".lstrip("."), note)
    return tables


def install(model: nn.Module, tables: Mapping[str, Table]) -> nn.Module:
    """An ordinary model becomes a graph only if it passes a table to a function. Otherwise its layers are swapped."""
    if isinstance(model, fx.GraphModule):
        return _rewrite(tracing.copy_graph(model), tables)
    graph = tracing.trace(model)
    bare = [key for key in tables if not is_layer_weight(model, key)]
    if not isinstance(graph, str):
        users = [user for node, key in _sources(graph).items() if key in tables for user in node.users]
        if bare or not all(map(lookups.reads_metadata, users)):
            for table in set(tables.values()):
                table.notes.append("the model was traced by torch.fx in eval mode, so report.model is a new graph")
            return _rewrite(graph, tables)
    elif bare:
        raise sf.ConfigError(f"{bare[0]} is no embedding's weight, and the model cannot be traced ({graph})")
    _replace_weights(model, tables)
    return model


def _rewrite(root: fx.GraphModule, tables: Mapping[str, Table]) -> fx.GraphModule:
    graph = root.graph
    sources = {node: key for node, key in _sources(root).items() if key in tables}
    found = [lookup for lookup in lookups.find(graph, root) if lookup.key(sources) in tables]
    _replace_weights(root, tables)
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        parameters = root.named_parameters(recurse=False, remove_duplicate=False)
        for name, _ in *root.named_children(), *parameters, *root.named_buffers(recurse=False, remove_duplicate=False):
            graph.create_node("get_attr", name)  # a copy of a graph keeps only what it names
        modules = {table: graph.get_attr(f"{key}_quantized") for key, table in tables.items()}
        operands = {}
        for table, module in modules.items():
            rows = graph.get_attr(f"{module.target}.rows")
            mapping = None if table.mapping is None else graph.get_attr(f"{module.target}.mapping")
            operands[table] = rows, mapping, graph.call_function(getattr, (module, "dtype"))
    for lookup in found:
        table = tables[lookup.key(sources)]
        lookup.rewrite(table, *operands[table])
    for node, key in sources.items():
        for user in filter(lookups.reads_metadata, list(node.users)):
            with graph.inserting_before(user):
                user.replace_input_with(node, graph.call_method("view", (modules[tables[key]],)))
        if not all(map(lookups.renormalization, node.users)):
            raise sf.ConfigError(f"the model uses {key} for more than lookups, so it needs it in float")
        lookups.erase(node)
    graph.lint()
    root.recompile()
    return root


def _replace_weights(model: nn.Module, tables: Mapping[str, Table]) -> None:
    for key, table in tables.items():
        path, _, name = key.rpartition(".")
        owner = model.get_submodule(path)
        with contextlib.suppress(AttributeError):  # it is gone if the owner is shared, or is already quantized
            delattr(owner, name)
        if is_layer_weight(model, key):
            swap(owner, table)
            continue
        if isinstance(owner, nn.ParameterList | nn.ParameterDict):  # which would look for the missing member
            owner.__class__ = nn.Module  # type: ignore[assignment]
        owner.add_module(f"{name}_quantized", table)


def _sources(graph: fx.GraphModule) -> dict[fx.Node, str]:
    return {node: node.target for node in graph.graph.nodes if node.op == "get_attr"}
