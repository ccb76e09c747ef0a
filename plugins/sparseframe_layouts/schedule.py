"""Cuts a product into passes over the weight, and each pass into tasks for the threads.

A kernel is compiled for one tile height. A pass applies one kernel to a run of rows; a task is one tile of those rows
times `span` outputs.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import attrs
from torch import Tensor
from torch.nn.functional import pad

if TYPE_CHECKING:
    from sparseframe.kernels import Kernel

OUTPUT_TILE_FLOATS = 48 * 1024  # stays in a 256 KiB L2 cache
_CYCLES_PER_THREAD = 15_000  # less work than this does not pay for waking a thread
_CYCLES_PER_PASS = 7_000  # Python's share of a launch
_CYCLES_PER_INPUT, _CYCLES_PER_OUTPUT = 1, 2  # to move one into a tile, or out of it
_CYCLES_PER_BYTE = 0.25  # from memory, which partly overlaps with the arithmetic
_REMEMBERED_PLANS = 64

Pass = tuple[int, int]
"""A tile height and a count of rows."""


@attrs.frozen(kw_only=True)
class Work:
    """What a product with one weight costs. `cycles` is per stored value and tile, for each tile height on offer."""

    outputs: int
    inputs: int
    stored: int
    cycles: Mapping[int, float]

    def passes(self, rows: int) -> list[Pass]:
        """The cheapest way to cover `rows` rows: one pass with a ragged last tile, or whole tiles and then the rest."""
        if rows == 0:
            return []
        below = max(height for height in self.cycles if height <= rows)
        above = min((height for height in self.cycles if height >= rows), default=below)
        split = [(below, rows - rows % below), *self.passes(rows % below)]
        return min([(above, rows)], split, key=self._total)

    def cost(self, rows: int) -> float:
        """Processor cycles on one thread."""
        return self._total(self.passes(rows))

    def from_memory(self, size: float, rows: Sequence[int]) -> list[float]:
        """The cycles for each row count, if a weight of `size` bytes is not in the cache."""
        return [math.hypot(self.cost(count), size * _CYCLES_PER_BYTE) for count in rows]

    def pass_cycles(self, height: int, rows: int) -> float:
        moves = rows * (self.inputs * _CYCLES_PER_INPUT + self.outputs * _CYCLES_PER_OUTPUT)
        return -(-rows // height) * self.stored * self.cycles[height] + moves

    def _total(self, passes: Sequence[Pass]) -> float:
        return sum(_CYCLES_PER_PASS + self.pass_cycles(*one) for one in passes)


@attrs.define(kw_only=True)
class Product:
    """Computes `y = x @ weight.T + bias` with a layout's kernels.

    Their parameters are `task, scratch, x, y, values, bias, rows, span, inputs, outputs` and then `indices`, which
    this object keeps alive. `span` is a multiple of `unit`.
    """

    work: Work
    unit: int
    kernel: Callable[[int], "Kernel"]
    scratch_floats: Callable[[int, int], int]
    thread_count: Callable[[], int]
    indices: Sequence[Tensor | int]
    output_tile_floats: int = OUTPUT_TILE_FLOATS
    _plans: dict[tuple[int, int], list[tuple[Callable[..., None], int, int]]] = attrs.Factory(dict)

    def forward(self, x: Tensor, values: Tensor, bias: Tensor, y: Tensor) -> None:
        key = y.numel(), self.thread_count()
        for run, x_skip, y_skip in self._plans.get(key) or self._plan(*key):
            run(x.data_ptr() + x_skip, y.data_ptr() + y_skip, values.data_ptr(), bias.data_ptr())

    def _plan(self, size: int, threads: int) -> list[tuple[Callable[..., None], int, int]]:
        """A job for each pass, with the bytes of x and of y that come before its rows."""
        inputs, outputs, plan, done = self.work.inputs, self.work.outputs, [], 0
        for height, rows in self.work.passes(size // outputs):
            team = max(1, min(threads, int(self.work.pass_cycles(height, rows)) // _CYCLES_PER_THREAD))
            tiles = -(-rows // height)
            span = self._span(tiles, height, team)
            arguments = (
                rows,
                span,
                inputs,
                outputs,
                *(i if isinstance(i, int) else i.data_ptr() for i in self.indices),
            )
            job = self.kernel(height).job(
                tiles * -(-outputs // span), team, self.scratch_floats(height, span), arguments
            )
            plan.append((job, 4 * done * inputs, 4 * done * outputs))
            done += rows
        if len(self._plans) >= _REMEMBERED_PLANS:
            self._plans.clear()
        self._plans[size, threads] = plan
        return plan

    def _span(self, tiles: int, height: int, team: int) -> int:
        """Outputs per task: all that fit the cache, since each task transposes its rows, unless threads would idle."""
        units = -(-self.work.outputs // self.unit)
        parts = -(-units * self.unit * height // self.output_tile_floats)
        while parts < units and (tiles * parts) % team and tiles * parts < 8 * team:
            parts += 1
        return -(-units // parts) * self.unit


def scale_arguments(scales: Tensor, group_size: int | None) -> tuple[Tensor, int, int]:
    """A table of scales by group and output, its stride, and the shift that turns an input into its group.

    The table has room for the padding of any layout, and for whatever a byte can add to an output's number.
    """
    table = pad(scales.T, (0, 256, 0, 4 * (group_size is not None))).contiguous()
    return table, table.shape[1], (group_size or 2**62).bit_length() - 1
