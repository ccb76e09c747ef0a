"""The row format and the operators, against torch's packing and against the float operator."""

import math
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import sparseframe as sf
from sparseframe_quantization import operators, rows, torch_private
from support import LargestTensor, quick

every_width = pytest.mark.parametrize("bits", [8, 4, 2])
PEER = {8: "byte", 4: "4bit", 2: "2bit"}


def peer(bits, name):
    name = f"embedding_bag_{PEER[bits]}_{name}"
    return getattr(torch.ops.quantized, name, None) or pytest.skip(f"torch no longer has {name}")


def bag(weight, bits=8, options=None, **settings):
    return sf.quantize(nn.EmbeddingBag.from_pretrained(weight, **settings), bits=bits, options=options).model


def call(table, indices, offsets, bits=8, width=4, mode=0, weights=None, mapping=None, pruned=None, last=False):
    pruned = mapping is not None if pruned is None else pruned
    arguments = False, mode, pruned, weights, mapping, last, None, bits, width, torch.float32
    return operators.embedding_bag(table, torch.as_tensor(indices), torch.as_tensor(offsets), *arguments)


@pytest.fixture(params=["numba", "torch"])
def either_path(request, monkeypatch):
    monkeypatch.setenv("SPARSEFRAME_KERNELS", request.param)


@every_width
def test_rows_are_torchs_byte_for_byte(bits):
    weight = (torch.randn(5000, 24) + 3 * torch.randn(5000, 1)) * 10 ** torch.empty(5000, 1).uniform_(-9, 3)
    weight[:50], weight[50:60] = torch.randn(50, 1), 0
    assert torch.equal(bag(weight, bits).weight_quantized.rows, peer(bits, "prepack")(weight))


@every_width
@pytest.mark.parametrize("pruned", [0, 0.4])
def test_tables_move_both_ways_between_torchs_operator_and_ours(bits, pruned):
    weight, indices, offsets = torch.randn(50, 16), torch.randint(50, (30,)), torch.tensor([0, 4, 4, 20])
    layer = bag(weight, bits, {"prune_rows": pruned}, mode="sum")
    table, lookup = layer.weight_quantized, peer(bits, "rowwise_offsets")
    expected = lookup(table.rows, indices, offsets, False, 0, bool(pruned), None, table.mapping, False)
    torch.testing.assert_close(layer(indices, offsets), expected)
    theirs = peer(bits, "prepack")(weight)
    torch.testing.assert_close(call(theirs, indices, offsets, bits, 16), lookup(theirs, indices, offsets))
    torch.testing.assert_close(rows.unpack(theirs, 16, bits), peer(bits, "unpack")(theirs))


@pytest.mark.parametrize(
    ("bits", "width", "mode"),
    [(8, 1, "sum"), (8, 263, "max"), (4, 5, "max"), (4, 301, "mean"), (2, 7, "mean"), (2, 385, "sum")],
)
def test_narrow_odd_and_wide_rows(bits, width, mode):
    layer, indices = bag(torch.randn(7, width) - 1, bits, mode=mode), torch.randint(7, (90,))
    dense, offsets = rows.unpack(layer.weight_quantized.rows, width, bits), torch.tensor([0, 1, 1, 40])
    expected = functional.embedding_bag(indices, dense, offsets, mode=mode)
    torch.testing.assert_close(layer(indices, offsets), expected, atol=3e-5, rtol=1e-5)


@settings(quick, max_examples=150)
@given(
    mode=st.sampled_from(["sum", "weighted", "mean", "max"]),
    sizes=st.lists(st.integers(0, 40), min_size=1, max_size=5),
    padding=st.sampled_from([None, 0, 3, -1]),
    dtypes=st.tuples(*[st.sampled_from([torch.int32, torch.int64])] * 2),
    flags=st.tuples(*[st.booleans()] * 4),
)
def test_every_setting_equals_the_float_operator_on_the_dequantized_table(mode, sizes, padding, dtypes, flags):
    torch.manual_seed(len(sizes))
    (bits, width), (is_flat, has_last, is_pruned, is_plain) = (4, 19), flags
    arguments = {"mode": mode.replace("weighted", "sum"), "padding_idx": padding, "include_last_offset": has_last}
    shape = (sum(sizes),) if is_flat else (len(sizes), sizes[0] + 1)
    indices, weights = torch.randint(7, (*shape, 2))[..., 0], torch.randn(*shape, 2)[..., 0]
    offsets = torch.tensor([0, *sizes]).cumsum(0)[: None if has_last else -1] if is_flat else None
    weights = weights if mode == "weighted" else None
    layer = bag(torch.randn(7, width) - 1, bits, {"prune_rows": 0.3 * is_pruned}, **arguments)
    table = layer.weight_quantized
    dense = rows.unpack(table.rows, width, bits)
    dense = dense[table.mapping] * (table.mapping >= 0)[:, None] if is_pruned else dense
    expected = functional.embedding_bag(indices, dense, offsets, per_sample_weights=weights, **arguments)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARSEFRAME_KERNELS", "torch" if is_plain else "numba")
        found = layer(indices.to(dtypes[0]), offsets.to(dtypes[1]) if is_flat else None, weights)
        torch.testing.assert_close((found, layer.weight + 0), (expected, dense), atol=3e-5, rtol=1e-5)


@every_width
@pytest.mark.parametrize("width", [2, 5, 64])
def test_each_value_is_within_half_a_step(bits, width):
    weight = torch.randn(200, width)
    step = (weight.amax(1) - weight.amin(1)) / (2**bits - 1)
    layer = bag(weight, bits)
    errors = rows.unpack(layer.weight_quantized.rows, width, bits) - weight
    assert (errors.abs().amax(1) <= step / 2 + (1e-5 if bits == 8 else 4e-3)).all()
    assert layer.weight_quantized.error == pytest.approx(float(errors.norm() / weight.norm()), rel=1e-4)


@pytest.mark.parametrize(("mode", "expected"), [("sum", 6), ("mean", 3), ("max", 5)])
def test_the_cases_that_torch_gets_wrong(either_path, mode, expected):
    weight = torch.tensor([[1.0], [5], [9]]).repeat(1, 4)
    assert bag(weight, mode=mode)(torch.tensor([[0, 1]])).unique().item() == expected
    assert bag(weight, mode=mode, padding_idx=1)(torch.tensor([[0, 1]])).unique().item() == 1
    assert bag(weight, mode=mode)(torch.tensor([2, 0, 1, 1]), torch.tensor([0, 1, 1, 4]))[1::2].count_nonzero() == 0
    spare = bag(weight, mode=mode, include_last_offset=True)(torch.tensor([0, 1, 2]), torch.tensor([0, 2]))
    assert spare.unique().item() == expected


@pytest.mark.parametrize("bits", [4, 2])
def test_the_search_is_never_worse_and_at_least_as_good_as_torchs(bits):
    weight = torch.cat([torch.randn(300, 64), torch.randn(300, 64) ** 3, torch.randn(9, 1).expand(-1, 64)])
    tables = [bag(weight, bits, {"search": search}).weight_quantized.rows for search in (False, True)]
    plain, ours, theirs = (
        (rows.unpack(table, 64, bits) - weight).norm(dim=1) for table in (*tables, peer(bits, "prepack")(weight, True))
    )
    assert (ours <= plain * 1.00001).all() and ours.sum() < 0.92 * plain.sum() and ours.sum() <= theirs.sum()


@pytest.mark.parametrize("norm_type", [2.0, 1.0, math.inf])
def test_max_norm_is_applied_when_packing(norm_type):
    weight, indices = torch.randn(20, 16) * torch.rand(20, 1), torch.randint(20, (5, 3))
    original, layer = weight.clone(), bag(weight, max_norm=0.7, norm_type=norm_type)
    assert torch.equal(weight, original)
    expected = functional.embedding_bag(indices, weight, max_norm=0.7, norm_type=norm_type)
    torch.testing.assert_close(layer(indices), expected, atol=3e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_result_has_the_tables_dtype_and_follows_to(dtype):
    weight, indices = torch.randn(9, 19).to(dtype), torch.randint(9, (4, 3))
    weights, layer = torch.rand(4, 3).to(dtype), bag(weight, mode="sum")
    expected = functional.embedding_bag(indices, weight, mode="sum", per_sample_weights=weights)
    torch.testing.assert_close(layer(indices, per_sample_weights=weights), expected, atol=0.05, rtol=0)
    assert layer.float()(indices).dtype == layer.weight.dtype == torch.float32


@pytest.mark.parametrize("flat", [True, False])
def test_per_sample_weights_get_their_gradient(flat):
    layer = bag(torch.randn(6, 19), mode="sum", padding_idx=2, include_last_offset=True)
    indices, weights, scale = torch.randint(6, (3, 4)), torch.randn(3, 4, requires_grad=True), torch.randn(3, 19)
    arguments = (
        (indices.flatten(), torch.tensor([0, 5, 5, 10]), weights.flatten()) if flat else (indices, None, weights)
    )
    bags = torch.tensor([0] * 5 + [2] * 5 + [-1] * 2).view(3, 4) if flat else torch.arange(3)[:, None].expand(3, 4)
    expected = (layer.weight[indices] * scale[bags]).sum(-1) * (bags >= 0) * (indices != 2)
    torch.testing.assert_close(torch.autograd.grad(layer(*arguments), weights, scale)[0], expected)


def test_the_operators_pass_torchs_checks():
    table, indices = rows.pack(torch.randn(6, 19), 8), torch.randint(6, (3, 4))
    weights, format = torch.randn(3, 4, requires_grad=True), (8, 19, torch.float32)
    checks = [
        (operators.embedding_bag, (table, indices, None, False, 0, False, weights, None, False, 1, *format)),
        (operators.embedding, (table, indices, False, None, *format)),
    ]
    assert {result for check in checks for result in torch.library.opcheck(*check).values()} == {"SUCCESS"}


def test_without_torchs_private_checks_a_layer_uses_the_dispatcher(monkeypatch):
    layer = bag(torch.randn(6, 19))
    indices = torch.randint(6, (3, 4))
    expected = layer(indices)
    spy = Mock(wraps=operators.embedding_bag)
    monkeypatch.setattr(operators, "embedding_bag", spy)
    monkeypatch.setattr(torch_private, "torch", SimpleNamespace(_C=SimpleNamespace()))
    assert torch.equal(layer(indices), expected)
    spy.assert_called_once()


def test_sliced_and_transposed_tables_are_like_their_copies():
    weight = torch.randn(19, 60).T[::2]
    table = bag(weight).weight_quantized.rows
    assert torch.equal(table, bag(weight.contiguous()).weight_quantized.rows)
    assert torch.equal(call(table[::3], [1, 4], [0], width=19), call(table, [3, 12], [0], width=19))


def test_addresses_beyond_32_bits():
    table = torch.from_numpy(np.zeros((2**26 + 1, 40), np.uint8))  # never touched, so it takes no memory
    table[-1:] = rows.pack(torch.full((1, 32), 7.0), 8)
    assert call(table, torch.tensor([2**26]).int(), [0], width=32).unique().item() == 7


def test_many_bags_are_the_same_on_any_number_of_threads(threads):
    layer, indices = bag(torch.randn(500, 64), 4), torch.randint(500, (30_000,))
    offsets = torch.cat([torch.zeros(1).long(), torch.randint(30_000, (999,)).sort().values])
    threads(1)
    alone = layer(indices, offsets)
    threads(3)
    assert torch.equal(layer(indices, offsets), alone)
    torch.testing.assert_close(alone, functional.embedding_bag(indices, layer.weight + 0, offsets))
    indices[-1] = 500
    with pytest.raises(sf.TensorError, match="500 is out of range"):
        layer(indices, offsets)


@every_width
def test_a_long_bag_keeps_its_digits_wherever_it_stands(bits):
    layer, indices = bag(torch.randn(20_000, 16), bits, mode="sum"), torch.arange(20_000)
    first, last = layer(indices.expand(2, -1))
    assert torch.equal(first, last)
    torch.testing.assert_close(first.double(), layer.weight.double().sum(0), atol=5e-3, rtol=0)


def test_packing_takes_no_copy_of_the_table():
    weight = torch.randn(40_000, 64)
    with LargestTensor() as largest:
        bag(weight, 4, {"prune_rows": 0.1}, max_norm=1.0)
    assert largest.bytes < 0.11 * weight.nbytes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"indices": [0, 3, 1]}, "index 3 is out of range for a table of 3 rows"),
        ({"indices": [0, -1, 1]}, "index -1 is out of range"),
        ({"indices": [2**62, 1, -(2**63)]}, "out of range"),
        ({"indices": [0.0, 1, 2]}, "indices must be int64 or int32"),
        ({"indices": [[0, 1]]}, "2-D indices, or 1-D ones with 1-D offsets"),
        ({"offsets": [0, 9, 2]}, "offsets must start at 0, never fall"),
        ({"offsets": [0, 2, 1]}, "never fall"),
        ({"offsets": [1, 2]}, "must start at 0"),
        ({"offsets": [0, -1]}, "never fall"),
        ({"offsets": [0, 4], "last": True}, "within the 3 indices"),
        ({"offsets": torch.zeros(0).long(), "last": True}, "at least one offset"),
        ({"mode": 7}, "the mode is"),
        ({"weights": torch.ones(4)}, "a float for each"),
        ({"weights": torch.ones(3), "mode": 1}, 'need the mode "sum"'),
        ({"width": 5}, "take rows of 13 bytes"),
        ({"bits": 3}, "8, 4 or 2 bits"),
        ({"pruned": True}, "pruned_weights must be"),
        ({"pruned": False, "mapping": torch.arange(3).int()}, "pruned_weights must be"),
        ({"mapping": torch.arange(3)}, "must be 1-D int32"),
        ({"mapping": torch.tensor([0, 3, 1]).int()}, "the row mapping holds 3"),
        ({"mapping": torch.tensor([0, -2, 1]).int()}, "the row mapping holds -2"),
    ],
)
def test_bad_lookups_get_a_clear_error(either_path, arguments, message):
    with pytest.raises(sf.TensorError, match=message):
        call(rows.pack(torch.randn(3, 4), 8), **{"indices": [0, 1, 2], "offsets": [0, 2]} | arguments)


@pytest.mark.parametrize(
    ("bits", "row", "message"),
    [
        (8, [0, math.nan, 1, 2], "holds NaN or infinity"),
        (4, [0, 1, 2, -math.inf], "holds NaN or infinity"),
        (4, [-1e5, 0, 1, 1e5], "float16 scale and bias cannot hold; use 8 bits"),
        (2, [0, 0, 1, 1e6], "float16"),
        (8, [-3e38, 0, 1, 3e38], "float32"),
    ],
)
def test_rows_that_cannot_be_held_are_named_and_nothing_changes(bits, row, message):
    model = nn.ModuleDict({"good": nn.EmbeddingBag(3, 4), "bad": nn.EmbeddingBag(40_000, 4)})
    model.bad.weight.data[39_000] = torch.tensor(row)
    with pytest.raises(sf.TensorError, match=f"^bad: row 39000 .*{message}"):
        sf.quantize(model, bits=bits)
    assert type(model.good) is nn.EmbeddingBag


def test_rows_below_float16s_smallest_scale_are_reported():
    report = sf.quantize(nn.Embedding.from_pretrained(torch.randn(3, 8) * torch.tensor([[1], [1e-9], [0]])), bits=4)
    assert "1 of its rows vary too little" in str(report)
