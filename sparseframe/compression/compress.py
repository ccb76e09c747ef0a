"""The function `compress`."""

import functools
import statistics
from collections.abc import Iterable
from contextlib import nullcontext
from numbers import Integral
from typing import Any, ClassVar, Literal

import attrs
import torch
from attrs.validators import ge, le
from torch import Tensor, nn

from sparseframe.compression.low_precision import Rounding
from sparseframe.compression.outliers import input_errors
from sparseframe.compression.report import CompressReport, memory_notes, speed_notes
from sparseframe.compression.tuning import Tuner
from sparseframe.errors import ConfigError, TensorError, located
from sparseframe.host.records import READ, build
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import LayoutHandler
from sparseframe.layers.low_precision import choice as low_precision_choice
from sparseframe.layers.low_precision.linear import LowPrecisionLinear
from sparseframe.layers.precision import Precision
from sparseframe.layers.sparse import choice
from sparseframe.layers.sparse.checked import find_layout
from sparseframe.layers.sparse.linear import stand_in
from sparseframe.layers.sparse_inputs.linear import ColumnLinear
from sparseframe.model import input_filters, layer_masks, layers, sharding
from sparseframe.model.commit import commit
from sparseframe.model.compressed import CompressedLinear, install
from sparseframe.model.reports import LayerReport, Progress, Report, memory_bytes, no_progress, tracked
from sparseframe.model.retired import retire
from sparseframe.model.selection import Candidate, Globs, is_pruned, select, weight_problem
from sparseframe.model.steps import Step, StepContext, arguments, globs_field

MAX_ROWS = 10**9
MAX_INPUT_ERROR = 0.1

_TIMED_ROWS = (1, 16, 512)


@attrs.frozen(kw_only=True)
class Settings:
    """The arguments of `compress` about precision and timing."""

    weights: Literal["bfloat16", "int8"] | None = None
    group_size: int | None = None
    activations: Literal["int8"] | None = None
    max_input_error: float = attrs.field(default=MAX_INPUT_ERROR, validator=[ge(0), le(1)])
    tune: bool = False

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
    weights: Literal["bfloat16", "int8"] | None = None,
    group_size: int | None = None,
    activations: Literal["int8"] | None = None,
    data: Iterable[Any] | None = None,
    max_input_error: float = MAX_INPUT_ERROR,
    layout: str | None = None,
    rows: int | Iterable[int] | None = None,
    tune: bool = False,
    include: Globs = None,
    exclude: Globs = None,
    progress: Progress | None = None,
) -> CompressReport:
    """Replace pruned layers by `SparseLinear`, in place, and drop their dense weights and masks.

    A layer stays dense, with the reason in the report, if sparse would be slower at any row count (the matmul of the
    input's leading sizes), or at any of `rows` if they are given. Speeds are estimated, or with `tune`, timed on this
    machine. Naming a `layout` compresses whatever the speed. The zeros may come from anywhere, not only from `prune`.
    A layer with sparse inputs that would stay dense becomes one that skips their weights.

    With `weights`, every linear layer, dense ones and heads too, gets frozen weights of that dtype on the kernel that
    is fastest over `rows`. int8 has a scale for each output, or for each `group_size` of its inputs. `activations`
    rounds each row of the inputs as well, except where that errs by more than `max_input_error` on `data`.
    On any error the model is as it was.

    >>> import sparseframe as sf
    >>> model = nn.Sequential(nn.Linear(768, 768))
    >>> _ = sf.prune(model, "2:4")
    >>> compress(model).layers[0].layout
    'nm'
    >>> compress(model, weights="int8").layers[0].precision
    'int8 weights'
    """
    given = {"weights": weights, "group_size": group_size, "activations": activations, "tune": tune}
    precision = read_precision(given | {"max_input_error": max_input_error}, layout)
    counts, progress = read_rows(rows), progress or no_progress
    if data is not None and activations is None:
        raise ConfigError('compress reads data only to check activations = "int8"')
    candidates = plan_layers(
        model, include, exclude, narrow=precision is not None, rechosen=bool(tune or counts or layout)
    )
    before, (obstacles, tables) = memory_bytes(model), _ties(model, precision is not None)
    warned = layer_masks.filled_masks_warning(model)
    reasons = {c: c.left_out or _reason(c, obstacles, precision is not None) for c in candidates}
    chosen: dict[Any, str] = {c.module: c.name for c in candidates if reasons[c] is None}
    tuner = Tuner(sum(layer.weight.numel() for layer in chosen)) if tune else None
    rounding = Rounding(
        precision=precision,
        layout=layout and default_registry().full_name(LayoutHandler, layout),
        rows=counts,
        tuner=tuner,
        errors=None if data is None else input_errors(model, chosen, data, progress),
        max_error=max_input_error,
    )
    reports, replacements = [], dict[nn.Module, nn.Module]()
    for candidate in tracked(candidates, "compress", progress):
        layer, is_low_precision = (
            candidate.module,
            precision is not None or isinstance(candidate.module, LowPrecisionLinear),
        )
        with located(candidate.name):
            result = reasons[candidate] or (
                rounding.layer(layer) if is_low_precision else _new_layer(layer, layout, counts, tuner)
            )
        if isinstance(result, str):
            reports.append(LayerReport(name=candidate.name, action="skipped", note=result))
            continue
        replacements[layer], notes = result
        if layer in tables:
            notes.append(f"no longer tied to {tables[layer]}, which keeps its float table until quantize packs it")
        reports.append(_layer_report(candidate, result[0], notes, (rounding.errors or {}).get(layer)))
    parameters = list(model.named_parameters())
    commit([lambda: install(model, replacements)])
    retire(parameters, model, "compress", frozen=precision is not None)
    unchecked = ["There was no data, so no layer was checked for outliers in its inputs."]
    return CompressReport(
        layers=tuple(reports),
        bytes_before=before,
        bytes_after=memory_bytes(model),
        notes=(
            *warned,
            *(unchecked if activations and data is None and replacements else ()),
            *speed_notes(replacements.values(), counts),
            *memory_notes(model, {candidate.module for candidate in candidates}),
        ),
    )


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


def plan_layers(
    model: nn.Module, include: Globs, exclude: Globs, *, narrow: bool = False, rechosen: bool = False
) -> list[Candidate]:
    """The dense linear layers, and others with masks. Raises `ConfigError` if the selection has no linear layer.

    Compressed layers count if they are to become `narrow`, and low-precision ones if their kernels are `rechosen`.
    """
    candidates = select(model, include, exclude)
    again = CompressedLinear if narrow else LowPrecisionLinear if rechosen else ()
    if layers.is_linear(model) or isinstance(model, again):
        raise ConfigError(
            "a lone layer cannot be replaced in place: use SparseLinear.from_dense, or wrap it in a module"
        )
    if not any(
        not c.left_out and (layers.is_linear(c.module) or isinstance(c.module, CompressedLinear)) for c in candidates
    ):
        raise ConfigError("there is no layer to compress: the selection holds no nn.Linear or Conv1D")
    return [
        c
        for c in candidates
        if _is_linear(c) or isinstance(c.module, again) or (c.orientation is not None and c.slot.mask is not None)
    ]


def _ties(model: nn.Module, is_low_precision: bool) -> tuple[dict[nn.Module, str], dict[nn.Module, str]]:
    """The layers whose place in the model rules out a swap, and the heads that may part from their embedding."""
    obstacles, tables = dict[nn.Module, str](), dict[nn.Module, str]()
    for slots in layer_masks.sharers(model).values():
        for slot in slots:
            if slot.name == "weight" and (others := [other for other in slots if other != slot]):
                if is_low_precision and all(isinstance(other.module, nn.Embedding) for other in others):
                    tables[slot.module] = others[0].label
                else:
                    obstacles[slot.module] = f"its weight is tied to {others[0].label}"
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention):
            obstacles[module.out_proj] = "MultiheadAttention reads its weight directly"
    return obstacles, tables


def _is_linear(candidate: Candidate) -> bool:
    return layers.is_linear(candidate.module) and candidate.slot.name == "weight"


def _reason(candidate: Candidate, obstacles: dict[nn.Module, str], is_low_precision: bool) -> str | None:
    layer, hooked = candidate.module, "it has hooks, which a new layer would lose"
    if isinstance(layer, CompressedLinear):
        return hooked if input_filters.has_other_hooks(layer) else None
    if not _is_linear(candidate):
        return f"there is no sparse {type(layer).__name__}"
    if problem := weight_problem(candidate.slot):
        return problem
    if sharding.is_sharded(weight := candidate.slot.weight):
        return "its weight is sharded over several processes"
    if not is_low_precision and not input_filters.filters(layer) and not _is_pruned(weight):
        return "not pruned" if candidate.slot.mask is None else "its zeros have been filled in, or are too few"
    if weight.requires_grad and not is_low_precision and candidate.slot.mask is None and not weight.any():
        return "it is all zeros, and a sparse layer could never learn"
    if layer in obstacles:
        return obstacles[layer]
    if not layers.is_plain_linear(layer):
        return f"{type(layer).__name__} has a forward of its own"
    if input_filters.has_other_hooks(layer):
        return hooked
    if extra := sorted(set(layer.state_dict()) - {"weight", "bias"}):
        return f"it holds {extra[0]}, which a new layer would lose"
    return None


def _is_pruned(weight: Tensor) -> bool:
    return is_pruned(int(weight.count_nonzero()), weight.numel())


def _new_layer(
    layer: Any, layout: str | None, rows: tuple[int, ...] | None, tuner: Tuner | None
) -> tuple[CompressedLinear, list[str]] | str:
    weight, filters = layers.matrix(layer).detach(), input_filters.filters(layer)
    is_fast = weight.dtype in (torch.float32, torch.bfloat16) and weight.is_cpu
    reason = f"it is {weight.dtype} on {weight.device}, and the fast kernels take float32 or bfloat16 on the CPU"
    if count := int(weight.isnan().count_nonzero()):
        raise TensorError(f"its weight holds {count} NaN")
    channels = filters[-1].channels(weight.shape[1]) if filters else None
    if _is_pruned(weight) and (is_fast or layout is not None):
        read = weight if channels is None else weight.where(channels.to(weight.device), 0)
        packings = choice.packings(read.to_sparse(), layout, rows or choice.ANY_ROWS)
        if tuner is not None and layout is None:
            packings = _timed(layer, packings, rows or _TIMED_ROWS, tuner)
        packing, kept = choice.best(packings), 1 if channels is None else float(channels.float().mean())
        beats_columns = channels is None or kept * statistics.geometric_mean(packing.speedups.values()) > 1
        if layout is not None or (beats_columns and not packing.loses):
            return stand_in(layer, packing.packed, packing.layout), []
        reason = _slower(packing.speedups)
    if channels is not None or (filters and is_fast and weight.dtype == torch.float32):
        return ColumnLinear(layer, layer.weight, filters), []
    return (
        "not pruned, and only float32 kernels skip the zeros of inputs"
        if is_fast and not _is_pruned(weight)
        else reason
    )


def _timed(layer: Any, packings: list[choice.Packing], rows: tuple[int, ...], tuner: Tuner) -> list[choice.Packing]:
    makers: Any = {p.layout: functools.partial(stand_in, layer, p.packed, p.layout) for p in packings}
    weight = layers.matrix(layer).detach()
    seconds = tuner.seconds(weight, int(weight.count_nonzero()) / weight.numel(), makers | {"": lambda: layer}, rows)
    return [attrs.evolve(p, speedups={n: seconds[""][n] / seconds[p.layout][n] for n in rows}) for p in packings]


def _slower(ratios: dict[int, float]) -> str:
    worst, best = min(ratios, key=ratios.__getitem__), max(ratios, key=ratios.__getitem__)
    reason = f"sparse would be slower, about {ratios[worst]:.1f} times dense speed at rows={worst}"
    return reason + (
        f" (and {ratios[best]:.1f} at rows={best}: set rows to choose for that)" if ratios[best] > 1.1 else ""
    )


def _layer_report(candidate: Candidate, layer: CompressedLinear, notes: list[str], error: float | None) -> LayerReport:
    return LayerReport(
        name=candidate.name,
        action="compressed",
        note="; ".join(notes) or None,
        sparsity=1 - int(layer.values.count_nonzero()) / (layer.in_features * layer.out_features),
        layout=layer.layout,
        precision=str(layer.precision) if isinstance(layer, LowPrecisionLinear) else None,
        bytes_before=memory_bytes(candidate.module),
        bytes_after=memory_bytes(layer),
        error=error,
    )


@attrs.frozen(kw_only=True)
class Compress(Step):
    """Calls `compress` with these arguments."""

    kind: ClassVar[str] = "compress"
    replaces_layers: ClassVar[bool] = True
    weights: Literal["bfloat16", "int8"] | None = None
    group_size: int | None = None
    activations: Literal["int8"] | None = None
    max_input_error: float = MAX_INPUT_ERROR
    layout: str | None = None
    rows: tuple[int, ...] | None = attrs.field(default=None, converter=read_rows, metadata={READ: read_rows})
    tune: bool = False
    include: tuple[str, ...] | None = globs_field()
    exclude: tuple[str, ...] | None = globs_field()

    def check(self, path: str) -> None:
        settings = {name: getattr(self, name) for name in attrs.fields_dict(Settings)}
        read_precision(settings, self.layout, path)

    def reads_data(self, has_data: bool) -> bool:
        return self.activations is not None

    def check_model(self, model: nn.Module) -> None:
        plan_layers(model, self.include, self.exclude)

    def apply(self, model: nn.Module, context: StepContext) -> Report:
        return compress(model, **arguments(self), data=context.data, progress=context.progress)

    def dry_run(self, model: nn.Module, context: StepContext) -> Report | None:
        return Step.dry_run(attrs.evolve(self, tune=False), model, context)
