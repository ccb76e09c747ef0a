"""Runs a task's metrics on a model, and on its copy from before the steps."""

from collections.abc import Iterable, Sequence
from typing import Any

import attrs
from torch import nn

from sparseframe.errors import blamed
from sparseframe.evaluation.bootstrap import loss_interval
from sparseframe.evaluation.metrics import Metric, Prediction, predict
from sparseframe.evaluation.tasks.base import Evaluator
from sparseframe.model.batch import Batch
from sparseframe.model.decoding import with_decoder_inputs
from sparseframe.model.offload import OffloadStore

_POINTS_ABOVE_CHANCE = 5
_TENSORS = "output", "scores", "labels", "compared", "owners"
_KNOWN_BYTES = 2**30


@attrs.frozen(kw_only=True)
class Quality:
    """The values of one `metric`, over `count` examples or tokens of `data`.

    `loss` is what `gate.max_loss` would limit, and `interval` its paired bootstrap interval at 95%. `against_dense`
    says that the dense model's answers were taken for the right ones.
    """

    metric: str
    before: float
    after: float
    count: int
    data: str
    loss: float
    interval: tuple[float, float] | None
    against_dense: bool
    definition: Metric = attrs.field(repr=False, eq=False, metadata={"data": False})

    @property
    def is_at_chance(self) -> bool:
        """Whether even the dense model has no quality to lose, as when the labels do not go with it."""
        chance = self.definition.chance
        return chance is not None and self.definition.loss(self.before, chance) < _POINTS_ABOVE_CHANCE


class Known:
    """The dense model's predictions by the number of their batch, as many as fit a temporary file."""

    def __init__(self) -> None:
        self._store = OffloadStore(memory_share=1 / 16)
        self._answers = dict[int, tuple[Batch | None, bool, Any]]()

    def get(self, number: int, batch: Batch) -> Prediction | None:
        if number not in self._store:
            return None
        completed, ranks, answers = self._answers[number]
        return Prediction(batch=completed or batch, ranks=ranks, answers=answers, **self._store.get(number))

    def put(self, number: int, batch: Batch, prediction: Prediction) -> None:
        if self._store.bytes < _KNOWN_BYTES:
            self._store.put(number, {key: getattr(prediction, key) for key in _TENSORS})
            completed = None if prediction.batch is batch else prediction.batch
            self._answers[number] = completed, prediction.ranks, prediction.answers


def measure_quality(
    before: nn.Module,
    after: nn.Module,
    task: Evaluator,
    metrics: Sequence[Metric],
    batches: Iterable[Batch],
    data: str,
    mask_token: int | None = None,
    known: Known | None = None,
) -> tuple[Quality, ...]:
    """Each of the metrics that applies, in order. With a `mask_token`, only its positions are compared."""
    observed: list[tuple[list[Any], list[Any]]] = [([], []) for _ in metrics]
    has_labels = False
    for number, batch in enumerate(batches):
        has_labels |= batch.labels is not None or any(example.label is not None for example in batch.examples)
        dense = None if known is None else known.get(number, batch)
        if dense is None:
            dense = answered(task, before, with_decoder_inputs(before, [batch])[0], mask_token)
            if known is not None:
                known.put(number, batch, dense)
        prediction = dense if after is before else answered(task, after, dense.batch, mask_token)
        for metric, (old, new) in zip(metrics, observed, strict=True):
            with blamed(f'the metric "{metric.name}"'):
                observation = metric.observe(prediction, dense)
                if observation is not None:
                    new.append(observation)
                    old.append(metric.observe(dense, dense) if metric.of_dense is None else None)
        del dense, prediction  # a language model's logits may take gigabytes
    found = (compared(metric, *both, data, has_labels) for metric, both in zip(metrics, observed, strict=True))
    return tuple(quality for quality in found if quality is not None)


def answered(task: Evaluator, model: nn.Module, batch: Batch, mask_token: int | None = None) -> Prediction:
    prediction = predict(model, batch, mask_token)
    with blamed(f"{type(task).__name__}.answer"):
        return attrs.evolve(prediction, answers=task.answer(model, prediction))


def compared(metric: Metric, old: Sequence[Any], new: Sequence[Any], data: str, has_labels: bool) -> Quality | None:
    """From the observations of the two models. None if they hold nothing to count."""
    with blamed(f'the metric "{metric.name}"'):
        new = metric.collect(new) if new else ()
        count = int(metric.count(new)) if len(new) else 0
        if not count:
            return None
        old = metric.collect(old) if metric.of_dense is None else ()
        before = float(metric.score(old)) if metric.of_dense is None else metric.of_dense
        after = float(metric.score(new))
        return Quality(
            metric=metric.name,
            before=before,
            after=after,
            count=count,
            data=data,
            loss=metric.loss(before, after),
            interval=loss_interval(metric, old, new),
            against_dense=metric.of_dense is not None or (metric.labels_optional and not has_labels),
            definition=metric,
        )
