"""Estimates for ARM: llvm-mca's cycles for each int8 inner loop, beside the bound that its loads and dot products set.

python benchmarks/arm.py neoverse-v1 [--mca llvm-mca-19]

It compiles for that processor on any machine, and runs nothing. The model has no caches, and takes no branch wrongly.
"""

import argparse
import os
import re
import subprocess
import tempfile

from llvmlite import binding

DOTS = re.compile(r"\s*(sdot|smmla)\s")
LOADS = re.compile(r"\s*ld\w+\s")
ITERATIONS = 1000
FLOOR = 0.5


def compile_for(processor, cache):
    """Before Numba is imported."""
    os.environ.update(NUMBA_CPU_NAME=processor, NUMBA_CPU_FEATURES="", NUMBA_CACHE_DIR=cache)
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.get_process_triple = lambda: "aarch64-unknown-linux-gnu"
    from sparseframe.kernels.cache import KernelCache

    KernelCache.load_overload = lambda *_: None  # what comes from there has no assembly


def kernels():
    """Each with its floor, unless its inputs have 16 bits."""
    from sparseframe.kernels.processor import HAS_I8MM
    from sparseframe.layers.convolution.kernels.product import product
    from sparseframe.layers.fused.kernels import tables
    from sparseframe.layers.fused.kernels.matmul import matmul
    from sparseframe.layers.low_precision.kernels import dense_row
    from sparseframe.layers.low_precision.strips.kernels import strips
    from sparseframe_layouts.csr.quads import kernel as quads
    from sparseframe_layouts.nm.octets import kernel as octets

    for form in "shared", "scattered", *["matrix"] * HAS_I8MM:
        for width in tables.WIDEST, tables.WIDTHS[-1]:
            yield f"fused, {form}, {width} tokens", matmul(width, "int8", form), FLOOR
    for layout in "shared", "scattered":
        yield f"convolution, {layout}", product(layout, "int8", True, False, False), FLOOR
    for height in 1, 8:
        yield f"2:4, {height} rows", octets.matmul(height)._compiled, FLOOR
    for height in 4, 16:
        yield f"1x4 blocks, {height} rows", quads.matmul(height, 96)._compiled, FLOOR
    yield "dense, 1 row", dense_row("int8", True)._compiled, FLOOR
    yield "int8 weights, 16-bit inputs", strips("rows", 8, 32, 2)._compiled, None
    yield "int4 weights, 16-bit inputs", strips("strips", 4, 32, 1)._compiled, None


def inner_loop(assembly):
    """Of the runs of instructions whose only branch is to their own start, the one with the most dot products."""
    lines = [line.partition("//")[0].rstrip() for line in assembly.splitlines()]
    starts = {line[:-1]: number for number, line in enumerate(lines) if line.endswith(":")}
    spans = [(starts[line.split()[-1]], end) for end, line in enumerate(lines) if line and line.split()[-1] in starts]
    innermost = [(a, b) for a, b in spans if a < b and not any(a < end < b for _, end in spans)]
    loops = [[line for line in lines[a : b + 1] if re.match(r"\s+[a-z]", line)] for a, b in innermost]
    return max(loops, key=lambda loop: len(list(filter(DOTS.match, loop))))


def analysed(lines, processor, mca):
    """The cycles of one pass, and those that the processor's units alone would need."""
    command = [mca, "-mtriple=aarch64", f"-mcpu={processor}", f"-iterations={ITERATIONS}"]
    report = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=True).stdout
    cycles, units = (float(re.search(rf"{key}: +([\d.]+)", report)[1]) for key in ("Total Cycles", "Block RThroughput"))
    return cycles / ITERATIONS, units


def run(processor, mca):
    from harness import against, print_table

    rows = []
    for name, kernel, floor in kernels():
        loop = inner_loop(kernel._library.get_asm_str())
        cycles, _ = analysed(loop, processor, mca)
        bound = max(analysed(list(filter(kind.match, loop)), processor, mca)[1] for kind in (DOTS, LOADS))
        share = against(bound / cycles, floor) if floor else f"{bound / cycles:.2f}"
        rows.append([name, len(loop), len(list(filter(DOTS.match, loop))), f"{cycles:.1f}", share])
    print_table([processor, "instructions", "dot products", "cycles", "share of the bound"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("processor", help="LLVM's name, such as neoverse-v1, apple-m1 or apple-m2.")
    parser.add_argument("--mca", default="llvm-mca", help="The program, from LLVM 17 or later.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compile_for(arguments.processor, folder)
        run(arguments.processor, arguments.mca)
