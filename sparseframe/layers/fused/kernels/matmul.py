"""The matmul of a tile with a packed weight. `packing.py` describes the order in memory."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from sparseframe.kernels import (
    LANES,
    POINTERS,
    Floats,
    Offsets,
    add,
    advance,
    fma,
    integer_zeros,
    load,
    prefetch,
    repeat,
    subroutine,
    times,
    widen,
    zeros,
)
from sparseframe.kernels.arithmetic import broadcast, factors_at, gelu, relu, times_sigmoid
from sparseframe.layers.fused.kernels import tables
from sparseframe.layers.fused.kernels.codes import (
    by_output,
    dot_matrices,
    dot_octets,
    dot_quads,
    from_matrices,
    indexed_rows,
    numbered_rows,
    plus_integers,
    store_rows,
)
from sparseframe.layers.fused.kernels.runner import floats_at, number_at, pointer_to, share_of, step_kernel
from sparseframe.layers.fused.kernels.tables import SLICES, WAITS_FOR_MEMORY, WIDEST

_SUMS = 8  # registers
_BYTES_AHEAD = 2048
integers_at = pointer_to(types.CPointer(types.int32))
_indices_at = pointer_to(types.CPointer(types.uint16))
_VALUES_AT = {name: pointer_to(POINTERS[name]) for name in ("float32", "bfloat16")} | {"int8": integers_at}

_NONE, _RELU, _GELU, _SIGMOID = range(4)
ACTIVATIONS = {
    None: (_NONE, 0.0, 0.0),
    "relu": (_RELU, 0.0, 0.0),
    "gelu": (_GELU, 0.0, 0.0),
    "gelu_tanh": (_SIGMOID, math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715),
    "quick_gelu": (_SIGMOID, 1.702, 0.0),
    "silu": (_SIGMOID, 1.0, 0.0),
}
"""A matmul's arguments for each: a kind, and the factors of `times_sigmoid`."""


@subroutine
def activated(x: Any, own: Offsets) -> Any:
    if own[tables.ACTIVATION] == _GELU:
        return gelu(x)
    if own[tables.ACTIVATION] == _RELU:
        return relu(x)
    return times_sigmoid(x, number_at(own, tables.ACTIVATION + 1), number_at(own, tables.ACTIVATION + 2))


@step_kernel
def matmul(width: int, dtype: str, form: str) -> Callable[..., None]:
    """With int8, the source's first row holds each token's step, and the codes follow."""
    is_integer = dtype == "int8"
    is_picked = form == "picked"
    is_matrix = form == "matrix"
    has_pairs = form == "scattered" and not is_integer
    outputs = SLICES[form]
    pairs = outputs // 2
    span = min(width, _SUMS * LANES // outputs) if is_picked else width  # tokens
    size = outputs * span
    indices_per_step = outputs if form == "scattered" else 1
    values_per_step = 6 if is_picked else 2 * outputs if is_matrix else outputs
    copies = outputs // indices_per_step
    octet_span = 2 * span
    values_at = _VALUES_AT[dtype]
    ahead = _BYTES_AHEAD // (2 if dtype == "bfloat16" else 4)

    def multiply(
        source: Floats, target: Floats, own: Offsets, call: Offsets, task: Offsets, tile: int, scratch: Floats
    ) -> None:
        slices, panels = own[tables.SLICE_COUNT], own[tables.PANEL_COUNT]
        firsts, starts = integers_at(own[tables.FIRSTS]), integers_at(own[tables.STARTS_OF_SLICES])
        heads, numbers = integers_at(own[tables.HEADS]), floats_at(own[tables.HEADS])
        indices, values = _indices_at(own[tables.INDICES]), values_at(own[tables.VALUES])
        gate = own[tables.GATE] * width
        first, end = share_of(slices * outputs, task)
        for panel in range(panels):
            adds = panel > 0 or own[tables.ADDS] != 0
            activates = panel == panels - 1 and own[tables.ACTIVATION] != _NONE
            rows = advance(source, firsts[panel] * width)
            for number in range(panel * slices + first // outputs, panel * slices + end // outputs):
                head = 4 * outputs * number
                if WAITS_FOR_MEMORY:
                    for output in range(outputs):
                        for token in range(0, width, LANES):
                            prefetch(target, heads[head + output] * width + token)
                for token in range(0, width, span):
                    sums = integer_zeros(size) if is_integer else zeros(size)
                    start = np.int64(starts[number])
                    if has_pairs:
                        for at in range(start, start + heads[head + outputs]):
                            weights = advance(values, at * outputs)
                            prefetch(weights, ahead)
                            shared = indexed_rows(rows, advance(indices, at * outputs), pairs, width, width)
                            sums = fma(repeat(shared, 2), widen(factors_at(weights, outputs, width)), sums)
                        start += heads[head + outputs]
                    for at in range(start, np.int64(starts[number + 1])):
                        where = advance(indices, at * indices_per_step)
                        weights = advance(values, at * values_per_step)
                        if width < WIDEST or WAITS_FOR_MEMORY:
                            prefetch(weights, ahead)
                        if is_picked:
                            codes = indexed_rows(advance(rows, 2 * token), where, 1, width, octet_span)
                            sums = dot_octets(sums, codes, weights)
                        elif is_matrix:
                            sums = dot_matrices(sums, indexed_rows(rows, where, 1, width, octet_span), weights)
                        else:
                            inputs = repeat(indexed_rows(rows, where, indices_per_step, width, width), copies)
                            if is_integer:
                                sums = dot_quads(sums, inputs, factors_at(weights, outputs, width))
                            else:
                                sums = fma(inputs, widen(factors_at(weights, outputs, width)), sums)

                    if is_picked:
                        sums = by_output(sums)
                    if is_matrix:
                        sums = from_matrices(sums)
                    if is_integer:
                        sums = plus_integers(sums, broadcast(advance(heads, head + outputs), 1, outputs, span))
                        products = times(widen(sums), repeat(load(source, token, span), outputs))
                    else:
                        products = sums
                    scales = broadcast(advance(numbers, head + 2 * outputs), 1, outputs, span)
                    results = fma(products, scales, broadcast(advance(numbers, head + 3 * outputs), 1, outputs, span))
                    columns = advance(target, token)
                    if adds:
                        results = add(results, numbered_rows(columns, advance(heads, head), outputs, width, span))
                    if activates:
                        results = activated(results, own)
                        if gate:
                            gates = numbered_rows(advance(columns, gate), advance(heads, head), outputs, width, span)
                            results = times(results, gates)
                    store_rows(columns, advance(heads, head), outputs, width, results)

    return multiply
