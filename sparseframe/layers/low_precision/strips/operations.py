"""The vector operations of these kernels. A word holds two 16-bit integers, and each of those some weights."""

from typing import Any

from llvmlite import ir
from numba import types

from sparseframe.kernels import registers
from sparseframe.kernels.low_precision import CODE_ROUNDER, byte_dot, bytes_picked
from sparseframe.kernels.processor import HAS_DOTPROD, HAS_VNNI, IS_ARM, LANES, X86_LANES
from sparseframe.kernels.registers import I32, I64, everywhere, operation, regroup, shuffle
from sparseframe.layers.low_precision.strips.sizes import LINE, STEP, STRIP

_I8 = ir.IntType(8)
_I16 = ir.IntType(16)
_WORDS = ir.VectorType(I32, LANES)
_SHORTS = ir.VectorType(_I16, 2 * LANES)
_BYTES = ir.VectorType(_I8, 4 * LANES)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_PARTS = STRIP // LANES
_PAIR_SUMS = {16: "llvm.x86.avx512.pmaddw.d.512", 8: "llvm.x86.avx2.pmadd.wd"}

LARGEST_CODE = 127 * 257 if HAS_DOTPROD else 2**15 - 1
"""NEON takes a code as two signed bytes."""


@operation(lambda sums, *_: sums)
def dot_step(builder: Any, sums: Any, weights: Any, codes: Any, stride: Any, bits: int) -> Any:
    """Return a strip of `sums` for each row of `codes`, plus the products of one step."""
    sums = list(sums)
    if HAS_DOTPROD and bits < 16:
        return _dot_step_in_bytes(builder, sums, weights, codes, stride, bits)
    for word in range(STEP * bits // 32):
        parts = registers.load(builder, weights, I64(word * STRIP), STRIP)
        if bits == 8:  # the first and the third weight make a pair of fields, so the second takes the third's place
            order = [k & -4 | (0, 2, 1, 3)[k % 4] for k in range(4 * LANES)]
            parts = [shuffle(builder, builder.bitcast(part, _BYTES), _BYTES(None), order) for part in parts]
        for k in range(16 // bits):
            pairs = [_field(builder, part, bits, k) for part in parts]
            for first in range(0, len(sums), _PARTS):
                inputs = _copies(builder, _row(builder, codes, stride, first // _PARTS), word * 16 // bits + k, I32)
                for number, pair in enumerate(pairs, first):
                    sums[number] = _dot(builder, sums[number], pair, inputs)
    return sums


@operation(lambda sums, *_: sums)
def dot_picked_step(builder: Any, sums: Any, weights: Any, codes: Any, stride: Any) -> Any:
    """Return what `dot_step` does, for 2:4 in four bits. A pair is the two that are kept of four inputs.

    The weights are followed by a byte for each 16 bits of them, with the two bits of each one's position.
    """
    sums = list(sums)
    positions = builder.bitcast(builder.gep(weights, [I64(STRIP)]), _I8.as_pointer())
    for number, part in enumerate(registers.load(builder, weights, I64(0), STRIP)):
        once = _whole(builder, positions, I64(2 * LANES * number), 2 * LANES)
        twice = builder.bitcast(shuffle(builder, once, once, (k // 2 for k in range(4 * LANES))), _SHORTS)
        for k in range(STEP // 4):
            doubled = builder.lshr(twice, _shorts(2 * k - 1)) if k else builder.shl(twice, _shorts(1))
            chosen = builder.bitcast(builder.or_(builder.and_(doubled, _shorts(0x0606)), _shorts(0x0100)), _BYTES)
            pair = _field(builder, part, 4, k)
            for row in range(len(sums) // _PARTS):
                four = builder.bitcast(_copies(builder, _row(builder, codes, stride, row), k, I64), _BYTES)
                at = row * _PARTS + number
                sums[at] = _dot(builder, sums[at], pair, bytes_picked(builder, four, chosen))
    return sums


@operation(lambda *_: types.void)
def add_lines(builder: Any, sums: Any, stride: Any, lines: Any, offset: Any, codes: Any, bits: int, rows: int) -> None:
    """Add the products of a line of each of four inputs to `rows` rows of `sums`. `codes` has two words for each."""
    pairs = [_line_pairs(builder, lines[k], lines[k + 1], offset, bits) for k in (0, 2)]
    inputs = [_copies(builder, codes, k, I32) for k in range(2 * rows)]
    for number, both in enumerate(zip(*pairs, strict=True)):
        for row in range(rows):
            own = _row(builder, sums, stride, row)
            (total,) = registers.load(builder, own, I64(number * LANES), LANES)
            for pair, factors in zip(both, inputs[2 * row :], strict=False):
                total = _dot(builder, total, pair, factors)
            registers.store(builder, own, I64(number * LANES), [total])


@operation(lambda *_: types.void)
def store_line_pairs(builder: Any, target: Any, stride: Any, first: Any, second: Any, bits: int) -> None:
    """Write a line of each of two inputs as 16-bit pairs, in strips that lie `stride` words apart."""
    for number, pair in enumerate(_line_pairs(builder, first, second, I64(0), bits)):
        strip = _row(builder, target, stride, number // _PARTS)
        registers.store(builder, strip, I64(number % _PARTS * LANES), [builder.bitcast(pair, _WORDS)])


@operation(lambda pointer: types.CPointer(types.int16))
def as_shorts(builder: Any, pointer: Any) -> Any:
    """Return the address as a pointer to 16-bit integers."""
    return builder.bitcast(pointer, _I16.as_pointer())


@operation(lambda values: types.float32)
def peak_of(builder: Any, values: Any) -> Any:
    """Return the largest size, or NaN if there is one."""
    (sizes,) = regroup(builder, [_sizes(builder, part) for part in values], len(values) * LANES)
    largest = registers.call(builder, f"llvm.vector.reduce.smax.v{sizes.type.count}i32", I32, sizes)
    return builder.bitcast(largest, _FLOATS.element)


@operation(lambda *_: types.void)
def store_shorts(builder: Any, pointer: Any, offset: Any, values: Any) -> None:
    """Write the nearest 16-bit integers, from the one numbered `offset` on."""
    rounded = [builder.fadd(part, _FLOATS([CODE_ROUNDER] * LANES)) for part in values]
    shorts = [builder.trunc(builder.bitcast(part, _WORDS), ir.VectorType(_I16, LANES)) for part in rounded]
    registers.store(builder, builder.bitcast(pointer, _I16.as_pointer()), offset, shorts)


def _dot_step_in_bytes(builder: Any, sums: list[Any], weights: Any, codes: Any, stride: Any, bits: int) -> list[Any]:
    """The codes' high and low bytes each get a dot product. Four bits are taken as the high ones of a byte."""
    order = range(STEP) if bits == 8 else [first + k for first in (0, 8) for k in (0, 4, 1, 5, 2, 6, 3, 7)]
    planes = []
    for row in range(len(sums) // _PARTS):
        shorts = _whole(builder, builder.bitcast(_row(builder, codes, stride, row), _I16.as_pointer()), I64(0), STEP)
        highs = builder.ashr(builder.add(shorts, shorts.type([128] * STEP)), shorts.type([8] * STEP))
        halves = (builder.trunc(each, _BYTES) for each in (highs, shorts))
        planes.append([builder.bitcast(shuffle(builder, each, each, order), _WORDS) for each in halves])
    for part in range(_PARTS):
        words = (registers.load(builder, weights, I64(k * STRIP + part * LANES), LANES)[0] for k in range(bits // 2))
        quads = [builder.bitcast(each, _BYTES) for each in words]
        if bits == 4:
            pairs = ((builder.shl(each, _BYTES([4] * 16)), builder.and_(each, _BYTES([-16] * 16))) for each in quads)
            quads = [half for pair in pairs for half in pair]
        for row, both in enumerate(planes):
            at = row * _PARTS + part
            totals = [_WORDS(None), sums[at] if bits == 8 else _WORDS(None)]
            for number, quad in enumerate(quads):
                inputs = (builder.bitcast(shuffle(builder, each, each, [number] * LANES), _BYTES) for each in both)
                totals = [byte_dot(builder, total, quad, own) for total, own in zip(totals, inputs, strict=True)]
            high, low = totals
            low = low if bits == 8 else builder.add(sums[at], builder.ashr(low, _WORDS([4] * LANES)))
            sums[at] = builder.add(low, builder.shl(high, _WORDS([bits] * LANES)))
    return sums


def _sizes(builder: Any, floats: Any) -> Any:
    return builder.and_(builder.bitcast(floats, _WORDS), _WORDS([2**31 - 1] * LANES))


def _shorts(number: int) -> Any:
    return _SHORTS([number] * 2 * LANES)


def _row(builder: Any, pointer: Any, stride: Any, number: int) -> Any:
    return builder.gep(pointer, [builder.mul(stride, I64(number))])


def _whole(builder: Any, pointer: Any, offset: Any, count: int) -> Any:
    kind = ir.VectorType(pointer.type.pointee, count)
    return builder.load(builder.bitcast(builder.gep(pointer, [offset]), kind.as_pointer()), align=1)


def _copies(builder: Any, pointer: Any, number: int, kind: Any) -> Any:
    """A register full of the integer of that `kind` and `number`."""
    value = builder.load(builder.gep(builder.bitcast(pointer, kind.as_pointer()), [I64(number)]), align=1)
    return everywhere(builder, value, ir.VectorType(kind, 32 * LANES // kind.width))


def _field(builder: Any, register: Any, bits: int, number: int) -> Any:
    """The signed field of that number in each 16 bits, counted from the lowest."""
    highest = builder.shl(builder.bitcast(register, _SHORTS), _shorts(16 - bits * (number + 1)))
    return builder.ashr(highest, _shorts(16 - bits))


def _line_pairs(builder: Any, first: Any, second: Any, offset: Any, bits: int) -> list[Any]:
    """The registers of pairs for the outputs of two lines. `line_order` undoes the order in which they come."""
    count = LINE // 2
    starts = (builder.bitcast(builder.gep(each, [offset]), _I16.as_pointer()) for each in (first, second))
    lines = [_whole(builder, start, I64(0), count) for start in starts]
    pairs = []
    for half in 0, 4:  # shuffles within 16 bytes are the cheap ones
        order = (side + start + k for start in range(half, count, 8) for k in range(4) for side in (0, count))
        parts = regroup(builder, [shuffle(builder, lines[0], lines[1], order)], 2 * LANES)
        pairs += [_field(builder, part, bits, k) for k in range(16 // bits) for part in parts]
    return pairs


def _dot(builder: Any, sums: Any, first: Any, second: Any) -> Any:
    """`sums` plus the two products in each lane."""
    lanes = min(LANES, X86_LANES)
    factors = (regroup(builder, [builder.bitcast(each, _SHORTS)], 2 * lanes) for each in (first, second))
    parts = []
    for total, *pair in zip(regroup(builder, [sums], lanes), *factors, strict=True):
        if HAS_VNNI:
            words = (builder.bitcast(each, total.type) for each in pair)
            parts.append(registers.call(builder, f"llvm.x86.avx512.vpdpwssd.{32 * lanes}", total.type, total, *words))
        elif lanes in _PAIR_SUMS:
            parts.append(builder.add(total, registers.call(builder, _PAIR_SUMS[lanes], total.type, *pair)))
        elif IS_ARM:  # which then multiplies and adds in one instruction, by a lane
            for k in 0, 1:
                halves = (shuffle(builder, each, each, range(k, 2 * lanes, 2)) for each in pair)
                total = builder.add(total, builder.mul(*(builder.sext(each, total.type) for each in halves)))
            parts.append(total)
        else:
            products = builder.mul(*(builder.sext(each, ir.VectorType(I32, 2 * lanes)) for each in pair))
            halves = (shuffle(builder, products, products, range(k, 2 * lanes, 2)) for k in (0, 1))
            parts.append(builder.add(total, builder.add(*halves)))
    return regroup(builder, parts, LANES)[0]
