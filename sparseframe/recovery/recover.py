"""The function `recover`."""

import functools
import marshal
import math
import os
import statistics
from collections.abc import Collection, Iterable
from typing import Any, ClassVar

import attrs
import torch
from attrs.validators import ge, gt, le, optional
from torch import nn

from sparseframe.calibration.blocks import plainly
from sparseframe.calibration.comparison import Comparison
from sparseframe.calibration.data import Data, digest, prepare
from sparseframe.calibration.devices import device_field, read_device, require_device, working_on
from sparseframe.calibration.fisher import Objective
from sparseframe.checkpoint import filters
from sparseframe.checkpoint.folder import folder_path
from sparseframe.errors import ConfigError, TensorError, located, some
from sparseframe.host.records import build
from sparseframe.host.text import counted
from sparseframe.model import layer_masks, layers
from sparseframe.model.batch import Batch
from sparseframe.model.commit import commit
from sparseframe.model.layers import unwrapped
from sparseframe.model.outputs import require_dependence
from sparseframe.model.process_group import ProcessGroup
from sparseframe.model.reports import Progress, Report, no_progress
from sparseframe.model.selection import check_model
from sparseframe.model.steps import GIVE_DATA, Loss, Step, StepContext, is_own_loss
from sparseframe.recovery import distillation
from sparseframe.recovery.budget import Clock, Plan, Run
from sparseframe.recovery.journal import Journal
from sparseframe.recovery.lessons import Lessons, split
from sparseframe.recovery.reconstruction import Reconstruction
from sparseframe.recovery.slicing import sliced_to_fit
from sparseframe.recovery.student import Student, trainable_masks, upcast, upcast_copy

_ROUNDING = 1e-6
_LEAST_DENSITY = 0.05
_LARGE_DIVERGENCE = 0.5
_SMALL_DIVERGENCE = 0.03
_JOURNAL_VERSION = 2
_GENERATING = 0.25  # of the time, at most, for the teacher to generate what a decoder reads
_FORWARDS_TO_TRACE = 12
_FORWARDS_PER_STEP = 4
_OVERRUN = 1.1


@attrs.frozen(kw_only=True)
class Settings:
    """The arguments of `recover` that a pipeline file can hold."""

    steps: int | None = attrs.field(default=None, validator=optional([ge(1), le(10**9)]))
    minutes: float | None = attrs.field(default=None, validator=optional([gt(0), le(10**6)]))
    reconstruction: float | None = attrs.field(default=None, validator=optional([ge(0), le(1)]))
    pace: float = attrs.field(default=1.0, validator=[gt(0), le(1000)])
    made_up: float | None = attrs.field(default=None, validator=optional([ge(0), le(1)]))
    seed: int = 0


@attrs.frozen(kw_only=True, repr=False)
class RecoverReport(Report):
    """`blocks` were rebuilt in `block_steps` each, on average, and then `steps` of distillation followed.

    `before` and `after` are the distance from the teacher by `measure`, on batches that were held out if there
    were enough. Logits were divided by the `temperature` for that.
    """

    kind: ClassVar[str] = "recover"
    blocks: int
    block_steps: int
    steps: int
    seconds: float
    measure: str
    before: float
    after: float
    resumed: bool
    temperature: float = 1.0
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        softened = f", at a temperature of {self.temperature:.2g}" * (self.temperature != 1)
        return "\n".join([
            f"Recovered in {self.seconds:.0f} s{', from saved progress' if self.resumed else ''}: "
            f"{counted(self.blocks, 'block')} of {counted(self.block_steps, 'step')}, and {self.steps} of "
            f"distillation. The {self.measure} from the teacher went from {self.before:.3g} to {self.after:.3g}"
            f"{softened}.",
            *(f"  {note}" for note in self.notes),
        ])  # fmt: skip


def recover(
    model: nn.Module,
    teacher: nn.Module,
    data: Iterable[Any],
    *,
    steps: int | None = None,
    minutes: float | None = None,
    reconstruction: float | None = None,
    pace: float = 1.0,
    made_up: float | None = None,
    seed: int = 0,
    loss: Loss | None = None,
    folder: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    distributed: bool = True,
    progress: Progress | None = None,
) -> RecoverReport:
    """Train the weights of a pruned or shrunk model, in place, to do what the dense model does. The masks hold.

    Each block is reconstructed in turn, and then the whole model is distilled. If that makes it worse, and on
    any error, the model stays as it was.

    >>> import copy, torch, sparseframe as sf
    >>> dense = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    >>> _ = sf.prune(model := copy.deepcopy(dense), "2:4")
    >>> report = recover(model, dense, torch.randn(512, 16).split(64), steps=100)
    >>> report.after < report.before, sf.calculate_density(model[0].weight)
    (True, 0.5)

    :param model: A pruned or shrunk model, which may be compressed.
    :param teacher: The dense model. It is not changed.
    :param data: Batches of inputs, each a tensor, a tuple of arguments or a mapping of keyword arguments. Only a `loss`
        of your own reads their labels.
    :param steps: The budget in steps, each of which takes one batch through every block.
    :param minutes: The budget in time. With both, the one that ends first counts.
    :param reconstruction: The fraction of the budget that goes to the blocks, from 0 to 1.
    :param pace: A factor on the learning rates.
    :param made_up: The fraction of the batches for distillation that are made up, from the data's texts or pictures.
        By default it is half if the teacher is sure of the data, and else none.
    :param seed: The seed for the order of the batches.
    :param loss: `loss(output, teacher_output, batch)` returns the scalar that the second phase minimises. The batch has
        `args`, `kwargs` and `labels`. The default is the distance from the teacher's output.
    :param folder: Where to save progress. The same call goes on from there.
    :param device: A device, such as "cuda" or "mps". One block at a time is moved there. For distillation all of them
        are, if they fit.
    :param distributed: Whether all ranks of a process group share the work. Each must then make this call.
    :param progress: A callback `progress(stage, done, total)`.
    :returns: A report with the distance from the teacher `before` and `after`, and the `steps` taken.
    :raises ConfigError: If an argument or the data is wrong, the model is not pruned, or the teacher does not match it.
    :raises TensorError: If a weight or an output is not finite.
    """
    given = {"steps": steps, "minutes": minutes, "reconstruction": reconstruction, "pace": pace, "seed": seed}
    settings = build(Settings, given | {"made_up": made_up})
    clock = Clock(math.inf if minutes is None else 60 * minutes)
    group = ProcessGroup.current(distributed)
    with group.together():
        path = None if folder is None else folder_path(folder)
        _check_models(model, teacher)
        if data is None:
            raise ConfigError("recover needs data: pass an iterable of batches")
        if loss is not None and not callable(loss):
            raise ConfigError(f"loss: expected a function of (output, teacher_output, batch), not {loss!r:.80}")
        if loss is not None and reconstruction == 1:
            raise ConfigError("loss is for distillation, and reconstruction = 1 leaves that no step")
    model = unwrapped(model)
    teacher = unwrapped(teacher)
    with plainly(model):
        with group.together(), working_on(read_device(device)):
            seconds = _GENERATING * clock.limit
            batches = prepare(model, data, group, writer=teacher, seconds=seconds, regroup=not is_own_loss(loss))
            batches = batches.mapped(upcast)
            student = Student(model)
            upcast_teacher = upcast_copy(teacher)[0]
            key = _key(model, teacher, batches, settings) if path else ""
            if path and loss is not None:
                key = digest([key, *group.gather(lambda: _traits(loss, student, upcast_teacher, batches))])
            journal = Journal(path, key, group)
            report = _recover(student, upcast_teacher, batches, settings, clock, journal, loss, progress or no_progress)
        commit(student.changes())
    return report


def _recover(
    student: Student,
    teacher: nn.Module,
    data: Data,
    settings: Settings,
    clock: Clock,
    journal: Journal,
    loss: Loss | None,
    progress: Progress,
) -> RecoverReport:
    begun = journal.read("plan")
    saved = journal.read(distillation.ENTRY)
    group = data.group
    notes = []
    if begun is None and journal.has_others:
        notes.append("The folder holds progress for other weights, data or settings, so this run started afresh.")
    if data.left_out:
        notes.append(f"There was no time to generate a decoder's input for {data.left_out} of the batches.")
    if settings.minutes is not None:
        data = sliced_to_fit(data, teacher, clock.limit, notes)
    objective = Objective.of(teacher, data, loss, "the teacher")
    data, held_out = split(data)
    is_sure = objective.temperature > 1 and not is_own_loss(loss)
    lessons = Lessons(teacher, data, settings.made_up, is_sure, settings.seed)
    if settings.made_up and (is_own_loss(loss) or not lessons.made_up):
        raise ConfigError("made_up needs texts or pictures for a Hugging Face model, and no loss of your own")
    comparison = Comparison(teacher, held_out, objective, clock.limit)
    before, measure, sharp = comparison.gap(student.model)
    if not math.isfinite(before):
        raise TensorError("the model or the teacher gives NaN or infinity on the data")
    if before == 0:
        require_dependence(student.model, data.probe, list(student.trained.values()))
    forwards_left = group.first(lambda: (clock.limit - clock.now()) / comparison.forward_seconds - comparison.count)
    if begun is None and forwards_left < _FORWARDS_PER_STEP:
        notes.append(_no_step(comparison))
        return RecoverReport(
            blocks=0,
            block_steps=0,
            steps=0,
            seconds=clock.now(),
            measure=measure,
            before=before,
            after=before,
            resumed=False,
            temperature=objective.temperature,
            notes=tuple(notes),
        )
    share = 0 if settings.reconstruction is None and student.is_shrunk else settings.reconstruction
    if begun is None and share != 0 and forwards_left < 2 * _FORWARDS_TO_TRACE:
        notes.append("The time was too short to rebuild the blocks, so all of it went to distillation.")
        share = 0
    blocks = Reconstruction(student, teacher, data) if share != 0 and saved is None else None
    if blocks is not None and not any(blocks.keys):
        notes.append("No block runs once in both the model and the teacher, so the whole budget went to distillation.")
        share = 0
    seconds = None if settings.minutes is None else clock.limit
    plan = Plan.of(settings.steps, seconds, share, data.most, comparison.forward_seconds)
    plan = group.first(lambda: plan) if begun is None else Plan(**begun[1])
    if begun is None:
        journal.write("plan", {}, **attrs.asdict(plan))
    clock.limit -= comparison.count * comparison.forward_seconds  # for the comparison at the end
    run = Run(
        student=student,
        teacher=teacher,
        data=data,
        plan=plan,
        clock=clock,
        journal=journal,
        pace=settings.pace * _pace(student.density, sharp),
        seed=settings.seed,
        loss=loss,
        objective=objective,
        lessons=lessons,
        progress=progress,
        notes=notes,
    )
    own_before = _own_loss(run, comparison)

    if saved is None:
        counts = blocks.run(run) if blocks is not None and plan.block_steps else []
        journal.write("blocks", {}, steps=counts)
    else:
        student.load(saved[0])
        clock.set(saved[1]["seconds"])
        entry = journal.read("blocks")
        counts = entry[1]["steps"] if entry else []
    steps = saved[1]["steps"] if saved else 0
    if plan.steps and (saved is None or saved[1]["fraction"] < 1):
        steps = distillation.distil(run, saved, clock.limit)

    after = comparison.gap(student.model).distance if steps or any(counts) else before
    if not steps and not any(counts):
        notes.append(_no_step(comparison))
    elif before > _ROUNDING and (idle := student.unchanged()):
        notes.append(f"No gradient reached {some(idle)}.")
    start, end = (before, after) if own_before is None else (own_before, _own_loss(run, comparison) or 0)
    if not end <= start:
        student.reset()
        after = before
        notes.append(
            f"Training took the {measure if own_before is None else 'loss'} from {start:.3g} to {end:.3g}, "
            "so the model stays as it was; try a lower pace, or more data."
        )
    if seconds is not None and clock.now() > _OVERRUN * seconds + 1:
        notes.append(f"That is more than the {seconds:.0f} s that were given, since a step cannot be interrupted.")
    rebuilt = [count for count in counts if count]
    return RecoverReport(
        blocks=len(rebuilt),
        block_steps=round(sum(rebuilt) / max(1, len(rebuilt))),
        steps=steps,
        seconds=clock.now(),
        measure=measure,
        before=before,
        after=after,
        resumed=begun is not None,
        temperature=objective.temperature,
        notes=tuple(notes),
    )


def _own_loss(run: Run, comparison: Comparison) -> float | None:
    """The mean of the user's loss on the batches that judge, if there is one."""
    if run.loss is None or not is_own_loss(run.loss):
        return None
    values = functools.partial(_own_losses, run.loss, run.student, run.teacher, comparison.batches)
    return statistics.fmean(value for share in run.data.group.gather(values) for value in share)


def _own_losses(loss: Loss, student: Student, teacher: nn.Module, batches: list[Batch]) -> list[float]:
    trained = nn.ParameterList(student.trained.values()).requires_grad_()
    values = [distillation.own_loss(loss, student.model, teacher, batch).item() for batch in batches]
    trained.requires_grad_(False)
    return values


def _no_step(comparison: Comparison) -> str:
    needed = (2 * _FORWARDS_TO_TRACE + _FORWARDS_PER_STEP) * comparison.forward_seconds / 60
    return f"The budget was too small for a single step, so nothing changed; give it over {needed:.2g} minutes."


def _pace(density: float, divergence: float) -> float:
    """Fewer weights must move further. But Adam's noise grows with the rate squared, and must stay below the damage."""
    damage = min(max(divergence, _SMALL_DIVERGENCE), _LARGE_DIVERGENCE) / _LARGE_DIVERGENCE
    return math.sqrt(0.5 / max(density, _LEAST_DENSITY) * damage)


def _check_models(model: nn.Module, teacher: nn.Module) -> None:
    check_model(model)
    with located("teacher"):
        check_model(teacher)
        layers.require_values(teacher)
    if model is teacher or {id(slot.weight) for slot in layer_masks.masks(model)} & set(map(id, teacher.parameters())):
        raise ConfigError("the teacher has the model's own weights: make it with copy.deepcopy before pruning")


def _key(model: nn.Module, teacher: nn.Module, data: Data, settings: Settings) -> str:
    tensors: list[Any] = [tensor for each in (model, teacher) for tensor in (*each.parameters(), *each.buffers())]
    for records, states in map(filters.encode, (model, teacher)):
        tensors += [repr(records), *states.values()]
    return digest([_JOURNAL_VERSION, repr(settings), data.digest, data.group.size, *tensors])


def _traits(loss: Loss, student: Student, teacher: nn.Module, data: Data) -> str:
    """A loss is known by its code, and by its value on one batch, which shows what it reads from elsewhere."""
    (value,) = _own_losses(loss, student, teacher, [data.probe])
    return f"{value:.5g} {marshal.dumps(getattr(loss, '__code__', None), 2).hex()}"


@attrs.frozen(kw_only=True)
class Recover(Step):
    """Calls `recover` with these arguments. The teacher is the model as it was before the first step."""

    kind: ClassVar[str] = "recover"
    needs: ClassVar[Collection[str]] = "training_data", "teacher", "masks"
    steps: int | None = None
    minutes: float | None = None
    reconstruction: float | None = None
    pace: float = 1.0
    made_up: float | None = None
    seed: int = 0
    device: str | None = device_field()

    def check(self, path: str) -> None:
        build(Settings, attrs.asdict(self, filter=attrs.filters.exclude("device")), path)
        with located(path):
            require_device(self.device)

    def reads_data(self, has_data: bool) -> bool:
        if not has_data:
            raise ConfigError(f"recover needs data: {GIVE_DATA}")
        return True

    def apply(self, model: nn.Module, context: StepContext) -> Report:
        given = attrs.asdict(context, recurse=False, filter=attrs.filters.exclude("evaluation", "seed"))
        if self.reconstruction == 1:  # the task's loss is for the phase that this leaves out
            given["loss"] = None
        return recover(model, **attrs.asdict(attrs.evolve(self, seed=self.seed + context.seed)), **given)

    def dry_run(self, model: nn.Module, context: StepContext) -> None:
        trainable_masks(model)  # recovery changes only values
