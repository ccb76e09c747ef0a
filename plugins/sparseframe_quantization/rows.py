"""FBGEMM's row format: codes, the first in the lowest bits, then a scale and a bias. A value is code * scale + bias.

The scale and the bias are float32 at 8 bits, and float16 below. Zero codes fill up the last byte.
"""

import itertools

import torch
from torch import Tensor

_STEPS = {4: 0.05, 2: 0.14}  # of a row's range, by which the search moves each end inward
_REFITS = 3


def code_bytes(width: int, bits: int) -> int:
    return -(-width * bits // 8)


def row_bytes(width: int, bits: int) -> int:
    return code_bytes(width, bits) + 2 * _range_dtype(bits).itemsize


def pack(values: Tensor, bits: int, *, search: bool = False) -> Tensor:
    """Quantize float32 `values` to rows. Without `search`, each step rounds as in torch's own packing."""
    low, high = values.aminmax(dim=1, keepdim=True)
    levels = values.new_full((1, 1), 2**bits - 1)
    if bits == 8:
        scale = (high - low) / levels
        bias = low
        codes = (values - low).mul_(levels / (high - low + 1e-8)).round_()
    else:
        scale, bias = _round_to_half((high - low.half().float()) / levels, low)
        scale, bias = _search(values, scale, bias, bits) if search else (scale, bias)
        codes = _codes(values, scale, bias, bits)
    planes = torch.nn.functional.pad(codes.to(torch.uint8), (0, -values.shape[1] % (8 // bits)))
    planes = planes.unflatten(1, (-1, 8 // bits)).unbind(2)
    packed = sum((plane << k * bits for k, plane in enumerate(planes[1:], 1)), planes[0])
    return torch.cat([packed, torch.cat([scale, bias], 1).to(_range_dtype(bits)).view(torch.uint8)], 1)


def scales_and_biases(rows: Tensor, bits: int) -> Tensor:
    """Return each row's scale and bias, as float32 (rows, 2)."""
    dtype = _range_dtype(bits)
    return rows[:, -2 * dtype.itemsize :].flatten().clone().view(dtype).view(-1, 2).float()


def unpacked_codes(rows: Tensor, width: int, bits: int) -> Tensor:
    """Return them with a byte for each."""
    packed = rows[:, : code_bytes(width, bits)]
    if bits < 8:
        packed = torch.stack([packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)], 2).flatten(1)
    return packed[:, :width]


def unpack(rows: Tensor, width: int, bits: int) -> Tensor:
    scale, bias = scales_and_biases(rows, bits).split(1, 1)
    return torch.addcmul(bias, unpacked_codes(rows, width, bits).float(), scale)


def _range_dtype(bits: int) -> torch.dtype:
    return torch.float32 if bits == 8 else torch.float16


def _round_to_half(scale: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    scale = scale.half().float()
    return scale.masked_fill_(scale == 0, 1), bias.half().float()


def _codes(values: Tensor, scale: Tensor, bias: Tensor, bits: int) -> Tensor:
    return (values - bias).mul_(scale.reciprocal()).round_().clamp_(0, 2**bits - 1)


def _search(values: Tensor, scale: Tensor, bias: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Try smaller ranges, and fit a line to the codes of each. A row changes only for a smaller squared error."""
    mean = values.mean(1, keepdim=True)
    least = _error(values, scale, bias, bits)
    trims = itertools.product((0, _STEPS[bits], 2 * _STEPS[bits]), repeat=2)
    starts = [(scale * (1 - below - above), bias + scale * (below * (2**bits - 1))) for below, above in trims]
    for start in *starts, *[None] * _REFITS:  # the last rounds start from the best so far
        trial_scale, trial_bias = start or (scale, bias)
        codes = _codes(values, trial_scale, trial_bias, bits)
        middle = codes.mean(1, keepdim=True)
        codes -= middle
        slope = (torch.linalg.vecdot(codes, values) / torch.linalg.vecdot(codes, codes))[:, None]
        new_scale, new_bias = _round_to_half(slope, mean - slope * middle)
        error = _error(values, new_scale, new_bias, bits)
        scale = new_scale.where(error < least, scale)  # never, if the error is NaN
        bias = new_bias.where(error < least, bias)
        least = error.where(error < least, least)
    return scale, bias


def _error(values: Tensor, scale: Tensor, bias: Tensor, bits: int) -> Tensor:
    return _codes(values, scale, bias, bits).mul_(scale).add_(bias).sub_(values).square_().sum(1, keepdim=True)
