"""One layer's speed over the fastest dense float32, beside torch's own CSR. Floors are in brackets."""

import argparse
import copy

import torch

import sparseframe as sf
from harness import (
    PATTERNS,
    SHAPES,
    TorchCsrLinear,
    against,
    geometric_mean,
    print_machine,
    print_table,
    pruned_linear,
    speedups,
)

FLOORS = {512: [1.15, 1.9, 3.6, 6], 1: [1.7, 2.5, 4, 6]}
BUDGETS = {"sparseframe": 2.5, "torch CSR": 0.3}  # seconds


def copies(layer, size, total):
    """Enough separate copies of a layer of `size` bytes to fill `total` bytes."""
    return [layer, *(copy.deepcopy(layer) for _ in range(total // size))]


def measure(shape, pattern, rows, total):
    dense = pruned_linear(shape, pattern)
    sparse, stored = sf.SparseLinear.from_dense(dense), int(dense.weight.count_nonzero())
    rivals = {
        "sparseframe": copies(sparse, 4 * stored, total),
        "torch CSR": [TorchCsrLinear(dense) for _ in range(1 + total // (12 * stored))],
    }
    baseline = copies(dense, dense.weight.nbytes, total)
    # Each takes turns with the dense layers on its own: torch's CSR is slow enough to leave time for few rounds.
    return {name: speedups(baseline, {name: rivals[name]}, rows, budget)[name] for name, budget in BUDGETS.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--beyond-mb", type=int, default=256, help="weights to cycle through at one row, for each rival"
    )
    beyond = parser.parse_args().beyond_mb * 2**20
    torch.manual_seed(0)
    print_machine()
    table = []
    for rows, label, total in (512, "512 rows", 0), (1, "1 row, beyond the cache", beyond):
        for threads in 1, 2:
            torch.set_num_threads(threads)
            results = [[measure(shape, pattern, rows, total) for shape in SHAPES] for pattern in PATTERNS]
            ours, theirs = ([geometric_mean(r[name] for r in cell) for cell in results] for name in results[0][0])
            table.append([label, threads, "sparseframe", *map(against, ours, FLOORS[rows])])
            table.append(["", "", "torch CSR", *(f"{ratio:.2f}" for ratio in theirs)])
    print_table(["", "threads", "", *PATTERNS], table)


if __name__ == "__main__":
    main()
