"""The built-in layouts and their kernels, through SparseLinear, against dense matmuls."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sparseframe as sf
from support import assert_linear, pruned_linear, quick

LAYOUTS = [("csr", 0.8), ("nm", "2:4")]


def thinned(outputs, inputs, pattern):
    """With some groups, rows and columns emptier than the pattern allows."""
    dense = pruned_linear(outputs, inputs, pattern)
    dense.weight.data *= (
        (torch.rand(outputs, inputs) < 0.9) & (torch.rand(outputs, 1) < 0.9) & (torch.rand(inputs) < 0.9)
    )
    return dense


@quick
@given(st.integers(1, 300), st.integers(1, 450), st.sampled_from([0.0, 0.7, 0.99, "1:2", "1:4", "3:4", "3:8", "8:16"]))
def test_packing_is_exact(outputs, inputs, pattern):
    dense = thinned(outputs, inputs, pattern)
    for layout in ["csr", "nm"] if isinstance(pattern, str) else ["csr"]:
        assert torch.equal(sf.SparseLinear.from_dense(dense, layout).to_dense().weight, dense.weight)


@pytest.mark.parametrize(("layout", "pattern"), LAYOUTS)
def test_every_row_count(layout, pattern, threads):
    dense = thinned(275, 403, pattern)
    layer = sf.SparseLinear.from_dense(dense, layout)
    for count in 1, 2, 3:
        threads(count)
        for rows in *range(140), 255, 513:
            assert_linear(layer, dense, torch.randn(rows, 403))


@quick
@given(st.integers(1, 2000), st.integers(17, 500), st.integers(1, 150), st.sampled_from(LAYOUTS))
def test_any_shape(outputs, inputs, rows, case):
    dense = pruned_linear(outputs, inputs, case[1], bias=bool(outputs % 2))
    assert_linear(sf.SparseLinear.from_dense(dense, case[0]), dense, torch.randn(rows, inputs))


@pytest.mark.parametrize("pattern", ["1:4", "3:4", "3:8", "8:16"])
def test_other_nm_patterns(pattern):
    dense = thinned(37, 203, pattern)
    layer = sf.SparseLinear.from_dense(dense, "nm")
    assert ":".join(map(str, layer.pattern.tolist())) == pattern
    for rows in 1, 3, 30:
        assert_linear(layer, dense, torch.randn(rows, 203))


@pytest.mark.parametrize("layout", ["csr", "nm"])
@pytest.mark.parametrize(
    ("outputs", "inputs", "pattern"), [(1, 1, "1:4"), (1, 9, "1:4"), (9, 1, "1:4"), (20, 30, None)]
)
def test_tiny_and_empty_weights(layout, outputs, inputs, pattern):
    dense = pruned_linear(outputs, inputs, pattern or "1:4")
    if pattern is None:
        dense.weight.data.zero_()
    for rows in 1, 30:
        assert_linear(sf.SparseLinear.from_dense(dense, layout), dense, torch.randn(rows, inputs))


@pytest.mark.parametrize(("layout", "pattern"), LAYOUTS)
def test_input_of_any_rank_and_stride(layout, pattern):
    dense = pruned_linear(20, 24, pattern)
    layer, big = sf.SparseLinear.from_dense(dense, layout), torch.randn(6, 24, 48)
    views = big[0, 0, :24], big[..., ::2], big.transpose(1, 2), big[0, :1, 1:25].expand(5, 24), big[:0, :, :24]
    for x in *views, big.flatten()[1:49].view(2, 1, 1, 24):
        assert_linear(layer, dense, x)


@pytest.mark.parametrize(("layout", "pattern"), LAYOUTS)
@pytest.mark.parametrize("rows", [3, 20, 70])
def test_nan_stays_in_its_row_and_its_call(layout, pattern, rows):
    dense = pruned_linear(37, 203, pattern)
    layer, x = sf.SparseLinear.from_dense(dense, layout), torch.randn(rows, 203)
    x[1] = math.nan
    with torch.no_grad():
        assert layer(x).isnan().any(1).tolist() == [row == 1 for row in range(rows)]
        layer(torch.full((rows, 203), math.nan))
    assert_linear(layer, dense, torch.randn(rows, 203))


def test_nm_refuses_a_weight_without_the_pattern():
    with pytest.raises(sf.PatternError, match="fullest groups are 4:4, 8:8, 16:16"):
        sf.SparseLinear.from_dense(nn.Linear(16, 4), "nm")


@pytest.mark.parametrize(("pattern", "layout", "limit"), [("2:4", "nm", 0.65), (0.9, "csr", 0.2)])
def test_size_in_memory(pattern, layout, limit):
    dense = pruned_linear(768, 768, pattern)
    layer = sf.SparseLinear.from_dense(dense)
    assert layer.layout == layout
    assert (
        sum(t.untyped_storage().nbytes() for t in (*layer.parameters(), *layer.buffers())) < limit * dense.weight.nbytes
    )


@pytest.mark.parametrize(("layout", "pattern"), LAYOUTS)
@quick
@given(data=st.data())
def test_damaged_indices_are_refused_or_mean_what_the_kernel_computes(layout, pattern, data):
    torch.manual_seed(0)
    layer = sf.SparseLinear.from_dense(pruned_linear(140, 203, pattern), layout)
    state = {key: tensor.clone() for key, tensor in layer.state_dict().items()}
    key = data.draw(st.sampled_from([name for name, _ in layer.named_buffers()]))
    limits = torch.iinfo(state[key].dtype)
    number = st.integers(0, 255) | st.integers(limits.min, limits.max)
    state[key][data.draw(st.integers(0, len(state[key]) - 1))] = data.draw(number)
    before = layer.to_dense()
    try:
        layer.load_state_dict(state)
    except sf.TensorError:
        assert torch.equal(layer.weight, before.weight)
    for rows in 1, 30:
        assert_linear(layer, layer.to_dense(), torch.randn(rows, 203))
