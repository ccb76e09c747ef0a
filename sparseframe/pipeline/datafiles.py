"""Reads data files, before there is a model: .txt, .csv, .tsv, .jsonl and .safetensors."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import attrs
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from sparseframe.errors import ConfigError, describe, some, suggest
from sparseframe.pipeline.config import read_text

MAX_TEXT_BYTES = 2**30
_HEADER_WITHIN = 20  # rows; a spreadsheet may have a title above it
_LABEL_NAMES = ("label", "labels")


@attrs.frozen
class Row:
    line: int
    text: str
    label: str | None = None


@attrs.frozen(eq=False)
class Texts:
    """The rows that are not blank, and the text that a language model reads: a .txt as it is, else the rows joined."""

    rows: list[Row]
    whole: str
    notes: tuple[str, ...] = ()


@attrs.frozen(eq=False)
class Tensors:
    """A model's inputs by name, with the examples along the first axis."""

    inputs: dict[str, Tensor]
    labels: Tensor | None
    notes: tuple[str, ...] = ()


def read_data(path: Path, text_column: str, label_column: str | None, *, labelled: bool) -> Texts | Tensors:
    """`labelled` asks for the labels: those of `label_column`, or else of a column named label, if there is one."""
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        return _tensors(path, label_column, labelled)
    if suffix not in (".txt", ".csv", ".tsv", ".jsonl"):
        raise ConfigError("a data file must end in .txt, .csv, .tsv, .jsonl or .safetensors")
    content = read_text(path, MAX_TEXT_BYTES)
    if not content.strip():
        raise ConfigError("the file is empty")
    notes: list[str] = []
    if suffix == ".txt":
        if labelled and label_column:
            raise ConfigError(f'a .txt file has no columns, so none is "{label_column}"')
        rows = [Row(number, line.strip()) for number, line in _lines(content)]
    else:
        records = _json_records(content) if suffix == ".jsonl" else _table_records(content, suffix, text_column, notes)
        rows = [_row(line, record, text_column, label_column, labelled) for line, record in records]
    if not rows:
        raise ConfigError("the file holds no examples")
    if len(lines := {row.label is None: row.line for row in reversed(rows)}) > 1:
        raise ConfigError(f"line {lines[True]} has no label, and line {lines[False]} has one")
    return Texts(rows, content if suffix == ".txt" else "\n\n".join(row.text for row in rows), tuple(notes))


def _lines(content: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(content.split("\n"), 1) if line.strip())


def _plain(name: str) -> str:
    return name.strip().casefold()


def _row(line: int, record: dict[str, object], text_column: str, label_column: str | None, labelled: bool) -> Row:
    def cell(column: str) -> object:
        if _plain(column) not in record:
            raise ConfigError(f'line {line} has no "{column}". {suggest(_plain(column), record)}')
        if record[_plain(column)] is None or not str(record[_plain(column)]).strip():
            raise ConfigError(f'line {line}: its "{column}" is empty')
        return record[_plain(column)]

    if not isinstance(text := cell(text_column), str):
        raise ConfigError(f'line {line}: its "{text_column}" is not text')
    column = label_column or next((name for name in _LABEL_NAMES if name in record), None)
    return Row(line, text.strip(), str(cell(column)).strip() if labelled and column else None)


def _json_records(content: str) -> Iterator[tuple[int, dict[str, object]]]:
    for number, line in _lines(content):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"line {number} is not valid JSON: {getattr(error, 'msg', error)}") from error
        if not isinstance(record, dict):
            raise ConfigError(f"line {number} is not a JSON object")
        yield number, {_plain(key): value for key, value in record.items()}


def _table_records(
    content: str, suffix: str, text_column: str, notes: list[str]
) -> Iterator[tuple[int, dict[str, object]]]:
    delimiter, header_line, header = _find_header(content, "\t,;" if suffix == ".tsv" else ",;\t", text_column)
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise ConfigError(f'line {header_line}: two columns are called "{repeated[0]}"')
    if delimiter == "\t":
        _refuse_broken_cells(content)
    *titles, table = content.split("\n", header_line - 1)
    numbers = [number for number, title in enumerate(titles, 1) if title.strip(" ,;\t")]
    notes += [f"line {number} is above the header, and was taken for a title." for number in numbers]
    joined = []
    for line, cells in _cells("\n" * len(titles) + table, delimiter):
        if line > header_line and any(cell.strip() for cell in cells):
            if breaks := sum(cell.count("\n") for cell in cells):
                joined.append(f"{line} to {line + breaks}")
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ConfigError(f"line {line} has {len(cells)} fields, and the header has {len(header)}")
            yield line, dict(zip(header, [*cells, *[""] * len(header)], strict=False))
    notes += [f"quotes join several lines into one row, at lines {some(joined)}."] if joined else []


def _find_header(content: str, delimiters: str, text_column: str) -> tuple[str, int, list[str]]:
    """The first row that names the text column, by whichever delimiter splits it into the most columns."""
    rows = [
        (delimiter, line, [_plain(cell) for cell in cells])
        for delimiter in delimiters
        for line, cells in islice(_cells(content, delimiter, strict=False), _HEADER_WITHIN)
    ]
    if found := [row for row in rows if _plain(text_column) in row[2]]:
        return min(found, key=lambda row: (row[1], -len(row[2])))
    first = max((cells for _, line, cells in rows if line == 1), key=len, default=[])
    raise ConfigError(f'there is no column "{text_column}"; set text_column. {suggest(_plain(text_column), first)}')


def _cells(content: str, delimiter: str, *, strict: bool = True) -> Iterable[tuple[int, list[str]]]:
    if delimiter == "\t":
        # In a TSV a quote is an ordinary character, or one at a sentence's start would swallow the rows after it.
        yield from ((number, [_unquoted(cell) for cell in line.split("\t")]) for number, line in _lines(content))
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_BYTES))
    reader, line = csv.reader(io.StringIO(content), delimiter=delimiter, skipinitialspace=True, strict=strict), 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ConfigError(f"line {line} has an unmatched quote: {error}") from error


def _refuse_broken_cells(content: str) -> None:
    for cell in re.finditer(r'(?<![^\t\n])"(?:[^"\t]|"")*+"(?![^\t\n])', content):
        if "\n" in cell[0]:
            first, last = (content.count("\n", 0, place) + 1 for place in cell.span())
            raise ConfigError(
                f"lines {first} to {last} may be one quoted cell or several rows; save the file as .csv or .jsonl"
            )


def _unquoted(cell: str) -> str:
    """Undo the quoting that spreadsheets put around a whole cell."""
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")*+"', cell) else cell


def _tensors(path: Path, label_column: str | None, labelled: bool) -> Tensors:
    try:
        inputs = load_file(path)
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"cannot read the file: {describe(error)}") from error
    if labelled and label_column and label_column not in inputs:
        raise ConfigError(f'there is no tensor "{label_column}". {suggest(label_column, inputs)}')
    counts = {name: len(tensor) if tensor.dim() else 0 for name, tensor in inputs.items()}
    labels = inputs.pop(label_column or next((name for name in _LABEL_NAMES if name in inputs), ""), None)
    if not inputs or len(set(counts.values())) != 1 or 0 in counts.values():
        raise ConfigError(
            f"it must hold inputs, all with the same count of examples along the first axis; found {counts}"
        )
    return Tensors(inputs, labels if labelled else None)
