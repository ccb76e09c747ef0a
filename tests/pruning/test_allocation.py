"""A pattern for each layer, and one threshold for many."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune as torch_prune

import sparseframe as sf
import tiny_models
from support import actions, mlp, plugin, quick, snapshot


def patterns(report):
    return {layer.name: layer.pattern for layer in report.layers if layer.action == "pruned"}


@pytest.mark.parametrize("order", [1, -1])
def test_the_narrowest_glob_decides_in_any_order(order):
    model, table = tiny_models.gpt2(), [("*", "2:4"), ("*.mlp.*", 0.75), ("transformer.h.1.mlp.c_fc", "50% 4x4")]
    found = patterns(sf.prune(model, dict(table[::order])))
    assert list(found.values()) == ["2:4", "2:4", "75%", "75%", "2:4", "2:4", "50% in 4x4 blocks", "75%"]
    for name, pattern in found.items():
        assert sf.check_sparsity(model.get_submodule(name).weight, pattern, axis=0)


def test_a_key_can_ask_for_a_head_and_other_layers_are_reported():
    report = sf.prune(tiny_models.classifier(), {"classifier": 0.5})
    assert patterns(report) == {"classifier": "50%"}
    assert set(actions(report, "skipped").values()) == {"no pattern is given for it"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pattern": {"*.mlp.*": "2:4", "transformer.h.0": 0.5}}, "both match transformer.h.0.mlp.c_fc"),
        ({"pattern": {"*.mpl.*": "2:4"}}, r'pattern: "\*.mpl.\*" matches no layer. Did you mean'),
        ({"pattern": {"*": "5:4"}}, r'"\*": the pattern 5:4 is impossible'),
        ({"pattern": {}}, "empty"),
        ({"pattern": {0: "2:4"}}, "globs on layer names"),
        ({"pattern": {"*": "2:4", "*.mlp.*": 0.5}, "algorithm": "2d_best"}, "takes n:m patterns"),
        ({"pattern": "2:4", "scope": "global"}, "takes a sparsity"),
        ({"pattern": 0.5, "scope": "globl"}, 'Did you mean "global"'),
    ],
)
def test_what_is_unclear_is_refused(arguments, message):
    model = tiny_models.gpt2()
    before = snapshot(model)
    with pytest.raises(sf.ConfigError, match=message):
        sf.prune(model, **arguments)
    assert snapshot(model) == before


def test_a_tied_weight_cannot_get_two_patterns():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    with pytest.raises(sf.ConfigError, match="share a weight"):
        sf.prune(model, {"0": "2:4", "1": 0.9})


def test_both_from_toml_with_names_quoted_or_not(tmp_path):
    (tmp_path / "p.toml").write_text("""
        [[steps]]
        kind = "prune"
        scope = "global"
        pattern = { "*" = 0.5, transformer.h.0 = "90%" }
    """)
    pipeline = sf.Pipeline.from_toml(tmp_path / "p.toml")
    assert pipeline.steps == [sf.Prune({"*": 0.5, "transformer.h.0": 0.9}, scope="global")]
    layers = pipeline.run(model := tiny_models.gpt2(), measure=False).steps[0].layers
    for block, share in zip(model.transformer.h, (0.9, 0.5), strict=True):
        weights = torch.cat([p.flatten() for p in block.parameters() if p.dim() == 2])
        assert int((weights == 0).sum()) == round(share * len(weights))
    assert len({layer.sparsity for layer in layers}) > 3


@pytest.mark.parametrize("sparsity", [0.0, 0.3, 0.9])
def test_a_global_threshold_equals_torchs(sparsity):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), *mlp())
    theirs = copy.deepcopy(model)
    weights = [(layer, "weight") for layer in theirs if hasattr(layer, "weight")]
    torch_prune.global_unstructured(weights, torch_prune.L1Unstructured, amount=sparsity)
    assert "one threshold" in str(sf.prune(model, sparsity, scope="global"))
    for name, mask in theirs.named_buffers():
        assert torch.equal(model.get_buffer(name), mask.bool())


@quick
@given(
    st.lists(st.sampled_from([torch.float32, torch.float64, torch.bfloat16]), min_size=1, max_size=4),
    st.floats(0, 0.99),
)
def test_ties_keep_the_earlier_layer_and_the_count_is_exact(dtypes, sparsity):
    model = nn.Sequential(*(nn.Linear(5, 3, bias=False, dtype=dtype) for dtype in dtypes))
    for layer in model:
        layer.weight.data.copy_(torch.randint(-2, 3, (3, 5)))
    scores = torch.cat([layer.weight.detach().double().abs().flatten() for layer in model])
    kept = scores.argsort(descending=True, stable=True)[: len(scores) - round(sparsity * len(scores))]
    sf.prune(model, sparsity, scope="global")
    assert torch.cat([mask.flatten() for mask in model.buffers()]).nonzero().flatten().tolist() == sorted(kept.tolist())


def test_a_global_threshold_ranks_the_pruners_own_scores(registry):
    def signed(weight, statistics, pattern, select):
        return weight, select(weight, pattern)

    def by_row(weight, statistics, pattern, select):
        return weight, torch.cat([select(row.abs(), pattern) for row in weight.split(1)])

    registry.register(plugin(pruners=[sf.Pruner(name=f.__name__, summary="", target=f) for f in (signed, by_row)]), "t")
    model = mlp()
    with pytest.raises(sf.PluginError, match="whole layer at once"):
        sf.prune(model, 0.5, "by_row", scope="global")
    values = torch.cat([layer.weight.detach().flatten() for layer in model[::2]])
    sf.prune(model, 0.25, "signed", scope="global")
    assert torch.equal(torch.cat([mask.flatten() for mask in model.buffers()]), values > values.kthvalue(600).values)


def test_a_layer_that_loses_everything_is_named():
    model = mlp()
    model[4].weight.data /= 1e6
    assert actions(sf.prune(model, 0.5, scope="global"), "pruned")["4"] == "every one of its weights is zero"
