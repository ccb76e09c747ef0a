"""The function `shrink`."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Real
from typing import Any, ClassVar

import attrs
import torch
from attrs.validators import ge, le
from torch import Tensor, nn

from sparseframe.calibration.blocks import find_blocks, is_layer, plainly
from sparseframe.calibration.data import Data, prepare
from sparseframe.calibration.devices import device_field, require_device, working_on
from sparseframe.calibration.statistics import Statistics
from sparseframe.errors import ConfigError, blamed, located, some
from sparseframe.host.records import READ, build
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import Scorer
from sparseframe.host.text import counted
from sparseframe.layers.removed import RemovedLinear
from sparseframe.model import layers, routers, savers
from sparseframe.model.commit import commit
from sparseframe.model.process_group import ProcessGroup
from sparseframe.model.reports import LayerReport, Progress, Report, no_progress, note_lines
from sparseframe.model.retired import retire
from sparseframe.model.selection import Globs, check_model, matches
from sparseframe.model.steps import GIVE_DATA, Step, StepContext, globs_field
from sparseframe.pruning.allocation import allocate
from sparseframe.pruning.structure.channels import Channels
from sparseframe.pruning.structure.curves import Curve, Score
from sparseframe.pruning.structure.cutting import Shrunk
from sparseframe.pruning.structure.experts import ExpertPlan, choose_experts, plan_experts
from sparseframe.pruning.structure.parts import Part, Width
from sparseframe.pruning.structure.planning import Plan, plan_parts, reasons
from sparseframe.pruning.structure.survey import Survey, survey_parts

BATCHES = 48
_HALVINGS = 10

Keep = float | dict[str, float]


def read_keep(keep: object) -> Keep:
    """A fraction, or one for each of some globs."""

    def fraction(value: object, least: str) -> float:
        if (
            isinstance(value, bool)
            or not isinstance(value, Real)
            or not 0 <= float(value) <= 1
            or (least and not value)
        ):
            raise ConfigError(f"expected the fraction to keep, {least or 'from 0'} up to 1, found {value!r:.40}")
        return float(value)

    if not isinstance(keep, Mapping):
        return fraction(keep, "above 0 and")
    if not keep or not all(isinstance(glob, str) for glob in keep):
        raise ConfigError(f"expected a fraction for each of some module names, found {keep!r:.80}")
    return {glob: fraction(value, "") for glob, value in keep.items()}


@attrs.frozen(kw_only=True)
class PartReport:
    """An attention or an MLP by the name of its output layer, or channels by that of the first layer that makes them.

    It counts a `unit`: head, neuron, expert or channel.
    """

    name: str
    unit: str
    before: int
    after: int


@attrs.frozen(kw_only=True, repr=False)
class ShrinkReport(Report):
    """`kept` is the fraction of the chosen layers' weights that is left."""

    kind: ClassVar[str] = "shrink"
    method: str
    kept: float
    weights_before: int
    weights_after: int
    parts: tuple[PartReport, ...]
    layers: tuple[LayerReport, ...]
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [
            f"Shrank the layers to {self.kept:.1%} of their weights by {self.method}: "
            f"{self.weights_after:,} of {self.weights_before:,}."
        ]
        for unit in "head", "neuron", "expert", "channel":
            if own := [part for part in self.parts if part.unit == unit]:
                before = f"{sum(part.before for part in own):,} {unit}s"
                counts = ", ".join(str(part.after) for part in own)
                lines.append(f"  {sum(part.after for part in own):,} of {before} stay: {counts}")
        return "\n".join([*lines, *note_lines(self.layers), *(f"  {note}" for note in self.notes)])


def shrink(
    model: nn.Module,
    keep: float | Mapping[str, float],
    data: Iterable[Any] | None = None,
    *,
    method: str = "obs",
    options: Mapping[str, Any] | None = None,
    include: Globs = None,
    exclude: Globs = None,
    batches: int = BATCHES,
    seed: int = 0,
    device: str | torch.device | None = None,
    distributed: bool = True,
    progress: Progress | None = None,
) -> ShrinkReport:
    """Remove attention heads, MLP neurons, halves of blocks and the channels of convolutions, in place.

    On any error the model is as it was. What goes is what the model's output on `data` depends on least, and what
    stays is fitted to make up for it. The layers get new, smaller parameters, so make optimizers afterwards. A mixture
    of experts loses the experts that `data` uses least, and nothing else, unless they are excluded.

    >>> model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
    >>> shrink(model, 0.5, torch.randn(512, 16).split(64)).kept, model[0].out_features
    (0.5, 32)

    :param model: The model to change. It must not be pruned or compressed yet.
    :param keep: The fraction of the weights to keep, which is shared out among the layers. Or a mapping from
        globs on the output layers of attentions and MLPs to the fraction of its heads or neurons that each keeps.
        Channels go by the first convolution that makes them.
    :param data: Batches of inputs, each a tensor, a tuple of arguments or a mapping of keyword arguments.
    :param method: The scorer's name.
    :param options: The scorer's options.
    :param include: Glob patterns on module names. Only layers that match, or lie within a match, are taken.
    :param exclude: Glob patterns for layers to leave alone. It wins over `include`.
    :param batches: How many batches to read. More keep more quality. Texts and pictures are made up if need be.
    :param seed: The seed for the choice of the batches.
    :param device: A device, such as "cuda" or "mps", to which one block at a time is moved for the work on `data`.
    :param distributed: Whether all ranks of a process group share the work. Each must then make this call.
    :param progress: A callback `progress(stage, done, total)`.
    :returns: A report with the fraction `kept`, the heads and neurons of the `parts`, and all `layers`.
    :raises ConfigError: If an argument or the data is wrong, or not enough of the model can be cut.
    :raises TensorError: If the model's output has no finite gradient.
    :raises PluginError: If the method is unknown, or its plugin fails.
    """
    given = {"keep": keep, "method": method, "options": options, "include": include, "exclude": exclude}
    step = build(Shrink, given | {"batches": batches, "seed": seed, "device": device})
    return step._run(model, data, StepContext(progress=progress or no_progress), ProcessGroup.current(distributed))


@attrs.frozen
class Shrink(Step):
    """Calls `shrink` with these arguments."""

    kind: ClassVar[str] = "shrink"
    needs: ClassVar[Collection[str]] = ("training_data",)
    replaces_layers: ClassVar[bool] = True
    keep: Keep = attrs.field(converter=read_keep, metadata={READ: read_keep})
    method: str = attrs.field(default="obs", kw_only=True)
    options: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True)
    include: tuple[str, ...] | None = globs_field()
    exclude: tuple[str, ...] | None = globs_field()
    batches: int = attrs.field(default=BATCHES, kw_only=True, validator=[ge(1), le(2**18)])
    seed: int = attrs.field(default=0, kw_only=True)
    device: str | None = device_field()

    def check(self, path: str) -> None:
        with located(path):
            require_device(self.device)
        with located(f"{path}.method"):
            spec = default_registry().get(Scorer, self.method)
        spec.read_options(self.options, f"{path}.options")

    def reads_data(self, has_data: bool) -> bool:
        if not has_data:
            raise ConfigError(f"shrink needs data: {GIVE_DATA}")
        return True

    def check_model(self, model: nn.Module) -> None:
        if plan_experts(model, self.keep, self.include, self.exclude) is None:
            reasons(model, self.include, self.exclude)

    def apply(self, model: nn.Module, context: StepContext) -> Report:
        return self._run(model, context.data, context, ProcessGroup.current())

    def dry_run(self, model: nn.Module, context: StepContext) -> Report | None:
        quick = attrs.evolve(self, method="activation", options=None, batches=1)
        return quick._run(model, context.data and context.data[:1], context, ProcessGroup())

    def _run(self, model: nn.Module, data: object, context: StepContext, group: ProcessGroup) -> ShrinkReport:
        with group.together():
            check_model(model)
            _scorer(self.method, self.options)
            if data is None:
                raise ConfigError("shrink needs data: pass an iterable of batches")
            self.check_model(model)
        inner = layers.unwrapped(model)
        with group.together(), working_on(self.device):
            if (experts := plan_experts(inner, self.keep, self.include, self.exclude)) is not None:
                return self._drop(inner, experts, data, group, context.progress)
            with plainly(inner):
                batches = prepare(inner, data, group, decoded=self.batches)
                plan = plan_parts(inner, batches.probe, self.include, self.exclude)
            self._chooser(plan)  # which raises before any work
            return self._cut(inner, self._survey(inner, plan, batches, context), context.progress)

    def _drop(
        self, model: nn.Module, plan: ExpertPlan, data: object, group: ProcessGroup, progress: Progress
    ) -> ShrinkReport:
        parameters = list(model.named_parameters())
        with plainly(model):
            kept, share = choose_experts(
                model, plan, prepare(model, data, group, decoded=self.batches), self.batches, progress
            )
        group.meet()
        commit([lambda: routers.keep_experts(model, {model.get_submodule(name): own for name, own in kept.items()})])
        retire(parameters, model, "shrink", frozen=False)
        form = f"{plan.kept} of {counted(plan.count, 'expert')}"
        action = "shrank" if plan.kept < plan.count else "kept"
        return ShrinkReport(
            method="use",
            kept=plan.weights(plan.kept) / plan.weights(plan.count),
            weights_before=plan.weights(plan.count),
            weights_after=plan.weights(plan.kept),
            parts=tuple(
                PartReport(name=f"{n}.down_proj", unit="expert", before=plan.count, after=plan.kept) for n in kept
            ),
            layers=(
                *(LayerReport(name=name, action=action, form=form) for name in kept),
                *(LayerReport(name=name, action="skipped", note=why) for name, why in plan.skipped.items()),
            ),
            notes=(
                f"The experts that stay had {share:.1%} of the routers' weight on the data.",
                "Each token still has as many experts, so the model is smaller and hardly faster.",
            ),
        )

    def _survey(self, model: nn.Module, plan: Plan, data: Data, context: StepContext) -> Survey:
        draw = self.batches, self.seed + context.seed
        with plainly(model):
            return survey_parts(
                model, plan, data, context.loss, _scorer(self.method, self.options), draw, context.progress
            )

    def _cut(self, model: nn.Module, survey: Survey, progress: Progress) -> ShrinkReport:
        group = survey.data.group
        parameters = list(model.named_parameters())
        widths = group.first(lambda: self._chooser(survey.plan)(survey.curves))
        with plainly(model):
            shrunk = Shrunk(model, survey, widths, progress)
        group.meet()
        commit(shrunk.changes())
        retire(parameters, model, "shrink", frozen=False)
        savers.guard()
        return _report(self.method, survey.plan, shrunk)

    def _chooser(self, plan: Plan) -> Callable[[list[Curve]], list[Width]]:
        if isinstance(self.keep, dict):
            return functools.partial(_named_widths, _wanted(self.keep, plan.everything))
        total = plan.weights_at({})
        least = plan.weights_at({part: part.widths()[0] for part in plan.everything})
        if least > self.keep * total:
            skips = [LayerReport(name=name, action="skipped", note=why) for name, why in plan.skipped.items()]
            why = "".join(f";{line[1:]}" for line in note_lines(skips)[:3])
            raise ConfigError(f"keep: {self.keep:g} is too little, since {least / total:.1%} cannot be cut{why}")
        return functools.partial(_within, plan, total * self.keep)


def _scorer(method: str, options: Mapping[str, Any] | None) -> Score:
    target = default_registry().get(Scorer, method).bind(options)

    def score(weight: Tensor, statistics: Statistics, size: int) -> Tensor:
        with blamed(f'the scorer "{method}"'):
            return target(weight, statistics, size)  # type: ignore[no-any-return]

    return score


def _within(plan: Plan, budget: float, curves: list[Curve]) -> list[Width]:
    """The costs of channels do not add up, as a weight has one on each side. So it seeks the sum that they may have."""
    costs = [torch.tensor([each.part.weights.at(width) for width in each.widths], device="cpu") for each in curves]

    def chosen(total: float) -> dict[Part | Channels, Width]:
        numbers = allocate(costs, [each.losses for each in curves], total)
        return {each.part: each.widths[number] for each, number in zip(curves, numbers, strict=True)}

    if not plan.channels:
        return list(chosen(budget - plan.others).values())
    if plan.weights_at({}) <= budget:
        return [each.part.width for each in curves]
    low, high = 0.0, float(sum(own.max() for own in costs))
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if plan.weights_at(chosen(middle)) <= budget else (low, middle)
    return list(chosen(low).values())


def _wanted(keep: dict[str, float], parts: list[Part | Channels]) -> dict[str, int]:
    """The count of units for each name. Of the globs that match one, that which matches the fewest decides."""
    covered = {glob: matches("keep", glob, [[part.name] for part in parts]) for glob in keep}
    found = {}
    for glob in sorted(keep, key=lambda glob: -len(covered[glob])):
        for part in (parts[k] for k in covered[glob]):
            counts = [width.units for width in part.widths()]
            if not keep[glob] and counts[0]:
                raise ConfigError(f"keep: {part.name} cannot be removed whole, since no residual sum goes around it")
            if part.is_fixed and 0 < keep[glob] < 1:
                raise ConfigError(f"keep: {part.name} can only stay or go whole: {part.is_fixed}")
            counts = [count for count in counts if bool(count) == bool(keep[glob])]
            found[part.name] = min(counts, key=lambda count: abs(count - keep[glob] * part.width.units))
    return found


def _named_widths(wanted: dict[str, int], curves: list[Curve]) -> list[Width]:
    def best(each: Curve) -> Width:
        count = wanted.get(each.part.name, each.part.width.units)
        return min(zip(each.losses.tolist(), each.widths, strict=True), key=lambda o: (o[1].units != count, o[0]))[1]

    return list(map(best, curves))


def _report(method: str, plan: Plan, shrunk: Shrunk) -> ShrinkReport:
    parts = [
        PartReport(name=part.name, unit=part.unit, before=part.width.units, after=width.units)
        for part, width in shrunk.widths.items()
    ]
    reports = {name: LayerReport(name=name, action="skipped", note=why) for name, why in plan.skipped.items()}
    for part, own in zip(shrunk.widths, parts, strict=True):
        action = "removed" if not own.after else "shrank" if own.after < own.before else "kept"
        note = f"it can only stay or go whole: {part.is_fixed}" if part.is_fixed and own.after else None
        for name in part.layers:
            unit = "input channel" if isinstance(part, Channels) and name in part.readers else own.unit
            form = f"{own.after} of {counted(own.before, unit)}"
            if isinstance(part, Channels) and (earlier := reports.get(name)) is not None:
                both = action if earlier.action == "kept" else earlier.action
                reports[name] = attrs.evolve(earlier, action=both, form=f"{earlier.form}, {form}")
            else:
                reports[name] = LayerReport(name=name, action=action, note=note or plan.fixed.get(name), form=form)
    before = plan.weights_at({})
    after = plan.weights_at(shrunk.widths)
    return ShrinkReport(
        method=method,
        kept=after / before,
        weights_before=before,
        weights_after=after,
        parts=tuple(parts),
        layers=tuple(reports.values()),
        notes=(*shrunk.notes, *_notes(shrunk)),
    )


def _notes(shrunk: Shrunk) -> Iterable[str]:
    blocks = {name: [m for m in block.modules() if is_layer(m)] for block, name in find_blocks(shrunk.model).items()}
    if empty := [name for name, own in blocks.items() if all(isinstance(layer, RemovedLinear) for layer in own)]:
        yield f"No weights are left in {some(empty)}."
    if shrunk.first_token:
        yield "The model reads only its first token, so its last layers compute only that one."
