"""The steps of a pipeline. Each holds a verb's arguments, under the same names in Python and in TOML."""

import abc
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

import attrs
from torch import nn

from sparseframe.errors import ConfigError, located, suggest
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import MaskAlgorithm, Pruner
from sparseframe.model.batch import Batch
from sparseframe.patterns import Pattern, Patterns, each_pattern, parse_pattern, parse_patterns
from sparseframe.quantized import Origin, Rewrite
from sparseframe.records import READ, build
from sparseframe.recovery.student import trainable_masks
from sparseframe.reports import Progress, Report
from sparseframe.selection import read_globs
from sparseframe.verbs import activations, compression, planning, pruning, quantization, recovery, sites
from sparseframe.verbs.algorithms import find_spec
from sparseframe.verbs.pruners import BoundPruner

_GIVE_DATA = "set data.calibration in the file, or pass data to run"


def _globs() -> Any:
    return attrs.field(default=None, kw_only=True, converter=read_globs, metadata={READ: read_globs})


@attrs.frozen(kw_only=True, eq=False)
class Context:
    """What a run gives a step. `teacher` is the model from before the steps, and `folder` is for saved progress."""

    data: list[Batch] | None
    evaluation: list[Batch] | None
    teacher: nn.Module | None
    folder: Path | None
    seed: int
    progress: Progress


class Step(abc.ABC):
    """One change to a model, which can be checked before any work starts."""

    kind: ClassVar[str]
    replaces_layers: ClassVar[bool] = False
    """Whether later steps meet other layers than `check_model` saw."""

    @abc.abstractmethod
    def check(self, path: str) -> None:
        """Raise the errors that can be known without a model. `path` is the step's place, such as "steps[0]"."""

    def reads_data(self, has_data: bool) -> bool:
        """Whether the step reads calibration data if there is any. Raises `ConfigError` if it cannot do without."""
        return False

    @abc.abstractmethod
    def check_model(self, model: nn.Module) -> None:
        """Raise the errors that the model's layers give away."""

    @abc.abstractmethod
    def apply(self, model: nn.Module, context: Context) -> Report:
        """Call the verb."""

    def rehearse(self, model: nn.Module, context: Context) -> Report | None:
        """Quickly give the layers the patterns and forms that `apply` would, though not its values."""
        return self.apply(model, attrs.evolve(context, data=context.data and context.data[:1], evaluation=None))

    def table(self) -> dict[str, Any]:
        """Its `[[steps]]` table, with the defaults."""
        return {"kind": self.kind, **attrs.asdict(self, recurse=False)}  # type: ignore[arg-type]


@attrs.frozen
class Prune(Step):
    """Calls `prune` with these arguments."""

    kind: ClassVar[str] = "prune"
    pattern: Patterns = attrs.field(converter=parse_patterns, metadata={READ: parse_patterns})
    method: str = "magnitude"
    algorithm: str | None = attrs.field(default=None, kw_only=True)
    scope: pruning.Scope = attrs.field(default="layer", kw_only=True)
    include: tuple[str, ...] | None = _globs()
    exclude: tuple[str, ...] | None = _globs()
    options: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True)
    algorithm_options: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True)

    def check(self, path: str) -> None:
        with located(f"{path}.method"):
            pruner = default_registry().get(Pruner, self.method)
        with located(f"{path}.algorithm"):
            algorithms = [find_spec(MaskAlgorithm, self.algorithm, pattern) for pattern in each_pattern(self.pattern)]
        pruner.read_options(self.options, f"{path}.options")
        for algorithm in algorithms:
            algorithm.read_options(self.algorithm_options, f"{path}.algorithm_options")
        with located(path):
            self._pruner()

    def reads_data(self, has_data: bool) -> bool:
        if not has_data:
            pruning.require_data(self._pruner(), self.scope, _GIVE_DATA)
        return pruning.uses_data(self._pruner(), self.scope)

    def check_model(self, model: nn.Module) -> None:
        planning.plan_layers(model, self.pattern, self.include, self.exclude)

    def apply(self, model: nn.Module, context: Context) -> Report:
        return pruning.prune(model, **attrs.asdict(self, recurse=False), data=context.data, progress=context.progress)

    def rehearse(self, model: nn.Module, context: Context) -> Report:
        scope: pruning.Scope = "global" if self.scope == "global" else "layer"
        quick = attrs.evolve(self, method="magnitude", options=None, scope=scope)
        return quick.apply(model, attrs.evolve(context, data=None))

    def table(self) -> dict[str, Any]:
        options = default_registry().get(Pruner, self.method).read_options(self.options)
        return super().table() | {"options": options or None}

    def _pruner(self) -> BoundPruner:
        names = self.method, self.algorithm, self.options, self.algorithm_options
        return next(iter(pruning.bind_pruners(self.pattern, self.scope, *names).values()))


@attrs.frozen(kw_only=True)
class Recover(Step):
    """Calls `recover` with these arguments. The teacher is the model as it was before the first step."""

    kind: ClassVar[str] = "recover"
    steps: int | None = None
    minutes: float | None = None
    reconstruction: float | None = None
    pace: float = 1.0
    seed: int = 0

    def check(self, path: str) -> None:
        build(recovery.Settings, attrs.asdict(self), path)

    def reads_data(self, has_data: bool) -> bool:
        if not has_data:
            raise ConfigError(f"recover needs data: {_GIVE_DATA}")
        return True

    def check_model(self, model: nn.Module) -> None:
        """The masks that it needs come from earlier steps."""

    def apply(self, model: nn.Module, context: Context) -> Report:
        given = attrs.asdict(context, recurse=False, filter=attrs.filters.exclude("evaluation", "seed"))
        return recovery.recover(model, **attrs.asdict(attrs.evolve(self, seed=self.seed + context.seed)), **given)

    def rehearse(self, model: nn.Module, context: Context) -> None:
        """It changes only values."""
        trainable_masks(model)


@attrs.frozen
class SparsifyActivations(Step):
    """Calls `sparsify_activations` with these arguments, and with the run's evaluation data."""

    kind: ClassVar[str] = "sparsify_activations"
    pattern: Pattern = attrs.field(converter=parse_pattern, metadata={READ: parse_pattern})
    strategy: str | None = None
    scope: activations.Scope = attrs.field(default="layer", kw_only=True)
    max_tokens: int | None = attrs.field(default=None, kw_only=True)
    include: tuple[str, ...] | None = _globs()
    exclude: tuple[str, ...] | None = _globs()
    options: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True)

    def check(self, path: str) -> None:
        with located(path):
            self._arguments()

    def reads_data(self, has_data: bool) -> bool:
        if not has_data:
            activations.require_data(*self._arguments(), self.scope, _GIVE_DATA)
        return True

    def check_model(self, model: nn.Module) -> None:
        sites.plan_sites(model, self.include, self.exclude)

    def apply(self, model: nn.Module, context: Context) -> Report:
        given: dict[str, Any] = {"data": context.data, "evaluation": context.evaluation, "progress": context.progress}
        return activations.sparsify_activations(model, **attrs.asdict(self, recurse=False) | given)

    def rehearse(self, model: nn.Module, context: Context) -> Report | None:
        return Step.rehearse(attrs.evolve(self, scope="layer"), model, context)

    def _arguments(self) -> tuple[Any, Any]:
        settings = {"strategy": self.strategy, "scope": self.scope, "max_tokens": self.max_tokens}
        return activations.read_arguments(self.pattern, self.options, **settings)


@attrs.frozen(kw_only=True)
class Compress(Step):
    """Calls `compress` with these arguments."""

    kind: ClassVar[str] = "compress"
    replaces_layers: ClassVar[bool] = True
    weights: Literal["bfloat16", "int8"] | None = None
    group_size: int | None = None
    activations: Literal["int8"] | None = None
    max_input_error: float = compression.MAX_INPUT_ERROR
    layout: str | None = None
    rows: tuple[int, ...] | None = attrs.field(
        default=None, converter=compression.read_rows, metadata={READ: compression.read_rows}
    )
    tune: bool = False
    include: tuple[str, ...] | None = _globs()
    exclude: tuple[str, ...] | None = _globs()

    def check(self, path: str) -> None:
        settings = {name: getattr(self, name) for name in attrs.fields_dict(compression.Settings)}
        compression.read_precision(settings, self.layout, path)

    def reads_data(self, has_data: bool) -> bool:
        return self.activations is not None

    def check_model(self, model: nn.Module) -> None:
        compression.plan_layers(model, self.include, self.exclude)

    def apply(self, model: nn.Module, context: Context) -> Report:
        arguments = attrs.asdict(self, recurse=False)
        return compression.compress(model, **arguments, data=context.data, progress=context.progress)

    def rehearse(self, model: nn.Module, context: Context) -> Report | None:
        return Step.rehearse(attrs.evolve(self, tune=False), model, context)


@attrs.frozen
class Quantize(Step):
    """Calls `quantize` with these arguments. Later steps get the model that it returns."""

    kind: ClassVar[str] = "quantize"
    replaces_layers: ClassVar[bool] = True
    rewrite: str = "embedding_bag"
    bits: int = 8
    include: tuple[str, ...] | None = _globs()
    exclude: tuple[str, ...] | None = _globs()
    options: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True)

    def check(self, path: str) -> None:
        with located(path):
            self._rewrite()

    def reads_data(self, has_data: bool) -> bool:
        if not has_data:
            quantization.require_data(self._rewrite(), _GIVE_DATA)
        return self._rewrite().needs_data

    def check_model(self, model: nn.Module) -> None:
        quantization.plan_weights(model, self._rewrite(), self.include, self.exclude)

    def apply(self, model: nn.Module, context: Context) -> Report:
        arguments = attrs.asdict(self, recurse=False)
        return quantization.quantize(model, **arguments, data=context.data, progress=context.progress)

    def table(self) -> dict[str, Any]:
        return super().table() | {"options": Origin.of(self.rewrite, self.bits, self.options).options or None}

    def _rewrite(self) -> Rewrite:
        return Origin.of(self.rewrite, self.bits, self.options).make()


_KINDS: dict[str, type[Step]] = {step.kind: step for step in (Prune, Recover, SparsifyActivations, Compress, Quantize)}


def read_step(table: Mapping[str, Any], path: str) -> Step:
    """The step that a `[[steps]]` table describes, checked."""
    kind = table.get("kind")
    if not isinstance(kind, str) or kind not in _KINDS:
        problem = "this key is required" if kind is None else f'there is no step "{kind}"'
        raise ConfigError(f"{path}.kind: {problem}. {suggest(str(kind or ''), _KINDS)}")
    step = build(_KINDS[kind], {key: value for key, value in table.items() if key != "kind"}, path)
    step.check(path)
    return step
