"""Rows with named columns, from a file of any kind or from Python."""

import abc
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from sparseframe.errors import ConfigError, Unsuited, some, suggest
from sparseframe.evaluation.data import arrow, delimited
from sparseframe.evaluation.data.cells import Cells
from sparseframe.evaluation.data.delimited import MAX_TEXT_BYTES, filled_lines, plain
from sparseframe.evaluation.settings import TEXT_COLUMN, read_text
from sparseframe.host.text import printable
from sparseframe.model import datasets

MAX_ROWS = 2**24

_DELIMITERS = {".csv": ",;\t", ".tsv": "\t,;"}
_LINES_SNIFFED = 20

Columns = tuple[str, ...]
Record = tuple[str, Any]
"""A row's place, such as "line 3", and the row."""


class Table(abc.ABC):
    """`notes` says what was guessed or left unread. Names of files in it are relative to `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.notes: list[str] = []

    @abc.abstractmethod
    def has(self, columns: Columns) -> bool: ...

    @abc.abstractmethod
    def _names(self) -> Iterable[str]:
        """Those of the columns, as far as they can be told."""

    @abc.abstractmethod
    def _records(self, first_column: str) -> Iterable[Record]: ...

    def choose(self, named: str | Sequence[str] | None, known: Sequence[Columns], key: str = "text_column") -> Columns:
        """The columns that the user has `named` under `key`, or else the first `known` ones that are there."""
        if named not in (None, TEXT_COLUMN):
            known = [(named,) if isinstance(named, str) else tuple(named or ())]
        found = next((columns for columns in known if self.has(columns)), None)
        if found is None:
            missing = next((name for name in known[0] if not self.has((name,))), known[0][-1])
            raise Unsuited(f'there is no column "{missing}"; set {key}. {suggest(plain(missing), self._names())}')
        if found != known[0] and len(known) > 1:
            self.notes.append(f"the input is read from {_quoted(found)}; {key} names other columns.")
        return found

    def rows(self, columns: Columns) -> Iterator[Cells]:
        """Once they have all been seen, a note names the columns that were not read."""
        names = dict[str, None]()
        read = set[str]()
        for count, (place, record) in enumerate(self._records(columns[0])):
            if count == MAX_ROWS:
                raise ConfigError(f"there are more rows than the limit of {MAX_ROWS:,}")
            names |= dict.fromkeys(record)
            yield Cells(place, record, read)
        if not names:
            raise ConfigError("the file holds no examples")
        self.notes += unread_notes(name for name in names if name not in read)


class Unnamed(Table):
    """Texts, or pairs of them, without columns. `content` is that of a .txt file."""

    def __init__(self, texts: Iterable[tuple[str, Sequence[str]]], content: str | None = None) -> None:
        super().__init__(Path())
        self.texts = texts
        self.content = content

    def has(self, columns: Columns) -> bool:
        return False

    def _names(self) -> Iterable[str]:
        return ()

    def _records(self, first_column: str) -> Iterable[Record]:
        return ()


class _Delimited(Table):
    def __init__(self, folder: Path, content: str, delimiters: str) -> None:
        super().__init__(folder)
        self._content = content
        self._delimiters = delimiters
        self._headers = delimited.possible_headers(content, delimiters)

    def has(self, columns: Columns) -> bool:
        return any(set(map(plain, columns)) <= set(header) for header in self._headers)

    def _names(self) -> Iterable[str]:
        return filter(None, self._headers[0]) if self._headers else ()

    def _records(self, first_column: str) -> Iterable[Record]:
        records = delimited.table_records(self._content, self._delimiters, first_column, self.notes)
        return ((f"line {line}", record) for line, record in records)


class _Keyed(Table):
    """Each row is a mapping, and the first one tells the columns."""

    def __init__(self, folder: Path, records: Callable[[], Iterable[Record]]) -> None:
        super().__init__(folder)
        self._given = records
        self._first = next((record for _, record in self._records("")), None)
        if self._first is None:
            raise ConfigError("it holds no examples")

    def has(self, columns: Columns) -> bool:
        return set(map(plain, columns)) <= set(self._names())

    def _names(self) -> Iterable[str]:
        return self._first or ()

    def _records(self, first_column: str) -> Iterable[Record]:
        for place, record in self._given():
            if not isinstance(record, Mapping):
                raise ConfigError(f"{place} is not a JSON object, or another mapping of columns")
            cells = {plain(str(key)): value for key, value in record.items()}
            if isinstance(cells.get("translation"), Mapping):  # as data sets of translations hold their languages
                cells |= {plain(key): value for key, value in cells.pop("translation").items()}
            yield place, cells


def open_table(source: Any, text_column: str | Sequence[str] = TEXT_COLUMN) -> Table:
    """`source` is a path, a `datasets` object, a data frame, or a sequence of texts, of pairs or of mappings."""
    if isinstance(source, Path):
        return _from_file(source, text_column if isinstance(text_column, str) else text_column[0])
    if datasets.is_dataset(source):
        return _Keyed(Path(), lambda: _numbered(arrow.dataset_rows(source)))
    if datasets.is_data_frame(source):
        return _Keyed(Path(), lambda: _numbered(source.astype(object).where(source.notna(), None).to_dict("records")))
    if isinstance(source[0], Mapping):
        return _Keyed(Path(), lambda: _numbered(source))
    return Unnamed((place, _texts(place, item)) for place, item in _numbered(source))


def read_json(path: Path) -> Any:
    """A .json file's value, or the list of them if it has one on each line, as `datasets` and pandas write it."""
    content = read_text(path, MAX_TEXT_BYTES)
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return [record for _, record in _json_lines(content)]
        raise ConfigError(f"line {error.lineno} is not valid JSON: {error.msg}") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"the file is not valid JSON: {error}") from error


def unread_notes(names: Iterable[str]) -> list[str]:
    listed = list(names)
    return [f"these columns are not read: {_quoted(listed)}."] if listed else []


def _quoted(names: Iterable[str]) -> str:
    return some((f'"{printable(name[:40])}"' for name in names), 8)


def _from_file(path: Path, text_column: str) -> Table:
    suffix = path.suffix.lower()
    if path.is_dir():
        raise Unsuited("it is a folder, and holds no pictures, no recordings and no corpus.jsonl")
    if suffix == ".parquet":
        return _Keyed(path.parent, lambda: _numbered(arrow.parquet_rows(path)))
    if suffix == ".json":
        value = read_json(path)
        return _Keyed(path.parent, lambda: _numbered(value if isinstance(value, list) else [value]))
    if suffix not in (".txt", ".jsonl", *_DELIMITERS):
        problem = "a data file must end in .txt, .csv, .tsv, .json, .jsonl, .parquet, .conll, .iob2 or .safetensors"
        raise Unsuited(problem if suffix else "there is no such folder" if not path.exists() else problem)
    content = read_text(path, MAX_TEXT_BYTES)
    if not content.strip():
        raise ConfigError("the file is empty")
    if suffix == ".txt":
        return _from_txt(path.parent, content, text_column)
    if suffix == ".jsonl":
        return _Keyed(path.parent, lambda: _json_lines(content))
    return _Delimited(path.parent, content, _DELIMITERS[suffix])


def _from_txt(folder: Path, content: str, text_column: str) -> Table:
    notes: list[str] = []
    table: Table
    if _starts_with_records(content, text_column):
        table = _Keyed(folder, lambda: _json_lines(content))
    elif delimiter := delimited.delimiter_in_txt(content, text_column, notes):
        table = _Delimited(folder, content, delimiter)
    else:
        table = Unnamed(((f"line {number}", [line.strip()]) for number, line in filled_lines(content)), content)
    table.notes += notes if isinstance(table, Unnamed) else [*notes, "it has named columns, and was read as a table."]
    return table


def _starts_with_records(content: str, text_column: str) -> bool:
    lines = (plain(line) for _, line in islice(filled_lines(content), _LINES_SNIFFED))
    return all(line.startswith("{") and line.endswith("}") and f'"{plain(text_column)}"' in line for line in lines)


def _json_lines(content: str) -> Iterator[Record]:
    for number, line in filled_lines(content):
        try:
            yield f"line {number}", json.loads(line)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"line {number} is not valid JSON: {getattr(error, 'msg', error)}") from error


def _numbered(rows: Iterable[Any]) -> Iterator[Record]:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _texts(place: str, item: object) -> Sequence[str]:
    texts = [item] if isinstance(item, str) else item
    if not isinstance(texts, list | tuple) or len(texts) not in (1, 2) or not all(isinstance(t, str) for t in texts):
        raise ConfigError(
            f"{place} is neither a text nor a pair of texts, but {item!r:.60}; a row with a label is a dict"
        )
    return texts
