"""What a metric implements. It compares a model's outputs with the right answers, or with the dense model's."""

import abc
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor, nn

from sparseframe.model.batch import Batch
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
    :ivar owners: For each of those, the number of the example that each of its vectors belongs to.
    :ivar answers: What the task's `answer` has made of the output, such as generated texts.
    """

    output: Any
    scores: Tensor
    ranks: bool
    labels: Tensor | None
    batch: Batch
    compared: list[Tensor]
    owners: list[Tensor]
    answers: Any = None


def predict(model: nn.Module, batch: Batch, mask_token: int | None = None) -> Prediction:
    output = batch.run(model)
    found = outputs_of(output, model, batch)
    padding = Padding(model, batch)

    def counted(part: Tensor) -> Tensor:
        if mask_token is None:
            return padding.dropped_from(part, part.dim() - 1, "decoder")
        return part[batch.by_name(model)["input_ids"] == mask_token]

    parts = (found.scores, *found.others) if mask_token is None else (found.scores,)
    return Prediction(
        output=output,
        scores=found.scores,
        ranks=found.ranks,
        labels=None if batch.labels is None else torch.as_tensor(batch.labels, device=found.scores.device),
        batch=batch,
        compared=[counted(part) for part in parts],
        owners=[counted(_owners(part, batch)).flatten().cpu() for part in parts],
    )


def _owners(part: Tensor, batch: Batch) -> Tensor:
    """With a last axis of one. If the first axis is not that of the examples, the first example owns it all."""
    owners = torch.zeros(*part.shape[:-1], 1, dtype=torch.long, device=part.device)
    if part.dim() > 1 and part.shape[:1] == batch.shape[:1]:
        owners.movedim(0, -1).copy_(torch.arange(len(part)))
    return owners


class Metric(abc.ABC):
    """A measure of quality. `observe` keeps a little of each batch, and `score` turns all of that into one number.

    By default it is a fraction, of which more is better. Override `loss` and `text` for any other.

    :cvar name: Its name in reports.
    :cvar unit: What `count` counts.
    :cvar of_dense: For a metric that compares with the dense model, and needs no labels: that model's own value.
    :cvar labels_optional: Whether, without labels, it takes the dense model's answers for the right ones.
    :ivar chance: The value of a model that knows nothing, if that can be told.
    """

    name: ClassVar[str]
    unit: ClassVar[str] = "output"
    of_dense: ClassVar[float | None] = None
    labels_optional: ClassVar[bool] = False
    chance: float | None = None
    _is_share: ClassVar[bool] = False  # of answers that are right, each of which changes by a leap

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

    def collect(self, observations: Sequence[Any]) -> Sequence[Any]:
        """Do once what needs all batches, such as ranking passages.

        The interval comes from scoring samples of the result: of its rows if it holds tensors, and else of its items.

        :param observations: One from `observe` for each batch.
        :returns: What `score` and `count` get. By default, the observations.
        """
        return observations

    @abc.abstractmethod
    def score(self, observations: Sequence[Any]) -> float:
        """Compute the metric.

        :param observations: What `collect` returned, or a sample of it.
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


class Ratio(Metric):
    """An observation has a row for each example, with a sum and a count. The value is the one over the other."""

    def collect(self, observations: Sequence[Any]) -> Sequence[Tensor]:
        return [torch.cat([torch.as_tensor(each, dtype=torch.float64).cpu() for each in observations])]

    def score(self, observations: Sequence[Tensor]) -> float:
        total, count = torch.cat(list(observations)).sum(0).tolist()
        return total / count if count else math.nan

    def count(self, observations: Sequence[Tensor]) -> int:
        return round(sum(float(rows[:, 1].sum()) for rows in observations))
