"""Gives an encoder-decoder something to decode.

Without targets, that is what the model itself generates. The source text would not do: a decoder that reads it only
has to copy, which a ruined one can still do.
"""

import inspect
import math
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.model import huggingface, pretrained
from sparseframe.model.batch import Batch, evaluating, explained
from sparseframe.model.fast_matmul import FastMatmuls

NEW_TOKENS = 64
_PROMPT_TOKENS = 4  # at most, as Whisper has them


def with_decoder_inputs(
    model: nn.Module, batches: Sequence[Batch], *, seconds: float = math.inf, seed: int = 0
) -> list[Batch]:
    """The batches, in order. Those that are not reached in `seconds` are left out; `seed` says which come first."""
    deadline = time.monotonic() + seconds
    ready = dict[int, Batch]()
    order = torch.randperm(len(batches), generator=torch.Generator().manual_seed(seed), device="cpu").tolist()
    for index in order:
        if not lacks_decoder_input(model, batches[index]):
            ready[index] = batches[index]
        elif not ready or time.monotonic() < deadline:
            ready[index] = _completed(huggingface.core(model), batches[index])
    return [ready[index] for index in sorted(ready)]


def lacks_decoder_input(model: nn.Module, batch: Batch) -> bool:
    if not huggingface.decodes(model) or batch.labels is not None:
        return False
    model = huggingface.core(model)
    named = batch.by_name(model)
    if any(named.get(key) is not None for key in ("labels", "decoder_inputs_embeds")):
        return False
    given = named.get("decoder_input_ids")
    if isinstance(given, Tensor):
        return _generates(model) and given.shape[-1] == 1 and bool((given == _start_token(model)).all())
    takes_tokens = "decoder_input_ids" in inspect.signature(model.forward).parameters  # a detector's does not
    return takes_tokens and (_generates(model) or "input_ids" in named)


def with_source_decoded(model: nn.Module, inputs: dict[str, Any]) -> Batch:
    """The decoder reads the source. That serves for timing, and for a model without a head, which cannot generate."""
    decoded = {"decoder_input_ids": nn.functional.pad(inputs["input_ids"][:, :-1], (1, 0), value=_start_token(model))}
    if "attention_mask" in inputs:
        decoded["decoder_attention_mask"] = inputs["attention_mask"]
    return Batch((), inputs | decoded)


def _completed(model: Any, batch: Batch) -> Batch:
    inputs = {key: value for key, value in batch.by_name(model).items() if not key.startswith("decoder_")}
    if not _generates(model):
        return with_source_decoded(model, inputs)
    configs = model.config, getattr(model.config, "decoder", None)
    limits = (
        getattr(each, key, None) for each in configs for key in ("max_position_embeddings", "max_target_positions")
    )
    count = min([NEW_TOKENS, *(max(1, limit - _PROMPT_TOKENS) for limit in limits if limit)])
    sources = {key: value for key, value in inputs.items() if isinstance(value, Tensor) and key != "token_type_ids"}
    with evaluating(model), explained(batch), pretrained.quiet(), torch.no_grad(), FastMatmuls():
        tokens = model.generate(
            **{key: value.to(model.device) for key, value in sources.items()},
            max_new_tokens=count,
            num_beams=1,
            num_return_sequences=1,
            do_sample=False,
            return_dict_in_generate=True,
            decoder_start_token_id=_start_token(model),
        )["sequences"]
    end_tokens = model.generation_config.eos_token_id
    is_end = torch.isin(tokens[:, 1:], torch.tensor([] if end_tokens is None else end_tokens).to(tokens)).long()
    is_real = is_end.cumsum(1) - is_end == 0  # up to the position that predicts the first end
    return Batch((), inputs | {"decoder_input_ids": tokens[:, :-1], "decoder_attention_mask": is_real.long()})


def _generates(model: Any) -> bool:
    return bool(model.can_generate())


def _start_token(model: Any) -> int:
    settings = getattr(model, "generation_config", None), model.config
    tokens = (getattr(each, key, None) for key in ("decoder_start_token_id", "bos_token_id") for each in settings)
    return next((token for token in tokens if isinstance(token, int)), 0)
