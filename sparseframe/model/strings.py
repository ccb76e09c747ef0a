"""Turns plain strings into batches, for a model of sentence-transformers, which has its own tokenizer."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from torch import nn

from sparseframe.errors import ConfigError
from sparseframe.model import datasets, embedders
from sparseframe.model.batch import Batch, tensors_in

_BATCH_SIZE = 32


def as_batches(model: nn.Module, data: Any) -> Any:
    """`data` may hold texts, lists of texts or rows with text columns. Any other is given back as it is."""
    if not embedders.is_model(model) or (datasets.is_dataset(data) and datasets.holds_inputs(data)):
        return data
    if isinstance(data, str):
        raise ConfigError("expected a list of texts, not one text")
    if datasets.is_data_frame(data):
        data = data.to_dict("records")
    if not isinstance(data, Iterable) or isinstance(data, Mapping):
        return data
    items = iter(data)
    first = list(islice(items, 1))
    again = chain(first, items) if items is data else data
    if not first or isinstance(first[0], Batch) or any(True for _ in tensors_in(first)):
        return again
    return _batches(model, _inputs(again, embedders.kind(model) == "CrossEncoder"))


def _batches(model: nn.Module, inputs: Iterator[Any]) -> Iterator[Batch]:
    while group := list(islice(inputs, _BATCH_SIZE)):
        yield Batch((), embedders.features(model, group))


def _inputs(data: Iterable[Any], in_pairs: bool) -> Iterator[Any]:
    for number, item in enumerate(data, 1):
        if isinstance(item, Mapping):
            item = [value for value in item.values() if isinstance(value, str)]
        texts = [item] if isinstance(item, str) else item
        if not isinstance(texts, list | tuple) or not texts or not all(isinstance(text, str) for text in texts):
            raise ConfigError(f"row {number} is not text, but {item!r:.60}")
        if in_pairs and len(texts) != 2:
            raise ConfigError(f"row {number} is no pair of texts, which is what a CrossEncoder reads")
        yield from [tuple(texts)] if in_pairs else texts
