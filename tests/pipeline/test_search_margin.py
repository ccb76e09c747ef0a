"""When a candidate passes, against simulated classifiers whose true loss is known."""

import attrs
import pytest
import torch

from sparseframe.pipeline.search.candidates import Candidate, Goal, Standing
from sparseframe.pipeline.search.margin import Answers

FIRST = Candidate(number=0, kind="shrink", about="", precision=0, speed=2, score=0, loss=0.4, error=0.3, distance=1)


def test_a_lucky_score_does_not_pass():
    unlucky = attrs.evolve(FIRST, number=1, speed=3, loss=2.5, distance=3)
    lucky = attrs.evolve(FIRST, number=2, speed=4, loss=0.1, distance=4)
    narrow = attrs.evolve(FIRST, number=3, speed=2.5, loss=0.9)
    standing = Standing(Goal(max_loss=1), [FIRST, unlucky, lucky, narrow])
    assert standing.best == FIRST and 1 <= standing.distance < 3


def test_int8_that_has_passed_stays_passed():
    root = attrs.evolve(FIRST, kind="compress", loss=0, error=0.56)
    other = attrs.evolve(FIRST, number=1, speed=3, loss=1.83, error=1.03, distance=2)
    assert Standing(Goal(max_loss=1), [root, other], Answers(count=436, wrong=9)).best == root


def chosen_loss(count, wrong):
    """A normal margin decides each answer. Each candidate adds more noise, of which half is the same for all.

    Some examples get more of it than others, and in some runs very much more.
    """
    normal = torch.distributions.Normal(0.0, 1.0)
    mean = -normal.icdf(torch.tensor(wrong / 100))
    unevenness = 1.2 * torch.rand(())
    margins, common, sizes = mean + torch.randn(count), torch.randn(count), (unevenness * torch.randn(count)).exp()
    candidates = []
    for number in range(32):
        noise = 0.02 * 1.12**number
        changed = margins + noise * sizes * (common + torch.randn(count)) / 2**0.5
        lost = 100 * ((margins > 0).float() - (changed > 0).float())
        measured = {"loss": float(lost.mean()), "error": float(lost.std()) / count**0.5, "distance": noise**2}
        candidates.append(attrs.evolve(FIRST, number=number, speed=number, **measured))
    answers = Answers(count=count, wrong=100 * float((margins <= 0).float().mean()))
    best = Standing(Goal(max_loss=1), candidates, answers).best
    variances = (best.distance if best else 0) * (2 * unevenness * torch.randn(4000)).exp()
    return 100 * float(normal.cdf(-mean / (1 + variances).sqrt()).mean()) - wrong


@pytest.mark.parametrize(("count", "wrong"), [(200, 12), (500, 3), (500, 10), (500, 30), (5000, 10)])
def test_the_true_loss_is_mostly_within_the_limit_and_uses_a_good_part_of_it(count, wrong):
    losses = torch.tensor([chosen_loss(count, wrong) for _ in range(100)])
    assert (losses > 1).float().mean() <= 0.16 and losses.max() < 2 and losses.mean() > 0.15


def test_a_ruined_candidate_sends_the_next_one_far_back():
    root = attrs.evolve(FIRST, kind="compress", loss=0, error=0, distance=0.0004)
    ruined = attrs.evolve(FIRST, number=1, speed=4, loss=75, error=3.2, distance=3.3)
    assert 0.01 < Standing(Goal(max_loss=1), [root, ruined], Answers(count=200, wrong=11)).distance < 0.06
