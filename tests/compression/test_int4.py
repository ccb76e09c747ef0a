"""Four-bit weights, the kernel for sparse inputs, and a table that reads its head."""

import copy
import json
import pickle

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn

import sparseframe as sf
import tiny_models
from sparseframe.layers.low_precision.linear import LowPrecisionLinear
from support import TESTS


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def compressed(model, **settings):
    sf.compress(model := copy.deepcopy(model), **{"weights": "int4"} | settings)
    return model


@pytest.mark.parametrize("group_size", [None, 16, 128])
def test_each_weight_becomes_the_nearest_of_sixteen_steps(group_size):
    dense = nn.Sequential(nn.Linear(203, 9))
    layer = compressed(dense, group_size=group_size)[0]
    pairs = zip(*((each.weight + 0).split(group_size or 32, 1) for each in (layer, dense[0])), strict=True)
    for found, exact in pairs:
        step = (exact.gather(1, exact.abs().argmax(1, keepdim=True)) / -8).bfloat16().float()
        distances = (exact[..., None] - step[..., None] * torch.arange(-8, 8)).abs()
        torch.testing.assert_close((found - exact).abs(), distances.amin(2))
    assert layer.precision == sf.Precision(weights="int4", group_size=group_size or 32)


@pytest.mark.parametrize("pattern", [None, "2:4"])
def test_compensation_lowers_the_error_on_other_data(pattern):
    dense = nn.Sequential(nn.Linear(160, 64))
    if pattern:
        sf.prune(dense, pattern)
    *data, other = torch.randn(9, 256, 160) @ (torch.randn(160, 160) * torch.logspace(0, -3, 160)[:, None])
    nearest, fitted = compressed(dense), compressed(dense, data=data)
    assert error(fitted(other), dense(other)) < 0.7 * error(nearest(other), dense(other))
    assert not fitted[0].weight[dense[0].weight == 0].any()


@pytest.mark.parametrize(
    ("pattern", "kernel", "bits"),
    [(None, "strips", 4.5), ("2:4", "picked", 3.5), (0.7, "strips", 2.7), (0.99, "strips", 1)],
)
def test_a_checkpoint_takes_its_bits_and_comes_back_exactly(pattern, kernel, bits, tmp_path):
    def fresh():
        return nn.Sequential(nn.Linear(511, 301), hf.Conv1D(7, 301))

    dense, x = fresh(), torch.randn(3, 511)
    if pattern:
        sf.prune(dense, pattern)
    model = compressed(dense)
    assert model[0].layout == kernel and isinstance(model[0], sf.SparseLinear) == (kernel == "picked")
    assert sf.save(model, tmp_path).weight_bytes < bits / 8 * 512 * 308 + 4000
    assert torch.equal(sf.load(tmp_path, fresh())(x), model(x))
    sf.export(model, tmp_path / "plain")
    (plain := fresh()).load_state_dict(load_file(tmp_path / "plain/model.safetensors"))
    assert error(model(x), plain(x)) < 1e-4 and error(model(x), dense(x)) < 0.15


def test_graphs_gradients_other_dtypes_and_the_plain_path(monkeypatch):
    model, x = compressed(nn.Sequential(nn.Linear(70, 40))), torch.randn(4, 70)
    wanted, weight = model(x), model[0].weight + 0
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), wanted)
    with torch.enable_grad():
        model(x.requires_grad_()).sum().backward()
    torch.testing.assert_close(x.grad, weight.sum(0).expand(4, -1))
    assert error(copy.deepcopy(model).half()(x.half()).float(), wanted) < 2e-3
    assert torch.equal(copy.deepcopy(model).half().float()[0].weight + 0, weight)
    monkeypatch.setenv("SPARSEFRAME_KERNELS", "torch")
    assert error(copy.deepcopy(model)(x), wanted) < 1e-4


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("is_sparsified_first", [True, False])
def test_wide_layers_skip_their_sparse_inputs(weights, is_sparsified_first, tmp_path):
    def fresh():
        return nn.Sequential(nn.Linear(64, 4096), nn.Linear(4096, 8))

    model, x = fresh(), torch.randn(6, 64)
    if not is_sparsified_first:
        sf.compress(model, weights=weights)
    sf.sparsify_activations(model, 0.6, data=[torch.randn(512, 64)], include=["0", "1"])
    report = sf.compress(model, weights=weights if is_sparsified_first else None)
    assert [layer.layout == "columns" for layer in model] == [True, False]
    assert "saves no time" in report.layers[1].note and not report.layers[0].note
    for rows in x[:1], x[:3], x:
        assert error(model[0](rows), model[0].to_dense()(rows)) < 1e-4
    sf.save(model, tmp_path)
    assert torch.equal(sf.load(tmp_path, fresh())(x), model(x))


def tied(kind=hf.LlamaForCausalLM):
    size = {"vocab_size": 1000, "intermediate_size": 32, "num_key_value_heads": 2, "tie_word_embeddings": True}
    return kind(kind.config_class(**tiny_models.SIZE | size)).eval()


@pytest.mark.parametrize("weights", ["bfloat16", "int8", "int4"])
@pytest.mark.parametrize("kind", [hf.LlamaForCausalLM, hf.GemmaForCausalLM])
def test_a_tied_head_and_its_table_are_stored_once(kind, weights, tmp_path):
    dense, tokens = tied(kind), torch.randint(1000, (2, 5))
    model = compressed(dense, weights=weights)
    table, wanted = model.get_input_embeddings(), model(tokens).logits
    dense.get_input_embeddings().weight.copy_(model.lm_head.weight)
    assert torch.equal(table(tokens), dense.get_input_embeddings()(tokens)) and not table.state_dict()
    assert isinstance(table, type(dense.get_input_embeddings()))
    assert [layer.note for layer in sf.quantize(model).layers] == ["already quantized"]
    sf.save(model, tmp_path)
    assert not any("embed_tokens" in key for key in load_file(tmp_path / "sparseframe.safetensors"))
    for other in sf.load(tmp_path), sf.load(tmp_path, copy.deepcopy(model)), pickle.loads(pickle.dumps(model)):
        assert other.get_input_embeddings().weight_quantized.head is other.lm_head
        assert torch.equal(other(tokens).logits, wanted)
    for token in -1, 1000:
        with pytest.raises(IndexError):
            table(torch.tensor([token]))


def test_a_tied_table_follows_its_head_and_is_exported_once(tmp_path):
    model, tokens = compressed(tied()), torch.randint(1000, (2, 5))
    table, wanted = model.get_input_embeddings(), model(tokens).logits
    sf.compress(model, rows=1)
    assert table.weight_quantized.head is model.lm_head
    assert torch.equal(torch.compile(table, fullgraph=True, backend="aot_eager")(tokens), table(tokens))
    sf.export(model, tmp_path / "plain")
    assert "lm_head.weight" not in load_file(tmp_path / "plain/model.safetensors")
    assert error(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "plain")(tokens).logits, wanted) < 1e-3
    assert sf.export(model, tmp_path / "onnx", format="onnx", example={"input_ids": tokens}).output_error < 1e-3
    assert model.double()(tokens).logits.dtype == torch.float64

    model.lm_head = model.lm_head.to_dense()
    sf.save(model, tmp_path / "parted")
    assert torch.equal(sf.load(tmp_path / "parted").get_input_embeddings().weight, table.weight + 0)


def test_a_table_that_is_left_out_stays_as_it_is():
    model = tied()
    before = model.get_input_embeddings().weight
    report = sf.compress(model, weights="int8", exclude="*.embed_tokens")
    assert model.get_input_embeddings().weight is before and isinstance(model.lm_head, LowPrecisionLinear)
    assert "no longer tied to model.embed_tokens, which keeps its float table" in str(report)


def test_a_tied_table_gets_floats_again_from_a_checkpoint_or_for_training(tmp_path):
    parted, tokens = compressed(tied(), exclude="*.embed_tokens"), torch.randint(1000, (2, 5))
    sf.save(parted, tmp_path)
    assert torch.equal(sf.load(tmp_path, compressed(tied()))(tokens).logits, parted(tokens).logits)
    table = compressed(tied()).get_input_embeddings()
    expected = table(tokens)
    assert type(table.requires_grad_()) is nn.Embedding and table.weight.requires_grad
    assert torch.equal(table(tokens), expected)


def test_format_8():
    folder = TESTS / "checkpoints/version_8"
    model = sf.load(folder)
    expected = torch.tensor(json.loads((folder / "expected.json").read_text()))
    assert error(model(torch.arange(2, 12)[None]).logits[0, -1], expected) < 1e-3
    assert [layer.layout for layer in (model.lm_head, model.model.layers[0].mlp.up_proj)] == ["strips", "picked"]
