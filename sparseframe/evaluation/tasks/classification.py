"""The task "classification": one class for each text, pair of texts or tensor."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from sparseframe.evaluation.common_metrics import MacroF1
from sparseframe.evaluation.metrics import Metric
from sparseframe.evaluation.tasks.base import Evaluator
from sparseframe.model import huggingface


class Classification(Evaluator):
    def fits(self, model: nn.Module, examples: Any) -> bool:
        return huggingface.is_classifier(model)

    def metrics(self, model: nn.Module) -> Sequence[Metric]:
        return *super().metrics(model), MacroF1()
