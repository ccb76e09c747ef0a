"""The base of a pipeline's steps, and what a run gives them."""

import abc
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar, cast

import attrs
from torch import Tensor, nn

from sparseframe.errors import ConfigError, PluginError, located, suggest
from sparseframe.host.records import READ, build
from sparseframe.host.registry import advice, configured, default_registry
from sparseframe.host.specs import StepKind
from sparseframe.model.batch import Batch
from sparseframe.model.reports import Progress, Report, no_progress
from sparseframe.model.selection import read_globs

Loss = Callable[[Any, Any, Batch], Tensor]
"""From the model's output, the teacher's output and the batch, a scalar to minimise."""


@attrs.frozen
class Distance:
    """A loss that only names the `part(output, batch)` which is to match the teacher's, such as a pooled embedding.

    `recover` works with it as it does by default: it matches the blocks' outputs too, and reads no labels.
    """

    part: Callable[[Any, Batch], Tensor]

    def __call__(self, output: Any, teacher_output: Any, batch: Batch) -> Tensor:
        target = self.part(teacher_output, batch)
        return (self.part(output, batch) - target).square().sum() / target.square().sum()


def is_own_loss(loss: Loss | None) -> bool:
    return loss is not None and not isinstance(loss, Distance)


_NEEDS = "evaluation", "teacher", "training_data", "masks"
GIVE_DATA = "set data.calibration in the file, or pass data to run"


@attrs.frozen(kw_only=True, eq=False)
class StepContext:
    """What a run gives a step. A field that the step has not asked for may be None.

    A batch has `args`, `kwargs` and `labels`, and `batch.run(model)` calls the model on it. Every function that takes
    `data` takes a list of them.

    :ivar data: The calibration batches, if `Step.reads_data` says that it reads them.
    :ivar evaluation: The evaluation batches, or None if the run has none.
    :ivar teacher: A copy of the model from before the first step.
    :ivar loss: The task's loss for `recover`, if it has one of its own.
    :ivar folder: A folder for the step's unfinished work, which may not exist yet. It is removed once the result is
        saved, and is None in a dry run or without an output folder.
    :ivar seed: The pipeline's seed.
    :ivar progress: The callback `progress(stage, done, total)`.
    """

    data: list[Batch] | None = None
    evaluation: list[Batch] | None = None
    teacher: nn.Module | None = None
    loss: Loss | None = None
    folder: Path | None = None
    seed: int = 0
    progress: Progress = no_progress


class Step(abc.ABC):
    """One change to a model in a pipeline. A subclass is an attrs class, whose fields are its keys in TOML.

    :cvar kind: Its name in TOML, which is that of its `StepKind`.
    :cvar needs: What it wants beside calibration data: the "evaluation" data, the "teacher", "training_data", which
        is more of the calibration file, and "masks" from an earlier step.
    :cvar prunes: Whether it gives layers masks.
    :cvar replaces_layers: Whether later steps meet other layers than their `check_model` saw.
    """

    kind: ClassVar[str]
    needs: ClassVar[Collection[str]] = ()
    prunes: ClassVar[bool] = False
    replaces_layers: ClassVar[bool] = False

    def check(self, path: str) -> None:  # noqa: B027
        """Check all that can be known without a model.

        :param path: The step's position, such as "steps[0]", for the start of a message.
        :raises ConfigError: If a field is wrong.
        """

    def reads_data(self, has_data: bool) -> bool:
        """Say whether the step reads calibration data.

        :param has_data: Whether the run has any.
        :returns: True if `apply` would read it.
        :raises ConfigError: If there is none, and the step cannot do without.
        """
        return False

    def check_model(self, model: nn.Module) -> None:  # noqa: B027
        """Check the model before any step has run, and change nothing.

        :param model: The model as it was loaded.
        :raises ConfigError: If the step cannot work on it.
        """

    @abc.abstractmethod
    def apply(self, model: nn.Module, context: StepContext) -> Report | None:
        """Change the model in place, all or nothing.

        :param model: The model after the earlier steps.
        :param context: The data, and whatever else the step needs.
        :returns: A report, or None if there is nothing to say. If it has a `model`, later steps get that one.
        """

    def dry_run(self, model: nn.Module, context: StepContext) -> Report | None:
        """Quickly give the layers the patterns and formats that `apply` would, though perhaps not its values.

        :param model: A copy of the model, which is changed.
        :param context: As for `apply`.
        :returns: What `apply` does. By default, this calls it on one batch.
        """
        data = context.data and context.data[:1]
        evaluation = context.evaluation and context.evaluation[:1]
        return self.apply(model, attrs.evolve(context, data=data, evaluation=evaluation))

    def rehearse(self, model: nn.Module, context: StepContext) -> Report | None:
        """Call `dry_run`, of which this is the older name.

        :param model: A copy of the model, which is changed.
        :param context: As for `apply`.
        :returns: What `dry_run` does.
        """
        return self.dry_run(model, context)

    def _reads_training_data(self) -> bool:
        return "training_data" in self.needs

    def table(self) -> dict[str, Any]:
        """Return the step's `[[steps]]` table, with the defaults filled in."""
        return {"kind": self.kind, **arguments(self)}


@attrs.frozen(kw_only=True, repr=False)
class _Applied(Report):
    step: str

    def __str__(self) -> str:
        return f"Applied the step {self.step}."


def outcome(step: Step, model: nn.Module, result: Report | None) -> tuple[nn.Module, Report]:
    """The model for the next step, and the report, from what `apply` or `dry_run` has returned."""
    if result is None:
        return model, _Applied(step=step.kind)
    if not isinstance(result, Report) or not attrs.has(type(result)):
        raise PluginError(f'the step "{step.kind}" must return None or an attrs subclass of sparseframe.Report')
    return getattr(result, "model", model), result


def arguments(step: Any) -> dict[str, Any]:
    """A step's fields by name."""
    return attrs.asdict(step, recurse=False)


def globs_field() -> Any:
    """The field `include` or `exclude`."""
    return attrs.field(default=None, kw_only=True, converter=read_globs, metadata={READ: read_globs})


def read_step(table: Mapping[str, Any], path: str) -> Step:
    """The step that a `[[steps]]` table describes, checked."""
    kind = table.get("kind")
    if not isinstance(kind, str):
        problem = "this key is required" if kind is None else f'there is no step "{kind}"'
        raise ConfigError(f"{path}.kind: {problem}. {advice(StepKind, '', default_registry())}")
    with located(f"{path}.kind"):
        step_type = find_step(kind)
    step = build(step_type, {key: value for key, value in table.items() if key != "kind"}, path)
    step.check(path)
    return step


def find_step(name: str) -> type[Step]:
    """The class of the step kind called `name` or "plugin:name"."""
    spec = configured(StepKind, name)
    found = spec.load()
    is_step = isinstance(found, type) and issubclass(found, Step) and attrs.has(found)
    if not is_step or getattr(found, "kind", None) != spec.name:
        raise PluginError(f'the step "{name}" must be an attrs subclass of sparseframe.Step with kind = "{spec.name}"')
    if isinstance(found.needs, str):
        raise PluginError(f'the needs of the step "{name}" must be a tuple, such as ("{found.needs}",)')
    if unknown := sorted(set(found.needs) - set(_NEEDS)):
        raise PluginError(f'the step "{name}" needs "{unknown[0]}". {suggest(unknown[0], _NEEDS)}')
    return cast(type[Step], found)
