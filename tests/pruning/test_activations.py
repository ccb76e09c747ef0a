"""sparsify_activations and its strategies, against masks that are worked out by sorting."""

import copy
import json
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import sparseframe as sf
import tiny_models
from support import Mixed, actions, mlp, plugin, quick

CASES = [("threshold", 0.4), ("channels", 0.5), ("channels", "2:4"), ("top_k", 0.6), ("nm", "2:4")]
every_strategy = pytest.mark.parametrize(("strategy", "pattern"), CASES)


def data(count=4, rows=64):
    return list(torch.randn(count, rows, 24) * torch.linspace(0.1, 3, 24))


def identity(width):
    layer = nn.Linear(width, width, bias=False).requires_grad_(False)
    layer.weight.copy_(torch.eye(width))
    return nn.Sequential(layer)


def inputs_of(model, name, *args, **kwargs):
    seen = []
    with model.get_submodule(name).register_forward_hook(lambda _, args, output: seen.append(args[0])):
        model(*args, **kwargs)
    return seen[0]


def hooks(model):
    return [list(module._forward_pre_hooks.values()) for module in model.modules()]


@pytest.mark.parametrize("share", [0.1, 0.5, 0.93])
@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_the_threshold_is_the_quantile_of_all_batches(share, scale):
    batches = [scale * torch.randn(rows, length, 24) for rows, length in [(1, 300), (7, 50), (40, 2)]]
    sf.sparsify_activations(model := identity(24), share, data=batches)
    x = torch.cat([batch.flatten(0, 1) for batch in batches])
    y = model(x)
    assert (y == 0).float().mean() == pytest.approx(share, abs=0.002)
    assert torch.equal(y, x.where(x.abs() > x[y == 0].abs().max(), 0))


def test_an_input_that_has_the_zeros_already_loses_nothing():
    x = torch.randn(500, 24).relu()
    report = sf.sparsify_activations(model := identity(24), 0.3, data=[x])
    assert torch.equal(model(x * 1e-30), x * 1e-30) and report.sparsity == pytest.approx(0.5, abs=0.02)


def test_channels_count_by_their_size_and_their_weights():
    model, batches = mlp(), data()
    model[0].weight.data *= torch.rand(24)
    scores = torch.cat(batches).norm(dim=0) * model[0].weight.norm(dim=0)
    sf.sparsify_activations(model, 0.25, "channels", batches)
    assert torch.equal(inputs_of(model, "0", torch.ones(24)) != 0, scores >= scores.sort().values[6])


@quick
@given(
    width=st.integers(1, 40),
    pattern=st.sampled_from([0.3, 0.5, 0.99, "2:4", "1:3", "8:16", "5:32"]),
    shape=st.lists(st.integers(0, 3), max_size=3),
)
def test_each_token_keeps_its_largest_and_ties_keep_the_lower_index(width, pattern, shape):
    torch.manual_seed(width)
    x = torch.randn(*shape, width).mul(2).round()
    is_nm = isinstance(pattern, str)
    n, m = map(int, pattern.split(":")) if is_nm else (max(1, width - round(pattern * width)), width)
    sf.sparsify_activations(model := identity(width), pattern, None if is_nm else "top_k")
    ranks = [part.abs().argsort(stable=True, descending=True).argsort() for part in x.split(m, -1)]
    assert torch.equal(model(x), x * (torch.cat(ranks, -1) < n))


@pytest.mark.parametrize("strategy", ["threshold", "top_k"])
def test_nan_shows_in_its_own_row(strategy):
    sf.sparsify_activations(model := mlp(), 0.9, strategy, data())
    (x := torch.randn(3, 24))[1, 23] = math.nan
    assert model(x).isnan().any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("family", ["llama", "gpt2", "classifier", "deep_t5", "vit", "opt", "albert"])
def test_families_reach_the_share_on_other_data_and_heads_stay(family):
    model = getattr(tiny_models, family)()
    keys, other = list(model.state_dict()), tiny_models.batches(model, 2, 16, 12)
    report = sf.sparsify_activations(model, 0.7, data=tiny_models.batches(model, 4, 32), evaluation=other)
    assert report.sparsity == pytest.approx(0.7, abs=0.03) and report.distance > 0
    assert not any("head" in name or name == "classifier" for name in actions(report, "sparsified"))
    assert list(model.state_dict()) == keys and json.dumps(report.to_dict())


def test_the_report_gives_the_zeros_and_the_error_of_held_out_batches():
    dense, batches = mlp(), data(8)
    batches[7] *= 3
    report = sf.sparsify_activations(model := copy.deepcopy(dense), 0.6, data=batches)
    zeros = [float((inputs_of(model, name, batches[7]) == 0).float().mean()) for name in "024"]
    assert [layer.sparsity for layer in report.layers] == pytest.approx(zeros) and zeros[0] < 0.4
    assert report.sparsity == pytest.approx((zeros[0] * 960 + zeros[1] * 1280 + zeros[2] * 160) / 2400)
    assert "on held-out batches" in str(report) and report.measure == "relative error"


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x, attention_mask):
        return self.layers(x)


@pytest.mark.parametrize("strategy", ["threshold", "channels"])
def test_padding_stays_out_of_the_statistics(strategy):
    x, mask = torch.randn(6, 9, 24), torch.arange(9) < torch.randint(2, 9, (6, 1))
    plain = copy.deepcopy(padded := Padded())
    reports = [
        sf.sparsify_activations(padded, 0.5, strategy, [(x.where(mask[..., None], 100 * torch.rand(24)), mask)]),
        sf.sparsify_activations(plain, 0.5, strategy, [(x[mask][None], mask[mask][None])]),
    ]
    torch.testing.assert_close(padded(x, mask), plain(x, mask))
    assert reports[0].sparsity == pytest.approx(reports[1].sparsity)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.loud, self.quiet, self.unused = (nn.Linear(24, 16) for _ in range(3))

    def forward(self, x):
        return self.loud(x) + 0.1 * self.quiet(x)


@pytest.mark.parametrize("strategy", ["threshold", "channels", "top_k"])
def test_sensitivity_spends_the_zeros_where_they_hurt_least(strategy):
    uniform, batches = copy.deepcopy(shared := Branches()), data(8, 256)
    before = sf.sparsify_activations(uniform, 0.5, strategy, batches)
    after = sf.sparsify_activations(shared, 0.5, strategy, batches, scope="sensitivity")
    assert after.sparsity == pytest.approx(0.5, abs=0.02) and after.distance < 0.5 * before.distance
    assert after.layers[0].sparsity < 0.3 and after.layers[1].sparsity > 0.7
    assert actions(after, "skipped") == ({} if strategy == "top_k" else {"unused": "no sample reached it"})


def test_a_second_call_replaces_the_first_and_zero_removes_it():
    (once, twice), batches = map(copy.deepcopy, [dense := mlp()] * 2), data()
    sf.sparsify_activations(twice, "1:4")
    for model in once, twice:
        sf.sparsify_activations(model, 0.6, data=batches)
    assert torch.equal(once(batches[0]), twice(batches[0]))
    sf.sparsify_activations(twice, 0)
    assert hooks(twice) == hooks(dense)


def test_long_sequences_stay_dense_on_request():
    dense, x = mlp(), torch.randn(9, 3, 24)
    always, decoding = copy.deepcopy(dense), copy.deepcopy(dense)
    sf.sparsify_activations(always, 0.6, data=[x])
    assert "stay dense" in str(sf.sparsify_activations(decoding, 0.6, data=[x], max_tokens=2))
    for _ in range(2):
        with torch.no_grad():
            torch.testing.assert_close(decoding(x[:1]), dense(x[:1]))
            torch.testing.assert_close(decoding(x[:, :2]), always(x[:, :2]))
        sf.compress(decoding)


def test_convolutions_are_sparsified_along_their_channels_on_request(tmp_path):
    model, x = Mixed(), torch.randn(5, 8, 6, 6)
    skipped = actions(sf.sparsify_activations(model, "2:4"), "skipped")
    assert "name it in include" in skipped["conv"] and "directly" in skipped["attention.out_proj"]
    x[:, 2:5] *= 0.01
    sf.sparsify_activations(model, 3 / 8, "channels", [x], include="conv")
    assert inputs_of(model, "conv", x).any((0, 2, 3)).tolist() == [True] * 2 + [False] * 3 + [True] * 3
    sf.save(model, tmp_path)
    assert torch.equal(sf.load(tmp_path, Mixed())(x), model(x))


def test_torchs_encoder_is_sparsified_on_its_nested_path_too():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(24, 2, 32, 0, batch_first=True), 2).eval()
    x, padding = torch.randn(3, 5, 24), torch.arange(5) >= torch.tensor([[5], [2], [3]])
    sf.sparsify_activations(model, 0.6, data=[{"src": x, "src_key_padding_mask": padding}])
    expected = model(x, src_key_padding_mask=padding)[~padding]
    for _ in range(2):
        with torch.no_grad():
            torch.testing.assert_close(model(x, src_key_padding_mask=padding)[~padding], expected)
        sf.compress(model)


@every_strategy
@pytest.mark.parametrize("compressed", ["no", "columns", "csr"])
def test_the_result_survives_copies_saving_and_compiling(strategy, pattern, compressed, tmp_path):
    model, x = mlp(), torch.randn(2, 3, 24)
    sf.prune(model, "2:4", include="0")
    sf.sparsify_activations(model, pattern, strategy, data())
    expected = model(x)
    if compressed != "no":
        sf.compress(model, layout=None if compressed == "columns" else compressed)
        assert (model[0].layout, model[2].layout) == (compressed, "columns")
    sf.save(model, tmp_path)
    loaded = sf.load(tmp_path, mlp())
    assert [type(layer) for layer in loaded] == [type(layer) for layer in model]
    torch.compiler.reset()
    compiled = torch.compile(loaded, fullgraph=True, backend="aot_eager")
    others = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), sf.load(tmp_path, copy.deepcopy(model))
    for each in model, loaded, compiled, torch.export.export(model, (x,)).module(), *others:
        with torch.no_grad():
            torch.testing.assert_close(each(x), expected)
    torch.testing.assert_close(model.double()(x.double()), expected.double(), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("strategy", ["threshold", "channels"])
def test_a_language_model_generates_the_same_once_compressed_saved_and_loaded(family, strategy, tmp_path):
    model = getattr(tiny_models, family)()
    sf.sparsify_activations(model, 0.4, strategy, tiny_models.batches(model))
    arguments = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
    expected = model.generate(torch.tensor([[2, 3, 4]]), **arguments).logits
    assert "(sparse inputs, float32)" in str(sf.compress(model))
    sf.save(model, tmp_path)
    found = sf.load(tmp_path).generate(torch.tensor([[2, 3, 4]]), **arguments).logits
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_compressed_layer_can_be_sparsified_with_its_own_norms():
    sf.prune(dense := mlp(), 0.8)
    sf.compress(model := copy.deepcopy(dense), layout="csr")
    batches = data()
    for each in dense, model:
        sf.sparsify_activations(each, 0.5, "channels", batches)
    torch.testing.assert_close(model(batches[0]), dense(batches[0]))
    torch.testing.assert_close(model[0].to_dense()(batches[0]), dense[0](batches[0]))


def test_dropped_channels_are_neither_kept_nor_saved(tmp_path):
    model = nn.Sequential(nn.Linear(256, 256))
    sf.sparsify_activations(model, 0.75, "channels", [torch.randn(64, 256)])
    report, saved = sf.compress(model), sf.save(model, tmp_path)
    assert report.bytes_after < 0.26 * report.bytes_before and saved.weight_bytes < 0.3 * saved.dense_bytes


@pytest.mark.parametrize("compressed", [False, True])
def test_export_folds_fixed_masks_and_names_what_it_loses(compressed, tmp_path):
    model, plain, x = mlp(), mlp(), torch.randn(5, 24)
    sf.sparsify_activations(model, 0.5, "channels", data(), exclude="4")
    expected = model(x)
    sf.sparsify_activations(model, "2:4", include="4")
    if compressed:
        sf.compress(model)
    before = model(x)
    assert "activation sparsity of 4:" in str(sf.export(model, tmp_path))
    plain.load_state_dict(load_file(tmp_path / "model.safetensors"))
    torch.testing.assert_close((plain(x), model(x)), (expected, before))


def test_recovery_trains_behind_the_filters():
    sf.prune(model := copy.deepcopy(dense := mlp()), "2:4")
    sf.sparsify_activations(model, 0.5, "channels", batches := data())
    before = hooks(model)
    report = sf.recover(model, dense, batches, steps=100, pace=3)
    assert report.after < 0.8 * report.before and hooks(model) == before


def test_saved_progress_is_not_used_for_other_filters(tmp_path):
    dense, batches = mlp(), data()
    for share in 0.1, 0.7:
        sf.prune(model := copy.deepcopy(dense), "2:4")
        sf.sparsify_activations(model, share, "top_k")
        assert not sf.recover(model, dense, batches, steps=4, folder=tmp_path).resumed


def test_code_that_was_compiled_for_the_dense_model_is_not_reused():
    torch.compiler.reset()
    model, x = mlp(), torch.randn(3, 24)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for share in 0, 0.5, 0, 0.75:
        sf.sparsify_activations(model, share, "top_k")
        assert torch.equal(compiled(x), model(x))


def test_torchs_fused_encoder_does_not_bypass_the_filters_when_it_is_compiled():
    model, x = nn.TransformerEncoderLayer(24, 2, 32, batch_first=True).eval(), torch.randn(2, 3, 24)
    sf.sparsify_activations(model, 0.7, "top_k")
    expected = model(x)
    sf.compress(model)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), expected)


def test_a_hook_of_a_new_process_does_not_take_the_place_of_an_unpickled_filter(monkeypatch):
    sf.sparsify_activations(model := identity(8), "2:4")
    saved = pickle.dumps(model)
    monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", *model[0]._forward_pre_hooks)
    (loaded := pickle.loads(saved))[0].register_forward_pre_hook(lambda layer, args: None)
    assert loaded(torch.randn(8)).count_nonzero() == 4


class AboveMean(sf.InputRule):
    def measure(self, rows):
        return {"total": rows.sum(0), "count": torch.tensor(len(rows))}

    def fit(self, pattern, sums, norms):
        return {"mean": sums["total"] / sums["count"]}

    def apply(self, x, pattern, state):
        return x * (x > state["mean"])


def register(registry, rule):
    spec = sf.ActivationStrategy(name="mine", summary="", target=rule)
    registry.register(plugin(activation_sparsifiers=[spec]), "other")


def test_a_third_partys_strategy_is_calibrated_compressed_and_saved(registry, tmp_path):
    register(registry, AboveMean)
    x = torch.cat(batches := data())
    sf.sparsify_activations(model := identity(24), 0.5, "mine", batches)
    sf.compress(model)
    sf.save(model, tmp_path)
    with torch.no_grad():
        assert torch.equal(sf.load(tmp_path, identity(24))(x[:2]), (x * (x > x.mean(0)))[:2])
    del registry.plugins["other"]
    with pytest.raises(sf.PluginError, match='plugin "other" is not installed'):
        sf.load(tmp_path, fresh := identity(24))
    assert not any(hooks(fresh))


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"apply": lambda self, x, pattern, state: x[:1]}, "its input's shape"),
        ({"apply": lambda self, x, pattern, state: x.relu_()}, "must not change"),
        ({"threshold": lambda self, state: 0.5}, "threshold must be"),
        ({"channels": lambda self, state: state["mean"] > 0}, "channels must be"),
        ({"fit": lambda *_: 1 / 0}, "failed: ZeroDivisionError"),
    ],
)
def test_a_broken_strategy_is_named(registry, methods, message):
    register(registry, type("Broken", (AboveMean,), methods))
    with pytest.raises(sf.PluginError, match=f"other:mine.*{message}"):
        sf.sparsify_activations(mlp(), 0.5, "mine", data())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": None}, '"threshold" needs calibration data'),
        ({"data": []}, "data: there is no batch"),
        ({"evaluation": []}, "evaluation: there is no batch"),
        ({"data": [torch.full((2, 24), math.inf)]}, "0: its input holds NaN or infinity"),
        ({"data": [torch.randn(2, 5)]}, "fails on a batch"),
        ({"strategy": "treshold"}, 'Did you mean "threshold"'),
        ({"strategy": "nm"}, "takes n:m patterns"),
        ({"pattern": "50% 2x2"}, "takes unstructured patterns"),
        ({"pattern": 40}, "impossible"),
        ({"pattern": "2:4", "scope": "sensitivity"}, "the same in every layer"),
        ({"scope": "global"}, "scope: 'global' is not allowed"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"include": "9"}, "matches no layer"),
        ({"exclude": "*"}, "no layer whose input can be sparsified: .*excluded"),
        ({"options": {"a": 1}}, "takes no options"),
    ],
)
def test_bad_input_leaves_the_hooks_as_they_were(arguments, message):
    sf.sparsify_activations(model := mlp(), "2:4")
    before = hooks(model)
    with pytest.raises(sf.SparseframeError, match=message):
        sf.sparsify_activations(model, **{"pattern": 0.5, "data": data()} | arguments)
    assert hooks(model) == before


def test_a_pipeline_file_reports_the_zeros_and_the_quality_on_its_evaluation_text(tmp_path):
    tiny_models.llama().save_pretrained(tmp_path / "model")
    tiny_models.tokenizer().save_pretrained(tmp_path / "model")
    for name in "train", "test":
        (tmp_path / f"{name}.txt").write_text(" ".join(tiny_models.WORDS[k] for k in torch.randint(2, 16, (600,))))
    (tmp_path / "run.toml").write_text("""
        model = {name = "model"}
        data = {calibration = "train.txt", evaluation = "test.txt", max_length = 32}
        steps = [{kind = "sparsify_activations", pattern = "40%", scope = "sensitivity"}, {kind = "compress"}]
        measure = {latency = false}
        output = {path = "out", export = "plain"}
    """)
    report = sf.Pipeline.from_toml(tmp_path / "run.toml").run()
    assert report.steps[0].sparsity == pytest.approx(0.4, abs=0.02)
    assert "zeros on the evaluation data" in str(report) and "the export runs without it" in str(report)
    assert report.quality[0].metric == "perplexity" and report.quality[0].after != report.quality[0].before
    x = torch.tensor([[2, 3, 4]])
    assert torch.equal(sf.load(tmp_path / "out")(x).logits, report.model(x).logits)


def test_a_pipeline_without_data_is_refused_before_any_work_unless_the_strategy_needs_none():
    with pytest.raises(sf.ConfigError, match=r'steps\[1\]: the strategy "channels" needs calibration data'):
        sf.Pipeline([sf.Prune(0.5), sf.SparsifyActivations(0.5, "channels")]).run(model := mlp())
    assert model[0].weight.all()
    report = sf.Pipeline([sf.SparsifyActivations("2:4")]).run(model)
    assert report.steps[0].sparsity is None and report.quality[-1].after > 0
