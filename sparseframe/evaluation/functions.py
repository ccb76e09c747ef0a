"""Quality as the user's own function measures it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.errors import ConfigError, describe
from sparseframe.evaluation.metrics import Metric
from sparseframe.evaluation.quality import Quality, compared
from sparseframe.model.batch import evaluating

_DATA = "your function"


class Returned(Metric):
    """The mean of what a function has returned. `points` is the worth of one unit, and negative if less is better."""

    unit = "value"

    def __init__(self, name: str, points: float) -> None:
        vars(self)["name"] = name
        self._points = points

    def observe(self, prediction: Any, dense: Any) -> None:
        """It reads no batches."""

    def score(self, observations: Sequence[Tensor]) -> float:
        return float(torch.cat(list(observations)).mean())

    def loss(self, before: float, after: float) -> float:
        return self._points * (before - after)

    def text(self, value: float) -> str:
        return f"{value:.4g}"


class OwnEvaluation:
    """Made before the steps, when it calls the function on the model as it is."""

    def __init__(self, function: Callable[[nn.Module], Any], model: nn.Module) -> None:
        self._function = function
        self.before = self._values(model)
        if broken := [name for name, values in self.before.items() if not values.isfinite().all()]:
            raise ConfigError(f'evaluation: the function\'s "{broken[0]}" is not finite, even before the steps')

    @property
    def names(self) -> list[str]:
        return list(self.before)

    def quality(self, model: nn.Module) -> tuple[Quality, ...]:
        after = self._values(model)
        if {name: len(each) for name, each in after.items()} != {name: len(each) for name, each in self.before.items()}:
            raise ConfigError("evaluation: the function has returned other names or counts than before the steps")
        sign = 1 if getattr(self._function, "greater_is_better", True) else -1
        found = (
            compared(Returned(name, sign * (100 if old.mean().abs() <= 1 else 1)), [old], [after[name]], _DATA, True)
            for name, old in self.before.items()
        )
        return tuple(quality for quality in found if quality is not None)

    def _values(self, model: nn.Module) -> dict[str, Tensor]:
        """The main one first. An evaluator of sentence-transformers says which that is."""
        try:
            with evaluating(model), torch.no_grad():
                result = self._function(model)
        except Exception as error:
            raise ConfigError(f"evaluation: the function failed with {describe(error)}") from error
        named = result if isinstance(result, Mapping) and result else {"score": result}
        main = getattr(self._function, "primary_metric", None)
        return {str(name): _numbers(named[name]) for name in sorted(named, key=lambda name: name != main)}


def _numbers(value: object) -> Tensor:
    try:
        numbers = torch.as_tensor(value).detach().cpu().double().flatten()
    except (RuntimeError, TypeError, ValueError):
        numbers = torch.empty(0)
    if not len(numbers):
        raise ConfigError(
            f"evaluation: it must return a number, one for each example, or a dict of those, not {value!r:.60}"
        )
    return torch.tensor([value], dtype=torch.float64) if isinstance(value, float) else numbers
