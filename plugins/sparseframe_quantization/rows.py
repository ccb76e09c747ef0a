"""FBGEMM's row format: codes, the first in the lowest bits, then a scale and a bias. A value is code * scale + bias.

The scale and the bias are float32 at 8 bits, and float16 below. Zero codes fill up the last byte.
"""

import itertools

import torch
from torch import Tensor

_STEPS = {4: 0.05, 2: 0.14}  # of a row's range, by which the search draws in each end
_REFITS = 3


def code_bytes(width: int, bits: int) -> int:
    return -(-width * bits // 8)


def row_bytes(width: int, bits: int) -> int:
    return code_bytes(width, bits) + 2 * _range_dtype(bits).itemsize


def pack(values: Tensor, bits: int, *, search: bool = False) -> Tensor:
    """The rows for float32 `values`. Without `search`, each step rounds as in torch's own packing."""
    (low, high), levels = values.aminmax(dim=1, keepdim=True), values.new_full((1, 1), 2**bits - 1)
    if bits == 8:
        scale, bias = (high - low) / levels, low
        codes = (values - low).mul_(levels / (high - low + 1e-8)).round_()
    else:
        bias = low.half().float()
        scale, bias = _in_halves((high - bias) / levels, bias)
        scale, bias = _searched(values, scale, bias, bits) if search else (scale, bias)
        codes = _codes(values, scale, bias, bits)
    planes = torch.nn.functional.pad(codes.to(torch.uint8), (0, -values.shape[1] % (8 // bits)))
    planes = planes.unflatten(1, (-1, 8 // bits)).unbind(2)
    packed = sum((plane << k * bits for k, plane in enumerate(planes[1:], 1)), planes[0])
    return torch.cat([packed, torch.cat([scale, bias], 1).to(_range_dtype(bits)).view(torch.uint8)], 1)


def ranges(rows: Tensor, bits: int) -> Tensor:
    """Each row's scale and bias, as float32 (rows, 2)."""
    dtype = _range_dtype(bits)
    return rows[:, -2 * dtype.itemsize :].flatten().clone().view(dtype).view(-1, 2).float()


def unpack(rows: Tensor, width: int, bits: int) -> Tensor:
    codes, (scale, bias) = rows[:, : code_bytes(width, bits)], ranges(rows, bits).split(1, 1)
    if bits < 8:
        codes = torch.stack([codes >> shift & 2**bits - 1 for shift in range(0, 8, bits)], 2).flatten(1)
    return torch.addcmul(bias, codes[:, :width].float(), scale)


def _range_dtype(bits: int) -> torch.dtype:
    return torch.float32 if bits == 8 else torch.float16


def _in_halves(scale: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    scale = scale.half().float()
    return scale.masked_fill_(scale == 0, 1), bias.half().float()


def _codes(values: Tensor, scale: Tensor, bias: Tensor, bits: int) -> Tensor:
    return (values - bias).mul_(scale.reciprocal()).round_().clamp_(0, 2**bits - 1)


def _searched(values: Tensor, scale: Tensor, bias: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Tries narrower ranges, and fits a line to the codes of each. A row changes only for a smaller squared error."""
    mean, best = values.mean(1, keepdim=True), [scale, bias]
    least = _error(values, scale, bias, bits)

    def refit(scale: Tensor, bias: Tensor) -> None:
        nonlocal least
        codes = _codes(values, scale, bias, bits)
        codes -= (middle := codes.mean(1, keepdim=True))
        slope = (torch.linalg.vecdot(codes, values) / torch.linalg.vecdot(codes, codes))[:, None]
        fitted = _in_halves(slope, mean - slope * middle)
        is_better = (error := _error(values, *fitted, bits)) < least  # never, if it is NaN
        least, best[:] = (
            error.where(is_better, least),
            (a.where(is_better, b) for a, b in zip(fitted, best, strict=True)),
        )

    for below, above in itertools.product((0, _STEPS[bits], 2 * _STEPS[bits]), repeat=2):
        refit(scale * (1 - below - above), bias + scale * (below * (2**bits - 1)))
    for _ in range(_REFITS):
        refit(*best)
    return best[0], best[1]


def _error(values: Tensor, scale: Tensor, bias: Tensor, bits: int) -> Tensor:
    return _codes(values, scale, bias, bits).mul_(scale).add_(bias).sub_(values).square_().sum(1, keepdim=True)
