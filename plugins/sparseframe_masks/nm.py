"""N:M masks and their checkers. The size of a block, the dtype and the device decide which implementation runs.

A 1D mask is N:M along each row, and a shorter last group keeps up to N. A 2D mask is N:M along both the rows and the
columns of each M x M block, so the transposed weight is N:M too. Numba is imported only when a kernel is needed.
"""

import math

import torch
from torch import Tensor

import sparseframe as sf
from sparseframe_masks import chunks, networks, solvers
from sparseframe_masks.networks import LARGEST_SCORE, Goal

_WORTH_COMPILING = 2**16  # values; torch finishes a smaller weight before a kernel has been loaded


def select_1d(scores: Tensor, pattern: sf.NM, *, absolute: bool = False) -> Tensor:
    """Keep the N highest scores of each group. A tie keeps the lower index."""
    return _select(scores, Goal.ROW, pattern.n, min(pattern.m, scores.shape[-1]), absolute)


def select_2d_greedy(scores: Tensor, pattern: sf.NM, *, absolute: bool = False) -> Tensor:
    """Take the highest score whose row and column both have room, until there is none. Some may end below N."""
    return _select(scores, Goal.GREEDY, pattern.n, pattern.m, absolute)


def select_2d_best(scores: Tensor, pattern: sf.NM, *, absolute: bool = False, at_most: bool = False) -> Tensor:
    """Keep the largest sum with exactly N, or `at_most` N, in each row and column of a zero-padded block."""
    return _select(scores, Goal.AT_MOST if at_most else Goal.EXACTLY, pattern.n, pattern.m, absolute)


def check_1d(kept: Tensor, pattern: sf.NM) -> str | None:
    """Describe the first group with more than N entries, if there is one."""
    return _check(chunks.as_stack(kept), pattern, is_2d=False)


def check_2d(kept: Tensor, pattern: sf.NM) -> str | None:
    """Describe the first row of a block with more than N entries, or else the first such column."""
    return _check(chunks.as_stack(kept), pattern, is_2d=True)


def _select(scores: Tensor, goal: Goal, n: int, m: int, absolute: bool) -> Tensor:
    """Ragged edges are padded with the lowest score, and the padding is cut off the mask."""
    if goal is not Goal.ROW and m > solvers.LARGEST_BLOCK:
        raise sf.PatternError(f"the pattern {n}:{m} is above the 2D algorithms' limit of M = {solvers.LARGEST_BLOCK}")
    stack = chunks.as_stack(scores)
    height = goal.height(m)
    width = m
    has_network = m <= (networks.LARGEST_ROW if goal is Goal.ROW else networks.LARGEST_SQUARE)
    select_blocks = _by_sorting if goal is Goal.ROW else _by_network if has_network else _by_solver
    uses_kernel = has_network and n < m and _suits_kernels(stack)
    if uses_kernel:
        from sparseframe.kernels import LANES
        from sparseframe_masks import network_kernel

        width = LANES * m
        is_whole = stack.shape[1] % height == 0 and stack.shape[2] % width == 0
        if is_whole and stack.dtype in (torch.float32, torch.float64) and stack.is_contiguous() and not stack.is_neg():
            mask, in_range = network_kernel.select(chunks.to_blocks(stack, height, width, 0.0), goal, n, m, absolute)
            if in_range:
                return mask.view(scores.shape)

    mask = stack.new_ones(stack.shape, dtype=torch.bool)
    for index in chunks.slices(stack, height, width):
        chunk = chunks.scores_at(stack, index, absolute)  # which refuses NaN, even if all are kept
        if n >= m:
            continue
        chunk = _summable(chunk, m, goal) if goal.sums else chunk
        blocks = chunks.to_blocks(chunk, height, width, 0.0 if goal.sums else -math.inf)
        kept = network_kernel.select(blocks, goal, n, m, False)[0] if uses_kernel else select_blocks(blocks, goal, n)
        mask[index] = chunks.from_blocks(kept, chunk)
    return mask.view(scores.shape)


def _summable(chunk: Tensor, m: int, goal: Goal) -> Tensor:
    """Return finite scores with the same best mask in each block. Only minus infinity stays below the padding."""
    lowest, highest = chunk.aminmax()
    if float(lowest) >= 0 and float(highest) < LARGEST_SCORE:
        return chunk
    blocks = chunks.to_blocks(chunk.double(), m, m, 0.0)
    finite = blocks.nan_to_num(posinf=0.0, neginf=0.0)
    finite = torch.where(finite.abs().amax((2, 4), keepdim=True) < LARGEST_SCORE, finite, finite * 2.0**-64)
    finite = finite - finite.amin((2, 4), keepdim=True).clamp(max=0)
    spread = finite.amax((2, 4), keepdim=True)
    outweighs_all = torch.where(spread > 0, spread * (m * m), 1.0)
    finite = torch.where(blocks == math.inf, outweighs_all, finite)
    finite = torch.where(blocks == -math.inf, 0.0 if goal is Goal.AT_MOST else -outweighs_all, finite)
    return chunks.from_blocks(finite, chunk)


def _by_sorting(blocks: Tensor, goal: Goal, n: int) -> Tensor:
    best = blocks.argsort(dim=-1, descending=True, stable=True)[..., :n]  # stable, so padding loses even to -inf
    return torch.zeros_like(blocks, dtype=torch.bool).scatter_(-1, best, True)


def _by_network(blocks: Tensor, goal: Goal, n: int) -> Tensor:
    m = blocks.shape[-1]
    entries = (blocks.double() if goal.sums else blocks).permute(2, 4, 0, 1, 3).flatten(0, 1).contiguous()
    code: Tensor = networks.run(goal, entries.unbind(), n, m, torch.where)
    bits = 1 << torch.arange(m * m - 1, -1, -1, device=blocks.device).view(m, 1, m)
    return code[:, :, None, :, None] & bits != 0


def _by_solver(blocks: Tensor, goal: Goal, n: int) -> Tensor:
    m = blocks.shape[-1]
    scores = blocks.transpose(2, 3).to("cpu", torch.float64).contiguous()
    kept = torch.empty_like(scores, dtype=torch.bool)
    if sf.uses_kernels():
        from sparseframe_masks import loop_kernels

        loop_kernels.solve(scores, kept, goal, n)
    else:
        solve = solvers.flow if goal.sums else solvers.greedy
        for block, mask in zip(scores.view(-1, m * m), kept.view(-1, m * m).numpy(), strict=True):
            solve(block.tolist(), mask, n, m, goal is Goal.AT_MOST, [0.0] * solvers.SCRATCH, [0] * solvers.SCRATCH)
    return kept.transpose(2, 3)


def _check(stack: Tensor, pattern: sf.NM, is_2d: bool) -> str | None:
    if pattern.m <= networks.LARGEST_ROW and _suits_kernels(stack):
        from sparseframe_masks import loop_kernels

        if not loop_kernels.has_violation(stack.contiguous(), pattern.n, pattern.m, is_2d):
            return None
    in_rows = _first_violation(stack, pattern, "row", "inputs")
    return in_rows or (_first_violation(stack.mT, pattern, "column", "outputs") if is_2d else None)


def _first_violation(stack: Tensor, pattern: sf.NM, line: str, members: str) -> str | None:
    length = stack.shape[2]
    size = min(pattern.m, length)
    for matrices, rows, columns in chunks.slices(stack, 1, size):
        counts = chunks.to_blocks(stack[matrices, rows, columns], 1, size, False).sum((2, 4), dtype=torch.int16)
        for matrix, row, group in (counts > pattern.n).nonzero()[:1].tolist():
            first = columns.start + group * size
            return (
                f"{line} {rows.start + row} has {int(counts[matrix, row, group])} non-zeros in "
                f"{members} {first} to {min(first + size, length) - 1}; {pattern} allows {pattern.n}"
            )
    return None


def _suits_kernels(stack: Tensor) -> bool:
    return stack.is_cpu and stack.numel() >= _WORTH_COMPILING and sf.uses_kernels()
