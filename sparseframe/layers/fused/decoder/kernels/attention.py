"""Attention of a few new tokens to a cache, which gets their keys and values, or to that of a source."""

import functools
import math

import numpy as np

from sparseframe.kernels import (
    LANES,
    Bytes,
    Floats,
    Kernel,
    Offsets,
    add,
    advance,
    dots,
    fma,
    load,
    maximum,
    prefetch,
    repeat,
    store,
    subroutine,
    times,
    totals,
    zeros,
)
from sparseframe.kernels.arithmetic import divided, filled, largest_lane, minus, power_of_two, sum_of_lanes
from sparseframe.layers.fused.decoder.kernels.rows import copy_row, normalize
from sparseframe.layers.fused.kernels.attention import LOG2_E
from sparseframe.layers.fused.kernels.runner import floats_at, number_at, pointer_to, table_at
from sparseframe.model import key_values

# One attention's fields. Queries, keys and values each have an address, the strides of a row and of a head, a depth,
# and the address of a norm's fields. The scale and the cap are the bits of a float64, for powers of two. A bias has a
# window of floats for each head.
QUERIES, KEYS, VALUES = 0, 5, 10
MIXED, HEADS, SHARING, SCALE, TURNED, GAP, COSINES, SINES, WINDOW, NUMBER, KIND, BIAS, CAP, LENGTH, PARTS = range(
    15, 30
)
OWN, SOURCE, MASKED_SOURCE = range(3)  # the kinds of keys
_DEPTH, _NORM = 3, 4

# A call's fields: the count of tokens in the cache, the address of its table, and that of a mask or zero.
SEEN, CACHE, MASK, CALL_FIELDS = range(4)

_bytes_at = pointer_to(Bytes)


@subroutine
def _read_head(own: Offsets, role: int, row: int, head: int, target: Floats, padded: int) -> None:
    """With its norm and its rotation, and zeros up to `padded` features."""
    depth = own[role + _DEPTH]
    copy_row(advance(floats_at(own[role]), row * own[role + 1] + head * own[role + 2]), target, depth)
    for at in range(depth, padded):
        target[at] = 0
    normalize(target, own[role + _NORM])
    if role == VALUES or not own[TURNED]:
        return
    gap = own[GAP]
    cosines = advance(floats_at(own[COSINES]), row * own[TURNED])
    sines = advance(floats_at(own[SINES]), row * own[TURNED])
    for first in range(0, own[TURNED], 2 * gap):
        for one in range(first, first + gap):
            x, y = target[one], target[one + gap]
            target[one] = x * cosines[one] - y * sines[one]
            target[one + gap] = y * cosines[one + gap] + x * sines[one + gap]


@subroutine
def _softmax(scores: Floats, count: int) -> float:
    """In place, and for powers of two. Returns what the weights are still to be multiplied by."""
    store(scores, count, filled(-math.inf, LANES))
    top = filled(-3e38, LANES)
    for at in range(0, count, LANES):
        top = maximum(top, load(scores, at, LANES))
    top = filled(largest_lane(top), LANES)
    total = filled(1e-30, LANES)
    for at in range(0, count, LANES):
        weights = power_of_two(minus(load(scores, at, LANES), top))
        total = add(total, weights)
        store(scores, at, weights)
    return np.float32(1) / sum_of_lanes(total)  # type: ignore[no-any-return]


@subroutine
def _cap(scores: Floats, count: int, cap: float) -> None:
    """cap * tanh(x / cap), where tanh(y) = 2 / (1 + exp(-2 y)) - 1."""
    ones = filled(1.0, LANES)
    for at in range(0, count, LANES):
        exponents = times(maximum(filled(-40 * cap, LANES), load(scores, at, LANES)), filled(-2 * LOG2_E / cap, LANES))
        store(
            scores, at, minus(divided(filled(2 * cap, LANES), add(ones, power_of_two(exponents))), filled(cap, LANES))
        )


def scratch_floats(both_depths: int, keys: int) -> int:
    return both_depths + keys + 2 * LANES


@functools.cache
def attention(depth: int, value_depth: int) -> Kernel:
    """The depths are the cache's, which are whole registers. A task is a part of one sequence's heads.

    Tasks whose heads share keys each write those, which are the same bytes.
    """
    block = LANES * depth

    def attend(task: int, scratch: Floats, own: Offsets, call: Offsets) -> None:
        sequence, part = task // own[PARTS], task % own[PARTS]
        heads, sharing, length = own[HEADS], own[SHARING], own[LENGTH]
        cache = advance(table_at(call[CACHE]), own[NUMBER] * key_values.FIELDS)
        dropped = cache[key_values.DROPPED]
        crosses = own[KIND] != OWN
        is_real = advance(_bytes_at(call[MASK]), sequence * (call[SEEN] + (0 if crosses else length)) + dropped)
        scale = filled(number_at(own, SCALE), LANES)
        scores = advance(scratch, depth + value_depth)
        first_head = heads * part // own[PARTS]
        for head in range(first_head, heads * (part + 1) // own[PARTS]):
            start = (sequence * heads + head) // sharing * cache[key_values.CAPACITY]
            keys = advance(floats_at(cache[key_values.KEYS]), start * depth)
            values = advance(floats_at(cache[key_values.VALUES]), start * value_depth)
            is_new = head == first_head or head % sharing == 0
            following = cache[key_values.CAPACITY] * (length == 1 and head % sharing != 0)
            for token in range(length):
                row = sequence * length + token
                slot = call[SEEN] + (-1 if crosses else token) - dropped
                if is_new and not crosses:
                    _read_head(own, KEYS, row, head // sharing, scratch, depth)
                    store(keys, slot * depth, load(scratch, 0, depth))
                    _read_head(own, VALUES, row, head // sharing, scratch, value_depth)
                    store(values, slot * value_depth, load(scratch, 0, value_depth))

                _read_head(own, QUERIES, row, head, scratch, depth)
                query = load(scratch, 0, depth)
                low = max(0, slot + 1 - own[WINDOW])
                count = slot + 1 - low
                for at in range(0, count, LANES):
                    if is_new:
                        for line in range(0, LANES * value_depth, 16):
                            prefetch(values, (low + at) * value_depth + line)
                    if following:  # this head's keys are in the cache, so there is time to fetch the next ones
                        ahead = following + low + at
                        for line in range(head % sharing - 1, LANES, sharing - 1):
                            for part in range(0, depth, 16):
                                prefetch(keys, (ahead + line) * depth + part)
                            for part in range(0, value_depth, 16):
                                prefetch(values, (ahead + line) * value_depth + part)
                    products = dots(repeat(query, LANES), load(keys, (low + at) * depth, block), LANES)
                    store(scores, at, times(totals(products), scale))
                if own[CAP]:
                    _cap(scores, count, number_at(own, CAP))
                if own[BIAS]:
                    bias = advance(floats_at(own[BIAS]), (head + 1) * own[WINDOW] - count)
                    for at in range(count):
                        scores[at] += bias[at] * np.float32(LOG2_E)
                if call[MASK] and own[KIND] != SOURCE:
                    for at in range(count):
                        scores[at] = scores[at] if is_real[low + at] else -math.inf
                factor = _softmax(scores, count)

                sums = zeros(value_depth)
                for at in range(count):
                    value = load(values, (low + at) * value_depth, value_depth)
                    sums = fma(filled(scores[at], value_depth), value, sums)
                store(scratch, 0, times(sums, filled(factor, value_depth)))
                features = own[VALUES + _DEPTH]
                copy_row(scratch, advance(floats_at(own[MIXED]), (row * heads + head) * features), features)

    return Kernel(attend)
