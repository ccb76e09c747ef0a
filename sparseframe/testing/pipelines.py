"""The checks of steps and tasks."""

import copy
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tomli
import tomli_w
from torch import nn

from sparseframe.evaluation.quality import measure_quality
from sparseframe.evaluation.settings import DataTable
from sparseframe.evaluation.tasks.base import Evaluator
from sparseframe.evaluation.tasks.choice import find_task
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import StepKind, Task
from sparseframe.host.text import as_json
from sparseframe.model.batch import Batch, each_batch
from sparseframe.model.steps import read_step
from sparseframe.pipeline.report.record import plain_table
from sparseframe.pipeline.report.weights import matrices
from sparseframe.pipeline.runner import Pipeline
from sparseframe.pruning.weights.prune import Prune
from sparseframe.testing.cases import Cases, expect, expect_close, reloaded, same_tensors, scores


def check_step(name: str, build: Callable[[], nn.Module], batch: Any, *, keys: Mapping[str, Any] | None = None) -> None:
    """Check that a step survives TOML, that its dry run foretells its result, and that this is repeatable and saved.

    >>> import torch
    >>> check_step("prune", lambda: nn.Sequential(nn.Linear(16, 8)), torch.randn(4, 16), keys={"pattern": "2:4"})

    :param name: That of a `StepKind`.
    :param build: Makes a small model that the step works on. It is pruned first if the step needs masks.
    :param batch: An input for that model, which is also the calibration and evaluation data.
    :param keys: The step's table, without `kind`.
    :raises PluginError: At the first broken promise.
    """
    with Cases(default_registry().get(StepKind, name)) as case, case("the model"):
        step = read_step({"kind": name, **(keys or {})}, "steps[0]")
        written = tomli.loads(tomli_w.dumps(plain_table(step.table())))
        expect(read_step(written, "steps[0]").table() == step.table(), "its table must describe the same step again")
        dense = build().eval()
        trial = copy.deepcopy(dense)
        step.check_model(trial)
        expect(same_tensors(trial.state_dict(), dense.state_dict()), "check_model must not change the model")

        pipeline = Pipeline([Prune(0.5), step] if "masks" in step.needs else [step], seed=0)
        given: dict[str, Any] = {"data": [batch], "evaluation": [batch] if "evaluation" in step.needs else None}
        first, second = (pipeline.run(copy.deepcopy(dense), **given, measure=False) for _ in range(2))
        y = scores(first.model, batch)
        expect_close(scores(second.model, batch), y, "the same seed and data must give the same model")
        expect(str(first.steps[-1]) and as_json(first.to_dict()), "its report must print, and turn into JSON")
        expect_close(scores(reloaded(first.model, lambda: build().eval()), batch), y, "its result must load as it was")
        foretold = [(weight.name, weight.form) for weight in pipeline.dry_run(dense, **given).weights]
        found = [(weight.name, weight.form) for weight, _, _ in matrices(first.model)]
        expect(foretold == found, "dry_run must give the layers the formats that apply does")


def check_task(
    name: str,
    build: Callable[[], nn.Module],
    data: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    options: Mapping[str, Any] | None = None,
) -> None:
    """Check that a task reads its file, and that its metrics ignore the order of batches and see damage.

    :param name: That of a `Task`.
    :param build: Makes a small model that the task fits.
    :param data: An evaluation file with some tens of examples, on which that model does better than a ruined one.
    :param tokenizer: The model's, if the file holds text.
    :param options: Those of the task.
    :raises PluginError: At the first broken promise.
    """
    with Cases(default_registry().get(Task, name)) as case, case("the model"):
        task = find_task(name, options)
        model = build().eval()
        table = DataTable(task=name, batch_size=4, max_length=16)
        examples = task.read(Path(data), table, True)
        expect(task.fits(model, examples), "it must fit the model that build makes")
        task.set_up(model, tokenizer, table, examples)
        batches = list(each_batch(task.batches(examples, model, tokenizer, table, None)))
        limited = each_batch(task.batches(examples, model, tokenizer, table, 2))
        some, whole = (sum(batch.shape[0] for batch in each) for each in (limited, batches))
        expect(0 < some <= max(2, whole // 2), "batches must keep to its limit")  # an example may take several rows
        for sample in each_batch(task.sample(model, tokenizer)[0]) if type(task).sample is not Evaluator.sample else ():
            sample.run(model)
        _check_metrics(task, model, batches)
        if task.loss is not None:
            loss = task.loss(batches[0].run(model, grad=True), batches[0].run(model), batches[0])
            expect(loss.numel() == 1 and loss.requires_grad, "its loss must be one number that has a gradient")


def _check_metrics(task: Evaluator, model: nn.Module, batches: list[Batch]) -> None:
    metrics = task.metrics(model)
    expect(len({metric.name for metric in metrics}) == len(metrics), "its metrics must have different names")
    ruined = copy.deepcopy(model)
    for parameter in ruined.parameters():
        parameter.detach().normal_()
    same = measure_quality(model, model, task, metrics, batches, "")
    expect(same and same[0].metric == metrics[0].name, "its first metric must apply to the data")
    for quality in same:
        expect(abs(quality.loss) < 1e-6, f'"{quality.metric}" must show no loss for the dense model itself')
    forwards, backwards = (measure_quality(model, ruined, task, metrics, each, "") for each in (batches, batches[::-1]))
    for quality, other in zip(forwards, backwards, strict=True):
        is_same = math.isclose(quality.after, other.after, rel_tol=1e-5)
        expect(is_same, f'"{quality.metric}" must not depend on the order of the batches')
    main = forwards[0]
    expect(main.loss > 0, f'"{main.metric}" must show a loss for a ruined model')
