"""Whole convolutional modules in one call, against their dense layers."""

import copy
import os
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

import sparseframe as sf
from convolutional_models import convnext, mobilenet, regnet, resnet, with_statistics
from sparseframe.layers.convolution.kernels import runner
from sparseframe.layers.convolution.program import Program
from sparseframe.model.compressed import densified


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def programs(monkeypatch):
    """Those that have run."""
    found, call = [], Program.__call__
    monkeypatch.setattr(Program, "__call__", lambda self, *tensors: found.append(self) or call(self, *tensors))
    return found


def pair(model):
    """With int8 weights, and the dense model of those."""
    sf.compress(with_statistics(model), weights="int8")
    return model, densified(model)


def assert_close(found, expected):
    for ours, theirs in zip(
        *(each if isinstance(each, list | tuple) else [each] for each in (found, expected)), strict=True
    ):
        torch.testing.assert_close(ours, theirs, atol=1e-4 * float(theirs.abs().max()), rtol=0)


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.second = nn.Conv2d(4, 4, 1)
        self.calls = 0
        self.seen = []
        self.state = SimpleNamespace(last=0, gain=torch.ones(4, 1, 1))
        self.function = function

    def forward(self, x):
        return self.function(self, x)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Drawn(nn.Module):
    """A random graph, whose nodes each read some earlier ones."""

    def __init__(self, seed):
        super().__init__()
        self.seed = seed
        kernels = [(1, 1), (3, 1), (3, 6), (1, 2)] * 2
        self.layers = nn.ModuleList(nn.Conv2d(6, 6, size, padding=size // 2, groups=groups) for size, groups in kernels)
        self.layers += [
            nn.BatchNorm2d(6),
            nn.ReLU(True),
            nn.ReLU6(),
            nn.SiLU(),
            nn.LeakyReLU(0.2, True),
            nn.Hardswish(),
        ]
        self.layers += [nn.GELU(), nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(3, 1, 1), nn.AvgPool2d(3, 1, 1, False, False)]
        self.joined = nn.Conv2d(12, 6, 1)
        self.gain = nn.Parameter(torch.randn(6, 1, 1))

    def forward(self, x):
        draw = random.Random(self.seed)
        binary = [
            torch.add,
            torch.add,
            torch.Tensor.add_,
            lambda a, b: a * b.mean((2, 3), keepdim=True).sigmoid(),
            lambda a, b: a + functional.adaptive_avg_pool2d(b, 1).relu(),
            lambda a, b: self.joined(torch.cat([a, b], 1)),
            lambda a, b: self.gain * a + 1,
            lambda a, b: a[:, :, :, :],
            lambda a, b: self.layers[2](functional.pad(a, (1, 0, 0, 1)))[:, :, :-1, 1:],
            lambda a, b: functional.interpolate(functional.max_pool2d(a, 2, ceil_mode=True), a.shape[2:]),
        ]
        made = [self.layers[1](x)]
        for _ in range(14):
            a, b = made[-1] if draw.random() < 0.7 else draw.choice(made), draw.choice(made)
            function = draw.choice(binary) if draw.random() < 0.4 else None
            if function is torch.Tensor.add_:
                b = b * 2
            made.append(function(a, b) if function else draw.choice(self.layers)(a))
        return [made[-1], draw.choice(made)]


def assert_random_graphs(seeds):
    for seed in seeds:
        model, dense = pair(Drawn(seed))
        x = torch.randn(1 + seed % 4, 6, 5, 9)
        x = x.contiguous(memory_format=torch.channels_last) if seed % 3 else x
        assert_close(model(x), dense(x))
        assert model._call_impl.func._known.replays and None not in model._call_impl.func._known.replays.values()


def test_random_graphs_with_writes_and_views(threads):
    for count in 1, 2:
        threads(count)
        assert_random_graphs(range(30 * count, 30 * count + 30))


FAMILIES = {
    "resnet": (resnet, 1),
    "basic resnet": (lambda: resnet(layer_type="basic"), 1),
    "mobilenet": (mobilenet, 1),
    "regnet": (regnet, None),
    "convnext": (convnext, None),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_classifier_also_from_its_checkpoint(family, programs, tmp_path):
    build, calls = FAMILIES[family]
    model, dense = pair(build())
    sf.save(model, tmp_path)
    for each in model, sf.load(tmp_path):
        for x in torch.randn(1, 3, 33, 40), torch.randn(3, 3, 32, 32):
            programs.clear()
            assert_close(each(x).logits, dense(x).logits)
            assert len(programs) == (calls or len(programs)) > 0
    model.config.output_hidden_states = True
    assert_close(model(x).hidden_states, dense(x).hidden_states)


@torch.no_grad()
def assert_int8_resnet():
    """It has signed and unsigned codes, both layouts, masks, strides and pooling. torch runs it layer by layer."""
    model, x = with_statistics(resnet()), torch.randn(5, 3, 40, 40)
    sf.prune(model, "75% in 1x4 blocks", include="*.stages.1")
    sf.prune(model, "2:4", include="*.stages.0")
    sf.compress(model, weights="int8", activations="int8", exclude="classifier")
    fused = model.resnet(x)[0]
    with mock.patch.dict(os.environ, SPARSEFRAME_KERNELS="torch"):
        assert (fused - model.resnet(x)[0]).norm() < 0.005 * fused.norm()


def test_int8_inputs_round_as_they_do_layer_by_layer(monkeypatch):
    assert_int8_resnet()
    monkeypatch.setattr("sparseframe.layers.convolution.program._CHUNK_FLOATS", 20_000)
    assert_int8_resnet()


@pytest.mark.parametrize("shape", [(70, 4, 1), (3, 4, 50), (1, 4, 64)])
def test_a_mean_is_over_one_images_pixels(shape, programs):
    model, dense = pair(nn.Sequential(nn.Conv1d(4, 5, 1), nn.AdaptiveAvgPool1d(1), nn.Conv1d(5, 3, 1)))
    x = torch.randn(shape)
    x[1:2] = torch.nan
    torch.testing.assert_close(model(x), dense(x), equal_nan=True)
    assert len(programs) == 1


def counting(net, x):
    net.calls += 1
    return net.first(x) * net.calls


def streaming(net, x):
    earlier, net.state.last = net.state.last, net.first(x)
    return earlier + net.state.last


def noting(net, x):
    net.seen.append(net.first(x))
    return net.seen[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda net, x: net.first(x) if x.mean() > 0 else net.first(-x),
        lambda net, x: net.first(x) + torch.randn(4, 1, 1),
        lambda net, x: net.first(x)[:, x[0, :, 0, 0] > 0],
        lambda net, x: torch.zeros(1, 4, 6, 6).add_(net.first(x)),
        lambda net, x: functional.dropout(net.first(x)),
        counting,
        noting,
        streaming,
        lambda net, x: net.first(x) * random.random(),
    ],
)
def test_a_forward_that_cannot_be_repeated_runs_itself_around_fused_parts(function, programs):
    model, dense = pair(Net(function))
    dense = copy.deepcopy(dense)
    for seed, x in enumerate([torch.rand(1, 4, 6, 6), -torch.rand(1, 4, 6, 6), torch.randn(1, 4, 6, 6)]):
        results = [random.seed(seed) or (torch.manual_seed(seed) and each(x)) for each in (model, dense)]
        torch.testing.assert_close(*results)
    assert all(len(each._steps.steps) == 4 for each in programs)  # read, columns, product and write
    assert (model.calls, len(model.seen)) == (dense.calls, len(dense.seen))


def test_changes_hooks_and_training_take_effect():
    model, dense = pair(Net(lambda net, x: net.second(net.first(x)) * net.state.gain + x))
    x = torch.randn(2, 4, 6, 6)
    for change in [
        lambda net: None,
        lambda net: net.first[1].running_var.mul_(2),
        lambda net: net.second.bias.data.add_(1),
        lambda net: net.state.gain.mul_(2),
        lambda net: setattr(net.state, "gain", 3),
        lambda net: setattr(net.first[1], "eps", 0.5),
        lambda net: net.first.__setitem__(2, nn.Tanh()),
        lambda net: net.first[1].train(),
        lambda net: net.eval().second.register_forward_hook(lambda module, args, output: -output),
    ]:
        dense = copy.deepcopy(dense)
        change(model), change(dense)
        assert_close(model(x), dense(x))
    with pytest.raises(sf.TensorError, match="takes 4 channels"):
        model(torch.ones(1, 3, 6, 6))


def test_a_crop_is_copied_where_the_forward_copies_it():
    model, dense = pair(Net(lambda net, x: net.first(x.contiguous().sub_(1))))
    x = torch.ones(1, 4, 8, 8)[..., 2:6, 2:6]
    assert_close(model(x), dense(x))
    assert (x == 1).all()


def test_many_threads_each_get_a_task_of_a_small_picture(threads, programs):
    model, dense = pair(nn.Sequential(nn.Conv2d(8, 512, 1), nn.ReLU(), Residual(nn.Conv2d(512, 512, 3, padding=1))))
    x = torch.randn(1, 8, 7, 7)
    threads(16)
    assert_close(model(x), dense(x))
    (job,) = programs[0]._jobs.values()
    assert [parts for parts in job.alive[-1][:, runner.PARTS] if parts > 1] == [8, 8]  # of each tile


def test_threads_may_call_one_model_at_once():
    model, dense = pair(resnet())
    batches = torch.randn(8, 1, 3, 32, 32)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(torch.inference_mode()(lambda x: model(x).logits), batches))
    assert_close(found, [dense(x).logits for x in batches])
