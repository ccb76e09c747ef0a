"""Metrics, which compare a model's outputs with the right answers, or with those of the dense model."""

import abc
import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor, nn

from sparseframe.errors import ConfigError
from sparseframe.model.batch import IGNORED, Batch
from sparseframe.model.outputs import outputs_of
from sparseframe.model.padding import Padding


@attrs.frozen(kw_only=True, eq=False)
class Prediction:
    """What a model has computed for one batch.

    :ivar output: What the model returned.
    :ivar scores: The main tensor in that, such as the logits, as float32.
    :ivar ranks: Whether the last axis of the scores ranks classes or tokens.
    :ivar labels: The right answers, or None. A label of -100 does not count.
    :ivar batch: The model's `args` and `kwargs`.
    :ivar compared: The scores and any other results, without padding. Of a masked language model, only the scores at
        its masked tokens.
    """

    output: Any
    scores: Tensor
    ranks: bool
    labels: Tensor | None
    batch: Batch
    compared: list[Tensor]


def predict(model: nn.Module, batch: Batch, mask_token: int | None = None) -> Prediction:
    output = batch.run(model)
    found = outputs_of(output, model, batch)
    if mask_token is None:
        padding = Padding(model, batch)
        compared = [padding.dropped_from(part, part.dim() - 1, "decoder") for part in (found.scores, *found.others)]
    else:
        compared = [found.scores[batch.by_name(model)["input_ids"] == mask_token]]
    labels = None if batch.labels is None else torch.as_tensor(batch.labels, device=found.scores.device)
    return Prediction(
        output=output, scores=found.scores, ranks=found.ranks, labels=labels, batch=batch, compared=compared
    )


class Metric(abc.ABC):
    """A measure of quality. `observe` keeps a little of each batch, and `score` turns all of that into one number.

    By default it is a fraction, of which more is better. Override `loss` and `text` for any other.

    :cvar name: Its name in reports.
    :cvar unit: What `count` counts.
    :cvar of_dense: For a metric that compares with the dense model, and needs no labels: that model's own value.
    """

    name: ClassVar[str]
    unit: ClassVar[str] = "output"
    of_dense: ClassVar[float | None] = None

    def check(self, first: Prediction, labels: Sequence[Tensor]) -> None:  # noqa: B027
        """Check the data before any step has run.

        :param first: The dense model's prediction for the first batch.
        :param labels: Those of all batches that have any.
        :raises ConfigError: If they do not go together.
        """

    @abc.abstractmethod
    def observe(self, prediction: Prediction, dense: Prediction) -> Any:
        """Keep what `score` needs of one batch.

        :param prediction: That of the model which is being scored.
        :param dense: That of the model from before the steps.
        :returns: Usually a tensor with a row for each example. None if the metric does not apply, as without labels.
        """

    @abc.abstractmethod
    def score(self, observations: Sequence[Any]) -> float:
        """Compute the metric.

        :param observations: One from `observe` for each batch.
        :returns: Its value on all of the data.
        """

    def count(self, observations: Sequence[Any]) -> int:
        """Count what the value rests on.

        :param observations: As for `score`.
        :returns: By default, the sum of their lengths.
        """
        return sum(map(len, observations))

    def loss(self, before: float, after: float) -> float:
        """Say how much quality is gone, for `gate.max_loss`.

        :param before: The dense model's value.
        :param after: The result's value.
        :returns: By default, the percentage points lost.
        """
        return 100 * (before - after)

    def text(self, value: float) -> str:
        """Format a value for reports.

        :param value: What `score` gave.
        :returns: By default, a percentage.
        """
        return f"{value:.1%}"


class Accuracy(Metric):
    """The fraction of top predictions that are the label."""

    name = "accuracy"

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
        return _is_top(prediction.scores, labels)[labels != IGNORED]

    def score(self, observations: Sequence[Tensor]) -> float:
        return _mean(observations)


class Perplexity(Metric):
    """The exponential of the mean loss of predicting each next token. Its loss is in percent."""

    name = "perplexity"
    unit = "token"
    check = Accuracy.check

    def observe(self, prediction: Prediction, dense: Prediction) -> Tensor | None:
        if prediction.labels is None:
            return None
        targets = _checked(prediction.labels, prediction.scores)[:, 1:].flatten()
        losses = nn.functional.cross_entropy(prediction.scores[:, :-1].flatten(0, 1), targets, reduction="none")
        return losses[targets != IGNORED]

    def score(self, observations: Sequence[Tensor]) -> float:
        return math.exp(min(_mean(observations), 700))

    def loss(self, before: float, after: float) -> float:
        return 100 * (after / before - 1)

    def text(self, value: float) -> str:
        return f"{value:,.2f}"


class Agreement(Metric):
    """The fraction of top predictions that are the dense model's."""

    name = "agreement"
    of_dense = 1.0

    def observe(self, prediction: Prediction, dense: Prediction) -> Tensor | None:
        if not dense.ranks:
            return None
        expected = dense.compared[0].argmax(-1)
        if prediction.compared[0].shape != dense.compared[0].shape:
            return torch.zeros(expected.numel(), device=expected.device)
        return _is_top(prediction.compared[0], expected).flatten()

    def score(self, observations: Sequence[Tensor]) -> float:
        return _mean(observations)


class OutputError(Metric):
    """The norm of the change in the outputs, over the norm of the dense model's. Of several outputs, the largest."""

    name = "output_error"
    of_dense = 0.0

    def observe(self, prediction: Prediction, dense: Prediction) -> tuple[int, Tensor]:
        changes = [_squared_change(*pair).double() for pair in zip_longest(dense.compared, prediction.compared)]
        return math.prod(dense.compared[0].shape[:-1]), torch.stack(changes)

    def score(self, observations: Sequence[tuple[int, Tensor]]) -> float:
        changes, norms = nn.utils.rnn.pad_sequence([sums for _, sums in observations]).sum(1).T
        return float((changes / norms.where(norms != 0, 1)).sqrt().max())

    def count(self, observations: Sequence[tuple[int, Tensor]]) -> int:
        return sum(rows for rows, _ in observations)

    def loss(self, before: float, after: float) -> float:
        return 100 * after


def _mean(observations: Sequence[Tensor]) -> float:
    return float(torch.cat([each.cpu().double() for each in observations]).mean())


def _is_top(scores: Tensor, classes: Tensor) -> Tensor:
    return (scores.argmax(-1) == classes) & ~scores.isnan().any(-1)


def _squared_change(expected: Tensor | None, found: Tensor | None) -> Tensor:
    """That and the squared norm. An output of another shape, such as a detector's that finds less, is all change."""
    if expected is None or found is None or expected.shape != found.shape:
        sizes = [float(each.square().sum()) for each in (expected, found) if each is not None]
        return torch.tensor([max(sizes), sizes[0]])
    is_finite = expected.isfinite()  # a model may rule classes out with minus infinity
    change = (found - expected).where(is_finite | (found != expected), 0)
    return torch.stack([change.square().sum(), expected.where(is_finite, 0).square().sum()]).cpu()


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
