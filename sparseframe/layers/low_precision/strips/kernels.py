"""The kernels. They read rows of codes: each input as 16 bits, and then each run's step as a float.

A run's 32-bit sums cannot overflow: they are below 32 * 2**7 * 2**15.
"""

import functools

import numpy as np
from numba import types

from sparseframe.kernels import (
    LANES,
    POINTERS,
    Bytes,
    Floats,
    Kernel,
    Offsets,
    add,
    advance,
    fma,
    integer_zeros,
    load,
    prefetch,
    prefetch_far,
    repeat,
    retyped,
    store,
    subroutine,
    times,
    widen,
    zeros,
)
from sparseframe.kernels.arithmetic import broadcast, filled
from sparseframe.kernels.low_precision import LEAST_PEAK
from sparseframe.layers.low_precision.strips.operations import (
    LARGEST_CODE,
    add_lines,
    as_shorts,
    dot_picked_step,
    dot_step,
    peak_of,
    store_line_pairs,
    store_shorts,
)
from sparseframe.layers.low_precision.strips.sizes import LINE, RUN, STEP, STRIP

TALLEST = 8 if LANES == 16 else 2  # rows whose sums are in registers together
BLOCK = 128  # rows of a task
PANEL = 256  # inputs, whose weights stay in the L1 cache for all of those rows
KEPT_AT_ONCE = 4

_FAR, _NEAR = 2048, 256  # words or scales ahead
_Integers = types.CPointer(types.int32)


@subroutine
def _write(totals: Floats, bias: Floats, y: Floats, count: int) -> None:
    whole = count & -LANES
    for at in range(0, whole, LANES):
        store(y, at, add(load(totals, at, LANES), load(bias, at, LANES)))
    for at in range(whole, count):
        y[at] = totals[at] + bias[at]


@functools.cache
def rounder(run: int) -> Kernel:
    """A task writes `span` rows of codes.

    With `as_int8` a row's runs share one step, as in `round_inputs`. Rows past the last become zeros.
    """

    def round_runs(
        task: int,
        scratch: Floats,
        x: Floats,
        codes: Floats,
        rows: int,
        span: int,
        inputs: int,
        stride: int,
        as_int8: int,
    ) -> None:
        runs = (inputs + run - 1) // run
        whole = inputs // run
        largest = np.float32(127 if as_int8 else LARGEST_CODE)
        least = np.float32(LEAST_PEAK if as_int8 else 512 * LEAST_PEAK)
        steps_at = runs * run // 2
        for row in range(task * span, (task + 1) * span):
            own = advance(codes, row * stride)
            if row >= rows:
                for at in range(stride):
                    own[at] = 0
                continue
            given = advance(x, row * inputs)
            store(scratch, 0, zeros(run))
            for at in range(whole * run, inputs):
                scratch[at - whole * run] = given[at]
            for number in range(runs):
                values = load(advance(given, number * run) if number < whole else scratch, 0, run)
                own[steps_at + number] = peak_of(values)
            if as_int8:
                for number in range(1, runs):
                    own[steps_at] = np.maximum(own[steps_at], own[steps_at + number])
                for number in range(1, runs):
                    own[steps_at + number] = own[steps_at]
            for number in range(runs):
                values = load(advance(given, number * run) if number < whole else scratch, 0, run)
                peak = own[steps_at + number]
                bounded = max(peak, least)
                store_shorts(own, number * run, times(values, filled(largest / bounded, run)))
                own[steps_at + number] = (bounded / largest if peak > 0 else peak) + (peak - peak)

    return Kernel(round_runs)


def band_of(source: str, bits: int) -> int:
    """The outputs that `strips` takes at once."""
    return 8 * LINE // bits if source == "columns" else STRIP


def scratch_floats(source: str, bits: int) -> int:
    return band_of(source, bits) * (BLOCK + PANEL // 2)


@functools.cache
def strips(source: str, bits: int, run: int, height: int) -> Kernel:
    """A task is `span` outputs of a block of rows. A panel of "rows" or "columns" is made into strips first.

    The scales are by strip and group, `strip_scales` and `group_scales` apart. A group is 2**`group_runs` runs.
    """
    is_rows, is_columns, is_picked = source == "rows", source == "columns", source == "picked"
    band = band_of(source, bits)
    strip_bits = 16 if is_columns else bits
    step_words = 3 * STRIP // 2 if is_picked else STRIP * STEP * strip_bits // 32
    run_words = step_words * run // STEP
    panel_words = run_words * PANEL // run
    width = height * STRIP
    scales_type = POINTERS["bfloat16" if bits == 4 else "float32"]

    def strips_matmul(
        task: int,
        scratch: Floats,
        codes: _Integers,  # type: ignore[valid-type]
        y: Floats,
        values: _Integers,  # type: ignore[valid-type]
        bias: Floats,
        rows: int,
        span: int,
        inputs: int,
        outputs: int,
        stride: int,
        scales: scales_type,  # type: ignore[valid-type]
        strip_scales: int,
        group_scales: int,
        group_runs: int,
    ) -> None:
        parts = (outputs + span - 1) // span
        top = task // parts * BLOCK
        count = min(BLOCK, rows - top)
        runs = (inputs + run - 1) // run
        bands = (outputs + band - 1) // band
        steps = advance(retyped(codes, y), runs * run // 2)
        copy = retyped(advance(scratch, band * BLOCK), values)
        first = task % parts * span
        for output in range(first, min(outputs, first + span), band):
            for strip in range(0, band, STRIP):
                for row in range(0, count, height):
                    store(scratch, strip * BLOCK + row * STRIP, zeros(width))
            for start in range(0, runs, PANEL // run):
                end = min(runs, start + PANEL // run)
                weights = copy
                if is_rows:
                    words = min(end * run, inputs) // 4 - start * run // 4
                    for lane in range(min(STRIP, outputs - output)):
                        own = advance(values, ((output + lane) * inputs + start * run) // 4)
                        for at in range(0, words, 16):
                            prefetch(own, at + PANEL // 4)
                        for at in range(words):
                            copy[at * STRIP + lane] = own[at]
                elif is_columns:
                    apart = bands * LINE // 4
                    for at in range(0, (end - start) * run, 2):
                        own = advance(values, (start * run + at) * apart + output // band * LINE // 4)
                        prefetch(own, 16 * apart)
                        prefetch(own, 17 * apart)
                        store_line_pairs(advance(copy, at // 2 * STRIP), panel_words, own, advance(own, apart), bits)
                else:
                    weights = advance(values, (output // STRIP * runs + start) * run_words)

                for strip in range(band // STRIP):
                    own_scales = advance(scales, (output // STRIP + strip) * strip_scales)
                    for row in range(0, count, height):
                        totals = advance(scratch, (strip * BLOCK + row) * STRIP)
                        for number in range(start, end):
                            own = advance(weights, strip * panel_words + (number - start) * run_words)
                            for line in range(0, run_words, 16):
                                prefetch_far(own, _FAR + line)
                                prefetch(own, _NEAR + line)
                            prefetch(own_scales, (number >> group_runs) * group_scales + _NEAR)
                            sums = integer_zeros(width)
                            for step in range(run // STEP):
                                x = advance(codes, (top + row) * stride + (number * run + step * STEP) // 2)
                                if is_picked:
                                    sums = dot_picked_step(sums, advance(own, step * step_words), x, stride)
                                else:
                                    sums = dot_step(sums, advance(own, step * step_words), x, stride, strip_bits)
                            factors = times(
                                repeat(widen(load(own_scales, (number >> group_runs) * group_scales, STRIP)), height),
                                broadcast(advance(steps, (top + row) * stride + number), stride, height, STRIP),
                            )
                            store(totals, 0, fma(widen(sums), factors, load(totals, 0, width)))

            for at in range(output, min(outputs, output + band), STRIP):
                for row in range(count):
                    totals = advance(scratch, (at - output) * BLOCK + row * STRIP)
                    _write(totals, advance(bias, at), advance(y, (top + row) * outputs + at), min(STRIP, outputs - at))

    return Kernel(strips_matmul)


@functools.cache
def lookup() -> Kernel:
    """A task writes one row of a weight in "strips" as floats. It has `words` of eight codes, and `groups` scales."""
    scales_type = POINTERS["bfloat16"]

    def strips_lookup(
        task: int,
        scratch: Floats,
        outputs: Offsets,
        rows: Floats,
        values: _Integers,  # type: ignore[valid-type]
        scales: scales_type,  # type: ignore[valid-type]
        inputs: int,
        words: int,
        groups: int,
        group_size: int,
    ) -> None:
        output = outputs[task]
        own = advance(values, output // STRIP * STRIP * words + output % STRIP)
        for at in range(inputs):
            if at % group_size == 0:
                store(scratch, 0, widen(load(scales, output * groups + at // group_size, 1)))
            code = own[at // 8 * STRIP] >> (at % 2 * 16 + at % 8 // 2 * 4)
            rows[task * inputs + at] = np.float32((code & 7) - (code & 8)) * scratch[0]

    return Kernel(strips_lookup)


def skipping_scratch_floats(height: int, span: int, inputs: int) -> int:
    return 2 * height * span + (inputs + RUN) * (2 + height) + 64


@functools.cache
def skipping(bits: int, run: int, height: int) -> Kernel:
    """For up to `height` rows on "columns". It lists the inputs that any row keeps, and reads only their weights."""
    band = band_of("columns", bits)
    scales_type = POINTERS["bfloat16" if bits == 4 else "float32"]

    def skipping_matmul(
        task: int,
        scratch: Floats,
        codes: _Integers,  # type: ignore[valid-type]
        y: Floats,
        values: Bytes,
        bias: Floats,
        rows: int,
        span: int,
        inputs: int,
        outputs: int,
        stride: int,
        scales: scales_type,  # type: ignore[valid-type]
        ahead: int,
        group_scales: int,
        group_runs: int,
    ) -> None:
        runs = (inputs + run - 1) // run
        first = task * span
        lines = (min(span, outputs - first) + band - 1) // band
        apart = (outputs + band - 1) // band * LINE
        steps = advance(retyped(codes, y), runs * run // 2)
        sums = retyped(advance(scratch, height * span), codes)
        ends = advance(sums, height * span)
        factors = advance(ends, runs)
        kept = advance(factors, runs * run * height // 2)
        given, chosen = as_shorts(codes), as_shorts(factors)

        count = 0
        for number in range(runs):
            for k in range(number * run, (number + 1) * run):
                is_kept = False
                for row in range(height):
                    code = given[2 * row * stride + k]
                    chosen[(count & -KEPT_AT_ONCE) * height + row * KEPT_AT_ONCE + (count & 3)] = code
                    is_kept |= code != 0
                kept[count] = k
                count += is_kept
            while count & 3:
                for row in range(height):
                    chosen[(count & -KEPT_AT_ONCE) * height + row * KEPT_AT_ONCE + (count & 3)] = 0
                kept[count] = kept[count - 1]
                count += 1
            ends[number] = count
        for k in range(count, count + ahead):
            kept[k] = kept[count - 1] if count else 0

        for at in range(0, height * span, LANES):
            store(scratch, at, zeros(LANES))
            store(sums, at, integer_zeros(LANES))
        own = advance(values, first // band * LINE)
        done = 0
        for number in range(runs):
            own_scales = advance(scales, (number >> group_runs) * group_scales + first)
            for at in range(0, lines * band, 32 if bits == 4 else 16):
                prefetch(own_scales, at)
            for k in range(done, ends[number], KEPT_AT_ONCE):
                four = (
                    advance(own, kept[k] * apart),
                    advance(own, kept[k + 1] * apart),
                    advance(own, kept[k + 2] * apart),
                    advance(own, kept[k + 3] * apart),
                )
                later = (
                    advance(own, kept[k + ahead] * apart),
                    advance(own, kept[k + ahead + 1] * apart),
                    advance(own, kept[k + ahead + 2] * apart),
                    advance(own, kept[k + ahead + 3] * apart),
                )
                for line in range(lines):
                    for each in later:
                        prefetch(each, line * LINE)
                    pairs = advance(factors, k * height // 2)
                    add_lines(advance(sums, line * band), span, four, line * LINE, pairs, bits, height)
            done = ends[number]
            for row in range(height):
                step = filled(steps[row * stride + number], LANES)
                for at in range(0, lines * band, LANES):
                    total = load(scratch, row * span + at, LANES)
                    both = times(widen(load(own_scales, at, LANES)), step)
                    store(scratch, row * span + at, fma(widen(load(sums, row * span + at, LANES)), both, total))
                    store(sums, row * span + at, integer_zeros(LANES))
        for row in range(rows):
            target = advance(y, row * outputs + first)
            _write(advance(scratch, row * span), advance(bias, first), target, min(span, outputs - first))

    return Kernel(skipping_matmul)
