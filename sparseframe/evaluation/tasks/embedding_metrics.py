"""The metrics of embeddings."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from sparseframe.evaluation.batches import spread
from sparseframe.evaluation.metrics import Prediction, Ratio
from sparseframe.evaluation.tasks.ranking import TOP, Gathering, Ndcg, Spearman, can_be_wrong, gains_by_rank, ndcg
from sparseframe.host.extras import require
from sparseframe.model.embedders import Role

MAX_QUERIES = 2048
"""Of those that have no labels. Each is compared with every passage."""

_SCORES_AT_ONCE = 2**24


@attrs.frozen(eq=False)
class Entry:
    """A text that is embedded once. Its `number` counts within its `role`.

    A query's `label` has the relevance of passages, by their numbers. `partners` are the texts that it is paired with,
    each with the pair's score or None.
    """

    number: int
    text: str
    role: Role | None = None
    label: Mapping[int, float] | None = None
    partners: Sequence[tuple[int, float | None]] = ()


class _BySimilarity(Gathering):
    def __init__(self, similarity: str) -> None:
        """That is the model's `similarity_fn_name`, such as "cosine"."""
        self._similarity = similarity

    def _functions(self) -> Any:
        return require("sentence_transformers", "measuring embeddings").SimilarityFunction

    def _rankings(
        self, entries: list[Entry], vectors: Tensor, dense: Tensor, *, needs_no_labels: bool = False
    ) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        """For each query: both models' scores for all passages, and their relevance if it is known.

        Texts without a role are each other's passages.
        """
        entries = entries or [Entry(number, "") for number in range(len(vectors))]
        order = sorted(range(len(entries)), key=lambda k: entries[k].number)
        queries = [k for k in order if entries[k].role != "document"]
        passages = [k for k in order if entries[k].role != "query"]
        if not queries or not passages:
            return
        if needs_no_labels or entries[queries[0]].label is None:
            queries = spread(queries, MAX_QUERIES / len(queries))
        positions = {entries[k].number: position for position, k in enumerate(passages)}
        similarity = self._functions().to_similarity_fn(self._similarity)
        sides = [(side, side[passages]) for side in (vectors, dense)]
        for chunk in torch.tensor(queries).split(max(1, _SCORES_AT_ONCE // len(passages))):
            tables = (similarity(side[chunk], collection) for side, collection in sides)
            for k, scores, expected in zip(chunk.tolist(), *tables, strict=True):
                query = entries[k]
                if query.role is None:
                    is_other = torch.arange(len(passages)) != positions[query.number]
                    yield scores[is_other], expected[is_other], None
                else:
                    yield scores, expected, None if query.label is None else _gains(query.label, positions)


class SearchNdcg(_BySimilarity, Ndcg):
    def rows(self, examples: list[Any], answers: Tensor, dense: Tensor) -> Iterable[float]:
        for scores, expected, known in self._rankings(examples, answers, dense):
            gains = gains_by_rank(expected) if known is None else known
            if can_be_wrong(gains):
                yield ndcg(scores, gains)


class NeighboursKept(_BySimilarity):
    """The share of each query's ten nearest passages, by the dense model, that are still its ten nearest."""

    name = "neighbours_kept"
    unit = "query"
    of_dense = 1.0

    def rows(self, examples: list[Any], answers: Tensor, dense: Tensor) -> Iterable[float]:
        for scores, expected, _ in self._rankings(examples, answers, dense, needs_no_labels=True):
            if len(scores) > TOP:
                nearest = scores.nan_to_num(-torch.inf).topk(TOP).indices
                is_kept = (expected[nearest] >= expected.topk(TOP).values[-1]) & scores[nearest].isfinite()
                yield int(is_kept.sum()) / TOP

    def text(self, value: float) -> str:
        return f"{value:.1%}"


class VectorSpearman(_BySimilarity, Spearman):
    def rows(self, examples: list[Any], answers: Tensor, dense: Tensor) -> Iterable[tuple[float, float]]:
        positions = {entry.number: k for k, entry in enumerate(examples)}
        pairs = [
            (k, positions[other], score)
            for _, k in sorted(positions.items())
            for other, score in examples[k].partners
            if other in positions
        ]
        if not pairs:
            return ()
        first, second, scores = map(list, zip(*pairs, strict=True))
        similarity = self._functions().to_similarity_pairwise_fn(self._similarity)
        found, expected = (similarity(side[first], side[second]).tolist() for side in (answers, dense))
        return zip(found, expected if scores[0] is None else scores, strict=True)


class Cosine(Ratio):
    """The mean cosine between a text's embedding and the dense model's. An index that the one built needs it near 1."""

    name = "cosine_to_dense"
    unit = "text"
    of_dense = 1.0

    def observe(self, prediction: Prediction, dense: Prediction) -> Tensor:
        cosines = torch.cosine_similarity(prediction.answers.double(), dense.answers.double()).nan_to_num(0)
        return torch.stack([cosines, torch.ones_like(cosines)], 1)

    def text(self, value: float) -> str:
        return f"{value:.4f}"


def _gains(relevance: Mapping[int, float], positions: Mapping[int, int]) -> Tensor:
    gains = torch.zeros(len(positions))
    for number in relevance.keys() & positions.keys():
        gains[positions[number]] = relevance[number]
    return gains
