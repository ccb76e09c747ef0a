"""Intel's AMX, which multiplies matrices of 16 rows of 64 bytes in one instruction.

Its right factor has four int8 or two bfloat16 values of a token in each lane, which is how a tile's codes lie anyway.
The operations here work on a product of 32 rows and a tile's `width`, which stays in AMX's first four registers.
"""

import ctypes
import sys
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from sparseframe.kernels import registers
from sparseframe.kernels.low_precision import expand_line
from sparseframe.kernels.processor import TARGET
from sparseframe.kernels.registers import I32, I64, operation

ROWS = 32
"""Those of a product, and of its left factor, whose rows are a cache line each."""

LINE = 16  # words in a cache line

_FEATURES = {"+amx-int8", "+amx-bf16", "+avx512bf16", "+avx512vbmi2"}
_ASK_FOR_REGISTERS = 158, 0x1023, 18  # arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA
_SHAPES = bytes([1] + [0] * 15 + [64, 0] * 8 + [0] * 16 + [16] * 8 + [0] * 8)  # eight registers at their full size
_BYTE = ir.IntType(8)
_BYTES = ir.VectorType(_BYTE, 64)

HAS_AMX = (
    sys.platform == "linux"
    and set(TARGET[2].split(",")) >= _FEATURES
    and ctypes.CDLL(None).syscall(*map(ctypes.c_long, _ASK_FOR_REGISTERS)) == 0
)
"""Whether the processor has it, and Linux lets this process use it."""

if HAS_AMX:
    binding.initialize_native_asmparser()


@operation(lambda: types.void)
def configure(builder: Any) -> None:
    """Each step does so anew, since torch may have given the registers other shapes on this thread."""
    _run(builder, "ldtilecfg ($0)", cgutils.global_constant(builder, "amx_shapes", cgutils.make_bytearray(_SHAPES)))


@operation(lambda: types.void)
def release(builder: Any) -> None:
    """Spare Linux from saving the registers at each switch of threads."""
    _run(builder, "tilerelease")


@operation(lambda *_: types.void)
def add_product(builder: Any, left: Any, right: Any, gap: Any, width: int, is_integer: int) -> None:
    """Add that of 32 lines at `left` and 16 at `right`: int8 weights and codes, or else bfloat16.

    The lines for a wide tile's second 16 tokens start `gap` words after those for its first.
    """
    _multiply(builder, left, right, gap, width, is_integer, None)


@operation(lambda *_: types.void)
def start_product(builder: Any, left: Any, right: Any, gap: Any, width: int, is_integer: int, target: Any) -> None:
    """Store the product at `target`, and start the next one. AMX then never waits for all four stores."""
    _multiply(builder, left, right, gap, width, is_integer, target)


@operation(lambda *_: types.void)
def store_product(builder: Any, target: Any, width: int) -> None:
    for half, column in _quarters(width):
        _store(builder, target, width, half, column)


@operation(lambda *_: types.void)
def store_lines(builder: Any, target: Any, gap: Any, row: Any) -> None:
    """Write a row as part of a right factor."""
    for column, part in enumerate(row):
        registers.store(builder, target, gap if column else I64(0), [part])


@operation(lambda masks, values, target: values)
def expand(builder: Any, masks: Any, values: Any, target: Any) -> Any:
    """Write 32 lines, with the next bytes of `values` where their `masks` have ones. Return where the rest starts."""
    for row in range(ROWS):
        mask = builder.load(builder.gep(masks, [I64(row)]))
        values = expand_line(builder, mask, values, builder.gep(target, [I64(row * LINE)]))
    return values


@operation(lambda *_: types.void)
def prefetch_lines(builder: Any, pointer: Any, count: Any) -> None:
    """Start fetching `count` lines into the L2 cache."""
    start = builder.bitcast(pointer, _BYTES.as_pointer())
    with cgutils.for_range(builder, count) as loop:
        address = builder.bitcast(builder.gep(start, [loop.index]), cgutils.voidptr_t)
        registers.call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))


def _multiply(builder: Any, left: Any, right: Any, gap: Any, width: int, is_integer: int, target: Any) -> None:
    multiply = "tdpbsud" if is_integer else "tdpbf16ps"
    load_right = "tileloaddt1" if is_integer else "tileloadd"  # codes pass through, and leave the weights in the cache
    for half, column in _quarters(width):
        if column == 0:
            _run(builder, f"tileloadd {1024 * half}($0,$1), %tmm{4 + half}", left, I64(64))
        if half == 0:
            lines = builder.gep(right, [gap]) if column else right
            _run(builder, f"{load_right} ($0,$1), %tmm{6 + column}", lines, I64(64))
        if target is not None:
            _store(builder, target, width, half, column)
            _run(builder, f"tilezero %tmm{2 * half + column}")
        _run(builder, f"{multiply} %tmm{6 + column}, %tmm{4 + half}, %tmm{2 * half + column}")


def _store(builder: Any, target: Any, width: int, half: int, column: int) -> None:
    offset = 4 * LINE * (width * half + column)
    _run(builder, f"tilestored %tmm{2 * half + column}, {offset}($0,$1)", target, I64(4 * width))


def _quarters(width: int) -> list[tuple[int, int]]:
    return [(half, column) for half in range(2) for column in range(width // LINE)]


def _run(builder: Any, instruction: str, *operands: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
    builder.asm(kind, instruction, "r," * len(operands) + "~{memory}", operands, True)
