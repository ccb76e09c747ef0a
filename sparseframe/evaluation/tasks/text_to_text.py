"""The task "text_to_text": what an encoder-decoder writes for a source text, scored by chrF."""

from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from sparseframe.errors import Unsuited
from sparseframe.evaluation.batches import text_batches
from sparseframe.evaluation.data.texts import TEXT_COLUMNS, Texts, read_data
from sparseframe.evaluation.metrics import Metric, Prediction
from sparseframe.evaluation.settings import DataTable
from sparseframe.evaluation.tasks.base import Evaluator
from sparseframe.host.extras import require
from sparseframe.model import huggingface
from sparseframe.model.batch import IGNORED
from sparseframe.model.decoding import generated

_SOURCES = [(name,) for name in ("source", "src", "input", "inputs", "input_text", "prompt", "document", "article")]
_TARGETS = "target", "tgt", "output", "targets", "target_text", "reference", "completion", "summary", "highlights"


@attrs.frozen
class Written:
    """For each row of a batch: the text that the model writes, and the right one if that is known."""

    found: list[str]
    right: list[str] | None

    @classmethod
    def of(cls, found: list[str], prediction: Prediction, tokenizer: Any) -> "Written":
        """The right texts are the labels of the batch's examples, or else what the batch's own labels spell."""
        right = [example.label for example in prediction.batch.examples if example.label is not None]
        if not right and prediction.labels is not None:
            right = [tokenizer.decode(row[row != IGNORED], skip_special_tokens=True) for row in prediction.labels]
        return cls(found, right or None)

    def beside(self, dense: "Written") -> Iterable[tuple[str, str]]:
        """Each text with the right one, or else with the dense model's."""
        return zip(self.found, dense.right or dense.found, strict=True)


class TextToText(Evaluator):
    def __init__(self, prefix: str, max_new_tokens: int) -> None:
        self._prefix = prefix
        self._new_tokens = max_new_tokens

    def fits(self, model: nn.Module, examples: Any) -> bool:
        core = huggingface.core(model)
        return huggingface.decodes(model) and core.can_generate() and core.main_input_name == "input_ids"

    def read(self, path: Any, table: DataTable, labelled: bool) -> Any:
        known = [TEXT_COLUMNS[0], *_SOURCES, *TEXT_COLUMNS[1:]]
        return read_data(
            path, table.text_column, table.label_column, labelled=labelled, known=known, label_names=_TARGETS
        )

    def set_up(self, model: nn.Module, tokenizer: Any, table: DataTable, examples: Any) -> None:
        if not hasattr(tokenizer, "batch_decode"):
            raise Unsuited("reading what the model writes needs its tokenizer")
        require("sacrebleu", "chrF")
        self._tokenizer = tokenizer

    def batches(
        self, examples: Any, model: nn.Module, tokenizer: Any, table: DataTable, limit: int | None
    ) -> Iterable[Any]:
        if not isinstance(examples, Texts):
            return super().batches(examples, model, tokenizer, table, limit)
        rows = [attrs.evolve(row, text=self._prefix + row.text) for row in examples.rows[:limit]]
        return [attrs.evolve(batch, examples=own) for batch, own in text_batches(rows, model, tokenizer, table)]

    def answer(self, model: nn.Module, prediction: Prediction) -> Written:
        tokens = generated(huggingface.core(model), prediction.batch, self._new_tokens)
        return Written.of(self._tokenizer.batch_decode(tokens, skip_special_tokens=True), prediction, self._tokenizer)

    def metrics(self, model: nn.Module) -> Sequence[Metric]:
        return Chrf(), *super().metrics(model)


class Chrf(Metric):
    """sacreBLEU's chrF of the whole set, as a fraction. A row holds the counts of one text's character n-grams.

    Those counts are not in sacreBLEU's public interface. Its own significance tests take them in this way.
    """

    name = "chrf"
    chance = 0.0
    unit = "text"
    labels_optional = True

    def observe(self, prediction: Prediction, dense: Prediction) -> Tensor:
        found, right = zip(*prediction.answers.beside(dense.answers), strict=True)
        return torch.tensor(_chrf()._extract_corpus_statistics(found, [right]))

    def score(self, observations: Sequence[Tensor]) -> float:
        return float(_chrf()._compute_score_from_stats(torch.cat(list(observations)).sum(0).tolist()).score) / 100

    def count(self, observations: Sequence[Tensor]) -> int:
        rows = torch.cat(list(observations))
        return len(rows) if rows[:, 1].any() else 0  # which counts the characters of the right texts

    def text(self, value: float) -> str:
        return f"{100 * value:.2f}"


def _chrf() -> Any:
    return require("sacrebleu", "chrF").CHRF()
