"""Explicit vectors for Numba kernels.

A vector has a width that is known at compile time: a power of two, or a multiple of `LANES`. A wide one is a row of
registers, so a whole tile of accumulators is one variable and one kernel body serves every processor. Offsets count
elements, and nothing here checks bounds.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from sparseframe.kernels import registers
from sparseframe.kernels.processor import LANES, X86_LANES
from sparseframe.kernels.registers import I32, I64, Vector, operation, regroup, shuffle


@operation(lambda pointer, offset: pointer)
def advance(builder: Any, pointer: Any, offset: Any) -> Any:
    """Return the pointer that lies `offset` elements after `pointer`."""
    return builder.gep(pointer, [offset])


@operation(lambda pointer, like: like)
def retyped(builder: Any, pointer: Any, like: Any) -> Any:
    """Return the address in `pointer`, as a pointer of the type that `like` has."""
    return builder.bitcast(pointer, like.type)


@operation(lambda width: Vector(types.float32, width))
def zeros(builder: Any, width: int) -> Any:
    """Return a vector of `width` float zeros."""
    return [ir.VectorType(ir.FloatType(), min(width, LANES))(None) for _ in range(0, width, LANES)]


@operation(lambda pointer, offset, width: Vector(pointer.dtype, width))
def load(builder: Any, pointer: Any, offset: Any, width: int) -> Any:
    """Return `pointer[offset : offset + width]`."""
    return registers.load(builder, pointer, offset, width)


@operation(lambda pointer, stride, count, width: Vector(pointer.dtype, count * width))
def load_rows(builder: Any, pointer: Any, stride: Any, count: int, width: int) -> Any:
    """Return the first `width` values of `count` rows, which start at `pointer` and lie `stride` apart."""
    return [part for k in range(count) for part in registers.load(builder, pointer, builder.mul(stride, I64(k)), width)]


@operation(lambda pointer, offset, count, bits: Vector(types.float32, 8 // bits * -(-count // LANES) * LANES))
def load_codes(builder: Any, pointer: Any, offset: Any, count: int, bits: int) -> Any:
    """Return the unsigned codes of `bits` bits in the `count` bytes from `pointer[offset]`, as floats.

    The lowest code of every byte comes first, then the next one of every byte, and so on. Each of those runs is filled
    up to whole registers. No other byte is read.
    """
    words = ir.VectorType(I32, LANES)
    floats = ir.VectorType(ir.FloatType(), LANES)
    parts = []
    for first in range(0, count, LANES):
        (part,) = registers.load(builder, pointer, builder.add(offset, I64(first)), size := min(LANES, count - first))
        parts.append(builder.zext(shuffle(builder, part, part.type(None), (min(k, size) for k in range(LANES))), words))
    return [
        builder.sitofp(builder.and_(builder.lshr(part, words([shift] * LANES)), words([2**bits - 1] * LANES)), floats)
        for shift in range(0, 8, bits)
        for part in parts
    ]


@operation(lambda pointer, offset: Vector(types.float32, 1))
def load_half(builder: Any, pointer: Any, offset: Any) -> Any:
    """Return the float16 at the byte `pointer[offset]`, as a vector of one float."""
    address = builder.bitcast(builder.gep(pointer, [offset]), ir.IntType(16).as_pointer())
    value = registers.upcast_half(builder, builder.load(address, align=1))
    return [builder.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0))]


@operation(lambda *_: types.void)
def store(builder: Any, pointer: Any, offset: Any, vector: Any) -> None:
    """Write `vector` at `pointer[offset]`."""
    registers.store(builder, pointer, offset, vector)


@operation(lambda *_: types.void)
def store_fields(builder: Any, pointer: Any, offset: Any, words: Any, shift: Any, bits: int, base: Any) -> None:
    """Write `base` plus the `bits` bits above bit `shift` of each of the `words`, as bytes at `pointer[offset]`."""
    kind = words[0].type
    shifts, bases = (registers.everywhere(builder, builder.trunc(number, I32), kind) for number in (shift, base))
    fields = [builder.and_(builder.lshr(part, shifts), kind([2**bits - 1] * kind.count)) for part in words]
    as_bytes = ir.VectorType(ir.IntType(8), kind.count)
    registers.store(builder, pointer, offset, [builder.trunc(builder.add(part, bases), as_bytes) for part in fields])


@operation(lambda *_: types.void)
def prefetch(builder: Any, pointer: Any, offset: Any) -> None:
    """Start fetching the cache line of `pointer[offset]`. Any address is allowed."""
    _prefetch(builder, pointer, offset, locality=3)


@operation(lambda *_: types.void)
def prefetch_far(builder: Any, pointer: Any, offset: Any) -> None:
    """Start fetching the line of `pointer[offset]` into the L2 cache, which can wait for more lines at once."""
    _prefetch(builder, pointer, offset, locality=2)


@operation(lambda a, b: a)
def add(builder: Any, a: Any, b: Any) -> Any:
    """Return `a + b`, for floats."""
    return [builder.fadd(*pair) for pair in zip(a, b, strict=True)]


@operation(lambda a, b: a)
def times(builder: Any, a: Any, b: Any) -> Any:
    """Return `a * b`, for floats."""
    return [builder.fmul(*pair) for pair in zip(a, b, strict=True)]


@operation(lambda a, b: a)
def maximum(builder: Any, a: Any, b: Any) -> Any:
    """Return the larger of `a` and `b` in each lane, for floats."""
    return [builder.select(builder.fcmp_ordered(">", *pair), *pair) for pair in zip(a, b, strict=True)]


@operation(lambda a, b, c: a)
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c`, fused where the processor can."""
    name = f"llvm.fmuladd.v{a[0].type.count}f32"
    return [registers.call(builder, name, a[0].type, *triple) for triple in zip(a, b, c, strict=True)]


@operation(lambda a, b, sums: sums)
def outer(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    """Return `sums` plus the products of the first register of `a` with each of `b`, then of the second, and so on."""
    name = f"llvm.fmuladd.v{LANES}f32"
    pairs = [(first, second) for first in range(len(a)) for second in range(len(b))]
    # The shorter side stays in registers while the longer one passes through, which leaves the most for the sums.
    order = sorted(pairs, key=lambda pair: pair[len(a) < len(b)])
    results = {(j, k): registers.call(builder, name, a[j].type, a[j], b[k], sums[j * len(b) + k]) for j, k in order}
    return [results[pair] for pair in pairs]


@operation(lambda a, b, count: Vector(a.dtype, count * LANES))
def dots(builder: Any, a: Any, b: Any, count: int) -> Any:
    """Return the dot products of `a` and `b` over `count` equal runs of registers: a register each, for `totals`."""
    per_run = len(a) // count
    name = f"llvm.fmuladd.v{LANES}f32"
    sums = []
    for first in range(0, len(a), per_run):
        total = builder.fmul(a[first], b[first])
        for k in range(first + 1, first + per_run):
            total = registers.call(builder, name, total.type, a[k], b[k], total)
        sums.append(total)
    return sums


@operation(lambda vector: Vector(vector.dtype, LANES))
def totals(builder: Any, vector: Any) -> Any:
    """Return the sum of each of the `LANES` registers of `vector`, as one register."""
    # Each level adds the two halves of what is left of each register, and two registers share the result.
    for half in (LANES >> level for level in range(1, LANES.bit_length())):
        low = [k + (LANES - half) * (k // half % 2) for k in range(LANES)]
        high = [k + half for k in low]
        middle = len(vector) // 2
        pairs = zip(vector[:middle], vector[middle:], strict=True)
        vector = [builder.fadd(shuffle(builder, *pair, low), shuffle(builder, *pair, high)) for pair in pairs]
    return vector


@operation(lambda vector, bits: vector)
def shift_right(builder: Any, vector: Any, bits: int) -> Any:
    """Return `vector >> bits`, for unsigned integers."""
    return [builder.lshr(part, part.type([bits] * part.type.count)) for part in vector]


@operation(lambda vector, times: Vector(vector.dtype, vector.width * times))
def spread(builder: Any, vector: Any, times: int) -> Any:
    """Return each lane of `vector` `times` over: a b -> a a b b."""
    return [
        shuffle(builder, part, part, (k // times for k in range(start, min(start + LANES, part.type.count * times))))
        for part in vector
        for start in range(0, part.type.count * times, LANES)
    ]


@operation(lambda vector, times: Vector(vector.dtype, vector.width * times))
def repeat(builder: Any, vector: Any, times: int) -> Any:
    """Return the whole `vector` `times` over: a b -> a b a b."""
    return vector * times


@operation(lambda table, indices, count, width: Vector(table.dtype, count * width))
def gather(builder: Any, table: Any, indices: Any, count: int, width: int) -> Any:
    """Return the rows `indices[:count]` of a `table` that is `width` wide. The indices are unsigned."""
    return _rows(builder, table, read_indices(builder, indices, count), width)


@operation(lambda table, words, shift, bits, count, width: Vector(table.dtype, count * width))
def gather_fields(builder: Any, table: Any, words: Any, shift: Any, bits: int, count: int, width: int) -> Any:
    """Return rows of a `table` that is `width` wide, numbered by the `bits` bits above `shift` in `words[:count]`."""
    whole = [builder.zext(builder.load(builder.gep(words, [I64(k)])), I64) for k in range(count)]
    return _rows(builder, table, [builder.and_(builder.lshr(word, shift), I64(2**bits - 1)) for word in whole], width)


@operation(lambda *_: types.void)
def scatter_add(builder: Any, table: Any, indices: Any, vector: Any, width: int) -> None:
    """Add each run of `width` lanes of `vector` to the row of `table` that `indices` names. Rows may repeat."""
    parts = regroup(builder, vector, min(width, LANES))
    per_row = max(1, width // LANES)
    for k, number in enumerate(read_indices(builder, indices, len(parts) // per_row)):
        pairs = zip(_rows(builder, table, [number], width), parts[k * per_row :], strict=False)
        registers.store(builder, table, builder.mul(number, I64(width)), [builder.fadd(*pair) for pair in pairs])


@operation(lambda table, positions, count, width: Vector(table.dtype, count * positions.width))
def pick(builder: Any, table: Any, positions: Any, count: int, width: int) -> Any:
    """Return `row[positions % width]` for each of the first `count` rows of a `table` that is `width` wide."""
    rows = [registers.load(builder, table, I64(k * width), width) for k in range(count)]
    return [registers.permute(builder, row, part) for row in rows for part in positions]


@operation(lambda rows, positions, width: Vector(rows.dtype, rows.width // width * positions.width))
def pick_loaded(builder: Any, rows: Any, positions: Any, width: int) -> Any:
    """Return `row[positions % width]` for each of the `rows`, which are whole registers that are loaded already."""
    tables = [rows[k : k + width // LANES] for k in range(0, len(rows), width // LANES)]
    return [registers.permute(builder, table, part) for table in tables for part in positions]


@operation(lambda *_: types.void)
def transpose_strip(builder: Any, source: Any, source_stride: Any, target: Any, target_stride: Any, rows: int) -> None:
    """Turn 4 to `LANES` `rows` of four values at `source` into four rows at `target`.

    `source_stride` and `target_stride` are the distances from one row to the next.
    """
    # Shuffles within four lanes are the cheap ones everywhere, so the loads do the moves that cross further.
    halves = [[q + k for q in range(0, rows, 4) for k in (h, rows + h, h + 1, rows + h + 1)] for h in (0, 2)]
    quads = [registers.load(builder, source, builder.mul(source_stride, I64(r)), 4)[0] for r in range(rows)]
    lines = [regroup(builder, quads[k::4], rows)[0] for k in range(4)]
    for _ in range(2):
        lines = [shuffle(builder, lines[k], lines[k + 2], half) for k in range(2) for half in halves]
    for k, line in enumerate(lines):
        registers.store(builder, target, builder.mul(target_stride, I64(k)), [line])


def _prefetch(builder: Any, pointer: Any, offset: Any, locality: int) -> None:
    address = builder.bitcast(builder.gep(pointer, [offset]), cgutils.voidptr_t)
    registers.call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(locality), I32(1))


def _rows(builder: Any, table: Any, numbers: list[Any], width: int) -> list[Any]:
    if X86_LANES < 16 or width < 64:
        return [part for n in numbers for part in registers.load(builder, table, builder.mul(n, I64(width)), width)]
    # Intel's cores issue a multiply-add in two steps if its address has an index. Empty assembly hides the sum from
    # LLVM, which then keeps each row's address in one register.
    rows = [builder.gep(table, [builder.mul(number, I64(width))]) for number in numbers]
    rows = [builder.asm(ir.FunctionType(row.type, [row.type]), "", "=r,0", [row], False) for row in rows]
    return [part for row in rows for part in registers.load(builder, row, I64(0), width)]


def read_indices(builder: Any, indices: Any, count: int) -> list[Any]:
    # Loads are what limits a gather, so up to four indices are read as one little-endian word and taken apart.
    index = indices.type.pointee
    together = min(count, 4)
    whole = ir.IntType(index.width * together)
    numbers = []
    for first in range(0, count, together):
        word = builder.load(builder.bitcast(builder.gep(indices, [I64(first)]), whole.as_pointer()), align=1)
        numbers += [builder.trunc(builder.lshr(word, whole(k * index.width)), index) for k in range(together)]
    return [builder.zext(number, I64) for number in numbers]
