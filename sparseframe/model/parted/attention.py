"""`nn.MultiheadAttention` on linear layers of its own."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparseframe.errors import TensorError
from sparseframe.model.parted.base import Parted, Sources

_PROJECTIONS = "q_proj", "k_proj", "v_proj"


class PartedAttention(Parted, nn.MultiheadAttention):
    @staticmethod
    def sources_of(module: Any) -> Sources:
        sources: Sources = {f"{name}_weight": (f"{name}.weight",) for name in _PROJECTIONS}
        if module.in_proj_weight is not None:
            sources = {"in_proj_weight": tuple(f"{name}.weight" for name in _PROJECTIONS)}
        has_bias = module.in_proj_bias is not None
        return sources | ({"in_proj_bias": tuple(f"{name}.bias" for name in _PROJECTIONS)} if has_bias else {})

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """As torch's own."""
        if query.is_nested:
            return self._on_nested(query, key, value, need_weights, average_attn_weights)
        if is_causal and attn_mask is None:
            raise TensorError("is_causal is only a hint, and needs an attn_mask")
        is_batched = query.dim() == 3
        q, k, v = (self.get_submodule(name)(x) for name, x in zip(_PROJECTIONS, (query, key, value), strict=True))
        if not is_batched or not self.batch_first:
            q, k, v = (x.transpose(0, 1) if is_batched else x[None] for x in (q, k, v))
        given_keys = k.shape[1]
        bias = self._bias(q, attn_mask, key_padding_mask, given_keys)
        if self.bias_k is not None and self.bias_v is not None:
            k, v = (torch.cat([x, own.expand(len(x), 1, -1)], 1) for x, own in ((k, self.bias_k), (v, self.bias_v)))
        if self.add_zero_attn:
            k, v = (functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
        if bias is not None and k.shape[1] > given_keys:
            bias = functional.pad(bias, (0, k.shape[1] - given_keys))

        q, k, v = (x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2) for x in (q, k, v))
        dropout = self.dropout if self.training else 0.0
        weights = None
        if need_weights:
            scores = q * self.head_dim**-0.5 @ k.mT
            weights = functional.dropout((scores if bias is None else scores + bias).softmax(-1), dropout)
            mixed = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            mixed = functional.scaled_dot_product_attention(q, k, v, bias, dropout)
        mixed = mixed.transpose(1, 2).flatten(2)
        if not is_batched:
            return self.out_proj(mixed[0]), None if weights is None else weights[0]
        return self.out_proj(mixed if self.batch_first else mixed.transpose(0, 1)), weights

    def _bias(self, q: Tensor, attn_mask: Tensor | None, padding: Tensor | None, keys: int) -> Tensor | None:
        """What is added to the scores of (sequences, heads, queries, keys)."""
        sequences, queries, _ = q.shape
        masks = []
        if attn_mask is not None:
            if attn_mask.shape not in ((queries, keys), (sequences * self.num_heads, queries, keys)):
                raise TensorError(f"attn_mask is {list(attn_mask.shape)}, for {queries} queries and {keys} keys")
            masks.append(attn_mask if attn_mask.dim() == 2 else attn_mask.unflatten(0, (sequences, self.num_heads)))
        if padding is not None:
            if torch.atleast_2d(padding).shape != (sequences, keys):
                raise TensorError(
                    f"key_padding_mask is {list(padding.shape)}, for {sequences} sequences of {keys} keys"
                )
            masks.append(padding.reshape(sequences, 1, 1, keys))
        added = [
            m if m.is_floating_point() else torch.zeros_like(m, dtype=q.dtype).masked_fill(m, -torch.inf) for m in masks
        ]
        return sum(added[1:], added[0]).to(q.dtype) if added else None

    def _on_nested(
        self, query: Tensor, key: Tensor, value: Tensor, need_weights: bool, average: bool
    ) -> tuple[Tensor, Tensor | None]:
        """`nn.TransformerEncoder` makes such tensors of padded sequences."""
        lengths = torch.tensor([len(each) for each in key.unbind()], device=key.device)
        q, k, v = (torch.nested.to_padded_tensor(x, 0.0) for x in (query, key, value))
        is_padding = torch.arange(k.shape[1], device=k.device) >= lengths[:, None]
        output, weights = self.forward(q, k, v, is_padding, need_weights, None, average)
        rows = [own[: len(given)] for own, given in zip(output, query.unbind(), strict=True)]
        return torch.nested.as_nested_tensor(rows, layout=query.layout), weights
