"""Gives an encoder-decoder something to decode.

Without targets, that is what the model itself generates. The source text would not do: a decoder that reads it only
has to copy, which a ruined one can still do.
"""

import inspect
import math
import time
from collections.abc import Sequence
from typing import Any

import attrs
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
            completed = _completed(huggingface.core(model), batches[index])
            ready[index] = attrs.evolve(completed, examples=batches[index].examples)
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


def generated(model: Any, batch: Batch, new_tokens: int, output: Any = None, **settings: Any) -> Tensor:
    """The tokens that `generate` gives without sampling, from the start token on. The decoder's input is ignored.

    `output` is what the model has returned for this batch, if it has run on it.
    """
    configs = model.config, getattr(model.config, "decoder", None)
    limits = (
        getattr(each, key, None) for each in configs for key in ("max_position_embeddings", "max_target_positions")
    )
    sources = {
        key: value.to(model.device)
        for key, value in _sources(model, batch).items()
        if isinstance(value, Tensor) and key not in ("token_type_ids", "labels")
    }
    with evaluating(model), explained(batch), pretrained.quiet(), torch.no_grad():
        if model.config.model_type == "whisper":  # whose encoder is most of the work, and would run twice more
            sources = {"encoder_outputs": _heard(model, sources["input_features"], output)}
        return model.generate(  # type: ignore[no-any-return]
            **sources,
            **settings,
            max_new_tokens=min([new_tokens, *(max(1, limit - _PROMPT_TOKENS) for limit in limits if limit)]),
            num_return_sequences=1,
            do_sample=False,
            return_dict_in_generate=True,
            decoder_start_token_id=_start_token(model),
        )["sequences"]


def _heard(model: Any, features: Tensor, output: Any) -> Any:
    from transformers.modeling_outputs import BaseModelOutput

    states = getattr(output, "encoder_last_hidden_state", None)
    return BaseModelOutput(model.get_encoder()(features)[0] if states is None else states)


def _sources(model: nn.Module, batch: Batch) -> dict[str, Any]:
    return {key: value for key, value in batch.by_name(model).items() if not key.startswith("decoder_")}


def _completed(model: Any, batch: Batch) -> Batch:
    inputs = _sources(model, batch)
    if not _generates(model):
        return with_source_decoded(model, inputs)
    with FastMatmuls():
        tokens = generated(model, batch, NEW_TOKENS, num_beams=1)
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
