"""Runs a pipeline: check, load, apply the steps, save, measure."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import attrs
from torch import nn

from sparseframe.checkpoint.card import Facts, new_card
from sparseframe.checkpoint.exporting import export
from sparseframe.checkpoint.folder import annotate
from sparseframe.checkpoint.saving import SaveReport, save
from sparseframe.checkpoint.state import dense_bytes, dense_state
from sparseframe.errors import ConfigError, QualityError, located
from sparseframe.evaluation.quality import Quality
from sparseframe.host.records import build, read_switch
from sparseframe.host.text import as_json
from sparseframe.model import paging
from sparseframe.model.batch import Batch
from sparseframe.model.compressed import model_sparsity
from sparseframe.model.decoding import with_decoder_inputs
from sparseframe.model.process_group import ProcessGroup, launched
from sparseframe.model.reports import Progress, Report, memory_bytes, no_progress
from sparseframe.model.steps import Step, StepContext, outcome, read_step
from sparseframe.pipeline.config import Config, read_config
from sparseframe.pipeline.destinations import Destinations
from sparseframe.pipeline.dry_run import DryRunReport, check_order, dry_run_steps
from sparseframe.pipeline.given import Data, Given
from sparseframe.pipeline.preparation import Prepared, prepare, seeded
from sparseframe.pipeline.report import card, page, record
from sparseframe.pipeline.report.summary import PipelineReport
from sparseframe.pipeline.resuming import FinishedSteps, discard, interrupt_deferred


class Pipeline:
    """Steps to apply in order, with the model's size, quality and latency measured before and after.

    >>> import torch, sparseframe as sf
    >>> model = nn.Sequential(nn.Linear(768, 768))
    >>> report = sf.Pipeline([sf.Prune("2:4"), sf.Compress()]).run(model, measure=False)
    >>> type(model[0]).__name__, report.bytes_after < 0.55 * report.bytes_before
    ('SparseLinear', True)
    """

    def __init__(
        self,
        steps: Iterable[Step],
        *,
        gate: Mapping[str, float] | None = None,
        seed: int | None = None,
        task: str | None = None,
        **data: Any,
    ) -> None:
        """Make a pipeline without a file.

        :param steps: The steps, such as `Prune` and `Compress`.
        :param gate: The keys of a file's `[gate]` table.
        :param seed: The seed for all that is random in a run.
        :param task: The task's name. By default it is found from the model and the data.
        :param data: Other keys of a file's `[data]` table, such as `text_column`.
        :raises ConfigError: If a step is no `Step`, or another argument is wrong.
        """
        self.steps = list(steps) if isinstance(steps, Iterable) else [steps]
        self._config = build(Config, {"gate": gate or {}, "seed": seed, "data": {"task": task, **data}})
        self._base = Path()
        self._file: str | os.PathLike[str] | None = None
        for index, step in enumerate(self.steps):
            if not isinstance(step, Step):
                raise ConfigError(f"steps[{index}]: expected a step, such as Prune or Compress, not {step!r:.80}")

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> "Pipeline":
        """Read and check a pipeline file, without loading a model.

        :param path: The TOML file.
        :param overrides: Values that replace the file's, such as `{"steps[0].pattern": 0.9}`.
        :returns: The pipeline.
        :raises ConfigError: If the file cannot be read, or a key is wrong.
        """
        with located(path):
            config = read_config(Path(path), overrides or {})
            if not config.steps:
                raise ConfigError("there is no [[steps]] table")
            pipeline = cls._of([read_step(table, f"steps[{k}]") for k, table in enumerate(config.steps)], config)
        pipeline._file = path
        pipeline._base = Path(path).parent.absolute()
        return pipeline

    def run(
        self,
        model: nn.Module | None = None,
        data: Data | None = None,
        *,
        evaluation: Data | Callable[[Any], Any] | None = None,
        tokenizer: Any = None,
        output: str | os.PathLike[str] | None = None,
        html: str | os.PathLike[str] | None = None,
        measure: bool = True,
        progress: Progress | None = None,
    ) -> PipelineReport:
        """Apply the steps, then save and measure the result. The arguments override the file's tables.

        If a step fails, the steps before it stay applied. Going on from an earlier run's progress gives the model new
        parameters, so make optimizers afterwards. Under torchrun, the ranks share the work and rank 0 writes.

        :param model: The model, which is changed in place.
        :param data: For calibration: a path, texts, rows or a `datasets` object, which the task reads; or batches,
            each a tensor, a tuple of arguments or a mapping of keyword arguments.
        :param evaluation: The same, to measure on. Without labels, the answers are compared with the model's earlier
            ones. Or a function of the model, which returns a score, one for each example, or a dict of those.
        :param tokenizer: The tokenizer or processor that reads the data, and is saved with the model.
        :param output: The checkpoint's folder.
        :param html: A file for a report with each layer's error and mask.
        :param measure: Whether to measure quality and latency, for which a second copy of the model is kept.
        :param progress: A callback `progress(stage, done, total)`.
        :returns: A report with the resulting `model`, the reports of the `steps`, the `quality` and the `latency`.
        :raises ConfigError: If an argument, a step or the data does not suit the model.
        :raises QualityError: If the result is past the gate. It is saved all the same.
        :raises CheckpointError: If the output cannot be written.
        :raises PluginError: If a step names something unknown, or a plugin fails.
        :raises TensorError: If a step meets values that it cannot use, such as NaN.
        """
        inputs: dict[str, Any] = {"model": model, "data": data, "evaluation": evaluation, "tokenizer": tokenizer}
        given = Given(**inputs, output=output, html=html, measure=read_switch(measure, "measure"))
        progress = progress or no_progress
        with self._in_file(), launched() as group, group.together(), seeded(self._config.seed), paging.dropping():
            prepared = prepare(self.steps, self._config, self._base, given, progress, group)
            check_order(self.steps, prepared)
            report = self._run(prepared, given, progress, group)
            if report.gate_failures:
                folder = next(iter(prepared.destinations.folders), None)
                kept = f". The result is saved in {folder} all the same." if folder else ""
                error = QualityError(f"the result is past the gate: {'; '.join(report.gate_failures)}{kept}")
                error.report = report
                raise error
        return report

    def dry_run(
        self,
        model: nn.Module | None = None,
        data: Data | None = None,
        *,
        evaluation: Data | Callable[[Any], Any] | None = None,
        tokenizer: Any = None,
        progress: Progress | None = None,
    ) -> DryRunReport:
        """Make the checks of `run`, and foretell its result. Nothing is changed or written.

        A copy of the model is pruned by magnitude in place of any slow method, so this takes seconds.

        :param model: As for `run`.
        :param data: As for `run`.
        :param evaluation: As for `run`.
        :param tokenizer: As for `run`.
        :param progress: A callback `progress(stage, done, total)`.
        :returns: A report with each weight's expected pattern and bytes.
        :raises ConfigError: If `run` would raise it before any work.
        :raises PluginError: If a step names something unknown, or a plugin fails.
        """
        given = Given(model=copy.deepcopy(model), data=data, evaluation=evaluation, tokenizer=tokenizer)
        with self._in_file(), seeded(self._config.seed):
            return dry_run_steps(
                self.steps,
                prepare(self.steps, self._config, self._base, given, progress or no_progress, ProcessGroup()),
            )

    @classmethod
    def _of(cls, steps: Sequence[Step], config: Config) -> "Pipeline":
        pipeline = cls(steps)
        pipeline._config = config
        return pipeline

    def _run(
        self,
        prepared: Prepared,
        given: Given,
        progress: Progress,
        group: ProcessGroup,
        done: tuple[nn.Module, list[Report]] | None = None,
    ) -> PipelineReport:
        """`done` is the result of the steps, and their reports, if they have been applied already."""
        model = prepared.source.model
        destinations = prepared.destinations
        measurement = prepared.measurement
        sparsity = model_sparsity(model)
        size = memory_bytes(model)
        dense_size = (
            dense_bytes(model, dense_state(model)) if destinations.folders else 0
        )  # compress may part tied weights
        finished = FinishedSteps(
            destinations.progress if group.size == 1 and not done else None, model, self.steps, prepared.contexts
        )
        saved = exported = None
        try:
            model, reports = done or self._apply(prepared, finished)
            measurement.model = model
            with interrupt_deferred():
                saved, exported = group.first(lambda: self._save(model, prepared, given, progress))
            quality, latency = group.first(lambda: (measurement.quality(progress), measurement.latency(progress)))
        except KeyboardInterrupt as stop:
            if written := saved or exported:
                stop.add_note(f"The result is saved in {written.path}, and was not measured.")
            elif destinations.progress and any(destinations.progress.rglob("*.safetensors")):
                stop.add_note(f"Finished work is kept in {destinations.progress}: the same command goes on from it.")
            raise
        saved, exported = (each and attrs.evolve(each, dense_bytes=dense_size) for each in (saved, exported))
        sparsity_after = model_sparsity(model)
        blind = _blindness(quality, sparsity_after > sparsity and any(step.prunes for step in self.steps))
        report = PipelineReport(
            model=model,
            steps=tuple(reports),
            kinds=tuple(step.kind for step in self.steps),
            task=prepared.task,
            commit=prepared.source.commit,
            sparsity_before=sparsity,
            sparsity_after=sparsity_after,
            bytes_before=size,
            bytes_after=memory_bytes(model),
            file_bytes_before=prepared.source.file_bytes,
            quality=quality,
            latency=latency,
            saved=saved,
            exported=exported,
            html=destinations.html,
            notes=(
                *prepared.notes,
                *finished.notes,
                *measurement.notes,
                *(note for each in (saved, exported) if each for note in each.notes),
                *self._remarks(destinations),
                *(f"{remark.capitalize()}." for remark in blind),
            ),
            gate_failures=self._config.gate.failures(quality) + (blind if self._config.gate.limits else ()),
        )
        try:
            group.first(lambda: self._publish(report, prepared, given))
        except KeyboardInterrupt as stop:
            if written := saved or exported:
                stop.add_note(f"The result is saved in {written.path}.")
            raise
        return report

    def _apply(self, prepared: Prepared, finished: FinishedSteps) -> tuple[nn.Module, list[Report]]:
        contexts = _with_generations(self.steps, prepared)
        model, reports = finished.resume(prepared.source.model)
        for index, step in list(enumerate(self.steps))[len(reports) :]:
            with located(f"steps[{index}]"), seeded(self._config.seed):  # anew, so that resuming makes no difference
                model, report = outcome(step, model, step.apply(model, contexts[index]))
            reports.append(report)
            finished.keep(model, reports)
        return model, reports

    def _save(
        self, model: nn.Module, prepared: Prepared, given: Given, progress: Progress
    ) -> tuple[SaveReport | None, SaveReport | None]:
        destinations = prepared.destinations
        tokenizer = prepared.source.tokenizer
        saved = (
            save(model, destinations.checkpoint, tokenizer=tokenizer, progress=progress)
            if destinations.checkpoint
            else None
        )
        exported = None
        if destinations.export:
            format = self._config.output.export_format or "safetensors"
            example = prepared.example if format == "onnx" else None
            exported = export(model, destinations.export, tokenizer=tokenizer, format=format, example=example)
        self._record(prepared, given, {})
        if destinations.progress:
            discard(destinations.progress)
        return saved, exported

    def _publish(self, report: PipelineReport, prepared: Prepared, given: Given) -> None:
        destinations = prepared.destinations
        table = self._config.model if given.model is None else None
        self._record(prepared, given, {record.REPORT: as_json(report.portable())}, card.facts(report, prepared.source))
        if destinations.html:
            name = (table and (table.name or table.factory)) or type(report.model).__name__
            texts = self._resolved(prepared, given, destinations.html.parent), as_json(record.versions())
            page.write(destinations.html, f"sparseframe: {name}", report, prepared.measurement, *texts)

    def _record(self, prepared: Prepared, given: Given, more: dict[str, str], facts: Facts | None = None) -> None:
        for folder, name in prepared.destinations.folders.items():
            texts = {
                record.PIPELINE: self._resolved(prepared, given, folder),
                record.VERSIONS: as_json(record.versions()),
            }
            is_checkpoint = folder == prepared.destinations.checkpoint
            annotate(folder, name, texts | more | (new_card(folder, facts) if facts and is_checkpoint else {}))

    def _resolved(self, prepared: Prepared, given: Given, folder: Path) -> str:
        """What the caller passed in Python is left out, and named. A model from the Hub is pinned to its commit."""
        destinations = prepared.destinations
        table = self._config.model
        passed = [name for name in ("model", "data", "evaluation") if getattr(given, name) is not None]
        files: dict[str, Any] = {"calibration" if name == "data" else name: None for name in passed if name != "model"}
        paths = [
            str(path.absolute()) if path else None
            for path in (destinations.checkpoint, destinations.export, destinations.html)
        ]
        config = attrs.evolve(
            self._config,
            model=None if "model" in passed or table is None else attrs.evolve(table, revision=prepared.source.commit),
            data=attrs.evolve(self._config.data, **files),
            output=attrs.evolve(self._config.output, path=paths[0], export=paths[1], html=paths[2]),
        )
        comment = f"# Passed from Python, and not recorded: {', '.join(passed)}.\n" if passed else ""
        return comment + record.resolved_pipeline(config, self.steps, self._base, folder)

    def _remarks(self, destinations: Destinations) -> Iterator[str]:
        if self._file and not destinations.folders:
            yield "Nothing was saved: the file has no [output] path."
        for index, step in enumerate(self.steps if self._config.seed is not None else ()):
            if key := next((key for key in ("minutes", "tune") if getattr(step, key, None)), None):
                yield f"steps[{index}].{key} goes by the clock, so the seed does not make that step repeatable."

    def _in_file(self) -> AbstractContextManager[None]:
        return located(self._file) if self._file else nullcontext()


def _with_generations(steps: Sequence[Step], prepared: Prepared) -> list[StepContext]:
    """A decoder reads what the model generated before any step changed it. `recover` asks its teacher."""
    made: dict[int, list[Batch]] = {}

    def completed(batches: list[Batch] | None) -> list[Batch] | None:
        if batches is not None and id(batches) not in made:
            made[id(batches)] = with_decoder_inputs(prepared.source.model, batches)
        return made.get(id(batches))

    return [
        context
        if step._reads_training_data()
        else attrs.evolve(context, data=completed(context.data), evaluation=completed(context.evaluation))
        for step, context in zip(steps, prepared.contexts, strict=True)
    ]


def _blindness(measures: Iterable[Quality], has_new_zeros: bool) -> tuple[str, ...]:
    is_unchanged = any(quality.metric == "output_error" and quality.after == 0 for quality in measures)
    remark = "pruning changed no output at all, so the measures do not reach the pruned layers, and vouch for nothing"
    return (remark,) if has_new_zeros and is_unchanged else ()
