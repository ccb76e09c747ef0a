"""The task "language_modeling": the next token of a text, in windows."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from torch import nn

from sparseframe.evaluation import windows
from sparseframe.evaluation.batches import text_length, window_batches
from sparseframe.evaluation.common_metrics import Agreement, OutputError, Perplexity
from sparseframe.evaluation.data.texts import Texts
from sparseframe.evaluation.metrics import Metric
from sparseframe.evaluation.settings import DataTable
from sparseframe.evaluation.tasks.base import Amounts, Evaluator, spread_batches
from sparseframe.model import huggingface
from sparseframe.model.batch import Batch


class LanguageModeling(Evaluator):
    _AMOUNTS: ClassVar = Amounts(128, 2**13, "windows")

    def fits(self, model: nn.Module, examples: Any) -> bool:
        return huggingface.is_causal_language_model(model)

    def batches(
        self, examples: Any, model: nn.Module, tokenizer: Any, table: DataTable, limit: int | None
    ) -> Iterable[Any]:
        if not isinstance(examples, Texts):
            return super().batches(examples, model, tokenizer, table, limit)
        self._leave_labels(examples, model, DataTable())
        length = text_length(model, tokenizer, table)
        return window_batches(windows.first_windows(examples.whole, tokenizer, length, limit), length, table)

    def metrics(self, model: nn.Module) -> Sequence[Metric]:
        return Perplexity(), Agreement(), OutputError()

    def _spread(
        self, examples: Any, model: nn.Module, tokenizer: Any, table: DataTable, count: int
    ) -> tuple[list[Batch], int, int | None]:
        if isinstance(examples, Texts):
            length = text_length(model, tokenizer, table)
            if windows.is_long(examples.whole, length, count):
                found = windows.spread_windows(examples.whole, tokenizer, length, count)
                return window_batches(found, length, table), len(found), None
        return spread_batches(list(self.batches(examples, model, tokenizer, table, None)), count)
