"""Chooses the rows of a table that are kept, by their norms and by how often they are looked up."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import sparseframe as sf
from sparseframe_quantization import lookups, packing


def kept_rows(weight: Tensor, norm: packing.Norm, uses: Tensor | None, sparsity: float) -> Tensor:
    """Return the mask of the kept rows. They rank by their `uses`, then by their norm, and then by the lower index."""
    if len(weight) >= 2**31:
        raise sf.TensorError(f"its {len(weight):,} rows are too many to prune: the row mapping is int32")
    norms = torch.cat([values.norm(dim=1) for _, values in packing.chunks(weight, norm)])
    order = norms.argsort(descending=True, stable=True)
    if uses is not None:
        order = order[uses[order].argsort(descending=True, stable=True)]
    count = max(1, len(weight) - round(sparsity * len(weight)))
    return torch.zeros_like(norms, dtype=torch.bool).index_fill_(0, order[:count], True)


class LookupCounter(TorchFunctionMode):
    """Within this context, `counts` grow. max_norm is not applied, since it would write to the model's table."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.counts = [weight.new_zeros(len(weight), dtype=torch.int64) for weight in weights]
        self._by_address = {weight.data_ptr(): own for weight, own in zip(weights, self.counts, strict=True)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "overloadpacket", func) in (torch.embedding_renorm_, torch.ops.aten.embedding_renorm_):
            return args[0]
        kwargs = kwargs or {}
        given = lookups.bind(func, args, kwargs)
        result = func(*args, **kwargs | {"max_norm": None} if given and "max_norm" in kwargs else kwargs)
        if given and given["weight"].data_ptr() in self._by_address:
            counts = self._by_address[given["weight"].data_ptr()]
            indices = given["indices"].values() if given["indices"].is_nested else given["indices"].flatten()
            counts.index_add_(0, indices, counts.new_ones(len(indices)))
            padding = given["padding_idx"]
            if padding is not None and ("mode" in given or not given["weight"][padding].any()):
                counts[padding] -= (indices == padding % len(counts)).sum()  # nothing is lost with its row
        return result
