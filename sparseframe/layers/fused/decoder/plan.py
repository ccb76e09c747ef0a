"""What a language model computes around its blocks."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import attrs
from torch import Tensor, nn

from sparseframe.layers.fused.arguments import Arguments
from sparseframe.layers.fused.plan import Attention, CrossAttention, Norm, Sublayer
from sparseframe.layers.fused.reference import capped, normalized
from sparseframe.model.key_values import CachedHeads

Source = Literal["tokens", "positions", "position_row", "stream"]
LONGEST_SOURCE = 2**15  # tokens


@attrs.frozen(eq=False)
class Part:
    """A module that is called as the model calls it. `sources` says what stands at some leaves of its arguments."""

    module: nn.Module
    arguments: Arguments
    sources: Mapping[int, Source]

    def __call__(self, **given: Tensor) -> Any:
        return self.arguments.call(self.module, {number: given[source] for number, source in self.sources.items()})


@attrs.frozen(eq=False)
class AngleTable:
    """Stands for a rotary part whose cosines and sines depend on the position alone. They are stacked in `values`."""

    values: Tensor

    def __call__(self, *, positions: Tensor, stream: Tensor) -> Any:
        if positions.numel() == 1:  # views, which take a fraction of the time of a lookup
            return self.values[:, None, None, positions.item()].unbind()  # type: ignore[index]
        return self.values[:, positions].unbind()


@attrs.frozen
class Scaling:
    """Times a `factor`, and then softly limited to a `cap`."""

    factor: float = 1.0
    cap: float | None = None

    def __call__(self, x: Tensor) -> Tensor:
        x = x if self.factor == 1 else x * self.factor
        return capped(x, self.cap)


@attrs.frozen(kw_only=True, eq=False)
class CausalAttention:
    """A query sees `window` keys, its own included. `angles` is the number of the plan's rotary part that it takes.

    A `bias` has a row for each head, to be added to the scores of the last keys, of which the query's own is the last.
    """

    mixer: Attention
    window: int
    angles: int | None
    bias: Tensor | None = None


@attrs.frozen(kw_only=True, eq=False)
class Plan:
    """It has been checked for up to `horizon` tokens and positions. The model returns an `output_type`."""

    embedding: Part
    embedding_scaling: Scaling
    position_table: Part | None
    first_norm: Norm | None = None
    rotaries: tuple[Part | AngleTable, ...]
    sublayers: tuple[Sublayer, ...]
    attentions: tuple[CausalAttention, ...]
    norm: Norm | None
    head: nn.Module
    logit_scaling: Scaling
    output_type: type
    horizon: int

    @property
    def parts(self) -> list[Part]:
        return [each for each in (self.embedding, self.position_table, *self.rotaries) if isinstance(each, Part)]

    @functools.cached_property
    def _turned(self) -> dict[int, int]:
        """The count of features, for each rotary part that is in use."""
        return {a.angles: a.mixer.rotary.turned for a in self.attentions if a.angles is not None and a.mixer.rotary}

    def cached_heads(self) -> list[CachedHeads]:
        return [
            CachedHeads(each.mixer.key_heads, each.mixer.depth, each.mixer.value_depth, each.window)
            for each in self.attentions
        ]

    @functools.cached_property
    def source_heads(self) -> list[CachedHeads]:
        """Those of the cross-attentions, if it has any."""
        crosses = any(isinstance(each.mixer, CrossAttention) for each in self.sublayers)
        return [heads._replace(window=LONGEST_SOURCE) for heads in self.cached_heads()] if crosses else []

    def fits(self, tokens: Tensor, x: Tensor, angles: Sequence[Sequence[Tensor]]) -> bool:
        """Whether `inputs` gave the usual shapes. A hook on one of the parts may change them."""
        return x.shape == (*tokens.shape, len(self.sublayers[0].output.rows)) and all(
            table.shape in ((1, tokens.shape[1], width), (*tokens.shape, width))
            for number, width in self._turned.items()
            for table in angles[number]
        )

    def inputs(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """That of the first block, and the cosines and sines of each rotary part."""
        x = self.embedding_scaling(self.embedding(tokens=tokens))
        if self.position_table is not None:
            x = x + self.position_table(tokens=tokens, positions=positions, position_row=positions[0])
        return normalized(x, self.first_norm), [part(positions=positions, stream=x) for part in self.rotaries]
