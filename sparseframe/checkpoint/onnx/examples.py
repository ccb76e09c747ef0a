"""The batch that a model is traced on, and others that its export is tried on."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.errors import ConfigError, located
from sparseframe.model import embedders, huggingface
from sparseframe.model.batch import Batch, each_batch, evaluating
from sparseframe.model.decoding import with_decoder_inputs
from sparseframe.model.strings import as_batches

_TEXTS = (
    "The ferry leaves the harbour at six and reaches the island before noon.",
    "I loved every minute of it.",
    "The soup was cold, and the waiter was rude.",
    "Where is the nearest pharmacy?",
)


def traced_batch(model: nn.Module, example: Any, tokenizer: Any) -> Batch:
    """With two rows if it can be, since the exporter takes a size of one for a constant."""
    with located("example"):
        example = _made_up(model, tokenizer) if example is None else example
        batch = next(each_batch(as_batches(model, [example])))
        if not batch.tensors:
            raise ConfigError("it holds no tensor; pass what the tokenizer or the processor returns")
        (batch,) = with_decoder_inputs(model, [Batch(batch.args, batch.kwargs)])
    kwargs = {key: value for key, value in batch.kwargs.items() if key != "decoder_attention_mask"}
    if huggingface.is_model(model) and getattr(model.config, "use_cache", False):
        kwargs["use_cache"] = False
    batch = Batch(batch.args, kwargs).mapped(Tensor.detach)
    is_single = all(tensor.shape[:1] == (1,) for tensor in batch.tensors)
    doubled = batch.mapped(lambda tensor: torch.cat([tensor, tensor])) if is_single else None
    return doubled if doubled and takes(model, doubled) else batch.mapped(Tensor.clone)


def takes(model: nn.Module, batch: Batch) -> bool:
    try:
        with evaluating(model):
            batch.run(model)
    except Exception:  # as a classifier without a padding token does for several rows
        return False
    return True


def other_shapes(batch: Batch) -> list[Batch]:
    """Its first row alone. For a text, also a token shorter, and with padding at its end."""
    rows = {tensor.shape[:1] for tensor in batch.tensors}
    if len(rows) > 1 or rows == {()}:
        return []
    first = batch.mapped(lambda tensor: tensor[:1])
    mask = first.kwargs.get("attention_mask")
    if mask is None or "input_ids" not in first.kwargs or mask.dim() != 2 or mask.shape[1] < 3:
        return [first]
    shorter = first.mapped(lambda tensor: tensor[:, :-1].clone() if tensor.shape == mask.shape else tensor)
    shorter.kwargs["attention_mask"][:, -1] = 0
    return [first, shorter]


def _made_up(model: Any, tokenizer: Any) -> Any:
    if embedders.is_model(model):
        is_paired = embedders.kind(model) == "CrossEncoder"
        return embedders.features(model, list(pairwise(_TEXTS)) if is_paired else _TEXTS)
    kind = model.main_input_name if huggingface.is_model(model) else None
    generator = torch.Generator().manual_seed(0)
    if kind == "input_ids" and hasattr(tokenizer, "encode"):
        can_pad = None not in (tokenizer.pad_token, getattr(model.config, "pad_token_id", None))
        return tokenizer(list(_TEXTS if can_pad else _TEXTS[:1]), padding=can_pad, return_tensors="pt")
    if kind == "input_ids":
        tokens = torch.randint(model.get_input_embeddings().num_embeddings, (1, 12), generator=generator)
        types = {"token_type_ids": torch.zeros_like(tokens)} if getattr(model.config, "type_vocab_size", 0) > 1 else {}
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), **types}
    if kind == "pixel_values":
        side = getattr(model.config, "image_size", 224)
        size = getattr(model.config, "num_channels", 3), *((side, side) if isinstance(side, int) else side)
        return {kind: torch.randn(2, *size, generator=generator).to(model.dtype)}
    if hasattr(tokenizer, "feature_extractor"):
        rate = tokenizer.feature_extractor.sampling_rate
        noise = torch.randn(rate, generator=generator).numpy() / 10
        return tokenizer.feature_extractor([noise], sampling_rate=rate, return_tensors="pt")
    raise ConfigError("this model's inputs cannot be guessed; pass a batch of them")
