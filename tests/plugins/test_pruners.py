"""wanda, sparsegpt and admm, against the formulas of their papers and exact least squares."""

import copy
from types import SimpleNamespace

import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sparseframe as sf
import tiny_models
from support import actions, mlp, plugin, quick, snapshot

METHODS = ["wanda", "sparsegpt", "admm"]
every_method = pytest.mark.parametrize("method", METHODS)


def correlated(rows, inputs):
    return (torch.randn(rows, inputs) + torch.randn(rows, 4) @ torch.randn(4, inputs)) * torch.rand(inputs).mul(3).exp()


def pruned(layer, x, *arguments, **keywords):
    layer = copy.deepcopy(layer)
    sf.prune(layer, *arguments, data=x.split(64), **keywords)
    return layer


def error(layer, dense, x):
    return float((layer(x) - dense(x)).detach().square().mean())


def test_wanda_follows_its_formula():
    dense, x = nn.Linear(24, 10), correlated(100, 24)
    scores = dense.weight.abs() * x.norm(dim=0)
    by_row = scores >= scores.topk(6).values[:, -1:]
    assert torch.equal(pruned(dense, x, 0.75, "wanda").weight, dense.weight * by_row)
    assert torch.equal(pruned(dense, x, "2:4", "wanda").weight, dense.weight * sf.create_mask(scores, "2:4"))


@pytest.mark.parametrize("pattern", ["2:4", 0.6, "50% 2x4"])
def test_sparsegpt_makes_the_optimal_update_after_each_removal(pattern):
    dense, x = nn.Linear(300, 6).double(), correlated(900, 300).double()
    layer = pruned(dense, x, pattern, "sparsegpt", options={"damping": 0.02})
    hessian, weight = x.T @ x, dense.weight.detach().clone()
    hessian += 0.02 * hessian.diag().diag()
    for j in range(300):
        inverse = hessian[j:, j:].inverse()
        weight[:, j:] -= (weight[:, j] * ~layer.weight_mask[:, j])[:, None] * inverse[0] / inverse[0, 0]
    torch.testing.assert_close(layer.weight, weight)


def test_admm_converges_to_the_least_squares_weights_of_its_mask():
    dense, x = nn.Linear(32, 8, bias=False).double(), correlated(500, 32).double()
    layer = pruned(dense, x, "2:4", "admm", options={"damping": 0, "iterations": 2000, "max_gain": 1})
    for found, kept, target in zip(layer.weight, layer.weight_mask, dense(x).T, strict=True):
        torch.testing.assert_close(found[kept], torch.linalg.lstsq(x[:, kept], target).solution, atol=1e-4, rtol=1e-3)


def test_admm_undoes_the_shrinking_of_each_output_up_to_its_limit():
    dense, x = nn.Linear(64, 12, bias=False).double(), torch.randn(600, 64).double()

    def slopes(gain):
        y = pruned(dense, x, 0.7, "admm", options={"damping": 0, "max_gain": gain})(x)
        return torch.linalg.vecdot(y, dense(x), dim=0) / dense(x).square().sum(0)

    assert slopes(1).max() < 0.85
    torch.testing.assert_close(slopes(1.1), 1.1 * slopes(1))
    torch.testing.assert_close(slopes(100), torch.ones(12).double())


@pytest.mark.parametrize("pattern", ["2:4", 0.5, 0.8, "50% 1x4"])
def test_each_method_beats_the_one_before_on_unseen_inputs(pattern):
    dense, (x, unseen) = nn.Linear(160, 48), correlated(4000, 160).chunk(2)
    options = dict.fromkeys(["magnitude", *METHODS]) | {"admm": {"max_gain": 1}}
    errors = [error(pruned(dense, x, pattern, method, options=options[method]), dense, unseen) for method in options]
    assert errors == sorted(errors, reverse=True)


@every_method
@quick
@given(
    outputs=st.integers(1, 20),
    inputs=st.sampled_from([5, 8, 31, 130, 259]),
    pattern=st.sampled_from(["2:4", "1:3", "3:64", 0.0, 0.31, 0.9, "40% 2x3"]),
    rows=st.integers(1, 40),
)
def test_any_shape_gets_its_pattern_exactly_and_finite_weights(method, outputs, inputs, pattern, rows):
    torch.manual_seed(rows)
    dense = nn.Linear(inputs, outputs)
    layer = pruned(dense, correlated(rows, inputs), pattern, method)
    assert sf.check_sparsity(layer.weight, pattern)
    assert layer.weight.isfinite().all()
    assert "x" in str(pattern) or layer.weight_mask.sum() == sf.create_mask(dense.weight, pattern).sum()


@every_method
@pytest.mark.parametrize("algorithm", ["2d_greedy", "2d_best"])
def test_the_2d_algorithms_compose_also_in_groups_of_odd_size(method, algorithm):
    model = nn.Sequential(nn.Conv2d(12, 12, 3, groups=2), nn.Flatten(), nn.Linear(48, 10))
    sf.prune(model, "2:4", method, [torch.randn(100, 12, 4, 4)], algorithm=algorithm)
    assert all(sf.check_sparsity(weight, "2:4", "2d") for weight in (*model[0].weight.chunk(2), model[2].weight))
    assert sf.calculate_density(model[2].weight) > 0.45


@every_method
def test_a_third_partys_algorithm_decides_the_mask(registry, method):
    def last(scores, pattern):
        return (torch.arange(scores.shape[1]) % pattern.m >= pattern.m - pattern.n).expand_as(scores)

    registry.register(
        plugin(mask_algorithms=[sf.MaskAlgorithm(name="last", summary="", checker="1d", target=last)]), "x"
    )
    layer = pruned(nn.Linear(200, 4), correlated(300, 200), "2:5", method, algorithm="last")
    assert torch.equal(layer.weight != 0, last(layer.weight, sf.NM(2, 5)))


@pytest.mark.parametrize("method", ["sparsegpt", "admm"])
def test_a_grouped_convolution_is_solved_like_its_groups(method):
    whole, x = nn.Conv2d(12, 8, 2, groups=2, bias=False), correlated(2000, 12).view(80, 5, 5, 12).movedim(-1, 1)
    parts = [nn.Conv2d(6, 4, 2, bias=False) for _ in range(2)]
    for part, weight in zip(parts, whole.weight.chunk(2), strict=True):
        part.weight.data = weight.detach().clone()
    options = {"iterations": 1} if method == "admm" else None  # on its way, ADMM compares all groups' weights
    apart = [pruned(p, own, "2:4", method, options=options).weight for p, own in zip(parts, x.chunk(2, 1), strict=True)]
    torch.testing.assert_close(pruned(whole, x, "2:4", method, options=options).weight, torch.cat(apart))


@every_method
@pytest.mark.parametrize("pattern", ["2:4", 0.5])
def test_pruning_again_keeps_the_mask_and_a_later_stage_adds_zeros(method, pattern):
    x = correlated(200, 32)
    once = pruned(nn.Linear(32, 16), x, pattern, method)
    torch.testing.assert_close(pruned(once, x, pattern, method).weight, once.weight)
    assert sf.calculate_density(pruned(once, x, 0.75, method).weight) == 0.25


@pytest.mark.parametrize("method", ["sparsegpt", "admm"])
def test_too_few_samples_and_a_silent_input_are_reported(method):
    layer, x = nn.Linear(16, 8), torch.randn(4, 16)
    x[:, 3] = 0
    note = sf.prune(layer, "2:4", method, [x]).layers[0].note
    assert "only 4 samples for 16 inputs" in note and "always zero" in note and "damping of 0." in note
    assert layer.weight.isfinite().all() and not layer.weight[:, 3].any()


@pytest.mark.parametrize("method", ["sparsegpt", "admm"])
def test_a_faint_input_gets_no_weights_that_int8_cannot_hold(method):
    """As behind Whisper's norms, some of whose gains are near zero."""
    x = torch.randn(2000, 16) @ torch.randn(16, 64) + torch.randn(2000, 64)
    x[:, :8] *= 1e-4
    dense = nn.Linear(64, 32)
    model = nn.Sequential(pruned(dense, x, "2:4", method))
    expected = model(x)
    assert model[0].weight.abs().max() < 5 * dense.weight.abs().max()
    sf.compress(model, weights="int8")
    assert (model(x) - expected).norm() < 0.02 * expected.norm()


def test_damping_is_raised_when_the_hessian_has_no_inverse():
    layer, x = nn.Linear(16, 8), torch.randn(100, 8).repeat(1, 2)
    assert "damping was raised" in sf.prune(layer, "2:4", "sparsegpt", [x], options={"damping": 0}).layers[0].note
    assert layer.weight.abs().max() < 10


@every_method
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes_and_an_input_of_only_zeros(method, dtype):
    for x in correlated(300, 256).to(dtype), torch.zeros(3, 256, dtype=dtype):
        layer = pruned(nn.Linear(256, 256).to(dtype), x, "2:4", method)
        assert layer.weight.dtype == dtype and layer.weight.isfinite().all() and sf.check_sparsity(layer.weight, "2:4")


def test_admm_works_without_onednns_private_operator(monkeypatch):
    dense = nn.Linear(32, 8)
    x = correlated(200, 32)
    expected = pruned(dense, x, "2:4", "admm")
    without = SimpleNamespace(float32=torch.float32, backends=torch.backends, ops=SimpleNamespace(mkldnn=object()))
    monkeypatch.setattr("sparseframe_pruners.torch_private.torch", without)
    torch.testing.assert_close(pruned(dense, x, "2:4", "admm").weight, expected.weight, atol=1e-4, rtol=1e-3)


def test_a_tied_head_is_calibrated_when_it_is_included():
    model = tiny_models.llama()
    report = sf.prune(model, "2:4", "admm", tiny_models.batches(model), include=["lm_head", "*.mlp.*"])
    assert "shared with" in actions(report, "pruned")["lm_head"]
    assert model.lm_head.weight is model.model.embed_tokens.weight and sf.check_sparsity(model.lm_head.weight, "2:4")


class Uneven(nn.Module):
    """Two like layers side by side, of which one hardly matters."""

    def __init__(self):
        super().__init__()
        self.loud, self.quiet = nn.Linear(64, 32), nn.Linear(64, 32)

    def forward(self, x):
        return self.loud(x) + 0.3 * self.quiet(x)


@pytest.mark.parametrize("method", ["magnitude", *METHODS])
@pytest.mark.parametrize("pattern", [0.6, "60% 2x4"])
def test_sensitivity_spends_the_zeros_where_they_hurt_least(method, pattern):
    dense, x = Uneven(), torch.randn(1024, 64)
    model = pruned(dense, x, pattern, method, scope="sensitivity")
    loud, quiet = (1 - sf.calculate_density(layer.weight) for layer in (model.loud, model.quiet))
    assert loud < 0.5 < 0.7 < quiet
    assert (loud + quiet) / 2 == pytest.approx(0.6, abs=1 / 4096 if pattern == 0.6 else 1 / 512)
    assert error(model, dense, x) < 0.6 * error(pruned(dense, x, pattern, method), dense, x)


@pytest.mark.parametrize("family", ["llama", "classifier", "deep_t5", "resnet"])
def test_sensitivity_meets_the_target_of_each_stage_and_leaves_no_gradient(family):
    model = getattr(tiny_models, family)()
    data = tiny_models.batches(model)
    for share in 0.5, 0.8:
        report = sf.prune(model, share, "wanda", data, scope="sensitivity")
        assert report.sparsity == pytest.approx(share, abs=1e-3)
        assert len({layer.sparsity for layer in report.layers}) > 3
    assert all(parameter.grad is None and parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pattern": "2:4", "scope": "sensitivity"}, "the same in every layer"),
        ({"scope": "sensitivity", "data": None}, 'scope "sensitivity" needs calibration data'),
        ({"method": "wanda", "scope": "global"}, 'use scope "sensitivity"'),
        ({"method": "admm", "options": {"iterations": 0}}, "iterations"),
        ({"method": "sparsegpt", "options": {"damping": float("nan")}}, "damping"),
    ],
)
def test_refusals(arguments, message):
    model = mlp()
    before = snapshot(model)
    with pytest.raises(sf.ConfigError, match=message):
        sf.prune(model, **{"pattern": 0.5, "data": [torch.randn(9, 24)]} | arguments)
    assert snapshot(model) == before


def test_a_schedule_refuses_a_pruner_that_needs_data():
    with pytest.raises(sf.ConfigError, match="needs calibration data"):
        sf.Gradual(0.5, end=10, method="wanda")


@pytest.mark.parametrize("method", METHODS)
def test_inputs_that_the_data_hardly_reaches_keep_their_use(method):
    """A third of the neurons fire only for a kind of example that the data lacks, and give faint traces on the rest."""
    dense, mixing = nn.Linear(96, 32, bias=False), torch.randn(16, 96) / 4
    dense.weight.data.normal_()

    def activations(shift):
        return nn.functional.gelu(torch.randn(2000, 16) @ mixing - 1 - shift * (torch.arange(96) % 3 == 0))

    calibration, unseen = activations(6), activations(0)
    smoothed, plain = (pruned(dense, calibration, "2:4", method, options=o) for o in (None, {"smoothing": 0}))
    assert error(smoothed, dense, unseen) < 0.7 * error(plain, dense, unseen)
    assert smoothed.weight.abs().max() < 2 * dense.weight.abs().max()


def test_the_kurtosis_is_that_of_scipy(registry):
    def spy(weight, statistics, pattern, select):
        seen.append(statistics.kurtosis)
        return weight, select(weight.abs(), pattern)

    registry.register(plugin(pruners=[sf.Pruner(name="spy", summary="", target=spy, needs="squares")]), "spy")
    seen, x = [], torch.randn(200, 8) ** 3 * torch.arange(8)
    pruned(nn.Linear(8, 4), torch.cat([x, -x]), "2:4", "spy")
    expected = scipy.stats.kurtosis(torch.cat([x, -x])[:, 1:], fisher=False)
    assert seen[0][0].tolist() == pytest.approx([0, *expected], rel=1e-4)
