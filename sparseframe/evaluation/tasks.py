"""What a task implements, the built-in tasks, and the choice of one for a model."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
from torch import nn

from sparseframe.errors import ConfigError, PluginError, PluginWarning, blamed
from sparseframe.evaluation import windows
from sparseframe.evaluation.batches import (
    class_labels,
    row_groups,
    sentence_batch,
    spread,
    tensor_batches,
    text_length,
    window_batches,
)
from sparseframe.evaluation.datafiles import Tensors, Texts, read_data
from sparseframe.evaluation.metrics import Accuracy, Agreement, Metric, OutputError, Perplexity
from sparseframe.evaluation.samples import random_batches, sample_texts
from sparseframe.evaluation.settings import DataTable
from sparseframe.host.registry import advice, configured, default_registry
from sparseframe.host.specs import Task
from sparseframe.model import huggingface
from sparseframe.model.batch import Batch, each_batch
from sparseframe.model.steps import Loss


class Evaluator:
    """Reads a task's data, and scores a model on it. A `Task` makes one.

    This class is the task "generic". A subclass overrides what differs, often `metrics` alone.

    :ivar loss: None, or `loss(output, teacher_output, batch)` for the step `recover`. A task that has one gets the
        labels of the calibration file too.
    """

    loss: Loss | None = None

    def fits(self, model: nn.Module, examples: Any) -> bool:
        """Say whether the task suits a model.

        :param model: The model as it was loaded.
        :param examples: What was read of the evaluation file, or else of the calibration file, or None.
        :returns: False to be passed over, or for an error if the user has named this task.
        """
        return True

    def read(self, path: Path, table: DataTable, labelled: bool) -> Any:
        """Read a data file. This comes before the model is loaded, so that mistakes show at once.

        :param path: The file.
        :param table: The pipeline's `[data]` table, with an attribute for each key.
        :param labelled: Whether the right answers are wanted.
        :returns: The examples, for `batches`. By default, text has `rows`, each with `text`, `pair` and `label`, and
            a safetensors file has `inputs` and `labels`.
        :raises ConfigError: If the file cannot be read.
        """
        return read_data(path, table.text_column, table.label_column, labelled=labelled)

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
        length = text_length(model, tokenizer, table)
        classes = class_labels(examples.rows, model, table)
        groups = row_groups(examples.rows[:limit], model, tokenizer, table)
        return [sentence_batch(rows, tokenizer, length, classes) for rows in groups]

    def sample(self, model: nn.Module, tokenizer: Any) -> tuple[Iterable[Any], str]:
        """Make up inputs, for measuring a run that has no data.

        :param model: The model as it was loaded.
        :param tokenizer: Its tokenizer or processor, or None.
        :returns: Batches without labels, and a few words that say what they are.
        """
        if not hasattr(tokenizer, "encode"):
            return random_batches(model)
        batches = each_batch(self.batches(sample_texts(), model, tokenizer, DataTable(), None))
        return [Batch(batch.args, batch.kwargs) for batch in batches], "built-in sample sentences"

    def metrics(self, model: nn.Module) -> Sequence[Metric]:
        """List the metrics.

        :param model: The model as it was loaded.
        :returns: The most telling first. The first that applies to the data is the one that `gate.max_loss` limits.
        """
        return Accuracy(), Agreement(), OutputError()

    def _in_windows(self, examples: Any) -> bool:
        """Whether an example is a window of packed text, and not a row."""
        return False

    def _spread(
        self, examples: Any, model: nn.Module, tokenizer: Any, table: DataTable, count: int
    ) -> tuple[list[Batch], int | None]:
        """Batches of about `count` examples from all over the file, and how many it holds, if all was read."""
        if type(examples) is Texts and not self._in_windows(examples) and hasattr(tokenizer, "encode"):
            total = len(examples.rows)
            groups = spread(row_groups(examples.rows, model, tokenizer, table), count / total)
            chosen = attrs.evolve(examples, rows=[row for rows in groups for row in rows])
            return list(each_batch(self.batches(chosen, model, tokenizer, table, None))), total
        batches = list(each_batch(self.batches(examples, model, tokenizer, table, None)))
        total = sum(batch.shape[0] for batch in batches)
        return spread(batches, count / max(1, total)), total


class Classification(Evaluator):
    def fits(self, model: nn.Module, examples: Any) -> bool:
        return huggingface.is_classifier(model)


class LanguageModeling(Evaluator):
    def fits(self, model: nn.Module, examples: Any) -> bool:
        return huggingface.is_causal_language_model(model)

    def batches(
        self, examples: Any, model: nn.Module, tokenizer: Any, table: DataTable, limit: int | None
    ) -> Iterable[Any]:
        if not self._in_windows(examples):
            return super().batches(examples, model, tokenizer, table, limit)
        length = text_length(model, tokenizer, table)
        return window_batches(windows.first_windows(examples.whole, tokenizer, length, limit), length, table)

    def metrics(self, model: nn.Module) -> Sequence[Metric]:
        return Perplexity(), Agreement(), OutputError()

    def _in_windows(self, examples: Any) -> bool:
        return isinstance(examples, Texts)

    def _spread(
        self, examples: Any, model: nn.Module, tokenizer: Any, table: DataTable, count: int
    ) -> tuple[list[Batch], int | None]:
        if self._in_windows(examples):
            length = text_length(model, tokenizer, table)
            if windows.is_long(examples.whole, length, count):
                return window_batches(
                    windows.spread_windows(examples.whole, tokenizer, length, count), length, table
                ), None
        return super()._spread(examples, model, tokenizer, table, count)


def find_task(name: str, options: Mapping[str, Any] | None = None) -> Evaluator:
    """The task called `name` or "plugin:name"."""
    target = configured(Task, name).bind(options, "task_options")
    with blamed(f'the task "{name}"'):
        task = target()
    if not isinstance(task, Evaluator):
        raise PluginError(f'the target of the task "{name}" must return a sparseframe.Evaluator')
    return task


def fitting_task(model: nn.Module, examples: Any = None) -> tuple[str, Evaluator]:
    """The name of the task with the highest priority that fits, and the task. A broken one gives a warning."""
    offers = default_registry().offers(Task)
    fitting: dict[int, dict[str, Evaluator]] = {}
    for name, spec in offers.items():
        try:
            with blamed(f'the task "{name}"'):
                if spec.priority is not None and (task := find_task(name)).fits(model, examples):
                    fitting.setdefault(spec.priority, {})[name] = task
        except PluginError as error:
            warnings.warn(str(error), PluginWarning, stacklevel=1)
    best = fitting[max(fitting)] if fitting else {}
    if len(best) != 1:
        problem = f"the tasks {' and '.join(best)} fit the model alike" if best else "no task fits the model"
        raise ConfigError(f"{problem}; set data.task. {advice(Task, '', default_registry())}")
    ((name, task),) = best.items()
    return offers[name].name, task
