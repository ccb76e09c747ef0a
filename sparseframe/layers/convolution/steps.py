"""Turns operations into the steps of kernels."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from sparseframe.kernels.low_precision import SATURATES
from sparseframe.layers.convolution.form import Form
from sparseframe.layers.convolution.graph import SPARE_ROWS, Activation, Map, Operation, Windows, by_channel
from sparseframe.layers.convolution.kernels import product, rowwise, windows
from sparseframe.layers.convolution.kernels.runner import WIDTH, runner
from sparseframe.layers.convolution.packing import BAND, SLICES, Packed, Sizes, addresses
from sparseframe.layers.convolution.schedule import Buffer, Step, tiles_of
from sparseframe.model.layers import dtype_name


def compile_all(layers: Iterable[tuple[Form, Packed]]) -> None:
    """Every kernel that these layers, and the modules around them can need."""
    for form, packed in layers:
        for moves_signs in {False, form.is_integer and SATURATES} if form.layout != "depthwise" else ():
            _product(form, packed, moves_signs)
    for first, second in itertools.product((False, True), repeat=2):
        rowwise.transfer(first, second)
        windows.depthwise(first, first and second)
        windows.columns(first)
    for name in "leaky_relu", "hardswish", "silu", "gelu", "gelu_tanh":
        rowwise.activation(name)
    for kernel in rowwise.scaling, rowwise.pixel_peaks, rowwise.image_peaks, rowwise.image_sums, rowwise.rounding:
        kernel()
    runner()


def _product(form: Form, packed: Packed, moves_signs: bool) -> Any:
    dtype = dtype_name(packed.values.dtype)
    return product.product(form.layout, dtype, form.is_integer, len(packed.masks) > 0, moves_signs)


class Steps:
    """The `steps` read the `given` tensors, and write the `wanted` ones, which are numbered after those.

    A matmul is cut into parts by its outputs, if so many `images` have fewer tiles than there are `threads`.
    """

    def __init__(
        self, operations: Sequence[Operation], given: Sequence[Map], wanted: Sequence[Map], images: int, threads: int
    ) -> None:
        self._images = images
        self._threads = threads
        self.steps: list[Step] = []
        self.scratch_floats = WIDTH
        self._alive: list[Any] = [operations]  # all that the steps have the address of
        self._tiles: dict[Map, Buffer] = {}
        self._tensors = {each: Buffer(each.channels, each.pixels, k) for k, each in enumerate([*given, *wanted])}
        self._unsigned: set[Map] = set()
        for operation in operations:
            self._add_operation(operation)
            if operation.target in wanted:
                self._add_transfer(operation.target, writes=True)

    def _add_transfer(self, own: Map, *, writes: bool) -> None:
        ends = self._tensors[own], self._tiles[own]
        kernel = rowwise.transfer(writes, own.is_channels_last)
        self.steps.append(Step(kernel, ends[writes], ends[not writes], None, (own.channels, own.pixels)))

    def _add_operation(self, operation: Operation) -> None:
        for each in (*operation.read, operation.target):
            if each not in self._tiles:
                self._tiles[each] = Buffer(each.channels + SPARE_ROWS, each.pixels)
                if each is not operation.target:
                    self._add_transfer(each, writes=False)
        if operation.kind == "convolution":
            self._add_convolution(operation)
        elif operation.kind == "copy":
            firsts = itertools.accumulate((each.channels for each in operation.sources), initial=0)
            for source, first in zip(operation.sources, firsts, strict=False):
                self._add_last(operation, rowwise.scaling(), self._tiles[source], (first, source.channels))
        elif operation.kind == "sum":
            self._add_sum(operation)
        else:
            self._add_depthwise(operation)

        name, numbers = operation.activation
        target = self._tiles[operation.target]
        if name != "clamp":
            arguments = self._address(numbers, np.float32), operation.target.channels
            self.steps.append(Step(rowwise.activation(name), target, target, None, arguments))
        passes_on = operation.kind == "maximum" and operation.is_linear and operation.keeps_scale
        if (name == "clamp" and min(numbers) >= 0) or (passes_on and operation.sources[0] in self._unsigned):
            self._unsigned.add(operation.target)

    def _add_last(
        self, operation: Operation, kernel: Any, source: Buffer, arguments: Sequence[int], *, is_whole: bool = False
    ) -> None:
        """The step that scales, adds and clamps."""
        limits = (operation.activation if operation.activation.name == "clamp" else Activation()).numbers
        residual = None if operation.residual is None else self._tiles[operation.residual]
        if is_whole and residual is source:  # it is needed both whole and by tile
            residual = self._copy_of(operation.sources[0])
        ending = operation.scale.data_ptr(), operation.shift.data_ptr(), self._address(limits, np.float32)
        arguments = *ending, residual is not None, *arguments
        target = self._tiles[operation.target]
        self.steps.append(
            Step(kernel, source, target, residual, arguments, [source] * is_whole, len(operation.read) == 2)
        )

    def _copy_of(self, source: Map) -> Buffer:
        self._alive.append(copy := Operation(kind="copy", sources=(source,), target=Map(source.shape)))
        self._add_operation(copy)
        return self._tiles[copy.target]

    def _add_sum(self, operation: Operation) -> None:
        x = self._tiles[operation.sources[0]]
        channels = operation.target.channels
        sums = Buffer(channels, 1)
        self.steps.append(Step(rowwise.image_sums(), x, sums, None, (channels, x.rows, x.pixels), [x]))
        self._add_last(operation, rowwise.scaling(), sums, (0, channels))

    def _add_depthwise(self, operation: Operation) -> None:
        source = self._tiles[operation.sources[0]]
        channels = operation.target.channels
        self._alive.append(weight := by_channel(1, channels) if operation.weight is None else operation.weight)
        arguments = self._geometry(operation, source), weight.data_ptr(), channels
        takes_maximum = operation.kind == "maximum"
        kernel = windows.depthwise(takes_maximum, takes_maximum and operation.sources[0] in self._unsigned)
        self._add_last(operation, kernel, source, arguments, is_whole=True)

    def _add_convolution(self, operation: Operation) -> None:
        weight = operation.weight
        form = weight.form
        sizes = Sizes.of(form)
        (source,) = operation.sources
        x = self._tiles[source]
        if form.is_integer and form.taps > 1:
            by_pixel, peaks = Buffer(1, source.pixels), Buffer(1, 1)
            self.steps.append(Step(rowwise.pixel_peaks(), x, by_pixel, None, [source.channels]))
            self.steps.append(Step(rowwise.image_peaks(), by_pixel, peaks, None, [source.pixels], [by_pixel]))
            x = self._add_columns(operation, self._add_rounding(x, source.channels, peaks), sizes.rows, peaks)
        else:
            if operation.windows != Windows() or source.size != operation.target.size:
                x = self._add_columns(operation, x, form.shape[1], None)
            x = self._add_rounding(x, source.channels, None) if form.is_integer else x

        moves_signs = form.is_integer and SATURATES and source not in self._unsigned
        kernel = _product(form, weight.packed, moves_signs)
        partial_at = product.scratch_floats(0, 1, sizes.panel)
        needed = product.scratch_floats(form.outputs + 1, sizes.panels, sizes.panel)
        self.scratch_floats = max(self.scratch_floats, needed)
        runs = self._runs_of_slices(operation)
        self._alive.append(starts := addresses(weight.packed, form, [run.start for run in runs]))
        for run, own in zip(runs, starts, strict=True):
            tensors = own.ctypes.data, 0, weight.offsets.data_ptr()
            arguments = *tensors, form.groups, sizes.units, sizes.panel, len(run), partial_at
            self._add_last(operation, kernel, x, arguments)
            self.steps[-1] = attrs.evolve(self.steps[-1], is_part=len(runs) > 1)

    def _runs_of_slices(self, operation: Operation) -> list[range]:
        """Whole bands, for each part."""
        form = operation.weight.form
        slices, in_band = Sizes.of(form).slices, BAND // SLICES[form.layout]
        bands, tiles = -(-slices // in_band), tiles_of(self._images, operation.target.pixels)
        parts = min(bands, -(-2 * self._threads // tiles)) if tiles < self._threads else 1
        ends = (min(slices, bands * k // parts * in_band) for k in range(parts + 1))
        return [range(*pair) for pair in itertools.pairwise(ends)]

    def _add_rounding(self, x: Buffer, channels: int, peaks: Buffer | None) -> Buffer:
        codes = Buffer((peaks is None) + -(-channels // 4), x.pixels)
        arguments = channels, 0 if peaks is None else x.pixels
        self.steps.append(Step(rowwise.rounding(), x, codes, peaks, arguments, [peaks] if peaks else ()))
        return codes

    def _add_columns(self, operation: Operation, x: Buffer, rows: int, peaks: Buffer | None) -> Buffer:
        form = operation.weight.form
        columns = Buffer(form.groups * form.taps * rows + SPARE_ROWS, operation.target.pixels)
        arguments = self._geometry(operation, x), form.groups, rows, peaks is not None
        self.steps.append(
            Step(windows.columns(form.groups * rows == 1), x, columns, peaks, arguments, [x, peaks] if peaks else [x])
        )
        return columns

    def _geometry(self, operation: Operation, source: Buffer) -> int:
        self.scratch_floats = max(self.scratch_floats, windows.scratch_floats(math.prod(operation.windows.kernel)))
        sizes = operation.sources[0].size, operation.target.size, *operation.windows
        return self._address([source.rows * WIDTH, *itertools.chain(*sizes)], np.int64)

    def _address(self, numbers: Sequence[float], dtype: Any) -> int:
        self._alive.append(np.array(numbers, dtype))
        return int(self._alive[-1].ctypes.data)
