"""Turns data into batches for one model."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparseframe.errors import ConfigError, suggest
from sparseframe.evaluation.datafiles import Row, Tensors
from sparseframe.evaluation.settings import DataTable
from sparseframe.model import embedders, huggingface
from sparseframe.model.batch import Batch

_BATCH_SIZE = 16
_MOST_CHARACTERS_PER_TOKEN = 100

_Item = TypeVar("_Item")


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


def row_groups(rows: list[Row], model: nn.Module, tokenizer: Any, table: DataTable) -> list[list[Row]]:
    can_pad = tokenizer.pad_token is not None and getattr(getattr(model, "config", None), "pad_token_id", 0) is not None
    size = (table.batch_size or _BATCH_SIZE) if can_pad else 1
    return [rows[k : k + size] for k in range(0, len(rows), size)]


def class_labels(rows: list[Row], model: nn.Module, table: DataTable) -> dict[Row, int] | None:
    if rows[0].label is not None and huggingface.is_classifier(model):
        return _classes(rows, getattr(getattr(model, "config", None), "id2label", None))
    if rows[0].label is not None and table.label_column:
        raise ConfigError(f"label_column is set, but {type(model).__name__} does not classify whole texts")
    return None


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


def sentence_batch(rows: list[Row], tokenizer: Any, length: int, classes: dict[Row, int] | None) -> Batch:
    most = length * _MOST_CHARACTERS_PER_TOKEN  # a tokenizer would read all of a huge row before it cuts it
    kept = slice(-most, None) if getattr(tokenizer, "truncation_side", None) == "left" else slice(most)
    texts = [[row.text[kept] for row in rows]]
    if any(row.pair for row in rows):
        texts.append([(row.pair or "")[kept] for row in rows])
    inputs = tokenizer(*texts, padding=len(rows) > 1, truncation=True, max_length=length, return_tensors="pt")
    return Batch((), dict(inputs), None if classes is None else torch.tensor([classes[row] for row in rows]))


def _classes(rows: list[Row], names: Mapping[int, str] | None) -> dict[Row, int]:
    """Where names are numbers too, as stars are, the whole file is read as names if it can be, and else as numbers."""
    labels = {row: _spelt(row.label) for row in rows}
    by_name = {_spelt(name): int(number) for number, name in (names or {}).items()}
    numbers = {label: int(label) for label in labels.values() if re.fullmatch(r"[0-9]{1,9}", label)}
    numbers = {label: number for label, number in numbers.items() if names is None or number < len(names)}
    known = numbers | by_name
    if any(known[label] != number for label, number in numbers.items()):
        known = max(by_name, numbers, key=lambda reading: sum(label in reading for label in labels.values()))
    if row := next((row for row, label in labels.items() if label not in known), None):
        choices = [*map(str, (names or {}).values()), *map(str, names or ())]
        problem = "mixes class names and numbers" if labels[row] in numbers | by_name else "is not a class of the model"
        advice = suggest(str(row.label), choices)
        if re.fullmatch(r"-\d+", labels[row]):
            advice += " Data sets mark an example without an answer by -1: leave out such rows, or the column."
        raise ConfigError(f'line {row.line}: "{row.label}" {problem}. {advice}')
    return {row: known[label] for row, label in labels.items()}


def _spelt(label: object) -> str:
    return re.sub(r"^([+-]?\d+)\.0*$", r"\1", str(label).casefold())
