"""Compares a model's outputs with the right answers, and with those that it gave before."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from sparseframe.calibration.decoding import with_decoder_inputs
from sparseframe.calibration.padding import Padding
from sparseframe.errors import ConfigError
from sparseframe.model import huggingface
from sparseframe.model.batch import IGNORED, Batch
from sparseframe.model.outputs import Outputs, outputs_of
from sparseframe.reports import Progress


@attrs.frozen(kw_only=True)
class Quality:
    """One measure, over `count` examples or positions of `data`.

    `metric` is "accuracy", "perplexity", "agreement" (the share of top predictions that are the dense model's) or
    "output_error" (the norm of the change in the outputs, over the norm of the dense model's; of several outputs, the
    largest).
    """

    metric: str
    before: float
    after: float
    count: int
    data: str


def measure_quality(
    before: nn.Module,
    after: nn.Module,
    batches: Sequence[Batch],
    data: str,
    progress: Progress,
    mask_token: int | None = None,
) -> tuple[Quality, ...]:
    """Every measure that applies, the most telling first. With a `mask_token`, only its positions are compared."""
    sums: Counter[str] = Counter()
    changes: dict[int, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    causal = huggingface.is_causal_language_model(after)
    for done, batch in enumerate(batches):
        progress("evaluate", done, len(batches))
        (batch,) = with_decoder_inputs(before, [batch])
        old, new = (outputs_of(batch.run(model), model, batch) for model in (before, after))
        old_parts, new_parts = (_compared(each, before, batch, mask_token) for each in (old, new))
        for number, (expected, found) in enumerate(zip_longest(old_parts, new_parts)):
            changes[number] += _squared_change(expected, found)
        sums.update(rows=math.prod(old_parts[0].shape[:-1]))
        if old.ranks:
            sums.update(agreed=_agreed(old_parts[0], new_parts[0]))
        if batch.labels is not None:
            for name, scores in ("before", old.scores), ("after", new.scores):
                total, count = _loss(scores, batch.labels) if causal else _hits(scores, batch.labels)
                sums.update({name: total, f"{name} count": count})
    progress("evaluate", len(batches), len(batches))

    measures: list[tuple[str, float, float, int]] = []
    if count := sums["after count"]:
        means = [sums[name] / count for name in ("before", "after")]
        first, second = [math.exp(min(mean, 700)) for mean in means] if causal else means
        measures.append(("perplexity" if causal else "accuracy", first, second, count))
    if "agreed" in sums and sums["rows"]:
        measures.append(("agreement", 1.0, sums["agreed"] / sums["rows"], sums["rows"]))
    errors = torch.stack([(change / (norm or 1)).sqrt() for change, norm in changes.values()])
    measures.append(("output_error", 0.0, float(errors.max()), sums["rows"]))
    return tuple(Quality(metric=m, before=b, after=a, count=n, data=data) for m, b, a, n in measures)


def check_batches(model: nn.Module, batches: Sequence[Batch]) -> None:
    """Raise what `measure_quality` would, as far as one call of the model and all of the labels show it."""
    (first,) = with_decoder_inputs(model, batches[:1])
    found = outputs_of(first.run(model), model, first)
    if first.labels is not None:
        _checked(first.labels, found.scores)
        if not found.ranks:
            raise ConfigError("accuracy needs a score for each class, and the model gives none; leave the labels out")
    for batch in batches:
        if batch.labels is not None:
            _class_numbers(torch.as_tensor(batch.labels), found.scores.shape[-1])


def _compared(outputs: Outputs, model: nn.Module, batch: Batch, mask_token: int | None) -> list[Tensor]:
    if mask_token is not None:
        return [outputs.scores[batch.by_name(model)["input_ids"] == mask_token]]
    padding = Padding(model, batch)
    return [padding.dropped_from(part, part.dim() - 1, "decoder") for part in (outputs.scores, *outputs.others)]


def _squared_change(expected: Tensor | None, found: Tensor | None) -> Tensor:
    """That and the squared norm. An output of another shape, such as a detector's that finds less, is all change."""
    if expected is None or found is None or expected.shape != found.shape:
        sizes = [float(each.square().sum()) for each in (expected, found) if each is not None]
        return torch.tensor([max(sizes), sizes[0]])
    is_finite = expected.isfinite()  # a model may rule classes out with minus infinity
    change = (found - expected).where(is_finite | (found != expected), 0)
    return torch.stack([change.square().sum(), expected.where(is_finite, 0).square().sum()]).cpu()


def _agreed(expected: Tensor, found: Tensor) -> int:
    if expected.shape != found.shape:
        return 0
    return int(((expected.argmax(-1) == found.argmax(-1)) & ~found.isnan().any(-1)).sum())


def _hits(scores: Tensor, labels: Tensor) -> tuple[Any, int]:
    labels = _checked(labels, scores)
    return int(((scores.argmax(-1) == labels) & ~scores.isnan().any(-1)).sum()), int((labels != IGNORED).sum())


def _loss(scores: Tensor, labels: Tensor) -> tuple[Any, int]:
    """The summed loss of predicting each next token."""
    targets = _checked(labels, scores)[:, 1:].flatten()
    total = nn.functional.cross_entropy(scores[:, :-1].flatten(0, 1), targets, ignore_index=IGNORED, reduction="sum")
    return float(total), int((targets != IGNORED).sum())


def _checked(labels: Tensor, scores: Tensor) -> Tensor:
    labels = torch.as_tensor(labels, device=scores.device)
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
