"""These need the plugin installed."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import sparseframe as sf
from sparseframe import testing

HERE = Path(__file__).parent.parent
build = runpy.run_path(HERE / "network.py")["build"]


def test_each_addition_conforms():
    testing.check_mask_algorithm("per_row")
    testing.check_checker("per_row")
    testing.check_pruner("ria", options={"power": 1})
    testing.check_layout("ell")
    testing.check_activation_sparsifier("relative")
    testing.check_quantization_rewrite("convolution", build, torch.randn(2, 3, 8, 8))


@pytest.mark.parametrize("method", ["magnitude", "wanda", "sparsegpt", "admm", "ria"])
def test_per_row_composes_with_every_pruner(method):
    layer = nn.Linear(400, 8)
    sf.prune(layer, 0.75, method, [torch.randn(512, 400)], algorithm="per_row")
    assert layer.weight.count_nonzero(1).tolist() == [100] * 8


def test_ria_spares_a_row_of_small_weights_that_magnitude_would_cut_off():
    weight = torch.randn(8, 64) * torch.tensor([0.01, *[1] * 7])[:, None]
    kept = {}
    for method in "magnitude", "ria":
        (layer := nn.Linear(64, 8)).weight.data.copy_(weight)
        sf.prune(layer, 0.25, method, [torch.ones(4, 64)])
        kept[method] = int(layer.weight[0].count_nonzero())
    assert kept["magnitude"] == 0 < kept["ria"]


def python(folder, *arguments, **variables):
    return subprocess.run([sys.executable, *arguments], cwd=folder, env=os.environ | variables, capture_output=True)


def test_python_and_toml_make_the_same_model_and_it_needs_the_plugin(tmp_path):
    for name in "network.py", "pipeline.toml":
        shutil.copy(HERE / name, tmp_path)
    runpy.run_path(tmp_path / "network.py", run_name="__main__")
    sf.Pipeline.from_toml(tmp_path / "pipeline.toml").run()

    torch.manual_seed(0)
    model, data = build(), torch.randn(256, 3, 8, 8, generator=torch.Generator().manual_seed(0)).split(16)
    sf.prune(model, 0.75, "ria", data, algorithm="per_row", include=["0", "3"])
    assert sf.check_sparsity(model[3].weight, 0.75, checker="per_row")
    sf.sparsify_activations(model, 0.3, "relative", data, include=["5"])
    sf.compress(model, layout="ell")
    sf.save(sf.quantize(model, "convolution").model, tmp_path / "python")
    for folder in "python", "out/network":
        loaded = sf.load(tmp_path / folder, model=build())
        assert (loaded[0].weight_quantized.codes.dtype, loaded[3].layout) == (torch.int8, "ell")
        assert torch.equal(loaded(data[0]), model(data[0]))

    check = "-m", "sparseframe", "check", "python", "--pattern", "75%", "--checker", "per_row", "--include", "3"
    assert python(tmp_path, *check).returncode == 0
    load = "import network, sparseframe as sf; sf.load('python', model=network.build())"
    without = python(tmp_path, "-c", load, SPARSEFRAME_DISABLE_PLUGINS="example")
    assert b'the plugin "example" is disabled, and the checkpoint needs its layout "ell"' in without.stderr
