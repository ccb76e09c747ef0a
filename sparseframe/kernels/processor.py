"""What the processor that Numba compiles for can do.

That is the host's, unless NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose another.
"""

from llvmlite import binding
from numba.core.registry import cpu_target

TARGET: tuple[str, str, str] = cpu_target.target_context.codegen().magic_tuple()

_PROBE = """
define void @probe(ptr %p) {
  %a = load <16 x i32>, ptr %p
  %b = mul <16 x i32> %a, %a
  store <16 x i32> %b, ptr %p
  ret void
}
"""


def _native_lanes() -> int:
    # A processor's name implies features that the feature string need not list, so ask the code generator.
    triple, name, features = TARGET
    machine = binding.Target.from_triple(triple).create_target_machine(cpu=name, features=features)
    assembly = machine.emit_assembly(binding.parse_assembly(_PROBE))
    return 16 if "%zmm" in assembly else 8 if "%ymm" in assembly else 4


X86_LANES = _native_lanes()
"""Floats in the widest register: 16 with AVX-512, 8 with AVX2, and 4 on anything else."""

LANES = X86_LANES
"""The register width that kernels shape their tiles for. Every width is correct on every processor."""
