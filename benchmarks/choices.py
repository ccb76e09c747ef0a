"""How good the choice of a low-precision kernel is, with and without probes: python benchmarks/choices.py

A figure is the chosen kernel's time over the fastest one's, as the geometric mean over the usual row counts.
"""

import itertools
import os
from unittest import mock

import torch

import sparseframe as sf
from harness import geometric_mean, print_machine, print_table, pruned_linear, seconds_per_call
from sparseframe.layers.low_precision import choice
from sparseframe.layers.low_precision.linear import low_precision_stand_in

SHAPES = (768, 768), (3072, 768), (1024, 4096)
PATTERNS = "2:4", "70%", "90%", "50% 1x4", "80% 1x4"
PRECISIONS = sf.Precision(weights="int8", activations="int8"), sf.Precision(weights="int8")


def losses(shape, pattern, precision):
    dense = pruned_linear(shape, pattern)
    weight = choice.RoundedWeight.of(dense.weight, precision)
    with mock.patch.dict(os.environ, SPARSEFRAME_PROBES="0"):
        options = choice.options(weight)
    layers = {own.name: ([low_precision_stand_in(dense, weight, own, torch.float32)], torch.float32) for own in options}
    seconds = [seconds_per_call(layers, torch.randn(rows, shape[1]), 0.1) for rows in weight.row_counts()]
    means = {name: geometric_mean(each[name] for each in seconds) for name in layers}
    return [means[chosen.name] / min(means.values()) for chosen in (options[0], choice.options(weight)[0])]


if __name__ == "__main__":
    print_machine()
    table = []
    for precision, pattern in itertools.product(PRECISIONS, PATTERNS):
        found = zip(*(losses(shape, pattern, precision) for shape in SHAPES), strict=True)
        table.append([precision, pattern, *(" / ".join(f"{each:.2f}" for each in own) for own in found)])
    print_table(["precision", "pattern", "by estimates", "with probes"], table)
