"""Sparsity patterns: "N:M" keeps N of every M, and a float is the share of zeros."""

import numbers
import re
from typing import ClassVar

import attrs

from sparseframe.errors import PatternError

MAX_GROUP = 1024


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
    """Make the share `sparsity` of a weight zero, anywhere."""

    kind: ClassVar[str] = "unstructured"
    sparsity: float

    def __attrs_post_init__(self) -> None:
        if not 0 <= self.sparsity < 1:
            raise PatternError(
                f"the pattern {self.sparsity:g} is impossible: a share of zeros is at least 0 and below 1, "
                'such as 0.9 or "90%"'
            )

    def zeros(self, size: int) -> int:
        """How many of `size` values are zero: the nearest whole number."""
        return round(self.sparsity * size)

    def __str__(self) -> str:
        return f"{self.sparsity * 100:g}%"


Pattern = NM | Unstructured
PatternLike = Pattern | str | float


def parse_pattern(pattern: object) -> Pattern:
    """Read a pattern as users write it.

    >>> parse_pattern("2:4"), parse_pattern(0.9), parse_pattern("90%")
    (NM(n=2, m=4), Unstructured(sparsity=0.9), Unstructured(sparsity=0.9))
    """
    if isinstance(pattern, NM | Unstructured):
        return pattern
    if isinstance(pattern, numbers.Real) and not isinstance(pattern, bool):
        return Unstructured(float(pattern))
    if isinstance(pattern, str):
        if match := re.fullmatch(r"\s*(-?\d{1,9})\s*:\s*(-?\d{1,9})\s*", pattern):
            return NM(int(match[1]), int(match[2]))
        if match := re.fullmatch(r"(-?(?:\d{1,20}(?:\.\d{0,20})?|\.\d{1,20}))\s*(%?)", pattern.strip()):
            return Unstructured(float(f"{match[1]}e-2" if match[2] else match[1]))
    raise PatternError(f'{pattern!r} is not a pattern: write "N:M", such as "2:4", or a share of zeros, such as 0.9')
