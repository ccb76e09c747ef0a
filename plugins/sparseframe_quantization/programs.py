"""The rewrite of torch.export programs, whose tensors are inputs of the graph that a signature names."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument

from sparseframe_quantization.calls import erase
from sparseframe_quantization.layers import Table
from sparseframe_quantization.survey import Found, Survey, calls_in, table_key

_STATE = InputKind.PARAMETER, InputKind.BUFFER


def survey(program: ExportedProgram) -> list[Found]:
    found, sources = Survey(program.state_dict), _sources(program.graph, program.graph_signature.input_specs)
    found.add_graph(program.graph, program.graph_module, sources)
    found.add_nested_graphs(program.graph_module)
    return found.tables


def install(program: ExportedProgram, tables: Mapping[str, Table]) -> ExportedProgram:
    """A new program, with the same dynamic shapes, that shares all other tensors."""
    module, signature = copy.deepcopy(program.graph_module), copy.deepcopy(program.graph_signature)
    graph, specs = module.graph, signature.input_specs
    for node, original in zip(graph.nodes, program.graph.nodes, strict=True):
        node.name = original.name  # copying renames those that shadow Python's own names
    sources = {node: key for node, key in _sources(graph, specs).items() if key in tables}
    state = {key: tensor for key, tensor in program.state_dict.items() if key not in tables}
    place = max(k for k, spec in enumerate(specs) if spec.kind in _STATE) + 1
    last, fakes = graph.find_nodes(op="placeholder")[place - 1], next(iter(sources)).meta["val"].fake_mode

    def buffer(key: str, name: str) -> Any:
        if (tensor := getattr(tables[key], name)) is None:
            return None
        with graph.inserting_after(last):
            node = graph.placeholder(f"b_{key}_quantized_{name}".replace(".", "_"))
        node.target, node.meta["val"] = node.name, fakes.from_tensor(tensor, static_shapes=True)
        state[target := f"{key}_quantized.{name}"] = tensor
        specs.insert(place, InputSpec(InputKind.BUFFER, TensorArgument(node.name), target, persistent=True))
        return node

    firsts = {table: key for key, table in reversed([*tables.items()])}
    nodes = {table: (buffer(key, "rows"), buffer(key, "mapping"), table.dtype) for table, key in firsts.items()}
    for call in calls_in(graph, module):
        if key := table_key(call, sources):
            call.rewrite(tables[key], *nodes[tables[key]])
    for node in sources:
        erase(node)
    specs[:] = [spec for spec in specs if not (spec.kind in _STATE and spec.target in tables)]
    module.recompile()
    return ExportedProgram(
        root=module,
        graph=graph,
        graph_signature=signature,
        state_dict=state,
        range_constraints=program.range_constraints,
        module_call_graph=list(program.module_call_graph),
        example_inputs=program.example_inputs,
        constants=dict(program.constants),
        verifiers=program.verifiers,
    )


def _sources(graph: fx.Graph, specs: list[InputSpec]) -> dict[fx.Node, str]:
    pairs = zip(graph.find_nodes(op="placeholder"), specs, strict=True)
    return {node: spec.target for node, spec in pairs if spec.target is not None}
