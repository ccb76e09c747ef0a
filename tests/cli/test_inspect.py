"""`sparseframe inspect` and `sparseframe check`."""

import json
import shutil

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import prune as torch_prune

import sparseframe as sf
import tiny_models
from sparseframe.cli import main
from support import TESTS, Mixed, compressed_mlp


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def inspected(path):
    result = command("inspect", path, "--json")
    assert result.exit_code == 0, result.output
    return {tensor["name"]: tensor for tensor in json.loads(result.stdout)["tensors"]}


def checked(path, *options, pattern="2:4"):
    result = command("check", path, "--pattern", pattern, "--json", *options)
    assert result.exit_code in (0, 1), result.output
    return result.exit_code, {layer["name"]: layer["action"] for layer in json.loads(result.stdout)["layers"]}


def test_a_checkpoints_densities_and_bytes(tmp_path):
    sf.save(compressed_mlp(), tmp_path)
    found = inspected(tmp_path)
    assert [(found[f"{k}.weight"]["pattern"], found[f"{k}.weight"]["density"]) for k in (0, 2, 4)] == [
        ("2:4", 0.5), ("unstructured", 38 / 1280), ("2:4", 0.5),
    ]  # fmt: skip
    assert found["0.weight"]["bytes"] == 480 * 4 + 960 // 8
    assert sum(t["bytes"] for t in found.values()) == sum(
        t.nbytes for t in load_file(tmp_path / "sparseframe.safetensors").values()
    )
    assert found == inspected(tmp_path / "sparseframe.safetensors") == inspected(tmp_path / "sparseframe.json")
    lines = command("inspect", tmp_path).stdout.splitlines()
    assert lines[1].split() == "0.weight 40 x 24 float32 2:4 50.0% 2.0 kB".split()  # noqa: SIM905
    assert lines[-1].startswith("total") and lines[-2].startswith("2 other tensors")


@pytest.mark.parametrize("shape", [(96, 384), (64, 96, 3)])
def test_patterns_are_recognized(tmp_path, shape):
    made = {str(p): (p, None) for p in ("1:2", "2:4", "1:4", "3:4", "4:8", "2:6", "8:16", "31:32")}
    made |= {"2:4 in 2D": ("2:4", "2d_greedy"), "4:8 in 2D": ("4:8", "2d_best"), "dense": (0.01, None)}
    made |= {"4x4 blocks": ("75% 4x4", None), "8x1 blocks": ("50% 8x1", None)}
    made |= {f"unstructured {share}": (share, None) for share in (0.1, 0.5, 0.9, 0.999)}
    tensors = {name: sf.create_mask(torch.randn(shape), *how).float() for name, how in made.items()}
    tensors["2:4 with more zeros"] = tensors["2:4"] * (torch.rand(shape) < 0.8)
    save_file(tensors | {"all zero": torch.zeros(shape)}, tmp_path / "w.safetensors")
    for name, tensor in inspected(tmp_path).items():
        assert tensor["pattern"] == name.partition(" 0.")[0].partition(" with")[0]


@pytest.mark.parametrize("family", ["classifier", "masked_lm", "gpt2", "llama", "t5", "vit", "albert"])
@pytest.mark.parametrize("form", ["checkpoint", "export", "shards"])
def test_check_passes_what_prune_made_and_fails_a_dense_model(tmp_path, family, form):
    write = {
        "checkpoint": sf.save,
        "export": sf.export,
        "shards": lambda m, p: m.save_pretrained(p, max_shard_size="20KB"),
    }
    model = getattr(tiny_models, family)()
    write[form](model, tmp_path / "dense")
    count = sum(layer.action == "pruned" for layer in sf.prune(model, "2:4").layers)
    write[form](model, tmp_path / "pruned")
    for name, status, verdict in ("dense", 1, "failed"), ("pruned", 0, "passed"):
        code, layers = checked(tmp_path / name)
        assert (code, [v for v in layers.values() if v != "skipped"]) == (status, [verdict] * count)


def test_one_weight_that_lost_its_sparsity_is_named(tmp_path):
    model = nn.ModuleDict({"table": nn.Embedding(9, 8), "stem": nn.Conv2d(3, 8, 3), "body": Mixed()})
    sf.prune(model, "2:4")
    model.body.conv.weight.data[5, :4, 1, 0] = 1
    sf.save(model, tmp_path)
    result = command("check", tmp_path, "--pattern", "2:4")
    assert result.exit_code == 1
    assert result.stdout.splitlines() == [
        "  failed body.conv.weight: in [:, :, 1, 0], row 5 has 4 non-zeros in inputs 0 to 3; 2:4 allows 2",
        "  skipped stem.weight: it has fewer than 4 input channels, so it counts only if include names it",
        "  skipped table.weight: an embedding",
        "FAILED: 2:4 is broken in 1 of 6 weights.",
    ]
    assert checked(tmp_path, "--exclude", "body.conv")[0] == checked(tmp_path, "--include", "*.lstm")[0] == 0
    assert (
        checked(tmp_path, "--include", "table")[0]
        == checked(tmp_path, "--include", "*.lstm", "--checker", "2d")[0]
        == 1
    )


def test_a_checkpoint_knows_the_groups_of_a_convolution(tmp_path):
    layer = nn.Conv1d(16, 12, 3, groups=2)
    sf.prune(layer, "2:4", algorithm="2d_best")
    sf.save(layer, tmp_path)
    assert checked(tmp_path, "--checker", "2d") == (0, {"weight": "passed"})


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.int8, torch.float8_e4m3fn, torch.bool, torch.uint16, torch.complex64], ids=str
)
def test_a_plain_file_with_any_names_and_dtype(tmp_path, dtype):
    mask = sf.create_mask(torch.randn(16, 16), "2:4", axis=0)
    save_file(
        {"w": mask.to(dtype), "scalar": torch.tensor(1.0), "empty": torch.ones(0, 4)}, file := tmp_path / "any name"
    )
    assert inspected(file)["w"]["density"] == 0.5
    assert [checked(file, *options)[0] for options in ([], ["--axis", "0"])] == [1, 0]
    assert [checked(file, pattern=share)[0] for share in ("50%", "0.6")] == [0, 1]


@pytest.mark.parametrize("write", [sf.save, sf.export])
@pytest.mark.parametrize(("family", "glob"), [("vit", "*.mlp.*"), ("gpt2", "lm_head"), ("mixtral", None)])
def test_names_that_the_file_does_not_have_work_as_in_prune(tmp_path, write, family, glob):
    model = getattr(tiny_models, family)()
    model.register_buffer("class_weight", torch.ones(4, 4))
    count = sum(layer.pattern == "2:4" for layer in sf.prune(model, "2:4", include=glob).layers)
    if family == "mixtral":  # a checkpoint stacks each two experts, and transformers writes three matrices for each
        count += -4 if write is sf.save else 4
    write(model, tmp_path)
    code, layers = checked(tmp_path, *(["--include", glob] if glob else []))
    assert (code, list(layers.values()).count("passed")) == (0, count)


def test_the_state_of_torchs_own_pruning(tmp_path):
    layer = nn.Linear(8, 8)
    torch_prune.custom_from_mask(layer, "weight", sf.create_mask(layer.weight, "2:4"))
    save_file(layer.state_dict(), tmp_path / "w.safetensors")
    assert checked(tmp_path) == (0, {"weight_mask": "passed", "weight_orig": "skipped"})


def test_version_1_is_read(tmp_path):
    folder = shutil.copytree(TESTS / "checkpoints/version_1", tmp_path / "copy")
    assert checked(folder, "--exclude", "2") == (0, {"0.weight": "passed", "2.weight": "skipped", "4.weight": "passed"})


def test_names_cannot_steer_the_terminal(tmp_path):
    save_file({"a\x1b[2J\nOK": torch.ones(4, 4)}, tmp_path / "w.safetensors")
    for arguments in ["inspect"], ["check", "--pattern", "2:4"]:
        assert r"a\x1b[2J\nOK" in command(*arguments, tmp_path).stdout


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (None, [], "no such file or folder"),
        ({"pytorch_model.bin": b"PK"}, [], "no .safetensors file"),
        ({"a.safetensors": b"version https://git-lfs"}, [], "a.safetensors is missing, truncated or not a safetensors"),
        ({"a.safetensors": "w", "b.safetensors": "w"}, [], "several of its files hold w"),
        ({"m.safetensors.index.json": b'{"weight_map": {"w": "gone.safetensors"}}'}, [], "gone.safetensors is missing"),
        ({"m.safetensors.index.json": b'{"weight_map": {"v": "a"}}', "a": "w"}, [], "lists v, which no file holds"),
        ({"m.safetensors.index.json": b"[]"}, [], "not JSON with a weight_map"),
        ({"sparseframe.safetensors": "w"}, [], "no sparseframe.json"),
        ({"a.safetensors": "wte.weight"}, [], "no weight to check: skipped wte.weight: an embedding"),
        ({"a.safetensors": "fc.weight"}, ["--exclude", "fx"], '"fx" matches no layer'),
        ({"a.safetensors": "w"}, ["--axis", "2"], "no axis"),
        ({"a.safetensors": "w"}, ["--pattern", "2-4"], "is not a pattern"),
    ],
)
def test_what_cannot_be_checked_has_a_status_of_its_own(tmp_path, files, options, message):
    for name, content in (files or {}).items():
        if isinstance(content, bytes):
            (tmp_path / name).write_bytes(content)
        else:
            save_file({content: torch.ones(4, 4)}, tmp_path / name)
    result = command("check", tmp_path if files else tmp_path / "absent", "--pattern", "2:4", *options)
    assert result.exit_code == 2 and message in result.stderr
