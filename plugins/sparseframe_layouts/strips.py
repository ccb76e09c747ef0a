"""The products of training, for entries in any order: forward, the input's gradient, and the values' gradient.

A strip is up to four entries of one input at neighbouring outputs, as a column of a block has them; without blocks it
is one entry. Strips are sorted by panel of inputs and then by output. Both gradients come from a second such order,
that of the transposed weight.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

import sparseframe as sf

CHUNK = 64  # outputs that are moved into or out of a tile at once
_SHARES = 2  # of the rows, each with its own sums; a fixed count gives the same rounding with any threads
_NEAR_PANEL_FLOATS = 6 * 1024  # a tile of inputs that stays in the L1 cache
_FAR_PANEL = 512  # inputs; times the tallest tile, that stays in the L2 cache
_WIDEST_PANEL = 2**16  # a strip's input takes two bytes
_SHORTEST_RUN = 6  # strips of one output in one panel, on average; with fewer, the panels must be wider
_SPAN = 768  # outputs whose tile stays in the L2 cache from panel to panel
_STEPS_PER_THREAD = 2**16  # values times rows; fewer do not pay for waking a thread


class Strips:
    """One order of a weight's entries. `members` numbers the values of each strip, as (strips, size)."""

    def __init__(self, rows: Tensor, columns: Tensor, members: Tensor, shape: tuple[int, int]) -> None:
        """`rows` and `columns` are those of each strip's first entry. Strips beyond the shape are padding."""
        from sparseframe_layouts.strip_kernels import tile_height

        self.outputs, self.inputs = shape
        self.size, lines = members.shape[1], shape[0] // members.shape[1]
        real = ((rows < self.outputs) & (columns < self.inputs)).nonzero().flatten()
        if len(real) < len(rows):
            rows, columns, members = rows[real], columns[real], members[real]
        run_inputs = _SHORTEST_RUN * lines * self.inputs // max(1, len(real))  # as many hold a shortest run
        near = _NEAR_PANEL_FLOATS // tile_height(self.size, 2**10)
        panels = -(-self.inputs // (near if run_inputs <= near else max(_FAR_PANEL, run_inputs)))
        self.panel = min(-(-self.inputs // panels) + 15 & -16, _WIDEST_PANEL)
        self._longest_span = max(_SPAN, run_inputs) if self.panel < self.inputs else self.outputs
        runs = torch.floor_divide(columns, self.panel, out=real).mul_(lines).add_(rows // self.size)
        order = runs.argsort(stable=True)
        self.starts = pad(runs.bincount(minlength=-(-self.inputs // self.panel) * lines).cumsum(0), (1, 0))
        self.columns = torch.index_select(columns, 0, order, out=runs).remainder_(self.panel).to(torch.uint16)
        self.members = members[order].flatten()

    def multiply(self, x: Tensor, values: Tensor, bias: Tensor | None, y: Tensor) -> None:
        """`y = x @ weight.T + bias`."""
        from sparseframe_layouts import strip_kernels as kernels

        rows = x.numel() // self.inputs
        height, team = kernels.tile_height(self.size, rows), self._team(rows)
        tiles = -(-rows // height)
        span = self._span(tiles, team)
        ordered, bias = values.index_select(0, self.members), y.new_zeros(self.outputs) if bias is None else bias
        run = kernels.multiply(self.size, height).job(tiles * -(-self.outputs // span), team, self._room(span) * height)
        run(x.data_ptr(), y.data_ptr(), ordered.data_ptr(), bias.data_ptr(), rows, span, *self._structure())

    def sample(self, x: Tensor, other: Tensor, result: Tensor, product: tuple[Tensor, Tensor] | None = None) -> None:
        """`result` = the entries of `other.T @ x` at the stored places, and zero for padding.

        Given `product`, which is values and `y`, it also writes `y = x @ weight.T`.
        """
        from sparseframe_layouts import strip_kernels as kernels

        rows, with_product = x.numel() // self.inputs, product is not None
        height, team = kernels.gradient_height(self.size, rows, with_product), self._team(rows)
        share = -(-rows // (height * _SHARES)) * height
        shares = -(-rows // share)
        span, sums = self._span(shares, team), x.new_zeros(shares, len(self.members))
        ordered, y = (sums, x) if product is None else (product[0].index_select(0, self.members), product[1])
        scratch = kernels.PENDING_FLOATS + (2 * self._room(span) - self.panel) * height
        run = kernels.gradients(self.size, height, with_product).job(shares * -(-self.outputs // span), team, scratch)
        addresses = (tensor.data_ptr() for tensor in (x, other, y, ordered, sums))
        run(*addresses, len(self.members), share, rows, span, *self._structure())
        kernels.place(sums, self.members, result.zero_())

    def _team(self, rows: int) -> int:
        from sparseframe.kernels import thread_count

        return max(1, min(thread_count(), len(self.members) * max(rows, 16) // (16 * _STEPS_PER_THREAD)))

    def _span(self, tiles: int, team: int) -> int:
        """Outputs per task: all that may be, since each task transposes the inputs, unless threads would idle."""
        parts = -(-self.outputs // self._longest_span)
        while (tiles * parts) % team and tiles * parts < 8 * team:
            parts += 1
        return -(-self.outputs // (parts * CHUNK)) * CHUNK

    def _room(self, span: int) -> int:
        """The features in a task's tiles. With one panel, a chunk of outputs is done before the next begins."""
        return self.panel + (span if self.panel < self.inputs else CHUNK)

    def _structure(self) -> tuple[int, ...]:
        return self.inputs, self.outputs, self.panel, self.starts.data_ptr(), self.columns.data_ptr()


class Products(sf.Gradients):
    """All three products of one weight. Each order is made when it is first needed."""

    def __init__(
        self, places: Callable[[], tuple[Tensor, Tensor]], shape: tuple[int, int], block: tuple[int, int]
    ) -> None:
        """`places` gives each value's row and column. The values fill one `block` after another, row by row."""
        self._places, self._shape, self._block = places, shape, block

    def forward(self, x: Tensor, values: Tensor, bias: Tensor, y: Tensor) -> None:
        self._by_output.multiply(x, values, bias, y)

    def of_input(self, grad: Tensor, values: Tensor, result: Tensor) -> None:
        self._by_input.multiply(grad, values, None, result)

    def of_values(self, grad: Tensor, x: Tensor, result: Tensor) -> None:
        self._by_input.sample(grad, x, result)

    def of_both(self, grad: Tensor, x: Tensor, values: Tensor, of_input: Tensor, of_values: Tensor) -> None:
        self._by_input.sample(grad, x, of_values, (values, of_input))

    @functools.cached_property
    def _by_output(self) -> Strips:
        return self._strips(transposed=False)

    @functools.cached_property
    def _by_input(self) -> Strips:
        return self._strips(transposed=True)

    def _strips(self, transposed: bool) -> Strips:
        rows, columns = self._places()
        if len(rows) >= 2**31:
            raise sf.TensorError(f"a sparse weight can have up to {2**31 - 1:,} values, and this one has {len(rows):,}")
        numbers, (outputs, inputs) = torch.arange(len(rows), dtype=torch.int32, device="cpu"), self._shape
        numbers = numbers.view(len(rows) // (self._block[0] * self._block[1]), *self._block)
        if transposed:
            rows, columns, numbers, outputs, inputs = columns, rows, numbers.mT, inputs, outputs
        size = next(size for size in (4, 2, 1) if numbers.shape[1] % size == 0)
        members = numbers.unflatten(1, (numbers.shape[1] // size, size)).mT.reshape(len(rows) // size, size)
        if self._block != (1, 1):
            rows, columns = rows.index_select(0, members[:, 0]), columns.index_select(0, members[:, 0])
        return Strips(rows, columns, members, (outputs, inputs))
