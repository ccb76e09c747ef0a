"""Moves rows in and out of tiles, where they lie across the vector lanes: tile[feature][row]."""

from sparseframe.kernels import Floats, advance, subroutine, transpose_square


@subroutine
def transpose(source: Floats, source_stride: int, target: Floats, target_stride: int, rows: int, columns: int) -> None:
    """target[c][r] = source[r][c], in squares of a cache line, then of four, then value by value."""
    tall, wide = rows & -16, columns & -16
    for r in range(0, tall, 16):
        for c in range(0, wide, 16):
            at, to = advance(source, r * source_stride + c), advance(target, c * target_stride + r)
            transpose_square(at, source_stride, to, target_stride, 16)
    for r in range(0, rows & -4, 4):
        for c in range(wide if r < tall else 0, columns & -4, 4):
            at, to = advance(source, r * source_stride + c), advance(target, c * target_stride + r)
            transpose_square(at, source_stride, to, target_stride, 4)
    for c in range(columns & -4, columns):
        for r in range(rows & -4):
            target[c * target_stride + r] = source[r * source_stride + c]
    for r in range(rows & -4, rows):
        for c in range(columns):
            target[c * target_stride + r] = source[r * source_stride + c]


@subroutine
def clear(memory: Floats, count: int) -> None:
    """Set `count` floats to zero."""
    for k in range(count):
        memory[k] = 0


@subroutine
def locate(task: int, rows: int, height: int, outputs: int, span: int) -> tuple[int, int, int, int]:
    """A task's first row, its count of rows (up to `height`), its first output and its count of outputs."""
    tile, part = divmod(task, (outputs + span - 1) // span)
    return tile * height, min(height, rows - tile * height), part * span, min(span, outputs - part * span)
