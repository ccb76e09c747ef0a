"""Reads sentences whose words have tags: CoNLL files, and tables with a list of words and a list of tags."""

from pathlib import Path
from typing import Any

import attrs

from sparseframe.errors import ConfigError, Unsuited
from sparseframe.evaluation.data import conll
from sparseframe.evaluation.data.cells import Cells, check_all_labelled
from sparseframe.evaluation.data.delimited import MAX_TEXT_BYTES
from sparseframe.evaluation.data.tables import open_table
from sparseframe.evaluation.settings import DataTable, read_text

_SUFFIXES = ".conll", ".iob", ".iob2", ".bio"
_WORDS = ("tokens",), ("words",)
_TAGS = "ner_tags", "tags", "ner", "labels", "label", "tag"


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
    if suffix in (*_SUFFIXES, ".txt", ".tsv", ".csv"):
        content = read_text(source, MAX_TEXT_BYTES)
        if layout := conll.find_layout(content, is_known=suffix in _SUFFIXES):
            return _from_lines(content, layout, labelled)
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


def _from_lines(content: str, layout: conll.Layout, labelled: bool) -> Tagged:
    rows = []
    for sentence in conll.sentences(content, layout):
        lines, words, tags = zip(*sentence, strict=True)
        rows.append(Sentence(f"line {lines[0]}", words, tags if labelled and layout.tags is not None else None, lines))
    if not rows:
        raise ConfigError("the file holds no words")
    return Tagged(rows)
