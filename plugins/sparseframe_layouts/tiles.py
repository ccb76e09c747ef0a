"""Moves rows in and out of tiles, where they lie across the vector lanes: tile[feature][row]."""

from sparseframe.kernels import LANES, Floats, advance, subroutine, transpose_strip

_WRITTEN_AT_ONCE = 128  # outputs


@subroutine
def to_tile(matrix: Floats, stride: int, tile: Floats, height: int, rows: int, features: int) -> None:
    """tile[f][r] = matrix[r][f]."""
    _transpose(matrix, stride, tile, height, rows, features, LANES)


@subroutine
def from_tile(tile: Floats, height: int, matrix: Floats, stride: int, rows: int, features: int) -> None:
    """matrix[r][f] = tile[f][r]."""
    _transpose(tile, height, matrix, stride, features, rows, _WRITTEN_AT_ONCE)


@subroutine
def _transpose(
    source: Floats, source_stride: int, target: Floats, target_stride: int, rows: int, columns: int, band: int
) -> None:
    """In bands of source rows; the edges in squares of four, and then value by value.

    The rows of a matrix often fall into one set of the cache, so `band` is chosen to touch few of them at a time.
    """
    tall, wide = rows & -LANES, columns & -4
    for top in range(0, tall, band):
        for c in range(0, wide, 4):
            for r in range(top, min(top + band, tall), LANES):
                at, to = advance(source, r * source_stride + c), advance(target, c * target_stride + r)
                transpose_strip(at, source_stride, to, target_stride, LANES)
    for r in range(tall, rows & -4, 4):
        for c in range(0, wide, 4):
            at, to = advance(source, r * source_stride + c), advance(target, c * target_stride + r)
            transpose_strip(at, source_stride, to, target_stride, 4)
    for c in range(wide, columns):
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
