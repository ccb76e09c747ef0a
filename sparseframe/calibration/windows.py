"""What each output of a convolution reads, so that it can be treated as a linear layer."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


def windows(x: Tensor, shape: torch.Size, stride: Any, padding: Any, dilation: Any, groups: int) -> Tensor:
    """A view as (batch, positions..., groups, kernel..., channels), for a weight of that `shape`."""
    rank = len(shape) - 2
    steps, gaps, margins = (_for_axes(each, rank) for each in (stride, dilation, 0 if padding == "valid" else padding))
    spans = [gap * (size - 1) + 1 for gap, size in zip(gaps, shape[2:], strict=True)]
    sides = [((s - 1) // 2, s // 2) if m == "same" else (m, m) for s, m in zip(spans, margins, strict=True)]
    x = x if x.dim() == len(shape) else x[None]
    x = pad(x.movedim(1, -1), [0, 0, *(side for pair in reversed(sides) for side in pair)]).contiguous().movedim(-1, 1)
    for axis in range(rank):
        x = x.unfold(2 + axis, spans[axis], steps[axis])[..., :: gaps[axis]]
    return torch.unflatten(x, 1, (groups, -1)).movedim((1, 2), (1 + rank, -1))


def windows_of(layer: Any, x: Tensor) -> Tensor:
    """`windows` for the input of a Conv1d or the like."""
    padding = layer.padding
    if layer.padding_mode != "zeros":
        x, padding = pad(x, layer._reversed_padding_repeated_twice, layer.padding_mode), 0
    return windows(x, layer.weight.shape, layer.stride, padding, layer.dilation, layer.groups)


def transposed_windows(
    x: Tensor, shape: torch.Size, stride: Any, padding: Any, output_padding: Any, dilation: Any
) -> Tensor:
    """`windows` for a transposed convolution without groups. It is a plain one, mirrored, on inputs spread by zeros."""
    rank = len(shape) - 2
    steps, margins, more, gaps = (_for_axes(each, rank) for each in (stride, padding, output_padding, dilation))
    x = x if x.dim() == len(shape) else x[None]
    spread = x.new_zeros(*x.shape[:2], *((size - 1) * step + 1 for size, step in zip(x.shape[2:], steps, strict=True)))
    places: Any = ..., *(slice(None, None, step) for step in steps)
    spread[places] = x
    befores = [gap * (size - 1) - margin for gap, size, margin in zip(gaps, shape[2:], margins, strict=True)]
    sides = [(before + extra, before) for before, extra in zip(befores, more, strict=True)]
    mirrored = pad(spread.flip(tuple(range(2, 2 + rank))), [side for pair in reversed(sides) for side in pair])
    return windows(mirrored, shape, 1, 0, gaps, 1)


def _for_axes(value: Any, rank: int) -> list[Any]:
    return (([value] if isinstance(value, int | str) else list(value)) * rank)[:rank]
