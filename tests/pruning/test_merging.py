"""`merge_adapters`, against peft's own merge and against least squares."""

import copy

import peft
import pytest
import torch
from torch import nn

import sparseframe as sf
import tiny_models
from support import snapshot


def adapted(model, targets, **settings):
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, **settings)).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.1)
    return model


@pytest.mark.parametrize(
    ("family", "targets", "settings"),
    [("llama", ["q_proj", "up_proj"], {"use_dora": True}), ("gpt2", ["c_fc"], {"fan_in_fan_out": True})],
)
@pytest.mark.parametrize("is_compressed", [False, True])
def test_the_result_is_pefts_merge_with_the_masks_applied(family, targets, settings, is_compressed, tmp_path):
    base, tokens = getattr(tiny_models, family)(), torch.randint(2, 16, (2, 9))
    sf.prune(base, "2:4")
    expected = adapted(copy.deepcopy(base), targets, **settings)
    if is_compressed:
        sf.compress(base, layout="nm")
    model = adapted(base, targets, **settings)
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(expected))
    sf.apply_masks(expected := expected.merge_and_unload())
    report = sf.merge_adapters(model)
    assert report.model is base and not any("lora" in key for key in base.state_dict()) and sf.check_masks(base)
    assert all(0.5 < layer.error < 0.9 for layer in report.layers)
    sf.compress(base, layout="nm")
    sf.save(base, tmp_path)
    torch.testing.assert_close(sf.load(tmp_path)(tokens).logits, expected(tokens).logits, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_with_data_the_kept_weights_make_up_for_the_others():
    base = nn.Sequential(nn.Linear(32, 6))
    sf.prune(base, "2:4")
    model, mask = adapted(base, ["0"]), base[0].base_layer.weight_mask
    x = torch.randn(2048, 32) @ (torch.randn(32, 32) * torch.logspace(0, -1, 32)[:, None])
    wanted = model(x) - base[0].base_layer.bias
    least = [torch.linalg.lstsq(x[:, own], y).solution @ x[:, own].T - y for own, y in zip(mask, wanted.T, strict=True)]
    plain = sf.merge_adapters(copy.deepcopy(model)).model
    fitted = sf.merge_adapters(model, x.split(256)).model
    errors = [(x @ each[0].weight.T - wanted).norm() for each in (fitted, plain)]
    assert errors[0] < 1.05 * torch.stack(least).norm() and errors[0] < 0.6 * errors[1]
    assert torch.equal(fitted[0].weight != 0, mask)


@pytest.mark.parametrize("family", ["mixtral", "attention"])
@torch.no_grad()
def test_nested_adapters_and_weights_of_other_names(family):
    is_mixture = family == "mixtral"
    base = tiny_models.mixtral() if is_mixture else nn.Sequential(nn.TransformerEncoderLayer(16, 2, 32))
    sf.prune(base, "2:4")
    model = adapted(base, "all-linear" if is_mixture else ["self_attn"])
    sf.apply_masks(expected := copy.deepcopy(model).merge_and_unload())
    torch.testing.assert_close(sf.merge_adapters(model).model.state_dict(), expected.state_dict())


def test_adapters_that_transformers_has_added(tmp_path):
    sf.prune(model := tiny_models.llama(), "2:4")
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False))
    sf.merge_adapters(model).model.save_pretrained(tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        peft.LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["embed_tokens"]),
    ],
)
def test_peft_finds_and_trains_a_table_that_read_its_head(config):
    sf.compress(base := tiny_models.llama(), weights="int8")
    model, tokens = peft.get_peft_model(base, config), torch.randint(2, 16, (2, 9))
    model(input_ids=tokens, labels=tokens).loss.backward()
    assert any(p.grad is not None and p.grad.any() for name, p in model.named_parameters() if "embed" in name)


def test_an_error_leaves_the_adapters_in_place():
    with pytest.raises(sf.ConfigError, match="no adapters"):
        sf.merge_adapters(base := tiny_models.llama())
    sf.prune(base, "2:4")
    model = adapted(base, ["q_proj"])
    base.model.layers[1].self_attn.q_proj.lora_B["default"].weight.data[0, 0] = torch.nan
    before = snapshot(model)
    with pytest.raises(sf.ConfigError, match=r"layers\.1\.self_attn\.q_proj: peft cannot merge"):
        sf.merge_adapters(model)
    assert snapshot(model) == before
    model = adapted(model.unload(), ["q_proj"])
    expected = model(tokens := torch.randint(16, (1, 4))).logits
    with pytest.raises(sf.ConfigError):
        sf.merge_adapters(model, [tokens + 999])
    assert torch.equal(model(tokens).logits, expected)
