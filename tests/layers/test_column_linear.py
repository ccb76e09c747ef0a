"""The layer that skips the weights of zero inputs, against a dense layer on the masked input."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sparseframe as sf
from sparseframe.layers.sparse_inputs import operators
from support import actions, quick, run_script


def pair(inputs, outputs, strategy="threshold", share=0.5, bias=True):
    """A dense layer behind its filter, and the same compressed."""
    hooked = nn.Sequential(nn.Linear(inputs, outputs, bias=bias))
    sf.sparsify_activations(hooked, share, strategy, [torch.randn(64, inputs)])
    sf.compress(model := copy.deepcopy(hooked))
    assert model[0].layout == "columns"
    return hooked, model


@quick
@given(
    inputs=st.sampled_from([1, 3, 16, 130, 515]),
    outputs=st.sampled_from([1, 15, 16, 50, 333, 801]),
    shape=st.sampled_from([(), (1,), (1, 1), (0,), (2,), (3, 1), (2, 4), (5,), (41,), (2, 263)]),
    strategy=st.sampled_from(["threshold", "channels", "top_k"]),
    share=st.sampled_from([0.1, 0.5, 0.99]),
    bias=st.booleans(),
)
def test_any_shape_gives_the_dense_result(inputs, outputs, shape, strategy, share, bias):
    torch.manual_seed(0)
    hooked, model = pair(inputs, outputs, strategy, share, bias)
    x = torch.randn(*shape, 2 * inputs)[..., ::2]
    with torch.no_grad():
        torch.testing.assert_close(model(x), hooked(x))
        torch.testing.assert_close(model(0 * x), hooked(0 * x))


@pytest.mark.parametrize("rows", [64, 257, 530])
def test_many_rows_are_right_also_where_mkl_is_slow(rows, monkeypatch):
    monkeypatch.setattr(operators, "HAS_FAST_MKL", False)
    (hooked, model), x = pair(131, 801), torch.randn(rows, 131)
    with torch.no_grad():
        torch.testing.assert_close(model(x), hooked(x))


def test_the_weights_of_dropped_inputs_are_not_read():
    (hooked, model), x = pair(200, 100), torch.randn(1, 200)
    x[0, :50] *= 1e-3
    model[0].values.data[:50] = math.nan
    with torch.no_grad():
        torch.testing.assert_close(model(x), hooked(x))


def test_calls_like_the_last_one_follow_every_change():
    hooked, model = pair(64, 48)
    changes = [
        lambda layer: layer.bias.add_(1),
        lambda layer: setattr(layer, "bias", None),
        lambda layer: setattr(layer, "bias", nn.Parameter(torch.ones(48))),
        lambda layer: [setattr(p, "data", 2 * p.data) for p in layer.parameters()],
        lambda layer: layer.half().float(),
    ]
    with torch.no_grad():
        for change in changes:
            for x in torch.randn(1, 1, 64), torch.randn(2, 64), torch.randn(1, 1, 128)[..., ::2], torch.randn(1, 1, 64):
                torch.testing.assert_close((model(x), model(x), copy.deepcopy(model)(x)), (hooked(x),) * 3)
            change(hooked[0]), change(model[0])


def test_an_input_at_the_threshold_is_dropped_and_the_next_float_is_kept():
    hooked, model = pair(2, 16, bias=False)
    limit = torch.tensor(model[0]._threshold)
    x = torch.stack([-limit, limit.nextafter(limit + 1)])
    with torch.no_grad():
        for each in hooked, model:
            torch.testing.assert_close(each(x), x[1] * hooked[0].weight[:, 1])


@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_nan_and_infinity_stay_in_their_row(bad):
    (hooked, model), x = pair(64, 48), torch.randn(3, 64)
    x[1, 5] = bad
    with torch.no_grad():
        torch.testing.assert_close(model(x), hooked(x), equal_nan=True)
        assert model(x).isfinite().all(1).tolist() == [True, False, True]


def test_the_result_does_not_depend_on_the_threads(threads):
    model, x, results = pair(700, 1003)[1], torch.randn(2, 700), []
    for count in 1, 2, 5:
        threads(count)
        with torch.no_grad():
            results.append(model(x))
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.parametrize("strategy", ["threshold", "channels", "top_k"])
def test_gradients_transforms_and_autocast_are_those_of_the_dense_layer(strategy):
    (hooked, model), x = pair(20, 12, strategy), torch.randn(2, 3, 20, requires_grad=True)
    found, expected = (torch.autograd.grad(m(x).square().sum(), [x, *m.parameters()]) for m in (model, hooked))
    of_values = expected[1].T if model[0].columns is None else expected[1][:, model[0].columns]
    torch.testing.assert_close(found, (expected[0], of_values, expected[2]))
    torch.testing.assert_close(torch.vmap(model)(x), hooked(x))
    with torch.autocast("cpu"):
        torch.testing.assert_close(model(x), hooked(x), atol=0.02, rtol=0.02)
    assert torch.autograd.gradgradcheck(model.double(), x.double())


@pytest.mark.parametrize("strategy", ["threshold", "channels"])
def test_a_wrong_input_or_weight_is_an_error_and_never_reaches_the_kernel(strategy):
    model = pair(32, 16, strategy)[1].requires_grad_(False)
    with torch.no_grad():
        with pytest.raises(sf.TensorError, match="takes 32 input features"):
            model(torch.randn(1, 33))
        with pytest.raises(RuntimeError, match="dtype"):
            model(torch.randn(1, 32).double())
        model[0].values.data = torch.randn(3, 5)
        with pytest.raises(RuntimeError, match=r"multiplied|size"):
            model(torch.randn(1, 32))


def test_fixed_channels_are_dropped_in_any_dtype_and_other_strategies_need_float32():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)).bfloat16()
    sf.sparsify_activations(model, 0.5, "channels", [x := torch.randn(9, 16).bfloat16()], include="0")
    sf.sparsify_activations(model, 0.5, "threshold", [x], include="1")
    expected, report = model(x), sf.compress(model)
    assert list(actions(report, "compressed")) == ["0"] and "only float32 kernels" in actions(report, "skipped")["1"]
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize(("weights", "inputs", "layout"), [(0.95, 0.25, "csr"), (0.3, 0.5, "columns")])
def test_a_pruned_layer_with_fixed_channels_gets_the_faster_form(weights, inputs, layout):
    model, x = nn.Sequential(nn.Linear(768, 768)), torch.randn(16, 768)
    sf.prune(model, weights)
    sf.sparsify_activations(model, inputs, "channels", [x])
    expected = model(x)
    assert sf.compress(model).layers[0].layout == layout
    torch.testing.assert_close(model(x), expected)


def test_it_runs_without_numba():
    source = """
        import sys, torch
        from layers.test_column_linear import pair
        hooked, model = pair(64, 32)
        with torch.no_grad():
            torch.testing.assert_close(model(x := torch.randn(64)), hooked(x))
        print("numba" in sys.modules)
    """
    assert run_script(source, SPARSEFRAME_KERNELS="torch") == "False"
