"""Runs a pipeline: check, load, apply the steps, save, measure."""

import copy
import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import attrs
from torch import nn

from sparseframe.checkpoint.exporting import export
from sparseframe.checkpoint.folder import check_writable, folder_path
from sparseframe.checkpoint.manifest import EXPORT_RECORD, EXPORT_WEIGHTS, MANIFEST, WEIGHTS
from sparseframe.checkpoint.saving import check_tokenizer, save
from sparseframe.errors import ConfigError, QualityError, describe, located
from sparseframe.pipeline.config import Config, MeasureTable, read_config, resolve
from sparseframe.pipeline.gate import Gate
from sparseframe.pipeline.inputs import Supply, read_files
from sparseframe.pipeline.measurement import Measurement
from sparseframe.pipeline.report import PipelineReport
from sparseframe.pipeline.sources import Source, load_source
from sparseframe.pipeline.steps import Context, Prune, Quantize, Recover, SparsifyActivations, Step, read_step
from sparseframe.records import build
from sparseframe.recovery import journal
from sparseframe.reports import Progress, QuantizeReport, memory_bytes, no_progress
from sparseframe.selection import check_model
from sparseframe.team import Team, launched
from sparseframe.verbs.pruning import model_sparsity


class Pipeline:
    """Steps to apply in order, with the model's size, quality and latency measured before and after.

    >>> import torch, sparseframe as sf
    >>> model = nn.Sequential(nn.Linear(768, 768))
    >>> report = sf.Pipeline([sf.Prune("2:4"), sf.Compress()]).run(model, measure=False)
    >>> type(model[0]).__name__, report.bytes_after < 0.55 * report.bytes_before
    ('SparseLinear', True)
    """

    def __init__(self, steps: Iterable[Step], *, gate: Mapping[str, float] | None = None) -> None:
        """`gate` has the keys of a pipeline file's `[gate]` table."""
        self.steps = list(steps) if isinstance(steps, Iterable) else [steps]
        self._config, self._base = Config(gate=build(Gate, gate or {}, "gate")), Path()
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
        Measuring keeps a second copy of the model. If a step fails, the steps before it stay applied. A result past the
        gate is saved, and then raises `QualityError`. Under torchrun, the ranks share the work and rank 0 writes.
        """
        with self._in_file(), launched() as team:
            return self._run(model, data, evaluation, tokenizer, output, measure, progress or no_progress, team)

    def _run(
        self,
        model: nn.Module | None,
        data: Iterable[Any] | None,
        evaluation: Iterable[Any] | None,
        tokenizer: Any,
        output: str | os.PathLike[str] | None,
        measure: bool,
        progress: Progress,
        team: Team,
    ) -> PipelineReport:
        reading = self._check_steps(data is not None or self._config.data.calibration is not None)
        check_tokenizer(tokenizer)
        save_to, export_to = team.first(lambda: self._destinations(output))
        files = read_files(self._config.data, self._base)
        source = self._source(model, tokenizer, progress)
        model, tokenizer = source.model, source.tokenizer
        for index, step in enumerate(self.steps):
            with located(f"steps[{index}]"):
                step.check_model(model)
        supply = Supply(source=source, table=self._config.data, files=files, data=data, evaluation=evaluation)
        batches = {
            k: supply.recovery if isinstance(self.steps[k], Recover | Quantize) else supply.calibration for k in reading
        }
        other = supply.for_evaluation if any(isinstance(step, SparsifyActivations) for step in self.steps) else None
        teacher = self._teacher(model)
        table = self._config.measure if measure and not team.rank else MeasureTable(quality=False, latency=False)
        inputs = supply.for_measuring(bool(reading)) if table.quality or table.latency else None
        measurement, gate = Measurement(model, tokenizer, inputs, table, teacher), self._config.gate
        team.first(lambda: gate.check(measurement.metrics() if gate.limits else ()))
        sparsity, size = model_sparsity(model), memory_bytes(model)

        reports, beside = [], save_to or export_to
        folders = {k: Path(f"{beside.absolute()}.progress", f"step-{k}") for k in reading} if beside else {}
        for index, step in enumerate(self.steps):
            context = Context(
                data=batches.get(index), evaluation=other, teacher=teacher, folder=folders.get(index), progress=progress
            )
            with located(f"steps[{index}]"):
                reports.append(done := step.apply(model, context))
            if isinstance(done, QuantizeReport):
                model = measurement.model = done.model
        saved = team.first(lambda: save(model, save_to, tokenizer=tokenizer, progress=progress) if save_to else None)
        exported = team.first(lambda: export(model, export_to, tokenizer=tokenizer) if export_to else None)
        team.first(lambda: _discard_progress(folders.values()))
        quality, latency = team.first(lambda: (measurement.quality(progress), measurement.latency(progress)))
        unsaved = ["Nothing was saved: the file has no [output] path."] if self._file and not beside else []
        report = PipelineReport(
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
            notes=(
                *source.notes,
                *supply.notes,
                *measurement.notes,
                *(note for each in (saved, exported) if each for note in each.notes),
                *unsaved,
            ),
            gate_failures=gate.failures(quality),
        )
        if report.gate_failures:
            kept = f". The result is saved in {beside} all the same." if beside else ""
            error = QualityError(f"the result is past the gate: {'; '.join(report.gate_failures)}{kept}")
            error.report = report
            raise error
        return report

    def _check_steps(self, has_data: bool) -> list[int]:
        """Returns the numbers of the steps that read data."""
        reading = []
        for index, step in enumerate(self.steps):
            step.check(f"steps[{index}]")
            with located(f"steps[{index}]"):
                if isinstance(step, Recover) and not any(isinstance(other, Prune) for other in self.steps[:index]):
                    raise ConfigError("recover must follow a prune step, since its teacher is the model before that")
                reading += [index] if step.reads_data(has_data) and has_data else []
        return reading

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

    def _source(self, model: nn.Module | None, tokenizer: Any, progress: Progress) -> Source:
        if model is not None:
            check_model(model)
            return Source(model, tokenizer)
        if self._config.model is None:
            raise ConfigError("there is no model: add a [model] table, or pass one to run")
        progress("load", 0, 1)
        source = load_source(self._config.model, self._base)
        progress("load", 1, 1)
        return source if tokenizer is None else attrs.evolve(source, tokenizer=tokenizer)

    def _teacher(self, model: nn.Module) -> nn.Module | None:
        if not any(isinstance(step, Recover) for step in self.steps):
            return None
        try:
            return copy.deepcopy(model).eval()
        except Exception as error:
            raise ConfigError(f"recover needs a copy of the model as its teacher: {describe(error)}") from error


def _discard_progress(folders: Iterable[Path]) -> None:
    for folder in folders:
        journal.discard(folder)
        journal.discard(folder.parent)
