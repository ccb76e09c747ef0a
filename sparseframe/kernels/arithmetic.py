"""More float arithmetic on vectors, for the host's own kernels: what norms, softmax and activations need."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types

from sparseframe.kernels import registers
from sparseframe.kernels.processor import IS_ARM, LANES
from sparseframe.kernels.registers import I32, I64, Vector, operation

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_WORDS = ir.VectorType(I32, LANES)
_EXPONENT_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves the nearest integer, as a biased exponent, in the lowest bits

# Minimax fits, lowest power first. The first is 2**x from -0.5 to 0.5, with a relative error of 1e-7.
_POWER_OF_TWO = (1.0, 0.693146978, 0.24022242, 0.0555073376, 0.009671518, 0.00132647425)
_ROUGH_POWER_OF_TWO = (0.99992807, 0.69326099, 0.24261112, 0.05517167)  # with one of 8e-5
# The base-2 logarithm of the normal distribution's tail beyond x. GELU is then right to 6e-7.
_LOG_TAIL = (-1.0, -1.15102275, -0.459531756, -0.0522095023, 0.00722390537, -0.000491615009)


@operation(lambda number, width: Vector(types.float32, width))
def filled(builder: Any, number: Any, width: int) -> Any:
    """Return `width` copies of a float. `width` is a multiple of `LANES`, as is that of every vector here."""
    single = builder.fptrunc(number, _FLOATS.element) if isinstance(number.type, ir.DoubleType) else number
    return [registers.everywhere(builder, single, _FLOATS)] * (width // LANES)


@operation(lambda pointer, stride, count, width: Vector(pointer.dtype, count * width))
def broadcast(builder: Any, pointer: Any, stride: Any, count: int, width: int) -> Any:
    """Return `width` copies of `pointer[0]`, then of `pointer[stride]`, and so on for `count` values."""
    kind = ir.VectorType(pointer.type.pointee, LANES)
    values = [builder.load(builder.gep(pointer, [builder.mul(stride, I64(k))])) for k in range(count)]
    return [part for value in values for part in [registers.everywhere(builder, value, kind)] * (width // LANES)]


@operation(lambda pointer, count, width: Vector(pointer.dtype, count * width))
def factors_at(builder: Any, pointer: Any, count: int, width: int) -> Any:
    """Return the `broadcast` of values that follow each other, for a product. NEON multiplies by a register's lane."""
    run = math.gcd(count, LANES) if IS_ARM else 1
    parts = [registers.load(builder, pointer, I64(first), run)[0] for first in range(0, count, run)]
    copies = [registers.shuffle(builder, part, part, [lane] * LANES) for part in parts for lane in range(run)]
    return [part for part in copies for _ in range(width // LANES)]


@operation(lambda a, b: a)
def minus(builder: Any, a: Any, b: Any) -> Any:
    """Return `a - b`."""
    return [builder.fsub(*pair) for pair in zip(a, b, strict=True)]


@operation(lambda a, b: a)
def divided(builder: Any, a: Any, b: Any) -> Any:
    """Return `a / b`."""
    return [builder.fdiv(*pair) for pair in zip(a, b, strict=True)]


@operation(lambda vector: vector)
def square_root(builder: Any, vector: Any) -> Any:
    """Return the square root of each lane."""
    return [registers.call(builder, f"llvm.sqrt.v{LANES}f32", _FLOATS, part) for part in vector]


@operation(lambda vector: vector)
def power_of_two(builder: Any, vector: Any) -> Any:
    """Return `2 ** vector`, for exponents up to 127. It is exactly zero from -127 down, and NaN stays NaN."""
    return [_power_of_two(builder, part) for part in vector]


@operation(lambda vector: vector)
def rough_power_of_two(builder: Any, vector: Any) -> Any:
    """Return `power_of_two(vector)`, to the precision that bfloat16 needs."""
    return [_power_of_two(builder, part, _ROUGH_POWER_OF_TWO) for part in vector]


@operation(lambda vector, linear, cubic: vector)
def times_sigmoid(builder: Any, vector: Any, linear: Any, cubic: Any) -> Any:
    """Return `x * sigmoid(linear * x + cubic * x**3)` for each lane. The factors are float64."""
    scaled = [builder.fmul(factor, factor.type(-math.log2(math.e))) for factor in (linear, cubic)]
    linear, cubic = (registers.everywhere(builder, builder.fptrunc(each, _FLOATS.element), _FLOATS) for each in scaled)
    results = []
    for x in vector:
        exponent = builder.fmul(x, _fma(builder, builder.fmul(x, x), cubic, linear))
        bounded = builder.select(builder.fcmp_ordered("<", exponent, _constant(126)), exponent, _constant(126))
        results.append(builder.fdiv(x, builder.fadd(_constant(1), _power_of_two(builder, bounded))))
    return results


@operation(lambda vector: vector)
def relu(builder: Any, vector: Any) -> Any:
    """Return zero for each negative lane. NaN stays NaN."""
    return [_at_least(builder, part, 0) for part in vector]


@operation(lambda vector: vector)
def gelu(builder: Any, vector: Any) -> Any:
    """Return the exact GELU, as `relu(x) - |x| * tail(|x|)`, which takes no division."""
    results = []
    for part in vector:
        size = registers.call(builder, f"llvm.fabs.v{LANES}f32", _FLOATS, part)
        tail = _power_of_two(builder, _polynomial(builder, _LOG_TAIL, size))
        results.append(_fma(builder, builder.fneg(size), tail, _at_least(builder, part, 0)))
    return results


@operation(lambda first, chosen, others: chosen)
def from_lane(builder: Any, first: Any, chosen: Any, others: Any) -> Any:
    """Return `chosen` from the lane numbered `first` on, and `others` before it."""
    firsts = registers.everywhere(builder, builder.trunc(first, I32), _WORDS)
    numbers = [_WORDS(list(range(k * LANES, (k + 1) * LANES))) for k in range(len(chosen))]
    triples = zip(numbers, chosen, others, strict=True)
    return [builder.select(builder.icmp_signed(">=", lanes, firsts), new, old) for lanes, new, old in triples]


@operation(lambda vector: Vector(vector.dtype, LANES))
def folded(builder: Any, vector: Any) -> Any:
    """Return the sum of the registers of `vector`."""
    return [functools.reduce(builder.fadd, vector)]


@operation(lambda register: types.float32)
def sum_of_lanes(builder: Any, register: Any) -> Any:
    """Return the sum of the lanes of one register."""
    (part,) = register
    while part.type.count > 1:
        part = builder.fadd(*registers.regroup(builder, [part], part.type.count // 2))
    return builder.extract_element(part, I32(0))


@operation(lambda register: types.float32)
def largest_lane(builder: Any, register: Any) -> Any:
    """Return the largest lane of one register."""
    return registers.call(builder, f"llvm.vector.reduce.fmax.v{LANES}f32", _FLOATS.element, *register)


def _constant(number: float) -> Any:
    return _FLOATS([float(number)] * LANES)


def _at_least(builder: Any, register: Any, least: float) -> Any:
    return builder.select(builder.fcmp_ordered(">", _constant(least), register), _constant(least), register)


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return registers.call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, a, b, c)


def _polynomial(builder: Any, coefficients: Sequence[float], register: Any) -> Any:
    total = _constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = _fma(builder, total, register, _constant(coefficient))
    return total


def _power_of_two(builder: Any, register: Any, coefficients: Sequence[float] = _POWER_OF_TWO) -> Any:
    bounded = _at_least(builder, register, -127)
    rounded = builder.fadd(bounded, _constant(_EXPONENT_ROUNDER))
    fraction = builder.fsub(bounded, builder.fsub(rounded, _constant(_EXPONENT_ROUNDER)))
    whole = builder.bitcast(builder.shl(builder.bitcast(rounded, _WORDS), _WORDS([23] * LANES)), _FLOATS)
    return builder.fmul(_polynomial(builder, coefficients, fraction), whole)
