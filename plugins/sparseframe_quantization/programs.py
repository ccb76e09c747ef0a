"""The rewrite of torch.export programs, whose tensors are inputs of the graph that a signature names."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument

from sparseframe_quantization import lookups
from sparseframe_quantization.candidates import Candidates
from sparseframe_quantization.layers import Table

_STATE = InputKind.PARAMETER, InputKind.BUFFER


def find(program: ExportedProgram) -> Candidates:
    tables = Candidates(program.state_dict)
    tables.add_graph(program.graph, program.graph_module, _sources(program.graph, program.graph_signature.input_specs))
    tables.add_nested_graphs(program.graph_module)
    return tables


def install(program: ExportedProgram, tables: Mapping[str, Table]) -> ExportedProgram:
    """Return a new program, which has the same dynamic shapes and shares all other tensors."""
    module = copy.deepcopy(program.graph_module)
    signature = copy.deepcopy(program.graph_signature)
    graph = module.graph
    specs = signature.input_specs
    for node, original in zip(graph.nodes, program.graph.nodes, strict=True):
        node.name = original.name  # copying renames those that shadow Python's own names
    sources = {node: key for node, key in _sources(graph, specs).items() if key in tables}
    state = {key: tensor for key, tensor in program.state_dict.items() if key not in tables}
    last = max(k for k, spec in enumerate(specs) if spec.kind in _STATE)

    def add_buffer(target: str, tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        with graph.inserting_after(graph.find_nodes(op="placeholder")[last]):
            node = graph.placeholder(f"b_{target}".replace(".", "_"))
        node.target = node.name
        node.meta["val"] = next(iter(sources)).meta["val"].fake_mode.from_tensor(tensor, static_shapes=True)
        state[target] = tensor
        specs.insert(last + 1, InputSpec(InputKind.BUFFER, TensorArgument(node.name), target, persistent=True))
        return node

    prefixes = {table: f"{key}_quantized" for key, table in reversed([*tables.items()])}  # the first key wins
    buffers = {t: (add_buffer(f"{p}.rows", t.rows), add_buffer(f"{p}.mapping", t.mapping)) for t, p in prefixes.items()}
    for lookup in lookups.find(graph, module):
        if key := lookup.key(sources):
            lookup.rewrite(tables[key], *buffers[tables[key]], tables[key].dtype)
    for node in sources:
        lookups.erase(node)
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
