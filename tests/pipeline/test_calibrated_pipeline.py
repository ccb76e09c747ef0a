"""Pipelines that read calibration data, and their quality gate."""

import copy
import json

import pytest
import torch
from click.testing import CliRunner

import sparseframe as sf
import tiny_models
from sparseframe.cli import main
from sparseframe.evaluation.gate import Gate
from sparseframe.evaluation.quality import Quality
from sparseframe.evaluation.tasks.base import Amounts
from support import mlp, snapshot

TEXTS = [" ".join(tiny_models.WORDS[2 + (k * j + k) % 14] for j in range(3 + k % 5)) for k in range(40)]
FILES = {
    "a.txt": "\n".join(TEXTS),
    "a.csv": "id,text\n" + "\n".join(f"{k},{text}" for k, text in enumerate(TEXTS)),
    "a.tsv": "text\tlabel\n" + "\n".join(f"{text}\tnot read" for text in TEXTS),
    "a.jsonl": "\n".join(json.dumps({"text": text}) for text in TEXTS),
    "dev.csv": "text,label\n" + "\n".join(f"{text},{k % 2}" for k, text in enumerate(TEXTS)),
    "empty.txt": "\n",
}
ADMM = 'steps = [{kind = "prune", pattern = "2:4", method = "admm"}]'


def pipeline(folder, model, *lines):
    model.save_pretrained(folder / "model")
    tiny_models.tokenizer().save_pretrained(folder / "model")
    for name, content in FILES.items():
        (folder / name).write_text(content)
    (folder / "p.toml").write_text("\n".join(['model.name = "model"', "measure.latency = false", *lines]))
    return folder / "p.toml"


def run(*arguments):
    return sf.Pipeline.from_toml(pipeline(*arguments)).run()


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.tsv", "a.jsonl"])
def test_every_format_calibrates_as_its_texts_do_from_python(tmp_path, name):
    model, tokenizer = tiny_models.classifier(), tiny_models.tokenizer()
    report = run(tmp_path, model, f'data.calibration = "{name}"', ADMM.replace("}", ', objective = "layer"}'))
    sf.prune(model, "2:4", "admm", [tokenizer(text, return_tensors="pt") for text in TEXTS], objective="layer")
    torch.testing.assert_close(report.model.state_dict(), model.state_dict())


def test_a_language_model_prunes_and_recovers_on_its_own_counts_of_windows(tmp_path):
    model = copy.deepcopy(dense := tiny_models.gpt2())
    table = 'data = {calibration = "a.txt", max_length = 16, calibration_limit = 3, recovery_limit = 5}'
    report = run(tmp_path, model, table, ADMM[:-1] + ', {kind = "recover", steps = 5}]')
    windows = torch.tensor(tiny_models.tokenizer().encode(FILES["a.txt"])[:80]).view(5, 16)
    sf.prune(model, "2:4", "admm", [windows[:3]])
    sf.recover(model, dense, [windows], steps=5)
    torch.testing.assert_close(report.model.state_dict(), model.state_dict())
    assert "Recovered in" in str(report) and json.loads(json.dumps(report.to_dict()))["steps"][1]["kind"] == "recover"


def test_pruning_reads_a_part_of_a_long_file_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(sf.Evaluator, "_AMOUNTS", Amounts(pruning=8))
    report = run(tmp_path, tiny_models.t5(), 'data = {calibration = "a.txt", batch_size = 4}', ADMM)
    assert "read 8 of the 40 examples" in str(report)


def test_an_iterator_serves_every_step_and_the_teacher_is_the_first_model():
    model, x = mlp(), torch.randn(200, 24).split(50)
    other, dense = copy.deepcopy(model), copy.deepcopy(model)
    steps = [step for share in (0.5, 0.8) for step in (sf.Prune(share, "admm"), sf.Recover(steps=10))]
    report = sf.Pipeline(steps).run(model, data=iter(x), measure=False)
    for share in 0.5, 0.8:
        sf.prune(other, share, "admm", x)
        sf.recover(other, dense, x, steps=10)
    assert snapshot(model, ids=False) == snapshot(other, ids=False)
    assert "80.0% in the pruned layers" in str(report)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([ADMM], r'steps\[0\]: the pruner "admm" needs calibration data: set data.calibration'),
        (['steps = [{kind = "prune", pattern = 0.5}, {kind = "recover"}]'], r"steps\[1\]: recover needs data"),
        (['data.calibration = "a.txt"', 'steps = [{kind = "recover"}]'], "must follow a prune or shrink step"),
        (['steps = [{kind = "recover", minutes = -1}]'], r"steps\[0\]: 'minutes' must be > 0"),
        (['data.calibration = "empty.txt"', ADMM], "empty.txt: the file is empty"),
        (['data = {calibration = "a.csv", text_column = "txt"}', ADMM], 'no column "txt"'),
        (['data.calibration = "a.txt"', "gate.max_accuracy_points_lost = 1", ADMM], "evaluation data with labels"),
        (['data.calibration = "a.txt"', "gate.min_agreement = 95", ADMM], "'min_agreement' must be <= 1"),
    ],
)
def test_what_is_missing_is_named_before_any_step(tmp_path, lines, message):
    stages = []
    with pytest.raises(sf.ConfigError, match=message):
        path = pipeline(tmp_path, tiny_models.classifier(), *lines)
        sf.Pipeline.from_toml(path).run(progress=lambda stage, *_: stages.append(stage))
    assert set(stages) <= {"load"}


@pytest.mark.parametrize(("limit", "status"), [(0.001, 3), (1000, 0)])
def test_past_the_gate_the_command_fails_and_keeps_the_work(tmp_path, limit, status):
    data = 'data = {calibration = "a.txt", evaluation = "dev.csv"}'
    gate = f"gate = {{max_output_error = {limit}, max_accuracy_points_lost = 100}}"
    path = pipeline(tmp_path, tiny_models.classifier(), data, gate, 'output.path = "out"', ADMM)
    result = CliRunner().invoke(main, ["run", str(path)])
    assert result.exit_code == status
    assert "\naccuracy  " in result.stdout
    assert (
        ("Past the gate: max_output_error is 0.001" in result.stdout) == ("saved in" in result.stderr) == bool(status)
    )
    assert sf.check_masks(sf.load(tmp_path / "out"))


def test_from_python_the_error_holds_the_report():
    model = mlp()
    with pytest.raises(sf.ConfigError, match="needs quality to be measured"):
        sf.Pipeline([sf.Prune(0.9)], gate={"min_agreement": 1}).run(model, measure=False)
    with pytest.raises(sf.QualityError, match=r"max_output_error is 0\.01") as caught:
        sf.Pipeline([sf.Prune(0.9)], gate={"max_output_error": 0.01}).run(model)
    assert caught.value.report.model is model and caught.value.report.sparsity_after > 0.8


@pytest.mark.parametrize(
    ("gate", "metric", "before", "at_the_limit", "past_it"),
    [
        (Gate(max_accuracy_points_lost=1), "accuracy", 0.91, 0.90, 0.899),
        (Gate(max_perplexity_ratio=1.5), "perplexity", 20, 30, 30.1),
        (Gate(min_agreement=0.9), "agreement", 1, 0.9, 0.89),
        (Gate(max_output_error=0), "output_error", 0, 0, 0.01),
    ],
)
def test_each_limit(gate, metric, before, at_the_limit, past_it):
    unread = {"definition": None, "count": 1, "data": "", "loss": 0, "interval": None, "against_dense": False}
    measures = [Quality(metric=metric, before=before, after=a, **unread) for a in (at_the_limit, past_it, torch.nan)]
    assert [len(gate.failures([measure])) for measure in measures] == [0, 1, 1]


def test_labels_that_make_a_decoders_input_serve_measuring_too():
    batch = {"input_ids": torch.randint(2, 16, (3, 6)), "labels": torch.randint(2, 16, (3, 4))}
    report = sf.Pipeline([sf.Prune(0.5, "wanda")]).run(tiny_models.t5(), [batch])
    assert (report.quality[0].metric, report.quality[0].count) == ("agreement", 12)
