"""A quantized table, and the layers that take the place of nn.Embedding and nn.EmbeddingBag."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import sparseframe as sf
from sparseframe_quantization import operators
from sparseframe_quantization import rows as row_format
from sparseframe_quantization.bags import MODES

EMBEDDINGS = nn.Embedding, nn.EmbeddingBag


class Table(sf.QuantizedWeight):
    """`rows` are in FBGEMM's format. If some are pruned, `mapping` has each float row's index among them, or -1."""

    rows: Tensor
    mapping: Tensor | None

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, bits: int, rows: Tensor, mapping: Tensor | None
    ) -> None:
        super().__init__(shape, dtype, rows.device)
        self.bits = bits
        self.register_buffer("rows", rows)
        self.register_buffer("mapping", mapping)

    @property
    def format(self) -> tuple[int, int, torch.dtype]:
        """The operators' last arguments."""
        return self.bits, self.shape[1], self.dtype

    def lookup(self, indices: Tensor) -> Tensor:
        self.check_codes()
        return operators.embedding(self.rows, indices, self.mapping is not None, self.mapping, *self.format)  # type: ignore[no-any-return]

    def pool(self, bags: nn.EmbeddingBag, indices: Tensor, offsets: Any, weights: Any, has_last: bool) -> Tensor:
        self.check_codes()
        settings = False, MODES.index(bags.mode), self.mapping is not None, weights, self.mapping, has_last
        return operators.look_up_bags(self.rows, indices, offsets, *settings, bags.padding_idx, *self.format)

    def dequantize(self) -> Tensor:
        return self.lookup(torch.arange(self.shape[0], device=self._float.device))

    def for_onnx(self) -> "PortableTable":
        return PortableTable(self)

    def extra_repr(self) -> str:
        return f"bits={self.bits}, stored_rows={len(self.rows)}"


class PortableTable(sf.QuantizedWeight):
    """A table in operators that ONNX has: a byte for each code, whatever its bits, and each row's scale and bias."""

    codes: Tensor
    ranges: Tensor

    def __init__(self, table: Table) -> None:
        super().__init__(table.shape, table.dtype, table.rows.device)
        codes = row_format.unpacked_codes(table.rows, table.shape[1], table.bits)
        ranges = row_format.scales_and_biases(table.rows, table.bits)
        if table.mapping is not None:  # a pruned row is at -1, where a row of zeros is added
            codes, ranges = (nn.functional.pad(each, (0, 0, 0, 1))[table.mapping.long()] for each in (codes, ranges))
        self.register_buffer("codes", codes.contiguous())
        self.register_buffer("ranges", ranges)

    def lookup(self, indices: Tensor) -> Tensor:
        ranges = nn.functional.embedding(indices, self.ranges)
        return nn.functional.embedding(indices, self.codes).float() * ranges[..., :1] + ranges[..., 1:]

    def pool(self, bags: nn.EmbeddingBag, indices: Tensor, offsets: Any, weights: Any, has_last: bool) -> Tensor:
        settings = {"per_sample_weights": weights, "include_last_offset": has_last, "padding_idx": bags.padding_idx}
        return nn.functional.embedding_bag(indices, self.dequantize(), offsets, mode=bags.mode, **settings)

    def dequantize(self) -> Tensor:
        return self.codes.float() * self.ranges[:, :1] + self.ranges[:, 1:]


class _Quantized(nn.Module):
    weight_quantized: Table
    float_class: type[nn.Module]

    @property
    def weight(self) -> Any:
        """The float table, read-only. It is built when its values are used, and is not kept."""
        return self.weight_quantized.view()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise sf.TensorError("the weight of a quantized table is read-only: exclude it from quantize")
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self.float_class,), vars(self).copy()


class QuantizedEmbedding(_Quantized, nn.Embedding):  # type: ignore[override]
    float_class = nn.Embedding

    def forward(self, input: Any) -> Tensor:
        if isinstance(input, Tensor) and input.is_nested:
            values = self.weight_quantized.lookup(input.values())
            return torch.nested.nested_tensor_from_jagged(values, input.offsets())  # type: ignore[attr-defined]
        return self.weight_quantized.lookup(input)


class QuantizedEmbeddingBag(_Quantized, nn.EmbeddingBag):  # type: ignore[override]
    float_class = nn.EmbeddingBag

    def forward(self, input: Any, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        is_jagged = isinstance(input, Tensor) and input.is_nested
        if is_jagged:
            offsets = input.offsets()
            input = input.values()
            per_sample_weights = None if per_sample_weights is None else per_sample_weights.values()
        has_last = is_jagged or self.include_last_offset
        return self.weight_quantized.pool(self, input, offsets, per_sample_weights, has_last)


def swap(layer: Any, table: Table) -> None:
    """Change the class of a layer whose weight was deleted. Its hooks and every reference to it stay valid."""
    layer.__class__ = _quantized_class(getattr(layer, "float_class", layer.__class__))
    vars(layer).update(sparse=False, max_norm=None, scale_grad_by_freq=False)
    layer.weight_quantized = table


def _blank(float_class: Any) -> Any:
    return object.__new__(_quantized_class(float_class))


@functools.cache
def _quantized_class(float_class: type[nn.Module]) -> type[nn.Module]:
    """A subclass keeps its own code, such as Gemma's scaling. Its call of the base's forward reaches ours."""
    base = QuantizedEmbedding if issubclass(float_class, nn.Embedding) else QuantizedEmbeddingBag
    if float_class in EMBEDDINGS:
        return base
    return type(f"Quantized{float_class.__name__}", (float_class, base), {"float_class": float_class})
