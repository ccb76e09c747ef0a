"""Selects N of M for a whole stack of matrices, by whichever way suits the block's size, the dtype and the device."""

import math

import torch
from torch import Tensor

import sparseframe as sf
from sparseframe_masks import networks, pieces, solvers
from sparseframe_masks.networks import LARGEST_SCORE, Goal


def select(scores: Tensor, goal: Goal, n: int, m: int, absolute: bool) -> Tensor:
    """The mask of a matrix, or of each in a stack. Ragged edges are padded with the lowest score, and then cut off."""
    stack, height = pieces.as_stack(scores), goal.height(m)
    has_network = m <= (networks.LARGEST_ROW if goal is Goal.ROW else networks.LARGEST_SQUARE)
    in_lanes, width = has_network and n < m and pieces.suits_kernels(stack), m
    if in_lanes:
        from sparseframe.kernels import LANES
        from sparseframe_masks import lanes

        width = LANES * m
        whole = stack.shape[1] % height == 0 and stack.shape[2] % width == 0
        if whole and stack.dtype in (torch.float32, torch.float64) and stack.is_contiguous() and not stack.is_neg():
            mask, ordinary = lanes.select(stack, goal, n, m, absolute)
            if ordinary:
                return mask.view(scores.shape)

    mask = stack.new_ones(stack.shape, dtype=torch.bool)
    for place in pieces.places(stack, height, width):
        piece = pieces.scores_at(stack, place, absolute)
        if n >= m:
            continue
        piece = _summable(piece, m, goal) if goal.sums else piece
        fill = 0.0 if goal.sums else -math.inf
        if in_lanes:
            kept = lanes.select(pieces.padded(piece, height, width, fill), goal, n, m, False)[0]
            mask[place] = kept[:, : piece.shape[1], : piece.shape[2]]
        else:
            way = _by_sorting if goal is Goal.ROW else _by_network if has_network else _by_solver
            mask[place] = pieces.cropped(way(pieces.blocked(piece, height, m, fill), goal, n), piece)
    return mask.view(scores.shape)


def _summable(piece: Tensor, m: int, goal: Goal) -> Tensor:
    """Finite scores with the same best mask in each block. Only minus infinity stays below the padding's zero."""
    lowest, highest = piece.aminmax()
    if float(lowest) >= 0 and float(highest) < LARGEST_SCORE:
        return piece
    blocks, within = pieces.blocked(piece.double(), m, m, 0.0), (2, 4)
    finite = blocks.nan_to_num(posinf=0.0, neginf=0.0)
    finite = torch.where(finite.abs().amax(within, keepdim=True) < LARGEST_SCORE, finite, finite * 2.0**-64)
    finite = finite - finite.amin(within, keepdim=True).clamp(max=0)
    spread = finite.amax(within, keepdim=True)
    outweighs_all = torch.where(spread > 0, spread * (m * m), 1.0)
    finite = torch.where(blocks == math.inf, outweighs_all, finite)
    finite = torch.where(blocks == -math.inf, 0.0 if goal is Goal.AT_MOST else -outweighs_all, finite)
    return pieces.cropped(finite, piece)


def _by_sorting(blocks: Tensor, goal: Goal, n: int) -> Tensor:
    best = blocks.argsort(dim=-1, descending=True, stable=True)[..., :n]  # stable, so padding loses even to -inf
    return torch.zeros_like(blocks, dtype=torch.bool).scatter_(-1, best, True)


def _by_network(blocks: Tensor, goal: Goal, n: int) -> Tensor:
    m = blocks.shape[-1]
    entries = (blocks.double() if goal.sums else blocks).permute(2, 4, 0, 1, 3).flatten(0, 1).contiguous()
    code = networks.run(goal, entries.unbind(), n, m, torch.where)
    bits = 1 << torch.arange(m * m - 1, -1, -1, device=blocks.device).view(m, 1, m)
    return code[:, :, None, :, None] & bits != 0  # type: ignore[no-any-return]


def _by_solver(blocks: Tensor, goal: Goal, n: int) -> Tensor:
    apart, m = blocks.transpose(2, 3), blocks.shape[-1]
    scores = apart.to("cpu", torch.float64).reshape(-1, m, m).contiguous()
    if sf.uses_kernels():
        from sparseframe_masks import loops

        kept = loops.solve(scores, goal, n)
    else:
        kept, solve = torch.empty_like(scores, dtype=torch.bool), solvers.flow if goal.sums else solvers.greedy
        for block, own in zip(scores.flatten(1), kept.flatten(1).numpy(), strict=True):
            solve(block.tolist(), own, n, m, goal is Goal.AT_MOST, [0.0] * solvers.ROOM, [0] * solvers.ROOM)
    return kept.view(apart.shape).transpose(2, 3)
