"""`recover` with the user's loss."""

import copy

import pytest
import torch

import sparseframe as sf
import tiny_models
from support import mlp, snapshot


def pair(build=mlp):
    sf.prune(model := copy.deepcopy(dense := build()), "2:4")
    return model, dense


def towards_ones(output, teacher_output, batch):
    return (output - 1).square().mean()


def test_the_loss_decides_what_is_learnt():
    model, dense = pair()
    x = torch.randn(64, 24)
    before = towards_ones(model(x), None, None)
    report = sf.recover(model, dense, [x], steps=200, reconstruction=0, pace=10, loss=towards_ones)
    assert towards_ones(model(x), None, None) < 0.05 * before and sf.check_masks(model)
    assert report.after > report.before and "lower pace" not in str(report)


def test_it_gets_the_batches_as_they_were_given_and_both_outputs():
    model, dense = pair(tiny_models.classifier)
    mask = torch.tensor([[1, 1, 1], [1, 1, 0]])
    given = {"input_ids": torch.tensor([[1, 2, 3], [4, 5, 0]]), "attention_mask": mask}
    seen = []

    def loss(output, teacher_output, batch):
        seen.append(batch.labels.tolist())
        torch.testing.assert_close(teacher_output.logits, dense(**given).logits.detach())
        return torch.nn.functional.cross_entropy(output.logits, batch.labels)

    sf.recover(model, dense, [given | {"labels": torch.tensor([1, 0])}], steps=4, reconstruction=0.5, loss=loss)
    assert seen == [[1, 0]] * 4  # two steps, and a judgement before and after


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"loss": "kl"}, "expected a function"),
        ({"loss": towards_ones, "reconstruction": 1}, "leaves that no step"),
        ({"loss": lambda output, *_: output}, "one number"),
        ({"loss": lambda _, teacher_output, batch: teacher_output.sum()}, "has a gradient"),
        ({"loss": lambda *_: torch.ones(1, requires_grad=True)}, "does not depend on the model"),
        ({"loss": lambda *_: 1 / 0}, "the loss fails on a batch .* ZeroDivisionError"),
    ],
)
def test_a_wrong_loss_changes_nothing(keywords, message):
    model, dense = pair()
    before = snapshot(model)
    with pytest.raises(sf.ConfigError, match=message):
        sf.recover(model, dense, [torch.randn(4, 24)], steps=10, **keywords)
    assert snapshot(model) == before


def test_progress_of_another_loss_is_not_resumed(tmp_path):
    model, dense = pair()
    data = [torch.randn(4, 24)]

    def towards(goal):
        return lambda output, *_: (output - goal).square().mean()

    losses = None, towards(1), towards(1), towards(2)
    reports = [sf.recover(copy.deepcopy(model), dense, data, steps=10, loss=loss, folder=tmp_path) for loss in losses]
    assert [report.resumed for report in reports] == [False, False, True, False]


def test_a_loss_cannot_change_the_callers_labels():
    labels = torch.zeros(4, 1)
    data = [{"input": torch.randn(4, 24), "labels": labels}]
    sf.recover(*pair(), data, steps=4, reconstruction=0, loss=lambda y, _, batch: (y - batch.labels.add_(1)).sum())
    assert not labels.any()
