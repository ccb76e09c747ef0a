"""Reads the labels of a file as the classes of a model."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from sparseframe.errors import ConfigError, suggest
from sparseframe.evaluation.data.cells import ClassName


def class_numbers(rows: Sequence[Any], names: Mapping[int, str] | None, notes: list[str]) -> dict[str, int]:
    """The class of each `label` among the rows.

    Where names are numbers too, as stars are, the whole file is read as names if it can be, and else as numbers.
    """
    places = {row.label: row.place for row in reversed(rows)}
    spelt = {label: _spelt(label) for label in dict.fromkeys(row.label for row in rows)}
    by_name = _by_name(names or {})
    if any(isinstance(label, ClassName) and text not in by_name for label, text in spelt.items()):
        spelt = {label: str(getattr(label, "number", label)) for label in spelt}
        by_name = {}
        notes += ["The data set's class names are not the model's, so its class numbers are taken."] * bool(names)
    numbers = {text: int(text) for text in spelt.values() if re.fullmatch(r"[0-9]{1,9}", text)}
    numbers |= {"false": 0, "true": 1} if names is not None and len(names) == 2 and "true" not in by_name else {}
    numbers = {text: number for text, number in numbers.items() if names is None or number < len(names)}
    known = numbers | by_name
    if any(known[text] != number for text, number in numbers.items()):
        known = max(by_name, numbers, key=lambda reading: sum(spelt[row.label] in reading for row in rows))
    for label, text in spelt.items():
        if text not in known:
            problem = "mixes class names and numbers" if text in numbers | by_name else "is not a class of the model"
            advice = suggest(label, [*map(str, (names or {}).values()), *map(str, names or ())])
            if re.fullmatch(r"-\d+", text):
                advice += " Data sets mark an example without an answer by -1: leave out such rows, or the column."
            raise ConfigError(f'{places[label]}: "{label}" {problem}. {advice}')
    return {label: known[text] for label, text in spelt.items()}


def _by_name(names: Mapping[int, str]) -> dict[str, int]:
    """ImageNet's names list synonyms, as in "tench, Tinca tinca". One that two classes share names neither."""
    whole = [(_spelt(name), int(number)) for number, name in names.items()]
    synonyms = [(part, number) for name, number in whole for part in dict.fromkeys(name.split(", "))]
    found: dict[str, int] = {}
    for pairs in synonyms, whole:
        counts = Counter(name for name, _ in pairs)
        found |= {name: number for name, number in pairs if counts[name] == 1}
    return found


def _spelt(label: object) -> str:
    return re.sub(r"^([+-]?\d+)\.0*$", r"\1", str(label).casefold().replace("_", " "))
