"""What a task implements."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import attrs
from torch import nn

from sparseframe.errors import ConfigError, MissingLibrary, Unsuited
from sparseframe.evaluation.batches import spread, tensor_batches, text_batches
from sparseframe.evaluation.common_metrics import Accuracy, Agreement, OutputError
from sparseframe.evaluation.data.texts import Tensors, Texts, read_data
from sparseframe.evaluation.labels import class_numbers
from sparseframe.evaluation.metrics import Metric, Prediction
from sparseframe.evaluation.samples import random_batches, sample_texts
from sparseframe.evaluation.settings import DataTable
from sparseframe.model import huggingface
from sparseframe.model.batch import Batch, each_batch
from sparseframe.model.steps import Loss


@attrs.frozen
class Amounts:
    """How many of a file's examples are read by default, for `pruning` and for `recovery`, and what they are."""

    pruning: int = 1024
    recovery: int = 2**17  # more than hours of recovery get through
    unit: str = "examples"


class Evaluator:
    """Reads a task's data, and scores a model on it. A `Task` makes one.

    This class is the task "generic". A subclass overrides what differs, often `metrics` alone.

    :ivar loss: None, or `loss(output, teacher_output, batch)` for the step `recover`. A task that has one gets the
        labels of the calibration file too.
    """

    loss: Loss | None = None
    _AMOUNTS: ClassVar = Amounts()

    @functools.cached_property
    def notes(self) -> list[str]:
        """Sentences for the run's report. The task appends to them."""
        return []

    def fits(self, model: nn.Module, examples: Any) -> bool:
        """Say whether the task suits a model.

        :param model: The model as it was loaded.
        :param examples: What was read of the evaluation file, or else of the calibration file, or None. Unless the
            user has named this task, that is what the generic one has read.
        :returns: False to be passed over, or for an error if the user has named this task.
        """
        return True

    def read(self, path: Any, table: DataTable, labelled: bool) -> Any:
        """Read data. This may come before the model is loaded, so that mistakes show at once.

        :param path: The `Path` of a file or a folder, or else the texts, rows or data set that came from Python.
        :param table: The pipeline's `[data]` table, with an attribute for each key.
        :param labelled: Whether the right answers are wanted.
        :returns: The examples, for `batches`. By default, text has `rows`, each with `text`, `pair` and `label`, and
            a safetensors file has `inputs` and `labels`.
        :raises ConfigError: If the file cannot be read.
        """
        return read_data(path, table.text_column, table.label_column, labelled=labelled)

    def set_up(self, model: nn.Module, tokenizer: Any, table: DataTable, examples: Any) -> None:
        """Keep what the later methods need, such as the tokenizer. It is called once, after `fits` and `read`.

        :param model: The model as it was loaded.
        :param tokenizer: Its tokenizer or processor, or None.
        :param table: As for `read`.
        :param examples: What this task has read of the evaluation file, or else of the calibration file, or None.
        :raises ConfigError: If the task cannot work with these.
        """

    def batches(
        self, examples: Any, model: nn.Module, tokenizer: Any, table: DataTable, limit: int | None
    ) -> Iterable[Any]:
        """Turn examples into inputs of the model.

        :param examples: What `read` returned.
        :param model: The model as it was loaded.
        :param tokenizer: Its tokenizer or processor, or None.
        :param table: As for `read`.
        :param limit: How many examples to take from the start, or None for all.
        :returns: Batches: tensors, tuples of arguments, or mappings of keyword arguments and perhaps "labels".
        :raises ConfigError: If the examples do not suit the model.
        """
        if isinstance(examples, Tensors):
            return tensor_batches(examples, table, limit)
        classes = None
        if examples.rows[0].label is not None and huggingface.is_classifier(model):
            classes = class_numbers(examples.rows, huggingface.class_names(model), self.notes)
        else:
            _refuse_classes_as_pairs(examples, model)
            self._leave_labels(examples, model, table)
        return [batch for batch, _ in text_batches(examples.rows[:limit], model, tokenizer, table, classes)]

    def sample(self, model: nn.Module, tokenizer: Any) -> tuple[Iterable[Any], str]:
        """Make up inputs, for measuring a run that has no data.

        :param model: The model as it was loaded.
        :param tokenizer: Its tokenizer or processor, or None.
        :returns: Batches without labels, and a few words that say what they are.
        """
        if not hasattr(tokenizer, "encode"):
            return random_batches(model)
        batches = each_batch(self.batches(sample_texts(), model, tokenizer, DataTable(), None))
        return [attrs.evolve(batch, labels=None) for batch in batches], "built-in sample sentences"

    def answer(self, model: nn.Module, prediction: Prediction) -> Any:
        """Work out the answers that the metrics compare, such as what `generate` writes.

        :param model: The model that is being scored.
        :param prediction: What it has computed for one batch.
        :returns: The prediction's `answers`. By default there are none.
        """
        return None

    def metrics(self, model: nn.Module) -> Sequence[Metric]:
        """List the metrics.

        :param model: The model as it was loaded.
        :returns: The most telling first. The first that applies to the data is the one that `gate.max_loss` limits.
        """
        return Accuracy(), Agreement(), OutputError()

    def _leave_labels(self, examples: Texts, model: nn.Module, table: DataTable) -> None:
        """Say that a column of classes is not read, or raise if the user has asked for it."""
        if examples.rows[0].label is None:
            return
        if table.label_column:
            raise ConfigError(f"label_column is set, but {type(model).__name__} does not classify whole texts")
        self.notes.append(f"The label column is not read, since {type(model).__name__} does not classify texts.")

    def _amounts(self, examples: Any) -> Amounts:
        return Amounts() if isinstance(examples, Tensors) else self._AMOUNTS

    def _spread(
        self, examples: Any, model: nn.Module, tokenizer: Any, table: DataTable, count: int
    ) -> tuple[list[Batch], int, int | None]:
        """Batches of about `count` examples from all over the file, their count, and the file's, if all was read."""
        if attrs.has(type(examples)) and isinstance(getattr(examples, "rows", None), list):
            rows = spread(examples.rows, count / len(examples.rows))
            batches = self.batches(attrs.evolve(examples, rows=rows), model, tokenizer, table, None)
            return list(each_batch(batches)), len(rows), len(examples.rows)
        return spread_batches(list(each_batch(self.batches(examples, model, tokenizer, table, None))), count)


def _refuse_classes_as_pairs(examples: Texts, model: nn.Module) -> None:
    names = {name.casefold() for name in (huggingface.class_names(model) or {}).values()}
    if all(row.pair is not None and row.pair.casefold() in names for row in examples.rows):
        raise ConfigError('the second text of each pair is a class; give rows such as {"text": ..., "label": ...}')


def spread_batches(batches: list[Batch], count: int) -> tuple[list[Batch], int, int]:
    total = sum(batch.shape[0] for batch in batches)
    chosen = spread(batches, count / max(1, total))
    return chosen, sum(batch.shape[0] for batch in chosen), total


def first_suited(own: Callable[[], Any], other: Callable[[], Any]) -> Any:
    """What the `own` reader gives, or else the `other`. If the file suits neither, the error is the own one's."""
    try:
        return own()
    except MissingLibrary:
        raise
    except Unsuited as error:
        try:
            return other()
        except Unsuited:
            raise error from None
