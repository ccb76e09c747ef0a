"""The task "token_classification": a tag for each word, scored by whole entities."""

import bisect
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from sparseframe.errors import ConfigError, Unsuited, some, suggest
from sparseframe.evaluation.batches import encoded_batches, text_length
from sparseframe.evaluation.common_metrics import top
from sparseframe.evaluation.data.cells import ClassName
from sparseframe.evaluation.data.tagged import Sentence, Tagged, read_tagged
from sparseframe.evaluation.data.texts import Tensors
from sparseframe.evaluation.metrics import Metric, Prediction
from sparseframe.evaluation.settings import DataTable
from sparseframe.evaluation.tasks.base import Evaluator, first_suited
from sparseframe.host.extras import require
from sparseframe.model import huggingface
from sparseframe.model.batch import IGNORED

_PREFIXES = {"L": "E", "U": "S", "M": "I"}  # of other schemes, as IOBES has them


@attrs.frozen
class _Window:
    """`positions` are those of its words' first tokens. The `label` has tags only of the types in `annotated`."""

    positions: list[int]
    label: list[str] | None = None
    annotated: frozenset[str] | None = None


@attrs.frozen
class _Tags:
    """For each row of a batch: the tags that the model gives its words, and the right ones if they are known."""

    found: list[list[str]]
    right: list[list[str]] | None


class TokenClassification(Evaluator):
    def fits(self, model: nn.Module, examples: Any) -> bool:
        return huggingface.has_head(model, "ForTokenClassification")

    def read(self, path: Any, table: DataTable, labelled: bool) -> Any:
        return first_suited(lambda: read_tagged(path, table, labelled), lambda: Evaluator().read(path, table, labelled))

    def set_up(self, model: nn.Module, tokenizer: Any, table: DataTable, examples: Any) -> None:
        require("seqeval.metrics", "entity F1")
        if hasattr(examples, "rows") and tokenizer is not None and not getattr(tokenizer, "is_fast", False):
            raise Unsuited("tagging words needs a fast tokenizer, which tells where its tokens are")
        self._names = {int(number): name for number, name in (huggingface.class_names(model) or {}).items()}

    def batches(
        self, examples: Any, model: nn.Module, tokenizer: Any, table: DataTable, limit: int | None
    ) -> Iterable[Any]:
        if isinstance(examples, Tensors):
            return super().batches(examples, model, tokenizer, table, limit)
        length = text_length(model, tokenizer, table)
        if isinstance(examples, Tagged):
            sentences = zip(examples.rows[:limit], self._right_tags(examples.rows), strict=False)
            windows = [each for row, tags in sentences for each in _windows(row.words, tokenizer, length, *tags)]
        else:
            self._leave_labels(examples, model, table)
            windows = [each for row in examples.rows[:limit] for each in _windows(row.text, tokenizer, length)]
        if not windows:
            raise ConfigError("it holds no words")
        return encoded_batches(windows, model, tokenizer, table)

    def answer(self, model: nn.Module, prediction: Prediction) -> _Tags:
        batch = prediction.batch
        windows = batch.examples or self._ready_windows(prediction.labels, batch.by_name(model), prediction.scores)
        found = []
        for window, classes in zip(windows, top(prediction.scores).tolist(), strict=True):
            tags = [_iobes(self._names.get(classes[position], "O")) for position in window.positions]
            found.append([tag if window.annotated is None or tag[2:] in window.annotated else "O" for tag in tags])
        return _Tags(found, None if windows[0].label is None else [window.label or [] for window in windows])

    def metrics(self, model: nn.Module) -> Sequence[Metric]:
        return EntityF1(), *super().metrics(model)

    def _right_tags(self, rows: list[Sentence]) -> list[tuple[list[str] | None, frozenset[str] | None]]:
        """For each sentence: its tags, and the types of entity that the file annotates at all."""
        if rows[0].label is None:
            return [(None, None)] * len(rows)
        known = {_iobes(name)[2:] for name in self._names.values()} | {""}
        tags = [[self._right_tag(row, k, known) for k in range(len(row.words))] for row in rows]
        annotated = frozenset(tag[2:] for own in tags for tag in own)
        if unused := sorted(known - annotated - {""}):
            self.notes.append(f"The data has no entity of the type {some(unused)}, so predictions of it count as O.")
        if any(_is_number(tag) for tag in rows[0].label):
            self.notes.append(
                "The tags are numbers, and were read as the model's own; other data sets number otherwise."
            )
        return [(own, annotated) for own in tags]

    def _right_tag(self, row: Sentence, word: int, known: set[str]) -> str:
        given = (row.label or ())[word]
        name = self._names.get(int(given), str(given)) if _is_number(given) else str(given)
        if _iobes(name)[2:] not in known and isinstance(given, ClassName) and self._names.get(0) == "LABEL_0":
            name = self._names.get(given.number, name)
        if _iobes(name)[2:] not in known:
            place = f"line {row.lines[word]}" if row.lines else row.place
            raise ConfigError(f'{place}: the model has no tag "{name[:40]}". {suggest(name, self._names.values())}')
        return _iobes(name)

    def _ready_windows(self, labels: Tensor | None, inputs: Mapping[str, Any], scores: Tensor) -> list[_Window]:
        """For a batch of the user's: the tokens that have a label are its words, or else all tokens are."""
        if labels is None:
            is_real = inputs.get("attention_mask", torch.ones(scores.shape[:2]))
            return [_Window(row.nonzero().flatten().tolist()) for row in is_real]
        positions = [(row != IGNORED).nonzero().flatten().tolist() for row in labels]
        return [
            _Window(own, [_iobes(self._names[int(row[position])]) for position in own])
            for own, row in zip(positions, labels, strict=True)
        ]


class EntityF1(Metric):
    """The F1 of whole entities, as CoNLL scores them. A row counts a sentence's hits, found and right ones."""

    name = "entity_f1"
    chance = 0.0
    _is_share = True
    unit = "entity"
    labels_optional = True

    def observe(self, prediction: Prediction, dense: Prediction) -> Tensor:
        entities = require("seqeval.metrics.sequence_labeling", "entity F1").get_entities
        rows = []
        for tags in zip(prediction.answers.found, dense.answers.right or dense.answers.found, strict=True):
            found, right = (set(entities(each)) for each in tags)
            rows.append([len(found & right), len(found), len(right)])
        return torch.tensor(rows)

    def score(self, observations: Sequence[Tensor]) -> float:
        hits, found, right = torch.cat(list(observations)).sum(0).tolist()
        return 2 * hits / (found + right) if found + right else 1.0

    def count(self, observations: Sequence[Tensor]) -> int:
        return int(torch.cat(list(observations))[:, 2].sum())


def _windows(
    sentence: str | Sequence[str],
    tokenizer: Any,
    length: int,
    tags: list[str] | None = None,
    annotated: frozenset[str] | None = None,
) -> Iterator[tuple[dict[str, list[int]], _Window]]:
    """A long sentence takes several. Words are joined by spaces, so a tokenizer reads them as running text."""
    text = sentence if isinstance(sentence, str) else " ".join(sentence)
    starts = None if isinstance(sentence, str) else list(accumulate((len(word) + 1 for word in sentence), initial=0))
    encoded = tokenizer([text], truncation=True, max_length=length, return_overflowing_tokens=True)
    latest = -1
    for number, window in enumerate(encoded.encodings):
        firsts = {}
        for position, (word, (_, end)) in enumerate(zip(window.word_ids, window.offsets, strict=True)):
            if word is not None and starts is not None:
                word = bisect.bisect_right(starts, end) - 1  # a lone space counts to the word after it
            if word is not None and word > latest:
                firsts[word] = position
                latest = word
        if firsts:
            inputs = {key: encoded[key][number] for key in tokenizer.model_input_names if key in encoded}
            yield inputs, _Window(list(firsts.values()), tags and [tags[word] for word in firsts], annotated)


def _iobes(tag: str) -> str:
    """With a prefix that seqeval reads. A tag without one, such as a part of speech, is an entity of one word."""
    if tag == "O":
        return tag
    match = re.fullmatch(r"([BIESLUM])(?:[-_](.+))?", tag)
    return f"{_PREFIXES.get(match[1], match[1])}-{match[2] or '_'}" if match else f"S-{tag}"


def _is_number(tag: object) -> bool:
    return not isinstance(tag, ClassName) and re.fullmatch(r"[0-9]{1,9}", str(tag)) is not None
