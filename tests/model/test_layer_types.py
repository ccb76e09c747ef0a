"""Convolutions, attention, recurrent layers and the user's own: pruned, saved and loaded."""

import copy
import itertools
import pickle

import pytest
import torch
from torch import nn

import sparseframe as sf
import tiny_models
from support import Mixed, actions, plugin, snapshot


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("algorithm", ["1d", "2d_greedy", "2d_best"])
@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv2d, nn.Conv3d])
def test_masks_stay_within_each_group_and_kernel_position(kind, algorithm, groups):
    layer = kind(12, 10, 2, groups=groups)
    before = layer.weight.detach().clone()
    sf.prune(layer, "2:4", algorithm=algorithm)
    assert torch.equal(layer.weight, before * layer.weight_mask)
    for weight, mask in zip(before.flatten(2).chunk(groups), layer.weight_mask.flatten(2).chunk(groups), strict=True):
        for k in range(weight.shape[2]):
            assert torch.equal(mask[:, :, k], sf.create_mask(weight[:, :, k], "2:4", algorithm))


def test_narrow_convolutions_are_skipped_with_a_reason():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 8, 3, groups=2))
    skipped = actions(sf.prune(model, "2:4"), "skipped")
    assert list(skipped) == ["0", "1"] and "fewer than 4 input channels" in skipped["0"] and "too few" in skipped["1"]
    assert sf.prune(model, "2:4", include="0").sparsity == pytest.approx(1 / 3)
    assert (
        "would leave none"
        in actions(sf.prune(nn.Sequential(nn.Linear(4, 4), nn.Linear(16, 8)), "75% 4x4"), "skipped")["0"]
    )


def test_a_patch_embedding_is_an_embedding():
    skipped = actions(sf.prune(tiny_models.vit(), 0.5), "skipped")
    assert "an embedding" in skipped["vit.embeddings.patch_embeddings.projection"]


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (lambda: nn.LSTM(8, 12, 2, bidirectional=True, proj_size=4), 12),
        (lambda: nn.GRU(8, 12, 2, bias=False), 4),
        (lambda: nn.RNN(8, 8), 2),
        (lambda: nn.LSTMCell(8, 8), 2),
        (lambda: nn.MultiheadAttention(8, 2), 2),
        (lambda: nn.MultiheadAttention(8, 2, kdim=4, vdim=12), 4),
    ],
)
def test_every_matrix_of_recurrent_and_attention_layers(make, count):
    layer = make()
    expected = {k: v * sf.create_mask(v, "2:4") if v.dim() == 2 else v.clone() for k, v in layer.state_dict().items()}
    assert len(actions(sf.prune(layer, "2:4"), "pruned")) == count
    torch.testing.assert_close(layer.state_dict(), expected, atol=0, rtol=0)
    for counterpart in copy.deepcopy(layer).double(), pickle.loads(pickle.dumps(layer)):
        assert len(sf.apply_masks(counterpart).layers) == count


def test_globs_can_name_one_weight_of_a_layer():
    report = sf.prune(Mixed(), "2:4", include=["lstm", "attention"], exclude=["*.weight_hh_*"])
    assert list(actions(report, "pruned")) == ["attention.in_proj_weight", "attention.out_proj", "lstm.weight_ih_l0"]


def test_a_registered_type_and_its_subclasses(tmp_path):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.router = nn.Parameter(torch.randn(3, 6, 8)), nn.Parameter(torch.randn(8, 3))

    class Mine(Experts):
        pass

    with pytest.raises(sf.ConfigError, match="register_layer_type adds one"):
        sf.prune(Mine(), "2:4")
    sf.register_layer_type(Experts, "up", input_axis=-1, output_axis=1)
    sf.register_layer_type(Mine, ["router", "absent"], input_axis=0)
    layer = Mine()
    expected = torch.stack([sf.create_mask(expert, "2:4", "2d_best") for expert in layer.up])
    assert actions(sf.prune(layer, "2:4", algorithm="2d_best"), "skipped") == {"absent": "it has no parameter absent"}
    assert torch.equal(layer.up_mask, expected) and sf.check_sparsity(layer.router, "2:4", axis=0)
    sf.save(layer, tmp_path)
    assert torch.equal(sf.load(tmp_path, model=Mine()).up_mask, expected)


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ((int,), {}),
        ((nn.Linear(2, 2),), {}),
        ((nn.Bilinear, []), {}),
        ((nn.Bilinear, "a.b"), {}),
        ((nn.Bilinear,), {"input_axis": "1"}),
    ],
)
def test_bad_registrations_are_refused(arguments, options):
    with pytest.raises(sf.ConfigError):
        sf.register_layer_type(*arguments, **options)


def test_a_registered_axis_that_the_weight_lacks():
    class Flat(nn.Bilinear):
        pass

    sf.register_layer_type(Flat, input_axis=3)
    model = nn.Sequential(nn.Linear(8, 8), Flat(4, 4, 4))
    before = snapshot(model)
    with pytest.raises(sf.TensorError, match=r"1.weight: .* no axis"):
        sf.prune(model, "2:4")
    assert snapshot(model) == before


def test_a_layers_own_mask_is_not_taken_for_ours():
    layer = nn.LSTMCell(4, 4)
    layer.register_buffer("weight_hh_mask", torch.zeros(16, 4, dtype=torch.bool), persistent=False)
    assert "of its own" in actions(sf.prune(layer, "2:4"), "skipped")["weight_hh"]
    assert [entry.name for entry in sf.remove_masks(layer).layers] == ["weight_ih"]


@pytest.mark.parametrize("pattern", ["2:4", 0.97, "50% 4x4"])
def test_they_save_smaller_and_load_with_their_masks(tmp_path, pattern):
    model = Mixed(32).eval()
    model.conv.to(memory_format=torch.channels_last)
    sf.prune(model, pattern)
    report = sf.save(model, tmp_path)
    assert report.weight_bytes < 0.6 * report.dense_bytes
    with torch.device("meta"):
        fresh = Mixed(32).eval()
    sf.load(tmp_path, model=fresh)
    both = [dict(itertools.chain(m.named_parameters(), m.named_buffers())) for m in (fresh, model)]
    torch.testing.assert_close(*both, atol=0, rtol=0)
    x = torch.randn(2, 32, 4, 4)
    torch.testing.assert_close(fresh(x), model(x))


def test_compress_takes_them_too():
    model = Mixed()
    sf.prune(model, "2:4")
    assert {"conv", "lstm.hh_l0"} < set(actions(sf.compress(model, layout="nm"), "compressed"))


@pytest.mark.parametrize("channels", [6, 8])
def test_plugins_that_know_only_matrices_work_on_a_convolution(registry, channels):
    def in_chunks(weight, statistics, pattern, select):
        return weight, torch.cat([select(part.abs(), pattern) for part in weight.split(8, 1)], 1)

    def viewing(scores, pattern):
        return sf.create_mask(scores.view(-1).view(scores.shape), pattern)

    algorithm = sf.MaskAlgorithm(name="viewing", summary="", checker="1d", target=viewing)
    registry.register(
        plugin(pruners=[sf.Pruner(name="chunks", summary="", target=in_chunks)], mask_algorithms=[algorithm]), "t"
    )
    for options in {"method": "chunks"}, {"algorithm": "viewing"}:
        layer = nn.Conv2d(channels, 8, 3)
        expected = sf.create_mask(layer.weight, "2:4")
        sf.prune(layer, "2:4", **options)
        assert torch.equal(layer.weight_mask, expected)
