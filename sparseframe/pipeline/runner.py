"""Runs a pipeline: check, load, apply the steps, save, measure."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import attrs
from torch import nn

from sparseframe.checkpoint.exporting import export
from sparseframe.checkpoint.folder import check_writable, folder_path
from sparseframe.checkpoint.manifest import EXPORT_RECORD, EXPORT_WEIGHTS, MANIFEST, WEIGHTS
from sparseframe.checkpoint.saving import check_tokenizer, save
from sparseframe.errors import ConfigError, located
from sparseframe.pipeline.batches import Batch, make_batches
from sparseframe.pipeline.config import Config, MeasureTable, read_config, resolve
from sparseframe.pipeline.datafiles import Tensors, Texts, read_data
from sparseframe.pipeline.measurement import Inputs, Measurement
from sparseframe.pipeline.report import PipelineReport
from sparseframe.pipeline.sources import Source, load_source
from sparseframe.pipeline.steps import Step, read_step
from sparseframe.reports import Progress, memory_bytes, no_progress
from sparseframe.verbs.pruning import model_sparsity

_COMPARED_BATCHES = 8  # of calibration data, when there is no evaluation data
_COMPARED_EXAMPLES = 32


class Pipeline:
    """Steps to apply in order, with the model's size, quality and latency measured before and after.

    >>> import torch, sparseframe as sf
    >>> model = nn.Sequential(nn.Linear(768, 768))
    >>> report = sf.Pipeline([sf.Prune("2:4"), sf.Compress()]).run(model, measure=False)
    >>> type(model[0]).__name__, report.bytes_after < 0.55 * report.bytes_before
    ('SparseLinear', True)
    """

    def __init__(self, steps: Iterable[Step]) -> None:
        self.steps = list(steps) if isinstance(steps, Iterable) else [steps]
        self._config, self._base = Config(), Path()
        self._file: str | os.PathLike[str] | None = None
        for index, step in enumerate(self.steps):
            if not isinstance(step, Step):
                raise ConfigError(f"steps[{index}]: expected a step, such as Prune or Compress, not {step!r:.80}")

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> "Pipeline":
        """Read and check a pipeline file. No model is loaded yet."""
        with located(path):
            config = read_config(Path(path))
            if not config.steps:
                raise ConfigError("there is no [[steps]] table")
            pipeline = cls(read_step(table, f"steps[{index}]") for index, table in enumerate(config.steps))
        pipeline._config, pipeline._file, pipeline._base = config, path, Path(path).parent.absolute()
        return pipeline

    def run(
        self,
        model: nn.Module | None = None,
        data: Iterable[Any] | None = None,
        *,
        evaluation: Iterable[Any] | None = None,
        tokenizer: Any = None,
        output: str | os.PathLike[str] | None = None,
        measure: bool = True,
        progress: Progress | None = None,
    ) -> PipelineReport:
        """Change `model` in place and return the report, which holds it. Arguments override the file's tables.

        A batch is a tensor, a tuple of positional arguments or a mapping of keyword arguments. "labels" in the
        `evaluation` batches give accuracy or perplexity; otherwise outputs are compared with the model's earlier ones.
        Measuring keeps a second copy of the model. If a step fails, the steps before it stay applied.
        """
        with self._in_file():
            return self._run(model, data, evaluation, tokenizer, output, measure, progress or no_progress)

    def _run(
        self,
        model: nn.Module | None,
        data: Iterable[Any] | None,
        evaluation: Iterable[Any] | None,
        tokenizer: Any,
        output: str | os.PathLike[str] | None,
        measure: bool,
        progress: Progress,
    ) -> PipelineReport:
        for index, step in enumerate(self.steps):
            step.check(f"steps[{index}]")
        check_tokenizer(tokenizer)
        save_to, export_to = self._destinations(output)
        files = self._read_files()
        source = self._source(model, tokenizer, progress)
        model, tokenizer = source.model, source.tokenizer
        for index, step in enumerate(self.steps):
            with located(f"steps[{index}]"):
                step.check_model(model)
        table = self._config.measure if measure else MeasureTable(quality=False, latency=False)
        inputs = self._inputs(source, files, data, evaluation) if table.quality or table.latency else None
        measurement = Measurement(model, tokenizer, inputs, table)
        sparsity, size = model_sparsity(model), memory_bytes(model)

        reports = []
        for index, step in enumerate(self.steps):
            with located(f"steps[{index}]"):
                reports.append(step.apply(model, progress))
        saved = save(model, save_to, tokenizer=tokenizer, progress=progress) if save_to else None
        exported = export(model, export_to, tokenizer=tokenizer) if export_to else None
        quality, latency = measurement.quality(progress), measurement.latency(progress)
        unsaved: list[str] = (
            ["Nothing was saved: the file has no [output] path."] if self._file and not (saved or exported) else []
        )
        return PipelineReport(
            model=model,
            steps=tuple(reports),
            sparsity_before=sparsity,
            sparsity_after=model_sparsity(model),
            bytes_before=size,
            bytes_after=memory_bytes(model),
            quality=quality,
            latency=latency,
            saved=saved,
            exported=exported,
            notes=(*source.notes, *measurement.notes, *(saved.notes if saved else ()), *unsaved),
        )

    def _in_file(self) -> AbstractContextManager[None]:
        return located(self._file) if self._file else nullcontext()

    def _destinations(self, output: str | os.PathLike[str] | None) -> tuple[Path | None, Path | None]:
        table = self._config.output
        save_to = folder_path(output) if output is not None else resolve(self._base, table.path) if table.path else None
        export_to = resolve(self._base, table.export) if table.export else None
        if save_to:
            check_writable(save_to, MANIFEST, [WEIGHTS, "config.json"])
        if export_to:
            check_writable(export_to, EXPORT_RECORD, [EXPORT_WEIGHTS, "config.json"])
        source = resolve(self._base, name) if (name := self._config.model and self._config.model.name) else None
        folders = [folder.resolve() for folder in (source, save_to, export_to) if folder]
        if len(set(folders)) < len(folders):
            raise ConfigError("model.name, output.path and output.export must be different folders")
        return save_to, export_to

    def _read_files(self) -> dict[str, Texts | Tensors]:
        table, files = self._config.data, {}
        for key in "calibration", "evaluation":
            if (name := getattr(table, key)) is not None:
                with located(f"data.{key}: {name}"):
                    path = resolve(self._base, name)
                    files[key] = read_data(path, table.text_column, table.label_column, labelled=key == "evaluation")
        return files

    def _source(self, model: nn.Module | None, tokenizer: Any, progress: Progress) -> Source:
        if model is not None:
            return Source(model, tokenizer)
        if self._config.model is None:
            raise ConfigError("there is no model: add a [model] table, or pass one to run")
        progress("load", 0, 1)
        source = load_source(self._config.model, self._base)
        progress("load", 1, 1)
        return source if tokenizer is None else attrs.evolve(source, tokenizer=tokenizer)

    def _inputs(
        self,
        source: Source,
        files: dict[str, Texts | Tensors],
        data: Iterable[Any] | None,
        evaluation: Iterable[Any] | None,
    ) -> Inputs | None:
        """What to measure on: evaluation data if there is any, else the start of the calibration data."""
        if evaluation is not None:
            return _given(evaluation, "evaluation", None)
        if "evaluation" in files:
            return self._from_file(source, files, "evaluation", self._config.data.evaluation_limit)
        if data is not None:
            return _unlabelled(_given(data, "data", _COMPARED_BATCHES))
        return _unlabelled(self._from_file(source, files, "calibration", _COMPARED_EXAMPLES)) if files else None

    def _from_file(self, source: Source, files: dict[str, Texts | Tensors], key: str, limit: int | None) -> Inputs:
        name = getattr(self._config.data, key)
        with located(f"data.{key}: {name}"):
            batches = make_batches(files[key], source.model, source.tokenizer, self._config.data, limit)
        return Inputs(batches=batches, name=resolve(self._base, name).name, from_text=isinstance(files[key], Texts))


def _given(batches: Iterable[Any], name: str, limit: int | None) -> Inputs:
    with located(name):
        if not isinstance(batches, Iterable) or hasattr(batches, "shape") or hasattr(batches, "keys"):
            raise ConfigError(f"expected an iterable of batches, not one {type(batches).__name__}; put it in a list")
        if not (found := [Batch.of(batch) for batch in islice(batches, limit)]):
            raise ConfigError("there is no batch in it")
    return Inputs(batches=found, name=name)


def _unlabelled(inputs: Inputs) -> Inputs:
    return attrs.evolve(inputs, batches=[attrs.evolve(batch, labels=None) for batch in inputs.batches])
