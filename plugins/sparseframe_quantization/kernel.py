"""Bags of quantized rows. The time goes into waiting for rows, so they are prefetched, across the ends of bags.

A bag's sums stay in registers, for a whole row or for a tile of a wide one. Codes that share a byte are kept in
separate registers until the bag is stored. Indices and offsets are checked as they are used.

The rows' biases are summed apart, which leaves one multiply-add for each register of a row.
"""

import functools
import math
from array import array
from collections.abc import Callable

from numba import uint64
from torch import Tensor

import sparseframe.kernels as sk
from sparseframe.kernels import LANES, Bytes, Floats, Kernel, Offsets, Words, advance, load, spread, zeros
from sparseframe_quantization.bags import MODES, Bags
from sparseframe_quantization.rows import code_bytes, row_bytes

_WIDEST = 256  # values; a wider row is summed in tiles
_TILE = 128  # values
_AHEAD = 32  # rows
_RUN = 64  # rows whose biases are summed apart; over many more, the sums would grow and lose digits
_VALUES_PER_TASK = 2**18
_TASKS_PER_THREAD = 8  # at most, since nothing prefetches a task's first rows
_PRUNED = 2**32 - 1  # the mapping's -1, read without a sign


def run(bags: Bags, y: Tensor) -> bool:
    """Fill the float32 `y`, or return False at a bad index or offset. `result_shape` must have checked `bags`."""
    tensors = (
        bags.rows.contiguous(),
        bags.indices.long().contiguous(),
        None if bags.offsets is None else bags.offsets.long().contiguous(),
        None if bags.weights is None else bags.weights.float().contiguous(),
        None if bags.mapping is None else bags.mapping.contiguous(),
    )
    bag_count, width = y.shape
    count = bags.indices.numel()
    threads = sk.thread_count()
    values = (count + bag_count) * max(width, 64)
    tasks = max(1, min(bag_count, values // _VALUES_PER_TASK, _TASKS_PER_THREAD * threads))
    per_task = -(-bag_count // tasks)
    features = bags.weights is not None, bags.mapping is not None, bags.padding_idx is not None
    job = _job(bags.bits, width, MODES[bags.mode], features, -(-bag_count // per_task), threads)
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (*tensors, y)]
    offset_count = 0 if bags.offsets is None else bags.offsets.shape[0]
    sizes = count, bag_count, per_task, offset_count, bags.row_count, *bags.rows.shape
    failed = array("q", [0])
    job(*addresses, failed.buffer_info()[0], *sizes, bags.padding_row)
    return not failed[0]


@functools.lru_cache(1024)
def _job(bits: int, width: int, mode: str, features: tuple[bool, ...], tasks: int, threads: int) -> Callable[..., None]:
    # Whole words are read, which reaches into the scale, and never beyond the row.
    codes = code_bytes(width, bits)
    tile = -(-codes // 4) * 4 if width <= _WIDEST else code_bytes(_TILE, bits)
    kernel = _kernel(bits, tile, codes if width <= _WIDEST else 0, mode == "max", *features)
    return kernel.job(tasks, threads, 8 * _WIDEST, (width, codes, mode == "mean"))


@sk.subroutine
def _start(offsets: Offsets, offset_count: int, bag: int, bags: int, count: int) -> int:
    """Return where a bag starts, which is where the one before it ends. Without offsets, all bags have one size."""
    if not offset_count:
        return bag * (count // bags)
    return offsets[bag] if bag < offset_count else count


@functools.cache
def _kernel(
    bits: int, tile: int, known_codes: int, is_max: bool, is_weighted: bool, is_pruned: bool, has_padding: bool
) -> Kernel:
    """`known_codes` is the bytes of a row's codes if they are one tile. Constants keep the inner loop short."""
    planes = 8 // bits
    plane = -(-tile // LANES) * LANES
    lanes = planes * plane
    known_stride = known_codes and row_bytes(known_codes * planes, bits)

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
        offset_count: int,
        row_count: int,
        stored: int,
        stride: int,
        padding: int,
        width: int,
        codes: int,
        is_mean: int,
    ) -> None:
        codes = known_codes or codes
        stride = known_stride or stride
        own = range(task * per_task, min(bags, (task + 1) * per_task))
        end = _start(offsets, offset_count, own.start, bags, count)
        last = _start(offsets, offset_count, own.stop, bags, count)
        if not (0 <= end <= last <= count and (task > 0 or end == 0)):
            failed[0] = 1
            return
        scratch[lanes] = -math.inf if is_max else 0
        for bag in own:
            start = end
            end = _start(offsets, offset_count, bag + 1, bags, count)
            if not start <= end <= last:
                failed[0] = 1
                return
            for wanted in range(0, codes, tile):
                first = 0 if known_codes else min(wanted, (codes + 3) // 4 * 4 - tile)  # the last tile overlaps
                total = spread(load(scratch, lanes, 1), lanes)
                members = end - start
                for k in range(start, end, _RUN):
                    stop = min(k + _RUN, end)
                    ahead = min(_AHEAD, (count - stop) // 2)
                    biases = zeros(1)
                    for position in range(k, stop):
                        later = indices[position + ahead]
                        if is_pruned:
                            sk.prefetch_far(mapping, indices[position + 2 * ahead])
                            later = mapping[later] + 0 if 0 <= later < row_count else 0
                            later = later if later < stored else 0
                        for line in range(0, tile, 64):
                            sk.prefetch_far(rows, later * stride + first + line)
                        sk.prefetch_far(rows, later * stride + stride - 1)

                        index = indices[position]
                        if uint64(index) >= uint64(row_count):
                            failed[0] = 1
                            return
                        if has_padding and index == padding:
                            members -= 1
                            continue
                        if is_pruned:
                            index = mapping[index] + 0
                            if index >= stored:
                                if index != _PRUNED:
                                    failed[0] = 1
                                total = sk.maximum(total, zeros(lanes)) if is_max else total
                                continue
                        row = advance(rows, index * stride)
                        if bits == 8:
                            tail = sk.retyped(advance(row, codes), y)
                            scale = load(tail, 0, 1)
                            bias = load(tail, 1, 1)
                        else:
                            scale = sk.load_half(row, codes)
                            bias = sk.load_half(row, codes + 2)
                        values = sk.load_codes(row, first, tile, bits)
                        if is_max:
                            total = sk.maximum(total, sk.fma(values, spread(scale, lanes), spread(bias, lanes)))
                            continue
                        if is_weighted:
                            scale = sk.times(scale, load(weights, position, 1))
                            bias = sk.times(bias, load(weights, position, 1))
                        total = sk.fma(values, spread(scale, lanes), total)
                        biases = sk.add(biases, bias)
                    total = sk.add(total, spread(biases, lanes))

                scratch[0] = 1 / members if is_mean and members else 1
                factor = spread(load(scratch, 0, 1), lanes)
                total = sk.fma(total, factor, zeros(lanes)) if members else zeros(lanes)
                out = advance(y, bag * width + first * planes)
                size = min(tile * planes, width - first * planes)
                if planes == 1 and size == lanes:
                    sk.store(out, 0, total)
                    continue
                sk.store(scratch, 0, total)
                for byte in range(size // planes):
                    for code in range(planes):
                        out[byte * planes + code] = scratch[code * plane + byte]
                for code in range(size % planes):
                    out[size - size % planes + code] = scratch[code * plane + size // planes]

    return Kernel(bags_of_rows)
