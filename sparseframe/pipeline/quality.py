"""Compares a model's outputs with the right answers, and with those that it gave before."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from sparseframe.errors import ConfigError
from sparseframe.model import huggingface
from sparseframe.model.batch import Batch, scores_of
from sparseframe.reports import Progress

_IGNORED = -100  # the label of a position that does not count


@attrs.frozen(kw_only=True)
class Quality:
    """One measure, over `count` examples or positions of `data`.

    `metric` is "accuracy", "perplexity", "agreement" (the share of top predictions that are the dense model's) or
    "output_error" (the norm of the change in the outputs, over the norm of the dense model's).
    """

    metric: str
    before: float
    after: float
    count: int
    data: str


def measure_quality(
    before: nn.Module, after: nn.Module, batches: Sequence[Batch], data: str, progress: Progress
) -> tuple[Quality, ...]:
    """Every measure that applies, the most telling first."""
    sums: Counter[str] = Counter()
    causal = huggingface.is_causal_language_model(after)
    for done, batch in enumerate(batches):
        progress("evaluate", done, len(batches))
        (old, predicts), (new, _) = scores_of(batch.run(before), before), scores_of(batch.run(after), after)
        sums.update(_similarity(old, new, batch, predicts))
        if batch.labels is not None:
            for name, scores in ("before", old), ("after", new):
                total, count = _loss(scores, batch.labels) if causal else _hits(scores, batch.labels)
                sums.update({name: total, f"{name} count": count})
    progress("evaluate", len(batches), len(batches))

    found: list[tuple[str, float, float, int]] = []
    if count := sums["after count"]:
        means = [sums[name] / count for name in ("before", "after")]
        first, second = [math.exp(min(mean, 700)) for mean in means] if causal else means
        found.append(("perplexity" if causal else "accuracy", first, second, count))
    if sums["predictions"]:
        found.append(("agreement", 1.0, sums["agreed"] / sums["predictions"], sums["predictions"]))
    found.append(("output_error", 0.0, math.sqrt(sums["change"] / (sums["norm"] or 1)), sums["rows"]))
    return tuple(Quality(metric=m, before=b, after=a, count=n, data=data) for m, b, a, n in found)


def check_batches(model: nn.Module, batches: Sequence[Batch]) -> None:
    """Raise what `measure_quality` would, as far as one call of the model and all of the labels show it."""
    scores, _ = scores_of(batches[0].run(model), model)
    if batches[0].labels is not None:
        _checked(batches[0].labels, scores)
    for batch in batches:
        if batch.labels is not None:
            _class_numbers(torch.as_tensor(batch.labels), scores.shape[-1])


def _similarity(old: Tensor, new: Tensor, batch: Batch, predicts: bool) -> dict[str, Any]:
    padding = batch.kwargs.get("src_key_padding_mask")
    mask = padding == 0 if isinstance(padding, Tensor) else batch.kwargs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.shape == old.shape[:-1]:
        old, new = old[mask.bool()], new[mask.bool()]
    rows = math.prod(old.shape[:-1])
    sums = {"change": float((new - old).square().sum()), "norm": float(old.square().sum()), "rows": rows}
    return sums | ({"agreed": int((old.argmax(-1) == new.argmax(-1)).sum()), "predictions": rows} if predicts else {})


def _hits(scores: Tensor, labels: Tensor) -> tuple[Any, int]:
    labels = _checked(labels, scores)
    return int((scores.argmax(-1) == labels).sum()), int((labels != _IGNORED).sum())


def _loss(scores: Tensor, labels: Tensor) -> tuple[Any, int]:
    """The summed loss of predicting each next token."""
    targets = _checked(labels, scores)[:, 1:].flatten()
    total = nn.functional.cross_entropy(scores[:, :-1].flatten(0, 1), targets, ignore_index=_IGNORED, reduction="sum")
    return float(total), int((targets != _IGNORED).sum())


def _checked(labels: Tensor, scores: Tensor) -> Tensor:
    labels = torch.as_tensor(labels, device=scores.device)
    if labels.shape != scores.shape[:-1]:
        raise ConfigError(f"labels of shape {list(labels.shape)} do not go with outputs of shape {list(scores.shape)}")
    return _class_numbers(labels, scores.shape[-1])


def _class_numbers(labels: Tensor, classes: int) -> Tensor:
    if classes == 1:
        raise ConfigError("accuracy needs a score for each class, and the model gives one number; leave the labels out")
    numbers = labels.long()
    if ((numbers != labels) | (numbers >= classes) | ((numbers < 0) & (numbers != _IGNORED))).any():
        raise ConfigError(f"labels must be whole numbers from 0 to {classes - 1}")
    return numbers
