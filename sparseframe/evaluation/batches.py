"""Turns data into batches for one model."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, overload

import torch
from torch import Tensor, nn

from sparseframe.errors import ConfigError
from sparseframe.evaluation.data.texts import Row, Tensors
from sparseframe.evaluation.settings import DataTable
from sparseframe.model import embedders
from sparseframe.model.batch import Batch

_BATCH_SIZE = 16
_MOST_CHARACTERS_PER_TOKEN = 100

_Item = TypeVar("_Item")


class LazyBatches(Sequence[Batch]):
    """Each is made from its group of rows when it is needed, since decoded pictures and sounds fill the memory."""

    def __init__(self, groups: Sequence[Any], make: Callable[[Any], Batch]) -> None:
        self._groups = groups
        self._make = make

    def __len__(self) -> int:
        return len(self._groups)

    @overload
    def __getitem__(self, index: int) -> Batch: ...
    @overload
    def __getitem__(self, index: slice) -> list[Batch]: ...
    def __getitem__(self, index: int | slice) -> Batch | list[Batch]:
        chosen = self._groups[index]
        return list(map(self._make, chosen)) if isinstance(index, slice) else self._make(chosen)

    def __iter__(self) -> Iterator[Batch]:
        return map(self._make, self._groups)


def context_length(model: nn.Module, tokenizer: Any) -> int:
    """The most tokens that the model takes."""
    limits = (
        getattr(getattr(model, "config", None), "max_position_embeddings", None),
        getattr(tokenizer, "model_max_length", None),
        getattr(model, "max_seq_length", None) if embedders.is_model(model) else None,
    )
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=2**31)


def text_length(model: nn.Module, tokenizer: Any, table: DataTable) -> int:
    if not hasattr(tokenizer, "encode"):
        raise ConfigError("text needs a model with a tokenizer; give any other model a .safetensors file of inputs")
    return min(table.max_length, context_length(model, tokenizer))


def spread(items: Sequence[_Item], fraction: float) -> list[_Item]:
    count = min(len(items), math.ceil(round(fraction * len(items), 6)))
    return [items[k * len(items) // count] for k in range(count)]


def by_length(items: Sequence[_Item], length: Callable[[_Item], float], size: int) -> list[list[_Item]]:
    """Groups of like length, which need little padding. The longest come first, so a lack of memory shows early."""
    ordered = sorted(items, key=length, reverse=True)
    return [ordered[k : k + size] for k in range(0, len(ordered), size)]


def texts_per_batch(model: nn.Module, tokenizer: Any, table: DataTable) -> int:
    can_pad = tokenizer.pad_token is not None and getattr(getattr(model, "config", None), "pad_token_id", 0) is not None
    return (table.batch_size or _BATCH_SIZE) if can_pad else 1


def text_batches(
    rows: Sequence[Row], model: nn.Module, tokenizer: Any, table: DataTable, classes: Mapping[str, int] | None = None
) -> Iterator[tuple[Batch, list[Row]]]:
    """Each with its rows. `classes` turns their labels into those of the batch."""
    length = text_length(model, tokenizer, table)
    size = texts_per_batch(model, tokenizer, table)
    for group in by_length(rows, lambda row: len(row.text) + len(row.pair or ""), size):
        texts = [[shortened(row.text, tokenizer, length) for row in group]]
        if any(row.pair for row in group):
            texts.append([shortened(row.pair or "", tokenizer, length) for row in group])
        if embedders.kind(model) == "CrossEncoder" and len(texts) == 2:
            inputs = embedders.features(model, list(zip(*texts, strict=True)), length=length)
        else:
            inputs = tokenizer(*texts, padding=len(group) > 1, truncation=True, max_length=length, return_tensors="pt")
        labels = None if classes is None else torch.tensor([classes[str(row.label)] for row in group])
        yield Batch((), dict(inputs), labels), group


def shortened(text: str, tokenizer: Any, length: int) -> str:
    """A tokenizer would read all of a huge row before it cuts it to `length` tokens."""
    most = length * _MOST_CHARACTERS_PER_TOKEN
    return text[-most:] if getattr(tokenizer, "truncation_side", None) == "left" else text[:most]


def encoded_batches(
    windows: Sequence[tuple[dict[str, list[int]], Any]], model: nn.Module, tokenizer: Any, table: DataTable
) -> list[Batch]:
    """From the tokenizer's lists for each window of a text, and its example. Padding leaves the positions alone."""
    batches = []
    for group in by_length(windows, lambda each: len(each[0]["input_ids"]), texts_per_batch(model, tokenizer, table)):
        inputs, examples = zip(*group, strict=True)
        fills = {"input_ids": tokenizer.pad_token_id or 0}
        padded = {
            key: nn.utils.rnn.pad_sequence([torch.tensor(each[key]) for each in inputs], True, fills.get(key, 0))
            for key in inputs[0]
        }
        batches.append(Batch((), padded, None, examples))
    return batches


def tensor_batches(data: Tensors, table: DataTable, limit: int | None) -> Iterator[Batch]:
    size = table.batch_size or _BATCH_SIZE
    inputs = {name: tensor[:limit].split(size) for name, tensor in data.inputs.items()}
    labels = None if data.labels is None else data.labels[:limit].split(size)
    for k, parts in enumerate(zip(*inputs.values(), strict=True)):
        answers = None if labels is None else labels[k]
        yield (
            Batch(parts, {}, answers) if len(parts) == 1 else Batch((), dict(zip(inputs, parts, strict=True)), answers)
        )


def window_batches(found: list[Tensor], length: int, table: DataTable) -> list[Batch]:
    if not found:
        raise ConfigError("the text has fewer than two tokens")
    whole = [window for window in found if len(window) == length]
    size = table.batch_size or 1
    groups = *(whole[k : k + size] for k in range(0, len(whole), size)), found[len(whole) :]
    return [Batch((), {"input_ids": torch.stack(group)}, torch.stack(group)) for group in groups if group]
