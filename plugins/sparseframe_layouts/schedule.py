"""Cuts a product into passes over the weight, and each pass into tasks for the threads.

A kernel is compiled for one tile height, a power of two. A pass applies one kernel to a run of rows; a task is one
tile of those rows times `span` outputs.
"""

from collections.abc import Callable, Mapping, Sequence

import attrs
from torch import Tensor

_OUTPUT_TILE_FLOATS = 48 * 1024  # stays in a 256 KiB L2 cache
_CYCLES_PER_THREAD = 12_000  # less work than this does not pay for waking a thread
_CYCLES_PER_PASS = 9_000  # Python's share of a launch
_CYCLES_PER_MOVE = 1.0  # one input into a tile, or one output out of it
_REMEMBERED_PLANS = 64

_Launch = Callable[[int, int, int, tuple[int, ...]], None]


@attrs.frozen(kw_only=True)
class Work:
    """What a product with one weight costs. `cycles` is per stored value and tile, for each tile height."""

    outputs: int
    inputs: int
    stored: int
    cycles: Mapping[int, float]

    def passes(self, rows: int, tallest: int) -> list[tuple[int, int]]:
        """The cheapest way to cover `rows` rows, as pairs of tile height and row count."""
        if rows == 0:
            return []
        height = min(tallest, 1 << (rows.bit_length() - 1))
        rest = rows % height
        padded = [(min(tallest, 2 * height) if rest else height, rows)]
        return min(padded, [(height, rows - rest), *self.passes(rest, tallest)], key=self.cost)

    def cost(self, passes: Sequence[tuple[int, int]]) -> float:
        """Processor cycles on one thread."""
        moves = (self.inputs + self.outputs) * _CYCLES_PER_MOVE
        return sum(
            _CYCLES_PER_PASS + -(-rows // height) * self.stored * self.cycles[height] + rows * moves
            for height, rows in passes
        )


@attrs.define(kw_only=True)
class Product:
    """Computes `y = x @ weight.T + bias` with a layout's kernels.

    Their parameters are `task, scratch, x, y, values, bias, rows, span, inputs, outputs` and then `indices`, which
    this object keeps alive. `span` is a multiple of `unit`.
    """

    work: Work
    tallest: int
    unit: int
    launcher: Callable[[int], _Launch]
    scratch_floats: Callable[[int, int], int]
    thread_count: Callable[[], int]
    indices: Sequence[Tensor]
    _plans: dict[tuple[int, int], list[tuple[_Launch, int, int, int, int, int, tuple[int, ...]]]] = attrs.Factory(dict)

    def __call__(self, x: Tensor, values: Tensor, bias: Tensor, y: Tensor) -> None:
        key = (y.numel() // self.work.outputs, self.thread_count())
        x_at, y_at, values_at, bias_at = x.data_ptr(), y.data_ptr(), values.data_ptr(), bias.data_ptr()
        for launch, tasks, threads, scratch, x_skip, y_skip, rest in self._plans.get(key) or self._plan(*key):
            launch(tasks, threads, scratch, (x_at + x_skip, y_at + y_skip, values_at, bias_at, *rest))

    def _plan(self, rows: int, threads: int) -> list[tuple[_Launch, int, int, int, int, int, tuple[int, ...]]]:
        inputs, outputs, plan, done = self.work.inputs, self.work.outputs, [], 0
        for height, count in self.work.passes(rows, self.tallest):
            team = max(1, min(threads, int(self.work.cost([(height, count)]) - _CYCLES_PER_PASS) // _CYCLES_PER_THREAD))
            tiles = -(-count // height)
            span = self._span(tiles, height, team)
            tasks = tiles * -(-outputs // span)
            rest = (count, span, inputs, outputs, *(index.data_ptr() for index in self.indices))
            scratch, skips = self.scratch_floats(height, span), (4 * done * inputs, 4 * done * outputs)
            plan.append((self.launcher(height), tasks, min(team, tasks), scratch, *skips, rest))
            done += count
        if len(self._plans) >= _REMEMBERED_PLANS:
            self._plans.clear()
        self._plans[rows, threads] = plan
        return plan

    def _span(self, tiles: int, height: int, team: int) -> int:
        """Outputs per task: as many as fit the cache, since each task transposes its rows, unless threads would idle."""
        units = -(-self.work.outputs // self.unit)
        parts = -(-units * self.unit * height // _OUTPUT_TILE_FLOATS)
        while parts < units and (tiles * parts) % team and tiles * parts < 8 * team:
            parts += 1
        return -(-units // parts) * self.unit
