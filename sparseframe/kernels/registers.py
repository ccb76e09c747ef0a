"""The LLVM side of vectors: their type, how an operation on them is defined, and moves between registers.

While code is generated, a vector is a Python list of LLVM vectors of at most `LANES` lanes. LLVM could split one wide
vector by itself, but its code is several times slower when the width is not a power of two.
"""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from sparseframe.kernels.processor import IS_ARM, LANES, X86_LANES

I32 = ir.IntType(32)
I64 = ir.IntType(64)


class Vector(types.Type):  # type: ignore[misc]
    """The Numba type of `width` values that are worked on together."""

    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype = dtype
        self.width = width
        super().__init__(f"vector({dtype}, {width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        lanes = min(vector.width, LANES)
        register = ir.VectorType(manager.lookup(vector.dtype).get_value_type(), lanes)
        super().__init__(manager, vector, ir.ArrayType(register, vector.width // lanes))


def operation(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, ...)`, which writes LLVM code, into a function that kernels can call.

    Parameters annotated `int` must be constants in the kernel and arrive as Python ints; the others arrive as LLVM
    values. `result` maps the arguments' Numba types, and those ints, to the type of the result.
    """

    def define(emit: Callable[..., Any]) -> Any:
        constant = [p.annotation is int for p in inspect.signature(emit).parameters.values()][1:]

        def resolve(_: Any, *kinds: Any) -> Any:
            def with_constants(values: Iterable[Any]) -> list[Any]:
                return [k.literal_value if c else v for c, k, v in zip(constant, kinds, values, strict=True)]

            def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                values = (cgutils.unpack_tuple(builder, v) if isinstance(v.type, ir.ArrayType) else v for v in values)
                emitted = emit(builder, *with_constants(values))
                kind = signature.return_type
                if isinstance(kind, Vector):
                    return cgutils.pack_array(builder, regroup(builder, emitted, min(kind.width, LANES)))
                return emitted

            pairs = zip(constant, kinds, strict=True)
            promoted = [types.int64 if isinstance(k, types.Integer) and not c else k for c, k in pairs]
            return result(*with_constants(kinds))(*promoted), generate

        resolve.__name__ = emit.__name__
        resolve.__doc__ = emit.__doc__
        resolve.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        return intrinsic(prefer_literal=True)(resolve)

    return define


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def load(builder: Any, pointer: Any, offset: Any, width: int) -> list[Any]:
    kind = ir.VectorType(pointer.type.pointee, min(width, LANES))
    return [builder.load(_address(builder, pointer, offset, k, kind), align=1) for k in range(0, width, LANES)]


def store(builder: Any, pointer: Any, offset: Any, vector: list[Any]) -> None:
    for k, part in enumerate(vector):
        builder.store(part, _address(builder, pointer, offset, k * part.type.count, part.type), align=1)


def shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    order = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(order))(order))


def everywhere(builder: Any, number: Any, kind: Any) -> Any:
    """A register of that kind, with the number in each lane."""
    return shuffle(builder, builder.insert_element(kind(None), number, I32(0)), kind(None), [0] * kind.count)


def regroup(builder: Any, parts: list[Any], width: int) -> list[Any]:
    """The same lanes in the same order, joined or split into parts of `width`."""
    while (count := parts[0].type.count) < width:
        parts = [shuffle(builder, parts[k], parts[k + 1], range(2 * count)) for k in range(0, len(parts), 2)]
    if count == width:
        return parts
    return [shuffle(builder, part, part, range(k, k + width)) for part in parts for k in range(0, count, width)]


def permute(builder: Any, row: list[Any], positions: Any) -> Any:
    """`row[positions % len(row)]`, for one register of positions."""
    width = len(row) * row[0].type.count
    count = positions.type.count
    if width == 32 and count == 16 <= X86_LANES:
        return call(builder, "llvm.x86.avx512.vpermi2var.ps.512", row[0].type, row[0], positions, row[1])
    if IS_ARM and count == row[0].type.count == 4 and len(row) <= 4:
        firsts = builder.mul(builder.and_(positions, positions.type([width - 1] * 4)), positions.type([0x04040404] * 4))
        return builder.bitcast(
            look_up(builder, row, builder.add(firsts, positions.type([0x03020100] * 4))), row[0].type
        )
    if len(row) > 1:
        low, high = (permute(builder, half, positions) for half in (row[: len(row) // 2], row[len(row) // 2 :]))
        in_high = builder.and_(positions, positions.type([width // 2] * count))
        return builder.select(builder.icmp_unsigned("!=", in_high, positions.type(None)), high, low)
    copies = shuffle(builder, row[0], row[0], (k % width for k in range(max(count, width))))
    if width == 4 and count == 16 <= X86_LANES:
        return call(builder, "llvm.x86.avx512.vpermilvar.ps.512", copies.type, copies, positions)
    positions = builder.and_(positions, positions.type([width - 1] * count))
    if width == 4 and count == 8 <= X86_LANES:
        # Picking the floats' bytes runs four times as often per cycle on Zen 2 as the permute made for floats.
        octets = ir.VectorType(ir.IntType(8), 32)
        first = builder.bitcast(builder.shl(positions, positions.type([2] * 8)), octets)
        order = builder.or_(shuffle(builder, first, first, (k & -4 for k in range(32))), octets([0, 1, 2, 3] * 8))
        picked = call(builder, "llvm.x86.avx2.pshuf.b", octets, builder.bitcast(copies, octets), order)
        return builder.bitcast(picked, copies.type)
    picked = ir.VectorType(copies.type.element, count)(ir.Undefined)  # LLVM makes one permute of this where it can
    for k in map(I32, range(count)):
        lane = builder.extract_element(copies, builder.extract_element(positions, k))
        picked = builder.insert_element(picked, lane, k)
    return picked


def look_up(builder: Any, table: list[Any], positions: Any) -> Any:
    """With NEON: the bytes of up to four registers, at the bytes of `positions`."""
    kind = ir.VectorType(ir.IntType(8), 16)
    operands = (builder.bitcast(each, kind) for each in (*table, positions))
    return call(builder, f"llvm.aarch64.neon.tbl{len(table)}.v16i8", kind, *operands)


def upcast_half(builder: Any, bits: Any) -> Any:
    """The float for the 16 bits of a float16."""
    single = ir.FloatType()
    if IS_ARM or X86_LANES >= 8:
        return builder.fpext(builder.bitcast(bits, ir.HalfType()), single)
    # Without the instruction LLVM would call a library function, which Numba does not link.
    size = builder.zext(builder.and_(bits, bits.type(0x7FFF)), I32)
    rebias = builder.select(builder.icmp_unsigned(">=", size, I32(0x7C00)), I32(224 << 23), I32(112 << 23))
    normal = builder.bitcast(builder.add(builder.shl(size, I32(13)), rebias), single)
    tiny = builder.fmul(builder.sitofp(size, single), single(2**-24))
    value = builder.select(builder.icmp_unsigned("<", size, I32(0x400)), tiny, normal)
    return builder.select(builder.icmp_signed("<", bits, bits.type(0)), builder.fneg(value), value)


def _address(builder: Any, pointer: Any, offset: Any, further: int, kind: Any) -> Any:
    return builder.bitcast(builder.gep(builder.gep(pointer, [offset]), [I64(further)]), kind.as_pointer())
