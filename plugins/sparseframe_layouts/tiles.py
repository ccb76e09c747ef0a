"""Subroutines that move rows in and out of tiles, where they lie across the vector lanes: tile[feature][row]."""

from typing import Any

import sparseframe.kernels as sk
from sparseframe.kernels import LANES, Bytes, Floats

Shorts: Any = sk.POINTERS["bfloat16"]  # a pointer to uint16
LINE = 16  # floats or words in a cache line
_WRITTEN_AT_ONCE = 128  # outputs


@sk.subroutine
def to_tile(matrix: Floats, stride: int, tile: Floats, height: int, rows: int, features: int) -> None:
    """Set `tile[f][r]` to `matrix[r][f]`."""
    _transpose(matrix, stride, tile, height, rows, features, LANES)


@sk.subroutine
def from_tile(tile: Floats, height: int, matrix: Floats, stride: int, rows: int, features: int) -> None:
    """Set `matrix[r][f]` to `tile[f][r]`."""
    _transpose(tile, height, matrix, stride, features, rows, _WRITTEN_AT_ONCE)


@sk.subroutine
def _transpose(
    source: Floats, source_stride: int, target: Floats, target_stride: int, rows: int, columns: int, band: int
) -> None:
    """Transpose in bands of source rows, then the edges in squares of four, and the rest value by value.

    The rows of a matrix often fall into one set of the cache, so `band` is chosen to touch few of them at a time.
    """
    tall = rows & -LANES
    wide = columns & -4
    for top in range(0, tall, band):
        for c in range(0, wide, 4):
            for r in range(top, min(top + band, tall), LANES):
                at = sk.advance(source, r * source_stride + c)
                sk.transpose_strip(at, source_stride, sk.advance(target, c * target_stride + r), target_stride, LANES)
    for r in range(tall, rows & -4, 4):
        for c in range(0, wide, 4):
            at = sk.advance(source, r * source_stride + c)
            sk.transpose_strip(at, source_stride, sk.advance(target, c * target_stride + r), target_stride, 4)
    for c in range(wide, columns):
        for r in range(rows & -4):
            target[c * target_stride + r] = source[r * source_stride + c]
    for r in range(rows & -4, rows):
        for c in range(columns):
            target[c * target_stride + r] = source[r * source_stride + c]


@sk.subroutine
def clear(memory: Floats, count: int) -> None:
    for k in range(count):
        memory[k] = 0


@sk.subroutine
def prefetch_range(memory: "Floats | Bytes", start: int, count: int, per_line: int) -> None:
    for at in range(start, start + count, per_line):
        sk.prefetch(memory, at)


@sk.subroutine
def locate(task: int, rows: int, height: int, outputs: int, span: int) -> tuple[int, int, int, int]:
    """Return a task's first row, its count of rows (up to `height`), its first output and its count of outputs."""
    tile, part = divmod(task, (outputs + span - 1) // span)
    return tile * height, min(height, rows - tile * height), part * span, min(span, outputs - part * span)
