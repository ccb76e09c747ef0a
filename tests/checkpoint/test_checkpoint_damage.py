"""A checkpoint that is damaged, or of another model, is refused and changes nothing."""

import hashlib
import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

import sparseframe as sf
from support import TESTS, compressed_mlp, every_kind, mlp, quick, snapshot

MANIFEST, WEIGHTS = "sparseframe.json", "sparseframe.safetensors"


@pytest.fixture
def folder(tmp_path):
    sf.save(compressed_mlp(), tmp_path)
    return tmp_path


def assert_refused(folder, message, model=None, error=sf.CheckpointError):
    model = model or mlp()
    before = snapshot(model)
    with pytest.raises(error, match=message):
        sf.load(folder, model=model)
    assert snapshot(model) == before


def edit_manifest(folder, edit):
    manifest = json.loads((folder / MANIFEST).read_text())
    edit(manifest)
    (folder / MANIFEST).write_text(json.dumps(manifest))


def settings(manifest, key):
    return manifest["weights"][key]["settings"]


@pytest.mark.parametrize("name", [MANIFEST, WEIGHTS])
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.99])
def test_truncated(folder, name, share):
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[: int(share * len(content))])
    assert_refused(folder, name)


@pytest.mark.parametrize("name", [MANIFEST, WEIGHTS])
def test_missing_file(folder, name):
    (folder / name).unlink()
    assert_refused(folder, name)


def test_missing_folder(tmp_path):
    assert_refused(tmp_path / "nowhere", "no such folder")


def test_one_flipped_bit(folder):
    content = bytearray((folder / WEIGHTS).read_bytes())
    content[len(content) // 2] ^= 1
    (folder / WEIGHTS).write_bytes(content)
    assert_refused(folder, "checksum")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.update(version=99, novelty=1, files=3), "format version 99.*upgrade"),
        (lambda m: settings(m, "4.weight").update(transposed=True), "transposed does not fit"),
        (lambda m: m["weights"]["0.weight"].update(format="core:columns"), "unknown key"),
        (lambda m: m["weights"]["0.weight"]["tensors"].append("columns"), "lacks 0.weight:columns"),
        (lambda m: m.update(version="1"), "no version"),
        (lambda m: m.update(wieghts={}), 'Did you mean "weights"'),
        (lambda m: m["files"].update({"../outside": ""}), "inside the folder"),
        (lambda m: m.update(staging=".."), "staging"),
        (lambda m: m["weights"]["0.weight"].update(shape=[10**8, 10**8]), r"0.weight is \[100000000"),
        (lambda m: m["weights"]["0.weight"].update(shape=[2**40, 2**40]), "larger than any tensor"),
        (lambda m: settings(m, "0.weight").update(encoding="indices"), '0.weight: it lacks the tensor "counts"'),
        (lambda m: m["weights"].pop("0.weight"), "the checkpoint lacks"),
        (lambda m: m["tied"].update(x="y"), "tied to y"),
        (lambda m: m["masks"].update({"0.bias": "entries"}), "mask of 0.bias"),
    ],
)
def test_inconsistent_manifest(folder, edit, message):
    edit_manifest(folder, edit)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m["sparse"]["conv.weight"].update(full_shape=[4, 4, 9, 9]), "full_shape .* does not go with"),
        (lambda m: m["sparse"]["nm.weight"].update(encoding="indices"), "lacks nm.weight:columns"),
        (lambda m: m["narrow"].update({"nm.weight": m["narrow"]["csr.weight"]}), "stored twice"),
        (lambda m: m["narrow"]["csr.weight"].pop("shape"), "shape"),
        (lambda m: m["quantized"]["bag.weight"].update(bits=8), "bag.weight"),
        (lambda m: m["columns"].append("masked.weight"), "masked.weight"),
        (lambda m: m["columns"].append("nothing"), "nothing"),
        (lambda m: m["masks"].clear(), "checksum"),
    ],
)
def test_inconsistent_manifest_of_version_4(tmp_path, edit, message):
    folder = shutil.copytree(TESTS / "checkpoints/version_4_every_kind", tmp_path / "copy")
    edit_manifest(folder, edit)
    assert_refused(folder, message, every_kind().float())


def test_a_missing_plugin_is_named(folder):
    edit_manifest(folder, lambda m: settings(m, "0.weight").update(layout="acme:tiles"))
    assert_refused(folder, 'plugin "acme" is not installed', error=sf.PluginError)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop("4.bias"), "the model has 4.bias, which the checkpoint lacks"),
        (lambda t: t.pop("0.weight:bits"), "lacks 0.weight:bits"),
        (lambda t: t.update(stray=torch.ones(1)), "has stray, which the model lacks"),
        (lambda t: t.update({"0.weight": torch.ones(40, 24)}), "stored twice"),
        (lambda t: t.update({"4.bias": t["4.bias"].int()}), "torch.int32"),
        (lambda t: t.update({"0.weight:values": t["0.weight:values"][1:].clone()}), "479 values for 480 positions"),
        (lambda t: t.update({"0.weight:bits": t["0.weight:bits"][1:].clone()}), "bits must be"),
        (lambda t: t["2.weight:counts"].fill_(-1), "negative count"),
        (lambda t: t["2.weight:counts"].fill_(2**30), "columns must be"),
        (lambda t: t["2.weight:columns"].view(torch.int16)[-1:].fill_(40), "stay below 40"),
        (lambda t: t["2.weight:columns"].view(torch.int16).fill_(3), "must rise"),
    ],
)
def test_inconsistent_tensors(tmp_path, edit, message):
    model = compressed_mlp()
    model[2] = model[2].to_dense()
    sf.prune(model, 0.99, include="2")
    sf.compress(model, layout="csr", include="2")
    sf.save(model, tmp_path)
    tensors = {key: tensor.clone() for key, tensor in load_file(tmp_path / WEIGHTS).items()}
    edit(tensors)
    save_file(tensors, tmp_path / WEIGHTS)
    checksum = hashlib.sha256((tmp_path / WEIGHTS).read_bytes()).hexdigest()
    edit_manifest(tmp_path, lambda m: m["files"].update({WEIGHTS: checksum}))
    assert_refused(tmp_path, message)


def test_another_model(folder):
    assert_refused(folder, "the checkpoint lacks", mlp().append(nn.Linear(5, 5)))
    assert_refused(folder, r"4.bias is \[5\]|4.weight is \[5, 32\]", mlp()[:4].append(nn.Linear(32, 6)))
    with pytest.raises(sf.CheckpointError, match="pass a fresh instance"):
        sf.load(folder)


def test_an_interrupt_changes_nothing(folder):
    def interrupt(stage, done, total):
        if done == total:
            raise KeyboardInterrupt

    model = compressed_mlp()
    before = snapshot(model)
    with pytest.raises(KeyboardInterrupt):
        sf.load(folder, model=model, progress=interrupt)
    assert snapshot(model) == before


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["", "0.weight", "4.bias", "bits", "layouts:csr"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["0.weight", "x"]), inner),
    max_leaves=4,
)


@quick
@given(st.data())
def test_any_edit_of_the_manifest_loads_the_same_or_gives_our_error(tmp_path_factory, data):
    def edit(node):
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 3)):
            edit(node[key])
        else:
            node[key] = data.draw(JSON)

    torch.manual_seed(0)
    model, folder, x = compressed_mlp(), tmp_path_factory.mktemp("fuzz"), torch.randn(2, 24)
    sf.save(model, folder)
    edit_manifest(folder, edit)
    try:
        loaded = sf.load(folder, model=mlp())
    except (sf.CheckpointError, sf.PluginError):
        return
    torch.testing.assert_close(loaded(x), model(x))
