"""Reads sentences whose words have tags: CoNLL files, and tables with a list of words and a list of tags."""

import re
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import attrs

from sparseframe.errors import ConfigError, Unsuited
from sparseframe.evaluation.data.cells import Cells, check_all_labelled
from sparseframe.evaluation.data.delimited import MAX_TEXT_BYTES, plain
from sparseframe.evaluation.data.tables import open_table
from sparseframe.evaluation.settings import DataTable, read_text

ENTITY_TAG = re.compile(r"O|[BIESLU](-\S+)?")

_SUFFIXES = ".conll", ".iob", ".iob2", ".bio", ".bmes"
_WORDS = ("tokens",), ("words",)
_TAGS = "ner_tags", "tags", "ner", "labels", "label", "tag"
_LINES_SNIFFED = 200


@attrs.frozen
class Sentence:
    """`label` has a tag, or its number, for each word. `lines` has each word's line, if it has one of its own."""

    place: str
    words: tuple[str, ...]
    label: tuple[Any, ...] | None
    lines: tuple[int, ...] = ()


@attrs.frozen(eq=False)
class Tagged:
    rows: list[Sentence]
    notes: tuple[str, ...] = ()


def read_tagged(source: Any, settings: DataTable, labelled: bool) -> Tagged:
    suffix = source.suffix.lower() if isinstance(source, Path) else None
    if suffix in (*_SUFFIXES, ".txt", ".tsv"):
        content = read_text(source, MAX_TEXT_BYTES)
        first = [fields for _, fields in islice(filter(_is_word, _lines(content)), _LINES_SNIFFED)]
        tag_column = _tag_column(first)
        if suffix in _SUFFIXES or tag_column is not None:
            return _read_conll(content, first, tag_column, labelled)
    table = open_table(source, settings.text_column)
    columns = table.choose(settings.text_column, _WORDS)
    rows: list[Sentence] = []
    for cells in table.rows(columns):
        tags = cells.find(settings.label_column, _TAGS) if labelled else None
        if not rows and cells.items(columns[0]) is None and (tags is None or len(_listed(cells, tags)) == 1):
            raise Unsuited(str(cells.error(columns[0], "is no list of words")))
        rows.append(_sentence(cells, columns[0], tags))
    check_all_labelled(rows)
    return Tagged(rows, tuple(table.notes))


def _sentence(cells: Cells, words_column: str, tags_column: str | None) -> Sentence:
    words = tuple(cells.as_text(words_column, word) for word in _listed(cells, words_column))
    tags = None if tags_column is None else tuple(_listed(cells, tags_column))
    if tags is not None and len(tags) != len(words):
        raise ConfigError(f"{cells.place} has {len(words)} words and {len(tags)} tags")
    return Sentence(cells.place, words, tags)


def _listed(cells: Cells, column: str) -> list[Any]:
    """A list, or else words with spaces between them."""
    items = cells.items(column)
    return cells.label(column).split() if items is None else items


def _read_conll(content: str, first: list[list[str]], tag_column: int | None, labelled: bool) -> Tagged:
    """Without a column of entity tags, the last one is taken, as for parts of speech."""
    if not first:
        raise ConfigError("the file holds no words")
    width = len(first[len(first) // 2])
    tags = tag_column or width - 1
    is_numbered = tags > 1 and all(fields[0].isdecimal() for fields in first[1:])
    has_header = width > 1 and plain(first[0][-1]) in _TAGS
    rows = []
    lines = (line for line in _lines(content) if not line[1] or _is_word(line))
    for is_sentence, group in groupby(islice(lines, has_header, None), key=lambda line: bool(line[1])):
        found = list(group) if is_sentence else []
        for number, fields in found:
            if len(fields) != width:
                raise ConfigError(f"line {number} has {len(fields)} columns, and the other lines have {width}")
            if tag_column is not None and not ENTITY_TAG.fullmatch(fields[tags]):
                raise ConfigError(f'line {number}: "{fields[tags][:40]}" is no tag such as O, B-PER or I-PER')
        if found:
            numbers, table = zip(*found, strict=True)
            columns = list(zip(*table, strict=True))
            label = columns[tags] if labelled and width > 1 else None
            rows.append(Sentence(f"line {numbers[0]}", columns[is_numbered], label, numbers))
    if not rows:
        raise ConfigError("the file holds no words")
    return Tagged(rows)


def _tag_column(first: list[list[str]]) -> int | None:
    """The last column that holds entity tags. CoNLL-2003 has chunk tags of the same look before them."""
    for column in reversed(range(1, max(map(len, first), default=0))):
        tags = sum(len(fields) > column and bool(ENTITY_TAG.fullmatch(fields[column])) for fields in first)
        if tags > 0.8 * len(first) and any(fields[column : column + 1] == ["O"] for fields in first):
            return column
    return None


def _lines(content: str) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and fields. A blank one has none."""
    for number, match in enumerate(re.finditer("(?m)^.*$", content), 1):
        line = match[0].strip(" \t")
        yield number, re.split(" *\t *" if "\t" in line else " +", line) if line else []


def _is_word(line: tuple[int, list[str]]) -> bool:
    """A comment begins with "#", as a word may, but has no entity tag."""
    fields = line[1]
    if not fields or fields[0] == "-DOCSTART-":
        return False
    is_short = len(fields) <= 4 and ENTITY_TAG.fullmatch(fields[-1]) and "=" not in fields
    return not fields[0].startswith("#") or bool(is_short) or (len(fields) == 2 and " " not in fields[0])
