"""One kernel body on three processors, chosen through Numba's settings in a new process each."""

import platform
import textwrap

import pytest
from llvmlite import binding

from sparseframe.kernels import LANES
from support import TESTS, run, run_script

pytestmark = pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="the targets are x86")
HOST = binding.get_host_cpu_features()

EVERY_KERNEL = f"""
import pytest
from sparseframe.kernels import processor

assert not pytest.main(["--quiet", "-p", "no:cacheprovider", {str(TESTS / "kernels/every_kernel.py")!r}])
print(processor.LANES)
"""

# Makes the kernels shape their tiles for 16 lanes, whatever the processor has.
SIXTEEN_LANES = """
import importlib.util, sys, sparseframe
spec = importlib.util.spec_from_file_location(
    "sparseframe.kernels.processor", sparseframe.__path__[0] + "/kernels/processor.py"
)
sys.modules[spec.name] = processor = importlib.util.module_from_spec(spec)
spec.loader.exec_module(processor)
processor.LANES, processor.REGISTERS = 16, 32
"""


@pytest.mark.parametrize(
    ("processor", "needs", "lanes"),
    [("generic", [], 4), ("haswell", ["avx2", "fma", "bmi2"], 8), ("skylake-avx512", ["avx512bw", "avx512vl"], 16)],
)
def test_products_and_masks_are_right(processor, needs, lanes):
    if not all(HOST.get(feature) for feature in needs):
        pytest.skip(f"this processor cannot run code for {processor}")
    if lanes == LANES:
        pytest.skip("all other tests run on registers of this width")
    assert run_script(EVERY_KERNEL, NUMBA_CPU_NAME=processor, NUMBA_CPU_FEATURES="").split()[-1] == str(lanes)


@pytest.mark.skipif(HOST.get("avx512bw", False), reason="the real thing runs here")
def test_the_tiles_of_avx512_are_right_on_narrower_registers():
    assert run_script(SIXTEEN_LANES + EVERY_KERNEL).split()[-1] == "16"


def test_avx512_code_uses_its_registers_and_permutes(tmp_path):
    source = """
        from sparseframe_layouts.csr import kernel as csr_kernel
        from sparseframe_layouts.nm import kernel as nm_kernel, packing

        for kernel, instruction in [
            (csr_kernel.matmul(64, "float32", 192), "vfmadd"),
            (nm_kernel.matmul(packing.Geometry(2, 4), 128, "float32", False), "vfmadd"),
            (nm_kernel.matmul(packing.Geometry(2, 4), 1, "float32", False), "vpermilps"),
        ]:
            lines = kernel._compiled._library.get_asm_str().splitlines()
            print(any(instruction in line and "%zmm" in line for line in lines))
    """
    settings = {"NUMBA_CPU_NAME": "skylake-avx512", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert run_script(source, **settings).split() == ["True"] * 3


@pytest.mark.parametrize(("processor", "register"), [("cascadelake", "%zmm"), ("alderlake", "%ymm")])
def test_vnni_is_found_and_takes_the_unsigned_bytes_first(tmp_path, processor, register):
    """The code is compiled and not run. The generic target runs the same kernels on a model of the instruction."""
    source = """
        from sparseframe.kernels import CODE_BIAS, LANES, Floats, Kernel, Words
        from sparseframe.kernels import dot_codes, integer_zeros, load, store, widen
        from sparseframe_layouts.nm.octets import kernel as octet_kernel

        def dot(task: int, scratch: Floats, inputs: Words, weights: Words):
            sums = dot_codes(integer_zeros(LANES), load(inputs, 0, LANES), load(weights, 0, LANES))
            store(scratch, 0, widen(sums))

        print(CODE_BIAS)
        for kernel in Kernel(dot), octet_kernel.matmul(1):
            print(next(line for line in kernel._compiled._library.get_asm_str().splitlines() if "vpdpbusd" in line))
    """
    (script := tmp_path / "script.py").write_text(textwrap.dedent(source))
    result = run(script, NUMBA_CPU_NAME=processor, NUMBA_CPU_FEATURES="", NUMBA_CACHE_DIR=str(tmp_path))
    assert result.returncode == 0, result.stderr
    bias, dot, octets = result.stdout.strip().splitlines()
    assert bias == "128"
    assert register in dot and register in octets
    # Only the signed operand can be in memory. Numba puts two arguments first, so the weights' address is the sixth.
    assert "(%r9)" in dot
