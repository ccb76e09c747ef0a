"""Selection networks, which choose the mask of one small block without a branch.

Each entry stands for that entry of many blocks at once: a torch tensor, or a vector register while a kernel is being
generated. So both paths give the same mask, ties included. A network returns the mask as a code: an integer whose
highest bit is the block's first entry. The larger of two codes keeps the lower index.
"""

import enum
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

Where = Callable[[Any, Any, Any], Any]
_Rows = tuple[tuple[int, ...], ...]  # the columns that each row keeps
_Counts = tuple[int, ...]  # how many each column keeps

LARGEST_ROW = 32
LARGEST_SQUARE = 4
LARGEST_SCORE = 2.0**960  # sums of lower scores cannot overflow


class Goal(enum.IntEnum):
    """A mask keeps either N of a row of M, or up to N in each row and column of an M x M block."""

    ROW = 0
    GREEDY = 1
    EXACTLY = 2
    AT_MOST = 3

    @property
    def sums(self) -> bool:
        """Say whether it adds scores, in float64. Then they must be finite, and for AT_MOST not negative."""
        return self in (Goal.EXACTLY, Goal.AT_MOST)

    def height(self, m: int) -> int:
        return 1 if self is Goal.ROW else m


def run(goal: Goal, entries: Sequence[Any], n: int, m: int, where: Where) -> Any:
    """Return the code of the mask for a block's `entries`, which are in row-major order. It needs 0 < n < m."""
    if goal is Goal.ROW:
        return _total(where(rank < n, 1 << (m - 1 - k), 0) for k, rank in enumerate(_ranks(entries, where)))
    if goal is Goal.GREEDY:
        return _greedy(entries, n, m, where)
    return _best(entries, m, _valid_masks(n, m, goal is Goal.AT_MOST), where)


def _ranks(entries: Sequence[Any], where: Where) -> list[Any]:
    """Count for each entry those that are higher, or equal at a lower index."""
    ranks: list[Any] = list(range(len(entries)))
    for first, second in itertools.combinations(range(len(entries)), 2):
        overtakes = where(entries[second] > entries[first], 1, 0)
        ranks[first] = overtakes + ranks[first]
        ranks[second] = ranks[second] - overtakes
    return ranks


def _greedy(entries: Sequence[Any], n: int, m: int, where: Where) -> Any:
    shifts = [rank << 1 for rank in _ranks(entries, where)]
    rows = _total((k // m) << shift for k, shift in enumerate(shifts))  # two bits for each entry, best first
    columns = _total((k % m) << shift for k, shift in enumerate(shifts))
    # Four bits count for each row and for each column, from a start at which entry n + 1 sets the highest of them.
    counts = 0x11111111 * (7 - n)
    code = 0
    for turn in range(m * m):
        row = (rows >> 2 * turn) & 3
        column = (columns >> 2 * turn) & 3
        raised = (1 << (row << 2)) + (0x10000 << (column << 2)) + counts
        fits = (raised & 0x88888888) == 0
        counts = where(fits, raised, counts)
        code = where(fits, ((1 << (m * m - 1)) >> (row * m + column)) + code, code)
    return code


def _best(entries: Sequence[Any], m: int, masks: Sequence[_Rows], where: Where) -> Any:
    """Enumerate each half of the rows alone: whether two halves fit together depends only on their column counts."""
    middle = m // 2

    @functools.cache
    def row_sum(row: int, kept: tuple[int, ...]) -> Any:
        return _total(entries[row * m + column] for column in kept)

    def half_sum(start: int, half: _Rows) -> tuple[Any, int]:
        return _total(row_sum(row, kept) for row, kept in enumerate(half, start) if kept), _code(half, start, m)

    @functools.cache
    def best_half(start: int, stop: int, counts: _Counts) -> tuple[Any, Any]:
        halves = {mask[start:stop] for mask in masks if _counts(mask[start:stop], m) == counts}
        ordered = sorted(halves, key=lambda half: _code(half, start, m), reverse=True)
        return _argmax((half_sum(start, half) for half in ordered), where, codes_fall=True)

    def best_whole(upper: _Counts, lower: _Counts) -> tuple[Any, Any]:
        top, top_code = best_half(0, middle, upper)
        bottom, bottom_code = best_half(middle, m, lower)
        return top + bottom, top_code + bottom_code

    splits = sorted({(_counts(mask[:middle], m), _counts(mask[middle:], m)) for mask in masks})
    return _argmax(itertools.starmap(best_whole, splits), where, codes_fall=False)[1]


def _argmax(candidates: Iterator[tuple[Any, Any]], where: Where, *, codes_fall: bool) -> tuple[Any, Any]:
    """Return the highest (sum, code). If the codes come in falling order, a tie needs no comparison."""
    best, best_code = next(candidates)
    for total, code in candidates:
        higher = total > best
        wins = higher if codes_fall else higher | ((total == best) & (code > best_code))
        best = where(higher, total, best)
        best_code = where(wins, code, best_code)
    return best, best_code


@functools.cache
def _valid_masks(n: int, m: int, at_most: bool) -> list[_Rows]:
    """List the masks with N in each row and column, or with `at_most` the valid ones to which nothing can be added."""
    choices = [kept for size in range(0 if at_most else n, n + 1) for kept in itertools.combinations(range(m), size)]
    masks = []
    for mask in itertools.product(choices, repeat=m):
        counts = _counts(mask, m)
        has_room = (len(kept) < n and counts[c] < n and c not in kept for kept in mask for c in range(m))
        if max(counts) <= n and not any(has_room):
            masks.append(mask)
    return masks


@functools.cache
def _counts(rows: _Rows, m: int) -> _Counts:
    return tuple(sum(column in kept for kept in rows) for column in range(m))


def _code(rows: _Rows, start: int, m: int) -> int:
    return sum(1 << (m * m - 1 - row * m - column) for row, kept in enumerate(rows, start) for column in kept)


def _total(terms: Iterable[Any]) -> Any:
    return functools.reduce(operator.add, terms)
