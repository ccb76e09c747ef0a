"""Describes a tokenizer of transformers in the terms that llama.cpp has."""

import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sparseframe.checkpoint.gguf.tensors import library
from sparseframe.checkpoint.saving import write_pretrained
from sparseframe.errors import CheckpointError

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_SPLITS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS + r"\p{N}{1,3}" + _REST,): "llama-bpe",
    (_WORDS + r"\p{N}" + _REST,): "qwen2",
}
"""llama.cpp's name for each way of splitting a text before its bytes are merged."""

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def describe(writer: Any, tokenizer: Any, config: Any, notes: list[str]) -> None:
    """Raises `CheckpointError` if llama.cpp has no such tokenizer."""
    if tokenizer is None:
        writer.add_tokenizer_model("none")
        notes.append("Without a tokenizer, llama.cpp takes only the numbers of tokens; pass one as tokenizer=.")
        return
    backend = getattr(tokenizer, "backend_tokenizer", None)
    parts = {} if backend is None else json.loads(backend.to_str())
    if parts.get("model", {}).get("type") != "BPE":
        raise _refusal("it is no BPE tokenizer of the tokenizers library")
    numbers = tokenizer.get_vocab()
    if max(numbers.values()) >= config.vocab_size:
        raise CheckpointError(f"the tokenizer has more tokens than the model's {config.vocab_size:,}")
    known = {number: token for token, number in numbers.items()}
    tokens = [known.get(number, f"[PAD{number}]") for number in range(config.vocab_size)]

    has_pieces = parts["model"]["byte_fallback"]
    if has_pieces:
        _as_pieces(writer, parts, tokens)
    else:
        _as_bytes(writer, parts)
    writer.add_token_list(tokens)
    added = tokenizer.added_tokens_decoder
    types = library().TokenType
    writer.add_token_types([_type(types, known.get(k), added.get(k), has_pieces) for k in range(config.vocab_size)])
    _special(tokenizer, config, has_pieces).add_to_gguf(writer, quiet=True)


def _as_bytes(writer: Any, parts: dict[str, Any]) -> None:
    steps = list(_steps(parts["pre_tokenizer"]))
    splits = tuple(step.get("pattern", {}).get("Regex", step["type"]) for step in steps if step.get("use_regex", True))
    are_usual = all(step.get("individual_digits", True) and not step.get("add_prefix_space") for step in steps)
    if splits not in _SPLITS or not are_usual or {step["type"] for step in _steps(parts["normalizer"])} - {"NFC"}:
        raise _refusal("it splits or normalizes a text in another way than GPT-2, SmolLM, Llama 3 and Qwen do")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_SPLITS[splits])


def _as_pieces(writer: Any, parts: dict[str, Any], tokens: list[str]) -> None:
    """llama.cpp joins the pair whose piece has the highest score, so that is minus the rank of its first merge."""
    steps = [*_steps(parts["normalizer"]), *_steps(parts["pre_tokenizer"])]
    if {step["type"] for step in steps} - {"Metaspace", "Prepend", "Replace"}:
        raise _refusal("it does more to a text than SentencePiece does for Llama")
    merges = parts["model"]["merges"]
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    writer.add_add_space_prefix(
        any(step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in steps)
    )


def _type(types: Any, token: str | None, as_added: Any, has_pieces: bool) -> int:
    if token is None:
        return int(types.UNUSED)
    if has_pieces and _BYTE.fullmatch(token):
        return int(types.BYTE)
    return int(types.NORMAL if as_added is None else types.CONTROL if as_added.special else types.USER_DEFINED)


def _steps(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if step is not None and step["type"] == "Sequence":
        for inner in step.get("pretokenizers") or step.get("normalizers") or ():
            yield from _steps(inner)
    elif step is not None:
        yield step


def _special(tokenizer: Any, config: Any, has_pieces: bool) -> Any:
    """The merges, the chat template, and the special tokens, which the library reads from files."""
    with tempfile.TemporaryDirectory() as folder:
        write_pretrained(tokenizer, Path(folder))
        config.to_json_file(Path(folder, "config.json"))
        special = library().SpecialVocab(folder, load_merges=not has_pieces, n_vocab=config.vocab_size)
    around_nothing = tokenizer("")["input_ids"]
    starts = around_nothing[:1] == [tokenizer.bos_token_id]
    special.add_special_token |= {"bos": starts, "eos": around_nothing[starts:] == [tokenizer.eos_token_id]}
    return special


def _refusal(reason: str) -> CheckpointError:
    return CheckpointError(f"llama.cpp cannot stand in for this tokenizer, since {reason}; export without it")
