"""One compressed convolution, against torch's dense one."""

import copy
import pickle
import random

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import sparseframe as sf
from sparseframe.cli import main
from sparseframe.layers.convolution.layer import CompressedConvolution
from sparseframe.model.reports import memory_bytes

INT8 = {"weights": "int8", "activations": "int8"}
SETTINGS = {
    "floats": {"layout": "csr"},
    "bfloat16": {"weights": "bfloat16"},
    "weights": {"weights": "int8"},
    "int8": INT8,
}


def compressed(dense, pattern=None, **settings):
    """The layer, and the dense one with the weight that it stands for."""
    model = nn.Sequential(copy.deepcopy(dense))
    if pattern == 0.7:  # whatever its size
        model[0].weight.data *= torch.rand_like(dense.weight) > pattern
        model[0].weight.data.view(-1)[:2] = torch.tensor([0, 0.1])[: dense.weight.numel()]
    elif pattern:
        sf.prune(model, pattern)
    before = model[0].weight.detach().clone()
    sf.compress(model, **settings)
    layer = model[0]
    assert isinstance(layer, CompressedConvolution)
    same = copy.deepcopy(dense)
    same.weight.data = layer.weight.detach().clone()
    assert (same.weight - before).abs().max() <= before.abs().max() / 250 * ("weights" in settings)
    return layer, same


def as_rounded(x, layer):
    if layer.dense_loses is None:
        return x
    axes = [1] if layer.weight[0, 0].numel() == 1 else list(range(1, x.dim()))
    peaks = x.abs().amax(axes, keepdim=True)
    return (x * (torch.full_like(peaks, 127) / peaks)).round() * (peaks / 127)


def assert_same(layer, dense, x):
    with torch.no_grad():
        found, expected = layer(x), dense(as_rounded(x, layer))
    torch.testing.assert_close(found, expected, atol=3e-5 * float(expected.abs().max()), rtol=0)
    return found


def drawn(seed):
    """A layer with any settings, and an input."""
    draw = random.Random(seed)
    rank = draw.choice([1, 2, 2])
    groups = draw.choice([1, 1, 1, 2, 3, 11])
    inputs, outputs = draw.choice([(1, 1), (1, 3), (3, 5), (4, 9), (12, 70), (100, 8)])
    kernel, stride, dilation = (
        [draw.choice(own) for _ in range(rank)] for own in ([1, 1, 2, 3, 5], [1, 1, 2, 3, 7], [1, 2])
    )
    padding = draw.choice([0, [draw.randrange(3) for _ in range(rank)], "same" if max(stride) == 1 else "valid"])
    mode = draw.choice(["zeros"] * 5 + ["reflect", "circular"])
    kind = nn.Conv1d if rank == 1 else nn.Conv2d
    dense = kind(
        groups * inputs, groups * outputs + (groups == 1), kernel, stride, padding, dilation, groups, seed % 2, mode
    )
    x = torch.randn(draw.choice([1, 2, 3]), groups * inputs, *(draw.randrange(9, 90 // rank**2) for _ in range(rank)))
    return dense, x.contiguous(memory_format=torch.channels_last) if rank == 2 and draw.random() < 0.5 else x


def assert_any_geometry(name, seeds):
    for seed in seeds:
        dense, x = drawn(seed)
        found = assert_same(*compressed(dense, 0.7 if name == "floats" or seed % 3 else None, **SETTINGS[name]), x)
        order = torch.contiguous_format if x.is_contiguous() else torch.channels_last
        assert found.is_contiguous(memory_format=order) or dense.padding_mode != "zeros"


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize("name", SETTINGS)
def test_any_kernel_stride_padding_dilation_and_groups(name, threads):
    for count in 1, 2:
        threads(count)
        assert_any_geometry(name, range(40 * count, 40 * count + 40))


@pytest.mark.parametrize("pattern", [None, "2:4", "85% in 1x4 blocks", "75% in 8x4 blocks"])
def test_many_panels_and_the_largest_codes(pattern):
    dense = nn.Conv2d(200, 150, 3, padding=1)
    dense.weight.data = dense.weight.sign() * (1 + dense.weight.abs() / 1000)
    assert_same(*compressed(dense, pattern, **INT8), torch.randn(2, 200, 7, 7).sign())


@pytest.mark.parametrize(("pattern", "name"), [("2:4", "int8"), (0.7, "int8"), (None, "int8"), (0.7, "floats")])
def test_many_threads_share_the_outputs_of_few_pixels(pattern, name, threads):
    layer, same = compressed(nn.Conv2d(200, 600, 3, groups=2), pattern, **SETTINGS[name])
    x = torch.randn(1, 200, 9, 9)
    threads(1)
    expected = assert_same(layer, same, x)
    threads(5)
    assert torch.equal(assert_same(layer, same, x), expected)


def test_an_image_does_not_depend_on_the_others_in_its_batch():
    layer, _ = compressed(nn.Conv2d(8, 8, 3, padding=1), **INT8)
    x = torch.randn(40, 8, 3, 3) * torch.logspace(-6, 6, 40)[:, None, None, None]
    x[7, 0, 0, 0] = torch.nan
    with torch.no_grad():
        found = layer(x)
        torch.testing.assert_close(found, torch.stack([layer(each) for each in x]), atol=0, rtol=0, equal_nan=True)
    assert found.isnan().flatten(1).any(1).nonzero().tolist() == [[7]]


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize(
    "dense", [nn.Conv2d(8, 6, 3, 2, 1), nn.Conv1d(8, 8, 3, groups=8), nn.Conv1d(8, 4, 1, groups=2)]
)
def test_gradients_are_the_dense_layers(name, dense):
    layer, same = compressed(dense, 0.7, **SETTINGS[name])
    x = torch.randn(2, 8, *[7] * len(dense.kernel_size), requires_grad=True)
    rounded = as_rounded(x.detach(), layer).requires_grad_()
    layer(x).square().sum().backward()
    same(rounded).square().sum().backward()
    torch.testing.assert_close((x.grad, layer.bias.grad), (rounded.grad, same.bias.grad), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(torch.func.grad(lambda x: layer(x).square().sum())(x), x.grad, atol=1e-4, rtol=1e-4)
    if name == "floats":
        torch.optim.SGD([layer.values], 0.1).step()
        same.weight.data -= 0.1 * same.weight.grad * (same.weight != 0)
        torch.testing.assert_close(layer.weight + 0, same.weight)
        assert_same(layer, same, x.detach())


@pytest.mark.parametrize("name", SETTINGS)
def test_it_is_saved_copied_and_exported_whole(name, tmp_path):
    def fresh():
        return nn.Sequential(nn.Conv2d(8, 16, 3, padding="same"), nn.Conv2d(16, 16, 2, groups=16), nn.Conv2d(16, 8, 1))

    model, x = fresh(), torch.randn(2, 8, 6, 6)
    sf.prune(model, 0.75)
    sf.compress(model, **SETTINGS[name])
    assert all(isinstance(layer, CompressedConvolution) for layer in model)
    sf.save(model, tmp_path / "ours")
    for other in sf.load(tmp_path / "ours", fresh()), pickle.loads(pickle.dumps(model)), copy.deepcopy(model):
        assert torch.equal(other(x), model(x))
    sf.export(model, tmp_path / "dense")
    exported = load_file(tmp_path / "dense/model.safetensors")
    assert all(torch.equal(exported[f"{k}.weight"], layer.weight) for k, layer in enumerate(model))
    with pytest.raises(SystemExit, match="0"):
        main(["check", str(tmp_path / "ours"), "--pattern", "0.7"])
    if name in ("floats", "int8"):
        assert sf.export(model, tmp_path / "onnx", format="onnx", example=x).output_error < 0.01


@pytest.mark.parametrize(
    ("pattern", "settings"),
    [*((each, INT8) for each in ("85% in 1x4 blocks", None, "2:4", 0.5, 0.85)), (0.85, {}), ("2:4", {})],
)
def test_it_takes_little_more_memory_than_its_checkpoint(pattern, settings, tmp_path):
    model = nn.Sequential(compressed(nn.Conv2d(128, 128, 3), pattern, **settings)[0])
    assert memory_bytes(model) < 1.3 * sf.save(model, tmp_path).weight_bytes


def test_other_dtypes_a_lone_image_and_an_empty_batch():
    layer, same = compressed(nn.Conv2d(4, 6, 3), 0.7)
    x = torch.randn(2, 4, 5, 5)
    assert_same(layer, same, x[0])
    assert layer(x[:0]).shape == (0, 6, 3, 3)
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.bfloat16
    torch.testing.assert_close(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), same(x))
    assert_same(layer.double(), same.double(), x.double())
    assert layer.to("meta")(x.double().to("meta")).shape == (2, 6, 3, 3)


def test_bad_inputs_and_indices_are_refused():
    layer, same = compressed(nn.Conv2d(4, 6, 3), 0.7)
    for x, message in [
        (torch.ones(1, 5, 8, 8), "takes 4 channels"),
        (torch.ones(1, 4, 2, 8), "too small"),
        (torch.ones(1, 4, 8, 8).double(), "float64"),
    ]:
        with pytest.raises(sf.TensorError, match=message):
            layer(x)
    for key, value in ("indices", 200), ("order", 7), ("lengths", 100):
        with pytest.raises(sf.TensorError, match=key):
            layer.load_state_dict(layer.state_dict() | {key: torch.full_like(getattr(layer, key), value)})
    assert_same(layer, same, torch.ones(1, 4, 8, 8))


def test_masks_that_ask_for_more_values_than_there_are_are_refused():
    layer, _ = compressed(nn.Conv2d(32, 32, 3), "2:4", **INT8)
    with pytest.raises(sf.TensorError, match="masks"):
        layer.load_state_dict(layer.state_dict() | {"masks": layer.masks | 1})


def test_the_report_says_what_stays_and_why():
    class Standardized(nn.Conv2d):
        def forward(self, x):
            return self._conv_forward(x, self.weight - self.weight.mean(), self.bias)

    def notes(**settings):
        model = nn.Sequential(Standardized(8, 8, 1), nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 8, 1))
        sf.prune(model, 0.3)
        return [each.note for each in sf.compress(model, **settings).layers]

    own = "Standardized has a forward of its own"
    assert notes(**INT8) == [own, "keeps float inputs, since it is depthwise", None]
    assert notes() == [own, None, "sparse would be slower with under 45% zeros"]
    assert notes(weights="int4")[2] == "convolutions have neither int4 nor groups of scales"


@pytest.mark.parametrize("name", SETTINGS)
def test_it_takes_the_state_of_a_layer_with_other_zeros(name):
    layer, _ = compressed(nn.Conv2d(16, 16, 3), "90% in 1x4 blocks", **SETTINGS[name])
    other, same = compressed(nn.Conv2d(16, 16, 3), "50% in 8x4 blocks", **SETTINGS[name])
    assert layer.layout != other.layout
    layer.load_state_dict(other.state_dict())
    assert_same(layer, same, torch.randn(1, 16, 5, 5))


def test_its_inputs_can_be_sparsified_as_a_dense_layers():
    models = [nn.Sequential(each) for each in compressed(nn.Conv2d(8, 4, 3), weights="int8")]
    x = torch.randn(4, 8, 6, 6)
    for model in models:
        sf.sparsify_activations(model, 0.5, data=[x], include="0")
    torch.testing.assert_close(*(model(x) for model in models))
