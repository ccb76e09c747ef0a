"""Training through a sparse weight: speed over the fastest dense float32, memory, and to_dense beside torch's."""

import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import sparseframe as sf
from harness import PATTERNS, SHAPES, against, geometric_mean, print_machine, print_table, pruned_linear
from sparseframe.evaluation.timing import median_seconds

ROWS = 512
FLOORS = [1.0, 1.7, 3.2, 5]
LAYOUTS = {"coo": None, "csr": None, "csc": None, "bsr": (4, 4), "bsc": (4, 4)}

# A small layer first compiles the kernels and loads the optimizer; the peak is then reset, which Linux alone can do.
HUGE = """
import re, sys, torch, sparseframe as sf
def status(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
def step(size, entries):
    weight = torch.sparse_coo_tensor(torch.randint(size, (2, entries)), torch.randn(entries), (size, size))
    layer = sf.SparseLinear.from_sparse(weight, torch.zeros(size), sys.argv[1])
    optimizer = torch.optim.AdamW(layer.parameters())
    layer(torch.randn(32, size, requires_grad=True)).square().mean().backward()
    optimizer.step()
step(64, 100)
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
step(50_000, 1_000_000)
print((status("VmHWM") - before) / 1e6)
"""


def both_passes(function, x, grad, *parameters):
    return lambda: ((y := function(x)), *torch.autograd.grad(y, (x, *parameters), grad))


def three_onednn_matmuls(dense, x, grad):
    """Outside autograd, with the weight reordered in each call, since training changes it."""
    matmul, weight = torch.ops.mkldnn._linear_pointwise, dense.weight

    @torch.no_grad()
    def call():
        y, of_x = matmul(x, weight, dense.bias, "none", [], ""), matmul(grad, weight.T, None, "none", [], "")
        return y, of_x, grad.sum(0), matmul(grad.T, x.T, None, "none", [], "")

    return call


def speedups(shape, pattern, contenders, budget):
    """Each contender's speed over the faster dense way. A contender makes its call from the dense layer."""
    dense = pruned_linear(shape, pattern).requires_grad_()
    x, grad = torch.randn(ROWS, shape[1], requires_grad=True), torch.randn(ROWS, shape[0])
    calls = {
        "linear": both_passes(dense, x, grad, dense.bias, dense.weight),
        "onednn": three_onednn_matmuls(dense, x, grad),
    }
    calls |= {name: make(dense, x, grad) for name, make in contenders.items()}
    expected = calls["linear"]()
    for call in calls.values():
        *found, of_weight = call()
        torch.testing.assert_close(found, list(expected[:3]), atol=1e-3, rtol=1e-3)
        kept = of_weight.double().sum() if of_weight.dim() == 1 else (of_weight.to_dense() * dense.weight.bool()).sum()
        torch.testing.assert_close(
            kept.item(), (expected[3] * dense.weight.bool()).double().sum().item(), atol=1, rtol=0
        )
    seconds = median_seconds(calls, budget, 3)
    return {name: min(seconds["linear"], seconds["onednn"]) / seconds[name] for name in contenders}


def layer_in(layout):
    def make(dense, x, grad):
        layer = sf.SparseLinear.from_dense(dense, layout)
        return both_passes(layer, x, grad, layer.bias, layer.values)

    return make


def tensor_in(function, layout):
    def make(dense, x, grad):
        options = {"layout": getattr(torch, f"sparse_{layout}"), "blocksize": LAYOUTS[layout]}
        weight = dense.weight.detach().to_sparse(**options).requires_grad_()
        return both_passes(lambda x: function(x, weight, dense.bias), x, grad, dense.bias, weight)

    return make


def means(pattern, contenders, budget):
    results = [speedups(shape, pattern, contenders, budget) for shape in SHAPES]
    return [geometric_mean(result[name] for result in results) for name in contenders]


def speed():
    table, ours = [], {"layer": layer_in(None), "function": tensor_in(sf.linear, "csr")}
    for threads in 1, 2:
        torch.set_num_threads(threads)
        layer, function = zip(*(means(pattern, ours, 2) for pattern in PATTERNS), strict=True)
        theirs = [means(pattern, {"torch": tensor_in(nn.functional.linear, "csr")}, 0)[0] for pattern in PATTERNS]
        table.append([threads, "SparseLinear", *map(against, layer, FLOORS)])
        table.append(["", "sf.linear, CSR", *map(against, function, FLOORS)])
        table.append(["", "torch, CSR", *(f"{ratio:.2f}" for ratio in theirs)])
    print_table(["threads", "", *PATTERNS], table)


def blocks():
    torch.set_num_threads(1)
    contenders = {name: tensor_in(sf.linear, name) for name in LAYOUTS} | {"layer": layer_in("csr")}
    table = [
        [p, *(f"{ratio:.2f}" for ratio in means(p, contenders, 2))] for p in ("75% in 4x4 blocks", "90% in 4x4 blocks")
    ]
    print_table(["1 thread", *(f"sf.linear, {name.upper()}" for name in LAYOUTS), "SparseLinear, csr"], table)


def memory():
    def training_bytes(layer):
        optimizer = torch.optim.AdamW(layer.parameters())
        layer(torch.randn(8, layer.in_features, requires_grad=True)).sum().backward()
        optimizer.step()
        state = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
        return sum(t.nbytes for t in (*layer.state_dict().values(), *(p.grad for p in layer.parameters()), *state))

    dense = pruned_linear((3072, 768), 0.9).requires_grad_()
    share = 100 * training_bytes(sf.SparseLinear.from_dense(dense)) / training_bytes(dense)
    table = [["weight, gradient and AdamW state at 90%, % of dense", against(share, 15, at_most=True)]]
    for layout in ("csr", "coo") if Path("/proc/self/clear_refs").exists() else ():
        peak = subprocess.run([sys.executable, "-c", HUGE, layout], capture_output=True, text=True, check=True).stdout
        table.append([f"MB to build and train 50,000 x 50,000 in {layout}", against(float(peak), 300, at_most=True)])
    print_table(["memory", ""], table)


def to_dense():
    torch.set_num_threads(1)
    table = []
    for size, pattern in (2048, "90% 4x4"), (2048, "99.9% 4x4"), (64, "90% 4x4"):
        matrix, grad, row = pruned_linear((size, size), pattern).weight, torch.randn(size, size), []
        for layout, block in LAYOUTS.items():
            sparse = matrix.to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=block).requires_grad_()
            ways = {"ours": sf.to_dense, "torch": torch.Tensor.to_dense}
            calls = {name: lambda f=f, s=sparse, g=grad: torch.autograd.grad(f(s), s, g)[0] for name, f in ways.items()}
            assert torch.equal(calls["ours"]().to_dense(), calls["torch"]().to_dense())
            seconds = median_seconds(calls, 0.5)
            row.append(against(seconds["torch"] / seconds["ours"], 1))
        table.append([f"{size} x {size}, {pattern.split()[0]}", *row])
    print_table(["to_dense and back, speed over torch's", *map(str.upper, LAYOUTS)], table)


if __name__ == "__main__":
    torch.manual_seed(0)
    print_machine()
    for part in speed, blocks, memory, to_dense:
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
