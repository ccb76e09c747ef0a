"""The kernels that are plain loops: they run a solver on each block, or count the entries of each group."""

import functools

import torch
from numba import types
from torch import Tensor

from sparseframe.kernels import Bytes, Floats, Kernel, Offsets, advance, subroutine, thread_count
from sparseframe_masks import solvers
from sparseframe_masks.networks import Goal

_Doubles = types.CPointer(types.float64)
_greedy, _flow = subroutine(solvers.greedy), subroutine(solvers.flow)
_VALUES_PER_TASK = 2**12
_COUNTED_PER_TASK = 2**16


def solve(blocks: Tensor, goal: Goal, n: int) -> Tensor:
    """The masks of contiguous float64 blocks, (count, M, M)."""
    count, m, _ = blocks.shape
    per_task = max(1, _VALUES_PER_TASK // (m * m))
    tasks, kept = -(-count // per_task), torch.empty_like(blocks, dtype=torch.bool)
    marks = blocks.new_empty((tasks, solvers.ROOM), dtype=torch.int64)
    run = _solver(goal.sums).job(tasks, thread_count(), 2 * solvers.ROOM)
    run(blocks.data_ptr(), kept.data_ptr(), marks.data_ptr(), count, per_task, n, m, goal is Goal.AT_MOST)
    return kept


def is_over_full(kept: Tensor, n: int, m: int, columns_too: bool) -> bool:
    """Whether a group of M, of at most 32, in a stack of bool matrices has more than N."""
    kept, (count, rows, columns) = kept.contiguous(), kept.shape
    band = m * max(1, _COUNTED_PER_TASK // (m * columns))
    bands, found = -(-rows // band), kept.new_zeros(1)
    run = _counter(m).job(count * bands, thread_count(), 0)
    run(kept.data_ptr(), found.data_ptr(), rows, columns, band, bands, n, columns_too)
    return bool(found)


@functools.cache
def _solver(sums: bool) -> Kernel:
    def solve_blocks(
        task: int,
        reals: _Doubles,  # type: ignore[valid-type]
        scores: _Doubles,  # type: ignore[valid-type]
        kept: Bytes,
        marks: Offsets,
        count: int,
        per_task: int,
        n: int,
        m: int,
        at_most: int,
    ) -> None:
        own_marks = advance(marks, task * solvers.ROOM)
        for block in range(task * per_task, min(count, (task + 1) * per_task)):
            if sums:
                _flow(advance(scores, block * m * m), advance(kept, block * m * m), n, m, at_most, reals, own_marks)
            else:
                _greedy(advance(scores, block * m * m), advance(kept, block * m * m), n, m, at_most, reals, own_marks)

    return Kernel(solve_blocks)


@functools.cache
def _counter(m: int) -> Kernel:
    def count_groups(
        task: int,
        scratch: Floats,
        kept: Bytes,
        found: Bytes,
        rows: int,
        columns: int,
        band: int,
        bands: int,
        n: int,
        columns_too: int,
    ) -> None:
        first = task % bands * band
        last, matrix = min(rows, first + band), advance(kept, task // bands * rows * columns)
        over, limit = False, types.uint8(n)
        for row in range(first, last):
            line = advance(matrix, row * columns)
            for group in range(columns // m):
                over |= _sum(advance(line, group * m), m, 1) > limit
            over |= _sum(advance(line, columns // m * m), columns % m, 1) > limit
        for row in range(first, last if columns_too else first, m):
            line = advance(matrix, row * columns)
            if last - row >= m:  # the constant count lets the loop over columns run in vectors
                for column in range(columns):
                    over |= _sum(advance(line, column), m, columns) > limit
            else:
                for column in range(columns):
                    over |= _sum(advance(line, column), last - row, columns) > limit
        if over:
            found[0] = 1

    return Kernel(count_groups)


@subroutine
def _sum(kept: Bytes, count: int, stride: int) -> int:
    total = types.uint8(0)
    for k in range(count):
        total = types.uint8(total + kept[k * stride])
    return total  # type: ignore[no-any-return]
