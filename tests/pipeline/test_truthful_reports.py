"""Reports say what a model really takes, what was left alone, and what was not done."""

import copy
import time

import pytest
import torch
from torch import nn

import sparseframe as sf
import tiny_models
from sparseframe.calibration import moments
from sparseframe.evaluation import measurement
from sparseframe.host.text import format_bytes
from sparseframe.kernels import LANES
from sparseframe.layers.low_precision import dense as dense_kernel
from support import mlp, snapshot


def held_bytes(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def test_the_size_before_is_that_of_the_real_file_and_a_tied_head_counts_once(tmp_path):
    source = tiny_models.llama()
    floats = sum(parameter.nbytes for parameter in source.parameters())
    source.bfloat16().save_pretrained(tmp_path / "model")
    (tmp_path / "p.toml").write_text(
        'model.name = "model"\noutput.path = "out"\nsteps = [{kind = "compress", weights = "int8"}]'
    )
    pipeline, size = sf.Pipeline.from_toml(tmp_path / "p.toml"), (tmp_path / "model/model.safetensors").stat().st_size
    assert pipeline.dry_run().dense_bytes == size
    report = pipeline.run(measure=False)
    assert {row[0]: row[1] for row in report.rows()}["bytes on disk"] == format_bytes(size)
    assert report.saved.dense_bytes == sf.save(sf.load(tmp_path / "out"), tmp_path / "again").dense_bytes == floats


@pytest.mark.parametrize(("make", "words"), [(tiny_models.resnet, "masks"), (tiny_models.mixtral, "Router")])
def test_compress_counts_all_that_the_model_holds(make, words):
    sf.prune(model := make(), "2:4")
    before, report = held_bytes(model), sf.compress(model, exclude="*.stages.0" if words == "masks" else None)
    assert (report.bytes_before, report.bytes_after) == (before, held_bytes(model))
    is_meant = (lambda name: name.endswith("_mask")) if words == "masks" else (lambda name: ".gate." in name)
    size = sum(tensor.nbytes for name, tensor in (*model.named_parameters(), *model.named_buffers()) if is_meant(name))
    assert any(words in note and format_bytes(size) in note for note in report.notes)


@pytest.mark.parametrize(("after", "slower"), [(0.5, []), (1.25, ["the model as it was: 0.80", "dense int8: 0.48"])])
def test_int8_is_shown_beside_dense_int8_and_a_slower_result_is_called_so(monkeypatch, after, slower):
    def timed(calls, budget):
        for call in calls.values():
            call()
        return dict.fromkeys(calls, 1.0) | {"after": after, "int8": 0.6}

    monkeypatch.setattr(measurement, "median_seconds", timed)
    report = sf.Pipeline([sf.Compress(weights="int8")]).run(mlp(), [torch.randn(8, 24)])
    if report.latency.dense_int8_ms is None:
        pytest.skip("this torch has no dynamic int8 layers")
    assert ("dense int8", "600.0 ms") in [row[:2] for row in report.rows()]
    assert [note[: note.index(" times")] for note in report.notes] == [f"The result is slower than {s}" for s in slower]


def test_compress_says_when_dense_int8_will_be_slower_than_float32():
    def report(**settings):
        return str(sf.compress(nn.Sequential(nn.Linear(768, 3072)), weights="int8", **settings))

    assert "slower than float32" in report() and "slower" not in report(rows=1)
    assert ("slower" in report(activations="int8")) == (LANES < 8 and not dense_kernel.HAS_INTEGER_MATMUL)


class Slow(nn.Module):
    """Each example takes a second of a clock that does nothing else."""

    now = 0.0

    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x):
        Slow.now += len(x)
        return self.body(x)


def recovered(monkeypatch, minutes, model_type=Slow):
    monkeypatch.setattr(time, "monotonic", lambda: Slow.now)
    sf.prune(model := copy.deepcopy(dense := model_type()), "2:4")
    start, shown = Slow.now, []
    data = torch.randn(4, 32, 24).unbind()
    report = sf.recover(model, dense, data, minutes=minutes, progress=lambda *state: shown.append(state))
    return report, (Slow.now - start) / 60, shown


def test_large_batches_are_cut_so_that_recovery_makes_steps_within_its_time(monkeypatch):
    report, minutes, _ = recovered(monkeypatch, 3)
    assert minutes <= 3 and report.steps and report.blocks and "cut to 2 of their 32" in str(report)


def test_a_recovery_without_a_step_says_so_and_shows_no_progress(monkeypatch):
    report, minutes, shown = recovered(monkeypatch, 0.1)
    assert minutes <= 0.1 and (report.steps, report.blocks, report.after) == (0, 0, report.before)
    assert "too small for a single step" in str(report) and not any(done for _, done, _ in shown)


def test_batches_whose_examples_depend_on_each_other_stay_whole(monkeypatch):
    class Sequence(Slow):
        def forward(self, x):
            return super().forward(x - x.mean(0))

    report, _, _ = recovered(monkeypatch, 3, Sequence)
    assert "cut to" not in str(report)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("settings", [{"layout": "nm"}, {"weights": "bfloat16"}])
@pytest.mark.parametrize("norm", [None, nn.LayerNorm(32)])
@pytest.mark.parametrize("fuse", [False, True])
def test_an_encoder_returns_what_torchs_does_for_padding(tmp_path, settings, norm, fuse):
    dense = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2, norm).eval()
    sf.prune(dense.bfloat16().float(), "2:4")
    sf.compress(model := copy.deepcopy(dense), **settings, fuse=fuse)
    sf.save(model, tmp_path)
    x, padding = torch.randn(3, 6, 32), torch.arange(6) >= torch.tensor([[6], [2], [4]])
    for each in model, copy.deepcopy(model), sf.load(tmp_path, copy.deepcopy(dense)):
        for grad, mask in (False, padding), (True, padding), (False, padding.flip(1)):
            with torch.set_grad_enabled(grad):
                found, expected = (own(x, src_key_padding_mask=mask) for own in (each, dense))
            compared = ~mask if fuse and mask is not padding else ...  # torch skips only the padding on the right
            torch.testing.assert_close(found[compared], expected[compared], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([sf.Compress(weights="int8"), sf.Recover()], "recover before compress"),
        ([sf.Compress(layout="nm"), sf.Prune(0.9)], "already compressed"),
    ],
)
def test_a_step_that_an_earlier_one_rules_out_fails_before_any_work(steps, message):
    before = snapshot(model := mlp())
    pipeline = sf.Pipeline([sf.Prune("2:4", "admm"), *steps])
    for call in pipeline.run, pipeline.dry_run:
        with pytest.raises(sf.ConfigError, match=rf"steps\[2\].*{message}"):
            call(model, [torch.randn(8, 24)])
    assert snapshot(model) == before


def test_recovery_may_follow_the_rounding_of_other_layers():
    steps = [sf.Prune("2:4", include="0"), sf.Compress(weights="int8", include="4"), sf.Recover(steps=10)]
    report = sf.Pipeline(steps).run(mlp(), [torch.randn(8, 24)], measure=False).steps[2]
    assert report.after < report.before


def partly_meta():
    model = mlp()
    model[2].to("meta")
    return model


X = torch.ones(4, 24)
META_CALLS = [
    lambda: sf.prune(partly_meta(), 0.5, "wanda", [X]),
    lambda: sf.prune(mlp(), 0.5, "wanda", [X.to("meta")]),
    lambda: sf.sparsify_activations(partly_meta(), 0.5, data=[X]),
    lambda: sf.compress(partly_meta(), weights="int8", activations="int8", data=[X]),
    lambda: (sf.prune(model := mlp(), 0.5), sf.recover(model, partly_meta(), [X])),
    lambda: (sf.prune(model := mlp(), 0.5), sf.check_masks(model.to("meta"))),
    lambda: sf.Pipeline([sf.Prune(0.5)]).run(partly_meta(), [X]),
    lambda: sf.SparseLinear.from_dense(partly_meta()[2]),
]


@pytest.mark.parametrize("call", META_CALLS)
def test_meta_tensors_are_named(call):
    with pytest.raises(sf.TensorError, match="meta device"):
        call()


@pytest.mark.parametrize(("module", "name"), [(moments, "_bands"), (torch.linalg, "cholesky_ex")])
def test_running_out_of_memory_names_the_layer(monkeypatch, module, name):
    monkeypatch.setattr(module, name, lambda *_: torch.empty(2**60, dtype=torch.uint8))
    before = snapshot(model := mlp())
    with pytest.raises(sf.TensorError, match=r"^2: .*out of memory.*Hessian.*wanda"):
        sf.prune(model, "2:4", "admm", [X], include="2")
    assert snapshot(model) == before
