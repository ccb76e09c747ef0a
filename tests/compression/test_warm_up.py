"""After `warm_up`, no call asks for a kernel. Each case takes a new process, which has none in memory yet."""

import pytest
import torch

import sparseframe as sf
import tiny_models
from sparseframe.layers.fused.probing import Trace
from support import compressed_mlp, run, run_script

AFTER_WARM_UP = """
import torch
from torch import nn
import sparseframe as sf, tiny_models
from sparseframe.kernels.cache import KernelCache
from support import pruned_linear

int8 = {"weights": "int8", "activations": "int8"}
def compressed(model, **settings):
    sf.compress(model, **settings)
    return model

layers = [
    compressed(nn.Sequential(pruned_linear(160, 256, "2:4")), layout="nm"),
    compressed(nn.Sequential(pruned_linear(160, 256, 0.9)), layout="csr", **int8),
    compressed(nn.Sequential(nn.Linear(256, 160)), group_size=64, **int8),
    nn.Sequential(nn.Linear(256, 160)),
]
sf.sparsify_activations(layers[-1], 0.5, "top_k")
sf.compress(layers[-1])
encoder = sf.quantize(compressed(tiny_models.classifier(), **int8)).model
decoder = compressed(tiny_models.llama(), **int8)
bag = sf.quantize(nn.EmbeddingBag(50, 32, mode="sum")).model
for model in *layers, encoder, decoder, bag:
    sf.warm_up(model)

asked = []
load = KernelCache.load_overload
KernelCache.load_overload = lambda self, *more: asked.append(self._name) or load(self, *more)
with torch.no_grad():
    for threads in 1, 2:
        torch.set_num_threads(threads)
        for rows in *range(1, 140), 300, 1000:
            for layer in layers:
                layer(torch.randn(rows, 256))
        for shape in (1, 1), (1, 7), (2, 8), (3, 11), (5, 40):
            ids = torch.randint(2, 16, shape)
            encoder(ids, attention_mask=(ids > 3).long())
            encoder(ids, output_hidden_states=True)
            decoder(ids, use_cache=False)
            decoder.generate(ids, max_new_tokens=2)
            bag(ids), bag(ids, per_sample_weights=torch.rand(shape))
print(asked)
sf.quantize(nn.EmbeddingBag(50, 32, mode="max")).model(ids)
print(len(asked))
"""


def test_no_shape_compiles_afterwards():
    assert run_script(AFTER_WARM_UP).split() == ["[]", "1"]


def test_the_command_fills_a_cache_that_another_process_only_reads(tmp_path):
    model = tiny_models.classifier()
    sf.prune(model, "2:4")
    sf.compress(model, weights="int8", activations="int8")
    sf.save(model, tmp_path / "model")
    settings = {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "NUMBA_DEBUG_CACHE": "1"}
    result = run("-m", "sparseframe", "warm-up", tmp_path / "model", **settings)
    assert result.returncode == 0, result.stderr
    serving = """
        import sys, torch, sparseframe as sf
        model = sf.load(sys.argv[1])
        with torch.no_grad():
            for shape in (1, 3), (1, 12), (7, 30):
                model(torch.ones(shape, dtype=torch.long))
    """
    lines = run_script(serving, tmp_path / "model", **settings).splitlines()
    assert lines
    assert all(line.startswith(f"[cache] data loaded from '{tmp_path}") for line in lines)


def test_it_runs_no_hook_and_leaves_the_mode_and_the_random_state():
    model = compressed_mlp().train()
    for module in model.modules():
        module.register_forward_hook(lambda *_: pytest.fail("a hook ran"))
    state = torch.get_rng_state()
    sf.warm_up(model)
    assert model.training
    assert torch.equal(torch.get_rng_state(), state)


def test_it_refuses_a_path():
    with pytest.raises(sf.ConfigError, match=r"takes a torch\.nn\.Module, not str"):
        sf.warm_up("out/model")


@torch.no_grad()
def test_no_usual_call_is_probed_afterwards(monkeypatch):
    model = tiny_models.classifier().eval()
    sf.prune(model, "2:4")
    sf.compress(model, layout="csr")
    sf.warm_up(model)
    probed = []
    monkeypatch.setattr(Trace, "run", probed.append)
    for lengths in [5], [14], [9, 9], [14, 3]:
        is_real = torch.arange(14 if len(lengths) == 1 else max(lengths)) < torch.tensor(lengths)[:, None]
        model(input_ids=torch.randint(2, 16, is_real.shape), attention_mask=is_real.long())
    assert probed == []
