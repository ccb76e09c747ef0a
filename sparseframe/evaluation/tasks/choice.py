"""Finds the task that suits a model and its data, and has it read that data."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import attrs
from torch import nn

from sparseframe.errors import ConfigError, PluginError, PluginWarning, Unsuited, blamed, located
from sparseframe.evaluation.settings import TEXT_COLUMN, DataTable
from sparseframe.evaluation.tasks.base import Evaluator
from sparseframe.host.registry import advice, configured, default_registry
from sparseframe.host.specs import Task
from sparseframe.model.steps import is_own_loss

Examples = dict[str, Any]
"""What has been read of the "calibration" and the "evaluation" data."""


@attrs.frozen(eq=False)
class DataSource:
    """A path or rows from Python, its `name` for reports, and `where` it was given, for errors."""

    source: Any
    name: str
    where: str


@attrs.frozen(eq=False)
class Choice:
    """`setback` is the complaint of a better task, which lacks a library or has failed on the other columns."""

    name: str
    task: Evaluator
    examples: Examples
    setback: ConfigError | None = None


class Chooser:
    """Made before the model is loaded, when it raises unless some task can read the data."""

    def __init__(self, table: DataTable, sources: Mapping[str, DataSource]) -> None:
        self._table = table
        self._sources = sources
        self._readings: dict[object, Examples | ConfigError] = {}
        with located("data"):
            self._named = None if table.task is None else find_task(table.task, table.task_options)
            if self._named is None and table.task_options:
                raise ConfigError("task_options go with task")
        first = self._reading(self._named or Evaluator())
        self._first = {} if isinstance(first, ConfigError) else first
        if isinstance(first, ConfigError):
            self._require_reader(first)

    def choose(self, model: nn.Module, tokenizer: Any) -> Choice:
        """The task with the highest priority that fits, unless one is named. A broken one gives a warning."""
        if self._named is not None:
            if not self._named.fits(model, _main(self._first)):
                raise ConfigError(f'data.task: "{self._table.task}" does not fit {type(model).__name__}, or its data')
            with located("data.task"):
                return Choice(str(self._table.task), self._named, self._set_up(self._named, model, tokenizer))
        complaints: list[ConfigError] = []
        for tasks in self._fitting(model):
            ready = {}
            for name, task in tasks.items():
                try:
                    ready[name] = task, self._set_up(task, model, tokenizer)
                except ConfigError as error:
                    if not isinstance(error, Unsuited) and not self._is_plain_text(tokenizer):
                        raise
                    complaints.append(error)
            if len(ready) > 1:
                raise _undecided(f"the tasks {' and '.join(ready)} fit the model alike")
            if ready:
                ((name, (task, examples)),) = ready.items()
                setback = next((each for each in complaints if type(each) is not Unsuited), None)
                return Choice(default_registry().offers(Task)[name].name, task, examples, setback)
        raise complaints[0] if complaints else _undecided("no task fits the model")

    def _is_plain_text(self, tokenizer: Any) -> bool:
        """Whether the data has a column "text", and no setting says that the other columns are meant for the task."""
        has_text = getattr(_main(self._first), "columns", ()) == (TEXT_COLUMN,)
        return has_text and hasattr(tokenizer, "encode") and self._table.label_column is None

    def _fitting(self, model: nn.Module) -> list[dict[str, Evaluator]]:
        """Those of each priority, from the highest down."""
        fitting: dict[int, dict[str, Evaluator]] = {}
        for name, priority in _priorities().items():
            try:
                with blamed(f'the task "{name}"'):
                    if (task := find_task(name)).fits(model, _main(self._first)):
                        fitting.setdefault(priority, {})[name] = task
            except PluginError as error:
                warnings.warn(str(error), PluginWarning, stacklevel=1)
        return list(fitting.values())

    def _set_up(self, task: Evaluator, model: nn.Module, tokenizer: Any) -> Examples:
        examples = self._reading(task)
        if isinstance(examples, ConfigError):
            raise examples
        with blamed(f"{type(task).__name__}.set_up"):
            task.set_up(model, tokenizer, self._table, _main(examples))
        return examples

    def _require_reader(self, first: ConfigError) -> None:
        """A complaint about a row says more than one that the file is of another kind."""
        errors = [first]
        for name in _priorities() if self._named is None else ():
            with suppress(PluginError):
                reading = self._reading(find_task(name))
                if not isinstance(reading, ConfigError):
                    return
                errors.append(reading)
        raise next((error for error in errors if type(error) is not Unsuited), first)

    def _reading(self, task: Evaluator) -> Examples | ConfigError:
        """Tasks that read alike share one."""
        wants_labels = is_own_loss(task.loss)
        key = Evaluator if type(task).read is Evaluator.read else type(task), wants_labels
        if key not in self._readings:
            examples = {}
            try:
                for use, data in self._sources.items():
                    with located(data.where), blamed(f"{type(task).__name__}.read"):
                        examples[use] = task.read(data.source, self._table, use == "evaluation" or wants_labels)
                self._readings[key] = examples
            except ConfigError as error:
                self._readings[key] = error
        return self._readings[key]


def find_task(name: str, options: Mapping[str, Any] | None = None) -> Evaluator:
    """The task called `name` or "plugin:name"."""
    target = configured(Task, name).bind(options, "task_options")
    with blamed(f'the task "{name}"'):
        task = target()
    if not isinstance(task, Evaluator):
        raise PluginError(f'the target of the task "{name}" must return a sparseframe.Evaluator')
    return task


def _priorities() -> dict[str, int]:
    """Those of the tasks that have one, from the highest down."""
    found = {name: spec.priority for name, spec in default_registry().offers(Task).items() if spec.priority is not None}
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def _main(examples: Examples) -> Any:
    return examples.get("evaluation", examples.get("calibration"))


def _undecided(problem: str) -> ConfigError:
    return ConfigError(f"{problem}; set data.task. {advice(Task, '', default_registry())}")
