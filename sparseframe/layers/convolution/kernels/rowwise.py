"""The steps that work on each pixel by itself: reading, writing, scaling, activations and rounding."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from sparseframe.kernels import (
    CODE_BIAS,
    LANES,
    Floats,
    Words,
    add,
    advance,
    fma,
    load,
    prefetch,
    registers,
    store,
    subroutine,
    times,
    transpose_strip,
    zeros,
)
from sparseframe.kernels.arithmetic import filled, folded, from_lane, gelu, sum_of_lanes, times_sigmoid
from sparseframe.kernels.low_precision import larger_sizes
from sparseframe.kernels.registers import operation
from sparseframe.layers.convolution.kernels.runner import WIDTH
from sparseframe.layers.fused.kernels.codes import factors_for, quads, steps_for
from sparseframe.layers.fused.kernels.matmul import ACTIVATIONS
from sparseframe.layers.fused.kernels.runner import step_kernel

_STRIP = min(LANES, 8)  # channels that are written at once
_LINE = 16  # floats


@operation(lambda vector, lowest, highest: vector)
def clamped(builder: Any, vector: Any, lowest: Any, highest: Any) -> Any:
    """Return the vector within two float32 limits. NaN stays NaN."""
    for sign, number in (">", lowest), ("<", highest):
        limit = registers.everywhere(builder, number, vector[0].type)
        vector = [builder.select(builder.fcmp_ordered(sign, limit, part), limit, part) for part in vector]
    return vector


@step_kernel
def transfer(writes: bool, is_channels_last: bool) -> Callable[..., None]:
    """Reads a tile from a tensor, with zeros in the spare lanes, or `writes` it to one."""

    def transfer_pixels(
        tile: int,
        images: int,
        source: Floats,
        target: Floats,
        other: Floats,
        scratch: Floats,
        channels: int,
        pixels: int,
    ) -> None:
        first = tile * WIDTH
        count = min(WIDTH, images * pixels - first)
        if not writes and count < WIDTH:
            for channel in range(channels):
                store(target, channel * WIDTH, zeros(WIDTH))
        done = 0  # channels
        if is_channels_last and count == WIDTH:
            done = channels & -(_STRIP if writes else 4)
            for channel in range(0, done, _STRIP if writes else 4):
                for lane in range(0, WIDTH, 4 if writes else LANES):
                    inner, outer = channel * WIDTH + lane, (first + lane) * channels + channel
                    if writes:
                        transpose_strip(advance(source, inner), WIDTH, advance(target, outer), channels, _STRIP)
                    else:
                        transpose_strip(advance(source, outer), channels, advance(target, inner), WIDTH, LANES)

        lane = 0
        while lane < count:
            image, pixel = divmod(first + lane, pixels)
            run = count if is_channels_last else min(count - lane, pixels - pixel)
            start = first * channels if is_channels_last else image * channels * pixels + pixel
            for channel in range(done, channels):
                inner = channel * WIDTH + lane
                outer = start + channel * (1 if is_channels_last else pixels)
                if not is_channels_last and run == WIDTH:
                    for line in range(0, WIDTH, _LINE):
                        prefetch(target if writes else source, outer + 2 * WIDTH + line)
                    store(target, outer if writes else inner, load(source, inner if writes else outer, WIDTH))
                    continue
                for k in range(run):
                    apart = k * channels if is_channels_last else k
                    if writes:
                        target[outer + apart] = source[inner + k]
                    else:
                        target[inner + k] = source[outer + apart]
            lane += run

    return transfer_pixels


@step_kernel
def scaling() -> Callable[..., None]:
    """It does what ends a convolution, and writes from the target's `first` row on."""

    def scale_rows(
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
        first: int,
        count: int,
    ) -> None:
        for row in range(count):
            channel = first + row
            x = fma(load(source, row * WIDTH, WIDTH), filled(scales[channel], WIDTH), filled(shifts[channel], WIDTH))
            if adds:
                x = add(x, load(other, channel * WIDTH, WIDTH))
            store(target, channel * WIDTH, clamped(x, limits[0], limits[1]))

    return scale_rows


@step_kernel
def activation(name: str) -> Callable[..., None]:
    """In place. A leaky ReLU has its slope in the `numbers`."""
    is_leaky, is_hard, is_gelu = name == "leaky_relu", name == "hardswish", name == "gelu"
    _, linear, cubic = ACTIVATIONS.get(name, ACTIVATIONS[None])

    def activate_rows(
        tile: int,
        images: int,
        source: Floats,
        target: Floats,
        other: Floats,
        scratch: Floats,
        numbers: Floats,
        count: int,
    ) -> None:
        zero, infinity = np.float32(0), np.float32(math.inf)
        for at in range(0, count * WIDTH, WIDTH):
            x = load(target, at, WIDTH)
            if is_leaky:
                x = fma(clamped(x, -infinity, zero), filled(numbers[0], WIDTH), clamped(x, zero, infinity))
            elif is_hard:
                x = times(x, clamped(fma(x, filled(1 / 6, WIDTH), filled(0.5, WIDTH)), zero, np.float32(1)))
            else:
                x = gelu(x) if is_gelu else times_sigmoid(x, linear, cubic)
            store(target, at, x)

    return activate_rows


@subroutine
def _peaks(source: Floats, channels: int) -> Any:
    peaks = zeros(WIDTH)
    for channel in range(channels):
        peaks = larger_sizes(peaks, load(source, channel * WIDTH, WIDTH))
    return peaks


@step_kernel
def pixel_peaks() -> Callable[..., None]:
    def find_pixel_peaks(
        tile: int, images: int, source: Floats, target: Floats, other: Floats, scratch: Floats, channels: int
    ) -> None:
        store(target, 0, _peaks(source, channels))

    return find_pixel_peaks


@step_kernel
def image_peaks() -> Callable[..., None]:
    """From all `pixel_peaks`, to a lane for each image. As integers, the bits of NaN are the largest."""

    def find_image_peaks(
        tile: int, images: int, source: Words, target: Words, other: Floats, scratch: Floats, pixels: int
    ) -> None:
        for lane in range(min(WIDTH, images - tile * WIDTH)):
            own = advance(source, (tile * WIDTH + lane) * pixels)
            peak = types.uint32(0)
            for pixel in range(pixels):
                peak = max(peak, own[pixel])
            target[lane] = peak

    return find_image_peaks


@step_kernel
def image_sums() -> Callable[..., None]:
    """From all tiles of `rows` rows, to a lane for each image."""

    def find_image_sums(
        tile: int,
        images: int,
        source: Floats,
        target: Floats,
        other: Floats,
        scratch: Floats,
        channels: int,
        rows: int,
        pixels: int,
    ) -> None:
        for channel in range(channels):
            row = advance(target, channel * WIDTH)
            store(row, 0, zeros(WIDTH))
            for lane in range(min(WIDTH, images - tile * WIDTH)):
                first = (tile * WIDTH + lane) * pixels
                sums = zeros(WIDTH)
                for start in range(first & -WIDTH, first + pixels, WIDTH):
                    own = from_lane(first - start, load(source, start * rows + channel * WIDTH, WIDTH), zeros(WIDTH))
                    sums = add(sums, from_lane(first + pixels - start, zeros(WIDTH), own))
                row[lane] = sum_of_lanes(folded(sums))

    return find_image_sums


@subroutine
def peaks_by_lane(peaks: Floats, tile: int, images: int, pixels: int, scratch: Floats) -> Any:
    """That of each lane's image."""
    image, pixel = divmod(tile * WIDTH, pixels)
    if pixel + WIDTH <= pixels:
        return filled(peaks[image], WIDTH)
    for lane in range(WIDTH):
        scratch[lane] = peaks[min(image, images - 1)]
        pixel += 1
        if pixel == pixels:
            image, pixel = image + 1, 0
    return load(scratch, 0, WIDTH)


@step_kernel
def rounding() -> Callable[..., None]:
    """Writes a row of each pixel's step, and then quads. If `pixels` are given, only quads, by their image's peak."""

    def round_pixels(
        tile: int,
        images: int,
        source: Floats,
        target: Floats,
        other: Floats,
        scratch: Floats,
        channels: int,
        pixels: int,
    ) -> None:
        peaks = peaks_by_lane(other, tile, images, pixels, scratch) if pixels else _peaks(source, channels)
        if not pixels:
            store(target, 0, steps_for(peaks))
            target = advance(target, WIDTH)
        factors = factors_for(peaks)
        for channel in range(0, channels, 4):
            store(target, channel // 4 * WIDTH, quads(advance(source, channel * WIDTH), factors, CODE_BIAS))

    return round_pixels
