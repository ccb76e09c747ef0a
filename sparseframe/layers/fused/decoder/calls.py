"""The calls of a language model that the fused decoder can serve."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparseframe.layers.fused.arguments import is_plain
from sparseframe.model import huggingface, key_values

FEW_TOKENS = 16
"""Up to this many, in all sequences together, run on the kernels that the layers have for a few rows."""

_UNUSED = frozenset({"output_attentions", "output_hidden_states"})  # if they are False
_OF_THE_DECODER = frozenset({"input_ids", "position_ids"})  # once "decoder_" is dropped from the names
_RESULTS = frozenset({"cache", "encoder_last_hidden_state"})
_FURTHEST = 512  # positions past the count of tokens; a probe takes a cache as long as the last position


class Source(NamedTuple):
    """What a decoder's cross-attention reads: a `cache` of the encoder's tokens, and their mask.

    The model returns the `results` as it got them.
    """

    cache: Any
    is_real: Tensor | None
    results: dict[str, Any]


class Call(NamedTuple):
    """`tokens` follow the `seen` ones of the `cache`, and `is_real` covers both. The last `kept` get logits, or all.

    `reach` is the count of tokens, or of positions if that is higher.
    """

    tokens: Tensor
    positions: Tensor
    is_real: Tensor | None
    cache: Any
    seen: int
    kept: int
    reach: int
    source: Source | None = None


def read_call(config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    """None if it asks for anything but logits and a cache. The model itself then answers, or says what is wrong."""
    given = {key: value for key, value in kwargs.items() if value is not None and (key not in _UNUSED or value)}
    if config.is_encoder_decoder:
        return None if args else _with_source(config, given)
    return _read(config, args, given)


def _with_source(config: Any, given: dict[str, Any]) -> Call | None:
    """The first step of a decoder makes the source's keys and values, so that is left to the model."""
    cache = given.pop("cache", None) or given.pop("past_key_values", None)
    encoded = given.pop("encoder_outputs", None)
    mask = given.pop("attention_mask", None)
    halves = key_values.halves(cache)
    if halves is None or not huggingface.is_output(encoded) or not (mask is None or _is_matrix(mask)):
        return None
    if not _OF_THE_DECODER.isdisjoint(given):
        return None
    call = _read(
        config, (), {key.removeprefix("decoder_"): value for key, value in given.items()} | {"cache": halves[0]}
    )
    results = {f"encoder_{key}": value for key, value in encoded.items()} | {"cache": cache}
    if call is None or not call.seen or not results.keys() <= _RESULTS:
        return None
    return call._replace(source=Source(halves[1], None if mask is None else mask.bool().contiguous(), results))


def _read(config: Any, args: tuple[Any, ...], given: dict[str, Any]) -> Call | None:
    if len(args) + ("input_ids" in given) != 1:
        return None
    tokens = args[0] if args else given.pop("input_ids")
    cache = given.pop("cache" if "cache" in given else "past_key_values", None)
    mask = given.pop("attention_mask", None)
    positions = given.pop("position_ids", None)
    kept = given.pop("logits_to_keep", 0)
    defaults = vars(config)
    is_wanted = all(given.pop(key, defaults.get(key, True)) is True for key in ("use_cache", "return_dict"))
    if given or not is_wanted or type(kept) is not int or kept < 0 or not _is_matrix(tokens):
        return None
    if config.output_hidden_states or defaults.get("_output_attentions"):
        return None

    cache = key_values.empty_cache(config) if cache is None else cache
    if not key_values.is_plain(cache):
        return None
    seen = cache.get_seq_length()
    sequences, length = tokens.shape
    if mask is not None and (not _is_matrix(mask) or mask.shape != (sequences, seen + length)):
        return None
    if positions is None:
        positions = torch.arange(seen, seen + length, device="cpu")[None]
    if not _is_matrix(positions) or positions.shape not in ((1, length), (sequences, length)):
        return None
    if mask is None and length > 1 and (positions.diff() != 1).any():  # several sequences are packed into one
        return None
    numbers = positions.tolist()
    reach = max(seen + length, 1 + max(map(max, numbers)))
    if positions.dtype != torch.int64 or min(map(min, numbers)) < 0 or reach > seen + length + _FURTHEST:
        return None
    is_real = None if mask is None else mask.bool().contiguous()
    return Call(tokens, positions, is_real, cache, seen, kept, reach)


def _is_matrix(value: Any) -> bool:
    return is_plain(value) and value.dim() == 2 and value.numel() > 0
