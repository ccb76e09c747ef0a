"""Counts how often each row of some tables is looked up."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten


class Usage(TorchDispatchMode):
    """Within this context, `counts` grow. max_norm is not applied, since it would write to the model's table."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts = [weight.new_zeros(len(weight), dtype=torch.int64) for weight in weights]
        self._by_address = {weight.data_ptr(): own for weight, own in zip(weights, self.counts, strict=True)}

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        family = getattr(func, "overloadpacket", None)
        if family is _aten.embedding_renorm_:
            return args[0]
        result = func(*args, **kwargs or {})
        is_lookup = family in (_aten.embedding, _aten._embedding_bag, _aten._embedding_bag_forward_only)
        if is_lookup and (counts := self._by_address.get(args[0].data_ptr())) is not None:
            indices = args[1].values() if args[1].is_nested else args[1].flatten()
            counts.index_add_(0, indices, counts.new_ones(len(indices)))
            padding = (*args[2 if family is _aten.embedding else 8 :], -1)[0]
            if padding >= 0 and (family is not _aten.embedding or not args[0][padding].any()):
                counts[padding] -= (indices == padding).sum()  # nothing is lost with its row
        return result
