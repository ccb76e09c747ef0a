"""Optimizers, averaged copies, writes to weights and adapters, around a masked or compressed model."""

import copy
import pickle

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import sparseframe as sf
import tiny_models
from sparseframe.model.compressed import densified
from support import actions, mlp, pruned_linear

X = torch.randn(16, 24, generator=torch.Generator().manual_seed(0))


def step(model, optimizer):
    optimizer.zero_grad()
    model(X).square().mean().backward()
    optimizer.step()


def pruned_mlp(pattern="2:4"):
    sf.prune(model := mlp(), pattern)
    return model


def test_an_optimizer_from_before_compress_is_refused_and_a_new_one_trains():
    model = pruned_mlp()
    sf.keep_masks(model, early := optim.Adam(model.parameters()))
    step(model, early)
    sf.compress(model, layout="nm")
    before = copy.deepcopy(model.state_dict())
    for _ in range(2):
        with pytest.raises(sf.ConfigError, match=r"made before compress, which replaced 0\.weight"):
            step(model, early)
    torch.testing.assert_close(model.state_dict(), before)
    step(model, optim.Adam(model.parameters()))
    assert not torch.equal(model[0].values, before["0.values"])
    early.add_param_group({"params": [layer.values for layer in model[::2]]})
    step(model, early)


def test_an_optimizer_from_before_load_is_refused(tmp_path):
    sf.save(pruned_mlp(), tmp_path)
    early = optim.SGD((model := mlp()).parameters())
    with pytest.raises(sf.ConfigError, match="made before load"):
        step(sf.load(tmp_path, model), early)


def test_an_optimizer_of_weights_that_were_frozen_warns():
    early = optim.SGD((model := pruned_mlp()).parameters())
    sf.compress(model, weights="int8")
    with pytest.warns(UserWarning, match=r"froze 0\.weight"):
        step(model, early)


def test_a_replaced_layer_still_trains_in_another_model():
    model = pruned_mlp()
    other = nn.Sequential(*model)
    optimizer, before = optim.SGD(other.parameters(), 0.1), model[0].weight.detach().clone()
    sf.compress(model, layout="nm")
    step(other, optimizer)
    assert not torch.equal(other[0].weight, before)


def with_table_and_norm():
    return nn.Sequential(nn.EmbeddingBag(50, 64), nn.Linear(64, 96), nn.BatchNorm1d(96), nn.Linear(96, 8))


BAGS = torch.randint(50, (16, 3), generator=torch.Generator().manual_seed(0))
FORMS = {
    "masked": lambda model: None,
    "nm": lambda model: sf.compress(model, layout="nm"),
    "csr": lambda model: sf.compress(model, layout="csr"),
    "int8": lambda model: sf.compress(model, weights="int8", layout="nm"),
    "columns": lambda model: (sf.sparsify_activations(model, 0.9, "channels", [BAGS]), sf.compress(model)),
    "quantized": sf.quantize,
}


def in_form(form):
    sf.prune(model := with_table_and_norm(), "2:4")
    FORMS[form](model)
    return model


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("decay", [None, 0.9])
@pytest.mark.parametrize("use_buffers", [True, False])
def test_an_averaged_copy_is_the_average_of_the_dense_models(tmp_path, form, decay, use_buffers):
    def dense_copy():
        sf.export(model, tmp_path)
        (dense := with_table_and_norm()).load_state_dict(load_file(tmp_path / "model.safetensors"))
        return dense

    model = in_form(form)
    sf.keep_masks(model, optimizer := optim.SGD(model.parameters(), 0.1))
    settings = {"use_buffers": use_buffers, "multi_avg_fn": decay and get_ema_multi_avg_fn(decay)}
    average, expected = AveragedModel(model, **settings), AveragedModel(dense_copy(), **settings)
    for _ in range(3):
        optimizer.zero_grad()
        model(BAGS).square().mean().backward()
        optimizer.step()
        average.update_parameters(model)
        expected.update_parameters(dense_copy())
    torch.testing.assert_close(average.eval()(BAGS), expected.eval()(BAGS), atol=1e-4, rtol=1e-4)
    assert average.n_averaged == 3 and (form != "masked" or sf.check_masks(average))


def test_averages_of_unlike_models_are_refused():
    average = AveragedModel(model := pruned_mlp())
    sf.compress(model, layout="nm")
    with pytest.raises(sf.TensorError, match="make it after compress"):
        average.update_parameters(model)
    (average := AveragedModel(model)).update_parameters(model)
    sf.compress(other := pruned_mlp(), layout="nm")
    with pytest.raises(sf.TensorError, match="different patterns"):
        average.update_parameters(other)


@pytest.mark.parametrize("form", [form for form in FORMS if form != "masked"])
@pytest.mark.parametrize("decay", [0.9, 0.99, 0.999])
@pytest.mark.parametrize("route", ["in place", "through data", "by loading"])
@torch.no_grad()
def test_an_average_of_every_tensor_by_hand_is_right_or_caught(tmp_path, form, decay, route):
    model = in_form(form).eval()
    average = copy.deepcopy(model)
    average(BAGS)
    state = copy.deepcopy(average.state_dict()) if route == "by loading" else average.state_dict()
    for own, theirs in zip(state.values(), model.state_dict().values(), strict=True):
        (own.data if route == "through data" else own).copy_(decay * own + (1 - decay) * theirs)
    try:
        if route == "by loading":
            average.load_state_dict(state)
            sf.save(average, tmp_path)
        torch.testing.assert_close(average(BAGS), model(BAGS), atol=1e-4, rtol=1e-4)
    except sf.TensorError as error:
        assert "averaging" in str(error)


@torch.no_grad()
def test_another_layers_tensors_may_be_copied_in():
    layer, other = (sf.SparseLinear.from_dense(pruned_linear(16, 24, "2:4"), "nm") for _ in range(2))
    layer(X)
    for own, theirs in zip(layer.state_dict().values(), other.state_dict().values(), strict=True):
        own.copy_(theirs)
    assert torch.equal(layer(X), other(X))


WRITES = [
    lambda w: w.data[0].zero_(),
    lambda w: w[0].zero_(),
    lambda w: w.data[0][1:3].mul_(2),
    lambda w: w.data[0].__setitem__(0, 1.0),
    lambda w: w.detach().T.add_(1),
    lambda w: w.data.contiguous().view(-1).fill_(1),
    lambda w: w.data.float().cpu().clamp_(0, 1),
    lambda w: w.data.chunk(2)[1].zero_(),
    lambda w: [row.zero_() for row in w.data],
    lambda w: nn.init.normal_(w.data.narrow(0, 0, 1)),
    lambda w: torch.add(w[1], 1, out=w.data[0]),
    lambda w: torch._foreach_zero_([w.data]),
    lambda w: nn.functional.relu(w.data, inplace=True),
    lambda w: np.copyto(w.detach().numpy(), 0),
]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(("form", "index"), [("nm", 1), ("int8", 1), ("columns", 1), ("quantized", 0)])
def test_no_write_to_a_weight_is_lost(write, form, index):
    with pytest.raises(ValueError, match="read-only"):
        write(in_form(form)[index].weight)


def test_parts_of_a_weight_read_and_differentiate_like_tensors():
    dense = pruned_linear(16, 24, "2:4")
    layer = sf.SparseLinear.from_dense(dense, "nm")
    assert torch.equal(layer.weight.T[3], dense.weight.T[3]) and layer.weight[0].tolist() == dense.weight[0].tolist()
    assert type(layer.weight[0] * 2) is type(layer.weight[0].clone().zero_()) is torch.Tensor
    assert torch.equal(pickle.loads(pickle.dumps(layer.weight.data[2])), copy.deepcopy(layer.weight.data[2]))
    assert type(own := nn.Parameter(layer.weight.detach().cpu())) is nn.Parameter and not own.data.zero_().any()
    layer.weight[0].square().sum().backward()
    assert layer.values.grad.abs().sum().item() == pytest.approx(2 * dense.weight[0].abs().sum().item())


@pytest.mark.parametrize("settings", [{"layout": "nm"}, {"layout": "csr", "group_size": 16}, {"activations": "int8"}])
@pytest.mark.parametrize("grad", [False, True])
def test_a_write_through_the_scales_takes_effect(settings, grad):
    sf.compress(model := nn.Sequential(pruned_linear(40, 24, "2:4", bias=False)), weights="int8", **settings)
    x = X.clone().requires_grad_(grad)
    expected = model(x).detach()
    dict(model.named_buffers())["0.scales"].data.mul_(2)
    torch.testing.assert_close(model(x), 2 * expected)
    held = model[0].scales.data
    model(x)
    held.numpy()[39] = 0
    assert not model(x)[:, 39].any()


def with_lora():
    return peft.get_peft_model(tiny_models.llama(), peft.LoraConfig(r=8, target_modules=["q_proj", "up_proj"]))


def train_adapters(model):
    optimizer, ids = optim.SGD([p for p in model.parameters() if p.requires_grad], 1), torch.randint(16, (2, 8))
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()


@pytest.mark.parametrize("include", [None, "*", "*.q_proj"])
@pytest.mark.parametrize("settings", [{"layout": "nm"}, {"weights": "int8"}])
def test_adapters_are_left_alone_and_learn(include, settings):
    model = with_lora()
    for report in sf.prune(model, "2:4", include=include), sf.compress(model, include=include, **settings):
        changed = [layer.name for layer in report.layers if layer.action != "skipped"]
        assert any("base_layer" in name for name in changed) and not any("lora" in name for name in changed)
        assert "an adapter" in str(report)
    train_adapters(model)
    assert all(p.all() for name, p in model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("settings", [{"layout": "nm"}, {"weights": "int8"}])
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (tiny_models.llama, {"target_modules": ["q_proj", "up_proj"]}),
        (tiny_models.llama, {"target_modules": ["q_proj"], "use_dora": True}),
        (tiny_models.gpt2, {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    ],
)
def test_adapters_on_a_compressed_base_learn_as_on_a_dense_one(build, options, settings, tmp_path):
    sf.prune(model := build(), "2:4")
    sf.compress(model, **settings)
    sf.save(model, tmp_path / "base")
    ids, results = torch.randint(16, (2, 8)), []
    for base in densified(model), model:
        torch.manual_seed(0)
        train_adapters(adapted := peft.get_peft_model(base, peft.LoraConfig(r=4, **options)))
        with torch.no_grad():
            results.append(adapted(input_ids=ids).logits)
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)
    with pytest.warns(UserWarning, match="only the adapters"):
        adapted.save_pretrained(tmp_path / "adapters")
    base = sf.load(tmp_path / "base")
    with torch.no_grad():
        assert not torch.allclose(base(ids).logits, results[1], atol=1e-3)
        reopened = peft.PeftModel.from_pretrained(base, tmp_path / "adapters")
        torch.testing.assert_close(reopened(input_ids=ids).logits, results[1], atol=1e-4, rtol=1e-4)


def test_an_adapter_that_would_change_a_compressed_base_is_refused():
    sf.compress(model := tiny_models.llama(), weights="int8")
    with pytest.raises(sf.ConfigError, match="'pissa' changes the base"):
        peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights="pissa"))


def test_adapters_are_pruned_when_they_alone_are_named():
    assert all("lora_A" in name for name in actions(sf.prune(with_lora(), "2:4", include="*.lora_A"), "pruned"))


def test_a_layer_that_starts_at_zero_stays_able_to_learn():
    model = mlp()
    nn.init.zeros_(model[4].weight)
    assert "never learn" in actions(sf.compress(model, layout="csr"), "skipped")["4"]


def test_zeros_that_a_merge_has_filled_are_reported(tmp_path):
    sf.prune(model := with_lora(), "2:4")
    train_adapters(model)
    model = model.merge_and_unload()
    calls = (
        lambda: sf.save(model, tmp_path / "a"),
        lambda: sf.export(model, tmp_path / "b"),
        lambda: sf.compress(model),
    )
    for call in calls:
        with pytest.warns(UserWarning, match="apply_masks"):
            assert "zeros of model.layers.0.self_attn.q_proj" in str(call())
    sf.apply_masks(model)
    assert sf.save(model, tmp_path / "a").notes == ()
