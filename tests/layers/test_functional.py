"""`sf.linear` and `sf.to_dense` in torch's five sparse layouts, against dense autograd."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import linear as dense_linear

import sparseframe as sf
from sparseframe.layers.sparse import structure
from sparseframe_layouts.torch_layouts import strips
from support import LargestTensor, quick

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (... tensor support|invariant checks)")
KINDS = ["coo", "uncoalesced", "csr", "csc", "bsr", "bsc"]
every_kind = pytest.mark.parametrize("kind", KINDS)


def stored(tensor):
    return tensor._values() if tensor.is_sparse else tensor.values()


def indices_of(tensor):
    if tensor.is_sparse:
        return [tensor._indices()]
    by_rows = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    return [tensor.crow_indices(), tensor.col_indices()] if by_rows else [tensor.ccol_indices(), tensor.row_indices()]


def rebuilt(like, values, indices=None):
    indices = indices_of(like) if indices is None else indices
    if like.is_sparse:
        return torch.sparse_coo_tensor(*indices, values, like.shape, check_invariants=False)
    return torch.sparse_compressed_tensor(*indices, values, like.shape, layout=like.layout, check_invariants=False)


def make(kind, shape=(8, 12), block=(2, 3), density=0.4, dtype=torch.float32, batch=(), dense=(), index=torch.int64):
    """A sparse leaf that also stores zeros, its dense reference, and the mask of what is stored."""
    grid = torch.rand(shape[0] // block[0], shape[1] // block[1]) < density
    grids = torch.stack([grid.roll(k, 1) for k in range(torch.Size(batch).numel())]).view(*batch, *grid.shape)
    mask = grids.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    mask = mask.view(*mask.shape, *[1] * len(dense)).expand(*mask.shape, *dense).contiguous()
    options = {"layout": getattr(torch, f"sparse_{kind.replace('uncoalesced', 'coo')}"), "dense_dim": len(dense)}
    pattern = mask.float().to_sparse(**options, blocksize=block if kind in ("bsr", "bsc") else None)
    values, indices = torch.randn(stored(pattern).shape).to(dtype), indices_of(pattern)
    values.view(-1)[::5] = 0
    reference = rebuilt(pattern, values).to_dense()
    if kind == "uncoalesced":
        values, indices = torch.cat([values.flip(0), values]) / 2, [torch.cat([indices[0].flip(1), indices[0]], 1)]
    sparse = rebuilt(pattern, values, [each if pattern.is_sparse else each.to(index) for each in indices])
    return (sparse.coalesce() if kind == "coo" else sparse).requires_grad_(), reference.requires_grad_(), mask


def assert_masked(grad, weight, expected, mask, **tolerance):
    assert grad.layout == weight.layout and stored(grad).numel() == mask.sum()
    canonical = weight.detach().coalesce() if weight.is_sparse else weight
    assert all(map(torch.equal, indices_of(grad), indices_of(canonical)))
    torch.testing.assert_close(grad.detach().to_dense(), (expected * mask).to(grad.dtype), **tolerance)


def compare(weight, reference, mask, x, **tolerance):
    x, bias = x.requires_grad_(), torch.randn(len(reference)).to(x.dtype).requires_grad_()
    wide = [t.detach().double().requires_grad_() for t in (x, reference, bias)]
    found, expected = sf.linear(x, weight, bias), dense_linear(*wide)
    upstream = torch.randn_like(found)
    found.backward(upstream)
    expected.backward(upstream.double())
    for ours, theirs in (found, expected), (x.grad, wide[0].grad), (bias.grad, wide[2].grad):
        torch.testing.assert_close(ours, theirs.to(x.dtype), **tolerance)
    assert_masked(weight.grad, weight, wide[1].grad, mask, **tolerance)


@every_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("index", [torch.int32, torch.int64], ids=str)
def test_outputs_and_gradients_for_every_dtype_rank_and_stride(kind, dtype, index):
    for x in torch.randn(12), torch.randn(5, 12), torch.randn(12, 3, 4).permute(2, 1, 0), torch.randn(0, 12):
        compare(*make(kind, dtype=dtype, index=index), x.to(dtype))


@quick
@given(
    st.sampled_from(KINDS),
    st.sampled_from([(1, 1), (4, 4), (2, 8), (3, 2), (8, 1)]),
    st.tuples(st.integers(1, 40), st.integers(1, 40)),
    st.sampled_from([0, 0.03, 0.5, 1]),
    st.sampled_from([1, 3, 16, 100, 130, 257]),
)
def test_any_shape(kind, block, grid, density, rows):
    shape = block[0] * grid[0], block[1] * grid[1]
    compare(*make(kind, shape, block, density), torch.randn(rows, shape[1]), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["csr", "bsc"])
@pytest.mark.parametrize("shape", [(2200, 1100), (8, 70_000), (70_000, 8)])
def test_several_panels_and_threads(threads, kind, shape):
    threads(2)
    compare(*make(kind, shape, (4, 4), 0.1), torch.randn(130, shape[1]), atol=2e-3, rtol=1e-4)


@every_kind
def test_plain_torch_gives_the_same(monkeypatch, kind):
    monkeypatch.setenv("SPARSEFRAME_KERNELS", "torch")
    monkeypatch.setattr(strips, "Strips", pytest.fail)
    compare(*make(kind, (10, 15)), torch.randn(2, 3, 15))


@every_kind
def test_autocast(kind):
    (weight, reference, mask), x = make(kind), torch.randn(4, 12).bfloat16()
    with torch.autocast("cpu"):
        found, expected = (f(x, w, torch.ones(8)) for f, w in ((sf.linear, weight), (dense_linear, reference)))
    (found.sum() + expected.sum()).backward()
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0.02)
    assert_masked(weight.grad, weight, reference.grad, mask, atol=0.05, rtol=0.02)


@every_kind
def test_gradcheck_and_gradgradcheck(kind):
    weight = make(kind, (4, 6), dtype=torch.float64, density=0.7)[0].detach()
    weight = weight.coalesce() if kind == "uncoalesced" else weight

    class Wrap(torch.autograd.Function):  # torch's constructors have no backward for some layouts
        @staticmethod
        def forward(ctx, values):
            ctx.set_materialize_grads(False)
            return rebuilt(weight, values.detach().clone())

        @staticmethod
        def backward(ctx, grad):
            return None if grad is None else Unwrap.apply(grad)

    class Unwrap(torch.autograd.Function):
        @staticmethod
        def forward(ctx, sparse):
            return stored(sparse.detach()).clone()

        @staticmethod
        def backward(ctx, grad):
            return Wrap.apply(grad)

    given = [t.double().requires_grad_() for t in (stored(weight).clone(), torch.randn(3, 6), torch.randn(4))]
    for check in torch.autograd.gradcheck, torch.autograd.gradgradcheck:
        assert check(lambda v, x, bias: sf.linear(x, Wrap.apply(v), bias).sin(), given)
        assert check(lambda v: sf.to_dense(Wrap.apply(v)).sin(), given[:1])


@every_kind
def test_torchs_gradcheck_on_the_sparse_tensor_itself(kind):
    weight, x = make(kind, (4, 6), dtype=torch.float64, density=0.7)[0], torch.randn(3, 6).double().requires_grad_()
    assert torch.autograd.gradcheck(sf.linear, (x, weight), masked=True)
    assert torch.autograd.gradcheck(sf.to_dense, (weight,), masked=True)


@every_kind
def test_double_backward_onto_the_leaf(kind):
    weight, reference, mask = make(kind)
    x = torch.randn(3, 12, requires_grad=True)
    for function, w in (sf.linear, weight), (dense_linear, reference):
        of_x, of_w = torch.autograd.grad(function(x, w).square().sum(), (x, w), create_graph=True)
        (of_x.sum() + (sf.to_dense(of_w) * mask).square().sum() / 100).backward()
    assert_masked(weight.grad, weight, reference.grad, mask, atol=1e-3, rtol=1e-4)


@every_kind
def test_a_weight_that_is_used_often_and_accumulates(kind):
    weight, reference, mask = make(kind, (12, 12))
    seen, x = [], torch.randn(3, 12)
    weight.register_post_accumulate_grad_hook(seen.append)

    def loss(function, w):
        return function(function(x, w), w).sum() + sf.to_dense(w).square().sum()

    assert_masked(
        torch.autograd.grad(loss(sf.linear, weight), weight)[0],
        weight,
        *torch.autograd.grad(loss(dense_linear, reference), reference),
        mask,
    )
    assert weight.grad is None
    for _ in range(2):
        loss(sf.linear, weight).backward()
        loss(dense_linear, reference).backward()
    torch.testing.assert_close(weight.grad.to_dense(), reference.grad * mask)
    assert len(seen) == 2
    weight.grad.zero_()
    sf.to_dense(weight).sum().backward()
    assert torch.equal(weight.grad.to_dense(), mask.float())


@every_kind
def test_a_pattern_is_packed_once_and_nothing_is_stale(monkeypatch, kind):
    weight, reference, _ = make(kind, (14, 9))
    x, made, real = torch.randn(3, 9, requires_grad=True), [], strips.Strips
    monkeypatch.setattr(strips, "Strips", lambda *arguments: made.append(1) or real(*arguments))
    for scale in 1, 2, 4:
        copy = rebuilt(weight, stored(weight.detach()).clone(), [index.clone() for index in indices_of(weight)])
        for each in weight, copy.requires_grad_():
            (y := sf.linear(x, each)).sum().backward()
            torch.testing.assert_close(y, dense_linear(x, reference * scale))
        stored(weight.detach()).numpy()[...] *= 2
    assert len(made) == 2

    moved = indices_of(weight)[-1].numpy()
    moved[...] = moved.max(-1, keepdims=True) - moved
    expected = rebuilt(weight, stored(weight.detach())).to_dense()
    torch.testing.assert_close(sf.linear(x, weight), dense_linear(x, expected))


@pytest.mark.parametrize("kind", ["coo", "csr"])
def test_sgd_on_the_leaf_keeps_its_pattern(kind):
    weight, reference, mask = make(kind)
    x, optimizer = torch.randn(3, 12), torch.optim.SGD([weight, reference], 0.01, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        (sf.linear(x, weight).square().sum() + dense_linear(x, reference * mask).square().sum()).backward()
        optimizer.step()
    torch.testing.assert_close(sf.to_dense(weight), reference)


@every_kind
def test_a_weight_and_its_pattern_are_freed(kind):
    weight = make(kind, (22, 9))[0]
    sf.linear(torch.randn(2, 9), weight).sum().backward()
    references = [weakref.ref(weight), weakref.ref(structure.read(weight)[0])]
    del weight
    structure._latest.clear()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@every_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_no_dense_weight_is_ever_made(kind, dtype):
    weight, x = make(kind, (2000, 3000), density=0.001, dtype=dtype)[0], torch.randn(4, 3000).to(dtype).requires_grad_()
    with LargestTensor() as largest:
        of_x = torch.autograd.grad(sf.linear(x, weight).square().sum(), x, create_graph=True)[0]
        of_x.sum().backward()
    assert largest.bytes < 2000 * 3000 // 8


@every_kind
@pytest.mark.parametrize(("batch", "dense"), [((), ()), ((2, 3), ()), ((), (2,)), ((2,), (3, 2))])
def test_to_dense_batched_and_hybrid_without_a_coalesce(kind, batch, dense):
    sparse, reference, mask = make(kind, batch=batch, dense=dense)
    upstream = torch.randn(reference.shape[::-1]).permute(*reversed(range(reference.dim())))
    with torch.profiler.profile() as profile:
        found = sf.to_dense(sparse)
        found.backward(upstream)
    assert not [e.name for e in profile.events() if e.name.endswith("coalesce") or "to_sparse" in e.name]
    torch.testing.assert_close(found, reference)
    assert_masked(sparse.grad, sparse, upstream, mask)


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.complex64], ids=str)
def test_to_dense_of_other_dtypes_and_empty_shapes(dtype):
    for dense in torch.eye(3).to(dtype), torch.ones(0, 3, dtype=dtype), torch.ones(3, 0, dtype=dtype):
        for layout in torch.sparse_coo, torch.sparse_csr, torch.sparse_csc:
            assert torch.equal(sf.to_dense(dense.to_sparse(layout=layout)), dense)
    assert sf.to_dense(torch.ones((), dtype=dtype).to_sparse()).item() == 1


@every_kind
def test_damaged_indices_are_refused(kind):
    weight = make(kind, density=1)[0].detach()
    damages = [(-1, -1, 99, "outside 0 to"), (-1, 0, -1, "outside 0 to")]
    if not weight.is_sparse:
        damages += [(0, -1, 10**6, "never fall"), (0, 2, 1, "never fall"), (0, 0, 1, "from 0"), (1, 1, 0, "repeated")]
    for which, place, value, message in damages:
        indices = [index.clone() for index in indices_of(weight)]
        indices[which][..., place] = value
        for call in sf.to_dense, lambda w: sf.linear(torch.ones(12), w), sf.SparseLinear.from_sparse:
            with pytest.raises(sf.TensorError, match=message):
                call(rebuilt(weight, stored(weight), indices))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda w: (torch.ones(11), w), "takes 12 input features"),
        (lambda w: (torch.ones(12).double(), w), "the input is torch.float64"),
        (lambda w: (torch.ones(12), w, torch.ones(7)), "its bias has the shape"),
        (lambda w: (torch.ones(12), w, torch.ones(8).half()), "the bias is torch.float16"),
        (lambda w: (torch.ones(12), w, torch.ones(8, device="meta")), "on one device"),
        (lambda w: (torch.ones(12), w.to_dense()), "is dense"),
        (lambda w: ([1.0], w), "must be a torch tensor"),
        (lambda w: (torch.ones(12), make("csr", batch=(2,))[0]), "float matrix"),
        (lambda w: (torch.ones(12), torch.ones(8, 12).to_sparse(1)), "with dense axes"),
    ],
)
def test_mismatches_are_refused(arguments, message):
    with pytest.raises(sf.TensorError, match=message):
        sf.linear(*arguments(make("csr")[0].detach()))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_the_output_can_be_changed_in_place(dtype):
    (weight, reference, mask), x = make("csr", dtype=dtype), torch.randn(2, 3, 12).to(dtype)
    (sf.linear(x, weight).relu_().sum() + dense_linear(x, reference).relu_().sum()).backward()
    assert_masked(weight.grad, weight, reference.grad, mask)


@every_kind
def test_python_threads_lose_no_gradient(kind):
    weight, _, mask = make(kind)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: sf.linear(torch.ones(12), weight).sum().backward(), range(200)))
    assert_masked(weight.grad, weight, torch.tensor(200.0), mask)
    assert torch.equal(weight.grad.values(), torch.full_like(weight.grad.values(), 200))


@pytest.mark.parametrize("kind", ["coo", "csr", "csc", "bsr", "bsc"])
@pytest.mark.parametrize("change", [torch.t, torch.Tensor.double, torch.clone])
def test_gradients_reach_the_leaf_that_a_weight_was_made_from(kind, change):
    weight, reference, mask = make(kind, (12, 12))
    x = torch.randn(3, 12).to(change(reference).dtype)
    (sf.linear(x, change(weight)).sum() + dense_linear(x, change(reference)).sum()).backward()
    torch.testing.assert_close(weight.grad.to_dense(), reference.grad * mask)


def test_a_dense_gradient_from_torchs_own_product_is_kept():
    (weight, _, mask), x = make("csr"), torch.ones(1, 12)
    for function in dense_linear, sf.linear:
        function(x, weight).sum().backward()
    assert torch.equal(weight.grad, 1.0 + mask)


def test_transforms_are_refused():
    weight = make("csr")[0]
    with pytest.raises(sf.TensorError, match="use SparseLinear"):
        torch.vmap(lambda x: sf.linear(x, weight))(torch.ones(2, 12))
