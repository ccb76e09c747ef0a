"""Reads questions about a context: SQuAD's JSON, and tables."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs

from sparseframe.errors import ConfigError, Unsuited
from sparseframe.evaluation.data.cells import Cells, check_all_labelled
from sparseframe.evaluation.data.tables import open_table, read_json
from sparseframe.evaluation.settings import DataTable

_COLUMNS = ("question", "context"), ("question", "passage"), ("question", "text"), ("text", "text_pair")
_ANSWERS = "answers", "answer", "answer_text"


@attrs.frozen
class Question:
    """`label` has every right answer, and is empty if the context has none."""

    place: str
    text: str
    context: str
    label: tuple[str, ...] | None


@attrs.frozen(eq=False)
class Questions:
    rows: list[Question]
    notes: tuple[str, ...] = ()


def read_questions(source: Any, settings: DataTable, labelled: bool) -> Questions:
    if isinstance(source, Path) and source.suffix.lower() == ".json":
        content = read_json(source)
        articles = content.get("data") if isinstance(content, Mapping) else None
        if isinstance(articles, list):
            return _questions(_squad_rows(articles), _COLUMNS[0], None, labelled, [])
    table = open_table(source, settings.text_column)
    columns = table.choose(settings.text_column, _COLUMNS)
    if len(columns) < 2:
        raise Unsuited('a question needs its context; set text_column to two columns, as ["question", "context"]')
    return _questions(table.rows(columns), columns, settings.label_column, labelled, table.notes)


def _questions(
    table: Iterator[Cells], columns: tuple[str, ...], label_column: str | None, labelled: bool, notes: list[str]
) -> Questions:
    rows = []
    for cells in table:
        answers = cells.find(label_column, _ANSWERS) if labelled else None
        label = None if answers is None else _answers(cells, answers)
        rows.append(Question(cells.place, cells.text(columns[0]), cells.text(columns[1]), label))
    if not rows:
        raise ConfigError("the file holds no questions")
    check_all_labelled(rows)
    if rows[0].label is not None and not any(row.label for row in rows):
        raise ConfigError("no question has an answer; leave that column out")
    if unanswered := sum(row.label == () for row in rows):
        notes.append(f"{unanswered:,} of the questions have no answer, so the model may give none, as in SQuAD 2.")
    return Questions(rows, tuple(notes))


def _answers(cells: Cells, column: str) -> tuple[str, ...]:
    """One text, a list of them, a list of {"text": ...} as SQuAD has it, or {"text": [...]} as `datasets` has it."""
    value = cells.value(column, may_be_empty=True)
    if isinstance(value, str) and value.lstrip().startswith(("{", "[{")):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise cells.error(column, "is neither an answer nor JSON; save the file as .jsonl or .parquet") from error
    elif (listed := cells.items(column)) is not None:
        value = listed
    value = value.get("text", [value]) if isinstance(value, Mapping) else value
    with suppress(AttributeError):
        value = value.tolist()
    items = value if isinstance(value, list) else [] if value is None else [value]
    texts = (item.get("text") if isinstance(item, Mapping) else item for item in items)
    return tuple(filter(None, (cells.as_text(column, str(t) if isinstance(t, int | float) else t) for t in texts)))


def _squad_rows(articles: list[Any]) -> Iterator[Cells]:
    for a, article in enumerate(articles):
        if isinstance(article, Mapping) and "question" in article:  # the flat form, which transformers' scripts read
            yield Cells(f"data[{a}]", dict(article), set())
            continue
        for p, paragraph in enumerate(_listed(article, "paragraphs", f"data[{a}]")):
            place = f"data[{a}].paragraphs[{p}]"
            for q, question in enumerate(_listed(paragraph, "qas", place)):
                if not isinstance(question, Mapping):
                    raise ConfigError(f"{place}.qas[{q}] is not a JSON object")
                yield Cells(f"{place}.qas[{q}]", {"context": paragraph.get("context"), **question}, set())


def _listed(parent: object, key: str, place: str) -> list[Any]:
    found = parent.get(key) if isinstance(parent, Mapping) else None
    if not isinstance(found, list):
        raise ConfigError(f'{place} has no list "{key}", as SQuAD has it')
    return found
