"""One kernel body on three processors, chosen through Numba's settings in a new process each."""

import platform
import textwrap

import pytest
from llvmlite import binding

from sparseframe.kernels import LANES
from support import run, run_script

pytestmark = pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="the targets are x86")
HOST = binding.get_host_cpu_features()

PRODUCTS = """
import sys, torch
from sparseframe.kernels import processor
import sparseframe as sf
from sparseframe_quantization import rows as row_format
from support import assert_linear, pruned_linear
from layers.test_column_linear import pair
from layers import test_low_precision_kernels as low_precision
from layers import test_strips as strips
from layers.convolution import test_convolution_regions as convolutions
from layers.fused import test_fused_kernels as fused
from layers.fused import test_fused_decoder as decoder
from model import test_dense_matmul as dense_matmul

cases = [("csr", 0.8, [1, 4, 150]), ("nm", "2:4", [1, 5, 150]), ("nm", "8:16", [2])]
for layout, pattern, row_counts in cases:
    dense = pruned_linear(150, 403, pattern)
    layer = sf.SparseLinear.from_dense(dense, layout)
    for rows in row_counts:
        assert_linear(layer, dense, torch.randn(rows, 403))
for layout, pattern in ("csr", 0.8), ("bsr", "50% 4x2"):
    dense, x = pruned_linear(72, 90, pattern), torch.randn(150, 90, requires_grad=True)
    layer = sf.SparseLinear.from_dense(dense, layout)
    found = torch.autograd.grad(layer(x).square().sum(), (x, layer.values))
    expected = torch.autograd.grad(dense(x).square().sum(), (x, dense.weight))
    layer.values.data = found[1]
    masked = expected[1] * dense.weight.bool()
    torch.testing.assert_close((found[0], layer.weight + 0), (expected[0], masked), atol=1e-3, rtol=1e-4)
hooked, model = pair(131, 403)
for x in torch.randn(14, 131).split([1, 13]):
    with torch.no_grad():
        torch.testing.assert_close(model(x), hooked(x))
for bits, width, mode in (8, 19, "max"), (4, 301, "mean"):
    table = (torch.randn(9, width) - 1) * 10.0 ** -torch.arange(9.0)[:, None]  # down to float16's subnormal numbers
    layer = sf.quantize(torch.nn.EmbeddingBag.from_pretrained(table, mode=mode), bits=bits).model
    expected = row_format.unpack(layer.weight_quantized.rows, width, bits)
    torch.testing.assert_close(layer(torch.arange(9)[:, None]), expected, atol=0, rtol=1e-3)
for kernel, pattern, rows in ("quads", 0.8, 32), ("octets", "2:4", 8), ("windows", 0.8, 1), ("dense", 0.1, 3):
    low_precision.assert_right(pruned_linear(150, 403, pattern), kernel, low_precision.BOTH, [rows])
low_precision.assert_no_saturation("quads", 4096, 32)
low_precision.assert_no_saturation("octets", 4096, 8)
for pattern in None, "2:4", "90% in 1x4 blocks":
    fused.assert_exact_matmul(fused.random_codes(36, 1000, pattern), [3, 43])
fused.assert_right_stack(1, **fused.INT8)
low_precision.assert_right(pruned_linear(150, 320, 0.1), "dense", low_precision.BOTH, [1])
dense, model, _ = decoder.pair(decoder.built("qwen3"))
decoder.assert_same_generation(model, dense, decoder.prompts(7))
for kernel, rows in ("strips", 9), ("picked", 1), ("columns", 1):
    strips.assert_right(kernel, strips.INT4, (150, 403), [rows])
dense_matmul.assert_right(0)
convolutions.assert_int8_resnet()
weight = torch.randn(256, 256).mul(4).round()
for pattern, algorithm in ("2:4", "1d"), ("8:16", "1d"), ("2:4", "2d_greedy"), ("2:4", "2d_best"):
    in_torch = torch.cat([sf.create_mask(half, pattern, algorithm) for half in weight.chunk(2)])
    assert torch.equal(sf.create_mask(weight, pattern, algorithm), in_torch)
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
processor.LANES = 16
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
    assert run_script(PRODUCTS, NUMBA_CPU_NAME=processor, NUMBA_CPU_FEATURES="") == str(lanes)


@pytest.mark.skipif(HOST.get("avx512bw", False), reason="the real thing runs here")
def test_the_tiles_of_avx512_are_right_on_narrower_registers():
    assert run_script(SIXTEEN_LANES + PRODUCTS) == "16"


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
