"""Each kernel of a low precision, against float64 arithmetic on weights and inputs that the test rounds itself."""

import attrs
import numpy as np
import pytest
import torch
from torch import nn

import sparseframe as sf
from sparseframe.layers.low_precision import choice, dense
from sparseframe.layers.low_precision.linear import low_precision_stand_in
from sparseframe.layers.precision import round_weight
from support import pruned_linear

BFLOAT16, INT8 = sf.Precision(weights="bfloat16"), sf.Precision(weights="int8")
BOTH = attrs.evolve(INT8, activations="int8")
GROUPS, GROUPS_BOTH = (attrs.evolve(each, group_size=16) for each in (INT8, BOTH))
INTEGER_KERNELS = ["quads", "octets"]


def on_kernel(linear, kernel, precision):
    codes, scales = round_weight(linear.weight.detach(), precision)
    weight = choice.RoundedWeight(
        codes=codes, scales=scales, precision=precision, was_pruned=True, layout=None, rows=None
    )
    layout = {"csr": "csr", "quads": "csr", "windows": "csr", "nm": "nm", "octets": "nm", "dense": None}[kernel]
    (option,) = (o for o in choice.options(attrs.evolve(weight, layout=layout)) if o.kernel.name == kernel)
    return low_precision_stand_in(linear, weight, option, torch.float32)


def on_a_grid(matrix, size=None, by_reciprocal=False):
    """Each run of `size` values as the nearest of 255 even steps up to its largest."""
    matrix, parts = matrix.detach().numpy(), []
    for first in range(0, matrix.shape[1], size or matrix.shape[1]):
        run = matrix[:, first : first + (size or matrix.shape[1])]
        peak = np.maximum(abs(run).max(1, keepdims=True), np.float32(1e-30))
        codes = np.rint(run * (np.float32(127) / peak) if by_reciprocal else run / (peak / np.float32(127)))
        parts.append(codes * peak.astype(float) / 127)
    return torch.from_numpy(np.hstack(parts))


def expected(linear, x, precision):
    weight = linear.weight.detach()
    weight = weight.bfloat16().double() if precision.weights == "bfloat16" else on_a_grid(weight, precision.group_size)
    x = on_a_grid(x, by_reciprocal=True) if precision.activations else x.double()
    return nn.functional.linear(x, weight, None if linear.bias is None else linear.bias.double()).float()


@torch.no_grad()
def assert_right(linear, kernel, precision, row_counts):
    layer = on_kernel(linear, kernel, precision)
    for rows in row_counts:
        x = torch.randn(rows, linear.in_features)
        torch.testing.assert_close(layer(x), expected(linear, x, precision), atol=2e-5, rtol=2e-5)
    torch.testing.assert_close(
        layer.weight + 0,
        expected(linear, torch.eye(linear.in_features), attrs.evolve(precision, activations=None)).T
        - linear.bias[:, None],
    )


@torch.no_grad()
def assert_no_saturation(kernel, inputs, rows):
    """Every code is 127 or -127, with the signs that add up."""
    linear = nn.Linear(inputs, 16, bias=False)
    linear.weight.copy_((torch.arange(inputs) % 4 < 2) * torch.tensor([[1.0], [-1.0]]).repeat(8, 1))
    x = torch.ones(rows, inputs) * (-1) ** torch.arange(rows)[:, None]
    torch.testing.assert_close(on_kernel(linear, kernel, BOTH)(x), linear(x), atol=0, rtol=1e-4)


@pytest.mark.parametrize(
    ("kernel", "pattern", "precision", "row_counts"),
    [
        ("csr", 0.8, BFLOAT16, [1, 64]),
        ("csr", 0.8, INT8, [1, 4, 62]),
        ("csr", 0.8, GROUPS_BOTH, [4]),
        ("windows", 0.8, BFLOAT16, [1]),
        ("windows", 0.8, INT8, [1, 2, 7, 62]),
        ("windows", 0.3, INT8, [32]),
        ("nm", "2:4", BFLOAT16, [1, 64]),
        ("nm", "2:4", INT8, [1, 63]),
        ("nm", "3:4", GROUPS, [3, 64]),
        ("quads", 0.8, BOTH, [1, 4, 127]),
        ("quads", "75% 1x4", GROUPS_BOTH, [4]),
        ("octets", "2:4", BOTH, [1, 4, 31]),
        ("octets", "4:8", GROUPS_BOTH, [4, 32]),
        ("dense", 0.1, BFLOAT16, [1, 70]),
        ("dense", 0.1, BOTH, [1, 3, 7, 70]),
        ("dense", 0.1, GROUPS, [1, 7, 70]),
    ],
    ids=str,
)
def test_products_on_ragged_shapes(kernel, pattern, precision, row_counts):
    for outputs, inputs in (301, 403), (17, 64), (5, 9):
        assert_right(pruned_linear(outputs, inputs, pattern), kernel, precision, row_counts)


@pytest.mark.parametrize("kernel", ["csr", "windows", "nm", "quads", "octets", "dense"])
def test_random_shapes_with_empty_rows_and_columns(kernel):
    for _ in range(12):
        linear = pruned_linear(*torch.randint(4, 300, (2,)).tolist(), "2:4")
        kept = (torch.rand(linear.out_features, 1) < 0.8) & (torch.rand(linear.in_features) < 0.8)
        linear.weight.data *= kept & (torch.rand_like(linear.weight) < torch.rand(linear.out_features, 1))
        assert_right(linear, kernel, BOTH, [1])


@pytest.mark.parametrize("kernel", ["csr", "windows", "quads", "octets", "dense"])
@torch.no_grad()
def test_a_weight_of_zeros_and_a_row_of_zeros_give_the_bias(kernel):
    linear = pruned_linear(40, 70, "2:4")
    assert torch.equal(on_kernel(linear, kernel, BOTH)(torch.zeros(70)), linear.bias)
    linear.weight.zero_()
    assert torch.equal(on_kernel(linear, kernel, BOTH)(torch.randn(70)), linear.bias)


@pytest.mark.parametrize("kernel", ["csr", "quads", "octets", "dense"])
@pytest.mark.parametrize("precision", [INT8, BOTH], ids=str)
@torch.no_grad()
def test_nan_and_infinity_show_in_their_own_rows(kernel, precision):
    if kernel in INTEGER_KERNELS and not precision.activations:
        return pytest.skip("it takes only int8 inputs")
    linear, x = pruned_linear(40, 70, "2:4"), torch.randn(4, 70)
    linear.weight[20:] = 0
    layer = on_kernel(linear, kernel, precision)
    clean = layer(x)
    x[0, 3], x[1, 69], x[2, 30] = torch.nan, torch.inf, -torch.inf
    found = layer(x)
    assert torch.equal(found[3], clean[3])
    for row, column in enumerate([3, 69, 30]):
        assert not found[row][(linear.weight[:, column] != 0) | bool(precision.activations)].isfinite().any()


@pytest.mark.parametrize("kernel", [*INTEGER_KERNELS, "dense"])
@torch.no_grad()
def test_rows_of_any_size_keep_their_precision(kernel):
    linear, x = pruned_linear(40, 70, "2:4", bias=False), torch.randn(70)
    sizes = 2.0 ** torch.tensor([[0.0], [-100], [30], [100]])
    found = on_kernel(linear, kernel, BOTH)(x * sizes) / sizes
    torch.testing.assert_close(found, expected(linear, x[None], BOTH).expand(4, -1))


@pytest.mark.parametrize("kernel", [*INTEGER_KERNELS, "dense"])
def test_sums_neither_saturate_nor_overflow(kernel, monkeypatch):
    monkeypatch.setattr(dense, "HAS_INTEGER_MATMUL", True)
    for inputs in 2**16, 300_000:  # 150,000 * 127 * 127 is beyond 32 bits
        assert_no_saturation(kernel, inputs, 8 if kernel == "dense" else 4)


@pytest.mark.parametrize("precision", [BFLOAT16, INT8, BOTH])
def test_one_row_in_whole_steps(precision, threads):
    threads(2)
    assert_right(pruned_linear(403, 320, 0.1), "dense", precision, [1])
    assert_no_saturation("dense", 2**16, 1)


def test_the_dense_integer_matmul(monkeypatch):
    monkeypatch.setattr(dense, "HAS_INTEGER_MATMUL", True)
    for outputs, inputs in (33, 70), (1, 70), (33, 1):
        assert_right(nn.Linear(inputs, outputs), "dense", BOTH, [5, 70])


@pytest.mark.parametrize("precision", [BFLOAT16, BOTH, GROUPS_BOTH], ids=str)
def test_the_plain_reference(precision, monkeypatch):
    monkeypatch.setenv("SPARSEFRAME_KERNELS", "torch")
    assert_right(pruned_linear(33, 70, 0.8), "csr", precision, [1, 9])


@pytest.mark.parametrize("kernel", ["csr", "windows", "nm", "quads", "octets", "dense"])
@torch.no_grad()
def test_damaged_tensors_are_refused_or_harmless(kernel):
    layer, x = on_kernel(pruned_linear(40, 70, "2:4"), kernel, BOTH), torch.randn(70)
    sound = {key: tensor.clone() for key, tensor in layer.state_dict().items() if key != "bias"}
    for key, tensor in sound.items():
        with pytest.raises(sf.TensorError):
            layer.load_state_dict(sound | {key: tensor[:-1]}, strict=False)
        for _ in range(10):
            damaged = tensor.clone()
            damaged.view(torch.uint8).flatten()[torch.randint(tensor.nbytes, ())] = int(torch.randint(256, ()))
            try:
                layer.load_state_dict(sound | {key: damaged}, strict=False)
            except sf.TensorError:
                continue
            assert layer(x).shape == (40,)
