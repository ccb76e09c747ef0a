"""Sorts entries of any order into strips, and runs the forward matmul and both gradients on them."""

import functools
from collections.abc import Callable

import attrs
import torch
from torch import Tensor

import sparseframe as sf
from sparseframe_layouts.indexing import offsets
from sparseframe_layouts.schedule import balanced_parts
from sparseframe_layouts.torch_layouts import CHUNK

_SHARDS = 2  # of the rows, each with its own sums; a fixed count gives the same rounding with any threads
_L1_PANEL_FLOATS = 6 * 1024  # a tile of inputs that stays in the L1 cache
_L2_PANEL = 512  # inputs; times the tallest tile, that stays in the L2 cache
_WIDEST_PANEL = 2**16  # a strip's input takes two bytes
_SHORTEST_RUN = 6  # strips of one output in one panel, on average; with fewer, the panels must be wider
_SPAN = 768  # outputs whose tile stays in the L2 cache from panel to panel
_STEPS_PER_THREAD = 2**16  # values times rows; fewer do not pay for waking a thread


class Strips:
    """Holds one order of a weight's entries. `members` numbers the values of each strip, as (strips, size)."""

    def __init__(self, rows: Tensor, columns: Tensor, members: Tensor, shape: tuple[int, int]) -> None:
        """`rows` and `columns` are those of each strip's first entry. Strips beyond the shape are padding."""
        from sparseframe_layouts.torch_layouts import kernel

        self.outputs, self.inputs = shape
        self.size = members.shape[1]
        strip_rows = self.outputs // self.size
        real = ((rows < self.outputs) & (columns < self.inputs)).nonzero().flatten()
        if len(real) < len(rows):
            rows, columns, members = (tensor[real] for tensor in (rows, columns, members))
        run_inputs = _SHORTEST_RUN * strip_rows * self.inputs // max(1, len(real))  # as many hold a shortest run
        l1_panel = _L1_PANEL_FLOATS // kernel.tile_height(self.size, 2**10)
        panels = -(-self.inputs // (l1_panel if run_inputs <= l1_panel else max(_L2_PANEL, run_inputs)))
        self.panel = min(-(-self.inputs // panels) + 15 & -16, _WIDEST_PANEL)
        self._longest_span = max(_SPAN, run_inputs) if self.panel < self.inputs else self.outputs
        runs = torch.floor_divide(columns, self.panel, out=real).mul_(strip_rows).add_(rows // self.size)
        order = runs.argsort(stable=True)
        self.starts = offsets(runs.bincount(minlength=-(-self.inputs // self.panel) * strip_rows))
        self.columns = torch.index_select(columns, 0, order, out=runs).remainder_(self.panel).to(torch.uint16)
        self.members = members[order].flatten()

    def matmul(self, x: Tensor, values: Tensor, bias: Tensor | None, y: Tensor) -> None:
        """Write `x @ weight.T + bias` into `y`."""
        from sparseframe_layouts.torch_layouts import kernel

        rows = x.numel() // self.inputs
        height = kernel.tile_height(self.size, rows)
        tasks, threads, span, room = self._plan(rows, -(-rows // height))
        ordered = values.index_select(0, self.members)
        bias = y.new_zeros(self.outputs) if bias is None else bias
        run = kernel.matmul(self.size, height).job(tasks, threads, (self.panel + room) * height)
        run(x.data_ptr(), y.data_ptr(), ordered.data_ptr(), bias.data_ptr(), rows, span, *self._structure())

    def sampled_matmul(self, x: Tensor, other: Tensor, result: Tensor, also: tuple[Tensor, Tensor] | None) -> None:
        """Write the stored entries of `other.T @ x` into `result`, and zero for padding.

        If `also` gives the weight's values and a tensor `y`, the same pass writes `x @ weight.T` into `y`.
        """
        from sparseframe.kernels import thread_count
        from sparseframe_layouts.torch_layouts import kernel

        rows = x.numel() // self.inputs
        height = kernel.gradient_height(self.size, rows, also is not None)
        shard = -(-rows // (height * _SHARDS)) * height
        sums = x.new_zeros(-(-rows // shard), len(self.members))
        tasks, threads, span, room = self._plan(rows, len(sums))
        ordered = also[0].index_select(0, self.members) if also else sums
        y = also[1] if also else x  # without `also`, the kernel touches neither of these two
        scratch = kernel.PENDING_FLOATS + (self.panel + 2 * room) * height
        run = kernel.gradients(self.size, height, also is not None).job(tasks, threads, scratch)
        addresses = (tensor.data_ptr() for tensor in (x, other, y, ordered, sums))
        run(*addresses, len(self.members), shard, rows, span, *self._structure())
        scatter = kernel.scatter_sums().job(-(-len(self.members) // kernel.SCATTERED_PER_TASK), thread_count(), 0)
        scatter(sums.data_ptr(), self.members.data_ptr(), result.zero_().data_ptr(), *sums.shape)

    def _plan(self, rows: int, tiles: int) -> tuple[int, int, int, int]:
        """Return the count of tasks and of threads, the outputs of a task, and how many of those its tile holds."""
        from sparseframe.kernels import thread_count

        threads = max(1, min(thread_count(), len(self.members) * max(rows, 16) // (16 * _STEPS_PER_THREAD)))
        parts = balanced_parts(-(-self.outputs // self._longest_span), tiles, threads)
        span = -(-self.outputs // (parts * CHUNK)) * CHUNK
        room = span if self.panel < self.inputs else CHUNK  # with one panel, a chunk is done before the next begins
        return tiles * -(-self.outputs // span), threads, span, room

    def _structure(self) -> tuple[int, ...]:
        return self.inputs, self.outputs, self.panel, self.starts.data_ptr(), self.columns.data_ptr()


@attrs.define(slots=False, eq=False)
class StripMatmuls(sf.Gradients):
    """Runs all three matmuls of one weight, and sorts each order when it is first needed.

    `coordinates` returns each value's row and column. The values fill one `block` after another, row by row.
    """

    coordinates: Callable[[], tuple[Tensor, Tensor]]
    shape: tuple[int, int]
    block: tuple[int, int] = (1, 1)

    def forward(self, x: Tensor, values: Tensor, bias: Tensor, y: Tensor) -> None:
        self._by_output.matmul(x, values, bias, y)

    def of_input(self, grad: Tensor, values: Tensor, result: Tensor) -> None:
        self._by_input.matmul(grad, values, None, result)

    def of_values(self, grad: Tensor, x: Tensor, result: Tensor) -> None:
        self._by_input.sampled_matmul(grad, x, result, None)

    def of_both(self, grad: Tensor, x: Tensor, values: Tensor, of_input: Tensor, of_values: Tensor) -> None:
        self._by_input.sampled_matmul(grad, x, of_values, (values, of_input))

    @functools.cached_property
    def _by_output(self) -> Strips:
        return self._strips(transposed=False)

    @functools.cached_property
    def _by_input(self) -> Strips:
        return self._strips(transposed=True)

    def _strips(self, transposed: bool) -> Strips:
        rows, columns = self.coordinates()
        if len(rows) >= 2**31:
            raise sf.TensorError(f"a sparse weight can have up to {2**31 - 1:,} values, and this one has {len(rows):,}")
        numbers = torch.arange(len(rows), dtype=torch.int32, device="cpu")
        numbers = numbers.view(len(rows) // (self.block[0] * self.block[1]), *self.block)
        if transposed:
            rows, columns = columns, rows
            numbers = numbers.mT
        size = next(size for size in (4, 2, 1) if numbers.shape[1] % size == 0)
        members = numbers.unflatten(1, (numbers.shape[1] // size, size)).mT.reshape(len(rows) // size, size)
        if self.block != (1, 1):
            rows, columns = (index.index_select(0, members[:, 0]) for index in (rows, columns))
        return Strips(rows, columns, members, self.shape[::-1] if transposed else self.shape)
