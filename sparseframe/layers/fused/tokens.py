"""Packs a batch's sequences into one run of tokens, without their padding."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import attrs
import numpy as np
import torch
from torch import Tensor

from sparseframe.layers.fused.packing import Array
from sparseframe.layers.fused.plan import MASKED, Operands


@attrs.frozen(eq=False)
class Tokens:
    """Each token's sequence and position, where each sequence starts, and how many of its tokens are keys."""

    sequences: Array
    positions: Array
    starts: Array
    keys: Array

    def groups(self, most: int) -> Iterator["Tokens"]:
        """Runs of whole sequences, of about equal size: at most `most` tokens and one more sequence."""
        count = -(-len(self.sequences) // most)
        if count == 1:
            yield self
            return
        ends = np.unique(self.starts[np.searchsorted(self.starts, np.linspace(0, len(self.sequences), count + 1))])
        for first, end in itertools.pairwise(ends):
            yield Tokens(self.sequences[first:end], self.positions[first:end], self.starts - first, self.keys)

    @functools.cached_property
    def fields(self) -> tuple[int, ...]:
        """Its part of a call's table."""
        arrays = self.sequences, self.positions, self.starts, self.keys
        return len(self.sequences), *(array.ctypes.data for array in arrays)

    @functools.cached_property
    def longest(self) -> int:
        return int(self.keys.max())


@functools.lru_cache(64)
def every_token(sequences: int, length: int) -> Tokens:
    return real_tokens(np.ones((sequences, length), bool))


def real_tokens(is_real: Array) -> Tokens:
    """A sequence's first position is always computed, since classifiers read it even when it is padding."""
    is_query = ~is_real[:, :1]
    sequences, columns = np.concatenate([is_real, is_query], 1).nonzero()
    keys = is_real.sum(1, dtype=np.int64)
    starts = np.concatenate([[0], (keys + is_query[:, 0]).cumsum()])
    return Tokens(np.ascontiguousarray(sequences), columns % is_real.shape[1], starts, keys)


def without_padding(operands: Sequence[Operands], sequences: int, length: int) -> tuple[Tokens, list[Tensor | None]]:
    """The tokens to compute, and for each attention the sum of those of its biases that still matter then.

    A bias is (sequences, heads, queries, keys), where any size may be 1. A bool one is True where a key is seen.
    Padding is what the `paddings` of every attention hide from all queries.
    """
    biases = [each.biases for each in operands]
    if not any(biases):
        return every_token(sequences, length), [None] * len(biases)
    distinct = {id(bias): bias for own in biases for bias in own}
    real = {key: _real(distinct[key], length) for key in {id(bias) for each in operands for bias in each.paddings}}
    everything = np.ones((sequences, length), bool)
    groups = {tuple(map(id, own)) for own in biases}
    is_real = np.any(
        [functools.reduce(np.logical_and, (real[key] for key in group if key in real), everything) for group in groups],
        0,
    )

    pairs = is_real[:, None, :, None] & is_real[:, None, None, :]
    needed = {key: _additive(bias) for key, bias in distinct.items() if _matters(bias, pairs)}
    sums = {}
    for group in groups:
        terms = [needed[key] for key in group if key in needed]
        sums[group] = functools.reduce(torch.add, terms).expand(sequences, -1, length, length) if terms else None
    return real_tokens(is_real), [sums[tuple(map(id, own))] for own in biases]


def _real(bias: Tensor, length: int) -> Array:
    """Unless a mask hides only whole tokens from themselves, as one for padding does, all tokens are real."""
    seen = bias.numpy() if bias.dtype == torch.bool else ~(bias.numpy() <= MASKED)
    is_key = seen.any((1, 2))
    sees_itself = np.broadcast_to(seen, (*seen.shape[:2], length, length)).diagonal(0, 2, 3).any(1)
    return np.asarray(is_key | (is_key != sees_itself).any())


def _matters(bias: Tensor, pairs: Array) -> bool:
    acts = ~bias.numpy() if bias.dtype == torch.bool else bias.numpy() != 0
    return bool((acts.any(1, keepdims=True) & pairs).any())


def _additive(bias: Tensor) -> Tensor:
    return torch.where(bias, 0.0, -torch.inf).float() if bias.dtype == torch.bool else bias
