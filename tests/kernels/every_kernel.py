"""A few cases of each kernel, for other processors than the host. Only `test_kernel_targets` and `.ci/arm` run them."""

import pytest
import torch

import sparseframe as sf
from layers import test_low_precision_kernels as low_precision
from layers import test_strips as strips
from layers.fused import test_fused_kernels as fused
from layers.test_column_linear import pair
from model import test_dense_matmul as dense_matmul
from sparseframe_quantization import rows as row_format
from support import assert_linear, pruned_linear


@pytest.mark.parametrize(
    ("layout", "pattern", "row_counts"), [("csr", 0.8, [1, 4, 150]), ("nm", "2:4", [1, 5, 150]), ("nm", "8:16", [2])]
)
def test_floats(layout, pattern, row_counts):
    dense = pruned_linear(150, 403, pattern)
    layer = sf.SparseLinear.from_dense(dense, layout)
    for rows in row_counts:
        assert_linear(layer, dense, torch.randn(rows, 403))


@pytest.mark.parametrize(("layout", "pattern"), [("csr", 0.8), ("bsr", "50% 4x2")])
def test_gradients(layout, pattern):
    dense, x = pruned_linear(72, 90, pattern), torch.randn(150, 90, requires_grad=True)
    layer = sf.SparseLinear.from_dense(dense, layout)
    found = torch.autograd.grad(layer(x).square().sum(), (x, layer.values))
    expected = torch.autograd.grad(dense(x).square().sum(), (x, dense.weight))
    layer.values.data = found[1]
    masked = expected[1] * dense.weight.bool()
    torch.testing.assert_close((found[0], layer.weight + 0), (expected[0], masked), atol=1e-3, rtol=1e-4)


@torch.no_grad()
def test_sparse_inputs():
    hooked, model = pair(131, 403)
    for x in torch.randn(14, 131).split([1, 13]):
        torch.testing.assert_close(model(x), hooked(x))


@pytest.mark.parametrize(("bits", "width", "mode"), [(8, 19, "max"), (4, 301, "mean")])
def test_bags(bits, width, mode):
    table = (torch.randn(9, width) - 1) * 10.0 ** -torch.arange(9.0)[:, None]  # down to float16's subnormal numbers
    layer = sf.quantize(torch.nn.EmbeddingBag.from_pretrained(table, mode=mode), bits=bits).model
    expected = row_format.unpack(layer.weight_quantized.rows, width, bits)
    torch.testing.assert_close(layer(torch.arange(9)[:, None]), expected, atol=0, rtol=1e-3)


@pytest.mark.parametrize(
    ("kernel", "pattern", "inputs", "rows"),
    [
        ("quads", 0.8, 403, 32),
        ("octets", "2:4", 403, 8),
        ("windows", 0.8, 403, 1),
        ("dense", 0.1, 403, 3),
        ("dense", 0.1, 320, 1),
    ],
)
def test_int8_layers(kernel, pattern, inputs, rows):
    low_precision.assert_right(pruned_linear(150, inputs, pattern), kernel, low_precision.BOTH, [rows])
    if kernel in ("quads", "octets"):
        low_precision.assert_no_saturation(kernel, 4096, rows)


@pytest.mark.parametrize("pattern", [None, "2:4", "90% in 1x4 blocks"])
def test_fused_matmuls(pattern):
    fused.assert_exact_matmul(fused.random_codes(36, 1000, pattern), [3, 43])


@pytest.mark.parametrize(
    ("kernel", "precision", "rows"),
    [("strips", strips.INT4, 9), ("picked", strips.INT4, 1), ("columns", strips.INT4, 1), ("dense", strips.INT8, 9)],
)
def test_16_bit_inputs(kernel, precision, rows):
    strips.assert_right(kernel, precision, (150, 404 if kernel == "dense" else 403), [rows])


def test_dense_floats():
    dense_matmul.assert_right(0)


@pytest.mark.parametrize(
    ("pattern", "algorithm"), [("2:4", "1d"), ("8:16", "1d"), ("2:4", "2d_greedy"), ("2:4", "2d_best")]
)
def test_masks(pattern, algorithm):
    weight = torch.randn(256, 256).mul(4).round()
    in_torch = torch.cat([sf.create_mask(half, pattern, algorithm) for half in weight.chunk(2)])
    assert torch.equal(sf.create_mask(weight, pattern, algorithm), in_torch)


def test_fused_blocks():
    fused.assert_right_stack(1, **fused.INT8)


def test_a_decoder():
    from layers.fused import test_fused_decoder as decoder  # transformers takes long to import under an emulator

    dense, model, _ = decoder.pair(decoder.built("qwen3"))
    decoder.assert_same_generation(model, dense, decoder.prompts(7))


def test_convolutions():
    from layers.convolution import test_convolution_regions as convolutions

    convolutions.assert_int8_resnet()
