"""Inputs to measure with: samples when the user gives none, masked texts, and the batch that is timed."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import attrs
import torch
from torch import nn

from sparseframe.errors import ConfigError
from sparseframe.evaluation.batches import context_length
from sparseframe.evaluation.data.texts import Row, Texts
from sparseframe.evaluation.settings import MeasureTable
from sparseframe.model import huggingface, layers, pretrained
from sparseframe.model.batch import Batch
from sparseframe.model.compressed import CompressedLayer, as_dense_layer
from sparseframe.model.decoding import with_source_decoded

_TIMED_TEXTS = 4
_HIDDEN_ONE_IN = 7  # about the 15% of such models' training
_SENTENCES = (
    "The ferry leaves the harbour at six and reaches the island before noon.",
    "I loved every minute of it and would gladly go again.",
    "The soup was cold, the waiter was rude, and the bill was wrong.",
    "Water boils at a lower temperature high in the mountains.",
    "Could you tell me where the nearest pharmacy is?",
    "The council voted on Tuesday to close the old bridge for repairs.",
    "This battery barely lasts an hour, which makes the whole thing useless.",
    "She opened the letter, read it twice, and burst out laughing.",
    "Prices rose by three percent last year while wages stood still.",
    "A warm, clever book that stays with you long after the last page.",
    "Restart the server and check the log for errors.",
    "The home side lost again after a dreadful second half.",
    "Bees find their way back to the hive by the position of the sun.",
    "Thank you so much for your help, it made a real difference.",
    "Nobody answered my calls and the parcel never arrived.",
    "The museum holds maps, coins and tools from the twelfth century.",
)


def sample_texts() -> Texts:
    return Texts([Row(f"line {line}", text) for line, text in enumerate(_SENTENCES, 1)], " ".join(_SENTENCES))


def random_batches(model: Any) -> tuple[list[Batch], str]:
    """A guess at what the model takes, and what to call it. The guess may be empty, or wrong."""
    generator = torch.Generator().manual_seed(0)
    takes = model.main_input_name if huggingface.is_model(model) else None
    if takes == "input_ids":
        shape = (4, min(128, context_length(model, None)))
        tokens = torch.randint(model.get_input_embeddings().num_embeddings, shape, generator=generator)
        return [Batch((), {"input_ids": tokens.to(model.device)})], "random tokens"
    size: list[int] = []
    if takes == "pixel_values":
        side = getattr(model.config, "image_size", 224)
        size = [4, getattr(model.config, "num_channels", 3), *((side, side) if isinstance(side, int) else side)]
    elif first := next(filter(layers.is_linear, map(as_dense_layer, model.modules())), None):
        size = [64, layers.matrix(first).shape[1]]
    return [Batch((torch.randn(size, generator=generator).to(*_kind(model)),))] if size else [], "random inputs"


def _kind(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """A model of low-precision layers may have no parameter."""
    weights = (layer.weight for layer in model.modules() if isinstance(layer, CompressedLayer))
    first = next(chain(model.parameters(), weights))
    return first.device, first.dtype


def timing_batch(batches: Sequence[Batch], model: nn.Module, tokenizer: Any, table: MeasureTable) -> Batch:
    """The batches' own tokens, without padding, repeated to fill the shape that `table` asks for."""
    tokens = torch.cat([_real_tokens(batch) for batch in batches[:64]])
    shape = table.batch_size or _TIMED_TEXTS, min(table.sequence_length, context_length(model, tokenizer))
    if getattr(getattr(model, "config", None), "pad_token_id", 0) is None and not huggingface.is_causal_language_model(
        model
    ):
        shape = 1, shape[1]  # a classifier finds each row's end by the padding token
    row = tokens.repeat(-(-shape[1] // len(tokens)))[: shape[1] - 1]
    ids = torch.cat([row, tokens[-1:]]).repeat(shape[0], 1)  # some models insist on the same end tokens in each row
    given = {key: value for key, value in batches[0].kwargs.items() if not key.startswith("decoder_")}
    inputs = {key: _like(key, ids) if isinstance(value, torch.Tensor) else value for key, value in given.items()}
    inputs["input_ids"] = ids
    return with_source_decoded(model, inputs) if huggingface.decodes(model) else Batch((), inputs)


@attrs.frozen(eq=False)
class Generation(Batch):
    """Running it generates as many tokens as its "input_ids" have, greedily, from the first of those."""

    def run(self, model: Any, *, grad: bool = False) -> Any:
        tokens = self.kwargs["input_ids"]
        first = tokens[:, :1]
        settings = {"max_new_tokens": tokens.shape[1], "do_sample": False, "num_beams": 1, "num_return_sequences": 1}
        settings |= dict.fromkeys(["eos_token_id", "stop_strings", "max_time"])
        with pretrained.quiet():
            return model.generate(first, attention_mask=torch.ones_like(first), **settings)


def generation(batch: Batch, model: nn.Module, sequences: int, new_tokens: int) -> Generation:
    if not huggingface.generates_text(model):
        raise ConfigError("measure.new_tokens is for a causal language model of transformers")
    first = next(iter(batch.tensors)).flatten()[0]
    return Generation((), {"input_ids": first.expand(sequences, new_tokens).clone()})


def with_rows(batch: Batch, count: int) -> Batch:
    """Its examples, repeated or cut to that count. It stays as it is unless all of its tensors have a row for each."""
    if not all(tensor.dim() and tensor.shape[:1] == batch.shape[:1] for tensor in batch.tensors):
        return batch
    return Batch(batch.args, batch.kwargs).mapped(lambda x: x[torch.arange(count, device=x.device) % len(x)])


def with_masked_tokens(batch: Batch, model: nn.Module, tokenizer: Any) -> Batch:
    """Hide every seventh token. A masked language model that sees a token only has to copy it, as a ruined one can."""
    inputs = batch.by_name(model)
    ids = inputs["input_ids"]
    if (ids == tokenizer.mask_token_id).any():
        return batch
    is_word = ~torch.isin(ids, torch.tensor(tokenizer.all_special_ids).to(ids))
    is_hidden = is_word & (is_word.flatten().cumsum(0).view_as(ids) % _HIDDEN_ONE_IN == 1)
    return Batch((), inputs | {"input_ids": ids.masked_fill(is_hidden, tokenizer.mask_token_id)})


def _like(key: str, ids: torch.Tensor) -> torch.Tensor:
    return torch.ones_like(ids) if key == "attention_mask" else torch.zeros_like(ids)


def _real_tokens(batch: Batch) -> torch.Tensor:
    ids: torch.Tensor = batch.kwargs["input_ids"]
    return ids[batch.kwargs.get("attention_mask", torch.ones_like(ids)).bool()]
