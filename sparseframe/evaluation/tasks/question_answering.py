"""The task "question_answering": the span of a context that answers a question, scored as SQuAD does."""

import abc
import re
import string
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from sparseframe.errors import ConfigError, Unsuited
from sparseframe.evaluation.batches import encoded_batches, shortened, text_length
from sparseframe.evaluation.data.questions import Question, Questions, read_questions
from sparseframe.evaluation.metrics import Metric, Prediction, Ratio
from sparseframe.evaluation.settings import DataTable
from sparseframe.evaluation.tasks.base import Evaluator, first_suited
from sparseframe.model import huggingface

# In tokens, as BERT's authors set them.
_LONGEST_QUESTION = 64
_LONGEST_ANSWER = 30
_OVERLAP = 128


@attrs.frozen
class _Window:
    """A question with part of its context. `spans` has the characters of each token from the position `first` on."""

    number: int
    context: str
    label: tuple[str, ...] | None
    first: int
    spans: Tensor
    may_abstain: bool


@attrs.frozen
class _Span:
    """A window's best answer, its score, and the score for giving none."""

    text: str
    score: float
    abstaining: float


class QuestionAnswering(Evaluator):
    def fits(self, model: nn.Module, examples: Any) -> bool:
        has_head = huggingface.has_head(model, "ForQuestionAnswering", "ForQuestionAnsweringSimple")
        return has_head and huggingface.core(model).main_input_name == "input_ids"

    def read(self, path: Any, table: DataTable, labelled: bool) -> Any:
        return first_suited(
            lambda: read_questions(path, table, labelled), lambda: Evaluator().read(path, table, labelled)
        )

    def set_up(self, model: nn.Module, tokenizer: Any, table: DataTable, examples: Any) -> None:
        if isinstance(examples, Questions) and tokenizer is not None and not getattr(tokenizer, "is_fast", False):
            raise Unsuited("finding answers needs a fast tokenizer, which tells where its tokens are")

    def batches(
        self, examples: Any, model: nn.Module, tokenizer: Any, table: DataTable, limit: int | None
    ) -> Iterable[Any]:
        if not isinstance(examples, Questions):
            return super().batches(examples, model, tokenizer, table, limit)
        length = text_length(model, tokenizer, table)
        may_abstain = any(row.label == () for row in examples.rows)
        rows = enumerate(examples.rows[:limit])
        windows = [each for number, row in rows for each in _windows(number, row, tokenizer, length, may_abstain)]
        return encoded_batches(windows, model, tokenizer, table)

    def answer(self, model: nn.Module, prediction: Prediction) -> list[_Span] | None:
        windows = prediction.batch.examples
        if not windows or prediction.scores.dim() != 3:
            return None
        starts, ends = prediction.scores.cpu()
        return [_best_span(*each) for each in zip(windows, starts, ends, strict=True)]

    def metrics(self, model: nn.Module) -> Sequence[Metric]:
        return AnswerF1(), ExactMatch(), *super().metrics(model)


class _AnswerMetric(Ratio):
    """The mean over the questions, each of which counts with the right answer that is nearest to the model's."""

    unit = "question"
    _is_share = True
    labels_optional = True

    @abc.abstractmethod
    def match(self, found: list[str], right: list[str]) -> float:
        """For two answers, as their normalized words."""

    def observe(self, prediction: Prediction, dense: Prediction) -> Any:
        if prediction.answers is None:
            return None
        return list(zip(prediction.batch.examples, prediction.answers, dense.answers, strict=True))

    def collect(self, observations: Sequence[Any]) -> Sequence[Tensor]:
        questions: dict[int, list[Any]] = {}
        for each in (each for batch in observations for each in batch):
            questions.setdefault(each[0].number, []).append(each)
        rows = []
        for _, own in sorted(questions.items()):
            windows, found, dense = zip(*own, strict=True)
            label = windows[0].label
            right = [_chosen(dense)] if label is None else [text for text in label if _words(text)] or [""]
            rows.append([max(self.match(_words(_chosen(found)), _words(text)) for text in right), 1])
        return super().collect([rows])


class AnswerF1(_AnswerMetric):
    name = "f1"
    chance = 0.0

    def match(self, found: list[str], right: list[str]) -> float:
        shared = (Counter(found) & Counter(right)).total()
        return 2 * shared / (len(found) + len(right)) if found or right else 1.0


class ExactMatch(_AnswerMetric):
    name = "exact_match"

    def match(self, found: list[str], right: list[str]) -> float:
        return float(found == right)


def _windows(
    number: int, row: Question, tokenizer: Any, length: int, may_abstain: bool
) -> Iterator[tuple[dict[str, list[int]], _Window]]:
    question = shortened(row.text, tokenizer, _LONGEST_QUESTION)
    offsets = tokenizer([question], add_special_tokens=False, verbose=False).encodings[0].offsets
    kept = offsets[: max(1, min(_LONGEST_QUESTION, length // 3))]
    question = question[: kept[-1][1]] if len(kept) < len(offsets) else question
    room = length - len(kept) - tokenizer.num_special_tokens_to_add(pair=True)
    if room < 4:
        raise ConfigError(f"{row.place}: {length} tokens leave no room for the context; raise max_length")
    encoded = tokenizer(
        [question],
        [row.context],
        truncation="only_second",
        max_length=length,
        stride=min(_OVERLAP, room // 2),
        return_overflowing_tokens=True,
    )
    for k, window in enumerate(encoded.encodings):
        positions = [position for position, part in enumerate(window.sequence_ids) if part == 1]
        if not positions:
            raise ConfigError(f"{row.place}: the tokenizer finds no token in its context")
        spans = torch.tensor(window.offsets[positions[0] : positions[-1] + 1], dtype=torch.int32)
        inputs = {key: encoded[key][k] for key in tokenizer.model_input_names if key in encoded}
        yield inputs, _Window(number, row.context, row.label, positions[0], spans, may_abstain)


def _best_span(window: _Window, starts: Tensor, ends: Tensor) -> _Span:
    count = len(window.spans)
    within = slice(window.first, window.first + count)
    scores = starts[within, None] + ends[None, within]
    is_allowed = torch.ones(count, count, dtype=torch.bool).triu().tril(_LONGEST_ANSWER - 1)
    score, best = scores.where(is_allowed, -torch.inf).flatten().max(0)
    if score.isnan():
        return _Span("", -torch.inf, -torch.inf)
    first, last = divmod(int(best), count)
    text = window.context[window.spans[first, 0] : window.spans[last, 1]]
    return _Span(text, float(score), float(starts[0] + ends[0]) if window.may_abstain else -torch.inf)


def _chosen(spans: Sequence[_Span]) -> str:
    """The best of a question's windows, unless every one of them would rather give no answer."""
    best = max(spans, key=lambda span: (span.score, span.text))
    return "" if min(span.abstaining for span in spans) > best.score else best.text


def _words(answer: str) -> list[str]:
    """Without case, punctuation and English articles."""
    return re.sub(r"\b(a|an|the)\b", " ", answer.lower().translate(str.maketrans("", "", string.punctuation))).split()
