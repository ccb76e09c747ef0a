"""How prune, save and load grow with the model: ten times the weights, as more layers or as wider ones. Needs Linux."""

import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import sparseframe as sf
from harness import print_machine, print_table

MODELS = {"small": (8, 1024), "deep": (80, 1024), "wide": (8, 3240)}  # layers and width
STAGES, ROUNDS = ("prune", "compress", "save", "load"), 3


def status(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def stage(name, pattern, layers, width, folder):
    """Its seconds, and the peak in MB of all that the process holds for the model, the earlier stages included."""

    def build(device):
        return nn.Sequential(*(nn.Linear(width, width, device=device) for _ in range(layers)))

    before, model = status("VmRSS"), build("meta" if name == "load" else "cpu")
    calls = {
        "prune": lambda: sf.prune(model, pattern),
        "compress": lambda: sf.compress(model, layout="nm" if pattern == "2:4" else "csr"),
        "save": lambda: sf.save(model, folder),
        "load": lambda: sf.load(folder, model),
    }
    figures = []
    for each in ["load"] if name == "load" else STAGES[:3]:
        Path("/proc/self/clear_refs").write_text("5")
        start = time.perf_counter()
        calls[each]()
        figures += [time.perf_counter() - start, status("VmHWM") - before]
    return figures


def measured(pattern, layers, width):
    """Medians over new processes, each of which first warms up on a tiny model."""

    def run(name, folder):
        command = [sys.executable, __file__, name, pattern, str(layers), str(width), folder]
        return list(map(float, subprocess.run(command, capture_output=True, check=True).stdout.split()))

    with tempfile.TemporaryDirectory() as folder:
        rounds = [run("make", folder) + run("load", folder) for _ in range(ROUNDS)]
    return list(map(statistics.median, zip(*rounds, strict=True)))


if __name__ == "__main__" and sys.argv[1:]:
    name, pattern, layers, width, folder = sys.argv[1:]
    torch.manual_seed(0)
    stage(name, pattern, 1, 512, Path(folder, "warm"))
    print(*stage(name, pattern, int(layers), int(width), Path(folder, "model")))
elif __name__ == "__main__":
    print_machine()
    rows = []
    for pattern in "2:4", "90%":
        small, *larger = (measured(pattern, *size) for size in MODELS.values())
        for k, name in enumerate(STAGES):
            ratios = (f"{each[2 * k] / small[2 * k]:.1f} / {each[2 * k + 1] / small[2 * k + 1]:.1f}" for each in larger)
            rows.append([pattern, name, f"{small[2 * k]:.2f} s, {small[2 * k + 1]:.0f} MB", *ratios])
    print_table(["", "", "8 layers of 1024 x 1024", "80 layers: times the time / memory", "3240 wide"], rows)
