"""What the benchmarks share: the machine's description, pruned layers and their baselines, and tables."""

import copy
import functools
import itertools
import platform
import random
import statistics
import time
import warnings
from pathlib import Path

import numba
import torch
from torch import nn

import sparseframe as sf
from sparseframe.evaluation.timing import OneDnnLinear, median_seconds, with_dynamic_int8
from sparseframe.kernels.processor import HAS_VNNI, TARGET, X86_LANES
from sparseframe.model.reports import memory_bytes

SHAPES = [(768, 768), (3072, 768), (768, 3072)]
PATTERNS = ["2:4", "75%", "90%", "95%"]
PROMPT, NEW_TOKENS = 32, 32

warnings.filterwarnings("ignore", message="Sparse (CSR tensor support|invariant checks)")


def print_machine():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next(
        (line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.processor()
    )
    vectors = f"{32 * X86_LANES}-bit vectors, {'with' if HAS_VNNI else 'no'} VNNI"
    print(f"{name} ({TARGET[1]}, {vectors}), torch {torch.__version__}, Numba {numba.__version__}\n")


def print_table(header, rows):
    for cells in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(map(str, cells)), "|")
    print(flush=True)


def against(value, floor, *, at_most=False):
    """A figure with its floor, marked if it misses."""
    missed = value > floor if at_most else value < floor
    return f"{value:.2f} ({'MISSES ' if missed else ''}{floor})"


def geometric_mean(values):
    return statistics.geometric_mean(list(values))


def pruned_linear(shape, pattern):
    layer = nn.Linear(shape[1], shape[0]).requires_grad_(False)
    layer.weight.normal_(std=shape[1] ** -0.5)
    layer.weight.mul_(sf.create_mask(layer.weight, pattern))
    return layer


class TorchCsrLinear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.weight, self.bias = linear.weight.to_sparse_csr(), linear.bias

    def forward(self, x):
        return nn.functional.linear(x, self.weight, self.bias)


class WeightOnlyLinear(nn.Module):
    """torch's matmul with int8 weights, which is fast for bfloat16 inputs."""

    def __init__(self, linear):
        super().__init__()
        scales = linear.weight.abs().amax(1) / 127
        self.codes, self.scales = (linear.weight / scales[:, None]).round().to(torch.int8), scales.bfloat16()
        self.bias = linear.bias.bfloat16()

    def forward(self, x):
        return torch._weight_int8pack_mm(x, self.codes, self.scales).add_(self.bias)


def dense_baselines(dense, weights, rows, total=0):
    """torch's ways at a precision: for each, layers that fill `total` bytes, and the dtype that they take."""
    if weights == "float32":
        makers = {"linear": (copy.deepcopy, torch.float32), "oneDNN": (lambda d: OneDnnLinear(d, rows), torch.float32)}
    elif weights == "bfloat16":
        makers = {"linear": (lambda d: copy.deepcopy(d).bfloat16(), torch.bfloat16)}
        if torch.ops.mkldnn._is_mkldnn_bf16_supported():
            makers["oneDNN"] = (lambda d: OneDnnLinear(copy.deepcopy(d).bfloat16(), rows), torch.bfloat16)
    else:
        makers = {"dynamic": (with_dynamic_int8, torch.float32)}
        makers |= {"weight-only": (WeightOnlyLinear, torch.bfloat16)} if rows == 1 else {}
    count = 1 + total // (dense.weight.numel() * getattr(torch, weights).itemsize)
    return {name: ([make(dense) for _ in range(count)], dtype) for name, (make, dtype) in makers.items()}


def compressed(dense, rows, total=0, **settings):
    """What `compress` makes of a layer, in enough separate copies to fill `total` bytes."""
    model = nn.Sequential(copy.deepcopy(dense))
    sf.compress(model, rows=rows, **settings)
    return [model[0], *(copy.deepcopy(model[0]) for _ in range(total // memory_bytes(model)))]


def seconds_per_call(contenders, x, budget, repeats=1):
    """Each contender is a list of layers and their dtype. A turn calls every layer in the list."""

    def turn(layers, x):
        for layer in layers:
            layer(x)

    calls = {name: functools.partial(turn, ls * repeats, x.to(dtype)) for name, (ls, dtype) in contenders.items()}
    with torch.no_grad():
        seconds = median_seconds(calls, budget, 9)
    return {name: seconds[name] / (len(layers) * repeats) for name, (layers, _) in contenders.items()}


def steady_seconds(calls, rounds=9):
    """The median time of each call when it runs again and again, as in a service. The calls take turns.

    A turn starts with a rest, in which the last one's threads stop spinning, and with a call that fills the cache.
    """
    times = {name: [] for name in calls}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(calls), len(calls)):
            time.sleep(0.02)
            calls[name]()
            deadline = time.perf_counter() + 0.1
            while (start := time.perf_counter()) < deadline:
                calls[name]()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def check(layer, dense, x, tolerance=1e-5):
    """The error, relative to the norm of the dense layer's output."""
    with torch.no_grad():
        assert (layer(x) - dense(x)).norm() <= tolerance * dense(x).norm()


def speedup(dense, sparse, rows, budget, repeats=1):
    """Over the fastest dense float32, with the weights in the cache."""
    x, baselines = torch.randn(rows, dense.in_features), dense_baselines(dense, "float32", rows)
    check(sparse, dense, x)
    seconds = seconds_per_call(baselines | {"ours": ([sparse], torch.float32)}, x, budget, repeats)
    return min(map(seconds.get, baselines)) / seconds["ours"]


def decoder(model, tokens):
    """Each call feeds the next token of the text behind the prompt, and returns its logits."""
    cache, places = model(tokens[:, :PROMPT]).cache, itertools.cycle(range(PROMPT, PROMPT + NEW_TOKENS))

    def decode():
        if (place := next(places)) < cache.get_seq_length():
            cache.crop(-NEW_TOKENS)
        return model(tokens[:, place : place + 1], cache=cache).logits

    return decode
