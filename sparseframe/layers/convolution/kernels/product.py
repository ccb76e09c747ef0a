"""The matmul of a packed weight with a tile. `packing.py` describes the order in memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from sparseframe.kernels import (
    LANES,
    POINTERS,
    Bytes,
    Floats,
    Offsets,
    add,
    advance,
    dot_codes,
    fma,
    gather,
    load,
    prefetch,
    registers,
    repeat,
    retyped,
    store,
    subroutine,
    times,
    widen,
    zeros,
)
from sparseframe.kernels.arithmetic import factors_at
from sparseframe.kernels.low_precision import expand_line
from sparseframe.kernels.processor import REGISTERS
from sparseframe.kernels.registers import I64, Vector, operation
from sparseframe.layers.convolution.kernels.rowwise import clamped
from sparseframe.layers.convolution.kernels.runner import WIDTH
from sparseframe.layers.convolution.packing import BAND, SLICES, Packed
from sparseframe.layers.fused.kernels.codes import dot_quads, numbered_rows, store_rows
from sparseframe.layers.fused.kernels.runner import pointer_to, step_kernel

_Integers = types.CPointer(types.int32)
_integers_at, _bytes_at = pointer_to(_Integers), pointer_to(Bytes)
_STARTS = len(Packed._fields)
_BYTES_AHEAD = 2048
_LINE = 16  # floats


def scratch_floats(rows: int, panels: int, panel: int) -> int:
    return max(SLICES.values()) * (panel + LANES) // _LINE * _LINE + _LINE + rows * WIDTH * (panels > 1)


@operation(lambda pointer, numbers, count: Vector(pointer.dtype, count * WIDTH))
def _numbered_copies(builder: Any, pointer: Any, numbers: Any, count: int) -> Any:
    """Return a row of copies of `pointer[number]` for each of the first `count` `numbers`."""
    kind = registers.load(builder, pointer, I64(0), LANES)[0].type
    places = [builder.zext(builder.load(builder.gep(numbers, [I64(k)])), I64) for k in range(count)]
    copies = [registers.everywhere(builder, builder.load(builder.gep(pointer, [place])), kind) for place in places]
    return [each for each in copies for _ in range(WIDTH // LANES)]


@operation(lambda masks, words, values, target: values)
def _expand_words(builder: Any, masks: Any, words: Any, values: Any, target: Any) -> Any:
    """Write a cache line, with no more than so many `words` of values. Return where the rest starts."""
    mask = builder.load(builder.bitcast(masks, I64.as_pointer()), align=1)
    own = builder.lshr(I64(-1), builder.sub(I64(64), builder.mul(words, I64(4))))
    return expand_line(builder, builder.and_(mask, own), values, target)


@subroutine
def _expand(masks: Bytes, values: Any, target: Floats, words: Any) -> Any:
    """Returns where the next values start."""
    prefetch(masks, _BYTES_AHEAD // 4)
    for at in range(0, words, _LINE):
        prefetch(values, _BYTES_AHEAD)
        values = _expand_words(advance(masks, at >> 1), min(words - at, _LINE), values, advance(target, at))
    return values


@step_kernel
def product(layout: str, dtype: str, is_integer: bool, is_masked: bool, moves_signs: bool) -> Callable[..., None]:
    """`other` is the residual, if it `adds` one. If it `is_integer`, the source has a row of steps, and then quads.

    It makes so many `slices` of each group, and the `starts` are from `packing.addresses`. `like` is only a type.
    Where products saturate, codes that may be negative need a kernel that `moves_signs`.
    """
    outputs = SLICES[layout]
    together = outputs if LANES == 16 else REGISTERS // 8  # whose sums are in registers
    size = together * WIDTH
    is_shared = layout == "shared"
    indices_per_step = 1 if is_shared else outputs
    rows_at_once = 1 if is_shared else together
    copies = together // rows_at_once
    is_widened = not is_integer and dtype != "float32"
    is_copied = is_widened or is_masked  # a slice's values, to the scratch memory
    values_type = _Integers if is_integer and not is_masked else POINTERS[dtype]
    sums_type = _Integers if is_integer else Floats
    ahead = _BYTES_AHEAD // (4 if is_integer and not is_masked else {"float32": 4, "bfloat16": 2, "int8": 1}[dtype])

    def multiply(
        tile: int,
        images: int,
        source: Floats,
        target: Floats,
        other: Floats,
        scratch: Floats,
        scales: Floats,
        shifts: Floats,
        limits: Floats,
        adds: int,
        starts: Offsets,
        like: values_type,  # type: ignore[valid-type]
        offsets: sums_type,  # type: ignore[valid-type]
        groups: int,
        units: int,
        panel: int,
        slices: int,
        partial_at: int,
    ) -> None:
        partial = retyped(advance(scratch, partial_at), offsets)
        for group in range(groups):
            for first_unit in range(0, units, panel):
                rows = retyped(advance(source, (is_integer + group * units + first_unit) * WIDTH), offsets)
                is_last = first_unit + panel >= units
                values = retyped(_bytes_at(starts[0]), like)
                indices, lengths = _bytes_at(starts[1]), _bytes_at(starts[2])
                order, masks = _integers_at(starts[3]), _bytes_at(starts[4])
                first_output = order[0] & -BAND
                starts = advance(starts, _STARTS)
                for number in range(slices):
                    count = np.int64(lengths[number])
                    prefetch(order, _BYTES_AHEAD // 16)
                    prefetch(indices, _BYTES_AHEAD // 4)
                    if is_last:  # the rows of the next band, or else of the next tile
                        later = (first_output + number * outputs + BAND) * WIDTH
                        for line in range(0, outputs * WIDTH, _LINE):
                            prefetch(other if adds else target, later + line)
                    if is_widened:
                        for at in range(0, count * outputs, LANES):
                            prefetch(values, at + ahead)
                            store(scratch, at, widen(load(values, at, LANES)))
                    if is_masked:
                        values = _expand(masks, values, scratch, count * outputs)
                        masks = advance(masks, count * outputs // 2)
                    for first in range(0, outputs, together):
                        numbers = advance(order, first)
                        if first_unit:
                            sums = numbered_rows(partial, numbers, together, WIDTH, WIDTH)
                        else:
                            sums = _numbered_copies(offsets, numbers, together) if is_integer else zeros(size)
                        weights = retyped(advance(scratch, first), offsets) if is_copied else advance(values, first)
                        where = advance(indices, 0 if is_shared else first)
                        for _ in range(count):
                            if not is_copied:
                                prefetch(weights, ahead)
                            inputs = repeat(gather(rows, where, rows_at_once, WIDTH), copies)
                            factors = factors_at(weights, together, WIDTH)
                            if moves_signs:
                                sums = dot_codes(sums, inputs, factors)
                            elif is_integer:
                                sums = dot_quads(sums, inputs, factors)
                            else:
                                sums = fma(inputs, factors, sums)
                            weights = advance(weights, outputs)
                            where = advance(where, indices_per_step)

                        if not is_last:
                            store_rows(partial, numbers, together, WIDTH, sums)
                            continue
                        results = times(widen(sums), repeat(load(source, 0, WIDTH), together)) if is_integer else sums
                        own_shifts = _numbered_copies(shifts, numbers, together)
                        results = fma(results, _numbered_copies(scales, numbers, together), own_shifts)
                        if adds:
                            results = add(results, numbered_rows(other, numbers, together, WIDTH, WIDTH))
                        store_rows(target, numbers, together, WIDTH, clamped(results, limits[0], limits[1]))
                    values = advance(values, 0 if is_masked else count * outputs)
                    indices = advance(indices, count * indices_per_step)
                    order = advance(order, outputs)

    return multiply
