"""The function `prune`."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal, get_args

import attrs
import torch
from torch import nn

from sparseframe.calibration.augmentation import Augmenter
from sparseframe.calibration.batch_norm import NormStatistics, batch_norms
from sparseframe.calibration.blocks import plainly
from sparseframe.calibration.data import MAX_BATCHES, Data, prepare
from sparseframe.calibration.devices import device_field, read_device, require_device, working_on
from sparseframe.calibration.fisher import Objective
from sparseframe.errors import ConfigError, PatternError, TensorError, located, some, suggest
from sparseframe.host.patterns import NM, Pattern, PatternLike, Patterns, Unstructured, each_pattern, parse_patterns
from sparseframe.host.records import READ, read_switch
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import MaskAlgorithm, Pruner
from sparseframe.host.text import counted, format_bytes
from sparseframe.model import layer_masks, sharding
from sparseframe.model.commit import commit
from sparseframe.model.compressed import model_sparsity
from sparseframe.model.experts import one_by_one
from sparseframe.model.layers import unwrapped
from sparseframe.model.offload import Undo
from sparseframe.model.process_group import ProcessGroup
from sparseframe.model.reports import LayerReport, Progress, Report, memory_bytes, no_progress, note_lines
from sparseframe.model.selection import Globs, read_globs
from sparseframe.model.steps import GIVE_DATA, Loss, Step, StepContext, globs_field
from sparseframe.pruning.masks.algorithms import find_spec
from sparseframe.pruning.weights.aiming import aim_for
from sparseframe.pruning.weights.changes import change_for, correct_norms, keeps_more, layer_report
from sparseframe.pruning.weights.planning import Plan, Rule, plan_layers
from sparseframe.pruning.weights.pruners import BoundPruner
from sparseframe.pruning.weights.sensitivity import sensitive_sparsities
from sparseframe.pruning.weights.solving import UNREACHED, solve
from sparseframe.pruning.weights.threshold import global_sparsities

Scope = Literal["layer", "global", "sensitivity"]
ObjectiveName = Literal["layer", "model"]

_NAMED_PATTERNS = 4
_OWN_DRAW = 1000  # on the seed, so that it reads other batches than a shrink before it


@attrs.frozen(kw_only=True, repr=False)
class PruneReport(Report):
    """`sparsity` is the sparsity in the pruned weights, and `model_sparsity` in all of the model's parameters."""

    kind: ClassVar[str] = "prune"
    pattern: str
    method: str
    scope: str = "layer"
    layers: tuple[LayerReport, ...]
    sparsity: float
    model_sparsity: float
    model_bytes: int
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return (
            f"{self.summary()}\nMasking alone is neither smaller nor faster: the model takes "
            f"{format_bytes(self.model_bytes)} in memory with its masks. compress is what makes it so."
        )

    def summary(self) -> str:
        """What was pruned, and what was not."""
        count = sum(layer.action == "pruned" for layer in self.layers)
        scopes = {"global": ", with one threshold", "sensitivity": ", shared by sensitivity"}
        method = self.method + scopes.get(self.scope, "")
        patterns = self.pattern.split(" and ")
        pattern = self.pattern if len(patterns) <= _NAMED_PATTERNS else counted(len(patterns), "pattern")
        return "\n".join([
            f"Pruned {counted(count, 'layer')} to {pattern} by {method}: {self.sparsity:.1%} zeros in them, "
            f"{self.model_sparsity:.1%} in the whole model.",
            *note_lines(self.layers),
            *(f"  {note}" for note in self.notes),
        ])  # fmt: skip


def prune(
    model: nn.Module,
    pattern: PatternLike | Mapping[str, PatternLike],
    method: str = "magnitude",
    data: Iterable[Any] | None = None,
    *,
    algorithm: str | None = None,
    scope: Scope = "layer",
    objective: ObjectiveName | None = None,
    batches: int | None = None,
    batch_norm: bool | None = None,
    include: Globs = None,
    exclude: Globs = None,
    options: Mapping[str, Any] | None = None,
    algorithm_options: Mapping[str, Any] | None = None,
    device: str | torch.device | None = None,
    distributed: bool = True,
    progress: Progress | None = None,
) -> PruneReport:
    """Set weights to zero, in place, and give each pruned layer a mask. On any error the model is as it was.

    It works on linear, convolutional, attention and recurrent layers, and on experts. Output heads, and weights that
    are tied to a layer that is not pruned, are pruned only if `include` names them.

    >>> model = nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 4))
    >>> prune(model, "2:4", exclude=["2"]).sparsity
    0.5
    >>> [layer.sparsity for layer in prune(model, {"*": "2:4", "2": 0.75}).layers]
    [0.5, 0.75]

    :param model: The model to change.
    :param pattern: "N:M", a sparsity, or blocks, such as "75% in 4x4 blocks"; or a mapping from globs to those.
    :param method: The pruner's name. "wanda", "sparsegpt" and "admm" need `data`.
    :param data: Batches of inputs, each a tensor, a tuple of arguments or a mapping of keyword arguments.
    :param algorithm: The mask algorithm's name. The default depends on the pattern.
    :param scope: With "layer", each layer gets the sparsity. With "global", one threshold reaches it over all layers.
        With "sensitivity", it is spent where it harms the output on `data` least.
    :param objective: With "layer", each layer is to keep its own output on `data`. With "model", the default of
        "admm", layers and their biases are fitted for the model's output, which takes longer and keeps more.
    :param batches: How many batches to draw from `data`. Texts and pictures are made up if there are too few. By
        default it reads all, and no others.
    :param batch_norm: Whether to correct the running statistics of batch norms on `data`, whatever the method. By
        default it does if there is data.
    :param include: Glob patterns on module names. Only layers that match, or lie within a match, are taken.
    :param exclude: Glob patterns for layers to leave alone. It wins over `include`.
    :param options: The pruner's options.
    :param algorithm_options: The mask algorithm's options.
    :param device: A device, such as "cuda" or "mps", to which one block at a time is moved for the work on `data`.
    :param distributed: Whether all ranks of a process group share the work. Each must then make this call.
    :param progress: A callback `progress(stage, done, total)`.
    :returns: A report with the `sparsity` of the pruned weights, the `model_sparsity`, and what happened to each of the
        `layers`.
    :raises ConfigError: If an argument or the data is wrong, or no layer can be pruned.
    :raises TensorError: If a weight, or its input on the data, is not finite.
    :raises PluginError: If a name is unknown, or a plugin fails.
    """
    given: dict[str, Any] = {"algorithm": algorithm, "scope": scope, "objective": objective, "options": options}
    step = Prune(
        pattern,
        method,
        **given,
        batches=batches,
        batch_norm=batch_norm,
        include=read_globs(include),
        exclude=read_globs(exclude),
        algorithm_options=algorithm_options,
        device=read_device(device),
    )
    return step._run(model, data, StepContext(progress=progress or no_progress), distributed)


def carry_out(
    model: nn.Module,
    plan: Plan,
    pruners: dict[Pattern, BoundPruner],
    scope: Scope,
    progress: Progress,
    data: Data | None = None,
    objective: str = "layer",
    loss: Loss | None = None,
    norms: NormStatistics | None = None,
) -> PruneReport:
    """Prune each layer of the plan by its rule. A task's `loss` may name the part of the output that counts.

    With `norms`, the batch norms are corrected.
    """
    sharers = layer_masks.sharers(model)
    firsts = {id(c.slot.weight): (c, rule) for c, rule in reversed(plan.items()) if isinstance(rule, Rule)}
    chosen = dict(reversed(firsts.values()))
    for candidate in chosen:
        if count := sharding.count_nonzero(candidate.slot.weight.isnan()):
            raise TensorError(f"{candidate.name or 'the model'}: its weight holds {count} NaN, which cannot be ranked")

    notes: list[str] = []
    with torch.inference_mode(False), torch.no_grad(), Undo() as undo:
        if scope == "sensitivity" and data is not None:
            targets = sensitive_sparsities(unwrapped(model), chosen, pruners, data, progress, notes)
        else:
            targets = (
                global_sparsities(chosen, pruners) if scope == "global" else {c: r.pattern for c, r in chosen.items()}
            )
        jobs = {candidate: (pruners[chosen[candidate].pattern], target) for candidate, target in targets.items()}
        given = data if next(iter(pruners.values())).needs != "nothing" and scope != "global" else None
        aim = aim_for(unwrapped(model), jobs, given, loss, progress, notes) if given and objective == "model" else None
        solutions = (
            solve(unwrapped(model), jobs, given, "prune", progress, notes, in_turn=True, aim=aim) if jobs else ()
        )
        changes = {id(c.slot.weight): change_for(unwrapped(model), c, each, sharers, undo) for c, each in solutions}
        if norms is not None:
            notes += correct_norms(unwrapped(model), norms, changes.values(), aim, undo)
        if data is not None:
            data.group.meet()  # so that no rank keeps what another takes back
    if not changes:
        raise ConfigError(f"there is no layer to prune: {some(c.name or 'the model' for c in chosen)}: {UNREACHED}")
    loosened = {slot for change in changes.values() for slot in change.slots if keeps_more(change.mask, slot.mask)}
    commit([change.apply for change in changes.values()])

    weights = [c.slot.weight for c in chosen if id(c.slot.weight) in changes]
    zeros = {id(weight): weight.numel() - sharding.count_nonzero(weight) for weight in weights}
    return PruneReport(
        pattern=" and ".join(map(str, dict.fromkeys(rule.pattern for rule in chosen.values()))),
        method=next(iter(pruners.values())).method,
        scope=scope,
        layers=tuple(layer_report(c, v, zeros, sharers, changes, c.slot in loosened) for c, v in plan.items()),
        sparsity=sum(zeros.values()) / sum(weight.numel() for weight in weights),
        model_sparsity=model_sparsity(model),
        model_bytes=memory_bytes(model),
        notes=tuple(notes),
    )


def bind_pruners(
    patterns: Patterns,
    scope: str,
    method: str,
    algorithm: str | None,
    options: Mapping[str, Any] | None,
    algorithm_options: Mapping[str, Any] | None,
) -> dict[Pattern, BoundPruner]:
    """Resolve the names and options for each pattern. Raises every error that can be known without a model."""
    if scope not in get_args(Scope):
        raise ConfigError(f"scope: {scope!r:.80} is not allowed. {suggest(str(scope), get_args(Scope))}")
    for pattern in each_pattern(patterns):
        if scope == "global" and not isinstance(pattern, Unstructured):
            raise PatternError(f"a global threshold takes a sparsity, such as 0.9, not {pattern}")
        if scope == "sensitivity" and isinstance(pattern, NM):
            raise PatternError(f"sensitivity shares out zeros or blocks, and {pattern} is the same in every layer")
    pruners = {p: BoundPruner(p, method, algorithm, options, algorithm_options) for p in each_pattern(patterns)}
    if scope == "global" and next(iter(pruners.values())).needs_data:
        raise ConfigError(f'the scores of "{method}" cannot be compared between layers; use scope "sensitivity"')
    return pruners


def uses_data(pruner: BoundPruner, scope: str) -> bool:
    """Whether data is read if there is any."""
    return scope == "sensitivity" or (scope == "layer" and pruner.needs != "nothing")


def require_data(pruner: BoundPruner, scope: str, advice: str) -> None:
    """Raise `ConfigError` unless the work can be done without data."""
    if pruner.needs_data or scope == "sensitivity":
        who = f'the pruner "{pruner.method}"' if pruner.needs_data else 'scope "sensitivity"'
        raise ConfigError(f"{who} needs calibration data: {advice}")


@attrs.frozen
class Prune(Step):
    """Calls `prune` with these arguments."""

    kind: ClassVar[str] = "prune"
    prunes: ClassVar[bool] = True
    pattern: Patterns = attrs.field(converter=parse_patterns, metadata={READ: parse_patterns})
    method: str = "magnitude"
    algorithm: str | None = attrs.field(default=None, kw_only=True)
    scope: Scope = attrs.field(default="layer", kw_only=True)
    objective: ObjectiveName | None = attrs.field(default=None, kw_only=True)
    batches: int | None = attrs.field(default=None, kw_only=True)
    batch_norm: bool | None = attrs.field(default=None, kw_only=True)
    include: tuple[str, ...] | None = globs_field()
    exclude: tuple[str, ...] | None = globs_field()
    options: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True)
    algorithm_options: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True)
    device: str | None = device_field()

    def check(self, path: str) -> None:
        with located(path):
            require_device(self.device)
        with located(f"{path}.method"):
            pruner = default_registry().get(Pruner, self.method)
        with located(f"{path}.algorithm"):
            algorithms = [find_spec(MaskAlgorithm, self.algorithm, pattern) for pattern in each_pattern(self.pattern)]
        pruner.read_options(self.options, f"{path}.options")
        for algorithm in algorithms:
            algorithm.read_options(self.algorithm_options, f"{path}.algorithm_options")
        with located(path):
            self._objective(self._pruner())

    def reads_data(self, has_data: bool) -> bool:
        if not has_data:
            self._require_data(GIVE_DATA)
        return uses_data(self._pruner(), self.scope) or bool(self.batch_norm)

    def check_model(self, model: nn.Module) -> None:
        with one_by_one(model):
            plan_layers(model, self.pattern, self.include, self.exclude)

    def apply(self, model: nn.Module, context: StepContext) -> Report:
        return self._run(model, context.data, context, True)

    def dry_run(self, model: nn.Module, context: StepContext) -> Report:
        scope: Scope = "global" if self.scope == "global" else "layer"
        quick = attrs.evolve(self, method="magnitude", options=None, scope=scope, objective=None, batch_norm=None)
        return quick.apply(model, attrs.evolve(context, data=None))

    def table(self) -> dict[str, Any]:
        options = default_registry().get(Pruner, self.method).read_options(self.options)
        return super().table() | {"options": options or None}

    def _reads_training_data(self) -> bool:
        return self.batches is not None

    def _run(self, model: nn.Module, data: object, context: StepContext, distributed: bool) -> PruneReport:
        with one_by_one(model), working_on(self.device):
            return self._prune(model, data, context, distributed)

    def _prune(self, model: nn.Module, data: object, context: StepContext, distributed: bool) -> PruneReport:
        progress = context.progress
        pruners = self._pruners()
        pruner = next(iter(pruners.values()))
        objective = self._objective(pruner)
        may_correct = self.batch_norm is None or read_switch(self.batch_norm, "batch_norm")
        has_norms = may_correct and isinstance(model, nn.Module) and bool(batch_norms(model))
        if data is None or not (has_norms or uses_data(pruner, self.scope)):
            plan = plan_layers(model, self.pattern, self.include, self.exclude)
            if data is None:
                self._require_data("pass data, an iterable of batches")
            report = carry_out(model, plan, pruners, self.scope, progress)
            unread = f'The data was not read, since "{self.method}" needs none; "admm" uses it.'
            stale = "Its batch norms keep the dense model's statistics; with data, batch_norm corrects them."
            return attrs.evolve(report, notes=(*report.notes, *[unread] * (data is not None), *[stale] * has_norms))
        group = ProcessGroup.current(distributed)
        with group.together():
            plan = plan_layers(model, self.pattern, self.include, self.exclude)
            with plainly(model):
                batches = self._drawn(unwrapped(model), data, context, group)
                norms = NormStatistics(unwrapped(model), batches, progress) if has_norms else None
                return carry_out(model, plan, pruners, self.scope, progress, batches, objective, context.loss, norms)

    def _require_data(self, advice: str) -> None:
        require_data(self._pruner(), self.scope, advice)
        if self.batch_norm:
            raise ConfigError(f"batch_norm needs calibration data: {advice}")

    def _drawn(self, model: nn.Module, data: object, context: StepContext, group: ProcessGroup) -> Data:
        found = prepare(model, data, group, decoded=self.batches)
        if self.batches is None:
            return found
        is_sure = Objective.of(model, found, context.loss).temperature > 1
        return Augmenter(model, found).drawn(found, self.batches, context.seed + _OWN_DRAW, is_sure=is_sure)

    def _objective(self, pruner: BoundPruner) -> str:
        if self.batches is not None and not (type(self.batches) is int and 1 <= self.batches <= MAX_BATCHES):
            raise ConfigError(f"batches: expected a whole number from 1 to {MAX_BATCHES:,}, found {self.batches!r:.40}")
        names = get_args(ObjectiveName)
        if self.objective not in (None, *names):
            raise ConfigError(
                f"objective: {self.objective!r:.80} is not allowed. {suggest(str(self.objective), names)}"
            )
        if self.objective == "model" and not pruner.needs_data:
            raise ConfigError(
                f'objective "model" goes with a pruner that needs data, such as "admm", not "{self.method}"'
            )
        return self.objective or pruner.objective

    def _pruner(self) -> BoundPruner:
        return next(iter(self._pruners().values()))

    def _pruners(self) -> dict[Pattern, BoundPruner]:
        names = self.method, self.algorithm, self.options, self.algorithm_options
        return bind_pruners(self.pattern, self.scope, *names)
