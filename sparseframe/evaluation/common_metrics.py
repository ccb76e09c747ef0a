"""The metrics that need nothing but a model's scores, and perhaps class numbers."""

import math
from collections.abc import Sequence
from itertools import zip_longest

import torch
from torch import Tensor, nn

from sparseframe.errors import ConfigError
from sparseframe.evaluation.metrics import Metric, Prediction, Ratio
from sparseframe.model.batch import IGNORED

_VALUES_AT_ONCE = 2**20


class Accuracy(Ratio):
    """The fraction of top predictions that are the label."""

    name = "accuracy"
    _is_share = True

    def check(self, first: Prediction, labels: Sequence[Tensor]) -> None:
        if first.labels is not None:
            _checked(first.labels, first.scores)
            if not first.ranks:
                raise ConfigError(
                    "accuracy needs a score for each class, and the model gives none; leave the labels out"
                )
        for each in labels:
            _class_numbers(each, first.scores.shape[-1])

    def observe(self, prediction: Prediction, dense: Prediction) -> Tensor | None:
        if prediction.labels is None:
            return None
        labels = _checked(prediction.labels, prediction.scores)
        self.chance = 1 / prediction.scores.shape[-1]
        return _by_row(top(prediction.scores) == labels, labels != IGNORED)


class MacroF1(Metric):
    """The mean F1 of the classes that are among the labels or the predictions."""

    name = "macro_f1"
    labels_optional = True

    def observe(self, prediction: Prediction, dense: Prediction) -> Tensor | None:
        if not dense.ranks or dense.scores.dim() != 2 or prediction.scores.shape != dense.scores.shape:
            return None
        labels = top(dense.scores) if dense.labels is None else _checked(dense.labels, dense.scores)
        return torch.stack([labels, top(prediction.scores)], 1)[labels >= 0].cpu()

    def score(self, observations: Sequence[Tensor]) -> float:
        rows = torch.cat(list(observations)) + 1  # so that no answer, which is -1, has a count too
        labels, predicted = rows.T
        both = rows.flatten().bincount()[1:]
        hits = labels[labels == predicted].bincount(minlength=len(both) + 1)[1:]
        return float((2 * hits.double() / both)[both > 0].mean())


class Perplexity(Ratio):
    """The exponential of the mean loss of predicting each next token. Its loss is in percent."""

    name = "perplexity"
    unit = "token"
    check = Accuracy.check

    def observe(self, prediction: Prediction, dense: Prediction) -> Tensor | None:
        if prediction.labels is None:
            return None
        targets = _checked(prediction.labels, prediction.scores)[:, 1:]
        scores = prediction.scores[:, :-1].flatten(0, 1)
        bands = _bands(scores)
        pairs = zip(bands, targets.flatten().split(list(map(len, bands))), strict=True)
        losses = torch.cat([nn.functional.cross_entropy(*pair, reduction="none") for pair in pairs])
        return _by_row(losses.view_as(targets), targets != IGNORED)

    def score(self, observations: Sequence[Tensor]) -> float:
        return math.exp(min(super().score(observations), 700))

    def loss(self, before: float, after: float) -> float:
        return 100 * (after / before - 1)

    def text(self, value: float) -> str:
        return f"{value:,.2f}"


class Agreement(Ratio):
    """The fraction of top predictions that are the dense model's."""

    name = "agreement"
    _is_share = True
    of_dense = 1.0

    def observe(self, prediction: Prediction, dense: Prediction) -> Tensor | None:
        if not dense.ranks:
            return None
        expected = dense.compared[0].argmax(-1)
        is_alike = prediction.compared[0].shape == dense.compared[0].shape
        agrees = top(prediction.compared[0]) == expected if is_alike else torch.zeros_like(expected)
        return _by_owner([agrees, torch.ones_like(agrees)], dense.owners[0])


class OutputError(Metric):
    """The norm of the change in the outputs, over the norm of the dense model's. Of several outputs, the largest.

    An example's row has its count of vectors, and then for each output the squared change and the squared norm.
    """

    name = "output_error"
    of_dense = 0.0

    def observe(self, prediction: Prediction, dense: Prediction) -> Tensor:
        outputs = zip_longest(dense.compared, prediction.compared, dense.owners)
        counts = _by_owner([torch.ones_like(dense.owners[0])], dense.owners[0])
        parts = [counts, *(_squared_change(*output) for output in outputs)]
        rows = max(map(len, parts))
        return torch.cat([nn.functional.pad(part, (0, 0, 0, rows - len(part))) for part in parts], 1)

    def collect(self, observations: Sequence[Tensor]) -> Sequence[Tensor]:
        width = max(rows.shape[1] for rows in observations)
        return [torch.cat([nn.functional.pad(rows, (0, width - rows.shape[1])) for rows in observations])]

    def score(self, observations: Sequence[Tensor]) -> float:
        changes, norms = torch.cat(list(observations)).sum(0)[1:].view(-1, 2).T
        return float((changes / norms.where(norms != 0, 1)).sqrt().max())

    def count(self, observations: Sequence[Tensor]) -> int:
        return round(sum(float(rows[:, 0].sum()) for rows in observations))

    def loss(self, before: float, after: float) -> float:
        return 100 * after


def top(scores: Tensor) -> Tensor:
    """The best class along the last axis, or -1 where a score is NaN."""
    return scores.argmax(-1).masked_fill(scores.isnan().any(-1), -1)


def _by_row(values: Tensor, counts: Tensor) -> Tensor:
    """For each example, the sum of the values that count, and how many do."""
    both = torch.stack([values.cpu().double().where(counts.cpu(), 0), counts.cpu().double()], -1)
    return both.view(len(both), -1, 2).sum(1)


def _by_owner(columns: Sequence[Tensor], owners: Tensor) -> Tensor:
    values = torch.stack([column.flatten().cpu().double() for column in columns], 1)
    return values.new_zeros(int(owners.max()) + 1 if len(owners) else 0, len(columns)).index_add_(0, owners, values)


def _squared_change(expected: Tensor | None, found: Tensor | None, owners: Tensor) -> Tensor:
    """That and the squared norm. An output of another shape, such as a detector's that finds less, is all change."""
    if expected is None or found is None or expected.shape != found.shape:
        sizes = [float(each.square().sum()) for each in (expected, found) if each is not None]
        return torch.tensor([[max(sizes), sizes[0]]], dtype=torch.float64)
    sums = []
    for old, new in zip(_bands(expected), _bands(found), strict=True):
        is_finite = old.isfinite()  # a model may rule classes out with minus infinity
        change = (new - old).where(is_finite | (new != old), 0)
        sums.append(torch.stack([change.square().sum(-1), old.where(is_finite, 0).square().sum(-1)]))
    return _by_owner(list(torch.cat(sums, 1)), owners)


def _bands(vectors: Tensor) -> Sequence[Tensor]:
    """Few enough at a time for their temporaries to stay small."""
    height = max(1, _VALUES_AT_ONCE // max(1, vectors.shape[-1]))
    return torch.split(torch.atleast_2d(vectors).flatten(0, -2), height)


def _checked(labels: Tensor, scores: Tensor) -> Tensor:
    if labels.shape != scores.shape[:-1]:
        raise ConfigError(f"labels of shape {list(labels.shape)} do not go with outputs of shape {list(scores.shape)}")
    return _class_numbers(labels, scores.shape[-1])


def _class_numbers(labels: Tensor, classes: int) -> Tensor:
    if classes == 1:
        raise ConfigError("accuracy needs a score for each class, and the model gives one number; leave the labels out")
    numbers = labels.long()
    if ((numbers != labels) | (numbers >= classes) | ((numbers < 0) & (numbers != IGNORED))).any():
        raise ConfigError(f"labels must be whole numbers from 0 to {classes - 1}")
    return numbers
