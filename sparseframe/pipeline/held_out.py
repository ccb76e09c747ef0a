"""Sets part of the calibration data aside, to measure on."""

from collections.abc import Sequence
from typing import Any

import attrs

from sparseframe.calibration.data import hold_out
from sparseframe.errors import ConfigError
from sparseframe.evaluation.data.texts import Tensors, Texts

MOST_EXAMPLES = 1000

_MOST_CHARACTERS = 2**16  # of a running text


def split_examples(examples: Any, fraction: float) -> tuple[Any, Any]:
    """What a task has read, as the rest and the part that is held out. That comes from all over the file."""
    if isinstance(examples, Tensors):
        rows = split_items(range(len(next(iter(examples.inputs.values())))), fraction)
        rest, held = ({name: each[own] for name, each in examples.inputs.items()} for own in rows)
        return Tensors(rest, None if examples.labels is None else examples.labels[rows[0]]), Tensors(held, None)
    if not attrs.has(type(examples)) or not isinstance(getattr(examples, "rows", None), list):
        raise ConfigError("this task's data cannot be split; give evaluation data")
    parts = [attrs.evolve(examples, rows=own) for own in split_items(examples.rows, fraction)]
    if isinstance(examples, Texts):  # a language model reads it as one text, whose end is held out
        end = len(examples.whole) - min(_MOST_CHARACTERS, round(fraction * len(examples.whole)))
        wholes = examples.whole[:end], examples.whole[end:]
        parts = [attrs.evolve(part, whole=whole) for part, whole in zip(parts, wholes, strict=True)]
    return parts[0], parts[1]


def split_items(items: Sequence[Any], fraction: float) -> tuple[list[Any], list[Any]]:
    if len(items) < 2:
        raise ConfigError("there is too little calibration data to hold any out; give more, or evaluation data")
    return hold_out(items, min(max(1, round(fraction * len(items))), MOST_EXAMPLES, len(items) - 1))
