"""Operations on a tile's int8 codes, and on the weights that they are multiplied with.

Codes are stored with 128 added. A row of quads has four features of each token in a lane. Two rows of octets have
eight features of each token in two lanes, so that a shuffle can pick four of them for each of two outputs.
"""

from typing import Any

from llvmlite import ir
from numba import types

from sparseframe.kernels import LANES, registers
from sparseframe.kernels.low_precision import CODE_ROUNDER, LEAST_PEAK, byte_dot, bytes_picked
from sparseframe.kernels.registers import I32, I64, Vector, operation, shuffle
from sparseframe.layers.fused.kernels.tables import SLICE, WIDEST

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_WORDS = ir.VectorType(I32, LANES)
_BYTES = ir.VectorType(ir.IntType(8), 4 * LANES)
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


@operation(lambda rows, factors: factors)
def quads(builder: Any, rows: Any, factors: Any) -> Any:
    """Return the codes of the four rows of floats at the pointer `rows`, as the bits of one row."""
    results = []
    for k, factor in enumerate(factors):
        word = _WORDS([_LESS_ROUNDERS] * LANES)
        for feature in range(4):
            (values,) = registers.load(builder, rows, I64((feature * len(factors) + k) * LANES), LANES)
            code = builder.fadd(builder.fmul(values, factor), _FLOATS([CODE_ROUNDER + 128] * LANES))
            word = builder.add(word, builder.shl(builder.bitcast(code, _WORDS), _WORDS([8 * feature] * LANES)))
        results.append(builder.bitcast(word, _FLOATS))
    return results


@operation(lambda first, second: Vector(first.dtype, 2 * first.width))
def octets(builder: Any, first: Any, second: Any) -> Any:
    """Return two rows of quads as two rows of octets."""
    orders = [[q + h + k for q in range(0, LANES, 4) for k in (0, LANES, 1, LANES + 1)] for h in (0, 2)]
    return [shuffle(builder, *pair, order) for pair in zip(first, second, strict=True) for order in orders]


@operation(lambda sums: sums)
def by_output(builder: Any, sums: Any) -> Any:
    """Return the sums that `dot_octets` has made, with one row for each output."""
    orders = [[q + h + k for q in range(0, LANES, 4) for k in (0, 2, LANES, LANES + 2)] for h in (0, 1)]
    per_pair = 2 * len(sums) // SLICE
    return [
        shuffle(builder, sums[k], sums[k + 1], order)
        for first in range(0, len(sums), per_pair)
        for order in orders
        for k in range(first, first + per_pair, 2)
    ]


@operation(lambda source, indices, count, width, rows: Vector(types.float32, count * width * rows))
def indexed_rows(builder: Any, source: Any, indices: Any, count: int, width: int, rows: int) -> Any:
    """Return `rows` rows of `source` from each of the `count` stored `indices` on."""
    start = builder.bitcast(source, ir.IntType(8).as_pointer())
    results = []
    for k in range(count):
        index = builder.zext(builder.load(builder.gep(indices, [I64(k)])), I64)
        row = builder.gep(start, [builder.mul(index, I64(8 * width // WIDEST))])
        results += registers.load(builder, builder.bitcast(row, source.type), I64(0), rows * width)
    return results


@operation(lambda sums, codes, weights: sums)
def dot_quads(builder: Any, sums: Any, codes: Any, weights: Any) -> Any:
    """Return `sums` plus the dot product of the four bytes in each lane of `codes` and `weights`."""
    triples = zip(sums, codes, weights, strict=True)
    return [byte_dot(builder, total, *(builder.bitcast(each, _BYTES) for each in pair)) for total, *pair in triples]


@operation(lambda sums, codes, words: sums)
def dot_octets(builder: Any, sums: Any, codes: Any, words: Any) -> Any:
    """Return `sums` plus the products of two rows of octets with the weights of a slice.

    Each pair of outputs has three `words`: four weights for each, and their positions in the low and high nibbles.
    """
    pairs = ir.VectorType(I64, LANES // 2)
    results = []
    for pair in range(SLICE // 2):
        both = builder.load(builder.bitcast(builder.gep(words, [I64(3 * pair)]), I64.as_pointer()), align=4)
        weights = builder.bitcast(registers.everywhere(builder, both, pairs), _BYTES)
        nibbles = registers.everywhere(builder, builder.load(builder.gep(words, [I64(3 * pair + 2)])), _WORDS)
        positions = builder.lshr(nibbles, _WORDS([0, 4] * (LANES // 2)))
        positions = builder.or_(positions, _WORDS([0, 0, 0x08080808, 0x08080808] * (LANES // 4)))  # the second token's
        for part in codes:
            picked = bytes_picked(builder, builder.bitcast(part, _BYTES), builder.bitcast(positions, _BYTES))
            results.append(byte_dot(builder, sums[len(results)], picked, weights))
    return results


@operation(lambda sums, offsets: sums)
def plus_integers(builder: Any, sums: Any, offsets: Any) -> Any:
    return [builder.add(*pair) for pair in zip(sums, offsets, strict=True)]


def _bounded(builder: Any, peak: Any) -> Any:
    least = _FLOATS([LEAST_PEAK] * LANES)
    return builder.select(builder.fcmp_ordered(">", least, peak), least, peak)
