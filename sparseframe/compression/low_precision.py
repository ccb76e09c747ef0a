"""The part of `compress` that makes layers of a low precision."""

import functools
import statistics
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import nn

from sparseframe.compression.tuning import Tuner
from sparseframe.layers.linear import any_matrix
from sparseframe.layers.low_precision import choice
from sparseframe.layers.low_precision.linear import LowPrecisionLinear, input_sparsity, low_precision_stand_in
from sparseframe.layers.low_precision.strips.layouts import ColumnLayout
from sparseframe.layers.precision import Precision
from sparseframe.model.compressed import all_filters
from sparseframe.model.selection import is_pruned


@attrs.frozen(eq=False)
class Rounding:
    """`errors` has what rounded inputs do to each layer's output, if there was data to tell.

    The weights in `compensated` have been rounded already, and are used up.
    """

    precision: Precision | None
    layout: str | None
    rows: tuple[int, ...] | None
    tuner: Tuner | None
    errors: Mapping[nn.Module, float] | None
    max_error: float
    compensated: dict[nn.Module, choice.RoundedWeight]

    def layer(self, linear: Any) -> tuple[LowPrecisionLinear, list[str]] | str:
        """The new layer and notes on it, or else why there is none. A rounded one only gets a new kernel."""
        notes = list[str]()
        like = linear.weight
        if isinstance(linear, LowPrecisionLinear):
            weight = linear.rounded()
            if _weights_of(self.precision or weight.precision) != _weights_of(weight.precision):
                return f"it has {weight.precision} already, and rounding twice would add up"
            precision = self.precision_for(linear, notes) if self.precision else weight.precision
            notes += [f"it had {weight.precision}"] * (precision != weight.precision)
        else:
            precision = self.precision_for(linear, notes)
            matrix = any_matrix(linear).detach()
            if like.dtype == precision.dtype and not is_pruned(matrix):
                return f"not pruned, and {precision.weights} already"
            weight = (
                self.compensated.pop(linear)
                if linear in self.compensated
                else choice.RoundedWeight.of(matrix, precision)
            )
        layout = (self.layout or weight.layout) if weight.was_pruned else None
        weight = attrs.evolve(weight, precision=precision, layout=layout, rows=self.rows or weight.rows)
        option = self._fastest(linear, weight, like.dtype)
        if weight.was_pruned and not option.is_sparse and not isinstance(option.kernel, ColumnLayout):
            notes.append("the dense kernel is the fastest for it")
        if all_filters(linear) and not isinstance(option.kernel, ColumnLayout):
            notes.append("its inputs are sparsified, which saves no time here: reading all of its weights is faster")
        return low_precision_stand_in(linear, weight, option, like.dtype), notes

    def precision_for(self, linear: nn.Module, notes: list[str]) -> Precision:
        """It appends to the `notes` if the layer is to keep float inputs."""
        assert self.precision is not None
        if self.errors is None:
            return self.precision
        if linear not in self.errors:
            notes.append("keeps float inputs, since the data never reaches it")
        elif self.errors[linear] > self.max_error:
            notes.append(f"keeps float inputs, since with its outliers int8 ones err by over {self.max_error * 100:g}%")
        return _weights_of(self.precision) if notes else self.precision

    def _fastest(self, linear: nn.Module, weight: choice.RoundedWeight, dtype: torch.dtype) -> choice.Option:
        options = choice.options(weight, input_sparsity(linear))
        if self.tuner is None or len(options) == 1:
            return options[0]
        makers = {
            f"{o.name} {weight.precision}": functools.partial(low_precision_stand_in, linear, weight, o, dtype)
            for o in options
        }
        like = weight.scales.new_empty((), dtype=dtype).expand(weight.codes.shape)
        rows = weight.row_counts()
        seconds = self.tuner.seconds(like, weight.count() / like.numel(), makers, rows)
        means = [statistics.geometric_mean(seconds[name].values()) for name in makers]
        return options[means.index(min(means))]


def _weights_of(precision: Precision) -> Precision:
    return attrs.evolve(precision, activations=None)
