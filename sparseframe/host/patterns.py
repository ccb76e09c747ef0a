"""Sparsity patterns: "N:M" keeps N of every M, and a float is the sparsity, and so is that of `Blocks`."""

import numbers
import operator
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, ClassVar

import attrs

from sparseframe.errors import PatternError, located

MAX_GROUP = 1024
_MAX_DEPTH = 64

_SPARSITY = r"(-?(?:\d{1,20}(?:\.\d{0,20})?|\.\d{1,20}))\s*(%?)"
_BLOCK = r"\s+(?:in\s+)?(\d{1,9})\s*[x\u00d7]\s*(\d{1,9})(?:\s+blocks?)?"


@attrs.frozen
class NM:
    """Keep `n` of every `m` consecutive input channels."""

    kind: ClassVar[str] = "n:m"
    n: int
    m: int

    def __attrs_post_init__(self) -> None:
        if type(self.n) is not int or type(self.m) is not int or not 1 <= self.n <= self.m:
            raise PatternError(f"the pattern {self} is impossible: N:M keeps N of every M, so N must be from 1 to M")
        if self.m > MAX_GROUP:
            raise PatternError(f"the pattern {self} has groups above the limit of {MAX_GROUP}")

    def __str__(self) -> str:
        return f"{self.n}:{self.m}"


@attrs.frozen
class Unstructured:
    """Make the fraction `sparsity` of a weight zero, anywhere."""

    kind: ClassVar[str] = "unstructured"
    sparsity: float

    def __attrs_post_init__(self) -> None:
        if not 0 <= self.sparsity < 1:
            raise PatternError(
                f"the pattern {self.sparsity:g} is impossible: a sparsity is at least 0 and below 1, "
                'such as 0.9 or "90%"'
            )

    def zeros(self, size: int) -> int:
        """Count the zeros of a weight.

        :param size: Its count of values.
        :returns: The nearest whole number.
        """
        return round(self.sparsity * size)

    def __str__(self) -> str:
        return f"{self.sparsity * 100:g}%"


def _block_shape(shape: Any) -> tuple[int, int]:
    try:
        height, width = map(operator.index, shape)
    except (TypeError, ValueError):
        height = width = 0
    if not (1 <= height <= MAX_GROUP and 1 <= width <= MAX_GROUP):
        raise PatternError(f"a block's shape is (outputs, inputs), each from 1 to {MAX_GROUP}, not {shape!r:.80}")
    return height, width


def _sparsity(sparsity: Any) -> float:
    pattern = parse_pattern(sparsity)
    if not isinstance(pattern, Unstructured):
        raise PatternError(f"blocks take a sparsity, such as 0.75, not {pattern}")
    return pattern.sparsity


@attrs.frozen
class Blocks:
    """Make the fraction `sparsity` of a weight's blocks zero. `shape` is a block's (outputs, inputs)."""

    kind: ClassVar[str] = "block"
    sparsity: float = attrs.field(converter=_sparsity)
    shape: tuple[int, int] = attrs.field(converter=_block_shape)

    def zeros(self, count: int) -> int:
        """Count the blocks of a weight that are zero.

        :param count: Its count of blocks.
        :returns: The nearest whole number.
        """
        return round(self.sparsity * count)

    def __str__(self) -> str:
        return f"{self.sparsity * 100:g}% in {self.shape[0]}x{self.shape[1]} blocks"


Pattern = NM | Unstructured | Blocks
PatternLike = Pattern | str | float
Patterns = Pattern | dict[str, Pattern]
"""One pattern for all layers, or one for each glob on the layers' names."""


def parse_pattern(pattern: object) -> Pattern:
    """Read a pattern as users write it.

    >>> parse_pattern("2:4"), parse_pattern("90%"), parse_pattern("75% in 4x4 blocks")
    (NM(n=2, m=4), Unstructured(sparsity=0.9), Blocks(sparsity=0.75, shape=(4, 4)))
    """
    if isinstance(pattern, Pattern):
        return pattern
    if isinstance(pattern, numbers.Real) and not isinstance(pattern, bool):
        with suppress(OverflowError):
            return Unstructured(float(pattern))
    if isinstance(pattern, str):
        if match := re.fullmatch(r"\s*(-?\d{1,9})\s*:\s*(-?\d{1,9})\s*", pattern):
            return NM(int(match[1]), int(match[2]))
        if match := re.fullmatch(f"{_SPARSITY}(?:{_BLOCK})?", " ".join(pattern.lower().split())):
            sparsity = float(f"{match[1]}e-2" if match[2] else match[1])
            return Blocks(sparsity, (int(match[3]), int(match[4]))) if match[3] else Unstructured(sparsity)
    raise PatternError(
        f'{pattern!r:.80} is not a pattern: write "N:M", such as "2:4", a sparsity, such as 0.9, '
        'or blocks, such as "75% in 4x4 blocks"'
    )


def parse_patterns(patterns: object) -> Patterns:
    """Read a pattern, or a mapping from globs to patterns."""
    if not isinstance(patterns, Mapping):
        return parse_pattern(patterns)
    found: dict[str, Pattern] = {}
    for glob, pattern in _flattened(patterns, ""):
        with located(f'"{glob}"'):
            if found.setdefault(glob, parse_pattern(pattern)) != parse_pattern(pattern):
                raise PatternError("it is given two patterns")
    if not found:
        raise PatternError("the table of patterns is empty")
    return found


def each_pattern(patterns: Patterns) -> list[Pattern]:
    """The distinct patterns, in order."""
    return list(dict.fromkeys(patterns.values())) if isinstance(patterns, dict) else [patterns]


def _flattened(table: Mapping[Any, object], prefix: str) -> Iterator[tuple[str, object]]:
    # TOML reads an unquoted name with dots in it as tables within tables.
    for key, value in table.items():
        if not isinstance(key, str):
            raise PatternError(f"the keys of a table of patterns are globs on layer names, not {key!r:.80}")
        if isinstance(value, Mapping) and value and prefix.count(".") < _MAX_DEPTH:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
