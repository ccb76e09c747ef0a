"""All that precedes the first step: the checks, the model, the data and the state to compare with."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import attrs
import numpy as np
import torch
from torch import nn

from sparseframe.checkpoint.gguf import writing as gguf
from sparseframe.checkpoint.onnx.examples import traced_batch
from sparseframe.checkpoint.onnx.writing import require_libraries
from sparseframe.checkpoint.saving import check_tokenizer
from sparseframe.errors import ConfigError, describe, located
from sparseframe.evaluation.functions import OwnEvaluation
from sparseframe.evaluation.measurement import Measurement
from sparseframe.evaluation.settings import MeasureTable
from sparseframe.evaluation.tasks.choice import Chooser
from sparseframe.model import embedders, layers, paging, pretrained
from sparseframe.model.batch import Batch
from sparseframe.model.process_group import ProcessGroup
from sparseframe.model.reports import Progress
from sparseframe.model.selection import check_model
from sparseframe.model.steps import Step, StepContext
from sparseframe.pipeline.config import Config
from sparseframe.pipeline.destinations import Destinations, checked_destinations
from sparseframe.pipeline.given import Given, data_sources, is_function
from sparseframe.pipeline.inputs import Supply
from sparseframe.pipeline.sources import Source, load_source


@attrs.frozen(kw_only=True, eq=False)
class Prepared:
    """`contexts` has one for each step. `example` is a batch to trace the model on, if there is data."""

    source: Source
    task: str
    destinations: Destinations
    contexts: list[StepContext]
    measurement: Measurement
    example: Batch | None
    notes: tuple[str, ...]


def prepare(
    steps: Sequence[Step], config: Config, base: Path, given: Given, progress: Progress, group: ProcessGroup
) -> Prepared:
    """Raises every error that can be known before the steps, those that need no model first."""
    reading = _check_steps(steps, given.data is not None or config.data.calibration is not None)
    check_tokenizer(given.tokenizer)
    destinations = group.first(lambda: checked_destinations(config, base, given.output, given.html))
    sources, given = data_sources(config.data, base, given)
    chooser = Chooser(config.data, sources)
    source = _source(config, base, given, progress)
    pretrained.check_quantization(source.model)
    layers.require_values(source.model)
    if source.tokenizer is None and embedders.is_model(source.model):
        source = attrs.evolve(source, tokenizer=getattr(source.model, "tokenizer", None))
    check_tokenizer(source.tokenizer if destinations.folders else None)
    group.first(lambda: destinations.check_source(source))
    for index, step in enumerate(steps):
        with located(f"steps[{index}]"):
            step.check_model(source.model)
    choice = chooser.choose(source.model, source.tokenizer)
    task = choice.task
    if choice.setback and config.gate.max_loss is not None:
        raise choice.setback
    function = given.evaluation if is_function(given.evaluation) else None
    supply = Supply(
        source=source,
        task=task,
        table=config.data,
        sources=sources,
        files=choice.examples,
        data=given.data,
        evaluation=None if function else given.evaluation,
    ).holding_out()
    batches = {k: supply.recovery if steps[k]._reads_training_data() else supply.calibration for k in reading}
    is_needed = any("evaluation" in step.needs for step in steps)
    other = list(supply.for_evaluation) if is_needed and supply.for_evaluation else None
    teacher = next((_teacher(source.model, step, given) for step in steps if "teacher" in step.needs), None)
    measures = given.measure and (given.keeps_model or not group.rank)
    table = config.measure if measures else MeasureTable(quality=False, latency=False)
    inputs = supply.for_measuring(bool(reading)) if table.quality or table.latency else None
    own = OwnEvaluation(function, source.model) if function and table.quality else None
    measurement = Measurement(source.model, source.tokenizer, task, inputs, table, teacher, own)
    group.first(lambda: config.gate.check(measurement.metrics() if config.gate.limits else ()))
    contexts = [
        StepContext(
            data=batches.get(k),
            evaluation=other,
            teacher=teacher,
            loss=task.loss,
            folder=destinations.progress and destinations.progress / f"step-{k}",
            seed=config.seed or 0,
            progress=progress,
        )
        for k in range(len(steps))
    ]
    example = None
    if config.output.export_format == "gguf":
        gguf.architecture(source.model)
    if config.output.export_format == "onnx":
        require_libraries()
        traced = inputs or supply.for_measuring(bool(reading))
        example = traced_batch(source.model, traced and traced.batches[0], source.tokenizer)
    titles = [f"data.{key}: {note}" for key, file in choice.examples.items() for note in getattr(file, "notes", ())]
    setbacks = (
        [f'The task is "{choice.name}", since a more telling one could not run: {choice.setback}.']
        if choice.setback
        else []
    )
    notes = *source.notes, *setbacks, *titles, *dict.fromkeys(task.notes), *supply.notes
    return Prepared(
        source=source,
        task=choice.name,
        destinations=destinations,
        contexts=contexts,
        measurement=measurement,
        example=example,
        notes=notes,
    )


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """The generators of torch, NumPy and Python start from `seed`, and then go on where they were."""
    if seed is None:
        yield
        return
    pythons = random.getstate()
    numpys = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):
            torch.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


def _check_steps(steps: Sequence[Step], has_data: bool) -> list[int]:
    """Returns the numbers of the steps that read data."""
    reading = []
    for index, step in enumerate(steps):
        step.check(f"steps[{index}]")
        with located(f"steps[{index}]"):
            if "masks" in step.needs and not any(other.prunes or other.kind == "shrink" for other in steps[:index]):
                reason = "its teacher is the model before that" if "teacher" in step.needs else "it needs masks"
                raise ConfigError(f"{step.kind} must follow a prune or shrink step, since {reason}")
            reading += [index] if step.reads_data(has_data) and has_data else []
    return reading


def _source(config: Config, base: Path, given: Given, progress: Progress) -> Source:
    if given.model is not None:
        check_model(given.model)
        return Source(given.model, given.tokenizer)
    if config.model is None:
        raise ConfigError("there is no model: add a [model] table, or pass one to run")
    progress("load", 0, 1)
    source = load_source(config.model, base)
    progress("load", 1, 1)
    return source if given.tokenizer is None else attrs.evolve(source, tokenizer=given.tokenizer)


def _teacher(model: nn.Module, step: Step, given: Given) -> nn.Module:
    try:
        return (layers.detached_copy(model)[0] if given.keeps_model else paging.deep_copy(model)).eval()
    except Exception as error:
        raise ConfigError(f"{step.kind} needs a copy of the model as its teacher: {describe(error)}") from error
