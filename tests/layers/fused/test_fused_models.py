"""A fused model is still the model: whatever needs its layers gets them, and every change takes effect."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import sparseframe as sf
import tiny_models
from layers.fused.blocks import Block, Encoder, assert_close, pair


@pytest.fixture
def models(runs):
    """A dense model, a fused one that has run, and an input."""
    dense, model, _ = pair(Encoder([Block(), Block(), Block()]))
    x = torch.randn(2, 20, 32)
    with torch.no_grad():
        model(x)
    assert runs.pop() == 3
    return dense, model, x


def test_fusing_keeps_the_classes_and_keys_and_can_be_turned_off(models, runs):
    dense, model, x = models
    plain = copy.deepcopy(model)
    assert sf.compress(plain, fuse=False).blocks == ()
    assert repr(plain) == repr(model)
    assert list(plain.state_dict()) == list(model.state_dict())
    with torch.no_grad():
        assert_close(plain(x), dense(x))
    assert not runs


def test_gradients_flow_through_the_layers(models, runs):
    dense, model, x = models
    for each in dense, model:
        each(x).square().sum().backward()
    assert_close(model.blocks[0].first.weight.grad, dense.blocks[0].first.weight.grad)
    x.requires_grad_()
    assert_close(*(torch.autograd.grad(each.requires_grad_(False)(x).square().sum(), x) for each in (model, dense)))
    assert not runs


@torch.no_grad()
def test_hooks_see_their_layers_until_they_are_removed(models, runs):
    dense, model, x = models
    handles = [each.blocks[1].up.register_forward_hook(lambda *call: 2 * call[2]) for each in (model, dense)]
    assert_close(model(x), dense(x))
    called = []
    for handle in handles:
        handle.remove()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: called.append(module)):
        model(x)
    assert len(called) == len(list(model.modules())) - 1
    assert not runs
    assert_close(model(x), dense(x))
    assert runs == [3]


@torch.no_grad()
def test_attentions_hidden_states_and_dropout(runs):
    dense = tiny_models.classifier()
    dense.set_attn_implementation("eager")
    dense, model, _ = pair(dense)
    ids = torch.randint(2, 16, (2, 20))
    for name in "attentions", "hidden_states":
        assert_close(*(each(ids, **{f"output_{name}": True})[name] for each in (model, dense)))
    assert not torch.equal(model.train()(ids).logits, model(ids).logits)
    assert not runs
    assert_close(model.eval()(ids).logits, dense(ids).logits)
    assert runs == [2]


@torch.no_grad()
def test_tracers_and_other_dtypes_and_devices_get_the_layers(models, runs):
    dense, model, x = models
    expected = dense(x)
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), expected)
    assert_close(torch.export.export(model, (x,)).module()(x), expected)
    with torch.autocast("cpu"):
        assert (model(x) - expected).norm() < 0.02 * expected.norm()
    assert_close(model.double()(x.double()).float(), expected)
    assert model.to("meta")(x.double().to("meta")).shape == x.shape
    assert not runs


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.first.weight.mul_(2),
        lambda block: block.up.bias.data.add_(1),
        lambda block: setattr(block.first, "eps", 0.5),
        lambda block: setattr(block, "heads", 2),
        lambda block: setattr(block, "activation", torch.relu),
        lambda block: setattr(block, "second", nn.LayerNorm(32).eval()),
        lambda block: setattr(block.q, "bias", nn.Parameter(torch.ones(32))),
        lambda block: getattr(block.down, "values", block.down.weight).data.mul_(3),
    ],
)
@torch.no_grad()
def test_a_change_takes_effect_at_the_next_call(models, change, runs):
    dense, model, x = models
    for each in dense, model:
        change(each.blocks[1])
    assert_close(model(x), dense(x))
    assert runs == [3]


@torch.no_grad()
def test_blocks_may_be_dropped_or_called_by_themselves(models):
    dense, model, x = models
    for each in dense, model:
        del each.blocks[2]
    assert type(model(x)) is torch.Tensor
    assert_close(model(x), dense(x))
    assert_close(model.blocks[0](x), dense.blocks[0](x))


class Collecting(Encoder):
    def forward(self, x):
        outputs = []
        for number, block in enumerate(self.blocks):
            x = block(x)
            outputs.append(x)
            if number == 1:
                x.mul_(2)
        return outputs


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_loop_may_keep_and_change_what_its_blocks_return(mode):
    dense, model, _ = pair(Collecting(Block() for _ in range(4)))
    x = torch.randn(2, 20, 32)
    with mode():
        assert_close(model(x), dense(x))
        assert {type(each) for each in model(x)} == {torch.Tensor}


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@torch.no_grad()
def test_a_copy_is_fused_and_has_its_own_weights(models, clone, runs):
    dense, model, x = models
    copied = clone(model)
    model.blocks[0].first.weight.zero_()
    assert_close(copied(x), dense(x))
    assert runs == [3]


@pytest.mark.parametrize(
    ("saved", "asked", "expected"), [(True, None, [2]), (False, None, []), (True, False, []), (False, True, [2])]
)
@torch.no_grad()
def test_loading_restores_the_choice(saved, asked, expected, tmp_path, runs):
    dense, model, _ = pair(tiny_models.classifier(), layout="nm", fuse=saved)
    sf.save(model, tmp_path / "model")
    ids = torch.randint(2, 16, (2, 20))
    assert_close(sf.load(tmp_path / "model", fuse=asked)(ids).logits, dense(ids).logits)
    assert runs == expected


@torch.no_grad()
def test_quantizing_the_embeddings_keeps_it_fused(runs):
    dense, model, _ = pair(tiny_models.classifier())
    ids = torch.randint(2, 16, (2, 20))
    assert_close(*(sf.quantize(each).model(ids).logits for each in (model, dense)))
    assert runs == [2]


@torch.no_grad()
def test_python_threads_share_a_model(models):
    dense, model, _ = models
    inputs = [torch.randn(1 + k % 3, 5 + 3 * k, 32) for k in range(24)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(torch.no_grad()(model.__call__), inputs)), list(map(dense, inputs)))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@torch.no_grad()
def test_a_forked_worker_runs_it(models):
    dense, model, x = models
    expected = dense(x)
    worker = multiprocessing.get_context("fork").Process(target=lambda: assert_close(model(x), expected), daemon=True)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0


@torch.no_grad()
def test_a_wrong_input_gets_the_models_own_error(models):
    _, model, x = models
    with pytest.raises(RuntimeError, match="normalized_shape"):
        model(x[..., :31])
    with pytest.raises(RuntimeError, match="size"):
        model(x, torch.ones(2, 1, 1, 19, dtype=torch.bool))
    assert model(x[:0]).shape == (0, 20, 32)


def test_the_report_says_why_a_block_is_not_fused():
    dense = Encoder([Block(), Block(), Block()])
    sf.sparsify_activations(dense, 0.5, "top_k", include="blocks.1.up")
    report = pair(dense, layout="csr", exclude="blocks.2")[2]
    assert [(block.fused, block.note) for block in report.blocks] == [
        ("block", None),
        (None, "up has sparse inputs"),
        (None, "none of its layers is compressed"),
    ]
