"""Bags of quantized rows. The time goes into waiting for rows, so they are prefetched, across the ends of bags.

A bag's sums stay in registers, for a whole row or for a piece of a wide one. Codes that share a byte are kept in
separate registers until the bag is stored. Each task first checks its own indices and offsets.
"""

import functools
import math
from array import array
from collections.abc import Callable

from numba import uint64
from torch import Tensor

from sparseframe.kernels import (
    LANES,
    Bytes,
    Floats,
    Kernel,
    Offsets,
    Words,
    add,
    advance,
    fma,
    load,
    load_codes,
    load_half,
    maximum,
    prefetch,
    retyped,
    spread,
    store,
    subroutine,
    thread_count,
    zeros,
)
from sparseframe_quantization.rows import code_bytes, row_bytes

_WIDEST, _PIECE = 256, 128  # values
_AHEAD = 32  # rows
_VALUES_OF_A_TASK = 2**18
_MEAN, _MAX = 1, 2
_DROPPED = 2**32 - 1


def run(
    rows: Tensor,
    indices: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    mapping: Tensor | None,
    y: Tensor,
    mode: int,
    padding: int,
    bits: int,
) -> bool:
    """Fill `y`, or return False at a bad index or offset. The tensors are contiguous, with checked sizes and dtypes."""
    (bags, width), count, failed = y.shape, indices.numel(), array("q", [0])
    tasks = max(1, min(bags, (count + bags) * max(width, 64) // _VALUES_OF_A_TASK))
    per_task, features = -(-bags // tasks), (weights is not None, mapping is not None, padding >= 0)
    _job(bits, width, mode, features, -(-bags // per_task), thread_count())(
        *[0 if tensor is None else tensor.data_ptr() for tensor in (rows, indices, offsets, weights, mapping, y)],
        failed.buffer_info()[0],
        count,
        bags,
        per_task,
        0 if offsets is None else offsets.shape[0],
        (rows if mapping is None else mapping).shape[0],
        *rows.shape,
        padding,
    )
    return not failed[0]


@functools.lru_cache(1024)
def _job(bits: int, width: int, mode: int, features: tuple[bool, ...], tasks: int, threads: int) -> Callable[..., None]:
    # Whole words are read, which reaches into the scale, and never beyond the row.
    codes = code_bytes(width, bits)
    piece = -(-codes // 4) * 4 if width <= _WIDEST else code_bytes(_PIECE, bits)
    kernel = _kernel(bits, piece, codes if width <= _WIDEST else 0, mode == _MAX, *features)
    return kernel.job(tasks, threads, 8 * _WIDEST, (width, codes, mode == _MEAN))


@subroutine
def _start(offsets: Offsets, given: int, bag: int, bags: int, count: int) -> int:
    """Where a bag starts, or the one before it ends. Without offsets, all bags have one size."""
    if not given:
        return bag * (count // bags)
    return offsets[bag] if bag < given else count


@subroutine
def _are_below(indices: Offsets, count: int, limit: int) -> bool:
    largest = uint64(0)
    for k in range(count):
        largest = max(largest, uint64(indices[k]))
    return count == 0 or largest < uint64(limit)


@functools.cache
def _kernel(
    bits: int, piece: int, known_codes: int, is_max: bool, is_weighted: bool, is_pruned: bool, has_padding: bool
) -> Kernel:
    """`known_codes` is the bytes of a row's codes if they are one piece. Constants keep the inner loop short."""
    planes, plane = 8 // bits, -(-piece // LANES) * LANES
    lanes, known_stride = planes * plane, known_codes and row_bytes(known_codes * planes, bits)

    def bags_of_rows(
        task: int,
        scratch: Floats,
        rows: Bytes,
        indices: Offsets,
        offsets: Offsets,
        weights: Floats,
        mapping: Words,
        y: Floats,
        failed: Offsets,
        count: int,
        bags: int,
        per_task: int,
        given: int,
        limit: int,
        stored: int,
        stride: int,
        padding: int,
        width: int,
        codes: int,
        is_mean: int,
    ) -> None:
        codes, stride = (known_codes, known_stride) if known_codes else (codes, stride)
        own = range(task * per_task, min(bags, (task + 1) * per_task))
        end, last = _start(offsets, given, own.start, bags, count), _start(offsets, given, own.stop, bags, count)
        is_sound = 0 <= end <= last <= count and (task > 0 or end == 0)
        if not (is_sound and _are_below(advance(indices, end), last - end, limit)):
            failed[0] = 1
            return
        scratch[lanes] = -math.inf if is_max else 0
        for bag in own:
            start, end = end, _start(offsets, given, bag + 1, bags, count)
            if not start <= end <= last:
                failed[0] = 1
                return
            for wanted in range(0, codes, piece):
                first = 0 if known_codes else min(wanted, (codes + 3) // 4 * 4 - piece)  # the last piece overlaps
                total, members, k = spread(load(scratch, lanes, 1), lanes), end - start, start
                while k < end:
                    ahead, stop = (_AHEAD, min(end, count - 2 * _AHEAD)) if k < count - 2 * _AHEAD else (0, end)
                    for place in range(k, stop):
                        later = indices[place + ahead]
                        if is_pruned:
                            prefetch(mapping, indices[place + 2 * ahead])
                            later = mapping[later] + 0 if 0 <= later < limit else 0
                            later = later if later < stored else 0
                        for line in range(0, piece, 64):
                            prefetch(rows, later * stride + first + line)
                        prefetch(rows, later * stride + stride - 1)

                        index = indices[place]
                        if has_padding and index == padding:
                            members -= 1
                            continue
                        if is_pruned:
                            index = mapping[index] + 0
                            if index >= stored:
                                if index != _DROPPED:
                                    failed[0] = 1
                                total = maximum(total, zeros(lanes)) if is_max else total
                                continue
                        row = advance(rows, index * stride)
                        if bits == 8:
                            ends = retyped(advance(row, codes), y)
                            scale, bias = load(ends, 0, 1), load(ends, 1, 1)
                        else:
                            scale, bias = load_half(row, codes), load_half(row, codes + 2)
                        values = fma(load_codes(row, first, piece, bits), spread(scale, lanes), spread(bias, lanes))
                        if is_max:
                            total = maximum(total, values)
                        elif is_weighted:
                            total = fma(values, spread(load(weights, place, 1), lanes), total)
                        else:
                            total = add(total, values)
                    k = stop

                scratch[0] = 1 / members if is_mean and members else 1
                total = fma(total, spread(load(scratch, 0, 1), lanes), zeros(lanes)) if members else zeros(lanes)
                out, size = advance(y, bag * width + first * planes), min(piece * planes, width - first * planes)
                if planes == 1 and size == lanes:
                    store(out, 0, total)
                    continue
                store(scratch, 0, total)
                for byte in range(size // planes):
                    for code in range(planes):
                        out[byte * planes + code] = scratch[code * plane + byte]
                for code in range(size % planes):
                    out[size - size % planes + code] = scratch[code * plane + size // planes]

    return Kernel(bags_of_rows)
