"""Cuts a language model's text into windows of tokens, and tokenizes only the parts that those need."""

import re
from typing import Any

import torch
from torch import Tensor

_PIECE = 2**16  # characters; a tokenizer takes over a hundred bytes of memory for each
_CHARACTERS_PER_TOKEN = 8  # more than usual
_CONTEXT = 64  # characters
_WORD_START = re.compile(r"(?<=\S) (?=\S)")


def first_windows(text: str, tokenizer: Any, length: int, count: int | None) -> list[Tensor]:
    """The first `count`, or all. The text's last one may be shorter."""
    tokens = _tokens(text, tokenizer, 0, None if count is None else count * length)
    return [window for window in tokens.split(length) if len(window) > 1]


def is_long(text: str, length: int, count: int) -> bool:
    """Whether tokenizing all of it would take seconds, and give far more than `count` windows."""
    return len(text) > max(2**21, count * length * _CHARACTERS_PER_TOKEN)


def spread_windows(text: str, tokenizer: Any, length: int, count: int) -> list[Tensor]:
    """`count` windows, from even steps through a long text."""
    starts = (k and _cut(text, k * len(text) // count) for k in range(count))
    return [window for start in starts if len(window := _tokens(text, tokenizer, start, length)) == length]


def _tokens(text: str, tokenizer: Any, start: int, count: int | None) -> Tensor:
    """`count` tokens from the character `start` on, or all that there are."""
    pieces = [torch.empty(0, dtype=torch.int64)]
    found = 0
    while start < len(text) and (count is None or found < count):
        size = _PIECE if count is None else min(_PIECE, (count - found) * _CHARACTERS_PER_TOKEN)
        end = _cut(text, start + size)
        # Some tokenizers put a space before a text, so what precedes the piece is tokenized with it and dropped.
        context = text[max(0, start - _CONTEXT) : start] if _WORD_START.match(text, start) else ""
        tokens = _encoded(tokenizer, context + text[start:end])[len(_encoded(tokenizer, context)) :]
        pieces.append(torch.tensor(tokens, dtype=torch.int64))
        found += len(tokens)
        start = end
    return torch.cat(pieces)[:count]


def _cut(text: str, position: int) -> int:
    """A place from `position` on that no token crosses, if the script has spaces."""
    match = _WORD_START.search(text, position, position + _PIECE)
    if match is None and position + _PIECE >= len(text):
        return len(text)
    return position if match is None else match.start()


def _encoded(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, verbose=False) if text else []
