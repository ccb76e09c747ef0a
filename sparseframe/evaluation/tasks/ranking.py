"""What the tasks that rank texts share: their data, Spearman's correlation and nDCG."""

import abc
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparseframe.errors import ConfigError
from sparseframe.evaluation.data.cells import as_number
from sparseframe.evaluation.data.texts import Texts, read_data
from sparseframe.evaluation.metrics import Metric, Prediction
from sparseframe.evaluation.settings import DataTable
from sparseframe.host.extras import require

TOP = 10

_SCORE_NAMES = "score", "label", "labels", "similarity", "similarity_score", "relatedness_score"


class Gathering(Metric):
    """Keeps each example with both models' answers, and works out a row for each unit once it has them all."""

    labels_optional = True

    def observe(self, prediction: Prediction, dense: Prediction) -> Any:
        return None if prediction.answers is None else (prediction.batch.examples, prediction.answers, dense.answers)

    def collect(self, observations: Sequence[Any]) -> Sequence[Tensor]:
        examples, answers, dense = zip(*observations, strict=True)
        found = self.rows([each for batch in examples for each in batch], torch.cat(answers), torch.cat(dense))
        return [torch.tensor(list(found), dtype=torch.float64)]

    @abc.abstractmethod
    def rows(self, examples: list[Any], answers: Tensor, dense: Tensor) -> Iterable[Any]:
        """There are no `examples` if the batches came ready from the user."""

    def score(self, observations: Sequence[Tensor]) -> float:
        return float(torch.cat(list(observations)).mean())

    def text(self, value: float) -> str:
        return f"{100 * value:.2f}"


class Spearman(Gathering):
    """The rank correlation of the pairs' scores with the right ones. A row holds the two. Without a spread it is 0."""

    name = "spearman"
    chance = 0.0
    unit = "pair"

    def score(self, observations: Sequence[Tensor]) -> float:
        rows = torch.cat(list(observations))
        if rows.isnan().any() or (rows == rows[0]).all(0).any():
            return 0.0
        return float(require("scipy.stats", "Spearman's correlation").spearmanr(*rows.T.numpy()).statistic)

    def count(self, observations: Sequence[Tensor]) -> int:
        rows = torch.cat(list(observations))
        return len(rows) if len(rows) and len(rows[:, 1].unique()) > 1 else 0


class Ndcg(Gathering):
    """The mean nDCG@10 of the queries. A passage's gain is its relevance, and equal scores share their ranks."""

    name = "ndcg_at_10"
    chance = 0.0
    unit = "query"


def ndcg(scores: Tensor, gains: Tensor) -> float:
    """For one query. A score that is NaN ranks last."""
    ranked = scores.float().nan_to_num(torch.finfo(torch.float32).min)[None].numpy()
    return float(require("sklearn.metrics", "nDCG").ndcg_score(gains[None].numpy(), ranked, k=TOP))


def gains_by_rank(dense: Tensor) -> Tensor:
    """The dense model's best passage gains 10, its next 9, and so on. Equal scores gain alike."""
    best = dense.topk(min(TOP, len(dense))).values
    return TOP - (best[:, None] > dense).sum(0).float()


def can_be_wrong(gains: Tensor) -> bool:
    """Whether any order of the passages is worse than another."""
    return len(gains) > 1 and bool(gains.max() > gains.min())


def read_pairs(source: Any, table: DataTable, labelled: bool) -> Any:
    """Texts whose labels, if they come in pairs and have any, are scores."""
    found = read_data(source, table.text_column, table.label_column, labelled=labelled, label_names=_SCORE_NAMES)
    if has_pairs(found) and found.rows[0].label is not None:  # type: ignore[union-attr]
        scores = {as_number(row.place, row.label or "") for row in found.rows}  # type: ignore[union-attr]
        if len(scores) == 1 and len(found.rows) > 1:  # type: ignore[union-attr]
            raise ConfigError(f"every pair has the score {scores.pop():g}, which ranks nothing; leave that column out")
    return found


def has_pairs(examples: Any) -> bool:
    return isinstance(examples, Texts) and all(row.pair is not None for row in examples.rows)
