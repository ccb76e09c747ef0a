"""Operations on a tile's int8 codes, and on the weights that they are multiplied with.

Codes are stored with `BYTE_BIAS` added. A row of quads has four features of each token in a lane. Two rows of octets
have eight features of each token in two lanes, so that a shuffle can pick four of them for each of four outputs. A
register of them is also a matrix for i8mm.
"""

from typing import Any

from llvmlite import ir
from numba import types

from sparseframe.kernels import LANES, registers
from sparseframe.kernels.low_precision import CODE_ROUNDER, LEAST_PEAK, byte_dot, bytes_picked
from sparseframe.kernels.registers import I32, I64, Vector, operation, shuffle
from sparseframe.kernels.vectors import read_indices
from sparseframe.layers.fused.kernels.tables import WIDEST

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_WORDS = ir.VectorType(I32, LANES)
_BYTES = ir.VectorType(ir.IntType(8), 4 * LANES)
_HALVES = [[q + h + k for q in range(0, LANES, 4) for k in (0, LANES, 1, LANES + 1)] for h in (0, 2)]  # interleaved
_LESS_ROUNDERS = 0x74C00000  # cancels the bits of CODE_ROUNDER in the four shifted codes


@operation(lambda peaks: peaks)
def factors_for(builder: Any, peaks: Any) -> Any:
    """Return what turns each lane's peak into 127."""
    return [builder.fdiv(_FLOATS([127.0] * LANES), _bounded(builder, peak)) for peak in peaks]


@operation(lambda peaks: peaks)
def steps_for(builder: Any, peaks: Any) -> Any:
    """Return the value of a code's step. It is NaN where the peak is not finite."""
    steps = [builder.fdiv(_bounded(builder, peak), _FLOATS([127.0] * LANES)) for peak in peaks]
    return [builder.fadd(step, builder.fsub(peak, peak)) for step, peak in zip(steps, peaks, strict=True)]


@operation(lambda rows, factors, bias: factors)
def quads(builder: Any, rows: Any, factors: Any, bias: int) -> Any:
    """Return the codes of the four rows of floats at the pointer `rows`, plus 128 or 0, as the bits of one row."""
    results = []
    for k, factor in enumerate(factors):
        word = _WORDS([_LESS_ROUNDERS] * LANES)
        for feature in range(4):
            (values,) = registers.load(builder, rows, I64((feature * len(factors) + k) * LANES), LANES)
            code = builder.fadd(builder.fmul(values, factor), _FLOATS([CODE_ROUNDER + 128] * LANES))
            word = builder.add(word, builder.shl(builder.bitcast(code, _WORDS), _WORDS([8 * feature] * LANES)))
        results.append(builder.bitcast(builder.xor(word, _WORDS([0x01010101 * (128 - bias)] * LANES)), _FLOATS))
    return results


@operation(lambda first, second: Vector(first.dtype, 2 * first.width))
def octets(builder: Any, first: Any, second: Any) -> Any:
    """Return two rows of quads as two rows of octets."""
    return [shuffle(builder, *pair, order) for pair in zip(first, second, strict=True) for order in _HALVES]


@operation(lambda sums: sums)
def by_output(builder: Any, sums: Any) -> Any:
    """Return the sums that `dot_octets` has made, with one row for each of the four outputs."""
    groups = [sums[k : k + 4] for k in range(0, len(sums), 4)]
    for _ in range(2):
        groups = [
            [shuffle(builder, own[k], own[k + 2], order) for k in range(2) for order in _HALVES] for own in groups
        ]
    return [own[output] for output in range(4) for own in groups]


@operation(lambda source, indices, count, width, size: Vector(types.float32, count * size))
def indexed_rows(builder: Any, source: Any, indices: Any, count: int, width: int, size: int) -> Any:
    """Return `size` values of `source`, whose rows are `width` wide, from each of `count` stored `indices` on."""
    start = builder.bitcast(source, ir.IntType(8).as_pointer())
    results = []
    if LANES == 16:  # where loads are the limit, and not the count of instructions
        numbers = read_indices(builder, indices, count)
    else:
        numbers = [builder.zext(builder.load(builder.gep(indices, [I64(k)])), I64) for k in range(count)]
    for index in numbers:
        row = builder.gep(start, [builder.mul(index, I64(8 * width // WIDEST))])
        results += registers.load(builder, builder.bitcast(row, source.type), I64(0), size)
    return results


@operation(lambda table, numbers, count, width, size: Vector(table.dtype, count * size))
def numbered_rows(builder: Any, table: Any, numbers: Any, count: int, width: int, size: int) -> Any:
    """Return the first `size` values of the rows `numbers[:count]` of a table that is `width` wide."""
    return [
        part for at in _offsets(builder, numbers, count, width) for part in registers.load(builder, table, at, size)
    ]


@operation(lambda *_: types.void)
def store_rows(builder: Any, table: Any, numbers: Any, count: int, width: int, vector: Any) -> None:
    """Write what `numbered_rows` would read."""
    per_row = len(vector) // count
    for k, at in enumerate(_offsets(builder, numbers, count, width)):
        registers.store(builder, table, at, vector[k * per_row : (k + 1) * per_row])


@operation(lambda sums, codes, weights: sums)
def dot_quads(builder: Any, sums: Any, codes: Any, weights: Any) -> Any:
    """Return `sums` plus the dot product of the four bytes in each lane of `codes` and `weights`."""
    triples = zip(sums, codes, weights, strict=True)
    return [byte_dot(builder, total, *(builder.bitcast(each, _BYTES) for each in pair)) for total, *pair in triples]


@operation(lambda sums, codes, words: sums)
def dot_octets(builder: Any, sums: Any, codes: Any, words: Any) -> Any:
    """Return `sums` plus the products of octets with a step's weights. Each four lanes of `sums` are one token's.

    A step is six `words`: four weights for each of four outputs, and then their positions. Those of the first two
    outputs are in the low nibbles.
    """
    (weights,) = registers.load(builder, words, I64(0), 4)
    weights = builder.bitcast(shuffle(builder, weights, weights, (k % 4 for k in range(LANES))), _BYTES)
    longs = ir.VectorType(I64, LANES // 2)
    nibbles = builder.load(builder.bitcast(builder.gep(words, [I64(4)]), I64.as_pointer()), align=4)
    first = builder.lshr(registers.everywhere(builder, nibbles, longs), longs([0, 4] * (LANES // 4)))
    first = builder.bitcast(first, _BYTES)
    tokens = first, builder.or_(first, _BYTES([8] * 4 * LANES))
    results: list[Any] = []
    for part in codes:
        for positions in tokens:
            picked = bytes_picked(builder, builder.bitcast(part, _BYTES), positions)
            results.append(byte_dot(builder, sums[len(results)], picked, weights))
    return results


@operation(lambda sums, codes, words: sums)
def dot_matrices(builder: Any, sums: Any, codes: Any, words: Any) -> Any:
    """Return `sums` plus the products of octets with the `words` of four outputs. A register is two by two tokens."""
    factors = [builder.bitcast(each, _BYTES) for each in registers.load(builder, words, I64(0), 8)]
    pairs = [(weights, builder.bitcast(part, _BYTES)) for weights in factors for part in codes]
    name = "llvm.aarch64.neon.smmla.v4i32.v16i8"
    return [registers.call(builder, name, _WORDS, total, *pair) for total, pair in zip(sums, pairs, strict=True)]


@operation(lambda sums: sums)
def from_matrices(builder: Any, sums: Any) -> Any:
    """Return the sums that `dot_matrices` has made, with one row for each of the four outputs."""
    halves = sums[: len(sums) // 2], sums[len(sums) // 2 :]
    orders = (0, 1, 4, 5), (2, 3, 6, 7)
    return [shuffle(builder, own[k], own[k + 1], o) for own in halves for o in orders for k in range(0, len(own), 2)]


@operation(lambda sums, offsets: sums)
def plus_integers(builder: Any, sums: Any, offsets: Any) -> Any:
    return [builder.add(*pair) for pair in zip(sums, offsets, strict=True)]


def _bounded(builder: Any, peak: Any) -> Any:
    least = _FLOATS([LEAST_PEAK] * LANES)
    return builder.select(builder.fcmp_ordered(">", least, peak), least, peak)


def _offsets(builder: Any, numbers: Any, count: int, width: int) -> list[Any]:
    loaded = [builder.load(builder.gep(numbers, [I64(k)])) for k in range(count)]
    return [builder.mul(builder.zext(number, I64), I64(width)) for number in loaded]
