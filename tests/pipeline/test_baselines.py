"""Our dynamic quantization of a graph, against ONNX Runtime's own."""

from collections import Counter

import onnx
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import nn

from sparseframe.checkpoint.onnx import graph, writing
from sparseframe.model.batch import Batch
from sparseframe.pipeline.search import baselines


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(24, 40), nn.Linear(24, 40, bias=False), nn.Linear(40, 8)

    def forward(self, x):
        return self.down(self.gate(x).tanh() * self.up(x))


@pytest.mark.parametrize("shape", [(5, 24), (3, 5, 24)])
def test_the_graph_is_that_of_quantize_dynamic(tmp_path, shape):
    batch = Batch((torch.randn(shape),), {})
    plain, theirs, ours = (tmp_path / f"{name}.onnx" for name in ("plain", "theirs", "ours"))
    program = graph.traced(Gated(), batch, ["x"], ["output"])
    program.save(plain)
    baselines.quantize(program.model, 64)
    program.save(ours)
    shapeless = onnx.load(plain)
    del shapeless.graph.value_info[:]
    quantize_dynamic(shapeless, theirs, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True)

    operators = [Counter(node.op_type for node in onnx.load(path).graph.node) for path in (ours, theirs)]
    assert operators[0] == operators[1] and operators[0]["MatMulInteger"] == 3
    torch.testing.assert_close(*(list(writing.run(writing.session(path), ["x"], batch)) for path in (ours, theirs)))
