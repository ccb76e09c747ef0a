"""AVX-512's operations on bfloat16. Two values travel as the bits of one float's lane."""

from typing import Any

from llvmlite import binding, ir
from numba import types

from sparseframe.kernels import registers
from sparseframe.kernels.processor import TARGET
from sparseframe.kernels.registers import Vector, operation

_LANES = 16
_FLOATS = ir.VectorType(ir.FloatType(), _LANES)

HAS_BFLOAT16 = "+avx512bf16" in TARGET[2].split(",")

if HAS_BFLOAT16:
    binding.initialize_native_asmparser()  # llvmlite has no such type, so these operations are in assembly


@operation(lambda first, second: first)
def bfloat16_pairs(builder: Any, first: Any, second: Any) -> Any:
    """Return each lane of `first` and of `second`, rounded to bfloat16, as the bits of one lane."""
    order = [k // 2 + k % 2 * _LANES for k in range(2 * _LANES)]
    runs = [_run(builder, *pair) for pair in zip(first, second, strict=True)]
    return [builder.bitcast(registers.shuffle(builder, run, run, order), _FLOATS) for run in runs]


@operation(lambda row: Vector(types.float32, _LANES))
def finite_bfloat16(builder: Any, row: Any) -> Any:
    """Return the bits of a line of bfloat16 values, with zeros after a narrow row and for what is not finite."""
    finite = []
    for part in row:
        is_finite = builder.fcmp_ordered("==", builder.fsub(part, part), _FLOATS(None))
        finite.append(builder.select(is_finite, part, _FLOATS(None)))
    return [builder.bitcast(_run(builder, *[*finite, _FLOATS(None)][:2]), _FLOATS)]


@operation(lambda a, b, sums: sums)
def outer_of_pairs(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    """Return what `outer` does, with the dot product of two pairs in place of each product."""
    kind = ir.FunctionType(_FLOATS, [_FLOATS] * 3)
    triples = zip(sums, (first for first in a for _ in b), b * len(a), strict=True)
    return [builder.asm(kind, "vdpbf16ps $2, $3, $0", "=v,0,v,v", triple, False) for triple in triples]


def _run(builder: Any, first: Any, second: Any) -> Any:
    kind = ir.FunctionType(ir.VectorType(ir.IntType(16), 2 * _LANES), [_FLOATS, _FLOATS])
    return builder.asm(kind, "vcvtne2ps2bf16 $1, $2, $0", "=v,v,v", [first, second], False)
