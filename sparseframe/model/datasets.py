"""All that sparseframe knows about the objects of `datasets` and pandas, which it never imports."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from sparseframe.errors import ConfigError, some

_RANKS = {"input_ids": 1, "input_values": 1, "input_features": 2, "pixel_values": 3}  # of one example
_OTHER_INPUTS = "attention_mask", "token_type_ids", "decoder_input_ids", "decoder_attention_mask", "labels", "label"


def is_dataset(data: Any) -> bool:
    """Raises `ConfigError` for a whole set of splits."""
    if isinstance(data, dict) and _is_a(data, "DatasetDict", "IterableDatasetDict"):
        raise ConfigError(f"this data set has splits; pass one of them: {some(map(str, data))}")
    return _is_a(data, "Dataset", "IterableDataset")


def holds_inputs(dataset: Any) -> bool:
    """Whether its rows are a model's arguments, and not texts or pictures for a task to read."""
    if _RANKS.keys() & set(dataset.column_names or ()):
        return True
    is_formatted = getattr(dataset, "format", {}).get("type") in ("torch", "custom") or not dataset.column_names
    first: dict[str, Any] = next(iter(dataset), {}) if is_formatted else {}
    return any(key in _RANKS or (isinstance(value, Tensor) and value.dim()) for key, value in first.items())


def batches(dataset: Any) -> Iterator[Any]:
    """Each row of a tokenized data set is a batch of one. Rows that are whole batches stay as they are."""
    is_custom = getattr(dataset, "format", {}).get("type") == "custom"
    is_tokenized = not is_custom and _RANKS.keys() & set(dataset.column_names or next(iter(dataset), ()))
    for row in dataset.with_format("torch") if is_tokenized else dataset:
        if any(isinstance(row.get(key), Tensor) and row[key].dim() == rank for key, rank in _RANKS.items()):
            inputs = {key: row[key][None] for key in (*_RANKS, *_OTHER_INPUTS) if isinstance(row.get(key), Tensor)}
            yield {"labels" if key == "label" else key: tensor for key, tensor in inputs.items()}
        else:
            yield row


def is_data_frame(data: object) -> bool:
    return isinstance(data, getattr(sys.modules.get("pandas"), "DataFrame", ()))


def is_column(data: object) -> bool:
    return _is_a(data, "Column", "IterableColumn")


def _is_a(data: object, *classes: str) -> bool:
    """A module of the user's may be called datasets too."""
    library = sys.modules.get("datasets")
    return hasattr(library, "load_dataset") and isinstance(data, tuple(getattr(library, name, ()) for name in classes))
