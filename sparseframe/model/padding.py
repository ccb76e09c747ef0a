"""Keeps padding out of statistics and losses.

A transformers model gets its texts without padding, regrouped by length. That is exact for every layer, however it
reshapes or routes its tokens, and no time goes into padding. For other models, and for what a decoder reads beside a
source, the rows that a padding mask marks are dropped wherever a tensor has the mask's shape.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.model import huggingface
from sparseframe.model.batch import IGNORED, Batch

TOKENS = 512  # in a regrouped batch, unless one text has more


class Padding:
    """The padding that a batch's masks mark."""

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        named = _features(model, batch)
        labels = named.get("labels", batch.labels)
        if isinstance(labels, Tensor) and huggingface.decodes(model):
            named.setdefault("decoder_attention_mask", labels != IGNORED)
        self._has_decoder = any(map(_is_decoders, named))
        self._is_decoder = self._has_decoder and not any("decoder" in name for name, _ in model.named_modules())
        self._real = {
            _is_decoders(name): (mask != 0) == name.endswith("attention_mask")
            for name, mask in named.items()
            if name.endswith(("attention_mask", "padding_mask")) and not name.startswith(("memory", "global"))
            if isinstance(mask, Tensor) and mask.dim() == 2
        }
        self._sequence_first = bool(self._real) and any(
            isinstance(module, nn.MultiheadAttention | nn.RNNBase) and not module.batch_first
            for module in model.modules()
        )

    def dropped_from(self, x: Tensor, leading: int, name: str, sequence_first: bool | None = None) -> Tensor:
        """`x` without padding. Its first `leading` axes count rows, and `name` is that of the layer where it is."""
        in_decoder = self._is_decoder or (self._has_decoder and "decoder" in name)
        sequence_first = self._sequence_first if sequence_first is None else sequence_first
        sides = (in_decoder, not in_decoder) if len(self._real) == 2 else (in_decoder,)  # as in cross-attention
        for real in (self._real[side] for side in sides if side in self._real):
            for mask in (real.T, real) if sequence_first else (real, real.T):
                if leading >= 2 and x.shape[:2] == mask.shape:
                    return x if mask.all() else x[mask]
                if leading == 1 and len(x) == mask.numel():
                    return x if mask.all() else x[mask.flatten()]
        return x


def regrouped(model: nn.Module, batches: Iterable[Batch]) -> Iterator[Batch]:
    """Batches of texts are cut up and joined anew, at one length and about `TOKENS` tokens each. Others stay."""
    has_transformer = any(map(huggingface.is_model, model.modules()))
    waiting = dict[str, list[dict[str, Any]]]()
    for batch in batches:
        if not has_transformer or (rows := _texts(model, batch)) is None:
            yield batch
            continue
        for row in rows:
            kind = _kind(row)
            group = waiting.setdefault(kind, [])
            group.append(row)
            if (len(group) + 1) * max(
                len(v) for each in group for v in each.values() if isinstance(v, Tensor)
            ) > TOKENS:
                yield _joined(waiting.pop(kind))
    yield from map(_joined, waiting.values())


def _texts(model: Any, batch: Batch) -> list[dict[str, Any]] | None:
    """Each text's arguments without padding, or None unless every tensor has a value for each token."""
    named = batch.by_name(model)
    if len(named) < len(batch.args) + len(batch.kwargs):
        return None
    if isinstance(batch.labels, Tensor) and huggingface.decodes(model):
        if "decoder_input_ids" not in named:
            if not hasattr(model, "prepare_decoder_input_ids_from_labels"):
                return None
            named["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(labels=batch.labels)
        named.setdefault("decoder_attention_mask", (batch.labels != IGNORED).long())
    tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
    plain = all(isinstance(value, Tensor | str | int | float | None) for value in named.values())
    if not plain or not tensors.keys() & {"input_ids", "inputs_embeds", "input_values"}:
        return None
    real = {}
    for side, prefix in (False, ""), (True, "decoder_"):
        shapes = {tensor.shape[:2] for name, tensor in tensors.items() if _is_decoders(name) == side}
        if shapes:
            real[side] = tensors.get(f"{prefix}attention_mask", torch.ones(min(shapes))).cpu() != 0
            if len(shapes) > 1 or real[side].dim() != 2 or len(real[side]) != len(real[False]):
                return None
    if "input_ids" in tensors and tensors["input_ids"].dim() != 2:
        return None
    return [
        named | {name: tensor[k][real[_is_decoders(name)][k]] for name, tensor in tensors.items()}
        for k in range(len(real[False]))
        if all(mask[k].any() for mask in real.values())
    ]


def _kind(row: dict[str, Any]) -> str:
    """The same for rows that can be joined. A decoder's lengths may differ, or few rows would find a partner."""
    kinds = {k: (v.shape[_is_decoders(k) :], v.dtype) if isinstance(v, Tensor) else v for k, v in row.items()}
    return repr(sorted(kinds.items()))


def _joined(rows: list[dict[str, Any]]) -> Batch:
    lengths = [{_is_decoders(key): len(v) for key, v in row.items() if isinstance(v, Tensor)} for row in rows]
    decoded = {own[True] for own in lengths if True in own}
    extra = 0
    if len(decoded) > 1:
        masks = [
            {"attention_mask": torch.ones(n[False]), "decoder_attention_mask": torch.ones(n[True])} for n in lengths
        ]
        rows = [{key: mask.long() for key, mask in own.items()} | row for own, row in zip(masks, rows, strict=True)]
        extra = int(max(decoded) == lengths[0][False])  # so that a tensor's shape tells whose tokens it holds

    def joined(key: str) -> Tensor:
        whole = nn.utils.rnn.pad_sequence([row[key] for row in rows], batch_first=True)
        return torch.cat([whole, torch.zeros_like(whole[:, : extra * _is_decoders(key)])], 1)

    return Batch((), {key: joined(key) if isinstance(value, Tensor) else value for key, value in rows[0].items()})


def _features(model: nn.Module, batch: Batch) -> dict[str, Any]:
    """The arguments by name, with the entries of any that is a mapping itself."""
    named = batch.by_name(model)
    inner = (value for value in (*batch.args, *named.values()) if isinstance(value, Mapping))
    return {key: item for mapping in inner for key, item in mapping.items() if isinstance(key, str)} | named


def _is_decoders(name: str) -> bool:
    return name.startswith(("decoder_", "tgt"))
