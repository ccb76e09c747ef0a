"""The matmul of a tile with a packed weight. `packing.py` describes the order in memory."""

from collections.abc import Callable

from numba import types

from sparseframe.kernels import (
    POINTERS,
    Floats,
    Offsets,
    add,
    advance,
    fma,
    gather,
    integer_zeros,
    load,
    repeat,
    times,
    widen,
    zeros,
)
from sparseframe.kernels.arithmetic import broadcast, scatter
from sparseframe.layers.fused.kernels.codes import by_output, dot_octets, dot_quads, indexed_rows, plus_integers
from sparseframe.layers.fused.kernels.runner import floats_at, pointer_to, share_of, step_kernel
from sparseframe.layers.fused.kernels.tables import SLICE

_integers_at = pointer_to(types.CPointer(types.int32))
_indices_at = pointer_to(types.CPointer(types.uint16))
_VALUES_AT = {name: pointer_to(POINTERS[name]) for name in ("float32", "bfloat16")} | {"int8": _integers_at}


@step_kernel
def matmul(width: int, dtype: str, form: str) -> Callable[..., None]:
    """With int8, the source's first row holds each token's step, and the codes follow."""
    is_integer = dtype == "int8"
    is_picked = form == "picked"
    indices_per_step = SLICE if form == "scattered" else 1
    copies = SLICE // indices_per_step
    values_per_step = 3 * SLICE // 2 if is_picked else SLICE
    size = SLICE * width
    values_at = _VALUES_AT[dtype]

    def multiply(
        source: Floats, target: Floats, own: Offsets, call: Offsets, tile: int, part: int, parts: int, scratch: Floats
    ) -> None:
        slices, panels, adds = own[0], own[1], own[2]
        firsts, starts, heads = _integers_at(own[3]), _integers_at(own[4]), _integers_at(own[5])
        numbers, indices, values = floats_at(own[5]), _indices_at(own[6]), values_at(own[7])
        first, end = share_of(slices * SLICE, part, parts)
        for panel in range(panels):
            rows = advance(source, firsts[panel] * width)
            for number in range(panel * slices + first // SLICE, panel * slices + end // SLICE):
                head = 4 * SLICE * number
                if is_integer:
                    sums = integer_zeros(size)
                else:
                    sums = zeros(size)
                for at in range(starts[number], starts[number + 1]):
                    where = advance(indices, at * indices_per_step)
                    weights = advance(values, at * values_per_step)
                    if is_picked:
                        sums = dot_octets(sums, indexed_rows(rows, where, 1, width, 2), weights)
                    else:
                        inputs = repeat(indexed_rows(rows, where, indices_per_step, width, 1), copies)
                        if is_integer:
                            sums = dot_quads(sums, inputs, broadcast(weights, 1, SLICE, width))
                        else:
                            sums = fma(inputs, widen(broadcast(weights, 1, SLICE, width)), sums)
                if is_picked:
                    sums = by_output(sums)
                if is_integer:
                    sums = plus_integers(sums, broadcast(advance(heads, head + SLICE), 1, SLICE, width))
                    products = times(widen(sums), repeat(load(source, 0, width), SLICE))
                else:
                    products = sums
                scales = broadcast(advance(numbers, head + 2 * SLICE), 1, SLICE, width)
                results = fma(products, scales, broadcast(advance(numbers, head + 3 * SLICE), 1, SLICE, width))
                if adds or panel:
                    results = add(results, gather(target, advance(heads, head), SLICE, width))
                scatter(target, advance(heads, head), results, width)

    return multiply
