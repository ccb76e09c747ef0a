"""Quantized embedding bags: python benchmarks/embeddings.py [FOLDER]

Without FOLDER, it times lookups and measures the memory of packing. With one that holds sst2-dev.tsv, it measures
DistilBERT's accuracy instead.
"""

import copy
import functools
import itertools
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import fx, nn

import sparseframe as sf
from harness import against, print_machine, print_table
from sparseframe.evaluation.timing import median_seconds

ROWS, BAGS, LENGTH, BATCHES = 10**6, 4096, 40, 8
PEERS = {8: "embedding_bag_byte", 4: "embedding_bag_4bit"}


def batches(kind):
    """Skewed indices follow Zipf's law with an exponent of one, over rows in a random order."""
    uniform = torch.rand(BATCHES, BAGS * LENGTH, dtype=torch.float64)
    return (uniform * ROWS).long() if kind == "uniform" else torch.randperm(ROWS)[(ROWS**uniform).long() - 1]


class Model(nn.Module):
    def __init__(self, bags):
        super().__init__()
        self.bags = bags

    def forward(self, indices, offsets):
        return self.bags(indices, offsets)


def speeds(dense, ours, mean, graph, placed, theirs, bits, indices):
    lookup, offsets = getattr(torch.ops.quantized, f"{PEERS[bits]}_rowwise_offsets"), torch.arange(BAGS) * LENGTH
    calls = {
        "ours": ours,
        "mean": mean,
        "graph": graph,
        "float": dense,
        "torch": functools.partial(lookup, theirs),
        "torch on our table": functools.partial(lookup, placed.weight_quantized.rows),
    }
    expected = calls["torch"](indices[0], offsets)
    for call, factor in (ours, 1), (mean, LENGTH), (graph, 1):
        torch.testing.assert_close(factor * call(indices[0], offsets), expected, atol=1e-3, rtol=0)
    coming = itertools.cycle(indices)  # no call finds the rows of the one before in the cache
    seconds = median_seconds(
        {name: lambda call=call: call(next(coming), offsets) for name, call in calls.items()}, 1.5, 15
    )
    ratios = {name: each / seconds["ours"] for name, each in seconds.items()}
    return [
        f"{1e3 * seconds['ours']:.2f}",
        against(ratios["torch"], 1.0),
        against(ratios["torch"] / ratios["graph"], 1.0),
        f"{ratios['torch on our table']:.2f}",
        against(ratios["float"], 1.2),
        against(ratios["mean"], 1.1, at_most=True),
    ]


def lookups():
    table = []
    for width in 64, 128:
        dense = nn.EmbeddingBag(ROWS, width, mode="sum")
        for bits in PEERS:
            # Contenders that shared a table would fill the cache for each other.
            ours, mean, placed = (sf.quantize(copy.deepcopy(dense), bits=bits).model for _ in range(3))
            theirs = getattr(torch.ops.quantized, f"{PEERS[bits]}_prepack")(dense.weight)
            assert torch.equal(ours.weight_quantized.rows, theirs)
            mean.mode = "mean"
            graph = sf.quantize(fx.symbolic_trace(Model(dense)), bits=bits).model
            for kind, threads in itertools.product(("uniform", "skewed"), (1, 2)):
                torch.set_num_threads(threads)
                cells = speeds(dense, ours, mean, graph, placed, theirs, bits, batches(kind))
                table.append([width, bits, kind, threads, *cells])
    header = ["width", "bits", "indices", "threads", "ms", "over torch's", "as a graph", "on our table", "over float"]
    print_table([*header, "time of mean"], table)


def packing(bits, search):
    """The rise of the peak of memory, after a small table has loaded the code. It needs Linux."""

    def peak():
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])

    sf.quantize(nn.EmbeddingBag(10, 64), bits=bits, options={"search": search})
    dense = nn.EmbeddingBag(ROWS, 64)
    before, start = peak(), time.perf_counter()
    report = sf.quantize(dense, bits=bits, options={"search": search})
    extra = 100 * (peak() - before - report.bytes_after) / (report.bytes_before + report.bytes_after)
    print(
        f"{bits} bits{', searched' * search}: {time.perf_counter() - start:.1f} s, error {report.layers[0].error:.2%}, "
        f"{against(extra, 10, at_most=True)}% extra memory"
    )


def accuracy(folder):
    from transformers import AutoModelForSequenceClassification

    from quality import DISTILBERT, predictions, sentences

    (dev, labels), dense = (
        sentences(folder / "sst2-dev.tsv"),
        AutoModelForSequenceClassification.from_pretrained(DISTILBERT),
    )
    before = 100 * float((predictions(dense, dev) == labels).float().mean())
    for bits in 8, 4:
        report = sf.quantize(copy.deepcopy(dense), bits=bits, options={"search": bits < 8})
        after = 100 * float((predictions(report.model, dev) == labels).float().mean())
        moved = against(abs(after - before), 0.3, at_most=True) if bits == 8 else f"{abs(after - before):.2f}"
        print(f"{bits} bits: {before:.2f} to {after:.2f}, moved by {moved}; {report.bytes_after / 1e6:.0f} MB")


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    if sys.argv[1:2] == ["--pack"]:
        packing(int(sys.argv[2]), sys.argv[3] == "True")
    elif sys.argv[1:]:
        accuracy(Path(sys.argv[1]))
    else:
        print_machine()
        lookups()
        for case in (8, False), (4, False), (4, True):  # each in a process of its own, for the peak of memory
            subprocess.run([sys.executable, __file__, "--pack", *map(str, case)], check=True)
