"""Finds pictures and recordings, with their labels: in a folder, or through a table. It decodes none."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import attrs

from sparseframe.errors import ConfigError, Unsuited, located, some
from sparseframe.evaluation.data.cells import Cells, check_all_labelled
from sparseframe.evaluation.data.tables import MAX_ROWS, open_table
from sparseframe.evaluation.settings import DataTable
from sparseframe.host.text import printable

_FILE_COLUMNS = "file_name", "filename", "file", "path", "file_path"
_METADATA = "metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet"


@attrs.frozen
class Kind:
    """What its files are called, the columns that name them, and those of their labels."""

    noun: str
    suffixes: tuple[str, ...]
    columns: tuple[str, ...]
    labels: tuple[str, ...]


@attrs.frozen(eq=False)
class Item:
    """`content` is a path, a file's bytes, or an object from Python."""

    place: str
    content: Any
    label: str | None = None

    def opened(self) -> Any:
        return io.BytesIO(self.content) if isinstance(self.content, bytes) else self.content


@attrs.frozen(eq=False)
class Media:
    """`in_folders` says that the labels are the names of folders."""

    rows: list[Item]
    notes: tuple[str, ...] = ()
    in_folders: bool = False


def metadata_of(source: Any) -> Any:
    """The table in a folder that lists its files, if there is one, and else the source itself."""
    listed = (source / name for name in _METADATA) if isinstance(source, Path) else ()
    return next((path for path in listed if path.is_file()), source)


def is_folder(source: Any) -> bool:
    return isinstance(source, Path) and source.is_dir()


def read_table(source: Any, kind: Kind, settings: DataTable, label_column: str | None, labelled: bool) -> Media:
    table = open_table(source, settings.file_column or kind.columns[0])
    known = [(name,) for name in (*kind.columns, *_FILE_COLUMNS)]
    (column,) = table.choose(settings.file_column, known, "file_column")
    rows: list[Item] = []
    for cells in table.rows((column,)):
        value = cells.value(column)
        is_other = isinstance(value, str) and column in _FILE_COLUMNS and not value.lower().endswith(kind.suffixes)
        if is_other and not rows and settings.file_column is None:
            raise Unsuited(str(cells.error(column, f"is the name of no {kind.noun}")))
        label = cells.find(label_column, kind.labels) if labelled else None
        rows.append(Item(cells.place, _content(cells, column, table.folder, kind), label and cells.label(label)))
    check_all_labelled(rows)
    return Media(rows, tuple(table.notes))


def files_in(folder: Path, kind: Kind, expected: Sequence[str] = ()) -> tuple[list[Item], list[str]]:
    """All of that kind, however deep, and a note on any others but those with an `expected` suffix."""
    found = []
    others = []
    for path in _visible_files(folder):
        name = printable(path.relative_to(folder).as_posix())
        if path.suffix.lower() in kind.suffixes:
            found.append(Item(name, path))
        elif path.suffix.lower() not in expected:
            others.append(name)
        if len(found) + len(others) > MAX_ROWS:
            raise ConfigError(f"it holds more files than the limit of {MAX_ROWS:,}")
    if not found:
        raise Unsuited(f"the folder holds no {kind.noun}, whose name would end in {some(kind.suffixes, 6)}")
    return found, [f"these files are no {kind.noun}s, and are not read: {some(others)}."] if others else []


def interleaved(items: Sequence[Item]) -> list[Item]:
    """One of each label in turn, so that a limit leaves out no class."""
    classes: dict[str | None, list[Item]] = {}
    for item in items:
        classes.setdefault(item.label, []).append(item)
    return [item for item in chain.from_iterable(zip_longest(*classes.values())) if item is not None]


def _visible_files(folder: Path) -> Iterator[Path]:
    """Without what systems and editors leave, such as .DS_Store. A link to a folder is followed once."""
    seen = set()
    for parent, folders, names in os.walk(folder, onerror=_refuse, followlinks=True):
        seen.add(os.path.realpath(parent))
        folders[:] = sorted(n for n in folders if _is_visible(n) and os.path.realpath(Path(parent, n)) not in seen)
        yield from (Path(parent, name) for name in sorted(names) if _is_visible(name))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in ("__macosx", "thumbs.db", "desktop.ini")


def _refuse(error: OSError) -> None:
    raise ConfigError(f"cannot read {error.filename}: {error.strerror}") from error


def _content(cells: Cells, column: str, folder: Path, kind: Kind) -> Any:
    value = cells.value(column)
    if isinstance(value, Mapping) and "array" not in value:  # as `datasets` stores a file
        value = value.get("bytes") or value.get("path") or ""
    if not isinstance(value, str | os.PathLike):
        return value
    name = str(value).strip().replace("\\", "/")
    path = folder / os.path.expanduser(name)  # noqa: PTH111 (pathlib's raises at ~x)
    with located(cells.place):
        if not os.path.isfile(path):  # noqa: PTH113 (pathlib's raises at a long name)
            raise ConfigError(f'there is no {kind.noun} "{printable(name[:200])}" in {folder.absolute()}')
    return path
