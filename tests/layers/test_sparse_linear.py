import copy
import pickle

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import sparseframe as sf
from support import assert_linear, pruned_linear


@pytest.fixture(params=[("csr", 0.7), ("nm", "2:4")], ids=["csr", "nm"])
def pair(request):
    dense = pruned_linear(11, 22, request.param[1])
    return sf.SparseLinear.from_dense(dense, request.param[0]), dense


def test_gradients_equal_the_dense_ones_at_the_stored_entries(pair):
    layer, dense = pair
    x, upstream = torch.randn(3, 5, 22, requires_grad=True), torch.randn(3, 5, 11)
    found = torch.autograd.grad(layer(x), (x, layer.bias, layer.values), upstream)
    expected = torch.autograd.grad(dense(x), (x, dense.bias, dense.weight), upstream)
    torch.testing.assert_close(found[:2], expected[:2])
    layer.values.data = found[2]
    torch.testing.assert_close(layer.to_dense().weight, expected[2] * (dense.weight != 0))


def test_gradcheck(pair):
    layer = pair[0].double()

    def call(x, values):
        return torch.func.functional_call(layer, {"values": values}, (x,))

    assert torch.autograd.gradcheck(call, (torch.randn(2, 22).double().requires_grad_(), layer.values), fast_mode=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_transforms_see_the_layer(pair):
    layer, dense = pair
    x = torch.randn(4, 22)
    with torch.no_grad():
        torch.testing.assert_close(torch.vmap(layer)(x), dense(x))
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x))).tangent
    torch.testing.assert_close(tangent, x @ dense.weight.T)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("way", ["compile", "export", "trace"])
def test_graphs_compute_on_new_input(pair, way):
    if way == "trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has dropped jit.trace")
    layer, dense = pair
    with torch.no_grad():
        example = torch.randn(4, 22)
        graph = {
            "compile": lambda: torch.compile(layer, fullgraph=True, backend="aot_eager"),
            "export": lambda: torch.export.export(layer, (example,)).module(),
            "trace": lambda: torch.jit.trace(layer, example),
        }[way]()
    assert_linear(graph, dense, torch.randn(4, 22))


def test_copies_are_independent(pair):
    layer, dense = pair
    assert_linear(layer, dense, torch.randn(2, 22))
    with torch.inference_mode():
        made_in_inference_mode = copy.deepcopy(layer)
    counterparts = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), made_in_inference_mode
    layer.values.data.zero_()
    for counterpart in counterparts:
        assert_linear(counterpart, dense, torch.randn(2, 22))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_dtypes(pair, dtype):
    layer, dense = (module.to(dtype) for module in pair)
    x = torch.randn(4, 22, dtype=dtype)
    torch.testing.assert_close(layer(x), dense(x))


def test_autocast_gives_what_a_dense_layer_gives(pair):
    layer, dense = pair
    x = torch.randn(4, 22).bfloat16()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(layer(x), dense(x), atol=0.02, rtol=0.02)


def test_nothing_is_served_stale(pair):
    layer, dense = pair
    x, other = torch.randn(3, 22), pruned_linear(11, 22, "1:4")
    assert_linear(layer, dense, x)
    layer.values.data = layer.values.data * 2
    dense.weight.data *= 2
    assert_linear(layer, dense, x)
    assert_linear(layer.share_memory(), dense, x)
    layer.load_state_dict(sf.SparseLinear.from_dense(other, layer.layout).state_dict())
    assert_linear(layer, other, x)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "x", [torch.ones(3, 21), torch.ones(22, 3), torch.tensor(1.0), torch.ones(22).double(), torch.ones(22).int()]
)
def test_wrong_input_is_refused(pair, x, grad):
    with torch.set_grad_enabled(grad), pytest.raises(sf.TensorError):
        pair[0](x)


@pytest.mark.parametrize(
    "damage",
    [
        lambda layer: layer.starts.add_(8),
        lambda layer: layer.columns.fill_(200),
        lambda layer: setattr(layer, "targets", layer.targets[:-1].clone()),
        lambda layer: setattr(layer.values, "data", layer.values.data[:8]),
        lambda layer: setattr(layer.bias, "data", layer.bias.data[:8]),
        lambda layer: setattr(layer.bias, "data", layer.bias.data.half()),
    ],
)
@pytest.mark.parametrize("grad", [False, True])
def test_tensors_changed_after_a_call_are_checked_again(damage, grad):
    layer, x = sf.SparseLinear.from_dense(pruned_linear(11, 22, 0.5), "csr"), torch.randn(2, 22)
    with torch.set_grad_enabled(grad):
        layer(x)
        damage(layer)
        with pytest.raises(sf.TensorError):
            layer(x)


def test_the_operator_checks_what_it_is_given():
    layer = sf.SparseLinear.from_dense(pruned_linear(16, 32, "2:4"), "nm")
    indices = [layer.positions, layer.pattern]
    with pytest.raises(sf.TensorError, match="counts of values and positions"):
        torch.ops.sparseframe.linear(torch.ones(64), None, layer.values, indices, "positions pattern", "nm", 16, 64)


def test_the_weight_reads_like_the_dense_one_and_refuses_writes(pair, monkeypatch):
    layer, dense = pair
    assert torch.equal(layer.weight.T + 1, dense.weight.T + 1)
    for write in (
        lambda w: w.zero_(),
        lambda w: w.data.add_(2),
        lambda w: w.detach().zero_(),
        lambda w: w.__setitem__(0, 1),
        nn.init.normal_,
    ):
        with pytest.raises(sf.TensorError, match="read-only"):
            write(layer.weight)
    with pytest.raises(sf.TensorError, match="read-only"):
        layer.weight = dense.weight
    layer.weight.data.div_(4)
    assert torch.equal(layer.weight, dense.weight / 4)
    monkeypatch.setattr(layer, "_dense_weight", pytest.fail)
    assert (layer.weight.shape, layer.weight.dtype, layer.weight.device.type) == ((11, 22), torch.float32, "cpu")


def test_from_dense_leaves_its_source_alone(pair):
    layer, dense = pair
    layer.bias.data.zero_()
    assert dense.bias.count_nonzero() == 11
    with pytest.raises(sf.ConfigError, match="not Conv2d"):
        sf.SparseLinear.from_dense(nn.Conv2d(4, 4, 1))


def test_from_dense_refuses_a_layer_that_computes_something_else():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(sf.ConfigError, match="forward of its own"):
        sf.SparseLinear.from_dense(Doubled(4, 4))


def test_jagged_input(pair):
    layer, dense = pair
    x = torch.nested.nested_tensor([torch.randn(2, 22), torch.randn(5, 22)], layout=torch.jagged)
    torch.testing.assert_close((layer(x) - dense(x)).values(), torch.zeros(7, 11))
