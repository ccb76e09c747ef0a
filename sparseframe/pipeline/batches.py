"""Turns data into batches for one model."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.errors import ConfigError, suggest
from sparseframe.model import huggingface
from sparseframe.model.batch import Batch
from sparseframe.pipeline.config import DataTable
from sparseframe.pipeline.datafiles import Row, Tensors, Texts

_BATCH_SIZE = 16


def make_batches(
    data: Texts | Tensors, model: nn.Module, tokenizer: Any, table: DataTable, limit: int | None
) -> list[Batch]:
    """Batches of the first `limit` examples: rows, or windows of packed text for a language model."""
    if isinstance(data, Tensors):
        return list(_tensor_batches(data, table.batch_size or _BATCH_SIZE, limit))
    if not hasattr(tokenizer, "encode"):
        raise ConfigError("text needs a model with a tokenizer; give any other model a .safetensors file of inputs")
    length = min(table.max_length, context_length(model, tokenizer))
    if huggingface.is_causal_language_model(model):
        return list(_windows(data.whole, tokenizer, length, table.batch_size or 1, limit))
    can_pad = tokenizer.pad_token is not None and getattr(getattr(model, "config", None), "pad_token_id", 0) is not None
    size, rows = (table.batch_size or _BATCH_SIZE) if can_pad else 1, data.rows[:limit]
    classes = None
    if rows[0].label is not None and huggingface.is_classifier(model):
        classes = _classes(data.rows, getattr(getattr(model, "config", None), "id2label", None))
    elif rows[0].label is not None and table.label_column:
        raise ConfigError(f"label_column is set, but {type(model).__name__} does not classify whole texts")
    return [_sentences(rows[k : k + size], model, tokenizer, length, classes) for k in range(0, len(rows), size)]


def context_length(model: nn.Module, tokenizer: Any) -> int:
    """The most tokens that the model takes."""
    limits = (
        getattr(getattr(model, "config", None), "max_position_embeddings", None),
        getattr(tokenizer, "model_max_length", None),
    )
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=2**31)


def token_batch(model: Any, inputs: Mapping[str, Tensor], labels: Tensor | None = None) -> Batch:
    """A batch of token inputs. An encoder-decoder is given the same tokens to decode."""
    kwargs = dict(inputs)
    if huggingface.decodes(model):
        start = getattr(model.config, "decoder_start_token_id", None) or 0
        kwargs["decoder_input_ids"] = nn.functional.pad(kwargs["input_ids"][:, :-1], (1, 0), value=start)
        if "attention_mask" in kwargs:
            kwargs["decoder_attention_mask"] = kwargs["attention_mask"]
    return Batch((), kwargs, labels)


def _tensor_batches(data: Tensors, size: int, limit: int | None) -> Iterator[Batch]:
    inputs = {name: tensor[:limit].split(size) for name, tensor in data.inputs.items()}
    labels = None if data.labels is None else data.labels[:limit].split(size)
    for k, parts in enumerate(zip(*inputs.values(), strict=True)):
        answers = None if labels is None else labels[k]
        yield (
            Batch(parts, {}, answers) if len(parts) == 1 else Batch((), dict(zip(inputs, parts, strict=True)), answers)
        )


def _windows(text: str, tokenizer: Any, length: int, size: int, limit: int | None) -> Iterator[Batch]:
    tokens = torch.tensor(tokenizer.encode(text, add_special_tokens=False, verbose=False))
    windows = [window for window in tokens.split(length) if len(window) > 1][:limit]
    if not windows:
        raise ConfigError("the text has fewer than two tokens")
    whole = [window for window in windows if len(window) == length]
    for group in *(whole[k : k + size] for k in range(0, len(whole), size)), windows[len(whole) :]:
        if group:
            yield Batch((), {"input_ids": torch.stack(group)}, torch.stack(group))


def _sentences(rows: list[Row], model: Any, tokenizer: Any, length: int, classes: dict[Row, int] | None) -> Batch:
    texts = [row.text for row in rows]
    inputs = tokenizer(texts, padding=len(rows) > 1, truncation=True, max_length=length, return_tensors="pt")
    return token_batch(model, inputs, None if classes is None else torch.tensor([classes[row] for row in rows]))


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
        raise ConfigError(f'line {row.line}: "{row.label}" {problem}. {suggest(str(row.label), choices)}')
    return {row: known[label] for row, label in labels.items()}


def _spelt(label: object) -> str:
    return re.sub(r"^([+-]?\d+)\.0*$", r"\1", str(label).casefold())
