"""Masks and checkers on 4096 x 4096 float32, through the public calls, beside torch, and Paddle if installed."""

import itertools
import subprocess
import sys
import time
import warnings
from pathlib import Path

import torch

import sparseframe as sf
from harness import against, print_machine, print_table
from sparseframe.evaluation.timing import median_seconds

SIZE = 4096
PADDLE_SIZE = 1024  # Paddle loops in Python, and the whole size would take it minutes
ROWS = [row for row in itertools.product([0.0, 1.0], repeat=4) if sum(row) == 2]
PATTERNS = torch.tensor(
    [rows for rows in itertools.product(ROWS, repeat=4) if set(map(sum, zip(*rows, strict=True))) == {2}]
).flatten(1)

# The first call compiles; the peak is then reset, which Linux alone can do.
MEMORY = """
import re, sys, torch, sparseframe as sf
def status(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
torch.set_num_threads(1)
weight, call = torch.randn(4096, 4096), getattr(sf, sys.argv[1])
call(weight[:64], *sys.argv[2:])
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
call(weight, *sys.argv[2:])
print((status("VmHWM") - before) / weight.nbytes)
"""


def topk_and_scatter(weight):
    groups = weight.abs().view(-1, 4)
    best = groups.topk(2, dim=1, sorted=False).indices
    return torch.zeros_like(groups, dtype=torch.bool).scatter_(1, best, True).view_as(weight)


def matmul_with_patterns(weight):
    blocks = weight.abs().view(SIZE // 4, 4, SIZE // 4, 4).transpose(1, 2).reshape(-1, 16)
    best = PATTERNS.bool()[(blocks @ PATTERNS.T).argmax(1)]
    return best.view(SIZE // 4, SIZE // 4, 4, 4).transpose(1, 2).reshape(SIZE, SIZE)


def extra_memory(*arguments):
    if not Path("/proc/self/clear_refs").exists():
        return "not measured"
    share = subprocess.run(
        [sys.executable, "-c", MEMORY, *arguments], capture_output=True, text=True, check=True
    ).stdout
    return against(float(share), 2, at_most=True)


def on_threads(count, call):
    def run():
        torch.set_num_threads(count)
        return call()

    return run


def two_of_four(weight):
    def kept_sum(mask):
        return float((weight.abs() * mask).sum(dtype=torch.float64))

    pruned = weight * sf.create_mask(weight, "2:4", "2d_best")
    calls = {name: lambda name=name: sf.create_mask(weight, "2:4", name) for name in ("1d", "2d_greedy", "2d_best")}
    calls |= {f"checker {name}": lambda name=name: sf.check_sparsity(pruned, "2:4", name) for name in ("1d", "2d")}
    baselines = {"1d": lambda: topk_and_scatter(weight), "2d_best": lambda: matmul_with_patterns(weight)}
    for name, baseline in baselines.items():  # theirs differ at ties, and where float32 rounds a sum
        assert 0 <= kept_sum(calls[name]()) - kept_sum(baseline()) < 1e-3
    assert calls["checker 1d"]() and calls["checker 2d"]() and sf.check_sparsity(calls["2d_greedy"](), "2:4", "2d")

    ours = median_seconds({(name, n): on_threads(n, call) for name, call in calls.items() for n in (1, 2)}, 15, 9)
    turns = {
        (name, who): on_threads(1, side[name]) for name in baselines for who, side in enumerate([calls, baselines])
    }
    beside = median_seconds(turns, 15, 7)
    floors = {
        "1d": f"{against(beside['1d', 1] / beside['1d', 0], 25)} times the speed of topk and scatter",
        "2d_greedy": f"{against(ours['2d_greedy', 1] / ours['2d_best', 1], 2, at_most=True)} times the time of 2d_best",
        "2d_best": f"{against(beside['2d_best', 1] / beside['2d_best', 0], 12)} times the speed of the 90 patterns",
    }
    table = []
    for name in calls:
        one, two, function = ours[name, 1], ours[name, 2], "check_sparsity" if "checker" in name else "create_mask"
        floor = floors.get(name) or f"{against(one / ours['1d', 1], 2, at_most=True)} times the time of 1d"
        scaling = against(one / two, 1.6) if name.startswith("2d") else f"{one / two:.2f}"
        table.append([name, f"{one * 1e3:.1f}", floor, scaling, extra_memory(function, "2:4", name.split()[-1])])
    print_table(["2:4", "ms, 1 thread", "against", "gain from 2 threads", "extra memory, in weights"], table)


def larger_groups(weight):
    table = []
    for pattern in "4:8", "8:16", "16:32":
        names = "1d", "2d_greedy", "2d_best"
        calls = {
            (a, n): on_threads(n, lambda a=a, p=pattern: sf.create_mask(weight, p, a)) for a in names for n in (1, 2)
        }
        seconds = median_seconds(calls, 0, 3)
        best = against(seconds["2d_best", 1], 10, at_most=True) if pattern == "8:16" else f"{seconds['2d_best', 1]:.2f}"
        gains = [against(seconds[name, 1] / seconds[name, 2], 1.6) for name in names[1:]]
        times = f"{seconds['1d', 1]:.2f}", f"{seconds['2d_greedy', 1]:.2f}", best
        table.append([pattern, *times, " / ".join(gains), extra_memory("create_mask", pattern, "2d_best")])
    print_table(["seconds, 1 thread", *names, "gain from 2 threads: greedy / best", "extra memory of 2d_best"], table)


def beside_paddle(weight):
    try:
        with warnings.catch_warnings(action="ignore"):
            from paddle.incubate.asp import utils as theirs
    except ImportError:
        print("Paddle is not installed.")
        return
    torch.set_num_threads(1)
    matrix, table = weight[:PADDLE_SIZE, :PADDLE_SIZE].abs().numpy(), []  # Paddle's best ranks signed values
    pruned = matrix * sf.asp.get_mask_2d_best(matrix, 2, 4)
    for name in "get_mask_1d", "get_mask_2d_greedy", "get_mask_2d_best", "check_mask_1d", "check_mask_2d":
        given = pruned if name.startswith("check") else matrix
        start, expected = time.perf_counter(), getattr(theirs, name)(given, 2, 4)
        seconds = time.perf_counter() - start
        ours = getattr(sf.asp, name)
        assert torch.tensor(ours(given, 2, 4) == expected).float().mean() > 0.9999  # all but ties
        mine = median_seconds({name: lambda ours=ours, given=given: ours(given, 2, 4)}, 1, 5)[name]
        table.append([name, f"{seconds * 1e3:.0f}", f"{mine * 1e3:.1f}"])
    print_table([f"ms, {PADDLE_SIZE} x {PADDLE_SIZE} at 2:4", "Paddle", "sparseframe.asp"], table)


def main():
    torch.manual_seed(0)
    print_machine()
    weight = torch.randn(SIZE, SIZE)
    two_of_four(weight)
    larger_groups(weight)
    beside_paddle(weight)


if __name__ == "__main__":
    main()
