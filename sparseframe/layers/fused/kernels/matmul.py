"""The matmul of a tile with a packed weight. `packing.py` describes the order in memory."""

from collections.abc import Callable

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
    times,
    widen,
    zeros,
)
from sparseframe.kernels.arithmetic import broadcast
from sparseframe.layers.fused.kernels.codes import (
    by_output,
    dot_octets,
    dot_quads,
    indexed_rows,
    numbered_rows,
    plus_integers,
    store_rows,
)
from sparseframe.layers.fused.kernels.runner import floats_at, pointer_to, share_of, step_kernel
from sparseframe.layers.fused.kernels.tables import SLICES, WIDEST

_SUMS = 8  # registers
_BYTES_AHEAD = 2048  # a narrow tile would wait for its weights
_integers_at = pointer_to(types.CPointer(types.int32))
_indices_at = pointer_to(types.CPointer(types.uint16))
_VALUES_AT = {name: pointer_to(POINTERS[name]) for name in ("float32", "bfloat16")} | {"int8": _integers_at}


@step_kernel
def matmul(width: int, dtype: str, form: str) -> Callable[..., None]:
    """With int8, the source's first row holds each token's step, and the codes follow."""
    is_integer = dtype == "int8"
    is_picked = form == "picked"
    outputs = SLICES[form]
    span = min(width, _SUMS * LANES // outputs)  # tokens
    size = outputs * span
    indices_per_step = outputs if form == "scattered" else 1
    values_per_step = 6 if is_picked else outputs
    copies = outputs // indices_per_step
    octet_span = 2 * span
    values_at = _VALUES_AT[dtype]
    ahead = _BYTES_AHEAD // (2 if dtype == "bfloat16" else 4)

    def multiply(
        source: Floats, target: Floats, own: Offsets, call: Offsets, tile: int, part: int, parts: int, scratch: Floats
    ) -> None:
        slices, panels, adds = own[0], own[1], own[2]
        firsts, starts = _integers_at(own[3]), _integers_at(own[4])
        heads, numbers = _integers_at(own[5]), floats_at(own[5])
        indices, values = _indices_at(own[6]), values_at(own[7])
        first, end = share_of(slices * outputs, part, parts)
        for panel in range(panels):
            rows = advance(source, firsts[panel] * width)
            for number in range(panel * slices + first // outputs, panel * slices + end // outputs):
                head = 4 * outputs * number
                for token in range(0, width, span):
                    sums = integer_zeros(size) if is_integer else zeros(size)
                    for at in range(np.int64(starts[number]), np.int64(starts[number + 1])):
                        where = advance(indices, at * indices_per_step)
                        weights = advance(values, at * values_per_step)
                        if width < WIDEST:
                            prefetch(weights, ahead)
                        if is_picked:
                            codes = indexed_rows(advance(rows, 2 * token), where, 1, width, octet_span)
                            sums = dot_octets(sums, codes, weights)
                        else:
                            inputs = repeat(indexed_rows(rows, where, indices_per_step, width, width), copies)
                            if is_integer:
                                sums = dot_quads(sums, inputs, broadcast(weights, 1, outputs, width))
                            else:
                                sums = fma(inputs, widen(broadcast(weights, 1, outputs, width)), sums)

                    if is_picked:
                        sums = by_output(sums)
                    if is_integer:
                        sums = plus_integers(sums, broadcast(advance(heads, head + outputs), 1, outputs, span))
                        products = times(widen(sums), repeat(load(source, token, span), outputs))
                    else:
                        products = sums
                    scales = broadcast(advance(numbers, head + 2 * outputs), 1, outputs, span)
                    results = fma(products, scales, broadcast(advance(numbers, head + 3 * outputs), 1, outputs, span))
                    columns = advance(target, token)
                    if adds or panel:
                        results = add(results, numbered_rows(columns, advance(heads, head), outputs, width, span))
                    store_rows(columns, advance(heads, head), outputs, width, results)

    return multiply
