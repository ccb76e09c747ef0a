"""Exports to ONNX, as ONNX Runtime runs them on other shapes than they were traced on."""

import sys

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import sparseframe as sf
import tiny_models
from support import mlp

onnxruntime.disable_telemetry_events()


def run(folder, inputs):
    session = onnxruntime.InferenceSession(str(folder / "model.onnx"), providers=["CPUExecutionProvider"])
    found = session.run(None, {each.name: inputs[each.name].numpy() for each in session.get_inputs()})
    return {each.name: torch.from_numpy(array) for each, array in zip(session.get_outputs(), found, strict=True)}


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def graph_of(folder):
    model = onnx.load(folder / "model.onnx")
    onnx.checker.check_model(model)
    assert {node.domain for node in model.graph.node} == {""} and not model.functions
    assert b"site-packages" not in (folder / "model.onnx").read_bytes()
    return model.graph


class Mixed(nn.Module):
    """A layer of every kind."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(300, 128)
        self.bags = nn.EmbeddingBag(300, 128, mode="sum")
        self.layers = nn.Sequential(*(nn.Linear(128, 128, bias=bool(k % 2)) for k in range(6)))

    def forward(self, tokens):
        return self.layers(self.table(tokens) + self.bags(tokens)[:, None])


@torch.no_grad()
def test_every_kind_of_layer(tmp_path):
    model = Mixed().eval()
    tokens = torch.randint(300, (1, 7))
    sf.prune(model, "2:4")
    sf.sparsify_activations(model, 0.3, data=[tokens], include="layers.0")
    int8 = {"weights": "int8", "activations": "int8"}
    kinds = [{"layout": "nm"}, {"weights": "bfloat16"}, {"weights": "int8"}, int8, int8 | {"group_size": 32}]
    for k, settings in enumerate(kinds, 1):
        sf.compress(model, include=f"layers.{k}", **settings)
    sf.quantize(model, "embedding_bag", bits=4, include="table")
    sf.quantize(model, "embedding_bag", bits=8, include="bags")
    before = model(tokens)
    report = sf.export(model, tmp_path, format="onnx", example=tokens)
    graph = graph_of(tmp_path)
    in_bytes = [each for each in graph.initializer if each.data_type in (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)]
    assert sorted(tuple(each.dims) for each in in_bytes if each.dims) == [(128, 128)] * 3 + [(300, 128)] * 2
    assert [node.op_type for node in graph.node].count("MatMulInteger") == 1
    other = torch.randint(300, (5, 3))
    assert error(run(tmp_path, {"tokens": other})["output"], model(other)) < 0.01
    assert report.output_error < 0.01 and torch.equal(model(tokens), before)


@torch.no_grad()
def test_a_fused_embedder_with_padding(tmp_path, monkeypatch):
    monkeypatch.setattr("sparseframe.layers.fused.program.HAS_BFLOAT16", False)  # the graph attends in float32
    model = tiny_models.embedder(tmp_path / "source")
    sf.prune(model, "2:4")
    sf.compress(model, weights="int8", activations="int8")
    sf.export(model, tmp_path / "out")
    model.truncate_dim = 8
    sf.export(model, tmp_path / "out", format="onnx", example=["good film"])
    texts = tiny_models.texts(9)
    found = run(tmp_path / "out", model.preprocess(texts))["sentence_embedding"]
    assert error(found, model.encode(texts, convert_to_tensor=True)) < 0.01
    assert [size.dim_param for size in graph_of(tmp_path / "out").input[0].type.tensor_type.shape.dim] == [
        "batch",
        "sequence",
    ]
    assert not list(tmp_path.glob("out/**/*.safetensors")) and (tmp_path / "out/tokenizer.json").is_file()


@torch.no_grad()
def test_a_pipeline_exports(tmp_path):
    (tmp_path / "p.toml").write_text("""
        steps = [{ kind = "prune", pattern = "2:4" }, { kind = "compress", weights = "int8" }]
        output = { export = "out", export_format = "onnx" }
    """)
    model = sf.Pipeline.from_toml(tmp_path / "p.toml").run(mlp(), [torch.randn(4, 24)], measure=False).model
    x = torch.randn(9, 24)
    assert error(run(tmp_path / "out", {"input": x})["output"], model(x)) < 1e-5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("settings", [{"layout": "nm"}, {"weights": "int8"}])
def test_torchs_own_export_names_ours(tmp_path, dynamo, settings):
    model = nn.Sequential(nn.Linear(64, 64)).eval()
    sf.prune(model, "2:4")
    sf.compress(model, **settings)
    with pytest.raises(Exception, match=r'sparseframe\.export\(model, folder, format="onnx"'):
        torch.onnx.export(model, (torch.randn(2, 64),), tmp_path / "a.onnx", dynamo=dynamo, verbose=False)


def test_mistakes_leave_nothing(tmp_path, monkeypatch):
    for settings, message in [
        ({"format": "onxx"}, 'Did you mean "onnx"'),
        ({"example": torch.ones(2, 24)}, "example goes with"),
        ({"format": "onnx"}, "cannot be guessed"),
        ({"format": "onnx", "example": torch.ones(2, 5)}, "fails on a batch of shape"),
    ]:
        with pytest.raises(sf.ConfigError, match=message):
            sf.export(mlp(), tmp_path / "out", **settings)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(sf.ConfigError, match="pip install onnxscript"):
        sf.export(mlp(), tmp_path / "out", format="onnx")
    assert not (tmp_path / "out").exists()
