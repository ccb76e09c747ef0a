"""Seeded edits of checkpoints and pipeline files give a result or one of our errors. FUZZ=20 tries 20 times as many."""

import copy
import hashlib
import json
import math
import os
import random
import shutil
import tomllib
from contextlib import suppress

import pytest
import tomli_w
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import sparseframe as sf
from sparseframe.model.reports import no_progress
from sparseframe.pruning.masks import inspection
from support import TESTS, every_kind

MANIFEST, WEIGHTS = "sparseframe.json", "sparseframe.safetensors"
TIMES = int(os.environ.get("FUZZ", 1))
NUMBERS = [-1, 0, 1, 2, 3, 7, 2**31, 2**40, 2**63, 10**400, 0.5, -0.5, math.inf, math.nan]
TEXTS = [
    "",
    " ",
    "0.weight",
    "3.weight",
    "1",
    "../x",
    "/",
    "a\0b",
    "~nobody-at-all/x",
    "2:4",
    "90%",
    "int8",
    "é" * 5000,
]
ODD = [*NUMBERS, *TEXTS, True, False, [], [[]], [0, 2**40], [2**40, 16], ["x"], {}, {"x": 1}]
IDS = torch.arange(6).view(2, 3)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def build():
    model = nn.Sequential(nn.Embedding(12, 64), *(nn.Linear(64, 64) for _ in range(9)), nn.Conv1d(3, 8, 2))
    model[9].weight = model[8].weight
    model.append(Residual(nn.Linear(63, 8), nn.ReLU(), nn.Linear(8, 63)))
    return model.extend([nn.Conv1d(8, 8, 2), nn.Conv1d(8, 4, 1, groups=2)])


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """The manifest and tensors of a checkpoint with every kind of record."""
    torch.manual_seed(0)
    model, folder = build(), tmp_path_factory.mktemp("sample")
    sf.shrink(model, {"11.2": 0}, [IDS], include="11")
    sf.prune(model, {"1": "2:4", "2": 0.97, "3": "2:4", "4": 0.97, "7": 0.5, "10": 0.5, "12": 0.7})
    model[7].weight.data += 0.01
    sf.sparsify_activations(model, 0.5, "channels", [IDS], include="5")
    sf.sparsify_activations(model, 0.5, "threshold", [IDS], include="7")
    sf.compress(model, layout="nm", include="1")
    sf.compress(model, layout="csr", include="2")
    sf.compress(model, weights="int8", group_size=16, rows=6, include=["3", "6"])
    sf.compress(model, weights="bfloat16", layout="csr", include="4")
    sf.compress(model, include=["5", "12"])
    sf.compress(model, weights="int8", activations="int8", include="13")
    sf.save(sf.quantize(model, bits=4, options={"prune_rows": 0.25}).model, folder)
    manifest = json.loads((folder / MANIFEST).read_text())
    assert all(manifest[key] for key in ("masks", "tied", "roles", "filters", "structure"))
    assert {weight["format"] for weight in manifest["weights"].values()} == {
        "entries",
        *sf.default_registry().offers(sf.LayerFormat),
    }
    return manifest, {key: tensor.clone() for key, tensor in load_file(folder / WEIGHTS).items()}


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def edited(tree, rng, odd):
    """One value is replaced by an odd one or by another of the tree's, or is dropped, or gets another key."""
    every = list(places(tree := copy.deepcopy(tree)))
    (node, key), (other, other_key), how = rng.choice(every), rng.choice(every), rng.random()
    if how < 0.1:
        del node[key]
    elif how < 0.2 and isinstance(node, dict):
        node[rng.choice([str(other_key), *TEXTS])] = node.pop(key)
    elif how < 0.35:
        node[key] = copy.deepcopy(other[other_key])
    else:
        node[key] = rng.choice(NUMBERS if type(node[key]) in (int, float) and how < 0.8 else odd)
    return tree


def write(folder, manifest, tensors):
    save_file(tensors, folder / WEIGHTS)
    checksum = hashlib.sha256((folder / WEIGHTS).read_bytes()).hexdigest()
    (folder / MANIFEST).write_text(json.dumps(manifest := manifest | {"files": {WEIGHTS: checksum}}))
    return manifest


def opens(folder):
    with suppress(sf.SparseframeError):
        inspection.inspect(folder, None, no_progress)
    try:
        model = sf.load(folder, build())
    except (sf.CheckpointError, sf.PluginError):
        return False
    with torch.no_grad(), suppress(sf.TensorError):  # a changed dtype or axis may not suit the input
        for layer in model[1:10]:
            if layer.weight.dtype == layer.bias.dtype == torch.float32:
                assert layer(torch.randn(2, 3, 64)).shape == (2, 3, 64)
        assert model[0](IDS).shape == (2, 3, 64)
    return True


def test_the_manifest(sample, tmp_path):
    manifest, outcomes = write(tmp_path, *sample), set()
    for seed in range(200 * TIMES):
        (tmp_path / MANIFEST).write_text(json.dumps(edited(manifest, random.Random(seed), [*ODD, None])))
        outcomes.add(opens(tmp_path))
    assert outcomes == {True, False}


def test_a_manifest_of_version_4(tmp_path):
    folder = shutil.copytree(TESTS / "checkpoints/version_4_every_kind", tmp_path / "copy")
    manifest = json.loads((folder / MANIFEST).read_text())
    refused = 0
    for seed in range(100 * TIMES):
        (folder / MANIFEST).write_text(json.dumps(edited(manifest, random.Random(seed), [*ODD, None])))
        try:
            sf.load(folder, every_kind())
        except (sf.CheckpointError, sf.PluginError):
            refused += 1
    assert 0 < refused < 100 * TIMES


def test_the_packed_tensors(sample, tmp_path):
    (manifest, tensors), outcomes = sample, set()
    for seed in range(100 * TIMES):
        rng = random.Random(seed)
        tensor = tensors[key := rng.choice([key for key in tensors if ":" in key and tensors[key].numel()])].clone()
        if rng.random() < 0.5:
            octets = tensor.view(-1).view(torch.uint8)
            octets[rng.randrange(len(octets))] = rng.choice([0, 127, 128, 255, rng.randrange(256)])
        else:
            flat, dtype = tensor.flatten(), rng.choice([torch.int8, torch.int64, torch.bool, torch.float64])
            tensor = rng.choice([flat[1:], flat[:0], flat[0], tensor[None], torch.cat([flat, flat]), tensor.to(dtype)])
        write(tmp_path, manifest, tensors | {key: tensor.clone()})
        outcomes.add(opens(tmp_path))
    assert outcomes == {True, False}


PIPELINE = """
seed = 1
model = { name = "folder", dtype = "float32" }
data = { calibration = "a.txt", text_column = "text", batch_size = 4, max_length = 64, calibration_limit = 8 }
measure = { quality = true, batch_size = 2 }
gate = { min_agreement = 0.5 }
output = { path = "out", html = "r.html" }
steps = [
  { kind = "prune", pattern = { "*" = "2:4", a = 0.5 }, method = "admm", include = ["a"], options = { damping = 0.1 } },
  { kind = "prune", pattern = "50% in 4x4 blocks", scope = "global", algorithm = "block" },
  { kind = "recover", steps = 3, minutes = 1.5, pace = 1.0, seed = 2 },
  { kind = "sparsify_activations", pattern = 0.3, strategy = "threshold", max_tokens = 4 },
  { kind = "compress", weights = "int8", group_size = 16, rows = [1, 8], layout = "csr", max_input_error = 0.2 },
  { kind = "quantize", rewrite = "embedding_bag", bits = 4, options = { prune_rows = 0.5 } },
]
"""


def test_the_pipeline_file(tmp_path):
    file, table, outcomes = tmp_path / "p.toml", tomllib.loads(PIPELINE), set()
    for seed in range(600 * TIMES):
        rng = random.Random(seed)
        content = bytearray(tomli_w.dumps(edited(table, rng, ODD)).encode())
        if rng.random() < 0.1:
            content[rng.randrange(len(content))] = rng.randrange(256)
        file.write_bytes(content)
        try:
            sf.Pipeline.from_toml(file)
            outcomes.add(True)
        except (sf.ConfigError, sf.PluginError):
            outcomes.add(False)
    assert outcomes == {True, False}
