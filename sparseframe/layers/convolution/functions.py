"""Reads calls of torch's functions as operations of the kernels."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparseframe.layers.convolution.form import Form
from sparseframe.layers.convolution.graph import Activation, Map, Operation, Windows, by_channel, convolution_of, plane

Reader = Callable[..., Operation | None]
"""It gets a function's arguments, with a `Map` for each tensor that depends on the input. None leaves it to torch."""

STARTERS = {"batch_norm", "conv1d", "conv2d"}
"""The other functions are not worth reading a tensor into tiles."""

_MOST_SUMMED = 2**16  # pixels


def _copy(x: Map, **fields: Any) -> Operation:
    return Operation(kind="copy", sources=(x,), target=Map(x.shape, x.is_channels_last), **fields)


def _are_floats(*tensors: Any) -> bool:
    return all(each is None or (isinstance(each, Tensor) and each.dtype == torch.float32) for each in tensors)


def _activated(x: Map, name: str, *numbers: Any) -> Operation | None:
    is_plain = all(type(number) in (int, float) for number in numbers)
    return _copy(x, activation=Activation(name, numbers)) if is_plain else None


def _clamp(input: Map, min: Any = None, max: Any = None) -> Operation | None:
    return _activated(input, "clamp", -math.inf if min is None else min, math.inf if max is None else max)


def _batch_norm(
    input: Map,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Operation | None:
    tensors = [each for each in (running_mean, running_var, weight, bias) if each is not None]
    if training or running_mean is None or not _are_floats(*tensors):
        return None
    if any(each.shape != (input.channels,) for each in tensors):
        return None
    scale = (running_var + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - running_mean * scale
    return _copy(input, scale=by_channel(scale, input.channels), shift=by_channel(shift, input.channels))


def _for_channels(x: Map, value: Any) -> Tensor | None:
    """If it is a number, or has one for each channel."""
    if type(value) in (int, float):
        return by_channel(value, x.channels)
    if value is None or not _are_floats(value) or value.dim() > len(x.shape):
        return None
    shape = [1] * (len(x.shape) - value.dim()) + list(value.shape)
    fits = shape[1] in (1, x.channels) and value.numel() == shape[1]
    return by_channel(value.flatten(), x.channels) if fits else None


def _add(input: Any, other: Any) -> Operation | None:
    x, y = (input, other) if isinstance(input, Map) else (other, input)
    if isinstance(y, Map):
        return _copy(x, residual=y) if x.shape == y.shape else None
    return None if (shift := _for_channels(x, y)) is None else _copy(x, shift=shift)


def _multiply(input: Any, other: Any) -> Operation | None:
    x, y = (input, other) if isinstance(input, Map) else (other, input)
    return None if (scale := _for_channels(x, y)) is None else _copy(x, scale=scale)


def _concatenate(tensors: Sequence[Any], dim: int = 0) -> Operation | None:
    first = tensors[0]
    if not all(isinstance(each, Map) for each in tensors) or dim not in (1, 1 - len(first.shape)):
        return None
    if any(each.shape[2:] != first.shape[2:] for each in tensors):
        return None
    shape = first.shape[0], sum(each.channels for each in tensors), *first.shape[2:]
    return Operation(kind="copy", sources=tuple(tensors), target=Map(shape, all(x.is_channels_last for x in tensors)))


def _pad(input: Map, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Operation | None:
    rank = len(input.shape) - 2
    if mode != "constant" or value or len(pad) > 2 * rank or len(pad) % 2 or min(pad, default=0) < 0:
        return None
    sides = [*pad, *[0] * (2 * rank - len(pad))]
    before, after = sides[-2::-2], sides[::-2]
    target = Map(
        (*input.shape[:2], *map(sum, zip(input.shape[2:], before, after, strict=True))), input.is_channels_last
    )
    return Operation(kind="padding", sources=(input,), target=target, windows=Windows(padding=plane(before, 0)))


def _for_axes(value: Any, rank: int) -> tuple[int, ...]:
    return tuple(([value] if isinstance(value, int) else list(value)) * rank)[:rank]


def _pooling(x: Map, rank: int, pooled: Tensor, *settings: Any) -> dict[str, Any]:
    """`pooled` is what torch makes of one channel, and the `settings` are those of `Windows`."""
    windows = Windows(
        *(plane(_for_axes(each, rank), height) for each, height in zip(settings, (1, 1, 1, 0), strict=True))
    )
    return {"sources": (x,), "target": Map((*x.shape[:2], *pooled.shape[2:]), x.is_channels_last), "windows": windows}


def _channel_of(x: Map) -> Tensor:
    return torch.zeros(1, 1, *x.shape[2:], device="cpu")


def _max_pool(
    rank: int,
    input: Map,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Operation | None:
    if return_indices or len(input.shape) != 2 + rank:
        return None
    function = torch.max_pool1d if rank == 1 else torch.max_pool2d
    pooled = function(_channel_of(input), kernel_size, stride or kernel_size, padding, dilation, ceil_mode)
    return Operation(
        kind="maximum", **_pooling(input, rank, pooled, kernel_size, stride or kernel_size, dilation, padding)
    )


def _average_pool(
    input: Map,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Operation | None:
    """Unless some outputs have another divisor than the rest."""
    if len(input.shape) != 4 or divisor_override:
        return None
    pool = functools.partial(
        torch.nn.functional.avg_pool2d, _channel_of(input) + 1, kernel_size, stride, padding, ceil_mode
    )
    taps = math.prod(_for_axes(kernel_size, 2))
    pooled = pool(count_include_pad)
    if not torch.equal(pooled, pool(count_include_pad, taps)):
        return None
    fields = _pooling(input, 2, pooled, kernel_size, stride or kernel_size, 1, padding)
    return Operation(kind="depthwise", weight=by_channel(1 / taps, input.channels, taps), **fields)


def _mean(rank: int, input: Map, output_size: Any) -> Operation | None:
    """Adaptive pooling to one pixel, unless there are so many that sums in one pass would lose precision."""
    if len(input.shape) != 2 + rank or _for_axes(output_size, rank) != (1,) * rank or input.pixels > _MOST_SUMMED:
        return None
    target = Map((*input.shape[:2], *[1] * rank))
    return Operation(kind="sum", sources=(input,), target=target, scale=by_channel(1 / input.pixels, input.channels))


def _depthwise(
    input: Map, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Operation | None:
    """A dense one. Other dense convolutions are as fast in torch."""
    if not _are_floats(weight, bias) or isinstance(padding, str) or weight.dim() != len(input.shape):
        return None
    if weight.shape[:2] != (groups, 1) or not 1 < groups == input.channels:
        return None
    stride, padding, dilation = (_for_axes(each, weight.dim() - 2) for each in (stride, padding, dilation))
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    form = Form(shape=tuple(weight.shape), **settings, precision=None, layout="depthwise")
    shift = by_channel(0 if bias is None else bias, groups)
    return convolution_of(input, form, by_channel(weight.flatten(1), groups, form.taps), shift=shift)


READERS: dict[str, Reader] = {
    "relu": lambda input, inplace=False: _clamp(input, 0),
    "relu6": lambda input, inplace=False: _clamp(input, 0, 6),
    "hardtanh": lambda input, min_val=-1, max_val=1, inplace=False: _clamp(input, min_val, max_val),
    "clamp": _clamp,
    "leaky_relu": lambda input, negative_slope=0.01, inplace=False: _activated(input, "leaky_relu", negative_slope),
    "hardswish": lambda input, inplace=False: _activated(input, "hardswish"),
    "silu": lambda input, inplace=False: _activated(input, "silu"),
    "gelu": lambda input, approximate="none": _activated(input, {"none": "gelu", "tanh": "gelu_tanh"}[approximate]),
    "batch_norm": _batch_norm,
    "add": _add,
    "mul": _multiply,
    "cat": _concatenate,
    "concat": _concatenate,
    "pad": _pad,
    "max_pool1d": functools.partial(_max_pool, 1),
    "max_pool2d": functools.partial(_max_pool, 2),
    "avg_pool2d": _average_pool,
    "adaptive_avg_pool1d": functools.partial(_mean, 1),
    "adaptive_avg_pool2d": functools.partial(_mean, 2),
    "conv1d": _depthwise,
    "conv2d": _depthwise,
}
"""By the function's name, without the underscore of one that works in place."""
