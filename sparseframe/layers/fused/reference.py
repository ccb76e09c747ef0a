"""The parts of a plan in plain torch, to hold against what a probe has seen."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sparseframe.layers.fused.plan import Norm, Rotary, Sublayer

_TOLERANCE = 5e-5  # of each token's size


def is_close(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    return bool(((found - expected).norm(dim=-1) <= _TOLERANCE * expected.norm(dim=-1)).all())


def normalized(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None or x.shape[-1] != len(norm.weight):
        return x
    centred = x - x.mean(-1, keepdim=True) if norm.centres else x
    return centred * (centred.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt() * norm.weight + norm.bias


def turned(heads: Tensor, rotary: Rotary | None, angles: Sequence[Tensor]) -> Tensor:
    """`heads` are (sequences, heads, positions, features)."""
    if rotary is None:
        return heads
    turning, rest = heads[..., : rotary.turned], heads[..., rotary.turned :]
    first, second = turning.unflatten(-1, (-1, 2, rotary.gap)).unbind(-2)
    partners = torch.stack([-second, first], -2).flatten(-3)
    return torch.cat([turning * angles[0][:, None] + partners * angles[1][:, None], rest], -1)


def capped(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else (x / cap).tanh_().mul_(cap)


def ended(x: Tensor, output: Tensor, sublayer: Sublayer) -> Tensor:
    """The sublayer's result, from its input and the `output` of its last projection."""
    y = normalized(output, sublayer.inner)
    y = y if sublayer.gain is None else y * sublayer.gain
    return normalized(x + y if sublayer.is_residual else y, sublayer.after)
