"""The dense model in the int8 that users would run otherwise."""

import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from sparseframe.checkpoint.onnx import examples, graph, writing
from sparseframe.host.extras import require
from sparseframe.model.batch import Batch

_PURPOSE = "timing ONNX Runtime"


def onnx_runtime(dense: nn.Module, batch: Batch) -> Callable[[], object]:
    """One call on that batch, with dynamic quantization, or static if most weights are convolutions'.

    It raises if the model does not export.
    """
    from sparseframe.kernels.processor import HAS_VNNI, IS_ARM

    has_eight_bits = HAS_VNNI or IS_ARM  # or its products saturate
    writing.require_libraries()
    traced = examples.traced_batch(dense, batch, None)
    inputs = graph.input_names(dense, traced)
    given = Batch(batch.args, {key: batch.kwargs.get(key, value) for key, value in traced.kwargs.items()})
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        program = graph.traced(graph.portable(dense, []), traced.mapped(writing.as_fed), inputs, ["output"])
        is_static = 2 * sum(each.numel() for each in dense.parameters() if each.dim() == 4) > sum(
            map(torch.numel, dense.parameters())
        )
        if not is_static:
            quantize(program.model, 127 if has_eight_bits else 64)
        program.save(path, external_data=not is_static)
        del program
        if is_static:
            _quantize_statically(path, dict(zip(inputs, given.tensors, strict=True)), has_eight_bits=has_eight_bits)
        session = writing.session(path)
    first = next(iter(graph.results(dense, given.run(dense)).values()))
    found = next(iter(writing.run(session, inputs, given)))
    if not torch.cosine_similarity(first.flatten().float(), found.flatten(), 0) > 0.8:
        raise ValueError("its outputs are far from the model's")
    return lambda: list(writing.run(session, inputs, given))


def _quantize_statically(path: Path, tensors: dict[str, torch.Tensor], *, has_eight_bits: bool) -> None:
    """Its dynamic convolutions are slower than float ones."""
    quantization = require("onnxruntime.quantization", _PURPOSE)
    batches = iter([{name: writing.as_fed(tensor).numpy() for name, tensor in tensors.items()}])
    quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
    quantization.quantize_static(
        path,
        path,
        types.SimpleNamespace(get_next=lambda: next(batches, None)),
        quantization.QuantFormat.QOperator,
        per_channel=True,
        reduce_range=not has_eight_bits,
        activation_type=quantization.QuantType.QUInt8,
    )


def quantize(model: Any, largest_code: int) -> None:
    """Into the graph that ONNX Runtime's `quantize_dynamic` makes, which would hold three copies of the model."""
    ir = require("onnx_ir", _PURPOSE)
    passes = require("onnx_ir.passes.common", _PURPOSE)
    for node in list(model.graph):
        if (weight := _weight(node)) is not None:
            tape = ir.tape.Tape()
            output = _in_integers(tape, node, weight, largest_code)
            for value in tape.initializers:
                model.graph.register_initializer(value)
            ir.convenience.replace_nodes_and_values(model.graph, node, [node], tape.nodes, node.outputs, [output])
    for each in passes.RemoveUnusedNodesPass, passes.CommonSubexpressionEliminationPass:
        each()(model)


def _weight(node: Any) -> np.ndarray | None:
    """(inputs, outputs), if the node is a linear layer."""
    if node.op_type not in ("MatMul", "Gemm") or node.inputs[1].const_value is None:
        return None
    weight = node.inputs[1].const_value.numpy()
    options = node.attributes
    is_plain = options.get_float("alpha", 1) == options.get_float("beta", 1) == 1 and not options.get_int("transA", 0)
    if not is_plain or weight.ndim != 2 or weight.dtype != np.float32:
        return None
    return np.asarray(weight.T if options.get_int("transB", 0) else weight)


def _in_integers(tape: Any, node: Any, weight: np.ndarray, largest_code: int) -> Any:
    ir = require("onnx_ir", _PURPOSE)
    scales = np.abs(weight).max(0).clip(1e-30) / largest_code
    arrays = {"codes": np.rint(weight / scales).astype(np.int8, order="C"), "scales": scales}
    arrays["zeros"] = np.zeros_like(scales, np.int8)
    codes, scales, zeros = (tape.initializer(ir.tensor(v), f"{node.outputs[0].name}.{k}") for k, v in arrays.items())
    x, scale, zero = tape.op_multi_out("DynamicQuantizeLinear", node.inputs[:1], num_outputs=3)
    sums = tape.op("Cast", [tape.op("MatMulInteger", [x, codes, zero, zeros])], {"to": int(ir.DataType.FLOAT)})
    output = tape.op("Mul", [sums, tape.op("Mul", [scale, scales])])
    return tape.op("Add", [output, node.inputs[2]]) if any(node.inputs[2:]) else output
