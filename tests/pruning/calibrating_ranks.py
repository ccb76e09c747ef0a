"""Run by torchrun on two processes. Each compares the work that they share with the same work done alone."""

import copy
import itertools
import os
import sys

import pytest
import torch
from torch import distributed

import sparseframe as sf
import tiny_models
from recovery.test_recover import distance
from sparseframe.recovery import journal
from support import mlp, plugin, snapshot


def assert_ranks_agree(model):
    distributed.all_gather_object(both := [None, None], snapshot(model, ids=False)[1])
    assert both[0] == both[1]


def statistics_are_those_of_one_process(rank, dense, data):
    def spy(weight, statistics, pattern, select):
        seen[round(float(weight.sum()), 3)] = statistics.samples, statistics.hessian
        return weight, select(weight.abs(), pattern)

    sf.default_registry().register(plugin(pruners=[sf.Pruner(name="spy", summary="", target=spy)]), "spy")
    alone = seen = {}
    sf.prune(copy.deepcopy(dense), "2:4", "spy", data, distributed=False)
    for given in data, data[rank::2], data[1:] if rank else data[:1]:
        seen = {}
        sf.prune(model := copy.deepcopy(dense), "2:4", "spy", given)
        assert 4 <= len(seen) <= 10 < len(alone) == 14, "each rank solves about half of the layers"
        torch.testing.assert_close(seen, {key: alone[key] for key in seen}, atol=1e-5, rtol=1e-4)
        assert_ranks_agree(model)


def quality_is_that_of_one_process(rank, dense, data):
    if rank:
        journal._write = None  # only rank 0 writes
    pruned, recovered = [], []
    for shared in False, True:
        sf.prune(model := copy.deepcopy(dense), 0.6, "admm", data, scope="sensitivity", distributed=shared)
        pruned.append(distance(model, dense, data))
        folder = sys.argv[1] if shared else None
        sf.recover(model, dense, data, steps=40, reconstruction=0.5, distributed=shared, folder=folder)
        recovered.append(distance(model, dense, data))
    assert_ranks_agree(model)
    assert pruned[1] == pytest.approx(pruned[0], rel=0.1) and recovered[1] < min(pruned[1], 1.05 * recovered[0])
    sf.recover(model, dense, data[:1], minutes=0.03)  # one rank has no batch, and the clocks differ
    assert_ranks_agree(model)


def thresholds_are_those_of_one_process(rank, dense, data):
    models = [copy.deepcopy(dense) for _ in range(2)]
    for model, shared in zip(models, (False, True), strict=True):
        report = sf.sparsify_activations(model, 0.5, data=data[:4], distributed=shared)
    assert distance(*models, data) == 0 and report.sparsity == pytest.approx(0.5, abs=0.02)


def errors_reach_both_ranks(rank):
    model = mlp()
    with pytest.raises(sf.ConfigError, match=r"fails on a batch of shape \[2, 7\]"):
        sf.prune(model, "2:4", "wanda", [torch.ones(2, 24), torch.ones(2, 7)])
    model[0].weight.data += rank
    with pytest.raises(sf.ConfigError, match="different weights"):
        sf.prune(model, "2:4", "wanda", [torch.ones(2, 24)])


def a_failure_anywhere_on_one_rank_reaches_the_other(rank):
    """The rank fails at its k-th call of the model, of a backward pass or of the progress callback."""

    def tick(*_):
        if rank and next(calls) == fatal:
            raise OSError("the disk is gone")

    torch.manual_seed(0)
    dense, data = mlp(), torch.randn(4, 8, 24).unbind()
    dense[3].register_forward_pre_hook(tick)
    dense[3].register_full_backward_hook(tick)
    functions = [
        lambda model: sf.prune(model, 0.75, "admm", data, scope="sensitivity", progress=tick),
        lambda model: sf.recover(model, dense, data, steps=4, reconstruction=0.5, progress=tick),
        lambda model: sf.sparsify_activations(model, 0.5, data=data, progress=tick),
    ]
    for function in functions:
        failures = 0
        for fatal in itertools.count():
            sf.prune(model := copy.deepcopy(dense), 0.5)
            before, calls = snapshot(model), itertools.count()
            try:
                function(model)
            except (OSError, sf.SparseframeError) as error:
                assert "the disk is gone" in str(error) and snapshot(model) == before
                failures += 1
            else:
                distributed.broadcast(reached := torch.tensor(next(calls) > fatal), 1)
                if not reached:  # some failures are made up for, as when a replay of the blocks is checked
                    break
        assert failures > 5


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    torch.manual_seed(0)
    llama = tiny_models.llama()
    shared = distributed.get_rank(), llama, tiny_models.batches(llama, 5, 32, 16)
    statistics_are_those_of_one_process(*shared)
    quality_is_that_of_one_process(*shared)
    thresholds_are_those_of_one_process(*shared)
    errors_reach_both_ranks(distributed.get_rank())
    a_failure_anywhere_on_one_rank_reaches_the_other(distributed.get_rank())
    distributed.barrier()
    print("passed", flush=True)
    os._exit(0)  # gloo's threads can abort a process that is shutting down
