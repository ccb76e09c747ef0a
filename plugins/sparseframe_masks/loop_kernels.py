"""The kernels that are plain loops. One runs a solver on each block, and the other counts the entries of each group."""

import functools
from typing import Any

import torch
from numba import types
from torch import Tensor

from sparseframe.kernels import Bytes, Floats, Kernel, Offsets, advance, subroutine, thread_count
from sparseframe_masks import solvers
from sparseframe_masks.networks import Goal

_Doubles: Any = types.CPointer(types.float64)
_greedy = subroutine(solvers.greedy)
_flow = subroutine(solvers.flow)
_SOLVED_PER_TASK = 2**12  # values, which is at least one block
_COUNTED_PER_TASK = 2**16  # values


def solve(blocks: Tensor, kept: Tensor, goal: Goal, n: int) -> None:
    """Fill `kept` with the masks of float64 `blocks`. Both are contiguous, with the shape (..., M, M)."""
    m = blocks.shape[-1]
    count = blocks.numel() // (m * m)
    tasks = -(-count // (_SOLVED_PER_TASK // (m * m)))
    ints = blocks.new_empty((tasks, solvers.SCRATCH), dtype=torch.int64)
    run = _solver(goal.sums, goal is Goal.AT_MOST).job(tasks, thread_count(), 2 * solvers.SCRATCH)
    run(blocks.data_ptr(), kept.data_ptr(), ints.data_ptr(), count, n, m)


def has_violation(kept: Tensor, n: int, m: int, is_2d: bool) -> bool:
    """Say whether any group in a contiguous stack of bool matrices has more than N entries. M is at most 32."""
    count, rows, columns = kept.shape
    band = m * max(1, _COUNTED_PER_TASK // (m * columns))  # the rows of a task
    found = kept.new_zeros(1)
    run = _counter(m).job(count * -(-rows // band), thread_count(), 0)
    run(kept.data_ptr(), found.data_ptr(), rows, columns, band, n, is_2d)
    return bool(found)


@functools.cache
def _solver(sums: bool, at_most: bool) -> Kernel:
    def solve_blocks(
        task: int, floats: _Doubles, scores: _Doubles, kept: Bytes, ints: Offsets, count: int, n: int, m: int
    ) -> None:
        task_ints = advance(ints, task * solvers.SCRATCH)
        per_task = _SOLVED_PER_TASK // (m * m)
        for block in range(task * per_task, min(count, (task + 1) * per_task)):
            if sums:
                _flow(advance(scores, block * m * m), advance(kept, block * m * m), n, m, at_most, floats, task_ints)
            else:
                _greedy(advance(scores, block * m * m), advance(kept, block * m * m), n, m, at_most, floats, task_ints)

    return Kernel(solve_blocks)


@functools.cache
def _counter(m: int) -> Kernel:
    def count_groups(
        task: int, scratch: Floats, kept: Bytes, found: Bytes, rows: int, columns: int, band: int, n: int, is_2d: int
    ) -> None:
        bands = -(-rows // band)
        matrix = advance(kept, task // bands * rows * columns)
        first = task % bands * band
        last = min(rows, first + band)
        limit = types.uint8(n)
        over = False
        for row in range(first, last):
            line = advance(matrix, row * columns)
            for group in range(columns // m):
                over |= _sum(advance(line, group * m), m, 1) > limit
            over |= _sum(advance(line, columns // m * m), columns % m, 1) > limit
        for row in range(first, last if is_2d else first, m):
            line = advance(matrix, row * columns)
            if last - row >= m:  # the constant count lets the loop over columns be vectorized
                for column in range(columns):
                    over |= _sum(advance(line, column), m, columns) > limit
            else:
                for column in range(columns):
                    over |= _sum(advance(line, column), last - row, columns) > limit
        if over:
            found[0] = 1

    return Kernel(count_groups)


@subroutine
def _sum(kept: Bytes, count: int, stride: int) -> Any:
    total = types.uint8(0)
    for k in range(count):
        total = types.uint8(total + kept[k * stride])
    return total
