"""Operations on values of fewer bits: upcasting them, rounding floats to codes, and dot products of codes.

A code is a byte from -127 to 127. Four of them travel as one 32-bit word, and their products add up in one lane.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from sparseframe.kernels import registers
from sparseframe.kernels.compiler import Floats, subroutine
from sparseframe.kernels.processor import EXPANDS_BYTES, HAS_DOTPROD, HAS_VNNI, IS_ARM, LANES, X86_LANES
from sparseframe.kernels.registers import I32, I64, Vector, operation, regroup, shuffle
from sparseframe.kernels.vectors import load, zeros

# Without VNNI, x86 adds two products of an unsigned and a signed byte in 16 bits, and saturates at 2 * 255 * 127. It
# cannot at 2 * 128 * 127, so there the weight's size is the unsigned byte, and its sign moves to the input.
SATURATES = X86_LANES >= 8 and not HAS_VNNI

BYTE_BIAS = 0 if IS_ARM else 128
"""What `byte_dot` wants added to each input code: x86 multiplies unsigned by signed bytes, and NEON signed ones."""

CODE_BIAS = 0 if SATURATES else BYTE_BIAS
"""What `dot_codes` wants added to each input code. Its sums are too large by this times the sum of the weights."""

_I8 = ir.IntType(8)
_I16 = ir.IntType(16)
_FLOAT = ir.FloatType()
CODE_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's lowest bits
LEAST_PEAK = 2.0**-119  # 127 over less would overflow
_STRIDE = 4 * LANES
# For each byte of a mask: each bit's rank among the ones, or else 8.
_RANKS = bytes((mask % 2**k).bit_count() if mask >> k & 1 else 8 for mask in range(256) for k in range(8))


@operation(lambda vector: Vector(types.float32, vector.width))
def widen(builder: Any, vector: Any) -> Any:
    """Return `vector` as floats. It holds signed integers, the 16 bits of bfloat16 values, or floats."""
    element = vector[0].type.element
    count = vector[0].type.count
    floats = ir.VectorType(_FLOAT, count)
    words = ir.VectorType(I32, count)
    if element == _I16:
        return [builder.bitcast(builder.shl(builder.zext(part, words), words([16] * count)), floats) for part in vector]
    return vector if element == _FLOAT else [builder.sitofp(part, floats) for part in vector]


@operation(lambda width: Vector(types.int32, width))
def integer_zeros(builder: Any, width: int) -> Any:
    """Return `width` 32-bit sums at zero. Each can take the products of up to 65,536 codes."""
    return [ir.VectorType(I32, min(width, LANES))(None) for _ in range(0, width, LANES)]


@operation(lambda sums, inputs, weights: sums)
def dot_codes(builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    """Return `sums` plus, in each lane, the dot product of four codes of `inputs` and `weights`. See `CODE_BIAS`."""
    results = []
    for total, codes, factors in zip(*(_native(builder, each) for each in (sums, inputs, weights)), strict=True):
        codes = _as(builder, codes, _I8)
        factors = _as(builder, factors, _I8)
        pair = (_signed_like(builder, factors, factors), _signed_like(builder, codes, factors))
        results.append(_dot(builder, total, *(pair if SATURATES else (codes, factors))))
    return results


@operation(lambda codes: Vector(codes.dtype, 4))
def with_negatives(builder: Any, codes: Any) -> Any:
    """Return the two words of `codes`, and then the same with the other sign: a row of the table for `dot_picked`."""
    eight = _as(builder, codes[0], _I8)
    return [_as(builder, shuffle(builder, eight, builder.neg(eight), range(16)), I32)]


@operation(lambda sums, *_: sums)
def dot_picked(builder: Any, sums: Any, table: Any, positions: Any, weights: Any) -> Any:
    """Return each register of `sums` plus the dot products of a register of `weights` with its row of `table`.

    The lowest three bits of each byte of `positions` say which of the row's eight codes that weight goes with.
    """
    decoded = []
    for where, factors in zip(_native(builder, positions), _native(builder, weights), strict=True):
        where = _as(builder, where, _I8)
        factors = _as(builder, factors, _I8)
        count = where.type.count
        is_negative = builder.icmp_signed("<", factors, factors.type(None))
        where = builder.and_(where, where.type([7] * count))
        with_signs = builder.select(is_negative, builder.add(where, where.type([8] * count)), where)
        decoded.append((where, factors) if IS_ARM else (with_signs, _signed_like(builder, factors, factors)))
    results = []
    for k, total in enumerate(_native(builder, sums)):
        row = _as(builder, registers.load(builder, table, I64(k // len(decoded) * 4), 4)[0], _I8)
        where, sizes = decoded[k % len(decoded)]
        copies = shuffle(builder, row, row, (lane % 16 for lane in range(max(16, where.type.count))))
        results.append(_dot(builder, total, sizes, bytes_picked(builder, copies, where)))
    return results


@operation(lambda peaks, values: peaks)
def larger_sizes(builder: Any, peaks: Any, values: Any) -> Any:
    """As integers, the bits of infinity are above those of all numbers, and those of NaN above that."""
    results = []
    for peak, value in zip(peaks, values, strict=True):
        peak = _as(builder, peak, I32)
        value = _as(builder, value, I32)
        size = builder.and_(value, value.type([2**31 - 1] * value.type.count))
        results.append(_as(builder, builder.select(builder.icmp_signed(">", size, peak), size, peak), _FLOAT))
    return results


@operation(lambda peaks, other: types.float32)
def _largest_size(builder: Any, peaks: Any, other: Any) -> Any:
    bits = _as(builder, regroup(builder, peaks, _STRIDE)[0], I32)
    first = registers.call(builder, f"llvm.vector.reduce.smax.v{_STRIDE}i32", I32, bits)
    second = builder.extract_element(_as(builder, other[0], I32), I32(0))
    return builder.bitcast(builder.select(builder.icmp_signed(">", first, second), first, second), _FLOAT)


@operation(lambda *_: types.void)
def _store_codes(builder: Any, pointer: Any, offset: Any, values: Any, factor: Any, bias: Any) -> None:
    kind = values[0].type
    rounder = builder.fadd(builder.sitofp(bias, _FLOAT), _FLOAT(CODE_ROUNDER))
    factors, rounders = (registers.everywhere(builder, number, kind) for number in (factor, rounder))
    words = [_as(builder, builder.fadd(builder.fmul(part, factors), rounders), I32) for part in values]
    codes = [builder.trunc(part, ir.VectorType(_I8, kind.count)) for part in words]
    registers.store(builder, builder.bitcast(pointer, _I8.as_pointer()), offset, codes)


@subroutine
def round_row(x: Floats, count: int, codes: Any, bias: int) -> float:
    """Round floats to int8 codes, so that the largest magnitude becomes 127.

    :param x: A pointer to the floats.
    :param count: How many there are.
    :param codes: Where to write a byte for each.
    :param bias: An even number to add to each code.
    :returns: The value of a step. It is NaN if the row holds NaN or infinity.
    """
    whole = count & -_STRIDE
    peaks = zeros(_STRIDE)
    rest = zeros(1)
    for k in range(0, whole, _STRIDE):
        peaks = larger_sizes(peaks, load(x, k, _STRIDE))
    for k in range(whole, count):
        rest = larger_sizes(rest, load(x, k, 1))
    peak: Any = _largest_size(peaks, rest)
    bounded = max(peak, np.float32(LEAST_PEAK))
    factor = np.float32(127) / bounded
    for k in range(0, whole, _STRIDE):
        _store_codes(codes, k, load(x, k, _STRIDE), factor, bias)
    for k in range(whole, count):
        _store_codes(codes, k, load(x, k, 1), factor, bias)
    return (bounded / np.float32(127) if peak > 0 else peak) + (peak - peak)  # type: ignore[no-any-return]


def _native(builder: Any, vector: list[Any]) -> list[Any]:
    return regroup(builder, vector, min(vector[0].type.count, X86_LANES))


def _as(builder: Any, register: Any, element: Any) -> Any:
    before, after = (32 if kind == _FLOAT else kind.width for kind in (register.type.element, element))
    return builder.bitcast(register, ir.VectorType(element, register.type.count * before // after))


def _signed_like(builder: Any, codes: Any, signs: Any) -> Any:
    """`codes`, negated where `signs` is negative. Where it is zero, the result may be too."""
    if codes.type.count == 32 and codes is not signs:
        return registers.call(builder, "llvm.x86.avx2.psign.b", codes.type, codes, signs)
    return builder.select(builder.icmp_signed("<", signs, signs.type(None)), builder.neg(codes), codes)


def _dot(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    kind = sums.type
    lanes = sums.type.count
    if IS_ARM:
        return _signed_dot(builder, sums, unsigned, signed)
    if SATURATES:
        halves = ir.VectorType(_I16, 2 * lanes)
        names = (
            ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512") if lanes == 16 else ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
        )
        pairs = registers.call(builder, f"llvm.x86.{names[0]}", halves, unsigned, signed)
        return builder.add(sums, registers.call(builder, f"llvm.x86.{names[1]}", kind, pairs, halves([1] * 2 * lanes)))
    unsigned = _as(builder, unsigned, I32)
    signed = _as(builder, signed, I32)
    if HAS_VNNI:
        return registers.call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", kind, sums, unsigned, signed)
    for shift in (kind([bits] * lanes) for bits in range(0, 32, 8)):
        first = builder.shl(unsigned, shift)
        second = builder.shl(signed, shift)
        top = kind([24] * lanes)
        sums = builder.add(sums, builder.mul(builder.lshr(first, top), builder.ashr(second, top)))
    return sums


def _signed_dot(builder: Any, sums: Any, first: Any, second: Any) -> Any:
    lanes = sums.type.count
    if HAS_DOTPROD and lanes > 1:
        return registers.call(
            builder, f"llvm.aarch64.neon.sdot.v{lanes}i32.v{4 * lanes}i8", sums.type, sums, first, second
        )
    terms = builder.mul(*(builder.sext(each, ir.VectorType(_I16, 4 * lanes)) for each in (first, second)))
    terms = builder.sext(terms, ir.VectorType(I32, 4 * lanes))
    for count in 4 * lanes, 2 * lanes:
        terms = builder.add(*(shuffle(builder, terms, terms, range(k, count, 2)) for k in (0, 1)))
    return builder.add(sums, terms)


def byte_dot(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    """A register of sums plus the dot products of four bytes. If it `SATURATES`, each two must fit 16 bits.

    The `unsigned` ones have `BYTE_BIAS` added, so on ARM they are signed too.
    """
    bytes_ = [regroup(builder, [each], min(each.type.count, 4 * X86_LANES)) for each in (unsigned, signed)]
    parts = [_dot(builder, *triple) for triple in zip(_native(builder, [sums]), *bytes_, strict=True)]
    return regroup(builder, parts, sums.type.count)[0]


def bytes_picked(builder: Any, table: Any, positions: Any) -> Any:
    """`table[positions % 16]` within each 16 bytes of a register. No position has its highest bit set."""
    count = positions.type.count
    if count > 4 * X86_LANES:
        halves = zip(*(regroup(builder, [each], count // 2) for each in (table, positions)), strict=True)
        return regroup(builder, [bytes_picked(builder, *pair) for pair in halves], count)[0]
    if count > 16:
        name = "llvm.x86.avx512.pshuf.b.512" if count == 64 else "llvm.x86.avx2.pshuf.b"
        return registers.call(builder, name, positions.type, table, positions)
    positions = builder.and_(positions, positions.type([15] * count))
    if IS_ARM and count == 16:
        return registers.look_up(builder, [table], positions)
    picked = positions.type(ir.Undefined)
    for k in map(I32, range(count)):
        picked = builder.insert_element(
            picked, builder.extract_element(table, builder.extract_element(positions, k)), k
        )
    return picked


def expand_line(builder: Any, mask: Any, values: Any, target: Any) -> Any:
    """Write 64 bytes: the next `values` where the `mask` has ones, and else zeros. Return where the rest starts.

    It reads up to 64 values.
    """
    line = builder.bitcast(target, _I8.as_pointer())

    def at(pointer: Any, offset: Any, kind: Any) -> Any:
        return builder.bitcast(builder.gep(pointer, [offset]), kind.as_pointer())

    def loaded(pointer: Any, offset: Any) -> Any:
        eight = builder.load(at(pointer, offset, ir.VectorType(_I8, 8)), align=1)
        return shuffle(builder, eight, eight.type(None), range(16))

    if EXPANDS_BYTES:
        kind = ir.VectorType(_I8, 64)
        packed = builder.load(at(values, I64(0), kind), align=1)
        # The form of the instruction that reads memory is slower, so this hides the load from LLVM.
        packed = builder.asm(ir.FunctionType(kind, [kind]), "", "=v,0", [packed], False)
        flags = builder.bitcast(mask, ir.VectorType(ir.IntType(1), 64))
        expanded = registers.call(builder, "llvm.x86.avx512.mask.expand.v64i8", kind, packed, kind(None), flags)
        builder.store(expanded, at(line, I64(0), kind), align=1)
    else:
        table = cgutils.global_constant(builder, "ranks", cgutils.make_bytearray(_RANKS))
        ranks = builder.bitcast(table, _I8.as_pointer())
        for first in range(0, 64, 8):
            own = builder.and_(builder.lshr(mask, I64(first)), I64(255))
            earlier = builder.ctpop(builder.and_(mask, I64(2**first - 1)))
            picked = bytes_picked(builder, loaded(values, earlier), loaded(ranks, builder.mul(own, I64(8))))
            registers.store(builder, line, I64(first), [shuffle(builder, picked, picked, range(8))])
    return builder.gep(values, [builder.ctpop(mask)])
