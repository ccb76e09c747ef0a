"""These need the plugin installed."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import sparseframe as sf
from sparseframe import testing

HERE = Path(__file__).parent.parent
build = runpy.run_path(HERE / "network.py")["build"]


@pytest.fixture
def folder(tmp_path):
    """A copy of the example's files, with its data written."""
    for name in "network.py", "pipeline.toml", "low_rank.toml":
        shutil.copy(HERE / name, tmp_path)
    runpy.run_path(tmp_path / "network.py", run_name="__main__")
    return tmp_path


def test_each_addition_conforms(folder):
    testing.check_mask_algorithm("per_row")
    testing.check_checker("per_row")
    testing.check_pruner("ria", options={"power": 1})
    testing.check_scorer("weight_norm")
    testing.check_layout("ell")
    testing.check_activation_sparsifier("relative")
    images = torch.randn(2, 3, 8, 8)
    testing.check_quantization_rewrite("convolution", build, images)
    testing.check_layer_format("low_rank", build, images, options={"keep": 0.3})
    testing.check_step("factorize", build, images, keys={"keep": 0.3})
    testing.check_task("balanced_classification", build, folder / "out/labelled.safetensors")


@pytest.mark.parametrize("method", ["magnitude", "wanda", "sparsegpt", "admm", "ria"])
def test_per_row_composes_with_every_pruner(method):
    layer = nn.Linear(400, 8)
    sf.prune(layer, 0.75, method, [torch.randn(512, 400)], algorithm="per_row")
    assert layer.weight.count_nonzero(1).tolist() == [100] * 8


def test_ria_keeps_a_row_of_small_weights_that_magnitude_would_cut_off():
    weight = torch.randn(8, 64) * torch.tensor([0.01, *[1] * 7])[:, None]
    kept = {}
    for method in "magnitude", "ria":
        (layer := nn.Linear(64, 8)).weight.data.copy_(weight)
        sf.prune(layer, 0.25, method, [torch.ones(4, 64)])
        kept[method] = int(layer.weight[0].count_nonzero())
    assert kept["magnitude"] == 0 < kept["ria"]


def python(folder, *arguments, **variables):
    return subprocess.run([sys.executable, *arguments], cwd=folder, env=os.environ | variables, capture_output=True)


def test_python_and_toml_make_the_same_model_and_it_needs_the_plugin(folder, tmp_path):
    sf.Pipeline.from_toml(tmp_path / "pipeline.toml").run()

    torch.manual_seed(0)
    model, data = build(), torch.randn(256, 3, 8, 8, generator=torch.Generator().manual_seed(0)).split(16)
    sf.prune(model, 0.75, "ria", data, algorithm="per_row", include=["0", "3"])
    assert sf.check_sparsity(model[3].weight, 0.75, checker="per_row")
    sf.sparsify_activations(model, 0.3, "relative", data, include=["5"])
    sf.compress(model, layout="ell")
    sf.save(sf.quantize(model, "convolution").model, tmp_path / "python")
    for name in "python", "out/network":
        loaded = sf.load(folder / name, model=build())
        assert (loaded[0].weight_quantized.codes.dtype, loaded[3].layout) == (torch.int8, "ell")
        assert torch.equal(loaded(data[0]), model(data[0]))

    check = "-m", "sparseframe", "check", "python", "--pattern", "75%", "--checker", "per_row", "--include", "3"
    assert python(tmp_path, *check).returncode == 0
    load = "import network, sparseframe as sf; sf.load('python', model=network.build())"
    without = python(tmp_path, "-c", load, SPARSEFRAME_DISABLE_PLUGINS="example")
    assert b'the plugin "example" is disabled, and the checkpoint needs its layout "ell"' in without.stderr


def test_a_toml_step_makes_a_low_rank_layer_that_is_saved_loaded_and_exported(folder):
    report = sf.Pipeline.from_toml(folder / "low_rank.toml").run()
    assert report.to_dict()["steps"][0]["kind"] == "factorize" and "(rank 70)" in str(report)
    assert "rank 70" in (folder / "out/low_rank.html").read_text()

    torch.manual_seed(0)
    dense = build()[3].weight.detach()
    least_error = torch.linalg.svdvals(dense)[70:].norm()  # Eckart and Young
    torch.testing.assert_close((report.model[3].weight - dense).norm(), least_error)
    with torch.device("meta"):
        fresh = build()
    images = torch.randn(4, 3, 8, 8)
    assert torch.equal(sf.load(folder / "out/low_rank", fresh)(images), report.model(images))
    plain = build()
    plain.load_state_dict(load_file(folder / "out/low_rank_dense/model.safetensors"))
    torch.testing.assert_close(plain(images), report.model(images))

    assert b"116.5 kB" in python(folder, "-m", "sparseframe", "inspect", "out/low_rank").stdout  # 70 x 416 floats
    load = "import network, sparseframe as sf; sf.load('out/low_rank', model=network.build())"
    without = python(folder, "-c", load, SPARSEFRAME_DISABLE_PLUGINS="example")
    assert b'the checkpoint needs its layer format "low_rank"' in without.stderr


def test_the_gate_goes_by_the_metric_of_the_task(folder):
    with pytest.raises(sf.QualityError, match=r"max_loss is 1, .* in balanced_accuracy") as caught:
        sf.Pipeline.from_toml(folder / "low_rank.toml", {"gate.max_loss": 1}).run()
    data = load_file(folder / "out/labelled.safetensors")
    report = caught.value.report
    pairs = list(zip(data["labels"].tolist(), report.model(data["images"]).argmax(1).tolist(), strict=True))
    recalls = [pairs.count((k, k)) / data["labels"].tolist().count(k) for k in set(data["labels"].tolist())]
    assert (report.quality[0].before, report.quality[0].after) == pytest.approx((1, sum(recalls) / len(recalls)))
