"""The slowest that a compressed layer gets, over the fastest dense float32, at row counts from 1 to 2,048.

The weights stay in the cache, which favours dense. Only layers that `compress` chooses to compress are timed, and the
cases include some near the edge of that choice.
"""

import argparse
import copy

import torch
from torch import nn

import sparseframe as sf
from harness import PATTERNS, SHAPES, against, print_machine, print_table, pruned_linear, speedup

ROWS = [*range(1, 14), 15, 16, 17, 20, 24, 25, 31, 32, 33, 48, 49, 63, 64, 65, 100, 129, 255, 512, 1000, 2048]
EDGE_SHAPES = [(128, 128), (256, 256), (384, 384), (192, 576), (16, 4096), (4096, 32)]
EDGE_PATTERNS = ["1:4", "3:4", "4:8", "8:16", "50%", "70%"]
CASES = [(shape, pattern) for shape in SHAPES + EDGE_SHAPES for pattern in PATTERNS]
CASES += [(shape, pattern) for shape in SHAPES[:2] for pattern in EDGE_PATTERNS]


def sweep(dense, sparse):
    ratios = {}
    for rows in ROWS:
        repeats = 10 if rows * dense.weight.numel() < 10**7 else 1
        ratios[rows] = speedup(dense, sparse, rows, budget=0.15, repeats=repeats)
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all-rows", action="store_true", help="print every ratio, not only the lowest")
    verbose = parser.parse_args().all_rows
    torch.manual_seed(0)
    print_machine()
    table = []
    for shape, pattern in CASES:
        dense = pruned_linear(shape, pattern)
        model = nn.Sequential(copy.deepcopy(dense))
        sf.compress(model)
        cells = ["kept dense", "", ""]
        if isinstance(model[0], sf.SparseLinear):
            cells = [model[0].layout]
            for threads in 1, 2:
                torch.set_num_threads(threads)
                ratios = sweep(dense, model[0])
                worst = min(ratios, key=ratios.get)
                cells.append(f"{against(ratios[worst], 0.9)} at {worst}")
                if verbose:
                    print(
                        shape, pattern, threads, *(f"{rows}:{ratio:.2f}" for rows, ratio in ratios.items()), flush=True
                    )
        table.append([f"{shape[0]} x {shape[1]}", pattern, *cells])
    print_table(["outputs x inputs", "pattern", "layout", "lowest, 1 thread", "lowest, 2 threads"], table)


if __name__ == "__main__":
    main()
