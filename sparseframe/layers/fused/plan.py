"""What a block computes, in the terms that the fused kernels have."""

from collections.abc import Sequence
from typing import Any

import attrs
from torch import Tensor, nn

from sparseframe.layers.removed import RemovedLinear

MASKED = -9000.0
"""A bias of at most this hides a key. Models write -10000, the lowest float, or minus infinity."""


@attrs.frozen(eq=False)
class Linear:
    """A linear `layer`, dense or compressed. Without one, a block passes this `weight` and `bias` to a function."""

    layer: nn.Module | None
    weight: Tensor | None = None
    bias: Tensor | None = None

    @property
    def holder(self) -> Any:
        return self.weight if self.layer is None else self.layer


@attrs.frozen(eq=False)
class Projection:
    """These `rows` of a linear layer's outputs."""

    linear: Linear
    rows: tuple[int, ...] | range


@attrs.frozen(kw_only=True, eq=False)
class Norm:
    """Layer norm if it `centres`, and else RMS norm. `weight` is what it multiplies by."""

    weight: Tensor
    bias: Tensor
    epsilon: float
    centres: bool


@attrs.frozen
class Rotary:
    """The first `turned` features of each head turn, in pairs that lie `gap` apart."""

    turned: int
    gap: int


@attrs.frozen(kw_only=True, eq=False)
class Attention:
    """Self-attention. Keys and values may have fewer heads than the queries. The norms are for each head.

    With a `cap`, the scores are softly limited to that size.
    """

    query: Projection
    key: Projection
    value: Projection
    heads: int
    scale: float
    rotary: Rotary | None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    cap: float | None = None

    @property
    def depth(self) -> int:
        return len(self.query.rows) // self.heads

    @property
    def key_heads(self) -> int:
        return len(self.key.rows) // self.depth

    @property
    def value_depth(self) -> int:
        return len(self.value.rows) // self.key_heads


@attrs.frozen(kw_only=True, eq=False)
class CrossAttention:
    """Attention to keys and values of an encoder's output, whose padding is hidden if it `is_masked`."""

    query: Projection
    heads: int
    scale: float
    is_masked: bool


@attrs.frozen(kw_only=True, eq=False)
class Mlp:
    """`activation(up(x))`, times `gate(x)` if there is one."""

    up: Projection
    activation: str
    gate: Projection | None = None


@attrs.frozen(kw_only=True, eq=False)
class Sublayer:
    """`after(x + gain * inner(output(mixer(before(x)))))`. Only the output projection is always there.

    If it `is_parallel`, `before` reads the input of the sublayer before it.
    """

    before: Norm | None = None
    mixer: Attention | CrossAttention | Mlp | None = None
    output: Projection
    inner: Norm | None = None
    gain: Tensor | None = None
    is_residual: bool = False
    is_parallel: bool = False
    after: Norm | None = None

    @property
    def is_removed(self) -> bool:
        """Whether it only adds a bias."""
        return self.is_residual and isinstance(self.output.linear.layer, RemovedLinear)

    @property
    def attends(self) -> bool:
        return isinstance(self.mixer, Attention) and not self.is_removed

    def projections(self) -> list[Projection]:
        """The first reads the sublayer's input."""
        fields = () if self.mixer is None else attrs.astuple(self.mixer, recurse=False)
        return [*(field for field in fields if isinstance(field, Projection)), self.output]


def side_by_side(sublayers: Sequence[Sublayer]) -> list[list[Sublayer]]:
    """In groups that read the same input."""
    groups: list[list[Sublayer]] = []
    for sublayer in sublayers:
        groups += [[]] * (not sublayer.is_parallel)
        groups[-1].append(sublayer)
    return groups


@attrs.frozen(eq=False)
class Operands:
    """What one attention takes from a call: 4-D biases, and cosines and sines of (sequences, positions, features).

    `paddings` are those of the biases whose hidden tokens need not be computed. A `cache` gets the keys and the values,
    as (sequences, heads, positions, features).
    """

    biases: Sequence[Tensor] = ()
    angles: Sequence[Tensor] = ()
    paddings: Sequence[Tensor] = ()
    cache: Sequence[Tensor] = ()
