"""The dense model in the int8 that users would run otherwise."""

import logging
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from sparseframe.checkpoint.onnx import examples, graph, writing
from sparseframe.host.extras import require
from sparseframe.model.batch import Batch


def onnx_runtime(dense: nn.Module, batch: Batch) -> Callable[[], object]:
    """One call on that batch, after ONNX Runtime's own dynamic quantization. It raises if the model does not export."""
    from sparseframe.kernels.processor import HAS_VNNI

    writing.require_libraries()
    quantization = require("onnxruntime.quantization", "timing ONNX Runtime")
    traced = examples.traced_batch(dense, batch, None)
    inputs = graph.input_names(dense, traced)
    given = Batch(batch.args, {key: batch.kwargs.get(key, value) for key, value in traced.kwargs.items()})
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        program = graph.traced(graph.portable(dense, []), traced.mapped(writing.as_fed), inputs, ["output"])
        for node in program.model.graph:  # the quantizer transposes some weights, and would trip over their old shapes
            for value in node.outputs:
                value.shape = value.shape if value.is_graph_output() else None
        program.save(path, external_data=True)
        del program
        level = logging.root.manager.disable
        logging.disable(logging.WARNING)
        try:
            quantization.quantize_dynamic(
                path,
                path.with_stem("int8"),
                op_types_to_quantize=["MatMul"],
                per_channel=True,
                reduce_range=not HAS_VNNI,  # or its products saturate
                use_external_data_format=True,
                extra_options={"DefaultTensorType": 1},
            )
        finally:
            logging.disable(level)
        session = writing.session(path.with_stem("int8"))
    first = next(iter(graph.results(dense, given.run(dense)).values()))
    found = next(iter(writing.run(session, inputs, given)))
    if not torch.cosine_similarity(first.flatten().float(), found.flatten(), 0) > 0.8:
        raise ValueError("its outputs are far from the model's")
    return lambda: list(writing.run(session, inputs, given))
