"""SparseLinear trains in every layout as a masked dense layer does."""

import copy
import pickle

import pytest
import torch
from torch import nn

import sparseframe as sf
import tiny_models
from support import LargestTensor, mlp, pruned_linear

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (... tensor support|invariant checks)")
PATTERNS = {"csr": 0.7, "nm": "2:4", "coo": 0.7, "torch_csr": 0.7, "csc": 0.7, "bsr": "50% 4x2", "bsc": "50% 2x4"}
every_layout = pytest.mark.parametrize("layout", PATTERNS)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def both(layout):
    """A masked model and its compressed counterpart."""
    dense = mlp()
    sf.prune(dense, PATTERNS[layout], exclude="4")
    sparse = copy.deepcopy(dense)
    sf.compress(sparse, layout=layout)
    for layer in dense[0], dense[2]:
        layer.weight.register_hook(lambda grad, layer=layer: grad * layer.weight_mask)
    return sparse, dense


def train(model, optimizer, call=None):
    for step in range(3):
        optimizer.zero_grad()
        for part in torch.randn(2, 5, 24, generator=torch.Generator().manual_seed(step)):
            ((call or model)(part.to(model[4].weight)) - 1).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


def assert_same_weights(sparse, dense):
    for k in 0, 2, 4:
        torch.testing.assert_close(sparse[k].weight + 0, dense[k].weight, atol=1e-4, rtol=1e-4)


@every_layout
@pytest.mark.parametrize("make", [lambda p: torch.optim.SGD(p, 0.1, 0.9, weight_decay=0.1), torch.optim.AdamW])
def test_stock_optimizers_with_clipping_and_accumulation_then_copies_and_a_checkpoint(tmp_path, layout, make):
    sparse, dense = both(layout)
    for model in sparse, dense:
        train(model, make(model.parameters()))
    sf.save(sparse, tmp_path)
    other = both(layout)[0]
    other.load_state_dict(sparse.state_dict())
    counterparts = [copy.deepcopy(sparse), pickle.loads(pickle.dumps(sparse)), sf.load(tmp_path, model=mlp()), other]
    for model in dense, *counterparts, sparse.double():
        train(model, make(model.parameters()))
    for model in *counterparts, sparse.float():
        assert model[0].layout == layout
        assert_same_weights(model, dense)


@every_layout
@pytest.mark.parametrize("way", ["compile", "export"])
def test_graphs_train(layout, way):
    sparse, dense = both(layout)
    torch.compiler.reset()
    if way == "compile":
        graph = torch.compile(sparse, fullgraph=True, backend="aot_eager")
    else:
        graph = torch.export.export(sparse, (torch.randn(5, 24),)).module()
    train(sparse, torch.optim.SGD(sparse.parameters(), 0.1), graph)
    train(dense, torch.optim.SGD(dense.parameters(), 0.1))
    assert_same_weights(sparse, dense)


@pytest.mark.parametrize("layout", ["csr", "nm", "coo", "bsc"])
def test_opcheck(layout):
    layer = both(layout)[0][0]
    x, grad = torch.randn(3, 2, 24, requires_grad=True), torch.randn(3, 2, 40, requires_grad=True)
    for name, first in ("linear", (x, layer.bias)), ("input_gradient", (grad,)), ("value_gradient", (grad, x)):
        values = layer.values.detach() if name == "value_gradient" else layer.values
        results = torch.library.opcheck(getattr(torch.ops.sparseframe, name), (*first, values, *layer._structure()))
        assert set(results.values()) == {"SUCCESS"}
    operands = (tensor.detach() for tensor in (grad, x, layer.values))
    results = torch.library.opcheck(torch.ops.sparseframe.gradients, (*operands, *layer._structure()))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(("layout", "pattern"), [("csr", 0.5), ("csr", 0.97), ("nm", "2:4"), ("bsr", "50% 4x4")])
@pytest.mark.parametrize("rows", [3, 300])
def test_each_gradient_is_right_alone_and_with_the_other(layout, pattern, rows):
    dense, x = pruned_linear(1100, 900, pattern).requires_grad_(), torch.randn(rows, 900, requires_grad=True)
    layer, grad = sf.SparseLinear.from_dense(dense, layout), torch.randn(rows, 1100)
    of_input, of_weight = torch.autograd.grad(dense(x), (x, dense.weight), grad)
    expected = of_input, of_weight * dense.weight.bool()
    together = torch.autograd.grad(layer(x), (x, layer.values), grad)
    of_values = torch.autograd.grad(layer(x.detach()), layer.values, grad)[0]
    alone = torch.autograd.grad(layer.requires_grad_(False)(x), x, grad)[0], of_values
    for found, values in together, alone:
        layer.values.data = values
        torch.testing.assert_close((found, layer.weight + 0), expected, atol=1e-3, rtol=1e-4)


@every_layout
def test_gradgradcheck(layout):
    layer = sf.SparseLinear.from_dense(pruned_linear(8, 8, PATTERNS[layout]), layout).double()

    def call(x, values):
        return torch.func.functional_call(layer, {"values": values}, (x,)).sin()

    x = torch.randn(2, 8).double().requires_grad_()
    assert torch.autograd.gradgradcheck(call, (x, layer.values), fast_mode=True)


@every_layout
@pytest.mark.parametrize("target", ["coo", "csr", "csc", "bsr", "bsc"])
def test_to_and_from_torchs_tensors_with_stored_zeros(layout, target):
    dense = pruned_linear(16, 24, PATTERNS[layout])
    layer, mask = sf.SparseLinear.from_dense(dense, layout), dense.weight != 0
    layer.values.data[0] = 0
    with torch.sparse.check_sparse_tensor_invariants():
        tensor = layer.to_sparse(getattr(torch, f"sparse_{target}")).clone()
    assert tensor.values().numel() == mask.sum() and torch.equal(tensor.to_dense(), layer.weight)
    for back in (
        sf.SparseLinear.from_sparse(tensor, dense.bias),
        sf.SparseLinear.from_sparse(tensor, dense.bias, layout),
    ):
        torch.testing.assert_close(back(torch.eye(24)), layer(torch.eye(24)))
        back.values.data.fill_(1)
        assert torch.equal(back.weight != 0, mask)
    assert sf.SparseLinear.from_sparse(tensor).to_sparse().layout == tensor.layout


def test_blocks_are_read_from_the_weight():
    assert sf.SparseLinear.from_dense(pruned_linear(60, 48, "75% 6x4"), "bsr").block.tolist() == [6, 4]
    assert sf.SparseLinear.from_dense(pruned_linear(60, 48, 0.5), "bsc").block.tolist() == [1, 1]


@every_layout
def test_no_entries_and_an_empty_batch(layout):
    dense = nn.Linear(8, 8)
    dense.weight.data.zero_()
    layer = sf.SparseLinear.from_dense(dense, layout)
    for rows in 0, 3:
        x = torch.randn(rows, 8, requires_grad=True)
        (y := layer(x)).sum().backward()
        assert torch.equal(y, dense(x)) and not x.grad.any() and layer.values.grad.shape == layer.values.shape


@pytest.mark.parametrize("layout", ["coo", "torch_csr", "csc", "bsr", "bsc"])
def test_a_damaged_state_is_refused_and_changes_nothing(layout):
    layer, x = both(layout)[0][0], torch.randn(2, 24)
    expected = layer(x)
    for key, tensor in layer.state_dict().items():
        damages = [tensor[..., :-1]] + ([] if tensor.is_floating_point() else [tensor + 1000, -tensor, tensor.float()])
        for damaged in damages:
            with pytest.raises(sf.TensorError):
                layer.load_state_dict(layer.state_dict() | {key: damaged})
    assert torch.equal(layer(x), expected)


@pytest.mark.parametrize("layout", [None, "csr", "csc"])
def test_a_huge_layer_takes_memory_by_its_entries(layout):
    places, x = torch.randint(50_000, (2, 8000)), torch.randn(2, 50_000, requires_grad=True)
    weight = torch.sparse_coo_tensor(places, torch.randn(8000), (50_000, 50_000), check_invariants=True)
    with LargestTensor() as largest:
        (y := sf.SparseLinear.from_sparse(weight, layout=layout)(x)).sum().backward()
    assert largest.bytes < 2**22
    torch.testing.assert_close((y, x.grad), ((weight @ x.T).T, (weight.t() @ torch.ones(50_000, 2)).T))


def test_a_compressed_transformer_is_fine_tuned_as_it_is_and_saved(tmp_path):
    model, tokens = tiny_models.gpt2(), torch.randint(16, (4, 8))
    sf.prune(model, "2:4")
    sf.compress(model, layout="nm")
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.01), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
    sf.save(model, tmp_path)
    assert losses[-1] < losses[0] / 2
    assert torch.equal(sf.load(tmp_path)(tokens).logits, model(tokens).logits)


def test_training_goes_on_after_loading_another_count_in_inference_mode():
    layer, x = sf.SparseLinear.from_dense(pruned_linear(8, 8, 0.5), "csc"), torch.ones(8)
    (still_alive := layer(x).sum()).backward()
    with torch.inference_mode():
        other = sf.SparseLinear.from_sparse(torch.eye(8).to_sparse_csc(), torch.ones(8))
        layer.load_state_dict(other.state_dict())
    for each in layer, other:
        each(x).sum().backward()
        assert each.values.grad.tolist() == [1] * 8 and still_alive.requires_grad


def test_a_layer_on_the_meta_device_does_not_pretend_to_compute():
    layer = both("csr")[0][0].to("meta")
    assert layer(torch.ones(3, 24, device="meta")).shape == (3, 40)
    for x in torch.ones(3, 24), torch.ones(3, 23, device="meta"):
        with pytest.raises(sf.TensorError):
            layer(x)


def test_autocast_does_not_squeeze_the_input_into_a_float16_weights_range():
    with torch.autocast("cpu"):
        assert both("nm")[0][0].half()(torch.full((24,), 1e5)).isfinite().all()


def test_conversions_keep_the_blocks_and_say_which_kind_of_layout_they_take():
    tensor = torch.ones(8, 8).to_sparse_bsr((2, 2))
    layer = sf.SparseLinear.from_sparse(tensor, layout="bsr")
    assert layer.to_sparse().values().shape == (16, 2, 2)
    for call in lambda: layer.to_sparse("csr"), lambda: sf.SparseLinear.from_sparse(tensor, layout=torch.sparse_bsr):
        with pytest.raises(sf.ConfigError, match="such as"):
            call()


@needs_gpu
@every_layout
def test_training_on_a_gpu(layout):
    sparse, dense = both(layout)
    for model in sparse.cuda(), dense:
        train(model, torch.optim.SGD(model.parameters(), 0.1))
    assert_same_weights(sparse.cpu(), dense)


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_2_of_4_on_sparse_tensor_cores(dtype):
    if torch.cuda.get_device_capability() < (8, 0) or not torch.backends.cusparselt.is_available():
        pytest.skip("this GPU or torch has no sparse tensor cores")
    dense, x = pruned_linear(128, 256, "2:4"), torch.randn(3, 5, 256).to("cuda", dtype)
    layer, dense = sf.SparseLinear.from_dense(dense, "nm").to(x), dense.to(x)
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(layer(x), dense(x), atol=0.05, rtol=0.02)
            for tensor in layer.values, dense.weight:
                tensor *= 2
    assert isinstance(layer._prepared._semi_structured._weight, torch.sparse.SparseSemiStructuredTensor)


@pytest.fixture
def packed(monkeypatch):
    """The weights for sparse tensor cores. A dense matrix on the CPU stands in for torch's form."""
    found = []
    monkeypatch.setattr("sparseframe.layers.sparse.fallbacks._is_on_cuda", lambda values: True)
    monkeypatch.setattr("sparseframe.layers.sparse.fallbacks._has_cores", lambda device: True)
    monkeypatch.setattr(torch.sparse, "to_sparse_semi_structured", lambda matrix: found.append(matrix) or matrix)
    return found


def test_sparse_tensor_cores_follow_a_fused_optimizer(packed):
    layer = sf.SparseLinear.from_dense(pruned_linear(64, 128, "2:4").bfloat16(), "nm")
    optimizer, x = torch.optim.AdamW(layer.parameters(), 0.1, fused=True), torch.randn(3, 128).bfloat16()
    for is_frozen in False, False, True:
        layer(x).square().sum().backward()
        layer(x)
        optimizer.step()
        assert torch.equal(layer.requires_grad_(not is_frozen)(x), layer.to_dense()(x))
    assert packed


@pytest.mark.parametrize("how", ["plainly", "autocast", "compiled"])
@torch.no_grad()
def test_sparse_tensor_cores_get_each_call_and_pack_a_weight_once(how, packed):
    dtype = torch.float32 if how == "autocast" else torch.bfloat16
    dense, x = pruned_linear(64, 128, "2:4").to(dtype), torch.randn(3, 5, 128, dtype=dtype)
    layer = sf.SparseLinear.from_dense(dense, "nm")
    call = torch.compile(layer, backend="aot_eager", fullgraph=True) if how == "compiled" else layer
    for count in 1, 2:
        with torch.autocast("cpu", enabled=how == "autocast"):
            for _ in range(3):
                assert torch.equal(call(x), dense(x))
        assert len(packed) == count
        for tensor in layer.values, dense.weight:
            tensor *= 2
