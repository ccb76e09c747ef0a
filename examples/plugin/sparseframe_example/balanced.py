"""A task with a metric of its own. Compression harms rare classes first, and plain accuracy hides that."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

import sparseframe as sf


class BalancedAccuracy(sf.Metric):
    """The mean over the classes of each one's recall."""

    name = "balanced_accuracy"

    def observe(self, prediction: sf.Prediction, dense: sf.Prediction) -> Tensor | None:
        if prediction.labels is None:
            return None
        pairs = torch.stack([prediction.labels, prediction.scores.argmax(-1)], -1)
        return pairs[prediction.labels >= 0]

    def score(self, observations: Sequence[Tensor]) -> float:
        labels, answers = torch.cat(list(observations)).T
        recalls = [(answers[labels == label] == label).double().mean() for label in labels.unique()]
        return float(torch.stack(recalls).mean())


class BalancedClassification(sf.Evaluator):
    def metrics(self, model: nn.Module) -> Sequence[sf.Metric]:
        return BalancedAccuracy(), *super().metrics(model)
