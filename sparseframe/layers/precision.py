"""The precision of a compressed layer, and the rounding that it stands for, in plain torch."""

from typing import Literal

import attrs
import torch
from torch import Tensor
from torch.nn.functional import pad

from sparseframe.errors import ConfigError, TensorError

GROUP_SIZES = tuple(2**power for power in range(4, 13))

_ROUNDED_AT_ONCE = 2**20  # weights
_LEAST_PEAK = 2.0**-119  # 127 over less would overflow


@attrs.frozen(kw_only=True)
class Precision:
    """Weights as bfloat16, or as int8 with a float32 scale for each output, or for each `group_size` of its inputs.

    With `activations`, each row of the input is rounded to int8 too, on a scale of its own.
    """

    weights: Literal["bfloat16", "int8"]
    group_size: int | None = None
    activations: Literal["int8"] | None = None

    def __attrs_post_init__(self) -> None:
        if self.weights != "int8" and (self.group_size is not None or self.activations is not None):
            raise ConfigError(f'{"activations" if self.activations else "group_size"} needs weights = "int8"')
        if self.group_size not in (None, *GROUP_SIZES):
            raise ConfigError(f"group_size must be a power of two from 16 to {GROUP_SIZES[-1]}, not {self.group_size}")

    @property
    def dtype(self) -> torch.dtype:
        """That of the stored values."""
        return torch.int8 if self.weights == "int8" else torch.bfloat16

    def scales_shape(self, shape: tuple[int, int]) -> tuple[int, int]:
        """Give the shape of a weight's scales.

        :param shape: The weight's (outputs, inputs).
        :returns: (outputs, groups). bfloat16 has no groups.
        """
        return shape[0], -(-shape[1] // (self.group_size or shape[1])) if self.weights == "int8" else 0

    def __str__(self) -> str:
        groups = f" in groups of {self.group_size}" if self.group_size else ""
        return f"{self.weights} weights{groups}" + (f" and {self.activations} inputs" if self.activations else "")


def round_weight(weight: Tensor, precision: Precision) -> tuple[Tensor, Tensor]:
    """The low-precision matrix and its scales. The largest size in a group becomes 127, and zeros stay zero."""
    values = weight.new_empty(weight.shape, dtype=precision.dtype)
    scales = weight.new_empty(precision.scales_shape((len(weight), weight.shape[1])), dtype=torch.float32)
    step = max(1, _ROUNDED_AT_ONCE // weight.shape[1])
    for rows, rounded, own in zip(weight.split(step), values.split(step), scales.split(step), strict=True):
        rows = rows.to(torch.float32 if precision.weights == "int8" else torch.bfloat16)
        if not rows.isfinite().all():
            raise TensorError(f"its weight holds NaN or infinity, or is too large for {precision.weights}")
        if precision.weights == "int8":
            groups = _grouped(rows, precision)
            own.copy_(groups.abs().amax(2) / 127)
            rows = (groups / own.where(own > 0, 1)[..., None]).round_().clamp_(-127, 127).flatten(1)
        rounded.copy_(rows[:, : weight.shape[1]])
    return values, scales


def dequantized(values: Tensor, scales: Tensor, precision: Precision) -> Tensor:
    """The float32 matrix that a low-precision one stands for."""
    if precision.weights != "int8":
        return values.float()
    return _grouped(values.float(), precision).mul_(scales[..., None]).flatten(1)[:, : values.shape[1]].contiguous()


def round_inputs(x: Tensor) -> tuple[Tensor, Tensor]:
    """For float32 rows: their codes, as floats, and the value of a step, which is NaN for a row that is not finite."""
    peaks = x.abs().amax(-1, keepdim=True)
    bounded = peaks.clamp(min=_LEAST_PEAK)
    largest = torch.full_like(peaks, 127)
    return (x * (largest / bounded)).round_(), (bounded / largest).where(peaks > 0, peaks) + (peaks - peaks)


def _grouped(matrix: Tensor, precision: Precision) -> Tensor:
    size = min(precision.group_size or matrix.shape[1], matrix.shape[1])
    short = -matrix.shape[1] % size
    return (pad(matrix, (0, short)) if short else matrix).unflatten(1, (-1, size))  # type: ignore[no-any-return]
