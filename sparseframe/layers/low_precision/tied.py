"""An embedding that reads its rows from the low-precision head that it was tied to."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from sparseframe.errors import TensorError
from sparseframe.layers.low_precision.linear import LowPrecisionLinear
from sparseframe.layers.precision import dequantized
from sparseframe.layers.quantized import QuantizedWeight
from sparseframe.model import layers
from sparseframe.model.weight_view import READ_ONLY


class TiedTable(QuantizedWeight):
    """It has no tensors of its own. The `head` is no submodule, since it has its place elsewhere in the model."""

    head: LowPrecisionLinear

    def __init__(self, head: LowPrecisionLinear) -> None:
        like = head._like()
        super().__init__((head.out_features, head.in_features), like.dtype, like.device)
        vars(self)["head"] = head

    def lookup(self, indices: Tensor) -> Tensor:
        return self.head.weight_rows(indices).to(self.dtype)

    def dequantize(self) -> Tensor:
        return self.head._matrix().to(self.dtype)

    def for_onnx(self) -> QuantizedWeight:
        return _PortableTable(self.head)

    def _description(self) -> str:
        return f"tied, {self.head.precision.weights}"


class _PortableTable(QuantizedWeight):
    codes: Tensor
    scales: Tensor

    def __init__(self, head: LowPrecisionLinear) -> None:
        weight = head.rounded()
        super().__init__(weight.codes.shape, torch.float32, weight.codes.device)
        self._precision = weight.precision
        self.register_buffer("codes", weight.codes)
        self.register_buffer("scales", weight.scales.float())

    def lookup(self, indices: Tensor) -> Tensor:
        rows = [embedding(indices.flatten(), each) for each in (self.codes, self.scales)]
        return dequantized(rows[0], rows[1], self._precision).view(*indices.shape, self.shape[1])

    def dequantize(self) -> Tensor:
        return dequantized(self.codes, self.scales, self._precision)


class TiedEmbedding(nn.Embedding):
    weight_quantized: TiedTable
    float_class = nn.Embedding

    @property
    def weight(self) -> Any:  # type: ignore[override]
        """The float table, read-only. It is built when its values are used, and is not kept."""
        return self.weight_quantized.view()

    def forward(self, input: Tensor) -> Tensor:
        return self.weight_quantized.lookup(input)

    def untie(self, weight: Tensor | None = None) -> None:
        """Become an ordinary embedding again, with that weight or else with the present values."""
        with torch.inference_mode(False):
            weight = self.weight_quantized.dequantize() if weight is None else weight
        del self.weight_quantized
        self.__class__ = self.float_class  # type: ignore[assignment]
        self._parameters["weight"] = nn.Parameter(weight)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        if requires_grad:
            self.untie()
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise TensorError(READ_ONLY)
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self.float_class,), vars(self).copy()


def obstacle(table: nn.Module, head: nn.Module) -> str | None:
    """Why the table cannot read from the head, if it cannot."""
    if not isinstance(head, LowPrecisionLinear) or not head.has_rows or layers.is_transposed(head._shell()):
        return "this kernel cannot look up rows"
    if not isinstance(table, nn.Embedding) or table.max_norm is not None or "forward" in vars(table):
        return "it is no plain embedding"
    return None


def tie(table: Any, head: Any) -> None:
    """Change the table's class, so that its hooks and every reference to it stay valid."""
    table._parameters.pop("weight", None)
    table._buffers.pop("weight_mask", None)
    table.__class__ = _tied_class(getattr(table, "float_class", table.__class__))
    table.weight_quantized = TiedTable(head).train(table.training)


def tables_of(model: nn.Module) -> dict[TiedEmbedding, nn.Module]:
    """Each tied embedding, with its head."""
    return {module: module.weight_quantized.head for module in model.modules() if isinstance(module, TiedEmbedding)}


def _blank(float_class: Any) -> Any:
    return object.__new__(_tied_class(float_class))


@functools.cache
def _tied_class(float_class: type[nn.Module]) -> type[nn.Module]:
    """A subclass keeps its own code, such as Gemma's scaling. Its call of the base's forward reaches ours."""
    if float_class is nn.Embedding:
        return TiedEmbedding
    return type(f"Tied{float_class.__name__}", (float_class, TiedEmbedding), {"float_class": float_class})
