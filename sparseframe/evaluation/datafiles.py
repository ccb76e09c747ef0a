"""Reads data files, before there is a model: .txt, .csv, .tsv, .jsonl and .safetensors."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import attrs
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from sparseframe.errors import ConfigError, describe, some, suggest
from sparseframe.evaluation.settings import read_text
from sparseframe.evaluation.tables import (
    LABEL_NAMES,
    MAX_TEXT_BYTES,
    Record,
    delimiter_in_txt,
    filled_lines,
    plain,
    table_records,
)
from sparseframe.host.text import printable

_PAIR_NAME = "text_pair"
_DELIMITERS = {".csv": ",;\t", ".tsv": "\t,;"}
_LINES_SNIFFED = 20


@attrs.frozen
class Row:
    """`pair` is the second text, for a model that reads two."""

    line: int
    text: str
    label: str | None = None
    pair: str | None = None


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


def read_data(
    path: Path, text_column: str | Sequence[str], label_column: str | None, *, labelled: bool
) -> Texts | Tensors:
    """`labelled` asks for the labels: those of `label_column`, or else of a column named label, if there is one."""
    suffix = path.suffix.lower()
    texts = [text_column] if isinstance(text_column, str) else list(text_column)
    if suffix == ".safetensors":
        return _tensors(path, label_column, labelled)
    if suffix not in (".txt", ".csv", ".tsv", ".jsonl"):
        raise ConfigError("a data file must end in .txt, .csv, .tsv, .jsonl or .safetensors")
    content = read_text(path, MAX_TEXT_BYTES)
    if not content.strip():
        raise ConfigError("the file is empty")

    notes: list[str] = []
    delimiters = _DELIMITERS.get(suffix)
    is_json = suffix == ".jsonl" or (suffix == ".txt" and _starts_with_records(content, texts[0]))
    if suffix == ".txt":
        delimiters = None if is_json else delimiter_in_txt(content, texts[0], notes)
        if not is_json and delimiters is None:
            if (labelled and label_column) or texts[1:]:
                raise ConfigError(f'a .txt file has no columns, so none is "{label_column or texts[1]}"')
            return Texts([Row(number, line.strip()) for number, line in filled_lines(content)], content, tuple(notes))
        notes.append("it has named columns, and was read as a table.")
    records = table_records(content, delimiters, texts[0], notes) if delimiters else _json_records(content)
    rows = _rows(records, texts, label_column, labelled, notes)
    whole = "\n\n".join(row.text if row.pair is None else f"{row.text}\n{row.pair}" for row in rows)
    return Texts(rows, whole, tuple(notes))


def _starts_with_records(content: str, text_column: str) -> bool:
    lines = (plain(line) for _, line in islice(filled_lines(content), _LINES_SNIFFED))
    return all(line.startswith("{") and line.endswith("}") and f'"{plain(text_column)}"' in line for line in lines)


def _rows(
    records: Iterable[Record], texts: list[str], label_column: str | None, labelled: bool, notes: list[str]
) -> list[Row]:
    rows = []
    unread = dict[str, None]()
    for line, record in records:
        has_pair = str(record.get(_PAIR_NAME) or "").strip() and plain(texts[0]) != _PAIR_NAME
        pair = texts[1] if texts[1:] else _PAIR_NAME if has_pair else None
        label = label_column or next((name for name in LABEL_NAMES if name in record), None)
        label = label if labelled else None
        rows.append(
            Row(
                line,
                text=_text(line, record, texts[0]),
                label=label and str(_cell(line, record, label)).strip(),
                pair=pair and _text(line, record, pair),
            )
        )
        read = {plain(column) for column in (texts[0], pair, label) if column}
        unread |= dict.fromkeys(name for name in record if name not in read)
    if not rows:
        raise ConfigError("the file holds no examples")
    lines = {row.label is None: row.line for row in reversed(rows)}
    if len(lines) > 1:
        raise ConfigError(f"line {lines[True]} has no label, and line {lines[False]} has one")
    if not texts[1:] and (pairs := sum(row.pair is not None for row in rows)):
        notes.append(f'"{_PAIR_NAME}" is read as the second text, in {pairs:,} of the {len(rows):,} examples.')
        unread.pop(_PAIR_NAME, None)
    notes += _unread_notes(unread)
    return rows


def _unread_notes(names: Iterable[str]) -> list[str]:
    quoted = [f'"{printable(name[:40])}"' for name in names]
    return [f"these columns are not read: {some(quoted, 8)}."] if quoted else []


def _cell(line: int, record: dict[str, object], column: str) -> object:
    if plain(column) not in record:
        raise ConfigError(f'line {line} has no "{column}". {suggest(plain(column), record)}')
    value = record[plain(column)]
    if value is None or not str(value).strip():
        raise ConfigError(f'line {line}: its "{column}" is empty')
    if broken := re.search("[\ud800-\udfff]", str(value)):
        raise ConfigError(
            f'line {line}: its "{column}" holds {broken[0]!a}, which is half of a surrogate pair; '
            "the text was probably cut within an emoji"
        )
    return value


def _text(line: int, record: dict[str, object], column: str) -> str:
    text = _cell(line, record, column)
    if not isinstance(text, str):
        raise ConfigError(f'line {line}: its "{column}" is not text')
    return text.strip()


def _json_records(content: str) -> Iterator[Record]:
    for number, line in filled_lines(content):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"line {number} is not valid JSON: {getattr(error, 'msg', error)}") from error
        if not isinstance(record, dict):
            raise ConfigError(f"line {number} is not a JSON object")
        yield number, {plain(key): value for key, value in record.items()}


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
    return Tensors(inputs, None, tuple(_unread_notes([label_name])))
