"""The task "reranking", and the similarity of pairs for the same kind of model: one that gives a pair one number."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from sparseframe.errors import ConfigError, Unsuited
from sparseframe.evaluation.batches import spread, text_batches
from sparseframe.evaluation.data.cells import as_number
from sparseframe.evaluation.data.search import Search, read_search
from sparseframe.evaluation.data.texts import Row, Tensors, Texts
from sparseframe.evaluation.metrics import Metric, Prediction
from sparseframe.evaluation.settings import DataTable
from sparseframe.evaluation.tasks.base import Evaluator, first_suited
from sparseframe.evaluation.tasks.ranking import Ndcg, Spearman, can_be_wrong, gains_by_rank, has_pairs, ndcg
from sparseframe.host.extras import require
from sparseframe.model import huggingface
from sparseframe.model.batch import Batch


@attrs.frozen
class _Pair:
    """As much of a `Row` as a batch is made from. `group` is the number of its query, or else its own."""

    group: int
    text: str
    pair: str | None
    label: float | None


class _Scoring(Evaluator):
    def fits(self, model: nn.Module, examples: Any) -> bool:
        return huggingface.is_scorer(model)

    def answer(self, model: nn.Module, prediction: Prediction) -> Tensor | None:
        scores = prediction.scores.cpu()
        if not prediction.batch.examples:
            return None
        return scores[:, 1] - scores[:, 0] if scores.shape[1:] == (2,) and prediction.ranks else scores.flatten()

    def _batches(self, pairs: Sequence[Any], model: nn.Module, tokenizer: Any, table: DataTable) -> list[Batch]:
        return [attrs.evolve(batch, examples=rows) for batch, rows in text_batches(pairs, model, tokenizer, table)]


class Reranking(_Scoring):
    def fits(self, model: nn.Module, examples: Any) -> bool:
        """So does a classifier whose second class is "relevant", but what can be read as its classes stays that."""
        has_two_classes = huggingface.is_classifier(model) and len(huggingface.class_names(model) or ()) == 2
        return huggingface.is_scorer(model) or (has_two_classes and not isinstance(examples, Texts | Tensors))

    def read(self, path: Any, table: DataTable, labelled: bool) -> Any:
        return first_suited(lambda: read_search(path, table, labelled), lambda: Evaluator().read(path, table, labelled))

    def set_up(self, model: nn.Module, tokenizer: Any, table: DataTable, examples: Any) -> None:
        if table.task is None and not isinstance(examples, Search):
            raise Unsuited("reranking needs queries and passages")
        require("sklearn.metrics", "nDCG")
        grades = (
            [query.label.values() for query in examples.rows if query.label] if isinstance(examples, Search) else []
        )
        if grades and all(len(set(own)) == 1 for own in grades):
            raise ConfigError("no query has both a more and a less relevant passage, so any order would be right")

    def batches(
        self, examples: Any, model: nn.Module, tokenizer: Any, table: DataTable, limit: int | None
    ) -> Iterable[Any]:
        if not isinstance(examples, Search):
            return super().batches(examples, model, tokenizer, table, limit)
        return self._batches(_candidates(examples, limit), model, tokenizer, table)

    def metrics(self, model: nn.Module) -> Sequence[Metric]:
        return CandidateNdcg(), *super().metrics(model)

    def _spread(
        self, examples: Any, model: nn.Module, tokenizer: Any, table: DataTable, count: int
    ) -> tuple[list[Batch], int, int | None]:
        if not isinstance(examples, Search):
            return super()._spread(examples, model, tokenizer, table, count)
        pairs = _candidates(examples, None)
        chosen = spread(pairs, count / len(pairs))
        return self._batches(chosen, model, tokenizer, table), len(chosen), len(pairs)


class ScoredPairs(_Scoring):
    def set_up(self, model: nn.Module, tokenizer: Any, table: DataTable, examples: Any) -> None:
        require("scipy.stats", "Spearman's correlation")

    def batches(
        self, examples: Any, model: nn.Module, tokenizer: Any, table: DataTable, limit: int | None
    ) -> Iterable[Any]:
        if not has_pairs(examples):
            return super().batches(examples, model, tokenizer, table, limit)
        pairs = [_Pair(k, row.text, row.pair, _score(row)) for k, row in enumerate(examples.rows[:limit])]
        return self._batches(pairs, model, tokenizer, table)

    def metrics(self, model: nn.Module) -> Sequence[Metric]:
        return PairSpearman(), *super().metrics(model)


class CandidateNdcg(Ndcg):
    def rows(self, examples: list[Any], answers: Tensor, dense: Tensor) -> Iterator[float]:
        groups: dict[int, list[int]] = {}
        for k, pair in enumerate(examples):
            groups.setdefault(pair.group, []).append(k)
        for _, own in sorted(groups.items()):
            labels = [examples[k].label for k in own]
            gains = gains_by_rank(dense[own]) if labels[0] is None else torch.tensor(labels)
            if can_be_wrong(gains):
                yield ndcg(answers[own], gains)


class PairSpearman(Spearman):
    def rows(self, examples: list[Any], answers: Tensor, dense: Tensor) -> Iterator[tuple[float, float]]:
        for pair, found, expected in zip(examples, answers.tolist(), dense.tolist(), strict=True):
            yield found, expected if pair.label is None else pair.label


def _candidates(search: Search, limit: int | None) -> list[_Pair]:
    pairs = [
        _Pair(k, query.text, search.passages[number], grade)
        for k, query in enumerate(search.rows[:limit])
        for number, grade in query.passages.items()
    ]
    if not pairs:
        raise ConfigError("no query has passages listed with it, so there is nothing to rerank")
    return pairs


def _score(row: Row) -> float | None:
    return None if row.label is None else as_number(row.place, row.label)
