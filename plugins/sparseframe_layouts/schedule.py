"""Cuts a matmul into passes over the weight, and each pass into tasks for the threads.

A kernel is compiled for one tile height, which is the number of input rows that it works on at once. A pass applies
one kernel to a run of rows. A task computes `span` outputs for one tile of those rows.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import attrs
from torch import Tensor
from torch.nn.functional import pad

if TYPE_CHECKING:
    from sparseframe.kernels import Kernel

OUTPUT_TILE_FLOATS = 48 * 1024  # stays in a 256 KiB L2 cache
_CYCLES_PER_PASS = 7_000  # Python's part of a launch
_CYCLES_PER_INPUT = 1  # to move it into a tile
_CYCLES_PER_OUTPUT = 2  # to move it out of a tile
_CYCLES_PER_BYTE = 0.25  # from memory, which partly overlaps with the arithmetic

Forward: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor], None]


@attrs.frozen
class CostModel:
    """Estimates the time of a matmul. `cycles` gives the cost of one stored value and tile, for each tile height."""

    shape: Sequence[int]
    stored: float
    cycles: Mapping[int, float]

    def passes(self, rows: int) -> list[tuple[int, int]]:
        """Return the tile height and row count of each pass: one with a ragged tile, or whole tiles and the rest."""
        if rows == 0:
            return []
        below = max(height for height in self.cycles if height <= rows)
        above = min((height for height in self.cycles if height >= rows), default=below)
        split = [(below, rows - rows % below), *self.passes(rows % below)]
        return min([(above, rows)], split, key=self._total)

    def cost(self, rows: int) -> float:
        """Return the cycles on one thread, with the weight in the cache."""
        return self._total(self.passes(rows))

    def from_memory(self, size: float, rows: Sequence[int]) -> list[float]:
        """Return the cycles for each row count, if a weight of `size` bytes is not in the cache."""
        return [math.hypot(self.cost(count), size * _CYCLES_PER_BYTE) for count in rows]

    def pass_cycles(self, height: int, rows: int) -> float:
        moves = rows * (self.shape[1] * _CYCLES_PER_INPUT + self.shape[0] * _CYCLES_PER_OUTPUT)
        return -(-rows // height) * round(self.stored) * self.cycles[height] + moves

    def _total(self, passes: Sequence[tuple[int, int]]) -> float:
        return sum(_CYCLES_PER_PASS + self.pass_cycles(*one) for one in passes)


def prepare_matmul(
    costs: CostModel,
    kernel: Callable[[int], "Kernel"],
    scratch_floats: Callable[[int, int, int], int],
    indices: Sequence[Tensor | int],
    unit: int,
    output_tile_floats: int = OUTPUT_TILE_FLOATS,
) -> Forward:
    """Return a function that computes `y = x @ weight.T + bias` with `kernel(height)`, and keeps `indices` alive.

    The kernel takes `task, scratch, x, y, values, bias, rows, span, inputs, outputs` and then `indices`. It gets
    `scratch_floats(inputs, height, span)` floats of scratch memory, and a `span` that is a multiple of `unit`.
    """
    from sparseframe.kernels import thread_count

    outputs, inputs = costs.shape
    units = -(-outputs // unit)

    @functools.lru_cache(64)
    def passes(size: int) -> list[tuple[int, int, int]]:
        return [(*one, int(costs.pass_cycles(*one))) for one in costs.passes(size // outputs)]

    @functools.lru_cache(128)
    def job(height: int, rows: int, threads: int) -> Callable[..., None]:
        addresses = [index if isinstance(index, int) else index.data_ptr() for index in indices]
        tiles = -(-rows // height)
        fewest = -(-units * unit * height // output_tile_floats)
        span = -(-units // min(units, balanced_parts(fewest, tiles, threads))) * unit
        arguments = (rows, span, inputs, outputs, *addresses)
        return kernel(height).job(tiles * -(-outputs // span), threads, scratch_floats(inputs, height, span), arguments)

    def forward(x: Tensor, values: Tensor, bias: Tensor, y: Tensor) -> None:
        done = 0  # bytes of each column
        for height, rows, cycles in passes(y.numel()):
            run = job(height, rows, thread_count(cycles))
            run(x.data_ptr() + done * inputs, y.data_ptr() + done * outputs, values.data_ptr(), bias.data_ptr())
            done += 4 * rows

    return forward


def balanced_parts(parts: int, tiles: int, threads: int) -> int:
    """Cut the outputs into more `parts` only while threads would idle, since each task transposes its inputs anew."""
    while (tiles * parts) % threads and tiles * parts < 8 * threads:
        parts += 1
    return parts


def scale_arguments(scales: Tensor, group_size: int | None) -> tuple[Tensor, int, int]:
    """Return a table of scales by group and output, its stride, and the shift that turns an input into its group.

    The table has room for the padding of any layout, and for whatever a byte can add to an output's number.
    """
    table = pad(scales.T, (0, 256, 0, 4 * (group_size is not None))).contiguous()
    return table, table.shape[1], (group_size or 2**62).bit_length() - 1
