"""Ctrl-C ends a run in one line, and the same command goes on from the finished work."""

import signal

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import sparseframe as sf
from support import mlp, run

PIPELINE = """
seed = 0
model.factory = "support:mlp"
data.calibration = "x.safetensors"
measure.latency = false
output.path = "out"
steps = [
    { kind = "prune", pattern = 0.5, method = "admm" },
    { kind = "recover", steps = 4 },
    { kind = "compress", layout = "csr" },
]
"""


@pytest.fixture
def file(tmp_path):
    save_file({"x": torch.randn(64, 24)}, tmp_path / "x.safetensors")
    (tmp_path / "p.toml").write_text(PIPELINE)
    return tmp_path / "p.toml"


def interrupted(file, at):
    """The notes of a run that gets the signal when the stage `at` starts."""
    seen = []

    def progress(stage, done, total):
        seen.append(stage)
        if stage == at and seen.count(at) == 1:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt) as stop:
        sf.Pipeline.from_toml(file).run(progress=progress)
    return " ".join(getattr(stop.value, "__notes__", ()))


def stages(file, **overrides):
    seen = set()
    report = sf.Pipeline.from_toml(file, overrides).run(progress=lambda stage, *_: seen.add(stage))
    return seen, report


@pytest.mark.parametrize(("at", "skipped"), [("distil", {"prune"}), ("compress", {"prune", "distil"})])
def test_finished_steps_are_not_repeated(file, at, skipped):
    every, whole = stages(file, **{"output.path": "whole"})
    assert "the same command goes on" in interrupted(file, at)
    seen, report = stages(file)
    assert skipped <= every - seen
    assert report.steps[0] == whole.steps[0]
    found, expected = ((file.parent / name / "sparseframe.safetensors").read_bytes() for name in ("out", "whole"))
    assert found == expected
    assert not (file.parent / "out.progress").exists()


@pytest.mark.parametrize("change", [{"steps[0].pattern": 0.75}, {"seed": 1}, {"data.calibration_limit": 16}])
def test_work_of_another_run_is_not_used(file, change):
    interrupted(file, "compress")
    assert "prune" in stages(file, **change)[0]


@pytest.mark.parametrize("at", ["save", "evaluate"])
def test_a_result_is_saved_before_the_run_stops(file, at):
    assert "result is saved" in interrupted(file, at)
    assert sf.load(file.parent / "out", mlp())[0].layout == "csr"
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_the_command_exits_with_one_line(file):
    (file.parent / "stopping.py").write_text("import signal\ndef make(): signal.raise_signal(signal.SIGINT)")
    result = run("-m", "sparseframe", "run", file, "--set", "model.factory=stopping:make")
    assert (result.returncode, result.stdout, result.stderr) == (130, "", "Interrupted.\n")
    assert not list(file.parent.glob("out*"))


class Bent(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.function, self.second = nn.Linear(16, 16), function, nn.LazyLinear(8)
        self.register_buffer("unsaved", torch.eye(2).to_sparse(), persistent=False)

    def forward(self, x):
        return self.second(self.function(self.first(x)))


@pytest.mark.parametrize(("function", "resumes"), [(torch.relu, True), (torch.tanh, False)])
def test_a_model_is_known_by_what_it_computes(tmp_path, function, resumes):
    def stop(stage, *_):
        if stage == "compress":
            raise KeyboardInterrupt

    pipeline, data = sf.Pipeline([sf.Prune(0.5, "admm"), sf.Compress()]), [torch.randn(64, 16)]
    with pytest.raises(KeyboardInterrupt):
        pipeline.run(Bent(torch.relu), data, output=tmp_path / "out", measure=False, progress=stop)
    (tmp_path / "out.progress/recovery-notes.txt").write_text("mine")
    report = pipeline.run(Bent(function), data, output=tmp_path / "out", measure=False)
    assert ("finished by an earlier run" in str(report)) == resumes
    assert [path.name for path in (tmp_path / "out.progress").iterdir()] == ["recovery-notes.txt"]
