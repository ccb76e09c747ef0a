"""Runs a task's metrics on a model, and on its copy from before the steps."""

from collections.abc import Iterable, Sequence
from typing import Any

import attrs
from torch import nn

from sparseframe.errors import blamed
from sparseframe.evaluation.metrics import Metric, predict
from sparseframe.model.batch import Batch
from sparseframe.model.decoding import with_decoder_inputs


@attrs.frozen(kw_only=True)
class Quality:
    """The values of one `metric`, over `count` examples or tokens of `data`."""

    metric: str
    before: float
    after: float
    count: int
    data: str
    definition: Metric = attrs.field(repr=False, eq=False, metadata={"data": False})


def measure_quality(
    before: nn.Module,
    after: nn.Module,
    metrics: Sequence[Metric],
    batches: Iterable[Batch],
    data: str,
    mask_token: int | None = None,
) -> tuple[Quality, ...]:
    """Each of the metrics that applies, in order. With a `mask_token`, only its positions are compared."""
    observed: list[tuple[list[Any], list[Any]]] = [([], []) for _ in metrics]
    for batch in batches:
        (batch,) = with_decoder_inputs(before, [batch])
        dense = predict(before, batch, mask_token)
        prediction = predict(after, batch, mask_token)
        for metric, (old, new) in zip(metrics, observed, strict=True):
            with blamed(f'the metric "{metric.name}"'):
                observation = metric.observe(prediction, dense)
                if observation is not None:
                    new.append(observation)
                    old.append(metric.observe(dense, dense) if metric.of_dense is None else None)
    found = []
    for metric, (old, new) in zip(metrics, observed, strict=True):
        with blamed(f'the metric "{metric.name}"'):
            if new and (count := int(metric.count(new))):
                first = float(metric.score(old)) if metric.of_dense is None else metric.of_dense
                last = float(metric.score(new))
                found.append(
                    Quality(metric=metric.name, before=first, after=last, count=count, data=data, definition=metric)
                )
    return tuple(found)
