"""What the benchmarks share: the machine's description, pruned layers and their rivals, and tables."""

import platform
import statistics
import warnings
from pathlib import Path

import numba
import torch
from torch import nn

import sparseframe as sf
from sparseframe.kernels.processor import TARGET, X86_LANES
from sparseframe.pipeline.timing import OneDnnLinear, median_seconds

SHAPES = [(768, 768), (3072, 768), (768, 3072)]
PATTERNS = ["2:4", "75%", "90%", "95%"]

warnings.filterwarnings("ignore", message="Sparse (CSR tensor support|invariant checks)")


def print_machine():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next(
        (line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.processor()
    )
    print(f"{name} ({TARGET[1]}, {32 * X86_LANES}-bit vectors), torch {torch.__version__}, Numba {numba.__version__}\n")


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


def speedups(dense_layers, rivals, rows, budget, repeats=1):
    """Each rival's speed over the faster of nn.Linear and prepacked oneDNN. A turn calls every layer in a list."""
    x = torch.randn(rows, dense_layers[0].in_features)
    contenders = {"linear": dense_layers, "onednn": [OneDnnLinear(layer, rows) for layer in dense_layers], **rivals}
    expected = dense_layers[0](x)

    def turn(layers):
        for layer in layers:
            layer(x)

    with torch.no_grad():
        for layers in contenders.values():
            torch.testing.assert_close(layers[0](x), expected, atol=1e-4, rtol=1e-4)
        seconds = median_seconds({name: lambda ls=ls * repeats: turn(ls) for name, ls in contenders.items()}, budget, 9)
    each = {name: seconds[name] / len(layers) for name, layers in contenders.items()}
    return {name: min(each["linear"], each["onednn"]) / each[name] for name in rivals}
