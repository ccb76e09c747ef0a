"""What stands where a whole attention or MLP has been removed."""

from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor, nn

from sparseframe.errors import PatternError, TensorError
from sparseframe.host.records import build
from sparseframe.layers.linear import require_fit, require_linear
from sparseframe.model import layers
from sparseframe.model.compressed import CompressedLayer
from sparseframe.model.packed import Dtype, StoredWeight


@attrs.frozen(kw_only=True)
class _Settings:
    dtype: Dtype


class RemovedLinear(CompressedLayer):
    """A linear layer without weights, which returns its bias. So the model's own code, and its cache, go on working."""

    format: ClassVar[str] = "core:removed"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.out_features, self.in_features = layers.matrix(module).shape

    @classmethod
    def build(cls, module: nn.Module, **options: Any) -> "RemovedLinear":
        require_linear(module)
        if layers.matrix(module).any():
            raise PatternError("its weight is not all zeros")
        return cls(module)

    def encode(self) -> StoredWeight:
        return StoredWeight(tensors={}, settings={"dtype": layers.dtype_name(self._like().dtype)})

    @classmethod
    def decode(cls, stored: StoredWeight) -> Tensor:
        return torch.zeros(stored.shape, dtype=_dtype(stored), device="cpu")

    @classmethod
    def restore(cls, module: nn.Module, stored: StoredWeight) -> "RemovedLinear":
        require_linear(module)
        layer = cls(module)
        layer._float = layer._float.to(_dtype(stored))
        return layer

    def forward(self, input: Tensor) -> Tensor:
        require_fit(input, self.bias, self.out_features, self.in_features)
        zeros = input.new_zeros(*input.shape[:-1], self.out_features)
        return zeros if self.bias is None else zeros.add_(self.bias)

    def for_onnx(self) -> nn.Module:
        return self

    def describe(self) -> str:
        return "removed"

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"

    def _dense_weight(self) -> Tensor:
        return self._like().new_zeros(self._shape)

    def _non_zeros(self) -> int:
        return 0


def _dtype(stored: StoredWeight) -> torch.dtype:
    if stored.tensors or len(stored.shape) != 2:
        raise TensorError("a removed layer is a matrix without tensors")
    return getattr(torch, build(_Settings, stored.settings).dtype)  # type: ignore[no-any-return]
