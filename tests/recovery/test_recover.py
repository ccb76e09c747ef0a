import copy
import functools
import itertools
import signal
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import sparseframe as sf
import tiny_models
from sparseframe.calibration import comparison
from sparseframe.calibration.comparison import divergence
from sparseframe.calibration.data import digest
from sparseframe.model.fast_matmul import FastMatmuls
from sparseframe.model.process_group import ProcessGroup
from sparseframe.recovery import budget, distillation, student
from sparseframe.recovery.journal import Journal
from support import Mixed, mlp, run, snapshot


def pair(make=mlp, pattern="2:4", **arguments):
    model = copy.deepcopy(dense := make())
    sf.prune(model, pattern, **arguments)
    return model, dense


def inputs(count=8):
    mixing = torch.randn(6, 24, generator=torch.Generator().manual_seed(1))
    return list(torch.randn(count, 64, 6) @ mixing)


def distance(model, dense, batches):
    def scores(which, batch):
        return which(**batch).logits if isinstance(batch, dict) else which(batch)

    with torch.no_grad():
        return sum(float((scores(model, batch) - scores(dense, batch)).float().square().mean()) for batch in batches)


def zeros(model):
    return {name: parameter == 0 for name, parameter in model.named_parameters() if parameter.dim() > 1}


@pytest.mark.parametrize("reconstruction", [0, 1, None])
def test_each_phase_helps_on_unseen_inputs_and_every_zero_stays(reconstruction):
    (model, dense), unseen = pair(), inputs()
    before, masks, teacher = distance(model, dense, unseen), zeros(model), snapshot(dense)
    report = sf.recover(model, dense, inputs(), steps=200, reconstruction=reconstruction, pace=3)
    assert distance(model, dense, unseen) < 0.5 * before
    assert report.block_steps + report.steps == 200 and report.after < report.before
    torch.testing.assert_close(zeros(model), masks)
    assert snapshot(dense) == teacher and sf.check_masks(model)
    assert (
        all(p.grad is None and p.requires_grad for p in (*model.parameters(), *dense.parameters())) and model.training
    )


@pytest.mark.parametrize("family", ["llama", "gpt2", "classifier", "deep_t5", "vit", "resnet", "albert"])
def test_families_recover_and_their_embeddings_and_heads_stay(family):
    model, dense = pair(getattr(tiny_models, family))
    data, masks = tiny_models.batches(model, 2, 16), zeros(model)
    before = distance(model, dense, data)
    report = sf.recover(model, dense, data, steps=24)
    assert distance(model, dense, data) < 0.95 * before
    assert report.measure == "KL divergence" and report.blocks >= 1
    torch.testing.assert_close(zeros(model), masks)
    for name, mask in masks.items():
        assert mask.any() or torch.equal(model.get_parameter(name), dense.get_parameter(name))


def test_convolution_attention_and_lstm_all_learn():
    model, dense = pair(Mixed)
    start = copy.deepcopy(model.state_dict())
    sf.recover(model, dense, [torch.randn(4, 8, 5, 5)], steps=6)
    assert not any(torch.equal(start[key], tensor) for key, tensor in model.state_dict().items())
    assert sf.check_masks(model)


def test_an_excluded_block_and_running_statistics_stay():
    model, dense = pair(tiny_models.resnet, exclude="*.stages.0")
    sf.recover(model.train(), dense, tiny_models.batches(model), steps=4)
    for key, tensor in dense.state_dict().items():
        assert torch.equal(tensor, model.state_dict()[key]) or not ("stages.0" in key or "running" in key), key


def test_padding_and_labels_make_no_difference():
    model, dense = pair(tiny_models.classifier)
    other, ids = copy.deepcopy(model), tiny_models.batches(model, 1, 8)[0]["input_ids"]
    mask = torch.ones_like(ids)
    padded = {"input_ids": nn.functional.pad(ids, (0, 5)), "attention_mask": nn.functional.pad(mask, (0, 5))}
    sf.recover(model, dense, [{"input_ids": ids, "attention_mask": mask}], steps=5)
    sf.recover(other, dense, [padded | {"labels": torch.ones(8).long()}], steps=5)
    assert snapshot(model, ids=False) == snapshot(other, ids=False)


@pytest.mark.parametrize("make", [mlp, tiny_models.gpt2])
def test_the_sparse_kernels_train_as_the_masked_layers_do(monkeypatch, make):
    model, dense = pair(make, 0.8)
    start, other = copy.deepcopy(model), copy.deepcopy(model)
    data = inputs() if make is mlp else tiny_models.batches(model, 2, 16)
    sf.recover(model, dense, data, steps=30)
    monkeypatch.setattr(student, "_SMALLEST_FOR_KERNELS", 1)
    assert any(isinstance(module, sf.SparseLinear) for module in student.Student(other).model.modules())
    sf.recover(other, dense, data, steps=30)
    torch.testing.assert_close(zeros(other), zeros(model))
    assert distance(other, model, data) < 0.01 * distance(start, model, data)


def test_a_compressed_model_and_a_bfloat16_one():
    (model, dense), data = pair(), inputs()
    half = copy.deepcopy(model).bfloat16()
    sf.compress(model, layout="nm")
    before = distance(model, dense, data)
    sf.recover(model, dense, data, steps=60)
    assert distance(model, dense, data) < 0.8 * before and sf.check_sparsity(model[0].to_dense().weight, "2:4")
    sf.recover(half, copy.deepcopy(dense).bfloat16(), [x.bfloat16() for x in data], steps=60)
    assert half[0].weight.dtype == torch.bfloat16 and distance(half.float(), dense, data) < 0.8 * before


def test_a_teacher_of_another_shape_teaches_by_its_output_alone():
    report = sf.recover(pair()[0], nn.Linear(24, 5), inputs(), steps=20)
    assert (report.blocks, report.steps) == (0, 20) and "went to distillation" in str(report)


def test_a_budget_of_minutes_ends_both_phases_in_time(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(budget, "time", type(time)("clock"))
    monkeypatch.setattr(comparison, "time", budget.time)
    budget.time.monotonic = lambda: next(ticks)  # a second for each look at the clock
    report = sf.recover(*pair(), inputs(), minutes=5)
    assert report.block_steps > 10 and report.steps > 10 and 280 < report.seconds <= 305
    assert "too small for a single step" in str(sf.recover(*pair(), inputs(), minutes=0.01))


@pytest.mark.parametrize("stop", [("rebuild", 0), ("rebuild", 2), ("distil", 0), ("distil", 7), ("distil", 10)])
def test_an_interrupted_run_changes_nothing_and_resumes_to_the_same_result(tmp_path, monkeypatch, stop):
    monkeypatch.setattr(distillation, "SAVE_SECONDS", 0)
    (model, dense), data, seen = pair(), inputs(), []
    whole, before, settings = copy.deepcopy(model), snapshot(model), {"steps": 20, "reconstruction": 0.5}
    sf.recover(whole, dense, data, **settings)

    def interrupt(stage, done, total):
        if (stage, done) == stop:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sf.recover(model, dense, data, **settings, folder=tmp_path, progress=interrupt)
    assert snapshot(model) == before
    finished = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*block-*")}
    report = sf.recover(model, dense, data, **settings, folder=tmp_path, progress=lambda *call: seen.append(call[:2]))
    assert snapshot(model, ids=False) == snapshot(whole, ids=False)
    assert (report.resumed, report.blocks, report.block_steps, report.steps) == (True, 3, 10, 10)
    assert len(finished) == (stop[1] if stop[0] == "rebuild" else 3)
    assert finished.items() <= {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}.items()
    assert ("distil", stop[1] - 1) not in seen or stop[0] == "rebuild"


def test_progress_of_other_data_is_never_continued_and_a_damaged_file_is_named(tmp_path):
    (model, dense), data = pair(), inputs()
    sf.recover(copy.deepcopy(model), dense, data, steps=5, folder=tmp_path)
    (last,) = tmp_path.glob("*distillation*")
    report = sf.recover(copy.deepcopy(model), dense, inputs(), steps=5, folder=tmp_path)
    assert not report.resumed and "started afresh" in str(report)
    last.write_bytes(last.read_bytes()[:-9])
    with pytest.raises(sf.CheckpointError, match=f"{last.name}: cannot resume"):
        sf.recover(model, dense, data, steps=5, folder=tmp_path)


KILLED = """
import os, sys, sparseframe as sf
def progress(stage, done, total):
    if sys.argv[2] == f"{stage} {done} of {total}":
        os.kill(os.getpid(), 9)
print(sf.Pipeline.from_toml(sys.argv[1]).run(measure=False, progress=progress))
"""
STAGES = """
model.name = "model"
data.calibration = "text.txt"
output.path = "{}"
steps = [
    {{kind = "prune", pattern = 0.5, method = "admm"}},
    {{kind = "recover", steps = 6}},
    {{kind = "prune", pattern = 0.75, method = "admm", scope = "sensitivity"}},
    {{kind = "recover", steps = 20}},
]
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_saved_progress_is_not_mapped_since_windows_could_not_replace_it(tmp_path):
    journal = Journal(tmp_path, "0" * 16, ProcessGroup())
    journal.write("state", {"x": torch.ones(2**16)})
    tensors, _ = journal.read("state")
    assert tensors["x"].sum() == 2**16 and str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_a_killed_pipeline_of_two_stages_resumes(tmp_path):
    tiny_models.gpt2().save_pretrained(tmp_path / "model")
    tiny_models.tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "text.txt").write_text(" ".join(tiny_models.WORDS[k] for k in torch.randint(2, 16, (900,))))
    for name in "killed", "whole":
        (tmp_path / f"{name}.toml").write_text(STAGES.format(name))
    assert run("-c", KILLED, tmp_path / "killed.toml", "distil 2 of 4").returncode == -9
    assert not (tmp_path / "killed").exists()
    resumed, whole = (
        sf.Pipeline.from_toml(tmp_path / f"{name}.toml").run(measure=False) for name in ("killed", "whole")
    )
    assert [step.resumed for report in (resumed, whole) for step in report.steps[1::2]] == [False, True, False, False]
    assert "The steps up to steps[2] were finished by an earlier run." in resumed.notes
    assert snapshot(sf.load(tmp_path / "killed"), ids=False) == snapshot(sf.load(tmp_path / "whole"), ids=False)
    assert not list(tmp_path.glob("*.progress"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: {"teacher": model}, "copy.deepcopy before pruning"),
        (lambda model: {"teacher": "dense"}, "teacher: expected a torch.nn.Module"),
        (lambda model: {"teacher": nn.Linear(24, 3)}, r"the teacher's \[64, 3\]"),
        (lambda model: {"teacher": nn.Linear(5, 3)}, "the teacher fails on a batch"),
        (lambda model: {"model": mlp()}, "no masks"),
        (lambda model: {"data": None}, "needs data"),
        (lambda model: {"data": []}, "no batch"),
        (lambda model: {"data": [torch.full((2, 24), torch.nan)]}, "NaN"),
        (lambda model: {"data": [*inputs(), torch.full((2, 24), torch.inf)], "steps": 90}, "NaN"),
        (lambda model: {"steps": 0}, "steps"),
        (lambda model: {"steps": 2.5}, "steps: expected a whole number"),
        (lambda model: {"minutes": float("nan")}, "minutes"),
        (lambda model: {"folder": __file__}, "cannot keep progress"),
    ],
)
def test_refusals_leave_the_model_as_it_was(change, message):
    model, dense = pair()
    before = snapshot(model)
    with pytest.raises(sf.SparseframeError, match=message):
        sf.recover(**{"model": model, "teacher": dense, "data": inputs(), "steps": 5} | change(model))
    assert snapshot(model) == before


def test_the_short_way_has_the_gradient_of_torchs_divergence():
    logits, target = torch.randn(3, 4, 7, requires_grad=True), torch.randn(3, 4, 7)
    exact = nn.functional.kl_div(logits.log_softmax(-1), target.softmax(-1), reduction="sum") / 12
    short = distillation.with_divergence_gradient(logits, target)
    torch.testing.assert_close(torch.autograd.grad(short, logits), torch.autograd.grad(exact, logits))
    assert divergence(logits.detach(), target) == pytest.approx(exact.item())


@pytest.mark.parametrize("transposed", [False, True])
def test_fast_products_equal_torchs(transposed):
    layer = tiny_models.hf.pytorch_utils.Conv1D(200, 150) if transposed else nn.Linear(150, 200)
    x = torch.randn(70, 3, 150, requires_grad=True)

    def both_passes():
        y = layer(x if transposed else x.transpose(0, 1))
        return y, *torch.autograd.grad(y.sin().sum(), (x, *layer.parameters()))

    with FastMatmuls():
        found = both_passes()
    torch.testing.assert_close(found, both_passes(), atol=1e-3, rtol=1e-4)


def wrap_forward(model):
    model.forward = functools.partial(lambda forward, x: forward(x), model.forward)


@pytest.mark.parametrize("change", [wrap_forward, lambda model: model.compile(backend="eager"), "inference", "empty"])
def test_the_state_of_the_model_and_empty_batches_make_no_difference(change):
    def recovered(change):
        torch.manual_seed(0)
        with torch.inference_mode(change == "inference"):
            model = copy.deepcopy(dense := mlp().insert(1, nn.BatchNorm1d(40)))
            data = [torch.ones(0, 24)] * (change == "empty") + inputs()
            if callable(change):
                change(model)
            sf.prune(model, 0.5, "admm", data, scope="sensitivity", exclude="5")
            sf.recover(model, dense, data, steps=10)
        assert all(parameter.grad is None for parameter in model.parameters())
        return model.state_dict()

    torch.testing.assert_close(recovered(change), recovered(None))


def test_autocast_never_serves_stale_weights():
    (model, dense), data = pair(), inputs()
    other = copy.deepcopy(model)
    for which, caches in (model, True), (other, False):
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=caches):
            which(data[0])
            sf.prune(which, 0.7, "sparsegpt", data)
            sf.recover(which, dense, data, steps=10)
            which.output = which(data[0])
    assert torch.equal(model.output, other.output)


def test_a_weight_that_no_gradient_reaches_is_named():
    model, dense = pair()
    forward = model[2].forward
    model[2].forward = lambda x: forward(x)
    assert "No gradient reached 2.weight." in str(sf.recover(model, dense, inputs(), steps=10))
    assert model[2].weight.grad is None


def test_arrays_in_the_data_tell_runs_apart():
    first, second = (digest([torch.full((3,), k).numpy()]) for k in (1, 2))
    assert digest([torch.full((3,), 1).numpy()]) == first != second


def test_the_reported_divergence_is_the_mean_over_predictions_whatever_their_batches():
    model, dense = pair(tiny_models.classifier)
    data = [tiny_models.batches(model, 1, rows, 3 + k)[0] for k, rows in enumerate([30, 1, 1, 2, 20, 1, 9, 1])]

    def divergence(model):
        logits = (torch.cat([m(**batch).logits for batch in data]) for m in (model, dense))
        ours, theirs = ((each / report.temperature).log_softmax(-1) for each in logits)
        return nn.functional.kl_div(ours, theirs, log_target=True, reduction="batchmean").item()

    pruned, report = copy.deepcopy(model), sf.recover(model, dense, data, steps=8)
    assert (report.before, report.after) == pytest.approx((divergence(pruned), divergence(model)), rel=1e-3)
