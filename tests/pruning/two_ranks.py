"""What each of two gloo processes runs for test_distributed.py. Prints the name of each scenario that passes."""

import contextlib
import copy
import datetime
import gc
import os
import sys
from unittest import mock

import pytest
import torch
import transformers
from torch import distributed, nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import sparseframe as sf
import tiny_models
from sparseframe_layouts.torch_layouts import strips

RANK = int(os.environ.get("RANK", 0))


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv1d(8, 7, 2), nn.Flatten(), nn.Linear(14, 9), nn.Tanh(), nn.Linear(9, 1))


def sharded(model, shape=(2,)):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    fully_shard(model[2], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(model, optimizer, steps, part=slice(RANK, None, 2)):
    for step in range(steps):
        x = torch.randn(8, 8, 3, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        (model(x[part]) - 1).square().mean().backward()
        optimizer.step()


def tensors(model):
    named = (*model.named_parameters(), *model.named_buffers())
    return {k.removeprefix("module."): t.full_tensor() if hasattr(t, "full_tensor") else t for k, t in named}


def assert_one_masked_model(model):
    mine, both = {key: tensor.detach() for key, tensor in tensors(model).items()}, [None, None]
    distributed.all_gather_object(both, mine)
    torch.testing.assert_close(*both, atol=0, rtol=0)
    for name in "0", "2", "4":
        assert torch.equal(mine[f"{name}.weight"] != 0, mine[f"{name}.weight_mask"])
        assert sf.check_sparsity(mine[f"{name}.weight"], "2:4")


def ranks_that_pruned_different_weights(wrap):
    model = network(RANK)
    sf.prune(model, "2:4")
    model = wrap(model)
    sf.keep_masks(model, optimizer := optim.AdamW(model.parameters(), 0.01))
    assert_one_masked_model(model)
    train(model, optimizer, 3)
    assert_one_masked_model(model)


def pruning_after_wrapping_and_a_forward_pass(wrap):
    model, alone = wrap(network(0)), network(0)
    sf.keep_masks(model, optimizer := optim.SGD(model.parameters(), 0.1, momentum=0.9))
    train(model, optimizer, 1)
    with torch.no_grad():
        model(torch.randn(2, 8, 3))
    report = sf.prune(model, "2:4", algorithm="2d_greedy")
    assert sf.check_masks(model) and 0.4 < report.model_sparsity < 0.6
    train(model, optimizer, 2)
    assert_one_masked_model(model)
    weight = getattr(model, "module", model)[4].weight
    assert sf.calculate_density(weight) < 0.6 and sf.check_sparsity(weight, "2:4")
    assert sf.prune(alone, "2:4", algorithm="2d_greedy").sparsity == pytest.approx(report.sparsity, abs=0.03)


def a_schedule_equals_that_of_one_process(wrap):
    model, alone = wrap(network(0)), network(0)
    for each, part in (model, slice(RANK, None, 2)), (alone, slice(None)):
        optimizer = optim.SGD(each.parameters(), 0.1, momentum=0.9)
        keeper = sf.keep_masks(each, optimizer, schedule=sf.Gradual(0.7, end=4, scope="global", exclude="4"))
        train(each, optimizer, 6, part)
    torch.testing.assert_close(tensors(model), tensors(alone))

    resumed = wrap(network(0))
    resumed.load_state_dict(copy.deepcopy(model.state_dict()))
    sf.keep_masks(resumed, optim.SGD(resumed.parameters())).load_state_dict(keeper.state_dict())
    torch.testing.assert_close(tensors(resumed), tensors(model))
    sf.remove_masks(resumed)
    sf.adopt_masks(resumed)
    torch.testing.assert_close(tensors(resumed), tensors(model))


def masks_on_one_rank_only_are_refused_on_both(wrap):
    model = wrap(network(0))
    sf.prune(model, "2:4")
    if RANK == 1:
        sf.remove_masks(model)
    with pytest.raises(sf.ConfigError, match="only some ranks"):
        sf.keep_masks(model, optim.SGD(model.parameters()))


def what_cannot_work_on_shards_is_refused():
    with pytest.raises(sf.CheckpointError, match="is sharded"):
        sf.save(sharded(network(0)), sys.argv[1] + ".out")
    flat = FullyShardedDataParallel(network(0), device_id=torch.device("cpu"))
    with pytest.raises(sf.ConfigError, match="use fully_shard"):
        sf.keep_masks(flat, optim.SGD(flat.parameters()))


def compressed_layers_under_ddp():
    for layout in "csr", "nm", "coo", "torch_csr", "csc", "bsr", "bsc":
        sf.prune(alone := network(0), "2:4")
        sf.compress(alone, layout=layout)
        model = DistributedDataParallel(copy.deepcopy(alone))
        with mock.patch.object(strips, "Strips", wraps=strips.Strips) as orders:
            train(model, optim.SGD(model.parameters(), 0.1), 3)
        # Each layer sorts once, and in torch's layouts twice, although DDP writes the indices before every step.
        assert orders.call_count == (2 if layout in ("csr", "nm") else 4)
        train(alone, optim.SGD(alone.parameters(), 0.1), 3, slice(None))
        torch.testing.assert_close(tensors(model), tensors(alone))


def the_trainer_with_a_schedule():
    os.environ.update(LOCAL_RANK=str(RANK), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    torch.manual_seed(0)
    model, examples = tiny_models.classifier(), [{"input_ids": [k, k + 1], "labels": k % 2} for k in range(2, 14)]
    settings = {"max_steps": 4, "per_device_train_batch_size": 2, "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(sys.argv[1] + ".trainer", use_cpu=True, ddp_backend="gloo", **settings)
    trainer = transformers.Trainer(model, arguments, train_dataset=examples)
    sf.keep_masks(model, trainer, schedule=sf.Gradual("2:4", end=3))
    with contextlib.redirect_stdout(sys.stderr):
        trainer.train()
    assert isinstance(trainer.model_wrapped, DistributedDataParallel)
    distributed.all_gather_object(both := [None, None], tensors(model))
    torch.testing.assert_close(*both, atol=0, rtol=0)
    assert sf.calculate_density(model.bert.encoder.layer[0].output.dense.weight) == 0.5


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "ddp_without_buffers": lambda model: DistributedDataParallel(model, broadcast_buffers=False),
    "fsdp": sharded,
    "hsdp": lambda model: sharded(model, (1, 2)),
}

if __name__ == "__main__":
    gc.freeze()
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=60)
    distributed.init_process_group("gloo", f"file://{sys.argv[1]}", timeout, world_size=2, rank=RANK)
    for name, wrap in WRAPPERS.items():
        ranks_that_pruned_different_weights(wrap)
        pruning_after_wrapping_and_a_forward_pass(wrap)
        a_schedule_equals_that_of_one_process(wrap)
        masks_on_one_rank_only_are_refused_on_both(wrap)
        print(name, flush=True)
    compressed_layers_under_ddp()
    the_trainer_with_a_schedule()
    what_cannot_work_on_shards_is_refused()
    distributed.barrier()
    print("refusals", flush=True)
    os._exit(0)  # gloo's threads can abort a process that is shutting down
