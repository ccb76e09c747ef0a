"""Counts, sizes and tables, as reports and commands print them."""

import json
import re
from collections.abc import Collection, Sequence


def format_bytes(count: float) -> str:
    """Decimal units.

    >>> format_bytes(267_832_558), format_bytes(512)
    ('267.8 MB', '512 B')
    """
    for unit, size in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def counted(count: int, noun: str) -> str:
    plural = re.sub(r"(?<=[^aeiou])y$", "ie", noun) + "s"
    return f"{count} {noun if count == 1 else plural}"


def columns(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """The lines of a table. The columns numbered in `right` are aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(f"{cell:{'<>'[k in right]}{widths[k]}}" for k, cell in enumerate(row)).rstrip() for row in cells]


def printable(text: str) -> str:
    """A name from a file must not steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def as_json(data: object) -> str:
    """JSON has no NaN or infinity, which a ruined model can produce: they become null."""
    return json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None), indent=2)
