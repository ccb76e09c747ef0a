"""The kernels on 16-bit inputs, against float64 arithmetic on codes and scales that the test makes up."""

import pytest
import torch
from torch import nn

import sparseframe as sf
from layers.test_low_precision_kernels import on_a_grid
from sparseframe.layers.low_precision import choice
from sparseframe.layers.low_precision.linear import low_precision_stand_in
from sparseframe.layers.low_precision.prepared import own_kernels
from sparseframe.layers.low_precision.strips.matmul import StripMatmul

INT4, INT8 = sf.Precision(weights="int4"), sf.Precision(weights="int8")
SHORT_GROUPS = sf.Precision(weights="int4", group_size=16)
LONG_GROUPS_BOTH = sf.Precision(weights="int4", group_size=128, activations="int8")
KERNELS = [("strips", INT4), ("picked", INT4), ("columns", INT4), ("columns", INT8)]


def made_up(kernel, precision, outputs, inputs):
    """A layer, and its weight in float64."""
    lowest, highest = precision.limits
    codes = torch.randint(lowest, highest + 1, (outputs, inputs), dtype=torch.int8)
    if kernel == "picked":
        codes *= sf.create_mask(torch.rand(outputs, inputs), "2:4") & (torch.rand(outputs, inputs) < 0.8)
    scales = torch.randn(precision.scales_shape((outputs, inputs))).to(precision.scales_dtype) / 128
    scales = scales if precision.weights == "int4" else scales.abs()
    weight = choice.RoundedWeight(codes, scales, precision, was_pruned=kernel == "picked")
    (own,) = (each for each in own_kernels(precision) if each.name == kernel)
    option = choice.Option(layout=None, kernel=own, codes=codes, cycles=())
    layer = low_precision_stand_in(nn.Linear(inputs, outputs), weight, option, torch.float32)
    return layer, codes * scales.double()[:, torch.arange(inputs) // (precision.group_size or inputs)]


@torch.no_grad()
def assert_right(kernel, precision, shape, row_counts):
    layer, weight = made_up(kernel, precision, *shape)
    torch.testing.assert_close(layer.weight + 0, weight.float())
    for rows in row_counts:
        x = torch.randn(rows, shape[1]) * (torch.rand(rows, shape[1]) < 0.6)
        products = (on_a_grid(x, by_reciprocal=True) if precision.activations else x.double()) @ weight.T
        if kernel == "dense":
            StripMatmul("rows", shape, precision, layer.scales)(x, layer.values, layer.bias, y := products.float() * 0)
        else:
            y = layer(x)
        assert (y - layer.bias - products).abs().max() <= 1e-4 * products.abs().max() + 1e-6


@pytest.mark.parametrize(
    ("kernel", "precision", "row_counts"),
    [
        *[(*each, [1, 3, 131]) for each in KERNELS],
        ("strips", SHORT_GROUPS, [1]),
        ("strips", LONG_GROUPS_BOTH, [1, 2, 9]),
        ("columns", LONG_GROUPS_BOTH, [1, 9]),
        ("dense", INT8, [5, 131]),
        ("dense", sf.Precision(weights="int8", group_size=64), [17]),
    ],
    ids=str,
)
def test_products_on_ragged_shapes(kernel, precision, row_counts, threads):
    threads(2)
    for outputs, inputs in (301, 603), (64, 256), (4300, 33), (5, 9), (1, 4):
        assert_right(kernel, precision, (outputs, inputs & -4 if kernel == "dense" else inputs), row_counts)


@pytest.mark.parametrize(("kernel", "precision"), [*KERNELS, ("dense", INT8)], ids=str)
def test_rows_are_looked_up_without_the_others(kernel, precision):
    known = made_up(kernel, precision, 301, 70)[0]._prepare()
    outputs = torch.randperm(301)
    assert torch.equal(known.layout.rows(known.packed, outputs), known.codes()[outputs])
    assert torch.equal(known.rows(outputs[::2]), known.matrix()[outputs[::2]])


@pytest.mark.parametrize(("kernel", "precision"), KERNELS, ids=str)
@torch.no_grad()
def test_each_row_keeps_to_itself(kernel, precision):
    layer, x = made_up(kernel, precision, 40, 70)[0], torch.randn(70).repeat(8, 1)
    layer.bias.zero_()
    sizes = 2.0 ** torch.tensor([[0.0], [-90], [90]])
    x[:3] *= sizes
    x[3] = 0
    x[4, 3], x[5, 69], x[6, 30] = torch.nan, torch.inf, -torch.inf
    for found in layer(x), torch.stack([layer(row) for row in x]):
        assert torch.equal(found[:3] / sizes, found[7].expand(3, -1))
        assert not found[3].any() and found[4:7].isnan().all()


@torch.no_grad()
def test_an_outlier_leaves_the_other_runs_their_precision():
    layer, weight = made_up("strips", INT4, 40, 96)
    x = torch.randn(96) * (torch.arange(96) >= 32)
    rounded = layer.rounded()
    rounded.codes[:, 0] = 0
    layer = low_precision_stand_in(layer, rounded, choice.options(rounded)[0], torch.float32)
    found = layer(x.index_fill(0, torch.tensor(0), 1e9)) - layer.bias
    torch.testing.assert_close(found, (weight @ x.double()).float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("precision", [INT4, INT8], ids=str)
@torch.no_grad()
def test_the_largest_sums_do_not_overflow(precision):
    codes = torch.full((3, 4096), -8 if precision == INT4 else -128, dtype=torch.int8)
    scales = torch.ones(precision.scales_shape((3, 4096)), dtype=precision.scales_dtype)
    weight = choice.RoundedWeight(codes, scales, precision, was_pruned=False)
    layer = low_precision_stand_in(nn.Linear(4096, 3, False), weight, choice.options(weight, 1)[0], torch.float32)
    for x in torch.ones(1, 4096), -torch.ones(9, 4096):
        torch.testing.assert_close(layer(x), x @ codes.T.float())
