"""Tasks and their metrics, against scikit-learn and transformers."""

import copy
import math
from contextlib import nullcontext

import attrs
import pytest
import torch
from safetensors.torch import save_file
from sklearn.metrics import accuracy_score, mean_absolute_error
from torch import nn

import sparseframe as sf
import tiny_models
from sparseframe import testing
from support import mlp, plugin, snapshot


def regressor():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 1))


class AbsoluteError(sf.Metric):
    name = "absolute_error"

    def observe(self, prediction, dense):
        return None if prediction.labels is None else (prediction.scores[:, 0] - prediction.labels).abs()

    def score(self, observations):
        return torch.cat(observations).mean()

    def loss(self, before, after):
        return after - before

    def text(self, value):
        return f"{value:.3f} m"


@attrs.frozen
class Options:
    scale: float = 1.0


class Regression(sf.Evaluator):
    """Reads lines of numbers, of which the last is the answer."""

    def __init__(self, scale):
        self.scale = scale

    def fits(self, model, examples):
        return model[-1].out_features == 1

    def read(self, path, table, labelled):
        return torch.tensor([[*map(float, line.split())] for line in path.read_text().splitlines()])

    def batches(self, examples, model, tokenizer, table, limit):
        return [{"input": rows[:, :-1], "labels": self.scale * rows[:, -1]} for rows in examples[:limit].split(8)]

    def metrics(self, model):
        return [AbsoluteError()]

    def loss(self, output, teacher_output, batch):
        return (output[:, 0] - batch.labels).square().mean()


def offer(registry, target=Regression, name="regression", **fields):
    registry.register(plugin(tasks=[sf.Task(name=name, summary="", target=target, options=Options, **fields)]), name)


@pytest.fixture
def rows(tmp_path):
    x = torch.randn(64, 4)
    rows = torch.cat([x, regressor()(x).detach()], 1)
    (tmp_path / "a.dat").write_text("\n".join(" ".join(map(str, row)) for row in rows.tolist()))
    return rows


def run(folder, model, steps='{kind = "prune", pattern = 0.5}', **overrides):
    text = f'steps = [{steps}]\nmeasure.latency = false\ndata = {{task = "regression", evaluation = "a.dat"}}'
    (folder / "p.toml").write_text(text)
    return sf.Pipeline.from_toml(folder / "p.toml", {key.replace("__", "."): v for key, v in overrides.items()}).run(
        model
    )


def test_a_task_reads_its_own_file_and_its_metric_is_gated(registry, tmp_path, rows):
    offer(registry)
    report = run(tmp_path, regressor())
    expected = mean_absolute_error(rows[:, -1], report.model(rows[:, :-1]).detach())
    (quality,) = report.quality
    assert (report.task, quality.count) == ("regression", 64) and f"{expected:.3f} m" in str(report)
    assert (quality.before, quality.after) == pytest.approx((0, expected), abs=1e-6)
    assert not run(tmp_path, regressor(), gate__max_loss=1.01 * expected).gate_failures
    with pytest.raises(sf.QualityError, match="absolute_error"):
        run(tmp_path, regressor(), gate__max_loss=0.99 * expected)


def test_recovery_takes_the_loss_of_the_task(registry, tmp_path, rows):
    offer(registry)
    steps = '{kind = "prune", pattern = 0.25}, {kind = "recover", steps = 300, reconstruction = 0, pace = 10}'
    (quality,) = run(tmp_path, regressor(), steps, data__calibration="a.dat", data__task_options={"scale": 1.5}).quality
    assert quality.after < 0.2 * quality.before  # which the teacher could not have taught


@pytest.mark.parametrize(
    ("model", "overrides", "message"),
    [
        (mlp, {}, '"regression" does not fit Sequential'),
        (regressor, {"data__task": "regresion"}, 'there is no task "regresion". Did you mean "regression"'),
        (regressor, {"data__task_options": {"scael": 1}}, 'Did you mean "scale"'),
        (regressor, {"gate__max_loss": 1, "measure__quality": False}, "gate.max_loss: it needs quality"),
    ],
)
def test_mistakes_show_before_any_work(registry, tmp_path, rows, model, overrides, message):
    offer(registry)
    before = snapshot(model := model())
    with pytest.raises(sf.ConfigError, match=message):
        run(tmp_path, model, **overrides)
    assert snapshot(model) == before


def chosen(model):
    return sf.Pipeline([sf.Prune(0.5)]).run(model, measure=False).task


def test_the_highest_priority_that_fits_is_taken(registry):
    offer(registry, name="by_name_only")
    models = regressor(), tiny_models.classifier().bert, tiny_models.llama()
    assert [chosen(model) for model in models] == ["classification", "generic", "language_modeling"]
    offer(registry, priority=20)
    assert (chosen(regressor()), chosen(mlp())) == ("regression", "classification")
    offer(registry, "gone:Task", "broken", priority=30)
    with pytest.warns(sf.PluginWarning, match="gone"):
        assert chosen(regressor()) == "regression"
        offer(registry, name="rival", priority=20)
        with pytest.raises(sf.ConfigError, match="regression:regression and rival:rival fit the model alike"):
            chosen(regressor())


def gated(model, batch, max_loss):
    return sf.Pipeline([sf.Prune(0.7)], gate={"max_loss": max_loss}).run(copy.deepcopy(model), evaluation=[batch])


def test_max_loss_is_in_points_of_accuracy_and_in_percent_of_perplexity(monkeypatch):
    monkeypatch.setattr("sparseframe.evaluation.measurement._TIMING_SECONDS", 0)
    model = mlp()
    x = 9 * torch.randn(200, 24)
    labels = model(x).argmax(1)
    classified = {"input": x, "labels": labels}
    points = 100 * (1 - accuracy_score(labels, gated(model, classified, 100).model(x).argmax(1)))
    language = tiny_models.llama()
    tokens = language.generate(torch.arange(1, 5)[:, None], max_new_tokens=8, do_sample=False)
    text = {"input_ids": tokens, "labels": tokens}
    percent = 100 * math.expm1((gated(language, text, 1e9).model(**text).loss - language(**text).loss).item())
    for each, batch, loss in (model, classified, points), (model, x, points), (language, text, percent):
        assert loss > 0 and not gated(each, batch, 1.01 * loss).gate_failures
        with pytest.raises(sf.QualityError, match="max_loss"):
            gated(each, batch, 0.99 * loss)


def test_the_built_in_tasks_conform(tmp_path):
    model = mlp()
    x = 9 * torch.randn(40, 24)
    save_file({"x": x, "labels": model(x).argmax(1)}, tmp_path / "a.safetensors")
    for name in "generic", "classification":
        assert testing.check_task(name, lambda: model, tmp_path / "a.safetensors") is None
    (tmp_path / "a.txt").write_text("a good film and the plot is dull " * 20)
    assert (
        testing.check_task(
            "language_modeling", tiny_models.llama, tmp_path / "a.txt", tokenizer=tiny_models.tokenizer()
        )
        is None
    )


def scoring(**methods):
    return {"metrics": lambda self, model: [type("Broken", (AbsoluteError,), methods)()]}


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({}, None),
        (scoring(loss=lambda self, before, after: before - after), "must show a loss for a ruined model"),
        (scoring(score=lambda self, observations: observations[0].mean()), "order of the batches"),
        (scoring(observe=lambda *_: None), "first metric must apply"),
        (scoring(score=lambda *_: 1 / 0), 'the metric "absolute_error" failed: ZeroDivisionError'),
        ({"batches": lambda self, *given: Regression.batches(self, *given[:-1], None)}, "keep to its limit"),
        ({"loss": lambda self, output, *_: output}, "one number"),
    ],
)
def test_the_check_of_tasks(registry, tmp_path, rows, methods, message):
    offer(registry, type("Variant", (Regression,), methods))
    with pytest.raises(sf.PluginError, match=message) if message else nullcontext():
        testing.check_task("regression", regressor, tmp_path / "a.dat")


def test_reconstruction_alone_needs_no_loss(registry, tmp_path, rows):
    offer(registry)
    steps = '{kind = "prune", pattern = 0.25}, {kind = "recover", steps = 4, reconstruction = 1}'
    assert run(tmp_path, regressor(), steps, data__calibration="a.dat").steps[1].steps == 0


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"metrics": lambda *_: [AbsoluteError]}, "instances of Metric"),
        ({"read": lambda *_: 1 / 0}, "Broken.read failed: ZeroDivisionError"),
    ],
)
def test_a_mistake_in_a_task_is_named(registry, tmp_path, rows, members, message):
    offer(registry, type("Broken", (Regression,), members))
    with pytest.raises(sf.PluginError, match=message):
        run(tmp_path, regressor())
