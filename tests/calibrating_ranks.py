"""Run by torchrun on two processes. Each compares the work that they share with the same work done alone."""

import copy
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed

import sparseframe as sf
import tiny_models
from sparseframe.recovery import journal
from support import mlp, plugin, snapshot
from test_recover import distance

distributed.init_process_group("gloo")
RANK, seen = distributed.get_rank(), []


def spy(weight, statistics, pattern, select):
    seen.append((round(float(weight.sum()), 3), statistics.samples, statistics.hessian))
    return weight, select(weight.abs(), pattern)


def assert_ranks_agree(model):
    distributed.all_gather_object(both := [None, None], snapshot(model, ids=False)[1])
    assert both[0] == both[1]


sf.default_registry().register(plugin(pruners=[sf.Pruner(name="spy", summary="", target=spy)]), "spy")
torch.manual_seed(0)
dense = tiny_models.llama()
data = tiny_models.batches(dense, 5, 32, 16)

sf.prune(copy.deepcopy(dense), "2:4", "spy", data, distributed=False)
alone = {key: rest for key, *rest in seen}
for given in data, data[RANK::2], data[:1] * (1 - RANK) + data[1:] * RANK:
    seen.clear()
    sf.prune(model := copy.deepcopy(dense), "2:4", "spy", given)
    assert 4 <= len(seen) <= 10 < len(alone) == 14, "each rank solves about half of the layers"
    torch.testing.assert_close([rest for _, *rest in seen], [alone[key] for key, *_ in seen], atol=1e-5, rtol=1e-4)
    assert_ranks_agree(model)

if RANK:
    journal._write = None  # only rank 0 writes
distances = []
for shared in False, True:
    sf.prune(model := copy.deepcopy(dense), 0.6, "admm", data, scope="sensitivity", distributed=shared)
    distances.append(distance(model, dense, data))
    folder = Path(sys.argv[1]) if shared else None
    report = sf.recover(model, dense, data, steps=40, reconstruction=0.5, distributed=shared, folder=folder)
    distances.append(distance(model, dense, data))
assert_ranks_agree(model)
assert distances[2] == pytest.approx(distances[0], rel=0.1) and distances[3] < min(distances[2], 1.05 * distances[1])

sf.recover(model, dense, data[:1], minutes=0.03)  # one rank has no batch, and the clocks differ
assert_ranks_agree(model)

model = mlp()
with pytest.raises(sf.ConfigError, match=r"fails on a batch of shape \[2, 7\]"):
    sf.prune(model, "2:4", "wanda", [torch.ones(2, 24), torch.ones(2, 7)])
model[0].weight.data += RANK
with pytest.raises(sf.ConfigError, match="different weights"):
    sf.prune(model, "2:4", "wanda", [torch.ones(2, 24)])
print("passed", flush=True)
distributed.destroy_process_group()
