"""Reads texts, alone or in pairs, and files of ready tensors."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from sparseframe.errors import ConfigError, Unsuited, describe, suggest
from sparseframe.evaluation.data.cells import check_all_labelled
from sparseframe.evaluation.data.delimited import LABEL_NAMES, plain
from sparseframe.evaluation.data.tables import Columns, Table, Unnamed, open_table, unread_notes

TEXT_COLUMNS: Sequence[Columns] = (
    ("text",),
    ("sentence1", "sentence2"),
    ("sentence_a", "sentence_b"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("sentence",),
)

_PAIR_NAME = "text_pair"


@attrs.frozen
class Row:
    """`place` is such as "line 3". `pair` is the second text, for a model that reads two."""

    place: str
    text: str
    label: str | None = None
    pair: str | None = None


@attrs.frozen(eq=False)
class Texts:
    """The rows that are not blank, and the text that a language model reads: a .txt as it is, else the rows joined.

    `columns` are those of the texts, if it is a table.
    """

    rows: list[Row]
    whole: str
    notes: tuple[str, ...] = ()
    columns: Columns = ()


@attrs.frozen(eq=False)
class Tensors:
    """A model's inputs by name, with the examples along the first axis."""

    inputs: dict[str, Tensor]
    labels: Tensor | None
    notes: tuple[str, ...] = ()


def read_data(
    source: Any,
    text_column: str | Sequence[str],
    label_column: str | None,
    *,
    labelled: bool,
    known: Sequence[Columns] = TEXT_COLUMNS,
    label_names: Sequence[str] = LABEL_NAMES,
) -> Texts | Tensors:
    """`labelled` asks for the labels: those of `label_column`, or else of the first of `label_names` that is there."""
    if isinstance(source, Path) and source.suffix.lower() == ".safetensors":
        return _tensors(source, label_column, labelled)
    table = open_table(source, text_column)
    columns: Columns = ()
    if isinstance(table, Unnamed):
        if labelled and label_column:
            raise Unsuited(f'plain text has no columns, so none is "{label_column}"')
        rows = [Row(place, texts[0], pair=texts[1] if texts[1:] else None) for place, texts in table.texts]
    else:
        columns = table.choose(text_column, known)
        rows = _rows(table, columns, label_column if labelled else None, label_names if labelled else ())
    whole = getattr(table, "content", None)
    if whole is None:
        whole = "\n\n".join(row.text if row.pair is None else f"{row.text}\n{row.pair}" for row in rows)
    elif not isinstance(text_column, str):
        table.notes.append("it has no columns, so each line is one text, and no pair.")
    return Texts(rows, whole, tuple(table.notes), columns)


def _rows(table: Table, columns: Columns, label_column: str | None, label_names: Sequence[str]) -> list[Row]:
    rows: list[Row] = []
    for cells in table.rows(columns):
        if not rows and isinstance(cells.value(columns[0]), list):
            raise Unsuited(str(cells.error(columns[0], "is not text")))
        pair = next(iter(columns[1:]), None)
        if pair is None and plain(columns[0]) != _PAIR_NAME and cells.is_filled(_PAIR_NAME):
            pair = _PAIR_NAME
        label = cells.find(label_column, label_names)
        rows.append(Row(cells.place, cells.text(columns[0]), label and cells.label(label), pair and cells.text(pair)))
    check_all_labelled(rows)
    pairs = sum(row.pair is not None for row in rows)
    if pairs and len(columns) == 1:
        table.notes.append(f'"{_PAIR_NAME}" is read as the second text, in {pairs:,} of the {len(rows):,} examples.')
    return rows


def _tensors(path: Path, label_column: str | None, labelled: bool) -> Tensors:
    try:
        inputs = load_file(path)
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"cannot read the file: {describe(error)}") from error
    if labelled and label_column and label_column not in inputs:
        raise ConfigError(f'there is no tensor "{label_column}". {suggest(label_column, inputs)}')
    counts = {name: len(tensor) if tensor.dim() else 0 for name, tensor in inputs.items()}
    label_name = label_column or next((name for name in LABEL_NAMES if name in inputs), "")
    labels = inputs.pop(label_name, None)
    if not inputs or len(set(counts.values())) != 1 or 0 in counts.values():
        raise ConfigError(
            f"it must hold inputs, all with the same count of examples along the first axis; found {counts}"
        )
    if labelled or labels is None:
        return Tensors(inputs, labels)
    return Tensors(inputs, None, tuple(unread_notes([label_name])))
