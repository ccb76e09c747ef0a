"""What the processor that Numba compiles for can do.

That is the host's, unless NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose another.
"""

from llvmlite import binding
from numba.core.registry import cpu_target

TARGET: tuple[str, str, str] = cpu_target.target_context.codegen().magic_tuple()

_PRODUCT = """
define void @probe(ptr %p) {
  %a = load <32 x i16>, ptr %p
  %b = mul <32 x i16> %a, %a
  store <32 x i16> %b, ptr %p
  ret void
}
"""
_BYTE_DOT = """
declare i32 @llvm.vector.reduce.add.v64i32(<64 x i32>)
define i32 @probe(<64 x i8> %a, <64 x i8> %b) {
  %unsigned = zext <64 x i8> %a to <64 x i32>
  %signed = sext <64 x i8> %b to <64 x i32>
  %products = mul <64 x i32> %unsigned, %signed
  %sum = call i32 @llvm.vector.reduce.add.v64i32(<64 x i32> %products)
  ret i32 %sum
}
"""
_EXPANSION = """
declare <64 x i8> @llvm.masked.expandload.v64i8(ptr, <64 x i1>, <64 x i8>)
define <64 x i8> @probe(ptr %p, i64 %bits) {
  %flags = bitcast i64 %bits to <64 x i1>
  %line = call <64 x i8> @llvm.masked.expandload.v64i8(ptr %p, <64 x i1> %flags, <64 x i8> zeroinitializer)
  ret <64 x i8> %line
}
"""
_REGISTERS = {16: "%zmm", 8: "%ymm", 4: ""}


def _assembly(source: str) -> str:
    # A processor's name implies features that the feature string need not list, so ask the code generator.
    triple, name, features = TARGET
    machine = binding.Target.from_triple(triple).create_target_machine(cpu=name, features=features)
    return str(machine.emit_assembly(binding.parse_assembly(source)))


def _lanes_of(assembly: str) -> int:
    return next(lanes for lanes, name in _REGISTERS.items() if name in assembly)


X86_LANES = _lanes_of(_assembly(_PRODUCT))
"""Floats in the widest register: 16 with AVX-512, 8 with AVX2, and 4 on anything else."""

HAS_VNNI = any("vpdpbusd" in line and _lanes_of(line) == X86_LANES for line in _assembly(_BYTE_DOT).splitlines())
"""Whether one instruction multiplies the bytes of those registers, and adds each four products to a 32-bit sum."""

EXPANDS_BYTES = X86_LANES == 16 and "vpexpandb" in _assembly(_EXPANSION)
"""Whether one instruction spreads bytes over the ones of a mask."""

IS_ARM = TARGET[0].startswith(("aarch64", "arm64"))

HAS_DOTPROD = IS_ARM and "sdot" in _assembly(_BYTE_DOT.replace("zext", "sext"))
"""Whether NEON has that instruction for signed bytes."""

HAS_I8MM = HAS_DOTPROD and "usdot" in _assembly(_BYTE_DOT)
"""Whether it also multiplies matrices of 2 x 8 bytes."""

REGISTERS = 32 if IS_ARM or X86_LANES == 16 else 16

LANES = X86_LANES
"""The register width that kernels shape their tiles for. Every width is correct on every processor."""
