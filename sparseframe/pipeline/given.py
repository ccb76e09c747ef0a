"""The arguments of `Pipeline.run`. Data among them is either ready batches, or examples for the task to read."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

import attrs
from torch import nn

from sparseframe.errors import located
from sparseframe.evaluation.data.tables import MAX_ROWS
from sparseframe.evaluation.settings import DataTable
from sparseframe.evaluation.tasks.choice import DataSource
from sparseframe.model import datasets, huggingface
from sparseframe.model.batch import tensors_in
from sparseframe.pipeline.config import resolve
from sparseframe.pipeline.destinations import PathLike

Data = Iterable[Any] | PathLike


@attrs.frozen(kw_only=True, eq=False)
class Given:
    """They override the file's tables. With `keeps_model` it is not changed, and all ranks measure."""

    model: nn.Module | None = None
    data: Any = None
    evaluation: Any = None
    tokenizer: Any = None
    output: PathLike | None = None
    html: PathLike | None = None
    measure: bool = True
    keeps_model: bool = False


def is_function(evaluation: object) -> bool:
    return callable(evaluation) and not isinstance(evaluation, Iterable)


def data_sources(table: DataTable, base: Path, given: Given) -> tuple[dict[str, DataSource], Given]:
    """What a task is to read for "calibration" and "evaluation", and the arguments without that."""
    sources = {}
    left: dict[str, Any] = {}
    for key, argument in ("calibration", "data"), ("evaluation", "evaluation"):
        value = getattr(given, argument)
        name = getattr(table, key)
        if value is None and name is not None:
            sources[key] = DataSource(resolve(base, name), resolve(base, name).name, f"data.{key}: {name}")
        elif isinstance(value, str | os.PathLike):
            path = resolve(Path(), os.fspath(value))
            sources[key] = DataSource(path, path.name, f"{argument}: {value!s:.200}")
        elif value is not None:
            with located(argument):
                value, is_raw = _examined(value, _takes_rows(given))
            sources |= {key: DataSource(value, argument, argument)} if is_raw else {}
        left[argument] = None if key in sources else value
    return sources, attrs.evolve(given, **left)


def _examined(data: Any, takes_rows: bool) -> tuple[Any, bool]:
    """The data, with nothing taken from it, and whether it holds examples and not batches."""
    if datasets.is_dataset(data):
        return data, not datasets.holds_inputs(data)
    if datasets.is_data_frame(data):
        return data, True
    if takes_rows and _is_slice(data):
        data = [dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)]
    is_listed = isinstance(data, list | tuple | Iterator) or hasattr(data, "tolist") or datasets.is_column(data)
    if not is_listed or not getattr(data, "shape", True):  # a DataLoader would start its workers
        return data, False
    first = list(islice(data, 1))
    data = chain(first, data) if isinstance(data, Iterator) else data
    if not first or any(True for _ in tensors_in(first)):
        return data, False
    parts = first[0] if isinstance(first[0], list | tuple) else first
    is_raw = takes_rows if isinstance(first[0], Mapping) else any(isinstance(part, str) for part in parts[:1])
    return (list(islice(data, MAX_ROWS + 1)), True) if is_raw else (data, False)


def _is_slice(data: Any) -> bool:
    """Whether it is a list for each column, as `dataset[:10]` is."""
    are_lists = isinstance(data, dict) and all(isinstance(column, list) for column in data.values())
    return are_lists and len(set(map(len, data.values()))) == 1 and "input_ids" not in data


def _takes_rows(given: Given) -> bool:
    """To a model of the user's own, a mapping without tensors may well be its arguments."""
    if not isinstance(given.model, nn.Module) or given.tokenizer is not None or hasattr(given.model, "pretrained_cfg"):
        return True
    return any(map(huggingface.is_model, given.model.modules()))
