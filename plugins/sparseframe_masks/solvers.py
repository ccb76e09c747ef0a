"""Solvers for one M x M block that is too large for a network. Numba compiles them, and Python can run them.

`scores` and `kept` are the block in row-major order. `floats` and `ints` are scratch arrays of `SCRATCH` entries.
"""

import math
import sys
from typing import Any

LARGEST_BLOCK = 32
SCRATCH = (LARGEST_BLOCK + 3) * LARGEST_BLOCK
_TURNS = 3
_LOWEST = -sys.float_info.max  # minus infinity marks a row that is done


def greedy(scores: Any, kept: Any, n: int, m: int, at_most: int, floats: Any, ints: Any) -> None:
    """Take the highest score whose row and column both have room, until there is none."""
    tried, in_row, in_column, by_rank = 0, m, 2 * m, 3 * m  # offsets in `ints`; `floats` has each row's next score
    for i in range(m):
        ints[tried + i] = ints[in_row + i] = ints[in_column + i] = 0
        for j in range(m):
            score = scores[i * m + j]
            rank = 0
            for k in range(m):
                rank += (scores[i * m + k] > score) | ((scores[i * m + k] == score) & (k < j))
            ints[by_rank + i * m + rank] = j
            kept[i * m + j] = 0
        floats[i] = max(scores[i * m + ints[by_rank + i * m]], _LOWEST)
    while True:
        row = -1
        highest = -math.inf
        for i in range(m):
            row = i if floats[i] > highest else row
            highest = max(highest, floats[i])
        if row < 0:
            return
        column = ints[by_rank + row * m + ints[tried + row]]
        fits = ints[in_column + column] < n
        kept[row * m + column] = fits
        ints[in_row + row] += fits
        ints[in_column + column] += fits
        ints[tried + row] += 1
        if ints[tried + row] < m and ints[in_row + row] < n:
            floats[row] = max(scores[row * m + ints[by_rank + row * m + ints[tried + row]]], _LOWEST)
        else:
            floats[row] = -math.inf


def flow(scores: Any, kept: Any, n: int, m: int, at_most: int, floats: Any, ints: Any) -> None:
    """Find the mask of the largest sum, as a min-cost flow by successive shortest paths. The scores are finite.

    Nodes 0 to m - 1 are the rows and the next m the columns, and each has a price. Throughout, an entry is kept only if
    its score reaches the prices of its row and column together, and dropped only if it does not exceed them; a valid
    mask with that property is optimal. Each row starts with its best N. Then one entry at a time moves out of the
    overfull columns, on the cheapest path that alternately drops and adds an entry. With `at_most` a path may also end
    at a row, for that row's price, which keeps every price at zero or above.
    """
    price, distance, frontier = 0, 2 * m, 4 * m  # offsets in `floats`; a settled node's frontier is infinite
    parent, settled, in_column = 0, 2 * m, 4 * m  # offsets in `ints`
    net, order = distance, parent  # offsets that are borrowed until the first path is searched
    for node in range(2 * m):
        floats[price + node] = 0.0
    # Rows and columns take turns to set the price at which they would keep N, which leaves less to move. Rows go last.
    for turn in range(1 if at_most else _TURNS):
        own, others, along, across = (0, m, 1, m) if turn % 2 == 0 else (m, 0, m, 1)
        for j in range(m):
            ints[in_column + j] = 0
        for i in range(m):
            for j in range(m):
                floats[net + j] = scores[i * across + j * along] - floats[price + others + j]
                ints[order + j] = j + m * (ints[in_column + j] >= n)  # among equals, the first that has room
            last_kept = first_dropped = 0.0
            for j in range(m):
                value = floats[net + j]
                position = ints[order + j]
                rank = 0
                for k in range(m):
                    rank += (floats[net + k] > value) | ((floats[net + k] == value) & (ints[order + k] < position))
                kept[i * across + j * along] = rank < n
                ints[in_column + j] += rank < n
                last_kept = value if rank == n - 1 else last_kept
                first_dropped = value if rank == n else first_dropped
            floats[price + own + i] = (last_kept + first_dropped) / 2

    while True:
        sources = 0
        for node in range(2 * m):
            overfull = node >= m and ints[in_column + node - m] > n
            floats[frontier + node] = 0.0 if overfull else math.inf
            ints[parent + node] = -1
            ints[settled + node] = 0
            sources += overfull
        if sources == 0:
            return

        cost = math.inf
        end = -1
        while True:
            node = -1
            nearest = math.inf
            for k in range(2 * m):
                if floats[frontier + k] < nearest:
                    node = k
                    nearest = floats[frontier + k]
            if nearest >= cost:
                break
            if node >= m and ints[in_column + node - m] < n:
                cost = nearest
                end = node
                break
            floats[distance + node] = nearest
            floats[frontier + node] = math.inf
            ints[settled + node] = 1
            if node >= m:
                for i in range(m):
                    further = nearest + (scores[i * m + node - m] - floats[price + i] - floats[price + node])
                    if (kept[i * m + node - m] != 0) & (ints[settled + i] == 0) & (further < floats[frontier + i]):
                        floats[frontier + i] = further
                        ints[parent + i] = node
                continue
            if at_most and nearest + floats[price + node] < cost:
                cost = nearest + floats[price + node]
                end = node
            for j in range(m):
                further = nearest - (scores[node * m + j] - floats[price + node] - floats[price + m + j])
                if (kept[node * m + j] == 0) & (ints[settled + m + j] == 0) & (further < floats[frontier + m + j]):
                    floats[frontier + m + j] = further
                    ints[parent + m + j] = node

        for node in range(2 * m):
            if ints[settled + node]:
                gain = cost - floats[distance + node]
                floats[price + node] += gain if node >= m else -gain
        if end >= m:
            ints[in_column + end - m] += 1
        while ints[parent + end] >= 0:
            before = ints[parent + end]
            kept[min(end, before) * m + max(end, before) - m] = end >= m
            end = before
        ints[in_column + end - m] -= 1
