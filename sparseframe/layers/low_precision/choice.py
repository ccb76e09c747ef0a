"""The kernels that can run a low-precision weight on this machine, with their estimated times."""

import functools
import statistics
import warnings
from collections.abc import Sequence
from contextlib import suppress

import attrs
from torch import Tensor

from sparseframe.errors import ConfigError, PatternError, PluginError, PluginWarning, blamed, some
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import LayoutHandler
from sparseframe.layers.encoding import entries_of
from sparseframe.layers.low_precision import probes
from sparseframe.layers.low_precision.prepared import Form, Prepared, own_kernels
from sparseframe.layers.low_precision.strips.layouts import ColumnLayout, PickedLayout
from sparseframe.layers.low_precision.strips.sizes import SKIPPING_ROWS
from sparseframe.layers.precision import Precision, round_weight
from sparseframe.layers.sparse.checked import find_layout
from sparseframe.layers.sparse.layout import NarrowLayout
from sparseframe.model.selection import is_pruned

# Low-precision weights alone gain only at a few rows, where memory is the limit. Integer matmuls gain at many.
_USUAL_ROWS = (1, 4, 512)
_USUAL_INTEGER_ROWS = (8, 512)
_ROUNDING_CALL = 25_000  # cycles, and then one for each input
_WORTH_A_PROBE = 3  # times the best estimate; the dense kernel always is, since AMX is faster than any estimate
_CLEAR_GAIN = 1.2  # by which probes overrule the estimates; less may be noise
_DENSEST = 0.8  # beyond which no sparse kernel is asked


@attrs.frozen(eq=False)
class RoundedWeight:
    """A weight after rounding, and what the user asked of its kernel. This is all that a checkpoint keeps.

    `codes` is the matrix, dense or COO. Rounding makes zeros too, so it cannot tell whether it `was_pruned`.
    """

    codes: Tensor
    scales: Tensor
    precision: Precision
    was_pruned: bool
    layout: str | None = None
    rows: tuple[int, ...] | None = None

    @classmethod
    def of(cls, matrix: Tensor, precision: Precision, importance: Tensor | None = None) -> "RoundedWeight":
        codes, scales = round_weight(matrix, precision, importance)
        return cls(codes, scales, precision, is_pruned(matrix))

    def row_counts(self) -> tuple[int, ...]:
        """Those that its kernel is chosen for."""
        return self.rows or (_USUAL_INTEGER_ROWS if self.precision.activations else _USUAL_ROWS)

    def count(self) -> int:
        """That of the non-zeros."""
        return int((self.codes.values() if self.codes.is_sparse else self.codes).count_nonzero())


@attrs.frozen(kw_only=True, eq=False)
class Option:
    """A kernel of some `layout`, or one of the host's own. It has estimated `cycles` for each row count."""

    layout: str | None
    kernel: NarrowLayout
    codes: Tensor
    cycles: Sequence[float]

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.cycles)

    @property
    def is_sparse(self) -> bool:
        return self.layout is not None or isinstance(self.kernel, PickedLayout)

    @property
    def name(self) -> str:
        return f"{self.layout} {self.kernel.name}"

    def packed(self, scales: Tensor) -> tuple[Form, list[Tensor]]:
        with blamed(f'the layout "{self.layout}"'):
            packed = self.kernel.pack(self.codes)
        about = {"shape": packed.shape, "precision": self.kernel.precision, "indices": tuple(packed.indices)}
        form = Form(layout=self.layout, kernel=self.kernel.name, **about)  # type: ignore[arg-type]
        return form, [packed.values, scales, *packed.indices.values()]


def options(weight: RoundedWeight, input_sparsity: float = 0) -> list[Option]:
    """The fastest first. A layout that the user has named leaves only its own kernels."""
    rows = weight.row_counts()
    codes = weight.codes
    found = []
    refusals = []
    is_sparse = weight.was_pruned and weight.count() <= _DENSEST * codes.shape.numel()
    if weight.layout is not None or (is_sparse and weight.precision.weights != "int4"):
        entries = entries_of(codes)
        for layout, kernel in kernels(weight.precision, weight.layout):
            try:
                found.append(_option(layout, kernel, entries, rows))
            except PatternError as error:
                refusals.append(error)
    if weight.layout is None:
        found += _own_options(weight, is_sparse, input_sparsity)
    if not found:
        raise refusals[0]
    found.sort(key=lambda option: option.mean)
    near = [option for option in found if option.layout is None or option.mean < _WORTH_A_PROBE * found[0].mean]
    if len(near) < 2 or not probes.can_probe(codes):
        return found
    kind = probes.kind_of(codes.shape, weight.count())
    near.sort(key=lambda option: _probed(option, weight, kind) * (1 if option is found[0] else _CLEAR_GAIN))
    return list(dict.fromkeys(near + found))


def kernels(precision: Precision, layout: str | None) -> list[tuple[str, NarrowLayout]]:
    """Those of one layout, or of all. Raises `ConfigError` if that one has none."""
    if precision.weights == "int4":  # a plugin may take all that is not int8 for bfloat16
        raise ConfigError(f'int4 weights have kernels of their own, also for 2:4; leave out the layout "{layout}"')
    registry = default_registry()
    found = []
    for name in registry.offers(LayoutHandler) if layout is None else [registry.full_name(LayoutHandler, layout)]:
        try:
            with blamed(f'the layout "{name}"'):
                found += [(name, kernel) for kernel in find_layout(name).narrow(precision)]
        except PluginError as error:
            if layout is not None:
                raise
            warnings.warn(str(error), PluginWarning, stacklevel=1)
    if layout is not None and not found:
        others = some(dict.fromkeys(name.rpartition(":")[2] for name, _ in kernels(precision, None)))
        raise ConfigError(f'the layout "{layout}" has no kernel for {precision}; leave it out, or take one of {others}')
    return found


def _own_options(weight: RoundedWeight, is_sparse: bool, input_sparsity: float) -> list[Option]:
    dense, *others = own_kernels(weight.precision)
    rows = weight.row_counts()
    found = []
    for kernel in others:
        if isinstance(kernel, ColumnLayout) and min(weight.rows or [1]) <= SKIPPING_ROWS:
            dense = kernel if kernel.pays(len(weight.codes), input_sparsity) else dense
        elif isinstance(kernel, PickedLayout) and is_sparse:
            with suppress(PatternError):
                found.append(_option(None, kernel, weight.codes, rows))
    return [_option(None, dense, weight.codes, rows), *found]


def _option(layout: str | None, kernel: NarrowLayout, codes: Tensor, rows: Sequence[int]) -> Option:
    with blamed(f'the layout "{layout}"'):
        cycles = kernel.estimate(codes, rows)
    if kernel.precision.activations and not kernel.rounds_inputs:
        cycles = [own + _ROUNDING_CALL + count * codes.shape[1] for own, count in zip(cycles, rows, strict=True)]
    return Option(layout=layout, kernel=kernel, codes=codes, cycles=cycles)


def _probed(option: Option, weight: RoundedWeight, kind: object) -> float:
    """The mean of its estimates, each times what such an estimate was worth. Only its ratio to another's counts."""

    def worth(rows: int) -> float:
        sample = probes.sample_of(entries_of(weight.codes))
        own = _option(option.layout, option.kernel, sample, [rows])
        outputs, groups = weight.precision.scales_shape((sample.shape[0], sample.shape[1]))
        form, tensors = own.packed(weight.scales[:outputs, :groups].contiguous())
        return probes.seconds(Prepared(form, tensors), rows) / own.cycles[0]

    def factor(rows: int) -> float:
        key = option.name, weight.precision, kind, rows
        return probes.remembered(key, functools.partial(worth, rows))

    pairs = zip(option.cycles, weight.row_counts(), strict=True)
    return statistics.geometric_mean(
        own * (factor(probes.probed_rows(rows)) if rows >= probes.FEWEST_ROWS else 1) for own, rows in pairs
    )
