"""The data of one run, from files or from the caller: for calibration, for recovery and for measuring."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import attrs

from sparseframe.calibration.data import collected
from sparseframe.errors import ConfigError, located
from sparseframe.evaluation.batches import LazyBatches
from sparseframe.evaluation.data.questions import Questions
from sparseframe.evaluation.data.search import Search
from sparseframe.evaluation.data.tagged import Tagged
from sparseframe.evaluation.data.texts import Texts
from sparseframe.evaluation.measurement import Inputs
from sparseframe.evaluation.settings import DataTable
from sparseframe.evaluation.tasks.base import Evaluator
from sparseframe.evaluation.tasks.choice import DataSource, Examples
from sparseframe.model import huggingface
from sparseframe.model.batch import Batch, each_batch
from sparseframe.pipeline.held_out import split_examples, split_items
from sparseframe.pipeline.sources import Source

_COMPARED_BATCHES = 8  # of calibration data, when there is no evaluation data
_COMPARED_EXAMPLES = 32
_TEXTS = Texts, Tagged, Questions, Search


@attrs.define(kw_only=True, eq=False)
class Supply:
    """`files` is what the task has read of the `sources`, and `data` and `evaluation` are the caller's batches."""

    source: Source
    task: Evaluator
    table: DataTable
    sources: Mapping[str, DataSource]
    files: Examples
    data: Iterable[Any] | None
    evaluation: Iterable[Any] | None
    notes: list[str] = attrs.Factory(list)

    def holding_out(self) -> "Supply":
        """With the part of the calibration data that `hold_out` asks for as the evaluation data."""
        fraction = self.table.hold_out
        if fraction is None:
            return self
        with located("data.hold_out"):
            if self.evaluation is not None or "evaluation" in self.files:
                raise ConfigError("it stands in for evaluation data, so give only one of them")
            if self.data is None and "calibration" not in self.files:
                raise ConfigError("it needs calibration data")
            if self._given is not None:
                rest, held = split_items(self._given, fraction)
                return attrs.evolve(self, data=rest, evaluation=self._unlabelled(held))
            files = dict(
                zip(("calibration", "evaluation"), split_examples(self.files["calibration"], fraction), strict=True)
            )
        source = self.sources["calibration"]
        held_out = attrs.evolve(source, name=f"the held-out part of {source.name}")
        return attrs.evolve(self, files=files, sources={"calibration": source, "evaluation": held_out})

    @functools.cached_property
    def calibration(self) -> list[Batch] | None:
        if self.data is not None or "calibration" not in self.files:
            return self._given
        if self.table.calibration_limit is not None:
            return self._first_of_calibration(self.table.calibration_limit)
        return self._spread(self.task._amounts(self.files["calibration"]).pruning, "Calibration", "calibration_limit")

    @functools.cached_property
    def recovery(self) -> list[Batch] | None:
        if self.data is not None or "calibration" not in self.files:
            return self._given
        limit = self.table.recovery_limit
        if limit is None:
            return self._spread(self.task._amounts(self.files["calibration"]).recovery, "Recovery", "recovery_limit")
        return self._first_of_calibration(limit)

    @functools.cached_property
    def for_evaluation(self) -> Sequence[Batch] | None:
        if self.evaluation is not None:
            return [self._labelled(batch) for batch in _first(self.evaluation, "evaluation", None)]
        return self._from_file("evaluation", self.table.evaluation_limit) if "evaluation" in self.files else None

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
            return self._named("calibration", self._unlabelled(self._first_of_calibration(_COMPARED_EXAMPLES)))
        return None

    @functools.cached_property
    def _given(self) -> list[Batch] | None:
        """Read once, since it may be an iterator."""
        with located("data"):
            batches = None if self.data is None else list(collected(self.data))
        return None if batches is None else _first(batches, "data", None)

    def _spread(self, count: int, reader: str, limit_key: str) -> list[Batch]:
        file = self.files["calibration"]
        with located(self.sources["calibration"].where):
            batches, read, total = self.task._spread(file, self.source.model, self.source.tokenizer, self.table, count)
        unit = self.task._amounts(file).unit
        if read != total:
            whole = "" if total is None else f" of the {total:,}"
            self.notes.append(
                f"{reader} read {read:,}{whole} {unit}, from all over the file; data.{limit_key} sets another count."
            )
        return batches

    def _first_of_calibration(self, limit: int) -> list[Batch]:
        batches = self._from_file("calibration", limit)
        with located(self.sources["calibration"].where):
            return list(batches)

    def _from_file(self, key: str, limit: int | None) -> Sequence[Batch]:
        with located(self.sources[key].where):
            batches = self.task.batches(self.files[key], self.source.model, self.source.tokenizer, self.table, limit)
            return batches if isinstance(batches, LazyBatches) else list(each_batch(batches))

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
            Batch(
                b.args,
                {**b.kwargs, "labels": b.labels} if keeps and b.labels is not None else b.kwargs,
                None,
                b.examples,
            )
            for b in batches
        ]

    def _named(self, key: str, batches: Sequence[Batch]) -> Inputs:
        return Inputs(batches=batches, name=self.sources[key].name, from_text=isinstance(self.files[key], _TEXTS))


def _first(batches: object, name: str, limit: int | None) -> list[Batch]:
    with located(name):
        found = list(islice(each_batch(batches), limit))
        if not found:
            raise ConfigError("there is no batch in it")
    return found
