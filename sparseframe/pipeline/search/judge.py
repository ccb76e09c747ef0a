"""Compresses a candidate, and measures its quality and its speed."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from sparseframe.calibration.comparison import divergence, relative_error
from sparseframe.calibration.fisher import Objective
from sparseframe.compression.compress import Compress
from sparseframe.compression.quantize import Quantize, plan_weights
from sparseframe.errors import ConfigError
from sparseframe.evaluation.gate import judged
from sparseframe.evaluation.measurement import Measurement
from sparseframe.evaluation.metrics import Prediction, Ratio
from sparseframe.evaluation.quality import Quality
from sparseframe.evaluation.timing import median_seconds
from sparseframe.model.heap import release_memory
from sparseframe.model.reports import Progress
from sparseframe.model.steps import Step

PRECISIONS: Sequence[tuple[str, Compress]] = (
    ("int8", Compress(weights="int8", activations="int8", compensate=False)),
    ("int8 with outliers", Compress(weights="int8", activations="int8", compensate=False, max_input_error=1)),
    ("compensated int8", Compress(weights="int8", activations="int8")),
    ("compensated int8 with more float inputs", Compress(weights="int8", activations="int8", max_input_error=0.03)),
    ("int8 weights", Compress(weights="int8")),
    ("float", Compress()),
)

WITH_OUTLIERS = 1  # the precision that also rounds the inputs which the first leaves as floats
COMPENSATED = 2, 3  # those that are no faster than the first, and lose less

_ERRORS_IN_INTERVAL = 2 * 1.96


def final_steps(model: nn.Module, steps: Sequence[Step]) -> list[Step]:
    """Beside low-precision layers, the embedding tables get 8 bits too, if there are any."""
    try:
        has_tables = None in plan_weights(model, Quantize()._rewrite(), None, None).values()
    except ConfigError:
        has_tables = False
    return [Quantize(), *steps] if has_tables and getattr(steps[-1], "weights", None) else list(steps)


class OutputDistance(Ratio):
    """The divergence of logits at the objective's temperature, and else the relative error."""

    name: ClassVar[str] = "distance"
    of_dense: ClassVar[float] = 0.0

    def __init__(self, objective: Objective) -> None:
        self._objective = objective

    def observe(self, prediction: Prediction, dense: Prediction) -> torch.Tensor:
        part = self._objective.distance
        ours, theirs = (p.compared[0] if part is None else part.part(p.output, p.batch) for p in (prediction, dense))
        count = ours.shape[:-1].numel()
        if not count:
            return torch.zeros(1, 2, device="cpu")
        if prediction.ranks and part is None:
            mean = divergence(ours / self._objective.temperature, theirs / self._objective.temperature)
        else:
            mean = float(relative_error(ours, theirs))
        return torch.tensor([[mean * count, count]], device="cpu")


class Judge:
    """Each timing takes about `seconds`."""

    def __init__(self, measurement: Measurement, objective: Objective, seconds: float) -> None:
        self._main: Quality | None = None
        self._measurement = measurement
        self._distance = OutputDistance(objective)
        self._seconds = seconds
        measurement.remember_dense()

    def quality(self, model: nn.Module, progress: Progress) -> dict[str, Any]:
        """The fields of `Measured` other than the speed."""
        only = None if self._main is None else self._main.definition
        *found, distance = self._measurement.quality_of(model, only, self._distance, progress)
        self._main = main = judged(found)[-1]
        low, high = main.interval or (0, 0)
        values = {"loss": main.loss, "error": (high - low) / _ERRORS_IN_INTERVAL, "distance": distance.after}
        return {"score": main.after} | {key: math.inf if math.isnan(value) else value for key, value in values.items()}

    def main_metric(self, progress: Progress) -> Quality:
        """Some model's measure by the metric that counts."""
        if self._main is None and self._measurement.before is not None:
            self.quality(self._measurement.before, progress)
        assert self._main is not None
        return self._main

    def call(self, model: nn.Module) -> Callable[[], object]:
        return functools.partial(self._measurement.timed.run, model)

    def seconds(self, calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
        release_memory()
        return median_seconds(calls, self._seconds)

    def ratio(self, model: nn.Module, reference: nn.Module) -> float:
        """Of their times. They take turns, since a machine's speed drifts."""
        seconds = self.seconds({"model": self.call(model), "reference": self.call(reference)})
        return seconds["model"] / seconds["reference"]
