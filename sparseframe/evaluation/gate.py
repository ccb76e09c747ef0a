"""The largest loss of quality that a pipeline accepts."""

from collections.abc import Collection, Sequence

import attrs
from attrs.validators import ge, le, optional

from sparseframe.errors import ConfigError
from sparseframe.evaluation.quality import Quality

_ROUNDING = 1e-9
_MAIN = ""  # stands for the task's main metric, whichever that is
_KEYS = {
    _MAIN: ("max_loss", "data that the model runs on, and a model that can be copied"),
    "accuracy": ("max_accuracy_points_lost", "a classifier, and evaluation data with labels"),
    "perplexity": ("max_perplexity_ratio", "a causal language model, and evaluation data"),
    "agreement": ("min_agreement", "a model that predicts classes or tokens"),
    "output_error": ("max_output_error", "data that the model runs on, and a model that can be copied"),
}


@attrs.frozen(kw_only=True)
class Gate:
    """The `[gate]` table."""

    max_loss: float | None = attrs.field(default=None, validator=optional(ge(0)))
    max_accuracy_points_lost: float | None = attrs.field(default=None, validator=optional([ge(0), le(100)]))
    max_perplexity_ratio: float | None = attrs.field(default=None, validator=optional(ge(1)))
    min_agreement: float | None = attrs.field(default=None, validator=optional([ge(0), le(1)]))
    max_output_error: float | None = attrs.field(default=None, validator=optional(ge(0)))

    @property
    def limits(self) -> dict[str, float]:
        """By the name of the measure."""
        return {metric: limit for metric, (key, _) in _KEYS.items() if (limit := getattr(self, key)) is not None}

    def check(self, measured: Collection[str]) -> None:
        """Raise `ConfigError` if a limit is on something that will not be measured."""
        for metric in self.limits:
            if not measured or metric not in (*measured, _MAIN):
                raise ConfigError("gate.{}: it needs quality to be measured, with {}".format(*_KEYS[metric]))

    def failures(self, measures: Sequence[Quality]) -> tuple[str, ...]:
        """A sentence for each limit that is passed. NaN passes every limit."""
        found = []
        for main in judged(measures) if self.max_loss is not None else ():
            if not main.loss - self.limits[_MAIN] <= _ROUNDING:
                found.append(f"max_loss is {self.max_loss:g}, and the result has lost {main.loss:.4g} in {main.metric}")
        for quality in measures:
            limit = self.limits.get(quality.metric)
            if limit is None:
                continue
            value = {
                "accuracy": 100 * (quality.before - quality.after),
                "perplexity": quality.after / (quality.before or 1),
            }.get(quality.metric, quality.after)
            if not (limit - value if quality.metric == "agreement" else value - limit) <= _ROUNDING:
                found.append(f"{_KEYS[quality.metric][0]} is {limit:g}, and the result has {value:.4g}")
        return tuple(found)


def judged(measures: Sequence[Quality]) -> list[Quality]:
    """The main one. If that could show no damage, also the first that compares with the dense model."""
    if not measures or not measures[0].is_at_chance:
        return list(measures[:1])
    return [measures[0], *[quality for quality in measures if quality.definition.of_dense is not None][:1]]
