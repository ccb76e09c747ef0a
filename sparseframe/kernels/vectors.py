"""Explicit vectors for Numba kernels.

A vector has any width that is known at compile time. LLVM spreads a wide one over several registers, so a whole
tile of accumulators is one variable and one kernel body serves every processor. Offsets count elements, widths
are powers of two, and nothing here checks bounds.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from sparseframe.kernels.processor import LANES, X86_LANES

_I32 = ir.IntType(32)


class Vector(types.Type):  # type: ignore[misc]
    """The Numba type of `width` values that are worked on together."""

    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"vector({dtype}, {width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.width))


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

            widened = [
                types.int64 if isinstance(k, types.Integer) and not c else k
                for c, k in zip(constant, kinds, strict=True)
            ]
            signature = result(*with_constants(kinds))(*widened)
            return signature, lambda context, builder, _, values: emit(builder, *with_constants(values))

        resolve.__name__, resolve.__doc__ = emit.__name__, emit.__doc__
        resolve.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        return intrinsic(prefer_literal=True)(resolve)

    return define


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _load(builder: Any, pointer: Any, offset: Any, width: int) -> Any:
    kind = ir.VectorType(pointer.type.pointee, width)
    return builder.load(builder.bitcast(builder.gep(pointer, [offset]), kind.as_pointer()), align=1)


def _store(builder: Any, pointer: Any, offset: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(builder.gep(pointer, [offset]), vector.type.as_pointer()), align=1)


def _shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    order = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(order))(order))


def _join(builder: Any, parts: Sequence[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    first, second = _join(builder, parts[: len(parts) // 2]), _join(builder, parts[len(parts) // 2 :])
    return _shuffle(builder, first, second, range(2 * first.type.count))


def _split(builder: Any, vector: Any, width: int) -> list[Any]:
    return [_shuffle(builder, vector, vector, range(k, k + width)) for k in range(0, vector.type.count, width)]


def _runs(builder: Any, indices: Any, count: int, width: int) -> list[Any]:
    """Where the runs of `width` elements start that are numbered by the first `count` unsigned `indices`."""
    # Loads are what limits a gather, so up to four indices are read as one little-endian word and taken apart.
    index, wide, together = indices.type.pointee, ir.IntType(64), min(count, 4)
    whole, starts = ir.IntType(index.width * together), []
    for first in range(0, count, together):
        word = builder.load(builder.bitcast(builder.gep(indices, [wide(first)]), whole.as_pointer()), align=1)
        numbers = [builder.trunc(builder.lshr(word, whole(k * index.width)), index) for k in range(together)]
        starts += [builder.mul(builder.zext(number, wide), wide(width)) for number in numbers]
    return starts


@operation(lambda pointer, offset: pointer)
def advance(builder: Any, pointer: Any, offset: Any) -> Any:
    """The pointer `offset` elements further on."""
    return builder.gep(pointer, [offset])


@operation(lambda width: Vector(types.float32, width))
def zeros(builder: Any, width: int) -> Any:
    """A vector of float zeros."""
    return ir.VectorType(ir.FloatType(), width)(None)


@operation(lambda pointer, offset, width: Vector(pointer.dtype, width))
def load(builder: Any, pointer: Any, offset: Any, width: int) -> Any:
    """`pointer[offset : offset + width]`."""
    return _load(builder, pointer, offset, width)


@operation(lambda *_: types.void)
def store(builder: Any, pointer: Any, offset: Any, vector: Any) -> None:
    """Write a vector at `pointer[offset]`."""
    _store(builder, pointer, offset, vector)


@operation(lambda *_: types.void)
def prefetch(builder: Any, pointer: Any, offset: Any) -> None:
    """Start fetching the cache line of `pointer[offset]`. Any address is allowed."""
    address = builder.bitcast(builder.gep(pointer, [offset]), cgutils.voidptr_t)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(3), _I32(1))


@operation(lambda a, b: a)
def add(builder: Any, a: Any, b: Any) -> Any:
    """`a + b`, for floats."""
    return builder.fadd(a, b)


@operation(lambda a, b, c: a)
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, fused where the processor can."""
    return _call(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)


@operation(lambda vector, bits: vector)
def shift_right(builder: Any, vector: Any, bits: int) -> Any:
    """`vector >> bits`, for unsigned integers."""
    return builder.lshr(vector, vector.type([bits] * vector.type.count))


@operation(lambda vector, times: Vector(vector.dtype, vector.width * times))
def spread(builder: Any, vector: Any, times: int) -> Any:
    """Each lane `times` over: a b -> a a b b."""
    return _shuffle(builder, vector, vector, (k // times for k in range(vector.type.count * times)))


@operation(lambda vector, times: Vector(vector.dtype, vector.width * times))
def repeat(builder: Any, vector: Any, times: int) -> Any:
    """The whole vector `times` over: a b -> a b a b."""
    return _shuffle(builder, vector, vector, list(range(vector.type.count)) * times)


@operation(lambda table, indices, count, width: Vector(table.dtype, count * width))
def gather(builder: Any, table: Any, indices: Any, count: int, width: int) -> Any:
    """The rows `indices[:count]` of a table that is `width` wide, one after the other."""
    return _join(builder, [_load(builder, table, start, width) for start in _runs(builder, indices, count, width)])


@operation(lambda table, words, shift, bits, count, width: Vector(table.dtype, count * width))
def gather_fields(builder: Any, table: Any, words: Any, shift: Any, bits: int, count: int, width: int) -> Any:
    """Like `gather`, with each row's number in the `bits` bits above bit `shift` of one of `words[:count]`."""
    wide, parts = shift.type, []
    for k in range(count):
        word = builder.zext(builder.load(builder.gep(words, [wide(k)])), wide)
        number = builder.and_(builder.lshr(word, shift), wide(2**bits - 1))
        parts.append(_load(builder, table, builder.mul(number, wide(width)), width))
    return _join(builder, parts)


@operation(lambda *_: types.void)
def scatter_add(builder: Any, table: Any, indices: Any, vector: Any, width: int) -> None:
    """The reverse of `gather`: add each run of `width` lanes to its row of the table. Rows may repeat."""
    parts = _split(builder, vector, width)
    for start, part in zip(_runs(builder, indices, len(parts), width), parts, strict=True):
        _store(builder, table, start, builder.fadd(_load(builder, table, start, width), part))


def _permute(builder: Any, row: Any, positions: Any) -> Any:
    """`row[positions % len(row)]`, for at most a register of positions."""
    width, count = row.type.count, positions.type.count
    kind = ir.VectorType(row.type.element, count)
    if width == 4 and count == 16 <= X86_LANES:
        return _call(builder, "llvm.x86.avx512.vpermilvar.ps.512", kind, _join(builder, [row] * 4), positions)
    positions = builder.and_(positions, positions.type([width - 1] * count))
    if width == 4 and count == 8 <= X86_LANES:
        # Picking the floats' bytes runs four times as often per cycle on Zen 2 as the permute made for floats.
        octets = ir.VectorType(ir.IntType(8), 32)
        first = builder.bitcast(builder.shl(positions, positions.type([2] * 8)), octets)
        order = builder.or_(_shuffle(builder, first, first, (k & -4 for k in range(32))), octets([0, 1, 2, 3] * 8))
        source = builder.bitcast(_join(builder, [row] * 2), octets)
        return builder.bitcast(_call(builder, "llvm.x86.avx2.pshuf.b", octets, source, order), kind)
    picked = kind(ir.Undefined)
    for k in map(_I32, range(count)):
        picked = builder.insert_element(picked, builder.extract_element(row, builder.extract_element(positions, k)), k)
    return picked


@operation(lambda table, positions, count, width: Vector(table.dtype, count * positions.width))
def pick(builder: Any, table: Any, positions: Any, count: int, width: int) -> Any:
    """`row[positions % width]` for the first `count` rows of a table that is `width` wide, one after the other."""
    rows = [_load(builder, table, _I32(k * width), width) for k in range(count)]
    parts = _split(builder, positions, min(LANES, positions.type.count))
    return _join(builder, [_permute(builder, row, part) for row in rows for part in parts])


@operation(lambda *_: types.void)
def transpose_square(builder: Any, source: Any, source_stride: Any, target: Any, target_stride: Any, size: int) -> None:
    """Transpose `size` x `size` values (4 or more) in registers. A stride is the distance from one row to the next."""

    def offset(row: int, stride: Any, column: int) -> Any:
        return builder.add(builder.mul(stride, stride.type(row)), stride.type(column))

    # Shuffles within four lanes are the cheap ones everywhere, so the loads do the moves that cross further.
    width = min(size, LANES)
    halves = [[q + k for q in range(0, width, 4) for k in (h, width + h, h + 1, width + h + 1)] for h in (0, 2)]
    for top in range(0, size, width):
        for left in range(0, size, 4):
            quads = [_load(builder, source, offset(top + r, source_stride, left), 4) for r in range(width)]
            lines = [_join(builder, quads[k::4]) for k in range(4)]
            for _ in range(2):
                lines = [_shuffle(builder, lines[k], lines[k + 2], half) for k in range(2) for half in halves]
            for k, line in enumerate(lines):
                _store(builder, target, offset(left + k, target_stride, top), line)
