"""Selection within one M x M block that is too large for a network. Numba compiles these; Python can run them too.

`scores` and `kept` are the block in reading order. `reals` and `marks` are room for `ROOM` floats and integers.
"""

import math
import sys
from typing import Any

LARGEST_BLOCK = 32
ROOM = (LARGEST_BLOCK + 3) * LARGEST_BLOCK
_TURNS = 3
_LOWEST = -sys.float_info.max  # minus infinity marks a row that is done


def greedy(scores: Any, kept: Any, n: int, m: int, at_most: int, reals: Any, marks: Any) -> None:
    """Take the highest score whose row and column both have room, until there is none."""
    tried, in_row, in_column, by_rank = 0, m, 2 * m, 3 * m  # parts of `marks`; `reals` has each row's next score
    for i in range(m):
        marks[tried + i] = marks[in_row + i] = marks[in_column + i] = 0
        for j in range(m):
            score, rank = scores[i * m + j], 0
            for k in range(m):
                rank += (scores[i * m + k] > score) | ((scores[i * m + k] == score) & (k < j))
            marks[by_rank + i * m + rank], kept[i * m + j] = j, 0
        reals[i] = max(scores[i * m + marks[by_rank + i * m]], _LOWEST)
    while True:
        row, highest = -1, -math.inf
        for i in range(m):
            row, highest = i if reals[i] > highest else row, max(highest, reals[i])
        if row < 0:
            return
        column = marks[by_rank + row * m + marks[tried + row]]
        fits = marks[in_column + column] < n
        kept[row * m + column] = fits
        marks[in_row + row] += fits
        marks[in_column + column] += fits
        marks[tried + row] += 1
        if marks[tried + row] < m and marks[in_row + row] < n:
            reals[row] = max(scores[row * m + marks[by_rank + row * m + marks[tried + row]]], _LOWEST)
        else:
            reals[row] = -math.inf


def flow(scores: Any, kept: Any, n: int, m: int, at_most: int, reals: Any, marks: Any) -> None:
    """The mask of the largest sum, as a min-cost flow by successive shortest paths. The scores are finite.

    Nodes 0 to m - 1 are the rows and the next m the columns, and each has a price. Throughout, an entry is kept only if
    its score reaches the prices of its row and column together, and dropped only if it does not exceed them; a valid
    mask with that property is optimal. Each row starts with its best N. Then one entry at a time moves out of the
    over-full columns, on the cheapest path that alternately drops and adds an entry. With `at_most` a path may also end
    at a row, for that row's price, which keeps every price at zero or above.
    """
    price, distance, frontier = 0, 2 * m, 4 * m  # parts of `reals`; a settled node's frontier is infinite
    parent, settled, in_column = 0, 2 * m, 4 * m  # parts of `marks`
    net, order = distance, parent  # until the first path is searched
    for node in range(2 * m):
        reals[price + node] = 0.0
    # Rows and columns take turns to set the price at which they would keep N, which leaves less to move. Rows go last.
    for turn in range(1 if at_most else _TURNS):
        own, others, along, across = (0, m, 1, m) if turn % 2 == 0 else (m, 0, m, 1)
        for j in range(m):
            marks[in_column + j] = 0
        for i in range(m):
            for j in range(m):
                reals[net + j] = scores[i * across + j * along] - reals[price + others + j]
                marks[order + j] = j + m * (marks[in_column + j] >= n)  # among equals, the first that has room
            last_kept = first_dropped = 0.0
            for j in range(m):
                value, place, rank = reals[net + j], marks[order + j], 0
                for k in range(m):
                    rank += (reals[net + k] > value) | ((reals[net + k] == value) & (marks[order + k] < place))
                kept[i * across + j * along] = rank < n
                marks[in_column + j] += rank < n
                last_kept = value if rank == n - 1 else last_kept
                first_dropped = value if rank == n else first_dropped
            reals[price + own + i] = (last_kept + first_dropped) / 2

    while True:
        sources = 0
        for node in range(2 * m):
            over_full = node >= m and marks[in_column + node - m] > n
            reals[frontier + node] = 0.0 if over_full else math.inf
            marks[parent + node], marks[settled + node] = -1, 0
            sources += over_full
        if sources == 0:
            return

        cost, end = math.inf, -1
        while True:
            node, nearest = -1, math.inf
            for k in range(2 * m):
                if reals[frontier + k] < nearest:
                    node, nearest = k, reals[frontier + k]
            if nearest >= cost:
                break
            if node >= m and marks[in_column + node - m] < n:
                cost, end = nearest, node
                break
            reals[distance + node], reals[frontier + node], marks[settled + node] = nearest, math.inf, 1
            if node >= m:
                for i in range(m):
                    further = nearest + (scores[i * m + node - m] - reals[price + i] - reals[price + node])
                    if (kept[i * m + node - m] != 0) & (marks[settled + i] == 0) & (further < reals[frontier + i]):
                        reals[frontier + i], marks[parent + i] = further, node
                continue
            if at_most and nearest + reals[price + node] < cost:
                cost, end = nearest + reals[price + node], node
            for j in range(m):
                further = nearest - (scores[node * m + j] - reals[price + node] - reals[price + m + j])
                if (kept[node * m + j] == 0) & (marks[settled + m + j] == 0) & (further < reals[frontier + m + j]):
                    reals[frontier + m + j], marks[parent + m + j] = further, node

        for node in range(2 * m):
            if marks[settled + node]:
                gain = cost - reals[distance + node]
                reals[price + node] += gain if node >= m else -gain
        if end >= m:
            marks[in_column + end - m] += 1
        while marks[parent + end] >= 0:
            before = marks[parent + end]
            kept[min(end, before) * m + max(end, before) - m] = end >= m
            end = before
        marks[in_column + end - m] -= 1
