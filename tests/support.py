"""Small models, weights and plugins that many tests use."""

import os
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import torch
from hypothesis import settings
from torch import nn

import sparseframe as sf

TESTS = Path(__file__).parent
quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def mlp():
    return nn.Sequential(nn.Linear(24, 40), nn.ReLU(), nn.Linear(40, 32, bias=False), nn.ReLU(), nn.Linear(32, 5))


class Mixed(nn.Module):
    """A convolution, attention, an LSTM and a Linear, for images of `width` channels."""

    def __init__(self, width=8):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3)
        self.attention = nn.MultiheadAttention(width, 2, batch_first=True)
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.out = nn.Linear(width, 4)

    def forward(self, images):
        x = self.conv(images).flatten(2).mT
        return self.out(self.lstm(self.attention(x, x, x)[0])[0])


class LargestTensor:
    """The bytes of the largest allocation in the block, also within operators."""

    def __enter__(self):
        self._profile = torch.profiler.profile(profile_memory=True).__enter__()
        return self

    def __exit__(self, *error):
        self._profile.__exit__(*error)
        self.bytes = max(e.nbytes() for e in self._profile.profiler.kineto_results.events() if e.name() == "[memory]")


def actions(report, action):
    return {layer.name: layer.note for layer in report.layers if layer.action == action}


def pruned_linear(outputs, inputs, pattern, bias=True):
    layer = nn.Linear(inputs, outputs, bias=bias)
    with torch.no_grad():
        layer.weight.mul_(sf.create_mask(layer.weight, pattern))
    return layer


def compressed_mlp():
    """One layer of each kind: N:M, CSR, and masked but dense."""
    model = mlp()
    sf.prune(model, "2:4", include=["0", "4"])
    sf.prune(model, 0.97, include=["2"])
    sf.compress(model, layout="nm", include=["0"])
    sf.compress(model, layout="csr", include=["2"])
    return model


def assert_linear(layer, dense, x):
    """Compare with the dense matmul in float64."""
    with torch.no_grad():
        bias = None if dense.bias is None else dense.bias.double()
        expected = nn.functional.linear(x.double(), dense.weight.double(), bias)
        torch.testing.assert_close(layer(x), expected.float(), atol=2e-5, rtol=2e-5)


def snapshot(model, ids=True):
    """All that a failed call must leave alone. Without `ids`, what two equal models share."""
    identity = id if ids else type
    tensors = [*model.named_parameters(), *model.named_buffers()]
    modules = [(name, identity(module)) for name, module in model.named_modules()]
    return modules, [(name, identity(tensor), tensor.detach().numpy().tobytes()) for name, tensor in tensors]


def plugin(**hooks):
    """A module whose hooks, named without their prefix, yield the given specs."""
    module = types.ModuleType("test_plugin")
    for name, specs in hooks.items():
        setattr(module, f"sparseframe_{name}", sf.hookimpl(_yielding(specs)))
    return module


def _yielding(specs):
    def hook():
        yield from specs

    return hook


def install_plugin(site, distribution, entry_point, source):
    """Lay out a distribution in the folder `site` as pip would."""
    info = Path(site, f"{distribution}-1.0.dist-info")
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[sparseframe]\n{entry_point} = {distribution}\n")
    Path(site, f"{distribution}.py").write_text("import sparseframe as sf\n" + textwrap.dedent(source))


def run(*arguments, path=(), cwd=None, **variables):
    """Run Python in a new process that can import the tests' modules."""
    search = os.pathsep.join(map(str, [*path, TESTS]))
    environment = os.environ | {"PYTHONPATH": search} | variables
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=600)


def run_script(source, *arguments, **options):
    """Run source code in a new process, and return what it printed."""
    result = run("-c", textwrap.dedent(source), *arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def every_kind():
    """The model of checkpoints/version_1_every_kind, which must stay as it is."""
    from transformers.pytorch_utils import Conv1D

    linear = {name: nn.Linear(32, 16, bias=name != "csr") for name in ("nm", "csr", "masked", "trained", "dense")}
    model = nn.ModuleDict(linear | {"indices": nn.Linear(256, 8), "half_nm": nn.Linear(32, 16).bfloat16()})
    model.update({"conv1d": Conv1D(16, 32), "masked_conv1d": Conv1D(16, 32), "shared": model["nm"]})
    model.update({"table": nn.Embedding(20, 32), "head": nn.Linear(32, 20), "bag": nn.EmbeddingBag(10, 16)})
    model.update({"conv": nn.Conv2d(4, 4, 3), "norm": nn.BatchNorm2d(4), "lstm": nn.LSTM(4, 4)})
    model["attention"], model["head"].weight = nn.MultiheadAttention(8, 2), model["table"].weight
    model["norm"].register_buffer("unsaved", torch.ones(2), persistent=False)
    return model
