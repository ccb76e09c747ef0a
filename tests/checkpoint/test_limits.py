"""A small file cannot claim a huge model, or reach outside its folder."""

import hashlib
import json
import os

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file
from torch import nn

import sparseframe as sf
import tiny_models
from checkpoint.test_checkpoint_damage import WEIGHTS, assert_refused, edit_manifest
from sparseframe.cli import main
from support import mlp

needs_posix = pytest.mark.skipif(os.name == "nt", reason="links and pipes")


def inspected(path):
    result = CliRunner().invoke(main, ["inspect", str(path)])
    assert result.exit_code == 1
    return result.stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is past the limit"),
        ({"num_labels": 10**9}, "num_labels is past the limit"),
        ({"num_hidden_layers": 60000}, "far more layers"),
        ({"max_position_embeddings": 10**11}, "far larger model"),
        ({"vocab_size": 10**12}, "far larger model"),
    ],
)
def test_a_configuration_beyond_the_weights(tmp_path, settings, message):
    sf.save(tiny_models.classifier(), tmp_path)
    text = json.dumps(json.loads((tmp_path / "config.json").read_text()) | settings, sort_keys=True)
    (tmp_path / "config.json").write_text(text)
    edit_manifest(tmp_path, lambda m: m["transformers"].update(config=hashlib.sha256(text.encode()).hexdigest()))
    with pytest.raises(sf.CheckpointError, match=message):
        sf.load(tmp_path)


def test_a_shape_beyond_the_file_is_not_made_dense(tmp_path):
    def model(device):
        return nn.Sequential(nn.Linear(2**22, 64, device=device))

    weight = torch.sparse_coo_tensor([[3], [2**21]], [1.5], (64, 2**22), check_invariants=True).coalesce()
    packed = sf.default_registry().get(sf.LayoutHandler, "coo").bind()().pack(weight)
    sf.save(nn.Sequential(sf.SparseLinear(packed, nn.Parameter(torch.zeros(64)), "coo")), tmp_path)
    assert "the limit at this file size" in inspected(tmp_path)
    assert sf.load(tmp_path, model("meta"))[0].values.tolist() == [1.5]


@pytest.mark.parametrize("name", ["../secret.safetensors", "{}/secret.safetensors"])
def test_an_index_stays_inside_its_folder(tmp_path, name):
    save_file({"secret": torch.ones(2, 2)}, tmp_path / "secret.safetensors")
    (folder := tmp_path / "model").mkdir()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"secret": name.format(tmp_path)}}))
    assert "not inside the folder" in inspected(folder)


@needs_posix
@pytest.mark.parametrize("is_staged", [False, True])
def test_no_file_moves_through_a_linked_folder(tmp_path, is_staged):
    folder, outside = tmp_path / "checkpoint", tmp_path / "outside"
    sf.save(mlp(), folder)
    (staging := folder / ".sparseframe-staging-x").mkdir()
    link, real = (staging, folder) if is_staged else (folder, staging)
    for each in outside, real / "sub":
        each.mkdir()
        (each / "file").write_text(each.name)
    (link / "sub").symlink_to(outside)
    edit_manifest(folder, lambda m: m.update(staging=staging.name, files=m["files"] | {"sub/file": ""}))
    assert_refused(folder, "folder")
    assert (outside / "file").read_text() == "outside"


@needs_posix
def test_weights_may_be_a_link_and_not_a_pipe(tmp_path):
    sf.save(model := mlp(), folder := tmp_path / "checkpoint")
    (folder / WEIGHTS).rename(tmp_path / "blob")
    (folder / WEIGHTS).symlink_to(tmp_path / "blob")
    assert torch.equal(sf.load(folder, mlp())[0].weight, model[0].weight)
    (folder / WEIGHTS).unlink()
    os.mkfifo(folder / WEIGHTS)
    assert_refused(folder, "not an ordinary file")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (r'output.path = "out\test"', "output.path.*control character.*single quotes"),
        (r'data.calibration = "C:\Users\me\a.txt"', "single quotes"),
        pytest.param(r"output.path = 'C:\out'", "Windows drive", marks=needs_posix),
        (f"gate.min_agreement = {10**400}", "too large"),
        (f"seed = {'9' * 5000}", "not valid TOML"),
        (f"seed = {'[' * 5000}", "not valid TOML"),
    ],
    ids=range(6),
)
def test_a_pipeline_file_that_cannot_mean_what_it_says(tmp_path, line, message):
    (tmp_path / "p.toml").write_text(f'{line}\n[[steps]]\nkind = "compress"')
    with pytest.raises(sf.ConfigError, match=message):
        sf.Pipeline.from_toml(tmp_path / "p.toml")
