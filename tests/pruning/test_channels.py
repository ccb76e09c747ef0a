"""Shrinking and pruning convolutional networks."""

import copy
import json

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

import convolutional_models as models
import sparseframe as sf
from convolutional_models import unit, with_statistics
from sparseframe.calibration.windows import transposed_windows
from sparseframe.model import layer_types
from sparseframe.model.batch import tensors_in
from support import TESTS


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def pictures(count=3, side=16):
    return torch.randn(count, 8, 3, side, side).unbind()


def error(model, dense, x):
    found, expected = (next(tensors_in(each(x))) for each in (model, dense))
    return float((found - expected).norm() / expected.norm())


def counts(report):
    return {part.name: (part.before, part.after) for part in report.parts}


@pytest.mark.parametrize(
    "build", [models.resnet, models.mobilenet, models.regnet, models.convnext, models.UNet, models.Detector]
)
def test_each_family_shrinks_saves_exports_and_compresses(build, tmp_path):
    model, data = with_statistics(build()), pictures(2, 32)
    before = sum(map(torch.numel, model.parameters()))
    report = sf.shrink(model, 0.6, data, batches=2)
    assert 0.45 < report.kept <= 0.6 and any(part.unit == "channel" for part in report.parts) != (
        build is models.convnext
    )
    lost = before - sum(map(torch.numel, model.parameters()))
    assert 1 <= lost / (report.weights_before - report.weights_after) < 1.3  # norms, biases and heads lose some too
    for layer in filter(layer_types.is_convolution, model.modules()):
        sizes = layer.out_channels, layer.in_channels // layer.groups
        assert layer.weight.shape[:2] == sizes[:: -1 if layer.transposed else 1]
    if build in (models.UNet, models.Detector):
        sf.export(model, tmp_path / "dense")
        (whole := build().eval()).load_state_dict(load_file(tmp_path / "dense/model.safetensors"))
        assert error(whole, model, data[0]) < 1e-5
    sf.compress(model, weights="int8")
    sf.save(model, tmp_path / "ours")
    loaded = sf.load(tmp_path / "ours", None if hasattr(model, "config") else build().eval())
    assert error(loaded, model, data[0]) == 0


def test_channels_that_others_stand_in_for_go_at_no_cost():
    model = with_statistics(models.UNet(16))
    for name in "down.0", "down.1", "mix":
        for tensor in model.get_submodule(name).state_dict().values():
            if tensor.dim():
                tensor[1::2] = tensor[::2]
    dense = copy.deepcopy(model)
    report = sf.shrink(model, {"down.*": 0.5, "mix.0": 0.5}, pictures())
    assert counts(report) == {"down.0.0": (16, 8), "down.1.0": (32, 16), "up": (16, 16), "mix.0": (16, 8)}
    assert model.mix[0].in_channels == 24 and model.mix[1].num_features == 8
    model = copy.deepcopy(dense)
    sf.shrink(model, {"down.0.0": 0.5, "mix.0": 0.5}, pictures())
    assert error(model, dense, pictures()[0]) < 0.03


def test_a_residual_stream_is_cut_as_one():
    model = with_statistics(models.resnet())
    sf.shrink(model, {"*.stages.1.layers.0.layer.2.convolution": 0.5}, pictures(2), batches=2)
    stage = model.resnet.encoder.stages[1].layers
    writers = [stage[0].shortcut, stage[0].layer[2], stage[1].layer[2]]
    assert {each.convolution.out_channels for each in writers} == {32} == {model.classifier[1].in_features}


class Fixed(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.first, self.second, self.last = unit(3, 8), unit(8, 8), nn.Linear(8 * 16, 2)
        self.ending = ending

    def forward(self, x):
        return self.last(self.ending(self.second(self.first(x))))


@pytest.mark.parametrize(
    ("ending", "can_go"),
    [
        (lambda x: x.view(len(x), -1), True),
        (lambda x: x.view(-1, 128), False),
        (lambda x: x.softmax(1).flatten(1), False),
        (lambda x: x.flip(1).flatten(1), False),
        (lambda x: (x * torch.arange(8.0)[:, None, None]).flatten(1), False),
        (lambda x: torch.cat(x.chunk(2, 1), 2).flatten(1), False),
    ],
)
def test_channels_stay_if_the_code_needs_them_all(ending, can_go):
    report = sf.shrink(with_statistics(Fixed(ending)), {"*": 0.5}, pictures(1, 4))
    assert counts(report) == {"first.0": (8, 4)} | ({"second.0": (8, 4)} if can_go else {})
    assert can_go or "second.0: its channels stay, since" in str(report)


def test_batch_norms_get_what_they_got_from_the_dense_model():
    dense, data = nn.Sequential(unit(3, 16), unit(16, 16), unit(16, 16, groups=16)), pictures(6)
    for norm in dense.modules():
        norm.momentum = 1
    dense.train()(torch.cat(data))
    dense.eval()

    def moments(**settings):
        report = sf.prune(model := copy.deepcopy(dense), 0.6, **settings)
        y = model[1][:2](model[0](torch.cat(data)))
        return max(y.mean((0, 2, 3)).abs().max(), (y.std((0, 2, 3)) - 1).abs().max()), str(report)

    (corrected, said), (stale, warned) = moments(data=data), moments()
    assert corrected < 0.02 and "3 batch norms were corrected" in said
    assert stale > 0.2 and "keep the dense model's statistics" in warned
    assert moments(data=data, batch_norm=False)[0] == stale
    with pytest.raises(sf.ConfigError, match="batch_norm needs calibration data"):
        moments(batch_norm=True)


def test_fitting_for_the_model_beats_the_layers_own_outputs_and_magnitude():
    dense, data = with_statistics(models.UNet(16)), pictures(4)
    errors = []
    for settings in {}, {"method": "admm", "objective": "layer"}, {"method": "admm"}:
        report = sf.prune(model := copy.deepcopy(dense), 0.7, data=data, **settings)
        assert {layer.action for layer in report.layers} == {"pruned"}
        errors.append(error(model, dense, pictures()[0]))
    assert errors == sorted(errors, reverse=True)


@pytest.mark.parametrize(
    "layer",
    [
        nn.ConvTranspose2d(4, 3, (2, 3), (2, 3), (0, 2), (1, 0), dilation=(2, 1), bias=False),
        nn.ConvTranspose1d(4, 3, 4, 2, 1, bias=False),
    ],
)
def test_a_transposed_convolution_is_a_matmul_on_its_windows(layer):
    x = torch.randn(2, 4, *[5] * len(layer.stride))
    rows = transposed_windows(x, layer.weight.shape, layer.stride, layer.padding, layer.output_padding, layer.dilation)
    found = rows.flatten(x.dim() - 1) @ layer_types.as_matrix(layer).T
    axes = tuple(range(2, x.dim()))
    torch.testing.assert_close(found.movedim(-1, 1).flip(axes), layer(x))
    sf.prune(layer, "2:4", "wanda", [x])
    assert (layer.weight.bool().sum(0) == 2).all()


def test_recovery_takes_a_detectors_lists_of_dicts():
    dense, data = with_statistics(models.Detector()), pictures()
    sf.prune(model := copy.deepcopy(dense), 0.6)
    assert [len(each["boxes"]) for each in model(data[0])] != [len(each["boxes"]) for each in dense(data[0])]
    report = sf.recover(model, dense, data, steps=30)
    assert report.after < report.before


def test_an_activation_in_place_before_a_batch_norm_changes_nothing():
    data, states = pictures(), []
    for in_place in False, True:
        torch.manual_seed(0)
        model = with_statistics(nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.ReLU(in_place), nn.BatchNorm2d(8)))
        sf.prune(model, 0.5, "admm", data)
        states.append(model.state_dict())
    torch.testing.assert_close(*states)


def test_a_dead_channel_of_a_frozen_batch_norm_stays_finite():
    model = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), DetrFrozenBatchNorm2d(8))
    model[0].weight[3] = model[1].running_var[3] = 0
    assert "1 batch norm were corrected" in str(sf.prune(model, 0.5, data=pictures()))
    assert model(pictures()[0]).isfinite().all()


def test_what_a_head_for_training_reads_stays():
    class Auxiliary(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.last, self.more = unit(3, 8), unit(8, 8), unit(8, 2), unit(8, 2)

        def forward(self, x):
            y = self.last(self.second(x := self.first(x)))
            return y + self.more(x) if self.training else y

    model = with_statistics(Auxiliary())
    assert counts(sf.shrink(model, {"*": 0.5}, pictures(1))) == {"second.0": (8, 4)}
    assert model.train()(pictures()[0]).shape[1] == 2


def test_transformers_own_random_weights_whose_activations_die_away():
    model = hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(depth_multiplier=0.1)).eval()
    assert sf.shrink(model, 0.7, pictures(1, 32), batches=1).kept <= 0.7
    assert model(pictures()[0]).logits.isfinite().all()


def test_compressed_convolutions_recover_and_keep_their_zeros():
    dense, data = with_statistics(models.UNet()), pictures()
    sf.prune(model := copy.deepcopy(dense), 0.6)
    sf.compress(model)
    zeros, before = model.mix[0].weight == 0, error(model, dense, data[0])
    sf.recover(model, dense, data, steps=30)
    assert isinstance(model.mix[0], sf.CompressedLayer) and torch.equal(model.mix[0].weight == 0, zeros)
    assert error(model, dense, data[0]) < 0.9 * before


def test_quantizing_a_table_leaves_compressed_convolutions_alone():
    model = nn.Sequential(nn.Embedding(9, 16), nn.Conv1d(4, 4, 3))
    sf.compress(model, weights="int8")
    layer = model[1]
    with pytest.raises(sf.ConfigError):
        sf.quantize(model, include="nothing")
    assert sf.quantize(model).model[1] is layer


def test_format_8():
    """It has lost channels, and has convolutions in int8, bfloat16 and float32."""
    folder = TESTS / "checkpoints/version_8_convolutions"
    expected = torch.tensor(json.loads((folder / "expected.json").read_text()))
    found = sf.load(folder).resnet(torch.arange(3072.0).sin().view(1, 3, 32, 32)).pooler_output.flatten()
    assert (found - expected).norm() < 0.005 * expected.norm()
