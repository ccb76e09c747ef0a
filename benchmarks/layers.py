"""One layer's speed over the fastest dense way that torch has at the same precision. Floors are in brackets."""

import argparse

import torch
from torch import nn

import sparseframe as sf
from harness import (
    SHAPES,
    TorchCsrLinear,
    against,
    check,
    compressed,
    dense_baselines,
    geometric_mean,
    print_machine,
    print_table,
    pruned_linear,
    seconds_per_call,
)
from sparseframe.model.reports import memory_bytes

BOTH = {"weights": "int8", "activations": "int8"}
CASES = {  # the rows, the arguments of compress, and each pattern's floor
    "float32-512": (512, {}, {"2:4": 1.35, "75%": 2.4, "90%": 5, "95%": 8}),
    "float32-32": (32, {}, {"2:4": 1.2, "75%": 1.8, "90%": 3, "95%": 4.5}),
    "float32-8": (8, {}, {"2:4": 1.2, "75%": 1.8, "90%": 3, "95%": 4.5}),
    "float32-1": (1, {}, {"2:4": 1.7, "75%": 2.5, "90%": 4, "95%": 6}),
    "bfloat16-1": (1, {"weights": "bfloat16"}, {"2:4": 1.5, "75%": 2.3, "90%": 3.5}),
    "int8-1": (1, {"weights": "int8"}, {"2:4": 1.3, "75%": 1.8, "90%": 2.8}),
    "int8-inputs-512": (512, BOTH, {"2:4": 1.1, "75% 1x4": 1.8, "90% 1x4": 3, "90%": 1.6}),
}


def measure(shape, rows, settings, patterns, total, budget):
    """For each pattern: the kernel, the limit, and the speed at one and two threads."""
    weights, x = settings.get("weights", "float32"), torch.randn(rows, shape[1])
    baselines, ours, results = dense_baselines(pruned_linear(shape, 0.0), weights, rows, total), {}, {}
    for pattern in patterns:
        dense = pruned_linear(shape, pattern)
        layout = {} if settings else {"layout": "nm" if ":" in pattern else "csr"}
        layers = compressed(dense, rows, total, **settings, **layout)
        check(layers[0], dense, x, 0.02 if settings else 1e-5)
        by_bytes = dense.weight.numel() * getattr(torch, weights).itemsize / memory_bytes(layers[0])
        limit = by_bytes if rows == 1 else 1 / sf.calculate_density(dense.weight)
        ours[pattern], results[pattern] = (layers, torch.float32), [layers[0].layout, limit]
    for threads in 1, 2:
        torch.set_num_threads(threads)
        seconds = seconds_per_call(baselines | ours, x, budget)
        for pattern in patterns:
            results[pattern].append(min(map(seconds.get, baselines)) / seconds[pattern])
    return results


def torch_csr(rows):
    """torch's own sparse matmul, on one thread and one shape, since it is slow."""
    torch.set_num_threads(1)
    x, baselines = torch.randn(rows, 768), dense_baselines(pruned_linear(SHAPES[0], 0.0), "float32", rows)
    theirs = {p: ([TorchCsrLinear(pruned_linear(SHAPES[0], p))], torch.float32) for p in CASES["float32-512"][2]}
    seconds = seconds_per_call(baselines | theirs, x, 1)
    return ", ".join(f"{min(map(seconds.get, baselines)) / seconds[p]:.2f} at {p}" for p in theirs)


def overheads():
    """The microseconds that a call of a tiny layer takes, beyond those of nn.Linear."""
    torch.set_num_threads(1)
    dense, kinds = pruned_linear((16, 16), "2:4"), {"float32": {}, "int8": {"weights": "int8"}, "int8 inputs": BOTH}
    layers = {
        f"{kind}, {layout}": compressed(dense, 1, layout=layout, **kinds[kind])
        for kind in kinds
        for layout in ("nm", "csr")
    }
    contenders = {name: (each, torch.float32) for name, each in (layers | {"": [nn.Linear(16, 16)]}).items()}
    seconds = seconds_per_call(contenders, torch.randn(1, 16), 1, repeats=100)
    return [[name, against(1e6 * (seconds[name] - seconds[""]), 10, at_most=True)] for name in layers]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}")
    parser.add_argument(
        "--beyond-mb", type=int, default=128, help="weights that each contender cycles through at 1 row"
    )
    parser.add_argument("--seconds", type=float, default=2.5, help="for each shape and thread count")
    arguments, table = parser.parse_args(), []
    torch.manual_seed(0)
    print_machine()
    for name in arguments.cases or CASES:
        rows, settings, floors = CASES[name]
        total = arguments.beyond_mb * 2**20 * (rows == 1)
        results = [measure(shape, rows, settings, floors, total, arguments.seconds) for shape in SHAPES]
        for pattern, floor in floors.items():
            kernels, *figures = zip(*(result[pattern] for result in results), strict=True)
            limit, *speeds = map(geometric_mean, figures)
            table.append(
                [name, pattern, "/".join(sorted(set(kernels))), f"{limit:.1f}", *(against(s, floor) for s in speeds)]
            )
    print_table(["", "pattern", "kernel", "limit", "1 thread", "2 threads"], table)
    if not arguments.cases:
        print(f"torch's CSR at 512 rows: {torch_csr(512)}\n")
        print_table(["16 x 16", "microseconds more than nn.Linear"], overheads())


if __name__ == "__main__":
    main()
