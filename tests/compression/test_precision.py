"""`compress` at a low precision: whole models, their reports, checkpoints and commands."""

import copy
import json
import pickle

import pytest
import torch
import transformers as hf
from click.testing import CliRunner
from safetensors.torch import load_file, save_file
from torch import nn

import sparseframe as sf
import tiny_models
from layers.test_low_precision_kernels import BFLOAT16, BOTH, GROUPS, INT8, expected
from sparseframe.checkpoint.folder import digest
from sparseframe.cli import main
from sparseframe.compression import tuning
from support import actions, mlp, pruned_linear, snapshot

BOTH_ARGUMENTS = {"weights": "int8", "activations": "int8"}


def arguments(precision):
    return {key: getattr(precision, key) for key in ("weights", "group_size", "activations")}


def pruned_mlp():
    model = mlp()
    sf.prune(model, {"0": "2:4", "2": 0.97})
    return model


def one_layer(precision=BOTH, **settings):
    dense = pruned_linear(40, 70, "2:4")
    model = nn.Sequential(copy.deepcopy(dense))
    sf.compress(model, **arguments(precision) | {"layout": "nm"} | settings)
    return dense, model


def difference(found, wanted):
    return float((found.detach().float() - wanted.detach().float()).norm() / wanted.detach().float().norm())


@pytest.mark.parametrize("precision", [BFLOAT16, INT8, GROUPS, BOTH], ids=str)
def test_every_layer_gets_the_precision_and_survives_saving(tmp_path, precision):
    model, x = pruned_mlp(), torch.randn(1, 24)
    dense, report = copy.deepcopy(model), sf.compress(model, **arguments(precision))
    assert [layer.precision for layer in report.layers] == [str(precision)] * 3
    assert report.layers[2].layout == "dense" and not isinstance(model[4], sf.SparseLinear)
    assert report.bytes_after < report.bytes_before
    for k in 0, 2, 4:
        row = torch.randn(1, dense[k].in_features)
        torch.testing.assert_close(model[k](row), expected(dense[k], row, precision))
        assert model[k].values.dtype == precision.dtype and model[k].weight.dtype == torch.float32
    sf.save(model, tmp_path)
    with torch.device("meta"):
        empty = mlp()
    for same in sf.load(tmp_path, empty), copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(same(x), model(x))
    assert sf.load(tmp_path, copy.deepcopy(model))[0].precision == precision
    (empty := copy.deepcopy(model).to("meta")).load_state_dict(model.state_dict(), assign=True)
    assert torch.equal(empty(x), model(x))
    sf.save(dense, tmp_path)
    assert all(parameter.requires_grad for parameter in sf.load(tmp_path, model).parameters())


@pytest.mark.parametrize(
    ("pattern", "settings", "kernels"),
    [
        ("2:4", {"weights": "int8", "rows": 1}, {"nm"}),
        ("2:4", BOTH_ARGUMENTS | {"rows": 512}, {"octets", "dense"}),
        ("90% 1x4", BOTH_ARGUMENTS | {"rows": 512}, {"quads", "csr"}),
        (0.95, {"weights": "bfloat16", "rows": 512}, {"csr"}),
        (0.3, {"weights": "int8"}, {"dense"}),
    ],
)
def test_the_cost_model_follows_the_pattern_and_the_rows(pattern, settings, kernels):
    model = nn.Sequential(pruned_linear(512, 768, pattern))
    (layer,) = sf.compress(model, **settings).layers
    assert layer.layout in kernels
    assert isinstance(model[0], sf.SparseLinear) == (layer.layout != "dense") == (layer.note is None)


@pytest.mark.parametrize("winner", ["dense", "quads", "octets"])
def test_tuning_takes_the_fastest_and_leaves_the_checkpoint_as_it_is(tmp_path, monkeypatch, winner):
    timed = []

    def seconds(calls, budget):
        timed.append(calls)
        return {name: 1 if winner in name else 2 for name in calls}

    monkeypatch.setattr(tuning, "median_seconds", seconds)
    model = nn.Sequential(pruned_linear(64, 64, "2:4"), pruned_linear(64, 64, "2:4"))
    sf.compress(model, **BOTH_ARGUMENTS, rows=4)
    sf.save(model, tmp_path / "estimated")
    assert [layer.layout for layer in sf.compress(model, tune=True).layers] == [winner] * 2
    assert len(timed) == 1
    sf.save(model, tmp_path / "timed")
    first, second = (json.loads((tmp_path / name / "sparseframe.json").read_text()) for name in ("estimated", "timed"))
    assert first | {"staging": ""} == second | {"staging": ""}  # which holds the weights' checksum


@pytest.mark.parametrize(("winner", "layout"), [("layouts:csr", "csr"), ("", None)])
def test_tuning_overrules_the_cost_model_in_float32(monkeypatch, winner, layout):
    monkeypatch.setattr(tuning, "median_seconds", lambda calls, _: {name: 1 + (name != winner) for name in calls})
    assert sf.compress(nn.Sequential(pruned_linear(768, 768, "2:4")), tune=True).layers[0].layout == layout


def test_real_tuning_keeps_the_result_and_the_random_state():
    dense, x, state = pruned_linear(40, 70, "2:4"), torch.randn(1, 70), torch.get_rng_state()
    sf.compress(model := nn.Sequential(copy.deepcopy(dense)), **BOTH_ARGUMENTS, rows=1, tune=True)
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(model(x), expected(dense, x, BOTH))


def test_a_layer_with_outliers_keeps_float_inputs(tmp_path):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.calm, self.wild, self.idle = (nn.Linear(64, 32) for _ in range(3))

        def forward(self, x):
            return self.calm(x) + self.wild(torch.cat([x[:, :1] * 1000, x[:, 1:]], 1))

    model, x = Branches(), torch.randn(64, 64)
    report = sf.compress(copy.deepcopy(model), **BOTH_ARGUMENTS)
    assert "no layer was checked" in str(report)
    assert sf.compress(copy.deepcopy(model), **BOTH_ARGUMENTS, data=[x], max_input_error=1).layers[1].note is None
    dense, report = copy.deepcopy(model), sf.compress(model, **BOTH_ARGUMENTS, data=[x])
    calm, wild, idle = report.layers
    measured = (expected(dense.calm, x, BOTH) - expected(dense.calm, x, INT8)).norm(dim=1) / (
        x @ dense.calm.weight.T
    ).norm(dim=1)
    assert calm.error == pytest.approx(float(measured.detach().mean()), rel=0.02) and wild.error > 0.5
    assert (calm.note, "outliers" in wild.note, "never reaches" in idle.note) == (None, True, True)
    sf.save(model, tmp_path)
    assert [layer.precision for layer in sf.load(tmp_path, Branches()).children()] == [BOTH, INT8, INT8]


def test_outliers_are_seen_at_any_place_of_a_sequence():
    model, x = nn.Sequential(nn.Linear(64, 32)), torch.randn(4, 128, 64)
    x[:, 1::2, 0] = 3000
    assert "outliers" in sf.compress(model, **BOTH_ARGUMENTS, data=[x]).layers[0].note


@pytest.mark.parametrize(
    "function",
    [
        lambda model, data: sf.compress(model, weights="bfloat16"),
        lambda model, data: sf.compress(model, weights="int8"),
        lambda model, data: sf.compress(model, **BOTH_ARGUMENTS, data=data, exclude="*.attention.output"),
        lambda model, data: sf.sparsify_activations(model, 0.01, data=data),
    ],
)
@torch.no_grad()
def test_a_model_that_rescales_its_own_weights(tmp_path, function):
    config = hf.RwkvConfig(vocab_size=16, hidden_size=32, num_hidden_layers=3, rescale_every=1)
    model, ids = hf.RwkvForCausalLM(config).eval(), torch.randint(16, (1, 4))
    for parameter in model.parameters():
        parameter.normal_(std=0.2)
    wanted = copy.deepcopy(model)(ids).logits
    function(model, [ids])
    found = model(ids).logits
    assert difference(found, wanted) < 0.05
    sf.save(model, tmp_path)
    assert torch.equal(model(ids).logits, found)
    for loaded in sf.load(tmp_path), sf.load(tmp_path, model):
        torch.testing.assert_close(loaded(ids).logits, found)


@pytest.mark.parametrize("weights", [None, "bfloat16", "int8"])
def test_a_bfloat16_model_stays_bfloat16(tmp_path, weights):
    def build():
        return nn.Sequential(nn.Linear(768, 768), nn.Linear(768, 8))

    model, x = build().bfloat16(), torch.randn(1, 768).bfloat16()
    sf.prune(model, "2:4", include="0")
    wanted = copy.deepcopy(model).float()(x.float())
    assert sf.compress(model, weights=weights, rows=1).layers[0].layout == "nm"
    sf.save(model, tmp_path)
    stored = {t.dtype for key, t in load_file(tmp_path / "sparseframe.safetensors").items() if "scales" not in key}
    assert stored <= {torch.bfloat16, torch.int8, torch.uint8}
    found = sf.load(tmp_path, build())(x)
    assert found.dtype == torch.bfloat16 and torch.equal(found, model(x)) and difference(found, wanted) < 0.02


@pytest.mark.parametrize("family", ["llama", "gpt2", "masked_lm", "t5"])
def test_hugging_face_models_with_tied_heads(tmp_path, family):
    model, ids = getattr(tiny_models, family)(), torch.randint(2, 16, (1, 4))
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if family == "t5" else {})
    model.get_input_embeddings().weight.data[0].normal_(std=0.02)  # or the padding's zeros would pass for pruning
    sf.prune(model, "2:4")
    wanted, report = model(**inputs).logits, sf.compress(model, weights="int8")
    assert not actions(report, "skipped") and "reads its rows from" in str(report)
    found = model(**inputs).logits
    assert 0 < difference(found, wanted) < 0.05
    sf.save(model, tmp_path / "saved")
    assert torch.equal(sf.load(tmp_path / "saved")(**inputs).logits, found)
    sf.export(model, tmp_path / "plain")
    plain = getattr(hf, type(model).__name__).from_pretrained(tmp_path / "plain")
    torch.testing.assert_close(plain(**inputs).logits, found, atol=1e-4, rtol=1e-4)
    assert CliRunner().invoke(main, ["check", str(tmp_path / "saved"), "--pattern", "2:4"]).exit_code == 0
    assert " int8 " in CliRunner().invoke(main, ["inspect", str(tmp_path / "saved")]).stdout
    assert difference(sf.quantize(model, "embedding_bag").model(**inputs).logits, wanted) < 0.1


def test_compressed_layers_can_be_rounded_once():
    model, direct, x = *(copy.deepcopy(each) for each in [pruned_mlp()] * 2), torch.randn(1, 24)
    sf.compress(model, layout="csr")
    for each in model, direct:
        sf.compress(each, weights="int8")
    assert torch.equal(model(x), direct(x))
    assert all("rounding twice" in note for note in actions(sf.compress(model, weights="bfloat16"), "skipped").values())
    again = sf.compress(model, **BOTH_ARGUMENTS).layers[0]
    assert (again.precision, again.note.split(";")[0]) == (str(BOTH), "it had int8 weights")
    with pytest.raises(sf.ConfigError, match="recover before compress"):
        sf.recover(model, mlp(), [x], steps=1)


def test_filters_on_the_inputs_stay(tmp_path):
    model, x = pruned_mlp(), torch.randn(4, 24)
    sf.sparsify_activations(model, "2:4", include="0")
    wanted, report = model(x), sf.compress(model, weights="bfloat16")
    sf.save(model, tmp_path)
    assert "sparsified" in report.layers[0].note and difference(sf.load(tmp_path, mlp())(x), wanted) < 0.01


def test_gradients_reach_the_input_and_the_bias():
    (_, model), x = one_layer(), torch.randn(2, 2, 70, requires_grad=True)
    grad, weight = torch.randn(2, 2, 40), model[0].weight + 0
    model(x).backward(grad)
    torch.testing.assert_close((x.grad, model[0].bias.grad), (grad @ weight, grad.sum((0, 1))))
    torch.testing.assert_close(torch.func.jacrev(model)(x[0, 0].detach()), weight)
    assert [name for name, _ in model.requires_grad_().named_parameters()] == ["0.bias"]


@torch.no_grad()
def test_graphs_autocast_dtypes_and_shapes():
    (_, model), x = one_layer(), torch.randn(4, 70)
    wanted = model(x)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), wanted)
    assert torch.equal(torch.export.export(model, (x,)).module()(x), wanted)
    assert torch.equal(model(x.T.contiguous().T), wanted) and model(x[:0]).shape == (0, 40)
    with torch.autocast("cpu"):
        assert torch.equal(model(x), wanted.bfloat16())
    for bad, message in (x.double(), "float64"), (x[:, 1:], "70"), (x.to("meta"), "device"):
        with pytest.raises(sf.TensorError, match=message):
            model(bad)
    scales = model[0].scales.clone()
    assert torch.equal(model.double()(x.double()), wanted.double())
    assert model.half()(x.half()).dtype == torch.float16 and torch.equal(model[0].scales, scales)
    torch.testing.assert_close(model[0].to_sparse().to_dense(), model[0].to_dense().weight)


@torch.no_grad()
def test_another_state_takes_effect():
    x, models = torch.randn(1, 70), [nn.Sequential(pruned_linear(40, 70, share)) for share in (0.8, 0.9)]
    for model in models:
        sf.compress(model, weights="int8", layout="csr", rows=512)
        model(x)
    models[0].load_state_dict(models[1].state_dict())
    assert torch.equal(models[0](x), models[1](x))
    models[0][0].scales.zero_()
    assert torch.equal(models[0](x)[0], models[0][0].bias)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": "int2"}, "weights: 'int2' is not allowed"),
        ({"weights": "int4", "layout": "nm"}, "int4 weights have kernels of their own"),
        ({"weights": torch.int8}, "The choices are bfloat16, int8"),
        ({"activations": "int8"}, 'activations needs weights = "int8"'),
        ({"weights": "bfloat16", "group_size": 32}, "group_size needs"),
        ({"weights": "int8", "group_size": 100}, "power of two"),
        ({"weights": "int8", "layout": "bsr"}, "no kernel for int8 weights.*csr, nm"),
        ({"weights": "bfloat16", "data": [torch.zeros(1, 24)]}, "reads data only"),
        ({"tune": "yes"}, "true or false"),
        (BOTH_ARGUMENTS | {"data": []}, "no batch"),
        (BOTH_ARGUMENTS | {"data": [torch.full((1, 24), torch.nan)]}, "0: its input holds NaN"),
        ({"weights": "int8"}, "4: its weight holds NaN or infinity"),
    ],
)
def test_errors_leave_the_model_as_it_was(settings, message):
    model = pruned_mlp()
    model[4].weight.data[0, 0] = torch.inf
    before = snapshot(model)
    with pytest.raises(sf.SparseframeError, match=message):
        sf.compress(model, **settings)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("0.weight:scales", lambda t: t[1:]),
        ("0.weight:scales", lambda t: t * torch.nan),
        ("0.weight:values", lambda t: t.float()),
        ("0.weight:values", lambda t: t[1:]),
        ("4.weight:values", lambda t: t.T.contiguous()),
        ("4.weight:values", lambda t: t.short()),
    ],
)
def test_damaged_checkpoints_are_refused(tmp_path, key, change):
    sf.compress(model := pruned_mlp(), weights="int8")
    sf.save(model, tmp_path)
    weights, manifest = tmp_path / "sparseframe.safetensors", tmp_path / "sparseframe.json"
    tensors, record = {k: t.clone() for k, t in load_file(weights).items()}, json.loads(manifest.read_text())
    save_file(tensors | {key: change(tensors[key])}, weights)
    manifest.write_text(json.dumps(record | {"files": {weights.name: digest(weights)}}))
    with pytest.raises(sf.CheckpointError, match=f"{key.replace(':', ': .*')}"):
        sf.load(tmp_path, mlp())


def test_calibrated_blocks_through_a_pipeline_and_bench(tmp_path):
    model, data = tiny_models.classifier(), [{"input_ids": torch.randint(2, 16, (4, 8))} for _ in range(4)]
    steps = [sf.Prune("50% 1x4", "admm"), sf.Recover(steps=4), sf.Compress(**BOTH_ARGUMENTS, layout="csr", rows=4)]
    report = sf.Pipeline(steps).run(model, data=data, output=tmp_path / "out", measure=False)
    layer = model.bert.encoder.layer[0].output.dense
    assert sf.check_sparsity(layer.weight + 0, "50% 1x4") and report.sparsity_after > 0.1
    assert all(each.error is not None for each in report.steps[2].layers)
    options = ["--batch-size", "1", "--sequence-length", "4", "--seconds", "0", "--json"]
    found = json.loads(CliRunner().invoke(main, ["bench", str(tmp_path / "out"), *options]).stdout)
    names = [timing["name"] for timing in found["timings"]]
    assert {"saved model", "dense float32", "dense bfloat16", "dense int8, dynamic"} <= set(names)
    assert found["shape"] == [1, 4] and all(
        t["speedup"] == pytest.approx(t["ms"] / found["timings"][0]["ms"]) for t in found["timings"]
    )


def test_a_model_without_parameters_is_measured():
    sf.compress(model := nn.Sequential(nn.Linear(24, 8, bias=False)), weights="int8")
    assert sf.Pipeline([sf.Compress(rows=1)]).run(model).latency.shape == (64, 24)


def test_bench_takes_a_factory_and_inputs(tmp_path):
    sf.compress(model := pruned_mlp(), weights="int8")
    sf.save(model, tmp_path / "out")
    save_file({"input": torch.randn(9, 24)}, tmp_path / "good.safetensors")
    save_file({"input": torch.randn(9, 5)}, tmp_path / "bad.safetensors")

    def bench(*options):
        return CliRunner().invoke(main, ["bench", str(tmp_path / "out"), "--seconds", "0", *map(str, options)])

    assert "--factory" in bench().stderr
    assert "input of 1 x 24" in bench("--factory", "support:mlp", "--batch-size", 1).stdout
    assert "dense int8" in bench("--factory", "support:mlp", "--inputs", tmp_path / "good.safetensors").stdout
    assert "24" in bench("--factory", "support:mlp", "--inputs", tmp_path / "bad.safetensors").stderr
