"""The data of one run, from files or from the caller: for calibration, for recovery and for measuring."""

import functools
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import attrs

from sparseframe.calibration.data import collected
from sparseframe.errors import ConfigError, blamed, located
from sparseframe.evaluation.datafiles import Texts
from sparseframe.evaluation.measurement import Inputs
from sparseframe.evaluation.settings import DataTable
from sparseframe.evaluation.tasks import Evaluator
from sparseframe.model import huggingface
from sparseframe.model.batch import Batch, each_batch
from sparseframe.pipeline.config import resolve
from sparseframe.pipeline.sources import Source

_COMPARED_BATCHES = 8  # of calibration data, when there is no evaluation data
_COMPARED_EXAMPLES = 32
_CALIBRATION_WINDOWS = 128
_CALIBRATION_ROWS = 1024
_RECOVERY_WINDOWS, _RECOVERY_ROWS = 2**13, 2**17  # more than hours of recovery get through

Files = dict[str, Any]


def read_files(table: DataTable, base: Path, task: Evaluator) -> Files:
    files = {}
    for key in "calibration", "evaluation":
        name = getattr(table, key)
        if name is not None:
            with located(f"data.{key}: {name}"), blamed(f"{type(task).__name__}.read"):
                files[key] = task.read(resolve(base, name), table, key == "evaluation" or task.loss is not None)
    return files


@attrs.define(kw_only=True, eq=False)
class Supply:
    """The caller's `data` and `evaluation` take the place of the files. `notes` says what is left unread."""

    source: Source
    task: Evaluator
    table: DataTable
    files: Files
    data: Iterable[Any] | None
    evaluation: Iterable[Any] | None
    notes: list[str] = attrs.Factory(list)

    @functools.cached_property
    def calibration(self) -> list[Batch] | None:
        if self.data is not None or "calibration" not in self.files:
            return self._given
        if self.table.calibration_limit is not None:
            return self._from_file("calibration", self.table.calibration_limit)
        return self._spread(_CALIBRATION_WINDOWS, _CALIBRATION_ROWS, "Pruning", "calibration_limit")

    @functools.cached_property
    def recovery(self) -> list[Batch] | None:
        if self.data is not None or "calibration" not in self.files:
            return self._given
        limit = self.table.recovery_limit
        if limit is None:
            return self._spread(_RECOVERY_WINDOWS, _RECOVERY_ROWS, "Recovery", "recovery_limit")
        return self._from_file("calibration", limit)

    @functools.cached_property
    def for_evaluation(self) -> list[Batch] | None:
        if self.evaluation is not None:
            return [self._labelled(batch) for batch in _first(self.evaluation, "evaluation", None)]
        file = self.files.get("evaluation")
        if file is None:
            return None
        model = self.source.model
        batches = self._from_file("evaluation", self.table.evaluation_limit)
        has_labels = isinstance(file, Texts) and file.rows[0].label is not None
        if has_labels and (batches[0].labels is None or self.task._in_windows(file)):
            self.notes.append(
                f"data.evaluation: its label column is not read, since {type(model).__name__} does not classify texts."
            )
        return batches

    def for_measuring(self, is_read_by_steps: bool) -> Inputs | None:
        """Evaluation data if there is any, else the start of the calibration data."""
        batches = self.for_evaluation
        if batches is not None:
            return (
                self._named("evaluation", batches)
                if self.evaluation is None
                else Inputs(batches=batches, name="evaluation")
            )
        if self.data is not None:
            batches = _first(self._given if is_read_by_steps else self.data, "data", _COMPARED_BATCHES)
            return Inputs(batches=self._unlabelled(batches), name="data")
        if self.files:
            return self._named("calibration", self._unlabelled(self._from_file("calibration", _COMPARED_EXAMPLES)))
        return None

    @functools.cached_property
    def _given(self) -> list[Batch] | None:
        """Read once, since it may be an iterator."""
        with located("data"):
            batches = None if self.data is None else list(collected(self.data))
        return None if batches is None else _first(batches, "data", None)

    def _spread(self, windows: int, rows: int, reader: str, limit_key: str) -> list[Batch]:
        file = self.files["calibration"]
        model = self.source.model
        unit, count = ("windows", windows) if self.task._in_windows(file) else ("examples", rows)
        with located(f"data.calibration: {self.table.calibration}"):
            batches, total = self.task._spread(file, model, self.source.tokenizer, self.table, count)
        read = sum(batch.shape[0] for batch in batches)
        if read != total:
            whole = "" if total is None else f" of the {total:,}"
            self.notes.append(
                f"{reader} read {read:,}{whole} {unit}, from all over the file; data.{limit_key} sets another count."
            )
        return batches

    def _from_file(self, key: str, limit: int | None) -> list[Batch]:
        with located(f"data.{key}: {getattr(self.table, key)}"):
            batches = self.task.batches(self.files[key], self.source.model, self.source.tokenizer, self.table, limit)
            return list(each_batch(batches))

    def _labelled(self, batch: Batch) -> Batch:
        """Data sets call the answers "label", which a transformers model would take and ignore."""
        if batch.labels is not None or "label" not in batch.kwargs:
            return batch
        if not huggingface.is_model(huggingface.core(self.source.model)):
            return batch
        return Batch(batch.args, {k: v for k, v in batch.kwargs.items() if k != "label"}, batch.kwargs["label"])

    def _unlabelled(self, batches: list[Batch]) -> list[Batch]:
        """Labels that make a decoder's input stay, as an argument."""
        keeps = huggingface.decodes(self.source.model)
        return [
            Batch(b.args, {**b.kwargs, "labels": b.labels} if keeps and b.labels is not None else b.kwargs)
            for b in batches
        ]

    def _named(self, key: str, batches: list[Batch]) -> Inputs:
        name = resolve(Path(), getattr(self.table, key)).name
        return Inputs(batches=batches, name=name, from_text=isinstance(self.files[key], Texts))


def _first(batches: object, name: str, limit: int | None) -> list[Batch]:
    with located(name):
        found = list(islice(each_batch(batches), limit))
        if not found:
            raise ConfigError("there is no batch in it")
    return found
