"""A program's steps, and how threads share them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import attrs
import numpy as np

from sparseframe.layers.fused.kernels import tables
from sparseframe.layers.fused.packing import Array

_SHARING_COSTS = 1.15  # times the work of whole tiles, as threads wait for each other and pass values between cores
_SMALLEST_GROUP = 2  # tiles; with fewer for each thread, AMX would wait for its weights


class Buffer(NamedTuple):
    row: int
    is_kept: bool


@attrs.frozen(eq=False)
class Step:
    """`sharing` says whether threads can share it, and if so, whether a part needs only that part of the last step."""

    kernel: Callable[[int], Any]
    source: Buffer
    target: Buffer
    arguments: Sequence[int]
    sharing: Literal["none", "waits", "follows"]
    reads_other_tiles: bool = False
    takes_group: bool = False
    is_for_first_tokens: bool = False
    band: int = tables.NARROW_BAND


def table_of(steps: Sequence[Step]) -> Array:
    """It has no functions yet."""
    table = np.zeros((len(steps), tables.STEP_FIELDS), np.int64)
    for row, step in zip(table, steps, strict=True):
        fields = *step.source, *step.target, step.takes_group, step.is_for_first_tokens, *step.arguments
        row[tables.SOURCE : tables.SOURCE + len(fields)] = fields
    return table


def tasks_for(steps: Sequence[Step], whole_tiles: int, last_width: int, threads: int) -> tuple[Array, bool]:
    """The table of tasks, and whether threads share tiles. They do so only if whole ones would leave some idle."""
    tiles = whole_tiles + 1
    last = last_width / tables.WIDEST
    longest = max(-(-whole_tiles // threads), whole_tiles // threads + last)
    shares = longest * threads > _SHARING_COSTS * (whole_tiles + last)
    shares |= threads > 1 and tiles < _SMALLEST_GROUP * threads and any(step.takes_group for step in steps)

    def starts_stage(at: int) -> bool:
        if not shares:
            return steps[at].reads_other_tiles
        return steps[at].sharing == "waits" or (steps[at].sharing == "none" and steps[at - 1].sharing != "none")

    def groups(stage: Sequence[Step]) -> Iterator[tuple[int, int]]:
        count = tiles
        if any(step.takes_group for step in stage):
            count = -(-tiles // tables.GROUP)
            count = count if shares else min(tiles, count + -count % threads)
        return itertools.pairwise(tiles * k // count for k in range(count + 1))

    rows: list[tuple[int, ...]] = []
    for first, end in itertools.pairwise([0, *filter(starts_stage, range(1, len(steps))), len(steps)]):
        parts = threads if shares and steps[first].sharing != "none" else 1
        band = max(step.band for step in steps[first:end])
        done = len(rows)
        for tile, end_tile in groups(steps[first:end]):
            rows += [(first, end, tile, end_tile - tile, part, parts, band, done) for part in range(parts)]
    return np.array(rows, np.int64), shares
