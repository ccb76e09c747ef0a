"""The steps between the matmuls: residual sums, norms, activations and thresholds."""

import functools

import numpy as np

from sparseframe.kernels import (
    LANES,
    Floats,
    Kernel,
    Offsets,
    Words,
    add,
    advance,
    fma,
    load,
    store,
    subroutine,
    times,
    zeros,
)
from sparseframe.kernels.arithmetic import filled, minus, sum_of_lanes
from sparseframe.layers.fused.kernels import tables
from sparseframe.layers.fused.kernels.matmul import activated
from sparseframe.layers.fused.kernels.runner import floats_at, number_at, table_at


@subroutine
def copy_row(source: Floats, target: Floats, count: int) -> None:
    whole = count & -LANES
    for at in range(0, whole, LANES):
        store(target, at, load(source, at, LANES))
    for at in range(whole, count):
        target[at] = source[at]


@subroutine
def normalize(row: Floats, address: int) -> None:
    """In place, by the norm whose fields lie at that address. Zero stands for none."""
    if not address:
        return
    norm = table_at(address)
    count = norm[tables.FEATURES]
    whole = count & -LANES
    mean = np.float32(0)
    if norm[tables.CENTRES]:
        sums = zeros(LANES)
        for at in range(0, whole, LANES):
            sums = add(sums, load(row, at, LANES))
        mean = sum_of_lanes(sums)
        for at in range(whole, count):
            mean += row[at]
        mean /= np.float32(count)

    means = filled(mean, LANES)
    squares = zeros(LANES)
    for at in range(0, whole, LANES):
        centred = minus(load(row, at, LANES), means)
        squares = fma(centred, centred, squares)
    total = sum_of_lanes(squares)
    for at in range(whole, count):
        total += (row[at] - mean) * (row[at] - mean)
    factor = np.float32(1 / np.sqrt(total / count + number_at(norm, tables.EPSILON)))

    weight, bias = floats_at(norm[tables.NORM_WEIGHT]), floats_at(norm[tables.NORM_BIAS])
    for at in range(0, whole, LANES):
        normal = times(minus(load(row, at, LANES), means), filled(factor, LANES))
        store(row, at, fma(normal, load(weight, at, LANES), load(bias, at, LANES)))
    for at in range(whole, count):
        row[at] = (row[at] - mean) * factor * weight[at] + bias[at]


@functools.cache
def joining() -> Kernel:
    """Ends one sublayer, if it has an `output`, and begins the next, if that has an `input`. A task is a row."""

    def join(
        row: int,
        scratch: Floats,
        stream: Floats,
        features: int,
        output: int,
        output_stride: int,
        inner: int,
        gain: Floats,
        after: int,
        before: int,
        input: int,
    ) -> None:
        own = advance(stream, row * features)
        if output:
            copy_row(advance(floats_at(output), row * output_stride), scratch, features)
            normalize(scratch, inner)
            whole = features & -LANES
            for at in range(0, whole, LANES):
                store(own, at, fma(load(scratch, at, LANES), load(gain, at, LANES), load(own, at, LANES)))
            for at in range(whole, features):
                own[at] += scratch[at] * gain[at]
            normalize(own, after)
        if input:
            target = advance(floats_at(input), row * features)
            copy_row(own, target, features)
            normalize(target, before)

    return Kernel(join)


@functools.cache
def thresholding() -> Kernel:
    """A task is a row. `limit` is the bits of a float: floats rank as their bits do, and NaN ranks highest."""

    def keep_large(row: int, scratch: Floats, x: Words, target: Words, features: int, limit: int) -> None:
        for at in range(row * features, (row + 1) * features):
            target[at] = x[at] * (x[at] & 0x7FFFFFFF > limit)

    return Kernel(keep_large)


@functools.cache
def activation() -> Kernel:
    """A task is a row. It reads up to `LANES` values past one. `own` has a matmul's fields for the activation."""

    def activate(
        row: int,
        scratch: Floats,
        up: Floats,
        up_stride: int,
        gate: int,
        gate_stride: int,
        target: Floats,
        neurons: int,
        own: Offsets,
    ) -> None:
        result = advance(target, row * neurons)
        for at in range(0, neurons, LANES):
            values = activated(load(up, row * up_stride + at, LANES), own)
            if gate:
                values = times(values, load(floats_at(gate), row * gate_stride + at, LANES))
            if at + LANES <= neurons:
                store(result, at, values)
            else:
                store(scratch, 0, values)
                copy_row(scratch, advance(result, at), neurons - at)

    return Kernel(activate)
