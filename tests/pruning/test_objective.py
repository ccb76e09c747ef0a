"""Pruning, rounding and recovering for the model's output."""

import copy

import pytest
import torch
from torch import nn

import sparseframe as sf
import tiny_models
from sparseframe.calibration.augmentation import Augmenter
from sparseframe.calibration.data import prepare
from sparseframe.compression.compensation import compensated
from sparseframe.model.process_group import ProcessGroup
from support import mlp, snapshot


def correlated(rows, width=24):
    mixing = torch.randn(width, width, generator=torch.Generator().manual_seed(1)) * 0.8 ** torch.arange(width)[:, None]
    return torch.randn(rows, width) @ mixing


@torch.no_grad()
def error(model, dense, x):
    return float((model(x) - dense(x)).norm() / (dense(x) - dense(x).mean(0)).norm())


@pytest.mark.parametrize("pattern", ["2:4", 0.7, "60% in 1x4 blocks"])
def test_the_models_output_is_nearer_on_other_data(pattern):
    dense = mlp()
    errors = {}
    for objective in "layer", "model":
        sf.prune(model := copy.deepcopy(dense), pattern, "admm", correlated(2048).split(256), objective=objective)
        assert sf.check_masks(model) and sf.check_sparsity(model[2].weight, pattern)
        errors[objective] = error(model, dense, correlated(1024))
    assert errors["model"] < 0.9 * errors["layer"]


def test_tokens_that_are_not_read_do_not_count():
    class First(nn.Sequential):
        def forward(self, x):
            return super().forward(x)[:, 0]

    dense = First(nn.Linear(16, 8))
    x = 10 * torch.randn(512, 5, 16)
    x[:, 0] = torch.randn(512, 16) * (torch.arange(16) % 2)
    sf.prune(model := copy.deepcopy(dense), "2:4", "admm", [x])
    assert error(model, dense, x) < 0.01


def test_a_model_without_a_gradient_says_so():
    class Detached(nn.Sequential):
        def forward(self, x):
            return super().forward(x).detach()

    model = Detached(*mlp())
    other = copy.deepcopy(model)
    data = [correlated(256)]
    assert "fitted to its own output, since no gradient" in sf.prune(model, "2:4", "admm", data).notes[0]
    sf.prune(other, "2:4", "admm", data, objective="layer")
    assert snapshot(model, ids=False) == snapshot(other, ids=False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"objective": "whole"}, "objective"),
        ({"method": "magnitude", "objective": "model"}, "needs data"),
        ({"batches": 0}, "batches"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(sf.ConfigError, match=message):
        sf.prune(mlp(), "2:4", **{"method": "admm", "data": [correlated(8)]} | arguments)


@pytest.mark.parametrize("group_size", [None, 16])
@pytest.mark.parametrize("pattern", [None, "2:4", 0.9])
def test_compensation_keeps_the_zeros_and_lowers_the_error(group_size, pattern):
    dense = nn.Sequential(nn.Linear(200, 32))
    if pattern:
        sf.prune(dense, pattern)
    errors = []
    for data in None, [correlated(4096, 200)]:
        sf.compress(model := copy.deepcopy(dense), weights="int8", group_size=group_size, data=data)
        assert not model[0].weight[dense[0].weight == 0].any()
        errors.append(error(model, dense, correlated(1024, 200)))
    assert errors[1] < (0.9 if pattern == 0.9 else 0.6) * errors[0]


def test_inputs_with_nothing_in_common_are_rounded_to_the_nearest():
    weight = torch.randn(8, 140)
    squares = torch.rand(1, 140)
    statistics = sf.Statistics(samples=999, squares=squares, hessian=squares.diag_embed())
    found = compensated(weight, sf.Precision(weights="int8"), statistics)
    assert torch.equal(found.codes, (weight / found.scales).round().to(torch.int8))


@pytest.mark.parametrize("loss", [None, lambda output, expected, batch: (output - expected).square().mean()])
@pytest.mark.parametrize("sparsity", [0.3, 0.9])
def test_recovery_that_does_harm_changes_nothing(loss, sparsity):
    dense = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 8))
    data = torch.randn(16, 32, 256).unbind()
    sf.prune(model := copy.deepcopy(dense), sparsity)
    before = snapshot(model)
    report = sf.recover(model, dense, data, steps=6, pace=1000, loss=loss)
    assert "stays as it was" in report.notes[-1] and report.after == report.before
    assert snapshot(model) == before


def test_recovery_is_judged_on_batches_that_it_does_not_train_on():
    dense = mlp()
    sf.prune(model := copy.deepcopy(dense), "2:4")
    data = torch.randn(32, 4, 24).unbind()
    seen = []
    sf.recover(
        model,
        dense,
        data,
        steps=60,
        reconstruction=0,
        loss=lambda y, t, b: seen.append(float(b.args[0].sum())) or (y - t).square().mean(),
    )
    assert len(seen) == 64 and seen[:2] == seen[-2:] and not set(seen[:2]) & set(seen[2:-2])


def test_made_up_texts_keep_their_shape_and_their_special_tokens():
    model = tiny_models.classifier()
    tokens = tiny_models.piece_tokenizer()(tiny_models.texts(60), padding=True, return_tensors="pt")
    data = prepare(model, [tokens], ProcessGroup())
    drawn = Augmenter(model, data).drawn(data, 40, 0, is_sure=False).batches
    rows = [tuple(row.tolist()) for batch in drawn for row in batch.kwargs["input_ids"]]
    assert len(drawn) == 40 and len(set(rows)) > 200
    assert all(row[0] == 2 and row[-1] == 3 and not {0, 2, 3} & set(row[1:-1]) for row in rows)


@pytest.mark.parametrize("build", [tiny_models.classifier, tiny_models.vit])
def test_recovery_makes_up_inputs_on_request(build):
    dense = build()
    sf.prune(model := copy.deepcopy(dense), "2:4")
    seen = set()
    dense.register_forward_pre_hook(
        lambda _, a, k: seen.add(next(iter(k.values())).numpy().tobytes()), with_kwargs=True
    )
    sf.recover(model, dense, tiny_models.batches(dense, 1), steps=10, reconstruction=0, made_up=1)
    assert len(seen) == 11
    sf.prune(plain := mlp(), "2:4")
    with pytest.raises(sf.ConfigError, match="made_up needs texts or pictures"):
        sf.recover(plain, mlp(), [correlated(8)], made_up=0.5)
