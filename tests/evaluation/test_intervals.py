"""Bootstrap intervals against SciPy's, and quality by the user's own function."""

import copy

import numpy as np
import pytest
import torch
from scipy.stats import bootstrap

import sparseframe as sf
from support import mlp, snapshot

pytestmark = pytest.mark.usefixtures("untimed")


@pytest.fixture
def many_samples(monkeypatch):
    monkeypatch.setattr("sparseframe.evaluation.bootstrap._MOST_SAMPLES", 1000)


def task():
    model = mlp()
    x = 9 * torch.randn(600, 24)
    return model, x, torch.where(torch.rand(600) < 0.7, model(x).argmax(1), 0)


def run(model, evaluation, **gate):
    return sf.Pipeline([sf.Prune(0.2)], gate=gate).run(copy.deepcopy(model), evaluation=evaluation)


def paired(old, new):
    statistic = lambda a, b, axis: 100 * (a - b).mean(axis)  # noqa: E731
    return bootstrap((old, new), statistic, paired=True, method="percentile", rng=0).confidence_interval


def test_the_interval_is_paired_and_by_example(many_samples):
    model, x, labels = task()
    report = run(model, [{"input": x, "labels": labels}])
    hits = [(each(x).argmax(1) == labels).double().numpy() for each in (model, report.model)]
    assert report.quality[0].interval == pytest.approx(paired(*hits), abs=0.4)
    assert all(quality.interval[0] < quality.loss < quality.interval[1] for quality in report.quality)
    assert "95%" in str(report) and report.to_dict()["quality"][0]["interval"] is not None


def test_one_example_has_no_interval():
    assert run(mlp(), [torch.randn(1, 24)]).quality[0].interval is None


@pytest.mark.parametrize("form", ["fraction", "percent", "examples", "named"])
def test_a_function_of_the_users_is_gated_in_points(form):
    model, x, labels = task()

    def hits(model):
        return (model(x).argmax(1) == labels).double().numpy()

    function = {
        "fraction": lambda model: hits(model).mean(),
        "percent": lambda model: 100 * float(hits(model).mean()),
        "examples": hits,
        "named": lambda model: {"top": hits(model).mean(), "other": 1},
    }[form]
    report = run(model, function)
    lost = 100 * (hits(model) - hits(report.model)).mean()
    assert lost > 0 and report.quality[0].loss == pytest.approx(lost)
    assert (report.quality[0].interval is not None) == (form == "examples")
    assert not run(model, function, max_loss=1.01 * lost).gate_failures
    with pytest.raises(sf.QualityError, match="max_loss"):
        run(model, function, max_loss=0.99 * lost)


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda _: 1 / 0, "ZeroDivisionError"), (lambda _: None, "must return a number"), (lambda _: np.nan, "finite")],
)
def test_a_broken_function_shows_before_any_work(function, message):
    before = snapshot(model := mlp())
    with pytest.raises(sf.ConfigError, match=message):
        sf.Pipeline([sf.Prune(0.5)]).run(model, evaluation=function)
    assert snapshot(model) == before
