"""Reads queries, passages and their relevance: from a table, or from a folder in the layout of BEIR."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs

from sparseframe.errors import ConfigError, Unsuited, located, some
from sparseframe.evaluation.batches import spread
from sparseframe.evaluation.data.cells import Cells, as_number
from sparseframe.evaluation.data.delimited import plain
from sparseframe.evaluation.data.tables import open_table
from sparseframe.evaluation.settings import DataTable

_QUERIES = "query", "question", "anchor"
_RELEVANT = "positive", "positives", "pos", "answer"
_IRRELEVANT = "negative", "negatives", "neg"
_PASSAGES = "passage", "document", "doc", "context", "text", *_RELEVANT
_GRADES = "relevance", "relevant", "label", "labels", "score", "grade"
_SPLITS = "test", "dev", "train"


@attrs.frozen(eq=False)
class Query:
    """`passages` are those that are listed with it, by their numbers. Each has its relevance, or None."""

    place: str
    text: str
    passages: dict[int, float | None] = attrs.Factory(dict)

    @property
    def label(self) -> dict[int, float] | None:
        return {number: grade for number, grade in self.passages.items() if grade is not None} or None


@attrs.frozen(eq=False)
class Search:
    rows: list[Query]
    passages: list[str]
    notes: tuple[str, ...] = ()

    def passages_for(self, queries: list[Query]) -> list[int]:
        """Those that are listed with some of the queries, and as large a share of the ones that no query lists."""
        listed = {number for query in self.rows for number in query.passages}
        others = [number for number in range(len(self.passages)) if number not in listed]
        own = {number for query in queries for number in query.passages}
        return sorted([*own, *spread(others, len(queries) / len(self.rows))])


def read_search(source: Any, settings: DataTable, labelled: bool) -> Search:
    """Columns of other names than the usual ones are taken only if the task has been named."""
    if isinstance(source, Path) and (source / "corpus.jsonl").is_file():
        return _read_folder(source, labelled)
    table = open_table(source, settings.text_column)
    columns = table.choose(settings.text_column, [(query, passage) for query in _QUERIES for passage in _PASSAGES])
    if len(columns) < 2 or (settings.task is None and plain(columns[0]) not in _QUERIES):
        raise Unsuited('a search needs queries and passages; set text_column to two columns, as ["query", "passage"]')
    queries: dict[str, Query] = {}
    numbers: dict[str, int] = {}
    for cells in table.rows(columns):
        text = cells.text(columns[0])
        query = queries.setdefault(text, Query(cells.place, text))
        for passage, grade in _graded(cells, columns[1], settings.label_column, labelled):
            if query.passages.setdefault(numbers.setdefault(passage, len(numbers)), grade) != grade:
                raise ConfigError(f"{cells.place}: this query and passage stand earlier too, with another relevance")
    if not numbers:
        raise ConfigError("it holds no passage")
    return Search(list(queries.values()), list(numbers), tuple(table.notes))


def _graded(cells: Cells, column: str, label_column: str | None, labelled: bool) -> Iterator[tuple[str, float | None]]:
    passages = _texts(cells, column)
    grades_column = cells.find(label_column, _GRADES) if labelled else None
    if grades_column is None:
        grades: list[float | None] = [1.0 if labelled and plain(column) in _RELEVANT else None] * len(passages)
    else:
        listed = cells.items(grades_column)
        labels = [cells.label(grades_column)] if listed is None else map(str, listed)
        grades = [max(0.0, as_number(cells.place, label)) for label in labels]
        if len(grades) != len(passages):
            raise cells.error(grades_column, f"has {len(grades)} values for {len(passages)} passages")
    yield from zip(passages, grades, strict=True)
    for name in cells.record if plain(column) in _RELEVANT else ():
        if name.rstrip("_0123456789") in _IRRELEVANT and cells.is_filled(name):
            yield from ((passage, 0.0 if labelled else None) for passage in _texts(cells, name))


def _texts(cells: Cells, column: str) -> list[str]:
    listed = cells.items(column)
    return [cells.text(column)] if listed is None else [cells.as_text(column, item) for item in listed]


def _read_folder(folder: Path, labelled: bool) -> Search:
    passages = _by_id(folder / "corpus.jsonl")
    queries = {key: Query(*found) for key, found in _by_id(folder / "queries.jsonl").items()}
    texts = [text for _, text in passages.values()]
    splits = {path.stem: path for path in folder.glob("qrels/*.tsv")} | {"": folder / "qrels.tsv"}
    path = next((splits[name] for name in ("", *_SPLITS, *splits) if name in splits and splits[name].is_file()), None)
    if path is None:
        return Search(list(queries.values()), texts)
    numbers = {key: number for number, key in enumerate(passages)}
    name = path.relative_to(folder).as_posix()
    with located(name):
        table = open_table(path)
        for cells in table.rows(table.choose(None, [("query-id", "corpus-id", "score")])):
            for column, known in ("query-id", queries), ("corpus-id", numbers):
                if cells.label(column) not in known:
                    raise cells.error(column, f"is not among those of the other file, which are {some(known)}")
            grade = max(0.0, as_number(cells.place, cells.label("score")))
            queries[cells.label("query-id")].passages[numbers[cells.label("corpus-id")]] = grade if labelled else None
    judged = [query for query in queries.values() if query.passages]
    return Search(judged, texts, (f"{name} is read, which judges {len(judged):,} of the {len(queries):,} queries.",))


def _by_id(path: Path) -> dict[str, tuple[str, str]]:
    """Each one's place, and its text after its title."""
    found: dict[str, tuple[str, str]] = {}
    with located(path.name):
        table = open_table(path)
        columns = table.choose(None, [("_id", "text"), ("id", "text")])
        for cells in table.rows(columns):
            if cells.label(columns[0]) in found:
                raise cells.error(columns[0], f"is that of {found[cells.label(columns[0])][0]} too")
            parts = [cells.text(column) for column in ("title", "text") if cells.is_filled(column)]
            found[cells.label(columns[0])] = f"{path.name}, {cells.place}", " ".join(parts)
    return found
