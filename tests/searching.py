"""A model to search on, and a stand-in for timing."""

import torch
from torch import nn

from sparseframe.model.compressed import CompressedLayer


def network():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(32, 96), nn.GELU(), nn.Linear(96, 3)).eval()


def counted_seconds(judge, calls):
    """A microsecond for each weight that is not zero, and half of that in a compressed layer."""

    def seconds(call):
        call()
        layers = (
            [m for m in call.args[0].modules() if isinstance(m, nn.Linear | nn.Conv2d | CompressedLayer)]
            if hasattr(call, "args")
            else []
        )
        return 1e-6 * (100 + sum(int(m.weight.count_nonzero()) / (1 + isinstance(m, CompressedLayer)) for m in layers))

    return {name: seconds(call) for name, call in calls.items()}


CLOCKS = {
    "sparseframe.pipeline.search.judge.Judge.seconds": counted_seconds,
    "sparseframe.evaluation.measurement._TIMING_SECONDS": 0,
    "sparseframe.pipeline.search.workshop._MOST_STEPS": 32,
    "sparseframe.pipeline.search.search._MOST_BATCHES": 50,
    "sparseframe.pipeline.search.search._LEAST_FOR_ONNX": 10**9,
    "sparseframe.pipeline.search.script._SHARES": (0.45, 0.15),
    "sparseframe.pipeline.search.script._SPEED_SHARES": (0.6, 0.35),
}
