"""Takes texts, numbers and lists from one row of a table, with errors that say where."""

import ast
import json
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import attrs

from sparseframe.errors import ConfigError, suggest
from sparseframe.evaluation.data.delimited import plain

_LITERAL = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d{1,18}""")


class ClassName(str):
    """The name of a class, from a data set that also gives it a `number`."""

    number: int


@attrs.frozen
class Cells:
    """`place` is such as "line 3". Each column that is asked for goes into `read`."""

    place: str
    record: dict[str, Any]
    read: set[str]

    def find(self, named: str | None, known: Iterable[str]) -> str | None:
        """The column that the user has named, or else the first known one that the row has."""
        return named or next((name for name in known if name in self.record), None)

    def is_filled(self, column: str) -> bool:
        self.read.add(plain(column))
        value = self.record.get(plain(column))
        return value is not None and not (isinstance(value, str) and not value.strip())

    def value(self, column: str, *, may_be_empty: bool = False) -> Any:
        if plain(column) not in self.record:
            raise ConfigError(f'{self.place} has no "{column}". {suggest(plain(column), self.record)}')
        if not self.is_filled(column) and not may_be_empty:
            raise self.error(column, "is empty")
        return self.record[plain(column)]

    def text(self, column: str) -> str:
        return self.as_text(column, self.value(column))

    def as_text(self, column: str, value: object) -> str:
        """A value from within that column's cell."""
        if not isinstance(value, str):
            raise self.error(column, "is not text")
        if broken := re.search("[\ud800-\udfff]", value):
            raise self.error(
                column,
                f"holds {broken[0]!a}, which is half of a surrogate pair; the text was probably cut within an emoji",
            )
        return value.strip()

    def label(self, column: str) -> str:
        value = self.value(column)
        return value if isinstance(value, ClassName) else self.as_text(column, str(value))

    def items(self, column: str) -> list[Any] | None:
        """The cell's list, also as JSON, Python or NumPy write one into a CSV file. None if it holds no list."""
        value = self.value(column, may_be_empty=True)
        if not isinstance(value, str):
            value = value.tolist() if hasattr(value, "tolist") else value
            return list(value) if isinstance(value, list | tuple) else None
        value = value.strip()
        if not (value.startswith("[") and value.endswith("]")) or _LITERAL.sub("", value[1:-1]).strip(", \n"):
            return None
        with suppress(ValueError):
            return list(json.loads(value))
        try:
            return [ast.literal_eval(item) for item in _LITERAL.findall(value)]
        except (SyntaxError, ValueError):
            return None

    def error(self, column: str, problem: str) -> ConfigError:
        return ConfigError(f'{self.place}: its "{column}" {problem}')


def as_number(place: str, label: str) -> float:
    """A score or a grade. It may have a decimal comma."""
    text = str(label.number) if isinstance(label, ClassName) else label.casefold()
    with suppress(ValueError):
        number = float({"true": "1", "false": "0"}.get(text, text).replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        if math.isfinite(number):
            return number
    raise ConfigError(f'{place}: "{label[:40]}" is not a number')


def check_all_labelled(rows: Sequence[Any]) -> None:
    """Either every row has a `label`, or none."""
    places = {row.label is None: row.place for row in reversed(rows)}
    if len(places) > 1:
        raise ConfigError(f"{places[True]} has no label, and {places[False]} has one")
