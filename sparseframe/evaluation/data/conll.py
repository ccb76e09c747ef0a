"""Reads files with a word and its tag on each line: CoNLL, also as a spreadsheet saves it."""

import csv
import re
from collections.abc import Iterator
from itertools import islice

import attrs

from sparseframe.errors import ConfigError
from sparseframe.evaluation.data.delimited import plain, unquoted

_TAG = re.compile(r"O|[BIESLU](-\S+)?")
_WORD_NAMES = "word", "words", "token", "tokens", "form", "text"
_TAG_NAMES = "tag", "tags", "ner", "ner_tag", "ner_tags", "label", "labels"
_SENTENCE_NAME = re.compile(r"sent(ence)?[ _]?(id|idx|number|#)?")
_LINES_SNIFFED = 200

_Line = tuple[int, list[str]]
"""A line's number and its fields. A blank one has none."""


@attrs.frozen
class Layout:
    """The columns of the `words`, of their `tags`, and of the `sentences`' names, if no blank lines part them."""

    delimiter: str | None
    width: int
    words: int
    tags: int | None
    sentences: int | None
    has_header: bool
    has_entities: bool


def find_layout(content: str, *, is_known: bool) -> Layout | None:
    """None unless a column holds entity tags, or the file `is_known` to be CoNLL: the last column is then taken."""
    for delimiter in None, ",", ";":
        first = _first_words(content, delimiter)
        tags = _tag_column(first)
        if tags is not None:
            return _layout(first, delimiter, tags)
    return _layout(_first_words(content, None), None, None) if is_known else None


def sentences(content: str, layout: Layout) -> Iterator[list[tuple[int, str, str | None]]]:
    """For each: the line, the text and the tag of its words."""
    found: list[tuple[int, str, str | None]] = []
    name = None
    is_header = layout.has_header
    for number, fields in _lines(content, layout.delimiter):
        if fields and is_header:
            is_header = False
            continue
        _check(number, fields, layout)
        own = fields[layout.sentences] if fields and layout.sentences is not None else None
        if found and (not fields or (own and own != name)):
            yield found
            found = []
        name = own or name
        if fields:
            found.append((number, fields[layout.words], None if layout.tags is None else fields[layout.tags]))
    yield from [found] if found else []


def _check(number: int, fields: list[str], layout: Layout) -> None:
    if fields and len(fields) != layout.width:
        raise ConfigError(f"line {number} has {len(fields)} columns, and the other lines have {layout.width}")
    if fields and layout.has_entities and not _TAG.fullmatch(tag := fields[layout.tags or 0]):
        raise ConfigError(f'line {number}: "{tag[:40]}" is no tag such as O, B-PER or I-PER')


def _layout(first: list[list[str]], delimiter: str | None, entities: int | None) -> Layout:
    if not first:
        raise ConfigError("the file holds no words")
    width = len(first[len(first) // 2])
    tags = entities if entities is not None else width - 1 or None
    names = list(map(plain, first[0]))
    has_header = tags is not None and len(names) == width and names[tags] in _TAG_NAMES
    names = names if has_header else []
    others = [column for column in range(width) if column != tags]
    named = [column for column, name in enumerate(names) if name in _WORD_NAMES]
    is_numbered = len(others) > 1 and all(fields[others[0]].isdecimal() for fields in first[1:] if len(fields) == width)
    return Layout(
        delimiter=delimiter,
        width=width,
        words=named[0] if named else others[is_numbered],
        tags=tags,
        sentences=next((column for column, name in enumerate(names) if _SENTENCE_NAME.fullmatch(name)), None),
        has_header=has_header,
        has_entities=entities is not None,
    )


def _first_words(content: str, delimiter: str | None) -> list[list[str]]:
    return list(islice((fields for _, fields in _lines(content, delimiter) if fields), _LINES_SNIFFED))


def _tag_column(first: list[list[str]]) -> int | None:
    """The last column that holds entity tags. CoNLL-2003 has chunk tags of the same look before them."""
    width = len(first[len(first) // 2]) if first else 0
    rows = [fields for fields in first if len(fields) == width]
    for column in reversed(range(width if width > 1 else 0)):
        tags = [fields[column] for fields in rows if _TAG.fullmatch(fields[column])]
        if len(tags) > 0.8 * (len(first) - 1) and "O" in tags:
            return column
    return None


def _lines(content: str, delimiter: str | None) -> Iterator[_Line]:
    """Without comments, which begin with "#", as a word may. Without a `delimiter`, tabs or else spaces part fields."""
    for number, match in enumerate(re.finditer("(?m)^.*$", content), 1):
        line = match[0].strip(" ")
        if delimiter is not None:
            fields = [field.strip() for field in next(csv.reader([line[: 2**16]], delimiter=delimiter), [])]
        elif "\t" in line:
            fields = [unquoted(field) or field for field in re.split(" *\t *", line.rstrip("\t "))]
        else:
            fields = re.split(" +", line)
        is_comment = line.startswith("#") and not _is_tagged(fields)
        if not is_comment and fields[:1] != ["-DOCSTART-"]:
            yield number, fields if any(fields) else []


def _is_tagged(fields: list[str]) -> bool:
    is_short = 1 < len(fields) <= 4 and " " not in fields[0] and "=" not in fields
    return is_short and (bool(_TAG.fullmatch(fields[-1])) or (len(fields) == 2 and fields[1].isupper()))
