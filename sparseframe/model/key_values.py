"""The cache of keys and values that transformers keeps, in memory that kernels can append to.

The cache stays an ordinary one: its layers hold views of that memory. No value that a view has shown is written again.
"""

import itertools
import operator
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

KEYS, VALUES, CAPACITY, DROPPED, FIELDS = range(5)
"""A row of `Room.table`: two addresses, the tokens that fit a head, and the count of tokens before those."""

_SPARE = 64  # tokens, and then half of those that are there
_tensors_of = operator.attrgetter("keys", "values")


class CachedHeads(NamedTuple):
    """Those of one attention, whose queries see `window` keys."""

    count: int  # type: ignore[assignment]
    depth: int
    value_depth: int
    window: int


class Room:
    """The memory of one cache. Layers that are alike share a tensor, since that makes their views quickly."""

    def __init__(self, cache: Any, heads: Sequence[CachedHeads], sequences: int, more: int, unit: int) -> None:
        """Each depth is filled up with zeros to a multiple of `unit`, and that many tokens may be read past the end."""
        self._heads = heads
        self._sequences = sequences
        self._seen = cache.get_seq_length()
        alike: dict[Any, list[int]] = {}
        for number, (layer, own) in enumerate(zip(cache.layers, heads, strict=True)):
            alike.setdefault((own, _length(layer), getattr(layer, "sliding_window", None)), []).append(number)
        self._groups = [
            _Group([cache.layers[k] for k in numbers], heads[numbers[0]], sequences, more, unit)
            for numbers in alike.values()
        ]
        self._views = self._held(cache)
        self._new: dict[int, Any] = {}
        self.table = np.zeros((len(heads), FIELDS), np.int64)
        for numbers, group in zip(alike.values(), self._groups, strict=True):
            for field, tensor in zip((KEYS, VALUES), group.tensors, strict=True):
                self.table[numbers, field] = tensor.data_ptr() + 4 * tensor.stride(0) * np.arange(len(numbers))
            self.table[numbers, CAPACITY] = group.tensors[0].shape[3]
            self.table[numbers, DROPPED] = self._seen - group.end
            self._new |= {number: (group, k) for k, number in enumerate(numbers)}
        self.address = self.table.ctypes.data

    def free(self, number: int) -> list[Tensor]:
        """Where that layer's next keys and values go."""
        group, k = self._new[number]
        return [tensor[k, :, :, group.end :] for tensor in group.tensors]

    def serves(self, cache: Any, heads: Sequence[CachedHeads], sequences: int, more: int) -> bool:
        """Whether the cache is as `extend` has left it, and `more` tokens fit."""
        views = self._held(cache)
        is_same = len(views) == len(self._views) and all(map(operator.is_, views, self._views))
        has_sizes = heads is self._heads and (sequences, cache.get_seq_length()) == (self._sequences, self._seen)
        return is_same and has_sizes and all(group.fits(more) for group in self._groups)

    def extend(self, cache: Any, count: int) -> None:
        """Give the cache the tokens that have been written."""
        self._seen += count
        for group in self._groups:
            group.extend(count, self._seen)
        self._views = self._held(cache)

    @staticmethod
    def _held(cache: Any) -> list[Tensor]:
        return list(itertools.chain.from_iterable(map(_tensors_of, cache.layers)))


class _Group:
    """`tensors` are (layers, sequences, heads, capacity, depth), and are filled up to `end`."""

    def __init__(self, layers: list[Any], heads: CachedHeads, sequences: int, more: int, unit: int) -> None:
        self._layers = layers
        self._window = getattr(layers[0], "sliding_window", None)
        self.end = _length(layers[0])
        self._limit = self.end + more + self.end // 2 + _SPARE
        self.tensors = []
        for name, depth in ("keys", heads.depth), ("values", heads.value_depth):
            shape = len(layers), sequences, heads.count, self._limit + unit, depth + -depth % unit
            whole = torch.empty(shape, dtype=torch.float32, device="cpu")
            whole[..., depth:].zero_()
            whole[:, :, :, self.end : self.end + more].zero_()  # padding is not written
            self.tensors.append(whole[..., :depth])
            for layer, own in zip(layers, self.tensors[-1][:, :, :, : self.end], strict=True) if self.end else ():
                own.copy_(getattr(layer, name))
        for layer in layers:
            if not layer.is_initialized:
                layer.lazy_initialization(*self.tensors)

    def fits(self, more: int) -> bool:
        return self.end + more <= self._limit and not getattr(self._layers[0], "record_past", False)

    def extend(self, count: int, seen: int) -> None:
        self.end += count
        length = min(self.end, self._window - 1) if self._window else self.end
        views = (tensor.narrow(3, self.end - length, length).unbind() for tensor in self.tensors)
        for layer, keys, values in zip(self._layers, *views, strict=True):
            layer.keys = keys
            layer.values = values
            if self._window:
                layer.cumulative_length = seen


_rooms = weakref.WeakKeyDictionary[Any, Room]()


def room_for(cache: Any, heads: Sequence[CachedHeads], sequences: int, more: int, unit: int) -> Room | None:
    """None if the cache is of another kind, or does not hold what these heads need."""
    room = _rooms.get(cache)
    if room is None or not room.serves(cache, heads, sequences, more):
        _rooms.pop(cache, None)
        if not cache.layers and cache.layer_class_to_replicate is _library().DynamicLayer:
            cache.layers += [cache.layer_class_to_replicate() for _ in heads]
        seen = cache.get_seq_length()
        if len(cache.layers) != len(heads):
            return None
        if not all(_suits(layer, own, sequences, seen) for layer, own in zip(cache.layers, heads, strict=True)):
            return None
        room = _rooms[cache] = Room(cache, heads, sequences, more, unit)
    return room


def is_plain(cache: Any) -> bool:
    return type(cache) is _library().DynamicCache and not cache.offloading


def empty_cache(config: Any) -> Any:
    return _library().DynamicCache(config=config)


def holding(layers: Sequence[tuple[Tensor, Tensor]]) -> Any:
    """A cache with these keys and values, which drops none."""
    return _library().DynamicCache(layers)


def with_source(own: Any, source: Any) -> Any:
    """The cache of a decoder that has cross-attention."""
    return _library().EncoderDecoderCache(own, source)


def halves(cache: Any) -> tuple[Any, Any] | None:
    """What `with_source` takes, once every cross-attention has its keys."""
    if type(cache) is not _library().EncoderDecoderCache or not cache.is_updated or not all(cache.is_updated.values()):
        return None
    both = cache.self_attention_cache, cache.cross_attention_cache
    return both if all(map(is_plain, both)) else None


def held(cache: Any) -> list[tuple[Tensor, Tensor]]:
    return list(map(_tensors_of, cache.layers))


def _suits(layer: Any, heads: CachedHeads, sequences: int, seen: int) -> bool:
    library = _library()
    if type(layer) is library.DynamicSlidingWindowLayer:
        if layer.record_past or layer.sliding_window < max(2, heads.window):
            return False
    elif type(layer) is not library.DynamicLayer:
        return False
    length = _length(layer)
    if layer.get_seq_length() != seen or length < min(seen, heads.window - 1):
        return False
    expected = [(sequences, heads.count, length, depth) for depth in (heads.depth, heads.value_depth)]
    tensors = _tensors_of(layer) if length else ()
    return all(
        own.shape == shape and own.dtype == torch.float32 and own.is_cpu
        for own, shape in zip(tensors, expected, strict=False)
    )


def _length(layer: Any) -> int:
    return int(layer.keys.shape[-2]) if layer.is_initialized and layer.keys.numel() else 0


def _library() -> Any:
    import transformers.cache_utils

    return transformers.cache_utils
