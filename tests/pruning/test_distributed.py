import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import sparseframe as sf
from support import mlp, run, run_script

needs_distributed = pytest.mark.skipif(not torch.distributed.is_available(), reason="this torch cannot distribute")


@needs_distributed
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


def torchrun(*arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    return run("-m", "torch.distributed.run", "--nproc-per-node=2", *address, *arguments, GLOO_SOCKET_IFNAME="lo")


@needs_distributed
def test_two_ranks_calibrate_and_recover_as_one_does(tmp_path):
    result = torchrun(Path(__file__).with_name("calibrating_ranks.py"), tmp_path)
    assert result.stdout.count("passed") == 2, result.stderr[-6000:]


@needs_distributed
def test_a_pipeline_under_torchrun_speaks_and_saves_once(tmp_path):
    (tmp_path / "same.py").write_text("import torch, support\ntorch.manual_seed(1)\nmake = support.mlp")
    save_file({"x": torch.randn(200, 24)}, tmp_path / "x.safetensors")
    (tmp_path / "p.toml").write_text("""
        model.factory = "same:make"
        data.calibration = "x.safetensors"
        measure.latency = false
        output.path = "out"
        steps = [{kind = "prune", pattern = "2:4", method = "sparsegpt"}, {kind = "recover", steps = 20}]
    """)
    result = torchrun("-m", "sparseframe", "run", tmp_path / "p.toml", "--json")
    assert result.returncode == 0, result.stderr[-6000:]
    assert json.loads(result.stdout)["steps"][1]["steps"] == 4
    assert sf.check_sparsity(sf.load(tmp_path / "out", model=mlp())[2].weight, "2:4")


@needs_distributed
def test_two_ranks_shrink_alike_and_share_out_a_search(tmp_path):
    (tmp_path / "ranks.py").write_text(f"""if True:
        import pytest, torch, searching, sparseframe as sf
        for target, value in searching.CLOCKS.items():
            pytest.MonkeyPatch().setattr(target, value)
        torch.distributed.init_process_group("gloo")
        torch.manual_seed(0)
        x = torch.randn(800, 6) @ torch.randn(6, 32)
        sf.shrink(model := searching.network(), 0.25, x.split(100))
        assert (model(x) - searching.network()(x)).norm() < 0.2 * model(x).norm()
        report = sf.optimize(searching.network(), x.split(40), max_loss=8, output={str(tmp_path / "out")!r})
        assert {{each.number % 2 for each in report.candidates if each.step}} == {{0, 1}}
        with torch.no_grad():
            print(f"sums {{model(x).sum()}} {{report.model(x).sum()}} {{report.best.number}}\\n", end="")

        def stop(stage, done, total):
            if stage == "refit":
                raise KeyboardInterrupt

        try:
            print("stopped", sf.optimize(searching.network(), x.split(40), max_loss=8, progress=stop).stopped)
        except KeyboardInterrupt:
            assert torch.distributed.get_rank()
    """)
    result = torchrun(tmp_path / "ranks.py")
    assert result.returncode == 0, result.stderr[-6000:]
    first, second = (line for line in result.stdout.splitlines() if line.startswith("sums"))
    assert "stopped True" in result.stdout
    assert first == second and (tmp_path / "out/sparseframe-run-search.html").is_file()
