"""The precision of a compressed layer, and the rounding that it stands for, in plain torch."""

from typing import Literal

import attrs
import torch
from torch import Tensor
from torch.nn.functional import pad

from sparseframe.errors import ConfigError, TensorError

GROUP_SIZES = tuple(2**power for power in range(4, 13))
Weights = Literal["bfloat16", "int8", "int4"]

_ROUNDED_AT_ONCE = 2**20  # weights
_LEAST_PEAK = 2.0**-119  # 127 over less would overflow
_INT4_GROUP = 32
_INT4_PEAKS = -8, -7, -7.5, -8.5, -9, -9.5, -10, 6.5, 7, 7.5, 8  # what a search makes of a group's largest weight


@attrs.frozen(kw_only=True)
class Precision:
    """Weights as bfloat16, or as integers with a scale for each output, or for each `group_size` of its inputs.

    int4 always has groups, by default of 32. With `activations`, each row of the input is rounded to int8 too, on a
    scale of its own.
    """

    weights: Weights
    group_size: int | None = None
    activations: Literal["int8"] | None = None

    def __attrs_post_init__(self) -> None:
        if not self.is_integer and (self.group_size is not None or self.activations is not None):
            raise ConfigError(f'{"activations" if self.activations else "group_size"} needs weights = "int8" or "int4"')
        if self.group_size not in (None, *GROUP_SIZES):
            raise ConfigError(f"group_size must be a power of two from 16 to {GROUP_SIZES[-1]}, not {self.group_size}")
        if self.weights == "int4" and self.group_size is None:
            object.__setattr__(self, "group_size", _INT4_GROUP)

    @property
    def is_integer(self) -> bool:
        """Whether the weights are codes with scales."""
        return self.weights in ("int8", "int4")

    @property
    def bits(self) -> int:
        """Those of one weight."""
        return {"bfloat16": 16, "int8": 8, "int4": 4}[self.weights]

    @property
    def dtype(self) -> torch.dtype:
        """That of a matrix of the rounded values."""
        return torch.int8 if self.is_integer else torch.bfloat16

    @property
    def scales_dtype(self) -> torch.dtype:
        """That of the scales."""
        return torch.bfloat16 if self.weights == "int4" else torch.float32

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and the highest code."""
        return (-8, 7) if self.weights == "int4" else (-127, 127)

    def scales_shape(self, shape: tuple[int, int]) -> tuple[int, int]:
        """Give the shape of a weight's scales.

        :param shape: The weight's (outputs, inputs).
        :returns: (outputs, groups). bfloat16 has no groups.
        """
        return shape[0], -(-shape[1] // (self.group_size or shape[1])) if self.is_integer else 0

    def __str__(self) -> str:
        groups = f" in groups of {self.group_size}" if self.group_size else ""
        return f"{self.weights} weights{groups}" + (f" and {self.activations} inputs" if self.activations else "")


def round_weight(weight: Tensor, precision: Precision, importance: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The low-precision matrix and its scales. Zeros stay zero.

    The largest size in a group becomes 127, or in int4 -8, for which the scale may be negative. Given the `importance`
    of an error at each input, int4 takes the scales that do the least harm.
    """
    values = weight.new_empty(weight.shape, dtype=precision.dtype)
    scales = weight.new_empty(precision.scales_shape((len(weight), weight.shape[1])), dtype=precision.scales_dtype)
    step = max(1, _ROUNDED_AT_ONCE // weight.shape[1])
    for rows, rounded, own in zip(weight.split(step), values.split(step), scales.split(step), strict=True):
        rows = rows.to(torch.float32 if precision.is_integer else torch.bfloat16)
        if not rows.isfinite().all():
            raise TensorError(f"its weight holds NaN or infinity, or is too large for {precision.weights}")
        if precision.is_integer:
            groups = _grouped(rows, precision)
            own.copy_(_scales(groups, precision, importance))
            rows = _codes(groups, own.float()[..., None], precision).flatten(1)
        rounded.copy_(rows[:, : weight.shape[1]])
    return values, scales


def dequantized(values: Tensor, scales: Tensor, precision: Precision) -> Tensor:
    """The float32 matrix that a low-precision one stands for."""
    if not precision.is_integer:
        return values.float()
    groups = _grouped(values.float(), precision).mul_(scales.float()[..., None])
    return groups.flatten(1)[:, : values.shape[1]].contiguous()


def round_inputs(x: Tensor) -> tuple[Tensor, Tensor]:
    """For float32 rows: their codes, as floats, and the value of a step, which is NaN for a row that is not finite."""
    peaks = x.abs().amax(-1, keepdim=True)
    bounded = peaks.clamp(min=_LEAST_PEAK)
    largest = torch.full_like(peaks, 127)
    return (x * (largest / bounded)).round_(), (bounded / largest).where(peaks > 0, peaks) + (peaks - peaks)


def _scales(groups: Tensor, precision: Precision, importance: Tensor | None) -> Tensor:
    if precision.weights == "int8":
        return groups.abs().amax(2) / 127
    lowest, highest = groups.aminmax(dim=2, keepdim=True)
    peaks = highest.where(highest > -lowest, lowest)
    best = peaks / _INT4_PEAKS[0]
    if importance is not None:
        relative = groups / peaks.where(peaks != 0, 1)
        factors = _grouped(importance[None] / importance.max(), precision)
        weighted = relative * factors
        most = torch.zeros_like(peaks)
        for code in _INT4_PEAKS:  # the best scale for some codes takes `products**2 / squares` off the squared error
            codes = (relative * code).round_().clamp_(*precision.limits)
            products = torch.linalg.vecdot(codes, weighted)[..., None]
            squares = torch.linalg.vecdot(codes * factors, codes)[..., None]
            gain = products.square() / squares
            best = (peaks * (products / squares)).where(gain > most, best)
            most = most.fmax(gain)
    return best[..., 0]


def _codes(groups: Tensor, scales: Tensor, precision: Precision) -> Tensor:
    return (groups / scales.where(scales != 0, 1)).round_().clamp_(*precision.limits)


def _grouped(matrix: Tensor, precision: Precision) -> Tensor:
    size = min(precision.group_size or matrix.shape[1], matrix.shape[1])
    short = -matrix.shape[1] % size
    return (pad(matrix, (0, short)) if short else matrix).unflatten(1, (-(-matrix.shape[1] // size), size))  # type: ignore[no-any-return]
