"""The rows of Parquet files and of `datasets` objects. Pictures and recordings in them stay undecoded."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from sparseframe.errors import ConfigError, describe
from sparseframe.evaluation.data.cells import ClassName
from sparseframe.host.extras import require

MAX_BYTES = 2**32

_ROWS_AT_ONCE = 256


def parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    pyarrow = require("pyarrow", "reading Parquet")
    parquet = require("pyarrow.parquet", "reading Parquet")
    try:
        with parquet.ParquetFile(path) as file:
            about = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            yield from _rows(file.iter_batches(_ROWS_AT_ONCE), about.get("info", {}).get("features", {}))
    except (OSError, json.JSONDecodeError, pyarrow.ArrowException) as error:
        raise ConfigError(f"cannot read the file: {describe(error)}") from error


def dataset_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    if getattr(dataset, "format", {}).get("type") == "custom":  # its rows are what its transform makes of them
        return (row for row in dataset)
    features = dataset.features.to_dict() if dataset.features else {}
    return _rows(dataset.with_format("arrow").iter(_ROWS_AT_ONCE), features)


def _rows(tables: Iterable[Any], features: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    classes = {column: names for column, feature in features.items() if (names := _class_names(feature))}
    size = 0
    for table in tables:
        size += table.nbytes
        if size > MAX_BYTES:
            raise ConfigError(f"it holds more than the limit of {MAX_BYTES // 2**30} GiB")
        for row in table.to_pylist():
            yield row | {column: _named(row[column], names) for column, names in classes.items() if column in row}


def _class_names(feature: Any) -> dict[int, ClassName]:
    """Those of a column of `ClassLabel`, or of lists of it."""
    if isinstance(feature, list) and feature:
        return _class_names(feature[0])
    if not isinstance(feature, Mapping):
        return {}
    if feature.get("_type") != "ClassLabel":
        return _class_names(feature.get("feature"))
    names = dict(enumerate(map(ClassName, feature["names"])))
    for number, name in names.items():
        name.number = number
    return names


def _named(value: Any, names: Mapping[int, ClassName]) -> Any:
    return [_named(each, names) for each in value] if isinstance(value, list) else names.get(value, value)
