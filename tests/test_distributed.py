from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from support import run, run_script


@pytest.mark.skipif(not torch.distributed.is_available(), reason="this torch has no distributed support")
def test_ddp_and_fsdp2_on_two_processes(tmp_path):
    script = Path(__file__).with_name("two_ranks.py")
    with ThreadPoolExecutor(2) as pool:
        results = list(
            pool.map(lambda rank: run(script, tmp_path / "store", RANK=str(rank), GLOO_SOCKET_IFNAME="lo"), range(2))
        )
    for result in results:
        passed = result.stdout.split()[-5:]
        assert passed == ["ddp", "ddp_without_buffers", "fsdp", "hsdp", "refusals"], (
            results[0].stderr + results[1].stderr
        )


def test_plain_training_needs_no_distributed_support():
    source = """
        import torch, sparseframe as sf
        layer = torch.nn.Linear(8, 8)
        optimizer = torch.optim.SGD(layer.parameters())
        torch.distributed.is_available = lambda: False
        for name in "is_initialized", "get_world_size", "get_rank", "broadcast", "all_gather_object":
            delattr(torch.distributed, name)
        sf.keep_masks(layer, optimizer, schedule=sf.Gradual("2:4", end=1))
        for _ in range(2):
            layer(torch.ones(8)).sum().backward()
            optimizer.step()
        print(sf.calculate_density(layer.weight))
    """
    assert run_script(source) == "0.5"
