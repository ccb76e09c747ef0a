import copy
import itertools
import json
import pickle

import onnxruntime
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sparseframe as sf
import tiny_models
from sparseframe.checkpoint.manifest import MANIFEST
from sparseframe.pruning.allocation import allocate
from sparseframe_pruners import scorers
from support import TESTS, actions, plugin, quick, snapshot


def grouped():
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 48, "intermediate_size": 48}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**tiny_models.SIZE | sizes, initializer_range=0.2)).eval()


def distilbert():
    config = hf.DistilBertConfig(vocab_size=16, dim=32, n_layers=3, n_heads=4, hidden_dim=64, initializer_range=0.3)
    return hf.DistilBertForSequenceClassification(config).eval()


def perceptron():
    return nn.Sequential(nn.Linear(8, 24), nn.ReLU(), nn.Linear(24, 4))


class OwnBlock(nn.Module):
    """Its queries, keys and values come from one layer, and its sizes have unusual names."""

    def __init__(self):
        super().__init__()
        self.h = 4
        self.joint, self.mix = nn.Linear(16, 48), nn.Linear(16, 16)
        self.both, self.down = nn.Linear(16, 40), nn.Linear(20, 16)

    def forward(self, x):
        q, k, v = self.joint(x).unflatten(-1, (3, self.h, 4)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        gate, up = self.both(x).chunk(2, -1)
        return x + self.down(gate.sigmoid() * up)


FAMILIES = [tiny_models.classifier, tiny_models.gpt2, tiny_models.gemma, tiny_models.deep_t5, tiny_models.vit, grouped]


@torch.no_grad()
def scores(model, batch):
    return model(**batch).logits


def shrunk(build, keep=0.5):
    model = build()
    dense = copy.deepcopy(model)
    data = tiny_models.batches(model, 3, 16)
    return model, dense, data, sf.shrink(model, keep, data, batches=3)


def weights(model):
    return sum(each.numel() for each in model.parameters() if each.dim() == 2)


@pytest.mark.parametrize("build", FAMILIES)
def test_the_result_is_smaller_and_survives_saving_exporting_and_training(build, tmp_path):
    model, dense, data, report = shrunk(build)
    assert 0.3 < report.kept <= 0.5
    assert weights(dense) - weights(model) == report.weights_before - report.weights_after
    expected = scores(model, data[0])
    assert not sf.save(model, tmp_path / "a").notes
    copies = sf.load(tmp_path / "a"), sf.load(tmp_path / "a", build()), pickle.loads(pickle.dumps(model))
    assert all(torch.equal(scores(each, data[0]), expected) for each in copies)
    sf.export(model, tmp_path / "b")
    torch.testing.assert_close(
        scores(type(model).from_pretrained(tmp_path / "b"), data[0]), expected, atol=1e-4, rtol=0
    )
    model.train()(**data[0]).logits.square().sum().backward()
    cut = [model.get_submodule(name) for name in actions(report, "shrank")]
    assert cut and all(layer.weight.grad.any() for layer in cut)


def test_what_the_model_does_not_need_goes_and_nothing_is_lost():
    model = nn.Sequential(OwnBlock(), OwnBlock())
    with torch.no_grad():
        model[0].mix.weight[:, 4:12] = 0
        model[0].down.weight[:, ::2] = 0
        model[1].mix.weight.zero_()
    data = torch.randn(4, 16, 6, 16).unbind()
    expected = model(data[0])
    report = sf.shrink(model, (512 + 480 + 960) / (2 * 1984) + 0.001, data)
    assert [(part.unit, part.after) for part in report.parts] == [
        ("head", 2),
        ("neuron", 10),
        ("head", 0),
        ("neuron", 20),
    ]
    assert (model[0].h, model[0].joint.out_features, model[0].both.out_features) == (2, 24, 20)
    torch.testing.assert_close(model(data[0]), expected, atol=1e-4, rtol=0)


def test_a_neuron_takes_over_for_its_twin():
    model = perceptron()
    with torch.no_grad():
        for parameter in model[0].parameters():
            parameter[12:] = 2 * parameter[:12]
    x = torch.randn(4096, 8)
    expected = model(x)
    sf.shrink(model, 0.5, [x])
    assert (model(x) - expected).norm() < 0.02 * expected.norm()


def test_it_goes_by_the_output_and_not_by_the_size_of_a_layers_error():
    class Reading(nn.Sequential):
        def forward(self, x):
            return super().forward(x)[:, :1]

    model = Reading(*perceptron())
    with torch.no_grad():
        model[2].weight[0, 6:] = 0
        model[2].weight[1:, 6:] *= 3
    x = torch.randn(2048, 8)
    expected = model(x)
    sf.shrink(model, 0.5, [x])
    assert (model(x) - expected).norm() < 0.05 * expected.norm()


def test_errors_that_add_up_over_an_examples_tokens_count_for_more():
    class Pooled(nn.Module):
        """One branch reads what all tokens of an example share. The other's errors are larger, and average out."""

        def __init__(self):
            super().__init__()
            self.shared, self.own = (nn.Sequential(nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 8)) for _ in range(2))

        def forward(self, shared, own):
            return (self.shared(shared) + 2 * self.own(own)).mean(1)

    data = [(torch.randn(32, 1, 24).expand(32, 64, 24), torch.randn(32, 64, 24)) for _ in range(20)]
    kept = {part.name: part.after for part in sf.shrink(Pooled(), 0.5, data, batches=16).parts}
    assert kept["shared.2"] > 2 * kept["own.2"]


@pytest.mark.parametrize("size", [1, 3])
def test_obs_removes_in_the_order_of_brute_force(size):
    x = torch.randn(200, 5 * size, dtype=torch.float64) @ torch.randn(5 * size, 5 * size, dtype=torch.float64)
    weight = torch.randn(4, 5 * size, dtype=torch.float64)
    statistics = sf.Statistics(samples=200, squares=x.square().mean(0)[None], hessian=(x.T @ x / 200)[None])

    def error(units):
        own = x.view(200, 5, size)[:, units].flatten(1)
        return float((own @ torch.linalg.pinv(own) @ x @ weight.T - x @ weight.T).square().sum() / 200)

    left = list(range(5))
    found = scorers.obs(weight, statistics, size)
    while len(left) > 1:
        gone = min(left, key=lambda unit: error([other for other in left if other != unit]))
        left.remove(gone)
        assert float(found[gone]) == pytest.approx(error(left), rel=1e-6)


@quick
@given(
    st.lists(
        st.lists(st.tuples(st.integers(0, 9), st.integers(0, 20)), min_size=1, max_size=4), min_size=1, max_size=4
    ),
    st.integers(0, 30),
)
def test_the_allocation_is_that_of_brute_force(layers, budget):
    costs, losses = ([torch.tensor([option[k] for option in own]) for own in layers] for k in (0, 1))
    chosen = [own[k] for own, k in zip(layers, allocate(costs, losses, budget + 0.5), strict=True)]
    fitting = [each for each in itertools.product(*layers) if sum(cost for cost, _ in each) <= budget]
    assert sum(cost for cost, _ in chosen) <= max(budget, sum(min(own)[0] for own in layers))
    assert not fitting or sum(loss for _, loss in chosen) == min(sum(loss for _, loss in each) for each in fitting)


@pytest.mark.parametrize("kept", [1 / 6, 2 / 6, 3 / 6, 4 / 6])
def test_grouped_heads_and_removed_halves_generate_with_a_cache(kept):
    model, _, data, report = shrunk(grouped, {"*.o_proj": kept, "*.0.mlp.down_proj": 0, "*.0.self_attn.o_proj": 0})
    assert [part.after for part in report.parts] == [0, 0, round(6 * kept), 48]
    assert "No weights are left in model.layers.0." in report.notes
    prompt = data[0]["input_ids"][:2]
    assert torch.equal(*(model.generate(prompt, max_new_tokens=5, use_cache=cache) for cache in (True, False)))


def test_shrinking_twice_and_loading_into_a_shrunk_model(tmp_path):
    model, dense, data, _ = shrunk(distilbert, 0.7)
    sf.save(dense, tmp_path / "dense")
    sf.shrink(model, 0.5, data, batches=2)
    sf.save(model, tmp_path / "a")
    assert torch.equal(scores(sf.load(tmp_path / "a"), data[0]), scores(model, data[0]))
    assert torch.equal(scores(sf.load(tmp_path / "dense", model), data[0]), scores(dense, data[0]))


def test_the_last_layers_compute_only_the_token_that_is_read(monkeypatch):
    model, _, data, report = shrunk(distilbert, {"*.lin2": 0.5, "*.2.attention.out_lin": 0})
    assert "first token" in report.notes[-1]
    tokens = []
    linear = nn.functional.linear
    monkeypatch.setattr(nn.functional, "linear", lambda x, *a: tokens.append(x.shape[1:-1].numel()) or linear(x, *a))
    scores(model, data[0])
    assert tokens == [9] * 6 + [1, 9, 9, 1, 1, 1] + [1, 1] + [1, 1]
    assert not shrunk(tiny_models.masked_lm)[3].notes


def test_it_prunes_recovers_compresses_and_runs_in_onnx_runtime(tmp_path):
    model, dense, data, _ = shrunk(distilbert, {"*": 0.5, "*.1.attention.out_lin": 0})
    report = sf.recover(model, dense, data, steps=30)
    assert report.after < report.before
    assert "removed by shrink" in actions(sf.prune(model, "2:4", "admm", data), "skipped").values()
    sf.compress(model, weights="int8", fuse=False)
    sf.export(model, tmp_path, format="onnx", example=data[0])
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {"input_ids": data[1]["input_ids"].numpy()}
    )
    torch.testing.assert_close(torch.from_numpy(found), scores(model, data[1]), atol=1e-3, rtol=0)


def test_in_a_pipeline(tmp_path):
    steps = [sf.Shrink(0.5, batches=2), sf.Recover(steps=2), sf.Prune("2:4"), sf.Compress(weights="int8")]
    given = {"data": tiny_models.texts(), "tokenizer": tiny_models.tokenizer()}
    foretold = sf.Pipeline(steps).dry_run(distilbert(), **given)
    report = sf.Pipeline(steps).run(distilbert(), **given, output=tmp_path / "a", html=tmp_path / "a.html")
    assert report.steps[0].kept <= 0.5 and report.bytes_after == pytest.approx(foretold.bytes_after, rel=0.1)
    again = sf.Pipeline.from_toml(tmp_path / "a/sparseframe-run-pipeline.toml")
    assert again.steps[0] == steps[0]


def test_what_cannot_be_cut_is_named():
    model = nn.Sequential(nn.Linear(8, 24), nn.LayerNorm(24), nn.Linear(24, 8), *perceptron())
    report = sf.shrink(model, 0.8, [torch.randn(256, 8)], exclude="2")
    assert actions(report, "skipped") == {"0": "it goes with 2, which is skipped", "2": "excluded"}
    with pytest.raises(sf.ConfigError, match=r"nothing to shrink.*mixed on the way"):
        sf.shrink(model[:3], 0.8, [torch.randn(256, 8)])
    notes = actions(shrunk(tiny_models.deep_t5, 0.9)[3], "kept")
    assert "can only stay or go whole" in notes["encoder.block.0.layer.0.SelfAttention.q"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"keep": 0}, "keep: expected the fraction"),
        ({"keep": 30}, "keep: expected the fraction"),
        ({"keep": 0.01}, "too little"),
        ({"keep": {"2": 0}}, "no residual sum"),
        ({"keep": {"other": 0.5}}, "matches no layer"),
        ({"data": None}, "needs data"),
        ({"data": [torch.randn(4, 9)]}, "fails"),
        ({"data": [torch.full((4, 8), torch.nan)]}, "finite|NaN"),
        ({"method": "broken"}, "a finite score for each"),
    ],
)
def test_an_error_leaves_the_model_as_it_was(registry, arguments, message):
    registry.register(plugin(scorers=[sf.Scorer(name="broken", summary="", target=lambda *_: torch.ones(2))]), "sample")
    before = snapshot(model := perceptron())
    with pytest.raises(sf.SparseframeError, match=message):
        sf.shrink(model, **{"keep": 0.5, "data": [torch.randn(64, 8)]} | arguments)
    assert snapshot(model) == before


def test_a_pruned_model_is_refused_and_a_plain_save_warns(tmp_path):
    sf.prune(model := perceptron(), "2:4")
    with pytest.raises(sf.ConfigError, match="shrink comes first"):
        sf.shrink(model, 0.5, [torch.randn(64, 8)])
    with pytest.warns(UserWarning, match="is shrunk"):
        shrunk(distilbert)[0].save_pretrained(tmp_path)


@pytest.mark.parametrize("change", [{"size": 25}, {"axis": 2}, {"runs": [[0, 11]]}, {"runs": [[0, 99]]}])
def test_a_damaged_plan_of_shapes_is_refused(tmp_path, change):
    sf.shrink(model := perceptron(), 0.5, [torch.randn(64, 8)])
    sf.save(model, tmp_path)
    manifest = json.loads((tmp_path / MANIFEST).read_text())
    manifest["structure"][""]["tensors"]["0.weight"][0] |= change
    (tmp_path / MANIFEST).write_text(json.dumps(manifest))
    before = snapshot(fresh := perceptron())
    with pytest.raises(sf.CheckpointError):
        sf.load(tmp_path, fresh)
    assert snapshot(fresh) == before


def test_format_7():
    folder = TESTS / "checkpoints/version_7"
    expected = torch.tensor(json.loads((folder / "expected.json").read_text()))
    found = scores(sf.load(folder), {"input_ids": torch.arange(2, 12)[None]})
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
