"""Offloaded weights, the file that is written one tensor at a time, and its mapping."""

import copy
import re
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn

import sparseframe as sf
import tiny_models
from sparseframe.checkpoint import reader, weight_file
from sparseframe.model import offload, paging

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

PIPELINE = """
model = {name = "dense", dtype = "%s"}
data = {calibration = "texts.txt", max_length = 16, calibration_limit = 4}
steps = [{kind = "prune", pattern = "2:4", method = "wanda"}, {kind = "compress", weights = "int8"}]
"""


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def is_in_file(tensor, name):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return name in line


@pytest.mark.parametrize(("family", "dtype"), [("llama", "auto"), ("mixtral", "float32")])
def test_an_offloaded_run_writes_the_same_checkpoint(family, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(paging, "SMALLEST", 256)
    monkeypatch.setattr("sparseframe.evaluation.measurement._TIMING_SECONDS", 0)
    getattr(tiny_models, family)().bfloat16().save_pretrained(tmp_path / "dense")
    tiny_models.tokenizer().save_pretrained(tmp_path / "dense")
    (tmp_path / "texts.txt").write_text("\n".join(tiny_models.texts()))
    (tmp_path / "run.toml").write_text(PIPELINE % dtype)
    before = (tmp_path / "dense/model.safetensors").read_bytes()
    kept, offloaded = (
        sf.Pipeline.from_toml(tmp_path / "run.toml", {"model.offload": is_on}).run(output=tmp_path / str(is_on))
        for is_on in (False, True)
    )
    assert len({(tmp_path / f"{is_on}/sparseframe.safetensors").read_bytes() for is_on in (False, True)}) == 1
    assert offloaded.quality[0].after == pytest.approx(kept.quality[0].after, rel=1e-4)
    assert "were offloaded to" in str(offloaded)
    assert paging.is_paged(offloaded.model.lm_head.values) and not paging.holds_paged(kept.model)
    assert (tmp_path / "dense/model.safetensors").read_bytes() == before


def test_paged_tensors_leave_memory_and_keep_what_was_written():
    tensors = [paging.paged(torch.zeros(2**22)) for _ in range(16)]
    start = resident("VmRSS")
    with paging.dropping():
        for number, tensor in enumerate(tensors):
            tensor.fill_(number)
        deadline = time.monotonic() + 30
        while resident("VmRSS") > start + 3 * 2**26 and time.monotonic() < deadline:
            time.sleep(0.02)
        assert resident("VmRSS") <= start + 3 * 2**26
    assert [tensor.unique().tolist() for tensor in tensors] == [[number] for number in range(16)]


def test_a_folder_without_room_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    with pytest.raises(sf.SparseframeError, match="Set TMPDIR"):
        paging.paged(torch.zeros(2**16))


def test_safetensors_reads_what_the_writer_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(offload, "MEMORY_BYTES", 100)
    matrix = torch.randn(16, 6)
    lasting = {"matrix": matrix, "turned": matrix.T, 'a "näme"': torch.tensor(3), "empty": torch.zeros(0, 4)}
    made = {
        str(dtype): torch.arange(7).to(dtype) for dtype in (torch.bool, torch.bfloat16, torch.float64, torch.uint16)
    }
    made["conjugate"] = torch.randn(30, dtype=torch.complex64).conj()
    writer = weight_file.Writer(lasting.values())
    writer.add(made | lasting)
    writer.write(tmp_path / "file", {"key": "value"})
    torch.testing.assert_close(load_file(tmp_path / "file"), made | lasting, atol=0, rtol=0)


@torch.no_grad()
def test_load_maps_the_file(tmp_path, monkeypatch):
    def fresh():
        return nn.Sequential(nn.Linear(300, 320), hf.Conv1D(320, 320), nn.Linear(320, 3))

    monkeypatch.setattr(reader, "_SMALLEST_MAPPED", 0)
    model, x = fresh(), torch.randn(2, 300)
    sf.compress(model, weights="int8", include="1")
    sf.save(model, folder := tmp_path / "saved")
    mapped, read = sf.load(folder, fresh()), sf.load(folder, fresh(), mmap=False)
    for each, expected in (mapped, True), (read, False), (copy.deepcopy(mapped), False):
        assert [is_in_file(t, "sparseframe.safetensors") for t in (each[0].weight, each[1].values)] == [expected] * 2
        assert torch.equal(each(x), model(x))

    mapped[0].weight.mul_(2)
    changed = mapped(x)
    assert torch.equal(sf.load(folder, fresh())(x), model(x))
    sf.save(mapped, folder)
    assert torch.equal(sf.load(folder, fresh())(x), changed)
    shutil.rmtree(folder)
    assert torch.equal(mapped(x), changed)
