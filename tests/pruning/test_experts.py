"""Mixtures of experts, against transformers' own forward on the stacked weights."""

import copy
import pickle

import pytest
import torch
import transformers as hf

import sparseframe as sf
import tiny_models
from support import actions, snapshot

SIZE = tiny_models.SIZE | {"num_key_value_heads": 2, "initializer_range": 0.2, "intermediate_size": 48}
SIZE |= {"num_experts_per_tok": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
GROUPED = {
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 24,
}
FAMILIES = {
    "mixtral": (hf.MixtralForCausalLM, {"num_local_experts": 8}),
    "qwen2": (
        hf.Qwen2MoeForCausalLM,
        {"num_experts": 8, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 8},
    ),
    "gpt-oss": (hf.GptOssForCausalLM, {"num_local_experts": 8, "head_dim": 8}),  # transposed, and with biases
    "deepseek": (hf.DeepseekV3ForCausalLM, LATENT | GROUPED),
}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def built(family="mixtral"):
    kind, settings = FAMILIES[family]
    model = kind(kind.config_class(**SIZE | settings)).eval()
    for name, parameter in model.named_parameters():
        parameter.normal_(std=0.2) if name.endswith("bias") else None
    return model


def data(count=3):
    return list(torch.randint(2, 16, (count, 4, 24)))


def last_experts(model):
    return model.model.layers[-1].mlp.experts


def assert_close(found, expected):
    torch.testing.assert_close(found.logits, expected.logits, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_expert_is_pruned_compressed_saved_and_exported(family, tmp_path):
    model, (tokens,) = built(family), data(1)
    stack, keys = last_experts(model).down_proj, list(model.state_dict())
    report = sf.prune(model, "2:4", "wanda", data())
    assert "model.layers.1.mlp.experts.down_proj.7" in [layer.name for layer in report.layers]
    assert last_experts(model).down_proj is stack and list(model.state_dict()) == keys
    is_reached = [f"model.layers.1.mlp.experts.down_proj.{k}" in actions(report, "pruned") for k in range(8)]
    by_input = stack.mT if family == "gpt-oss" else stack
    assert (by_input[is_reached].unflatten(2, (-1, 4)).count_nonzero(3) == 2).all() and sum(is_reached) > 4
    assert torch.equal(last_experts(model).down_proj_mask, stack != 0)
    sf.save(model, tmp_path / "pruned")
    assert torch.equal(last_experts(sf.load(tmp_path / "pruned")).down_proj_mask, stack != 0)

    pruned = copy.deepcopy(model)
    sf.compress(model, layout="csr", exclude="*.down_proj.3")
    assert_close(model(tokens), pruned(tokens))
    sf.compress(model, weights="int4", exclude="*.down_proj.3")
    sf.save(model, tmp_path / "small")
    for other in sf.load(tmp_path / "small"), sf.load(tmp_path / "small", pruned), pickle.loads(pickle.dumps(model)):
        assert_close(other(tokens), model(tokens))
    sf.export(model, tmp_path / "export")
    model.save_pretrained(tmp_path / "plain")
    for name in "export", "plain":
        assert_close(hf.AutoModelForCausalLM.from_pretrained(tmp_path / name)(tokens), model(tokens))
    assert_close(sf.load(tmp_path / "pruned", model)(tokens), sf.load(tmp_path / "pruned")(tokens))


def test_an_expert_is_calibrated_on_its_own_tokens():
    model, batches, seen = built(), data(), []
    experts = model.model.layers[0].mlp.experts
    with experts.register_forward_pre_hook(lambda module, args: seen.append(args[:2])):
        for batch in batches:
            model(batch)
    x, chosen = map(torch.cat, zip(*seen, strict=True))
    norms = torch.stack([x[(chosen == k).any(1)].norm(dim=0) for k in range(8)])
    scores = (experts.gate_up_proj.abs() * norms[:, None]).unflatten(2, (-1, 4))
    expected = (scores >= scores.topk(2).values[..., 1:]).flatten(2)
    sf.prune(model, "2:4", "wanda", batches, include="*.0.mlp.experts.gate_up_proj")
    assert torch.equal(experts.gate_up_proj != 0, expected) and experts.down_proj.all()


def test_a_pipeline_with_compensation_and_recovery(tmp_path):
    model = built().requires_grad_()
    steps = [sf.Shrink(0.8), sf.Prune("2:4", "admm"), sf.Recover(steps=2), sf.Compress(weights="int8")]
    with torch.enable_grad():
        report = sf.Pipeline(steps).run(model, data(), output=tmp_path, html=tmp_path / "report.html")
    assert report.bytes_after < 0.3 * report.bytes_before and len(last_experts(model).down_proj) == 6
    assert sf.load(tmp_path).generate(data(1)[0][:1], max_new_tokens=3).shape == (1, 27)


def test_compressed_experts_can_be_traced():
    model, (tokens, others) = built(), data(2)
    sf.compress(model, weights="int8")
    program = torch.export.export(model, (tokens,), {"use_cache": False}).module()
    assert_close(program(others, use_cache=False), model(others))


def test_an_error_leaves_the_stacks_as_they_were():
    model = built()
    sf.prune(model, "2:4")
    last_experts(model).down_proj[5, 0, 0] = torch.nan
    before = snapshot(model)
    with pytest.raises(sf.TensorError, match=r"down_proj\.5: "):
        sf.compress(model, weights="int8")
    assert snapshot(model) == before and "forward" not in vars(last_experts(model))
    assert last_experts(model).down_proj_mask.float().mean() == 0.5


@pytest.mark.parametrize("family", FAMILIES)
def test_shrink_drops_the_experts_that_are_used_least(family, tmp_path):
    model, batches, usage = built(family), data(), torch.zeros(8)
    dense, stack = copy.deepcopy(model), last_experts(model).down_proj

    def count(module, args):
        usage.index_add_(0, args[1].flatten(), args[2].flatten())

    with last_experts(model).register_forward_pre_hook(count):
        for batch in batches:
            model(batch)
    report = sf.shrink(model, {"*.experts": 0.5}, batches)
    groups = 2 if family == "deepseek" else 1
    is_kept = usage.view(groups, -1) > usage.view(groups, -1).median(1, keepdim=True).values
    assert torch.equal(last_experts(model).down_proj, stack[is_kept.flatten()]) and "experts stay: 4" in str(report)
    sf.export(model, tmp_path / "export")
    sf.save(model, tmp_path / "saved")
    reopened = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    for other in reopened, sf.load(tmp_path / "saved"), sf.load(tmp_path / "saved", dense):
        assert_close(other(batches[0]), model(batches[0]))


def test_dropping_unused_experts_changes_nothing():
    model, batches = built("gpt-oss"), data()
    for layer, unused in zip(model.model.layers, ([0, 3, 4], [1, 2, 7]), strict=True):
        layer.mlp.router.bias[unused] = -100
    expected = model(batches[0])
    report = sf.shrink(model, 0.7, batches)
    assert [part.after for part in report.parts] == [5, 5] and report.kept <= 0.7
    assert_close(model(batches[0]), expected)


@pytest.mark.parametrize(
    ("keep", "settings", "words"),
    [
        (0.1, {}, "a token needs 2 experts"),
        (0.5, {"exclude": "*.0.mlp"}, "equally many experts"),
        ({"*.0.mlp.experts": 0.5}, {}, "one fraction"),
    ],
)
def test_what_shrink_cannot_do_to_experts(keep, settings, words):
    before = snapshot(model := built())
    with pytest.raises(sf.ConfigError, match=words):
        sf.shrink(model, keep, data(), **settings)
    assert snapshot(model) == before and model.config.num_local_experts == 8
