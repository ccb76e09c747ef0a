"""The dense int8 runtimes that a user would take in our place: `pip install ".[peers]"`.

A peer is a function from a thread count to a runner, which takes a batch and returns the model's first output.
"""

import copy
import functools
import os
import tempfile
import warnings
from pathlib import Path

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1"}  # read at import

import nncf
import onnx
import onnxruntime
import openvino
import torch
from onnxruntime import quantization
from onnxruntime.transformers import optimizer

from sparseframe.kernels.processor import HAS_VNNI


class Traceable(torch.nn.Module):
    """A copy with that attention, which takes the batch's tensors in order and returns only the first output."""

    def __init__(self, model, attention, batch):
        super().__init__()
        self.model = copy.deepcopy(model)
        if attention:
            self.model.set_attn_implementation(attention)
        self.names = list(batch)
        self.eval()

    def forward(self, *tensors):
        return self.model(**dict(zip(self.names, tensors, strict=True)))[0]


def _export(model, attention, batch, path):
    is_text = "input_ids" in batch
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Traceable(model, attention, batch),
            tuple(batch.values()),
            path,
            input_names=list(batch),
            dynamic_axes={name: {0: "sequences", 1: "positions"} if is_text else {0: "pictures"} for name in batch},
            opset_version=17,
            dynamo=False,
        )


def _fused_graph(model, batch, path):
    """The optimizer knows attention only in its eager form."""
    _export(model, "eager", batch, path)
    config = model.config
    kind = "bert" if "input_ids" in batch else "vit"
    graph = optimizer.optimize_model(str(path), kind, config.num_attention_heads, config.hidden_size, opt_level=0)
    counts = graph.get_fused_operator_statistics()
    attentions = counts["Attention"] + counts["MultiHeadAttention"]
    if attentions != config.num_hidden_layers:
        print(f"ONNX Runtime fused {attentions} of {config.num_hidden_layers} attentions.")
    graph.save_model_to_file(str(path))


def _onnx_runtime(model, batch):
    """Fused attention, GELU and norms, and dynamic int8."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        _fused_graph(model, batch, path)
        quantization.quantize_dynamic(
            path,
            path,
            op_types_to_quantize=["MatMul", "Attention"],
            per_channel=True,
            reduce_range=not HAS_VNNI,  # or its products saturate
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
        return _sessions(path.read_bytes())


class _Batches(quantization.CalibrationDataReader):
    def __init__(self, batch):
        self._left = [{name: tensor.numpy() for name, tensor in batch.items()}]

    def get_next(self):
        return self._left.pop() if self._left else None


def _static_onnx_runtime(model, batch):
    """Folded batch norms, and static int8 in ONNX Runtime's own operators, calibrated on `batch`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        _export(model, None, batch, path)
        quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
        quantization.quantize_static(
            path,
            path,
            _Batches(batch),
            quantization.QuantFormat.QOperator,
            per_channel=True,
            reduce_range=not HAS_VNNI,
            activation_type=quantization.QuantType.QUInt8,
        )
        return _sessions(path.read_bytes())


def _sessions(content):
    def on(threads):
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads
        settings.add_session_config_entry("session.force_spinning_stop", "1")  # which would slow the next contender
        session = onnxruntime.InferenceSession(content, settings, providers=["CPUExecutionProvider"])
        dtypes = {each.name: each.type[7:-1].replace("float", "float32") for each in session.get_inputs()}

        def run(batch):
            return session.run(None, {name: batch[name].numpy().astype(dtype) for name, dtype in dtypes.items()})[0]

        return run

    return on


def _open_vino(model, batch):
    """Static int8 by NNCF, calibrated on `batch`. What is not in int8 runs at the `precision`."""
    shapes = [[-1, -1] if tensor.dim() == 2 else [-1, *tensor.shape[1:]] for tensor in batch.values()]
    attention = "sdpa" if _has_attention(model) else None
    with warnings.catch_warnings(action="ignore"):
        graph = openvino.convert_model(
            Traceable(model, attention, batch), example_input=(*batch.values(),), input=shapes
        )
    for port, name in zip(graph.inputs, batch, strict=True):
        port.get_tensor().set_names({name})
    data = nncf.Dataset([{name: tensor.numpy() for name, tensor in batch.items()}])
    graph = nncf.quantize(graph, data, model_type=attention and nncf.ModelType.TRANSFORMER, subset_size=1)

    def on(precision, threads):
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": precision,
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,
        }
        request = openvino.Core().compile_model(graph, "CPU", settings).create_infer_request()
        return lambda batch: request.infer({name: t.numpy() for name, t in batch.items()}, share_inputs=True)[0]

    return on


def _has_attention(model):
    return hasattr(model.config, "num_attention_heads")


def prepared(model, batch):
    """The peers, by their names."""
    open_vino = _open_vino(model, batch)
    onnx_runtime = (_onnx_runtime if _has_attention(model) else _static_onnx_runtime)(model, batch)
    found = {"ONNX Runtime": onnx_runtime, "OpenVINO": functools.partial(open_vino, "f32")}
    if torch.cpu.get_capabilities().get("avx512_bf16"):
        found["OpenVINO with bfloat16"] = functools.partial(open_vino, "bf16")
    return found
