"""The host's own kernels: rounding inputs, and the matmul of a few rows with a dense low-precision matrix."""

import functools
from typing import Any

import numpy as np

from sparseframe.kernels import (
    CODE_BIAS,
    LANES,
    POINTERS,
    Floats,
    Kernel,
    Words,
    add,
    advance,
    dot_codes,
    fma,
    integer_zeros,
    load,
    load_rows,
    outer,
    prefetch,
    repeat,
    retyped,
    round_row,
    spread,
    store,
    subroutine,
    times,
    totals,
    widen,
    zeros,
)
from sparseframe.kernels.arithmetic import filled, folded, minus
from sparseframe.kernels.processor import IS_ARM, REGISTERS
from sparseframe.kernels.registers import I32, operation

TALLEST = REGISTERS // 8
ROW_STEP = 4 * LANES

_TOGETHER = 4  # outputs
_CHAINED = 8 * LANES  # words that NEON takes at once, since a single sum would wait for each dot product
_SQUARE = LANES * LANES
_BYTES_AHEAD = 1024
_Codes = POINTERS["int8"]

DENSE_SCRATCH = TALLEST * (_SQUARE + LANES)


@operation(lambda pointer: Words)
def as_words(builder: Any, pointer: Any) -> Any:
    return builder.bitcast(pointer, I32.as_pointer())


@subroutine
def _rounded(x: Floats, count: int, codes: Any, result: Floats) -> float:
    step = round_row(x, count, codes, 0)
    for k in range(count):
        result[k] = np.float32(codes[k]) * step
    return step


@functools.cache
def rounder(as_floats: bool) -> Kernel:
    """Writes a task's `span` of the rows as codes and their steps, or `as_floats`, as their product.

    In that case `codes` is a flag, which a row that is not finite sets.
    """

    def round_rows(
        task: int,
        scratch: Floats,
        x: Floats,
        result: Floats,
        codes: _Codes,  # type: ignore[valid-type]
        rows: int,
        span: int,
        inputs: int,
    ) -> None:
        for r in range(task * span, min(rows, (task + 1) * span)):
            if as_floats:
                if np.isnan(
                    _rounded(advance(x, r * inputs), inputs, retyped(scratch, codes), advance(result, r * inputs))
                ):
                    codes[0] = 1  # type: ignore[index]
            else:
                result[r] = round_row(advance(x, r * inputs), inputs, advance(codes, r * inputs), 0)

    return Kernel(round_rows)


@functools.cache
def dense(height: int, dtype: str, rounds: bool) -> Kernel:
    """Each lane is an input. It needs at least `height` rows and `LANES` outputs: the last tiles overlap.

    If it `rounds` the inputs, its scratch needs room for them and for one row of codes, beyond `DENSE_SCRATCH`.
    """
    pointer = POINTERS[dtype]
    is_scaled = dtype == "int8"
    width = height * _TOGETHER * LANES
    size = pointer.dtype.bitwidth // 8

    def dense_matmul(
        task: int,
        scratch: Floats,
        x: Floats,
        y: Floats,
        values: pointer,  # type: ignore[valid-type]
        bias: Floats,
        rows: int,
        span: int,
        inputs: int,
        outputs: int,
        scales: Floats,
        group_size: int,
    ) -> None:
        first = task * span
        whole = inputs & -LANES
        groups = (inputs + group_size - 1) // group_size
        found = advance(scratch, height * _SQUARE)
        if rounds:
            given = x
            x = advance(scratch, DENSE_SCRATCH)
            for r in range(rows):
                _rounded(
                    advance(given, r * inputs),
                    inputs,
                    retyped(advance(x, rows * inputs), values),
                    advance(x, r * inputs),
                )
        for block in range(first, outputs if outputs - first < span + LANES else first + span, LANES):
            o = min(block, outputs - LANES)
            for tile in range(0, rows, height):
                top = min(tile, rows - height)
                for k in range(0, LANES, _TOGETHER):
                    weights = advance(values, (o + k) * inputs)
                    pending = advance(scratch, k * height * LANES)
                    store(pending, 0, zeros(width))
                    for group in range(groups):
                        sums = zeros(width)
                        for at in range(group * group_size, min(whole, (group + 1) * group_size), LANES):
                            for line in range(0, _TOGETHER * LANES, 64 // size):
                                prefetch(weights, _TOGETHER * (inputs + at) + _BYTES_AHEAD // size + line)
                            factors = widen(load_rows(advance(weights, at), inputs, _TOGETHER, LANES))
                            sums = outer(load_rows(advance(x, top * inputs + at), inputs, height, LANES), factors, sums)
                        if is_scaled:
                            own = load_rows(advance(scales, (o + k) * groups + group), groups, _TOGETHER, 1)
                            sums = fma(sums, repeat(spread(own, LANES), height), load(pending, 0, width))
                        store(pending, 0, sums)
                for part in range(height):
                    store(found, part * LANES, totals(load(scratch, part * _SQUARE, _SQUARE)))
                for r in range(height):
                    row = advance(y, (top + r) * outputs + o)
                    for k in range(0, LANES, _TOGETHER):
                        own = add(load(found, k * height + r * _TOGETHER, _TOGETHER), load(bias, o + k, _TOGETHER))
                        store(row, k, own)
                    for at in range(whole, inputs):
                        for k in range(LANES):
                            factor = widen(load(values, (o + k) * inputs + at, 1))
                            if is_scaled:
                                factor = times(factor, load(scales, (o + k + 1) * groups - 1, 1))
                            store(row, k, fma(factor, load(x, (top + r) * inputs + at, 1), load(row, k, 1)))

    return Kernel(dense_matmul)


@functools.cache
def dense_row(dtype: str, rounds: bool) -> Kernel:
    """`dense` for one row, without groups, and with whole steps of `ROW_STEP` inputs.

    Memory is the limit, so it reads one output's weights after another's, in the order in which they lie.
    """
    pointer = POINTERS[dtype]
    is_scaled = dtype == "int8"
    size = pointer.dtype.bitwidth // 8

    def dense_row_matmul(
        task: int,
        scratch: Floats,
        x: Floats,
        y: Floats,
        values: pointer,  # type: ignore[valid-type]
        bias: Floats,
        rows: int,
        span: int,
        inputs: int,
        outputs: int,
        scales: Floats,
        group_size: int,
    ) -> None:
        first = task * span
        codes = advance(scratch, DENSE_SCRATCH)
        step = round_row(x, inputs, retyped(codes, values), CODE_BIAS) if rounds else 1.0
        chained = inputs // 4 & -_CHAINED if IS_ARM else 0
        biases = as_words(advance(scratch, _SQUARE))
        for lane in range(LANES):
            biases[lane] = CODE_BIAS * 0x01010101
        for block in range(first, outputs if outputs - first < span + LANES else first + span, LANES):
            o = min(block, outputs - LANES)
            for k in range(LANES):
                weights = advance(values, (o + k) * inputs)
                if rounds:
                    chains = integer_zeros(_CHAINED)
                    for at in range(0, chained, _CHAINED):
                        chains = dot_codes(
                            chains, load(as_words(codes), at, _CHAINED), load(as_words(weights), at, _CHAINED)
                        )
                    products, excess = integer_zeros(LANES), integer_zeros(LANES)
                    for at in range(chained, inputs // 4, LANES):
                        words = load(as_words(weights), at, LANES)
                        products = dot_codes(products, load(as_words(codes), at, LANES), words)
                        if CODE_BIAS:
                            excess = dot_codes(excess, load(biases, 0, LANES), words)
                    store(scratch, k * LANES, add(minus(widen(products), widen(excess)), folded(widen(chains))))
                else:
                    sums = zeros(ROW_STEP)
                    for at in range(0, inputs, ROW_STEP):
                        for line in range(0, ROW_STEP, 64 // size):
                            prefetch(weights, at + line + 2 * _BYTES_AHEAD // size)
                        sums = fma(widen(load(weights, at, ROW_STEP)), load(x, at, ROW_STEP), sums)
                    store(scratch, k * LANES, folded(sums))
            found = times(totals(load(scratch, 0, _SQUARE)), filled(step, LANES))
            if is_scaled:
                found = times(found, load(scales, o, LANES))
            store(y, o, add(found, load(bias, o, LANES)))

    return Kernel(dense_row_matmul)
