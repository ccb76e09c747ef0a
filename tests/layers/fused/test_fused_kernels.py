"""The fused kernels at odd sizes and in each form of a weight, against the dense model."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import sparseframe as sf
from layers.fused.blocks import Block, Encoder, assert_close, padding, pair, stirred
from sparseframe.kernels import LANES
from sparseframe.kernels.processor import HAS_I8MM, IS_ARM
from sparseframe.layers.fused import packing
from sparseframe.layers.fused.execution import execute
from sparseframe.layers.fused.kernels import tables
from sparseframe.layers.fused.kernels.amx import HAS_AMX
from sparseframe.layers.fused.program import Program

INT8 = {"weights": "int8", "activations": "int8"}
PATTERNS = [None, "2:4", "60%", "95%", "75% in 1x4 blocks", "90% in 1x4 blocks", "50% in 4x4 blocks"]
_HAS_FORM = {"shared": True, "scattered": True, "picked": not IS_ARM, "dense": LANES == 16, "matrix": HAS_I8MM}
FOR_VECTORS = {form for form, has in _HAS_FORM.items() if has}


def assert_exact_matmul(codes, tokens, group_size=None):
    """Inputs that are whole numbers with a peak of 127 round to themselves."""
    outputs, inputs = codes.shape
    groups = -(-inputs // (group_size or inputs))
    scales, bias = torch.rand(outputs, groups) + 0.5, torch.randn(outputs)
    matrix = packing.Matrix(values=codes, scales=scales, bias=bias, group_size=group_size, is_integer=True)
    packed = packing.pack(matrix)
    program = Program.of_matmul(packed)
    weight = codes.double() * scales.repeat_interleave(group_size or inputs, 1)[:, :inputs]
    for count in tokens:
        x = torch.randint(-127, 128, (count, 1, inputs)).float()
        x[0], x[..., 0] = 127, -127
        y = torch.full((count, 1, outputs), torch.nan)
        execute(program, x, (), y)
        expected = functional.linear(x.double(), weight, bias.double())
        assert (y - expected).abs().max() <= 1e-6 * expected.abs().max()
    return packed.form


def random_codes(outputs, inputs, pattern):
    codes = torch.randint(-127, 128, (outputs, inputs))
    codes[:2] = torch.tensor([[127], [-127]])  # whose sums would saturate 16 bits
    return (codes * (sf.create_mask(torch.rand(codes.shape), pattern) if pattern else 1)).to(torch.int8)


def assert_right_stack(seed, **settings):
    """Each block has sizes of its own, and each layer a pattern."""
    choose = random.Random(seed).choice
    width = choose([20, 64, 136])
    sizes = ([1, 3, 5], [1, 44, 200, 1100], [4, 20, 33, 64])
    activations = [functional.gelu, functional.relu, functional.silu]
    dense = stirred(Encoder(Block(width, *map(choose, sizes), choose(activations)) for _ in range(3)))
    for layer in dense.modules():
        if isinstance(layer, nn.Linear) and not any(size % 4 for size in layer.weight.shape):
            pattern = choose(PATTERNS)
            layer.weight.data *= sf.create_mask(layer.weight, pattern) if pattern else 1
    sf.prune(dense, 0.7, include="*.k")
    model = copy.deepcopy(dense)
    report = sf.compress(model, **settings or {"layout": "csr"})
    assert {block.fused for block in report.blocks} == {"block"}
    for lengths in [3], [16], [17, 2], [70, 1, 33, 64, 9]:
        is_real = padding(lengths, choose(["left", "right"]))
        x = torch.randn(*is_real.shape, width)
        with torch.no_grad():
            found, expected = (each(x, is_real[:, None, None])[is_real] for each in (model, dense))
        errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < (0.03 if settings else 1e-5)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_integer_matmuls_are_exact_in_every_form(count, threads):
    threads(count)
    forms = set()
    for pattern in PATTERNS:
        for outputs, inputs in (4, 4), (132, 200), (36, 2120):
            forms.add(assert_exact_matmul(random_codes(outputs, inputs, pattern), [1, 9, 32, 33, 300]))
    assert forms >= ({"whole", "masked", "scattered"} if HAS_AMX else FOR_VECTORS)


@pytest.mark.skipif(not HAS_AMX, reason="the test above has run the vectors' forms")
def test_the_forms_for_vectors_are_exact_too(monkeypatch):
    monkeypatch.setattr(packing, "HAS_AMX", False)
    forms = {assert_exact_matmul(random_codes(132, 1000, pattern), [5, 70]) for pattern in PATTERNS}
    assert forms == FOR_VECTORS


@pytest.mark.parametrize("pattern", [None, "90% in 1x4 blocks"])
def test_sixteen_threads_each_get_outputs_of_a_short_query(pattern, threads):
    threads(16)
    codes = random_codes(768, 1024, pattern)
    assert_exact_matmul(codes, [9])
    matrix = packing.Matrix(values=codes, scales=torch.ones(768, 1), bias=torch.zeros(768), is_integer=True)
    tasks, _ = Program.of_matmul(packing.pack(matrix)).tasks(0, tables.WIDTHS[-1], 16)
    assert tasks[:, tables.PARTS].max() == 16 <= 768 // tasks[:, tables.BAND].max()


@pytest.mark.parametrize("group_size", [16, 64, 128, 2048])
@pytest.mark.parametrize("pattern", [None, "2:4", "95%"])
def test_groups_of_scales(group_size, pattern):
    assert_exact_matmul(random_codes(37, 2200, pattern), [5, 70], group_size)


def test_odd_sizes_and_a_weight_of_zeros():
    for codes in random_codes(3, 1, None), random_codes(33, 67, None), torch.zeros(5, 9, dtype=torch.int8):
        assert_exact_matmul(codes, [2, 40])


@pytest.mark.parametrize("settings", [{}, INT8, {"weights": "int8", "group_size": 16}, {"weights": "bfloat16"}])
@pytest.mark.parametrize("seed", range(4))
def test_random_stacks(seed, settings, threads, runs):
    threads(1 + seed % 3)
    assert_right_stack(seed, **settings)
    assert runs == [3] * 4


@torch.no_grad()
def test_a_block_may_mix_int8_float32_and_dense_layers(runs):
    dense, model, _ = pair(Encoder([Block(), Block()]), **INT8, include=["*.q", "*.up"])
    sf.compress(model, layout="nm", include=["*.k", "*.down"])
    x = torch.randn(2, 30, 32)
    assert (model(x) - dense(x)).norm() < 0.01 * dense(x).norm()
    assert runs == [2]


@pytest.mark.parametrize("settings", [{}, INT8])
@torch.no_grad()
def test_the_result_does_not_depend_on_the_threads(settings, threads):
    _, model, _ = pair(Encoder([Block(160, 5, 400), Block(160, 2, 300)]), **settings)
    for shape in (1, 12), (3, 30), (9, 200):
        x = torch.randn(*shape, 160)
        threads(1)
        expected = model(x)
        for count in 2, 5:
            threads(count)
            assert torch.equal(model(x), expected)


@pytest.mark.parametrize("settings", [{}, INT8])
@torch.no_grad()
def test_nan_stays_in_its_sequence_and_padding_is_never_read(settings):
    _, model, _ = pair(Encoder([Block(), Block()]), **settings)
    is_real = padding([9, 5, 7])
    x = torch.randn(3, 9, 32)
    expected = model(x, is_real[:, None, None])
    x[~is_real] = x[1, 2, 0] = torch.nan
    found = model(x, is_real[:, None, None])
    assert torch.equal(found[::2], expected[::2])
    assert found[1, :5].isnan().all()
    assert not found[~is_real].any()


@pytest.mark.parametrize("settings", [{}, INT8])
@torch.no_grad()
def test_masks_that_hide_whole_tiles_or_all_keys(settings, runs):
    dense, model, _ = pair(Encoder([Block(), Block()]), **settings)
    distances = torch.arange(150)[:, None] - torch.arange(150)
    x = torch.randn(2, 150, 32)
    for mask in distances >= 0, distances.abs() < 5, distances > 70, -distances.abs() * torch.rand(2, 4, 1, 1):
        assert (model(x, mask) - dense(x, mask)).norm(dim=2).max() < (0.15 if settings else 1e-4)
    assert runs == [2] * 4


@torch.no_grad()
def test_more_tokens_than_run_at_once():
    dense, model, _ = pair(Encoder([Block(), Block()]))
    is_real = padding([1500, 30, 700, 900, 2])
    x = torch.randn(5, 1500, 32)
    assert_close(model(x, is_real[:, None, None])[is_real], dense(x, is_real[:, None, None])[is_real])
