"""The tasks "similarity" and "retrieval", which compare the vectors of texts."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
from torch import Tensor, nn

from sparseframe.errors import ConfigError, Unsuited
from sparseframe.evaluation.batches import by_length, shortened, spread, text_length, texts_per_batch
from sparseframe.evaluation.data.cells import as_number
from sparseframe.evaluation.data.search import Search, read_search
from sparseframe.evaluation.data.texts import Row, Tensors, Texts
from sparseframe.evaluation.metrics import Metric, Prediction
from sparseframe.evaluation.settings import DataTable
from sparseframe.evaluation.tasks.base import Evaluator, first_suited
from sparseframe.evaluation.tasks.embedding_metrics import Cosine, Entry, NeighboursKept, SearchNdcg, VectorSpearman
from sparseframe.evaluation.tasks.ranking import has_pairs, read_pairs
from sparseframe.evaluation.tasks.scoring import ScoredPairs
from sparseframe.host.extras import require
from sparseframe.model import assembly, companions, embedders, huggingface
from sparseframe.model.batch import Batch
from sparseframe.model.steps import Distance


class _Embedding(Evaluator):
    """For a SentenceTransformer, or for a bare encoder, whose pooling and prompts are in its companion files."""

    def fits(self, model: nn.Module, examples: Any) -> bool:
        return embedders.kind(model) == "SentenceTransformer" or huggingface.is_text_encoder(model)

    def set_up(self, model: nn.Module, tokenizer: Any, table: DataTable, examples: Any) -> None:
        self._is_bare = not embedders.is_model(model)
        self._prompt_lengths: dict[embedders.Role | None, dict[str, int]] = {}
        self._embedder: Any = model
        if not self._is_bare:
            return
        if not hasattr(tokenizer, "encode") or not hasattr(tokenizer, "save_pretrained"):
            raise Unsuited("embeddings need the model's tokenizer")
        files = companions.of_model(huggingface.core(model), self.notes)
        if not files and table.task is None and not (has_pairs(examples) or isinstance(examples, Search)):
            raise Unsuited("the model has no sentence-transformers settings")
        require("sentence_transformers", "measuring embeddings")
        self._embedder = assembly.hollow_embedder(huggingface.core(model), tokenizer, files)
        if getattr(self._embedder[0], "module_output_name", None) != "token_embeddings":
            raise Unsuited("its sentence-transformers modules pool no tokens; pass the SentenceTransformer from Python")
        if not files:
            self.notes.append("The model has no sentence-transformers settings, so an embedding is its tokens' mean.")
        self.loss = Distance(self._vectors)

    def batches(
        self, examples: Any, model: nn.Module, tokenizer: Any, table: DataTable, limit: int | None
    ) -> Iterable[Any]:
        if isinstance(examples, Tensors):
            return super().batches(examples, model, tokenizer, table, limit)
        return list(self._batches(self._entries(examples, model, table, limit), model, tokenizer, table))

    def answer(self, model: nn.Module, prediction: Prediction) -> Tensor:
        return self._vectors(prediction.output, prediction.batch).cpu()

    def _companion_metrics(self, model: nn.Module) -> Sequence[Metric]:
        return Cosine(), NeighboursKept(self._embedder.similarity_fn_name), *super().metrics(model)

    def _entries(self, examples: Texts | Search, model: nn.Module, table: DataTable, limit: int | None) -> list[Entry]:
        if isinstance(examples, Search):
            return _search_entries(examples, limit)
        if not has_pairs(examples):
            self._leave_labels(examples, model, table)
        return _text_entries(examples.rows[:limit], has_pairs(examples))

    def _batches(self, entries: list[Entry], model: nn.Module, tokenizer: Any, table: DataTable) -> Iterator[Batch]:
        length = text_length(model, tokenizer, table)
        size = texts_per_batch(model, tokenizer, table)
        for role in dict.fromkeys(entry.role for entry in entries):
            for group in by_length([each for each in entries if each.role == role], lambda each: len(each.text), size):
                texts = [shortened(entry.text, tokenizer, length) for entry in group]
                inputs = embedders.features(self._embedder, texts, role, length)
                if self._is_bare:
                    self._prompt_lengths[role] = {key: inputs.pop(key) for key in inputs.keys() & {"prompt_length"}}
                    inputs = {key: value for key, value in inputs.items() if isinstance(value, Tensor)}
                yield Batch((), inputs, None, group)

    def _vectors(self, output: Any, batch: Batch) -> Tensor:
        features = output
        if self._is_bare:
            prompt = self._prompt_lengths.get(batch.examples[0].role, {}) if batch.examples else {}
            features = {**batch.kwargs, **prompt, "token_embeddings": output[0]}
            for module in list(self._embedder)[1:]:
                features = module.to(output[0])(features)
        return features["sentence_embedding"][:, : self._embedder.truncate_dim].float()  # type: ignore[no-any-return]

    def _spread(
        self, examples: Any, model: nn.Module, tokenizer: Any, table: DataTable, count: int
    ) -> tuple[list[Batch], int, int | None]:
        if isinstance(examples, Tensors):
            return super()._spread(examples, model, tokenizer, table, count)
        entries = self._entries(examples, model, table, None)
        chosen = spread(entries, count / len(entries))
        return list(self._batches(chosen, model, tokenizer, table)), len(chosen), len(entries)


class Retrieval(_Embedding):
    def read(self, path: Any, table: DataTable, labelled: bool) -> Any:
        return first_suited(lambda: read_search(path, table, labelled), lambda: read_pairs(path, table, labelled))

    def set_up(self, model: nn.Module, tokenizer: Any, table: DataTable, examples: Any) -> None:
        if has_pairs(examples):
            raise Unsuited("these are pairs of texts; if they are queries and passages, name them in text_column")
        if isinstance(examples, Search) and examples.rows[0].label and not _has_relevant(examples):
            raise ConfigError("no passage is relevant to any query")
        super().set_up(model, tokenizer, table, examples)

    def metrics(self, model: nn.Module) -> Sequence[Metric]:
        return SearchNdcg(self._embedder.similarity_fn_name), *self._companion_metrics(model)


class _VectorSimilarity(_Embedding):
    def metrics(self, model: nn.Module) -> Sequence[Metric]:
        return VectorSpearman(self._embedder.similarity_fn_name), *self._companion_metrics(model)


class Similarity(Evaluator):
    """A pair's score is the similarity of its two vectors, or else the one number that the model gives for it."""

    def fits(self, model: nn.Module, examples: Any) -> bool:
        return _VectorSimilarity().fits(model, examples) or huggingface.is_scorer(model)

    def read(self, path: Any, table: DataTable, labelled: bool) -> Any:
        return read_pairs(path, table, labelled)

    def set_up(self, model: nn.Module, tokenizer: Any, table: DataTable, examples: Any) -> None:
        if table.task is None and not has_pairs(examples):
            raise Unsuited("similarity needs pairs of texts; set text_column to two columns")
        self._way = ScoredPairs() if huggingface.is_scorer(model) else _VectorSimilarity()
        self._way.notes = self.notes
        self._way.set_up(model, tokenizer, table, examples)
        self.loss = self._way.loss

    def batches(self, *arguments: Any, **named: Any) -> Iterable[Any]:
        return self._way.batches(*arguments, **named)

    def answer(self, model: nn.Module, prediction: Prediction) -> Any:
        return self._way.answer(model, prediction)

    def metrics(self, model: nn.Module) -> Sequence[Metric]:
        return self._way.metrics(model)

    def _spread(self, *arguments: Any, **named: Any) -> tuple[list[Batch], int, int | None]:
        return self._way._spread(*arguments, **named)


def _has_relevant(search: Search) -> bool:
    return any(grade for query in search.rows for grade in query.passages.values())


def _search_entries(search: Search, limit: int | None) -> list[Entry]:
    queries = search.rows[:limit]
    return [
        *(Entry(number, query.text, "query", query.label) for number, query in enumerate(queries)),
        *(Entry(number, search.passages[number], "document") for number in search.passages_for(queries)),
    ]


def _text_entries(rows: Sequence[Row], in_pairs: bool) -> list[Entry]:
    """Each text once. The first of a pair names the second as its partner."""
    texts = dict.fromkeys(text for row in rows for text in (row.text, row.pair) if text is not None)
    numbers = {text: number for number, text in enumerate(texts)}
    partners: dict[str, list[tuple[int, float | None]]] = {}
    for row in rows if in_pairs else ():
        score = None if row.label is None else as_number(row.place, row.label)
        partners.setdefault(row.text, []).append((numbers[str(row.pair)], score))
    entries = [Entry(number, text, partners=partners.get(text, ())) for text, number in numbers.items()]
    is_labelled = in_pairs and rows[0].label is not None
    return [attrs.evolve(entry, label={}) for entry in entries] if is_labelled else entries
