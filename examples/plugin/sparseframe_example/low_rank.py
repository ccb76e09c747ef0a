"""A layer format: a linear layer whose weight is `up @ down`."""

from typing import Any

import torch
from torch import Tensor, nn

import sparseframe as sf


class LowRankLinear(sf.CompressedLayer):
    format = "low_rank"

    def __init__(self, module: nn.Module, up: Tensor, down: Tensor) -> None:
        super().__init__(module)
        self.up = nn.Parameter(up.contiguous())
        self.down = nn.Parameter(down.contiguous())

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(nn.functional.linear(input, self.down), self.up, self.bias)

    @classmethod
    def build(cls, module: nn.Module, **options: Any) -> "LowRankLinear":
        if not isinstance(module, nn.Linear):
            raise sf.PatternError(f"there is no low-rank {type(module).__name__}")
        weight = module.weight
        rank = int(options["keep"] * weight.numel() / sum(weight.shape))
        if rank == 0:
            raise sf.PatternError("it is too small to factorize")
        if not weight.isfinite().all():
            raise sf.TensorError("its weight holds NaN or infinity")
        left, singular, right = torch.linalg.svd(weight.float(), full_matrices=False)
        return cls(module, (left[:, :rank] * singular[:rank]).to(weight), right[:rank].to(weight, copy=True))

    def encode(self) -> sf.StoredWeight:
        return sf.StoredWeight(tensors={"up": self.up, "down": self.down})

    @classmethod
    def decode(cls, stored: sf.StoredWeight) -> Tensor:
        up, down = _factors(stored)
        return up @ down

    @classmethod
    def restore(cls, module: nn.Module, stored: sf.StoredWeight) -> "LowRankLinear":
        if not isinstance(module, nn.Linear):
            raise sf.TensorError(f"it is a low-rank nn.Linear, and the model has {type(module).__name__} there")
        return cls(module, *_factors(stored))

    def describe(self) -> str:
        return f"rank {len(self.down)}"


def _factors(stored: sf.StoredWeight) -> tuple[Tensor, Tensor]:
    """A file can hold anything, so its tensors are checked before use."""
    if stored.tensors.keys() == {"up", "down"}:
        up = stored.tensors["up"]
        down = stored.tensors["down"]
        are_floats = up.is_floating_point() and up.dtype == down.dtype and up.dim() == down.dim() == 2
        if are_floats and up.shape[1] == len(down) and (len(up), down.shape[1]) == stored.shape:
            return up, down
    raise sf.TensorError(f'it needs float matrices "up" and "down" that multiply to {list(stored.shape)}')
