"""The task "speech_recognition": the words in a recording, scored by the word error rate."""

import functools
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import attrs
import numpy as np
from torch import nn

from sparseframe.errors import ConfigError, SparseframeError, Unsuited, describe, located
from sparseframe.evaluation.batches import LazyBatches, by_length
from sparseframe.evaluation.data import media
from sparseframe.evaluation.data.cells import check_all_labelled
from sparseframe.evaluation.data.delimited import MAX_TEXT_BYTES, filled_lines
from sparseframe.evaluation.data.media import Item, Media
from sparseframe.evaluation.metrics import Metric, Prediction, Ratio
from sparseframe.evaluation.settings import TEXT_COLUMN, DataTable, read_text
from sparseframe.evaluation.tasks.base import Amounts, Evaluator, first_suited
from sparseframe.evaluation.tasks.text_to_text import Written
from sparseframe.host.extras import require
from sparseframe.model import huggingface
from sparseframe.model.batch import Batch
from sparseframe.model.decoding import generated

MAX_SECONDS = 120

_RECORDING = media.Kind(
    "recording",
    suffixes=(".wav", ".flac", ".mp3", ".ogg", ".opus", ".aiff", ".aif", ".m4a"),
    columns=("audio", "wav", "audio_filepath", "audio_path", "recording"),
    labels=("transcript", "transcription", "text", "sentence", "label"),
)
_BATCH_SIZE = 4


class SpeechRecognition(Evaluator):
    _AMOUNTS: ClassVar = Amounts(128, 2048, "recordings")

    def __init__(self, language: str | None, max_new_tokens: int) -> None:
        self._settings = {} if language is None else {"language": language}
        self._new_tokens = max_new_tokens

    def fits(self, model: nn.Module, examples: Any) -> bool:
        core = huggingface.core(model)
        listens = huggingface.decodes(model) and core.main_input_name in ("input_features", "input_values", "inputs")
        return (listens and core.can_generate()) or huggingface.has_head(model, "ForCTC")

    def read(self, path: Any, table: DataTable, labelled: bool) -> Any:
        return first_suited(lambda: _read(path, table, labelled), lambda: Evaluator().read(path, table, labelled))

    def set_up(self, model: nn.Module, tokenizer: Any, table: DataTable, examples: Any) -> None:
        if not hasattr(tokenizer, "feature_extractor") or not hasattr(tokenizer, "tokenizer"):
            raise Unsuited("speech needs the model's processor, with its feature extractor and its tokenizer")
        require("jiwer", "the word error rate")
        self._tokenizer = tokenizer.tokenizer

    def batches(
        self, examples: Any, model: nn.Module, tokenizer: Any, table: DataTable, limit: int | None
    ) -> Iterable[Any]:
        if not isinstance(examples, Media):
            return super().batches(examples, model, tokenizer, table, limit)
        extractor = tokenizer.feature_extractor
        longest = getattr(extractor, "chunk_length", None) or MAX_SECONDS
        seconds = {row: _seconds(row) for row in examples.rows[:limit]}
        if row := next((row for row, length in seconds.items() if length > longest), None):
            raise ConfigError(
                f"{row.place} lasts {seconds[row]:.1f} s, and the limit is {longest} s; cut it into parts"
            )
        can_pad = _has_fixed_length(extractor) or extractor.return_attention_mask  # or padding would change the result
        groups = by_length(list(seconds), seconds.__getitem__, (table.batch_size or _BATCH_SIZE) if can_pad else 1)
        return LazyBatches(groups, functools.partial(_batch, extractor, huggingface.core(model).dtype))

    def answer(self, model: nn.Module, prediction: Prediction) -> Written:
        if huggingface.decodes(model):
            core = huggingface.core(model)
            tokens = generated(core, prediction.batch, self._new_tokens, prediction.output, **self._settings)
            found = self._tokenizer.batch_decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        else:  # CTC, whose blanks must stay until repeats have been merged
            found = self._tokenizer.batch_decode(prediction.scores.argmax(-1))
        return Written.of(found, prediction, self._tokenizer)

    def metrics(self, model: nn.Module) -> Sequence[Metric]:
        return WordErrorRate(), *super().metrics(model)[0 if huggingface.decodes(model) else 1 :]


class WordErrorRate(Ratio):
    """The words that are substituted, left out or added, over the right ones. Case and punctuation do not count."""

    name = "word_error_rate"
    chance = 1.0
    unit = "word"
    labels_optional = True

    def observe(self, prediction: Prediction, dense: Prediction) -> list[tuple[int, int]]:
        jiwer = require("jiwer", "the word error rate")
        rows = []
        for found, right in prediction.answers.beside(dense.answers):
            counts = jiwer.process_words(_normalized(right), _normalized(found))
            errors = counts.substitutions + counts.deletions + counts.insertions
            rows.append((errors, counts.hits + counts.substitutions + counts.deletions))
        return rows

    def loss(self, before: float, after: float) -> float:
        return 100 * (after - before)


def _normalized(text: str) -> str:
    """An apostrophe joins its word, and any other punctuation parts two."""
    joined = unicodedata.normalize("NFKC", text).casefold().replace("'", "").replace("\u2019", "")
    return " ".join("".join(" " if unicodedata.category(each)[0] == "P" else each for each in joined).split())


def _read(source: Any, table: DataTable, labelled: bool) -> Media:
    source = media.metadata_of(source)
    if not media.is_folder(source):
        named = table.text_column if table.text_column != TEXT_COLUMN and isinstance(table.text_column, str) else None
        return media.read_table(source, _RECORDING, table, table.label_column or named, labelled)
    rows, notes = media.files_in(source, _RECORDING, (".txt",))
    if labelled:
        listed = functools.cache(_listed_transcripts)
        rows = [
            attrs.evolve(row, label=_own_transcript(row) or listed(row.content.parent).get(row.content.stem))
            for row in rows
        ]
        check_all_labelled(rows)
    return Media(rows, tuple(notes))


def _own_transcript(row: Item) -> str | None:
    path = row.content.with_suffix(".txt")
    with located(path.name):
        return read_text(path, MAX_TEXT_BYTES).strip() if path.is_file() else None


def _listed_transcripts(folder: Path) -> dict[str, str]:
    """As LibriSpeech has them: a line for each recording, which begins with its name."""
    found = {}
    for path in folder.glob("*.trans.txt"):
        with located(path.name):
            for _, line in filled_lines(read_text(path, MAX_TEXT_BYTES)):
                name, *words = line.split()
                found[name] = " ".join(words)
    return found


def _has_fixed_length(extractor: Any) -> bool:
    """Whisper always hears 30 seconds."""
    return hasattr(extractor, "n_samples")


def _batch(extractor: Any, dtype: Any, rows: list[Item]) -> Batch:
    rate = extractor.sampling_rate
    padding = "max_length" if _has_fixed_length(extractor) else True
    inputs = extractor([_samples(row, rate) for row in rows], sampling_rate=rate, padding=padding, return_tensors="pt")
    return Batch((), dict(inputs), None, rows).mapped(lambda x: x.to(dtype) if x.is_floating_point() else x)


def _seconds(row: Item) -> float:
    with _decoding(row):
        if isinstance(row.content, Mapping):
            seconds = len(_frames(row.content["array"])) / row.content["sampling_rate"]
        else:
            seconds = require("soundfile", "reading recordings").info(row.opened()).duration
    if not seconds:
        raise ConfigError(f"{row.place}: the recording is empty")
    return float(seconds)


def _samples(row: Item, rate: int) -> Any:
    """In one channel, at that rate."""
    with _decoding(row):
        if isinstance(row.content, Mapping):
            samples, own_rate = _frames(row.content["array"]), row.content["sampling_rate"]
        else:
            samples, own_rate = require("soundfile", "reading recordings").read(row.opened(), dtype="float32")
        samples = samples.reshape(len(samples), -1).mean(1)
        return samples if own_rate == rate else require("soxr", "resampling").resample(samples, own_rate, rate)


def _frames(array: Any) -> Any:
    """As floats, with the channels last, as soundfile has them. torchaudio and librosa have them first."""
    samples = np.asarray(array)
    scale = np.iinfo(samples.dtype).max if samples.dtype in (np.int16, np.int32) else 1
    return (samples.T if samples.shape[0] < samples.shape[-1] else samples).astype(np.float32) / scale


@contextmanager
def _decoding(row: Item) -> Iterator[None]:
    try:
        yield
    except SparseframeError:
        raise
    except (IndexError, KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise ConfigError(
            f"{row.place}: cannot read the recording, which may be WAV, FLAC, MP3, Ogg or AIFF: {describe(error)}"
        ) from error
