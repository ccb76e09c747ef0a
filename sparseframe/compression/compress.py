"""The function `compress`."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from numbers import Integral
from typing import Any, ClassVar, Literal

import attrs
import torch
from attrs.validators import ge, le
from torch import nn

from sparseframe.calibration.data import prepare
from sparseframe.compression.compensation import can_compensate, compensated_weights
from sparseframe.compression.convolutions import convolution_layer
from sparseframe.compression.low_precision import Rounding
from sparseframe.compression.outliers import input_errors
from sparseframe.compression.planning import Goal, Plan, as_layers, plan_layers
from sparseframe.compression.report import CompressReport, layer_report, memory_notes, recurrence_notes, speed_notes
from sparseframe.compression.sparse import sparse_layer
from sparseframe.compression.tuning import Tuner
from sparseframe.compression.tying import Tying
from sparseframe.errors import ConfigError, PatternError, blamed, located
from sparseframe.host.records import READ, build
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import LayerFormat, LayoutHandler
from sparseframe.layers.convolution.layer import is_convolution
from sparseframe.layers.fused.fusing import Fusion, plan_fusion
from sparseframe.layers.low_precision import choice as low_precision_choice
from sparseframe.layers.low_precision.linear import LowPrecisionLinear
from sparseframe.layers.precision import Precision, Weights
from sparseframe.layers.sparse.checked import find_layout
from sparseframe.model import layer_masks, paging
from sparseframe.model.commit import commit
from sparseframe.model.compressed import CompressedLayer, accepted, install
from sparseframe.model.process_group import ProcessGroup
from sparseframe.model.reports import LayerReport, Progress, Report, memory_bytes, no_progress, tracked
from sparseframe.model.retired import retire
from sparseframe.model.selection import Globs
from sparseframe.model.steps import Step, StepContext, arguments, globs_field

MAX_ROWS = 10**9
MAX_INPUT_ERROR = 0.1


@attrs.frozen(kw_only=True)
class Settings:
    """The arguments of `compress` about precision and speed."""

    weights: Weights | None = None
    group_size: int | None = None
    activations: Literal["int8"] | None = None
    max_input_error: float = attrs.field(default=MAX_INPUT_ERROR, validator=[ge(0), le(1)])
    compensate: bool = True
    tune: bool = False
    fuse: bool = True

    def __attrs_post_init__(self) -> None:
        self.precision()

    def precision(self) -> Precision | None:
        """None if the weights stay as they are."""
        if (self.weights, self.group_size, self.activations) == (None, None, None):
            return None
        return Precision(weights=self.weights, group_size=self.group_size, activations=self.activations)  # type: ignore[arg-type]


def compress(
    model: nn.Module,
    *,
    weights: Weights | None = None,
    group_size: int | None = None,
    activations: Literal["int8"] | None = None,
    data: Iterable[Any] | None = None,
    max_input_error: float = MAX_INPUT_ERROR,
    compensate: bool = True,
    layout: str | None = None,
    rows: int | Iterable[int] | None = None,
    tune: bool = False,
    fuse: bool = True,
    format: str | None = None,
    options: Mapping[str, Any] | None = None,
    include: Globs = None,
    exclude: Globs = None,
    progress: Progress | None = None,
) -> CompressReport:
    """Replace layers by smaller and faster ones, in place. On any error the model is as it was.

    By default, pruned linear layers become `SparseLinear`, and lose their dense weights and masks. The zeros may come
    from anywhere, not only from `prune`. A layer stays dense, with the reason in the report, if it would get slower.
    One with sparse inputs then becomes a layer that skips the weights of those zeros. Conv1d and Conv2d are compressed
    likewise.

    >>> import sparseframe as sf
    >>> model = nn.Sequential(nn.Linear(768, 768))
    >>> _ = sf.prune(model, "2:4")
    >>> compress(model).layers[0].layout
    'nm'
    >>> compress(model, weights="int8").layers[0].precision
    'int8 weights'

    :param model: The model to change.
    :param weights: The precision for the frozen weights of every linear layer and convolution, also dense ones.
    :param group_size: How many inputs share a scale. By default that is all of them in int8, and 32 in int4.
    :param activations: With "int8", each row of a layer's input is rounded too, and the matmul runs on integers.
    :param data: Batches of inputs: to round integer weights by, and to check what rounding the inputs does.
    :param max_input_error: The relative error in a layer's output on `data` above which it keeps float inputs.
    :param compensate: Whether, with `data`, later weights make up for the rounding of earlier ones.
    :param layout: A layout's name, such as "csr". Layers are then compressed whatever their speed.
    :param rows: The row counts to choose kernels for. A call's row count is the product of its input's leading sizes.
    :param tune: Whether to time the kernels on this machine. By default their speed is estimated.
    :param fuse: Whether to run the model's transformer blocks and convolutions in one kernel, where their calls allow
        it. Outputs at padded positions may then be zeros. With False, the model runs layer by layer, even if it was
        fused before.
    :param format: A layer format's name. That format then builds the layers, so leave out the arguments above.
    :param options: The layer format's options.
    :param include: Glob patterns on module names. Only layers that match, or lie within a match, are taken.
    :param exclude: Glob patterns for layers to leave alone. It wins over `include`.
    :param progress: A callback `progress(stage, done, total)`.
    :returns: A report with `bytes_before`, `bytes_after`, and what happened to each of the `layers` and `blocks`.
    :raises ConfigError: If the arguments or the data are wrong, or the selection holds no suitable layer.
    :raises TensorError: If a weight holds NaN, or cannot be rounded.
    :raises PluginError: If a name is unknown, or a plugin fails.
    """
    given = {"weights": weights, "group_size": group_size, "activations": activations, "tune": tune}
    precision = read_precision(
        given | {"max_input_error": max_input_error, "compensate": compensate, "fuse": fuse}, layout
    )
    counts = read_rows(rows)
    make = _builder(format, options, bool(precision or tune or counts or layout))
    if data is not None and activations is None and not (precision and precision.is_integer and compensate):
        raise ConfigError(
            'compress reads data only to compensate weights = "int8" or "int4", and to check activations = "int8"'
        )
    goal: Goal = (
        "format" if make else "low_precision" if precision else "kernels" if tune or counts or layout else "sparse"
    )
    full_layout = layout and default_registry().full_name(LayoutHandler, layout)
    rounding = Rounding(precision, full_layout, counts, None, None, max_input_error, {})
    parameters = list(model.named_parameters()) if isinstance(model, nn.Module) else []
    with as_layers(model):
        plan = plan_layers(model, include, exclude, goal)
        warnings = layer_masks.filled_masks_warning(model)
        rounding = _calibrated(rounding, model, plan, data, compensate, tune, progress or no_progress)

        def new_layer(layer: nn.Module) -> tuple[CompressedLayer, list[str]] | str:
            if make is not None:
                return make(layer)
            if is_convolution(layer):
                return convolution_layer(layer, rounding)
            if precision is not None or isinstance(layer, LowPrecisionLinear):
                return rounding.layer(layer)
            return sparse_layer(layer, layout, counts, rounding.tuner)

        report = _replace_layers(model, plan, new_layer, Tying(model, include, exclude), rounding, fuse, progress)
    retire(parameters, model, "compress", frozen=precision is not None)
    return attrs.evolve(report, notes=(*warnings, *report.notes))


def _calibrated(
    rounding: Rounding, model: nn.Module, plan: Plan, data: object, compensate: bool, tune: bool, progress: Progress
) -> Rounding:
    precision = rounding.precision
    chosen: dict[Any, str] = {candidate.module: candidate.name for candidate, reason in plan.items() if reason is None}
    if tune:
        rounding = attrs.evolve(rounding, tuner=Tuner(sum(layer.weight.numel() for layer in chosen)))
    if data is None or precision is None:
        return rounding
    batches = prepare(model, data, ProcessGroup())
    errors = input_errors(model, chosen, batches, progress) if precision.activations else None
    dense = [c for c, reason in plan.items() if reason is None and can_compensate(c.module, precision)]
    codes = compensated_weights(model, dense, precision, batches, progress) if compensate and dense else {}
    return attrs.evolve(rounding, errors=errors, compensated=codes)


def _replace_layers(
    model: nn.Module,
    plan: Plan,
    new_layer: Callable[[nn.Module], tuple[CompressedLayer, list[str]] | str],
    tying: Tying,
    rounding: Rounding,
    fuse: bool,
    progress: Progress | None,
) -> CompressReport:
    before = memory_bytes(model)
    notes = []
    reports = []
    replacements: dict[nn.Module, nn.Module] = {}
    for candidate in tracked(plan, "compress", progress):
        layer = candidate.module
        with located(candidate.name):
            result = plan[candidate] or new_layer(layer)
        if isinstance(result, str):
            reports.append(LayerReport(name=candidate.name, action="skipped", note=result))
            continue
        replacements[layer], remarks = result
        if paging.holds_paged(layer):
            result[0]._apply(lambda tensor: paging.paged(tensor.detach()))
        remarks += tying.add(layer, result[0])
        reports.append(layer_report(candidate, result[0], remarks, (rounding.errors or {}).get(layer)))

    fusion = plan_fusion(model, replacements) if fuse else Fusion()
    commit([lambda: install(model, replacements), tying.install, lambda: fusion.install(model)])
    if rounding.precision and rounding.precision.activations and rounding.errors is None and replacements:
        notes.append("There was no data, so no layer was checked for outliers in its inputs.")
    notes += fusion.notes
    notes += speed_notes(replacements.values(), rounding.rows)
    notes += recurrence_notes(model, replacements.values())
    notes += memory_notes(model, {candidate.module for candidate in plan})
    return CompressReport(
        layers=tuple(reports),
        blocks=fusion.reports,
        bytes_before=before,
        bytes_after=memory_bytes(model),
        notes=tuple(notes),
    )


def _builder(
    format: str | None, options: Mapping[str, Any] | None, has_settings: bool
) -> Callable[[nn.Module], tuple[CompressedLayer, list[str]] | str] | None:
    """For a named format, what makes a layer or else says why not."""
    if format is None:
        if options:
            raise ConfigError("options go to a layer format, so they need format")
        return None
    if has_settings:
        raise ConfigError("format decides the layers by itself, so leave out weights, layout, rows and tune")
    spec = default_registry().get(LayerFormat, format)
    target = spec.load()
    keywords = spec.read_options(options)

    def make(layer: nn.Module) -> tuple[CompressedLayer, list[str]] | str:
        try:
            with blamed(f'the layer format "{spec.name}"'), torch.inference_mode(False), torch.no_grad():
                return accepted(target.build(layer, **keywords), spec), []
        except PatternError as refusal:
            return str(refusal)

    return make


def read_precision(settings: dict[str, Any], layout: str | None, path: str = "") -> Precision | None:
    """Check `Settings`, and that the layout serves them. `path` is where they stand."""
    precision = build(Settings, settings, path).precision()
    if layout is not None:
        with located(f"{path}.layout") if path else nullcontext():
            find_layout(layout)
            if precision is not None:
                low_precision_choice.kernels(precision, layout)
    return precision


def read_rows(rows: object) -> tuple[int, ...] | None:
    """One row count, or several."""
    if rows is None:
        return None
    counts = tuple(rows) if isinstance(rows, Iterable) and getattr(rows, "ndim", 1) != 0 else (rows,)
    if not counts or not all(
        isinstance(c, Integral) and not isinstance(c, bool) and 1 <= int(c) <= MAX_ROWS for c in counts
    ):
        raise ConfigError(f"expected row counts from 1 to {MAX_ROWS:,}, found {rows!r:.80}")
    return tuple(map(int, counts))


@attrs.frozen(kw_only=True)
class Compress(Step):
    """Calls `compress` with these arguments."""

    kind: ClassVar[str] = "compress"
    replaces_layers: ClassVar[bool] = True
    weights: Weights | None = None
    group_size: int | None = None
    activations: Literal["int8"] | None = None
    max_input_error: float = MAX_INPUT_ERROR
    compensate: bool = True
    layout: str | None = None
    rows: tuple[int, ...] | None = attrs.field(default=None, converter=read_rows, metadata={READ: read_rows})
    tune: bool = False
    fuse: bool = True
    format: str | None = None
    options: Mapping[str, Any] | None = None
    include: tuple[str, ...] | None = globs_field()
    exclude: tuple[str, ...] | None = globs_field()

    def check(self, path: str) -> None:
        settings = {name: getattr(self, name) for name in attrs.fields_dict(Settings)}
        precision = read_precision(settings, self.layout, path)
        with located(path):
            _builder(self.format, self.options, bool(precision or self.tune or self.rows or self.layout))

    def reads_data(self, has_data: bool) -> bool:
        return self.activations is not None or (self.weights in ("int8", "int4") and self.compensate)

    def check_model(self, model: nn.Module) -> None:
        with as_layers(model):
            plan_layers(model, self.include, self.exclude, "sparse" if self.format is None else "format")

    def apply(self, model: nn.Module, context: StepContext) -> Report:
        return compress(model, **arguments(self), data=context.data, progress=context.progress)

    def dry_run(self, model: nn.Module, context: StepContext) -> Report | None:
        quick = attrs.evolve(self, tune=False, compensate=False)
        return Step.dry_run(quick, model, attrs.evolve(context, data=context.data if self.activations else None))
