"""ActivationSparsifier: the same as torch's class where that is right, and right where that is not."""

import copy
import io
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sparseframe as sf
from support import mlp, quick


def add_sizes(total, x):
    return total + x.abs()


def mean(total):
    return total.mean(0)


def above_median(data, share=0.5):
    return (data > data.quantile(share)).float()


def peer():
    module = "torch.ao.pruning._experimental.activation_sparsifier.activation_sparsifier"
    return pytest.importorskip(module).ActivationSparsifier


def watching(model=None, *layers, aggregate=add_sizes, reduce=mean, mask=above_median, **arguments):
    model = mlp() if model is None else model
    sparsifier = sf.ActivationSparsifier(model, aggregate, reduce, mask, **arguments)
    for layer in layers or [next(model.children(), model)]:
        sparsifier.register_layer(layer)
    return model, sparsifier


def squashed(x, *arguments, **keywords):
    model, sparsifier = watching(*arguments, **keywords)
    model(x)
    sparsifier.step()
    sparsifier.squash_mask()
    return model, sparsifier


def hooks(model):
    return [list(module._forward_pre_hooks.values()) for module in model.modules()]


def aggregate_of(function, *inputs):
    model, sparsifier = watching(nn.Identity(), aggregate=function)
    for x in inputs:
        model(x)
    return sparsifier.data_groups[""]["data"]


def convolutional():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.Flatten(), nn.Linear(16, 3))


@pytest.mark.parametrize(
    "aggregate",
    [add_sizes, torch.add, lambda a, b: 0.9 * a + 0.1 * b * b, lambda a, b: a + (b > 0), lambda a, b: a.max(b.abs())],
)
@pytest.mark.parametrize("features", [None, [0, 3]])
def test_a_program_for_torchs_class_gives_the_same(aggregate, features):
    def program(cls):
        torch.manual_seed(0)
        model = convolutional().requires_grad_(False)
        sparsifier = cls(model, aggregate_fn=aggregate, reduce_fn=mean, mask_fn=above_median, share=0.3)
        sparsifier.register_layer(model[0])
        sparsifier.register_layer(model[2], features=features, feature_dim=1, share=0.6)
        sparsifier.register_layer(model[4], reduce_fn=lambda total: total.amax(0), mask_fn=lambda d, share: d.sigmoid())
        seen = []
        for _ in range(2):
            seen += [model(torch.randn(5, 2, 6, 6)) for _ in range(3)]
            seen.append(copy.deepcopy(sparsifier.data_groups["2"]["data"]))
            sparsifier.step()
            seen.append(copy.deepcopy([sparsifier.get_mask("0"), sparsifier.get_mask(layer=model[2])]))
        sparsifier.squash_mask(attach_sparsify_hook=True)
        seen.append(model(x := torch.randn(7, 2, 6, 6)))
        other = cls(fresh := convolutional())
        other.load_state_dict(sparsifier.state_dict())
        assert other.defaults == sparsifier.defaults
        sparsifier.unregister_layer("4")
        return [*seen, model(x), fresh(x)]

    torch.testing.assert_close(program(sf.ActivationSparsifier), program(peer()))


def test_the_mask_is_ones_before_a_step_and_stays_live():
    model, sparsifier = watching()
    model(x := torch.randn(3, 24))
    mask = sparsifier.get_mask("0")
    assert torch.equal(mask, torch.ones(3, 24))
    sparsifier.step()
    sparsifier.squash_mask()
    assert torch.equal(mask, above_median(x.abs().mean(0)))
    mask.zero_()
    assert torch.equal(model[0](x), model[0].bias.expand(3, -1))


def test_torchs_own_state_dict_loads():
    theirs = peer()(model := mlp(), add_sizes, mean, above_median)
    ours = sf.ActivationSparsifier(other := copy.deepcopy(model))
    theirs.register_layer(model[2])
    model(x := torch.randn(4, 24))
    theirs.step()
    theirs.squash_mask()
    ours.load_state_dict(theirs.state_dict())
    assert torch.equal(other(x), model(x))


def test_a_forward_between_step_and_squash_keeps_the_mask():
    (model, sparsifier), x = watching(), torch.randn(4, 24)
    model(x)
    sparsifier.step()
    model(torch.randn(4, 24))
    sparsifier.squash_mask()
    assert torch.equal(model[0](x), model[0].forward(x * above_median(x.abs().mean(0))))


@pytest.mark.parametrize("features", [None, [0, 2], [[0, 1], [-1]], torch.tensor([1, 2]), range(2)])
def test_the_callers_tensor_is_never_changed_and_gradients_flow(features):
    model, x = nn.Sequential(nn.ReLU(), nn.Linear(6, 2)).double(), torch.randn(4, 3, 6).double()
    original = x.clone()
    squashed(x, model, *model, aggregate=lambda a, b: a.add_(b.abs_()), features=features, feature_dim=1)
    assert torch.autograd.gradcheck(model, x.requires_grad_())
    assert torch.equal(x, original)


def test_nested_features_share_a_mask_and_other_indices_pass():
    x = torch.randn(5, 4, 6)
    model, sparsifier = squashed(x, nn.Identity(), features=[[0, 2], [3]], feature_dim=1)
    expected = x.clone()
    for feature in [0, 2], [3]:
        expected[:, feature] *= above_median(x[:, feature].abs().mean(0))
    assert torch.equal(model(x), expected) and len(sparsifier.get_mask("")) == 2


def test_other_inputs_pass_and_the_first_may_come_by_keyword():
    layer, (a, b) = nn.Bilinear(4, 4, 2), torch.randn(2, 3, 4)
    sparsifier = watching(layer)[1]
    layer(input2=b, input1=a)
    sparsifier.step()
    sparsifier.squash_mask()
    expected = layer.forward(a * above_median(a.abs().mean(0)), b)
    for found in layer(a, b), layer(a, input2=b), layer(input2=b, input1=a):
        assert torch.equal(found, expected)


@quick
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4)), min_size=1, max_size=5))
def test_every_value_counts_once_whatever_the_batch_and_sequence_sizes(sizes):
    torch.manual_seed(0)
    inputs = [torch.rand(*size, 3) + 1 for size in sizes]
    rows = torch.cat([x.flatten(0, 1) for x in inputs])
    torch.testing.assert_close(aggregate_of(torch.add, *inputs).sum((0, 1)), rows.sum(0))
    torch.testing.assert_close(aggregate_of(torch.minimum, *inputs).amin((0, 1)), rows.amin(0))
    torch.testing.assert_close(aggregate_of(lambda a, b: a + b.sum((0, 1)), *inputs)[0, 0], rows.sum(0))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (torch.minimum, lambda x: x.amin(0)),
        (torch.maximum, lambda x: x.amax(0)),
        (lambda a, b: torch.where(b.abs() < a, b.abs(), a), lambda x: x.abs().amin(0)),
        (torch.mul, lambda x: x.prod(0)),
        (lambda a, b: a + b.relu(), lambda x: x.relu().sum(0)),
        (lambda a, b: a.logical_or(b > 2), lambda x: (x > 2).any(0)),
    ],
)
@pytest.mark.parametrize("shift", [5, -5, 0])
def test_the_start_of_an_aggregate_does_not_count(function, expected, shift):
    x = torch.randn(3, 4, 5) + shift
    torch.testing.assert_close(aggregate_of(function, *x), expected(x))


def test_an_ordinary_aggregate_is_called_once_for_each_input():
    calls = []
    aggregate_of(lambda a, b: calls.append(b) or a + b, *(x := torch.randn(3, 2, 4)))
    assert torch.equal(torch.stack(calls), x)


@pytest.mark.parametrize("length", [1, 7])
def test_a_mask_that_keeps_the_sequence_is_refused_at_another_length(length):
    model = squashed(torch.randn(2, 5, 24))[0]
    with pytest.raises(sf.TensorError, match=r"mask of shape \[5, 24\] does not fit .* reduce_fn"):
        model(torch.randn(2, length, 24))


def test_calls_out_of_order_are_refused_and_can_be_made_later():
    model = mlp()
    sparsifier, x = watching(model, model[0], model[2])[1], torch.randn(4, 24)
    before = hooks(model)
    for call in sparsifier.step, sparsifier.squash_mask, lambda: sparsifier.get_mask("0"):
        with pytest.raises(sf.ConfigError, match="run the model"):
            call()
    model[0](x)
    with pytest.raises(sf.ConfigError, match='no input has reached "2"'):
        sparsifier.step()
    with pytest.raises(sf.ConfigError, match="2: it has no mask"):
        sparsifier.squash_mask()
    assert hooks(model) == before and sparsifier.get_mask("0").all()
    model(x)
    sparsifier.step()
    with pytest.raises(sf.ConfigError, match="the last step"):
        sparsifier.step()
    sparsifier.squash_mask()
    with pytest.raises(sf.ConfigError, match="squashed"):
        sparsifier.step()
    assert sparsifier.get_mask("0").sum() == 12


def test_squashing_without_a_step_warns():
    model, sparsifier = watching()
    model(torch.randn(4, 24))
    with pytest.warns(UserWarning, match="all ones"):
        sparsifier.squash_mask()


@pytest.mark.parametrize("mask", [torch.ones(7), torch.ones(2, 4, 40), torch.full((40,), math.nan), 1.0])
def test_a_wrong_mask_is_refused_and_no_layer_changes(mask):
    model, sparsifier = watching()
    sparsifier.register_layer(model[2], mask_fn=lambda data: mask)
    model(torch.randn(4, 24))
    with pytest.raises(sf.TensorError, match=r"^2: .*mask"):
        sparsifier.step()
    assert sparsifier.get_mask("0").all() and "data" in sparsifier.data_groups["0"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.register_layer(nn.Linear(2, 2)), "not part of the model"),
        (lambda s: s.register_layer(s.model[0], features=[0]), "feature_dim"),
        (lambda s: s.register_layer(s.model[0], features=[0.5], feature_dim=1), "features: expected"),
        (lambda s: s.register_layer(s.model[0], mask_fn=3), "give mask_fn"),
        (lambda s: s.unregister_layer("9"), 'no layer "9"'),
        (lambda s: s.get_mask("9"), 'no layer "9"'),
        (lambda s: s.get_mask(), "a name or a layer"),
        (lambda s: s.load_state_dict({}), "not a sparsifier's state dict"),
        (lambda s: s.load_state_dict(watching(nn.ModuleDict({"a": nn.ReLU()}))[1].state_dict()), 'no layer "a"'),
    ],
)
def test_bad_arguments_leave_the_hooks_as_they_were(call, message):
    model, sparsifier = watching()
    before = hooks(model)
    with pytest.raises(sf.ConfigError, match=message):
        call(sparsifier)
    model(torch.randn(2, 24))
    sparsifier.step()
    assert hooks(model) == before and list(sparsifier.data_groups) == list(sparsifier.state) == ["0"]


def test_registering_again_warns_and_replaces():
    model, sparsifier = watching()
    with pytest.warns(UserWarning, match="registered already"):
        sparsifier.register_layer(model[0], aggregate_fn=torch.add)
    model(x := torch.randn(2, 24))
    assert torch.equal(sparsifier.data_groups["0"]["data"], x)


def test_a_squash_without_hooks_is_recorded_as_such_and_can_be_changed():
    x = torch.randn(4, 24)
    model, sparsifier = squashed(x)
    masked = model(x)
    sparsifier.squash_mask(attach_sparsify_hook=False)
    sf.ActivationSparsifier(other := mlp()).load_state_dict(sparsifier.state_dict())
    assert not any(hooks(model) + hooks(other))
    sparsifier.squash_mask()
    sparsifier.squash_mask()
    assert torch.equal(model(x), masked) and len(hooks(model)[1]) == 1
    sparsifier.squash_mask(False)
    sparsifier.unregister_layer("0")


def test_loading_into_a_live_sparsifier_counts_inputs_once_and_leaves_the_dict_alone():
    (model, sparsifier), x = watching(), torch.rand(2, 24)
    model(x)
    sparsifier.load_state_dict(saved := sparsifier.state_dict())
    model(x)
    assert torch.equal(sparsifier.data_groups["0"]["data"], 2 * x)
    assert saved["state"]["0"]["mask"].is_sparse and torch.equal(saved["data_groups"]["0"]["data"], x)
    assert not {"hook", "layer"} & saved["data_groups"]["0"].keys()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])
def test_copies_are_independent(clone):
    (model, sparsifier), x = watching(), torch.rand(2, 24)
    clone(model)(x)
    other = clone(sparsifier)
    other.model(x)
    other.step()
    other.squash_mask()
    assert "data" not in sparsifier.data_groups["0"] and len(hooks(other.model)[1]) == 1
    assert torch.equal(clone(other.model)(x), model(x * other.get_mask("0")))


def test_a_state_dict_with_lambdas_is_saved_and_loaded_with_torchs_defaults():
    (model, sparsifier), x, file = watching(aggregate=lambda a, b: a + b), torch.rand(2, 24), io.BytesIO()
    sparsifier.register_layer(model[2], mask_fn=lambda data: data > 0)
    model(x)
    torch.save(copy.deepcopy(sparsifier.state_dict()), file)
    saved = torch.load(io.BytesIO(file.getvalue()))
    other = watching(copy.deepcopy(mlp()), aggregate=torch.add)[1]
    with pytest.raises(sf.ConfigError, match="2: give mask_fn"):  # the default must not stand in for the layer's own
        other.load_state_dict(saved)
    other.register_layer(other.model[2], mask_fn=lambda data: data > 0)
    other.load_state_dict(saved)
    for each in sparsifier, other:
        each.step()
    torch.testing.assert_close(other.state, sparsifier.state)


def test_no_graph_is_kept_and_inference_mode_works():
    model = mlp()
    sparsifier = watching(model, model[2])[1]
    with torch.inference_mode():
        model(torch.randn(2, 24))
    model(torch.randn(3, 24))
    assert not sparsifier.data_groups["2"]["data"].requires_grad
    with torch.inference_mode():
        sparsifier.step()
    sparsifier.squash_mask()
    model(torch.randn(2, 24)).sum().backward()
    assert not model[2].weight.grad[:, sparsifier.get_mask("2") == 0].any()


def test_the_input_keeps_its_dtype_and_masked_infinity_is_zero():
    model, sparsifier = squashed(x := torch.randn(4, 24))
    expected = model(x)
    x[:, sparsifier.get_mask("0") == 0] = math.inf
    assert torch.equal(model(x), expected)
    torch.testing.assert_close(model.bfloat16()(x.bfloat16()), expected.bfloat16(), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("features", [None, [[0, 1], 2]])
def test_compile_with_fullgraph_collects_and_masks(features):
    (model, sparsifier), x = watching(features=features, feature_dim=1), torch.randn(4, 3, 24)
    expected = squashed(x, copy.deepcopy(mlp()), features=features, feature_dim=1)[1]
    torch.compiler.reset()
    torch.compile(model, fullgraph=True, backend="aot_eager")(x).sum().backward()
    sparsifier.step()
    torch.testing.assert_close(sparsifier.state, expected.state)
    sparsifier.squash_mask()
    torch.compiler.reset()
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))


@pytest.mark.parametrize("features", [None, [[0, 1], 2]])
def test_squashed_masks_are_saved_with_the_model(features, tmp_path):
    model = squashed(x := torch.randn(4, 3, 24), features=features, feature_dim=1)[0]
    sf.save(model, tmp_path)
    assert torch.equal(sf.load(tmp_path, mlp())(x), model(x))


def test_compress_drops_the_columns_of_a_squashed_channel_mask():
    model, sparsifier = squashed(x := torch.randn(4, 24))
    expected = model(x)
    sf.compress(model)
    assert model[0].values.shape == (40, 12)
    torch.testing.assert_close(model(x), expected)
    with pytest.raises(sf.ConfigError, match="has been replaced"):
        sparsifier.squash_mask(False)
    sparsifier.unregister_layer("0")
    torch.testing.assert_close(model(x), expected)


def test_loading_into_a_copy_of_the_model_applies_the_mask_once():
    model, sparsifier = squashed(x := torch.randn(4, 24), mask=lambda data: 2 * above_median(data))
    sf.ActivationSparsifier(other := copy.deepcopy(model)).load_state_dict(sparsifier.state_dict())
    assert torch.equal(other(x), model(x))


def test_no_part_of_an_aggregate_stays_infinite():
    assert aggregate_of(torch.maximum, torch.randn(4, 3, 5), torch.randn(2, 5, 5)).isfinite().all()
