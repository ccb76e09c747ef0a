"""The layer that `compress` swaps in where inputs are sparse."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from sparseframe import layers
from sparseframe.activations import products
from sparseframe.activations.filters import MaskFilter
from sparseframe.errors import TensorError
from sparseframe.input_filters import InputFilter, on_nested
from sparseframe.sparse.compressed import CompressedLinear, filtered, is_transformed, is_watched


class ColumnLinear(CompressedLinear):
    """A dense layer with a filter built in.

    For a filter of fixed channels, `values` is the weight's kept `columns`. For any other it is (inputs, outputs), so
    that each input's weights lie together, and a few rows can skip those of the inputs that the filter makes zero.
    """

    columns: Tensor | None

    def __init__(self, linear: Any, weight: Tensor, filters: Sequence[InputFilter]) -> None:
        """It takes over the bias of `linear`, and copies `weight`, which has that layer's shape.

        The last of the filters is built in, and the others stay hooks.
        """
        super().__init__()
        filtered(self, filters[:-1])
        filter = copy.deepcopy(filters[-1])
        matrix = layers.oriented(linear, weight.detach())
        (self.out_features, self.in_features), self.transposed = matrix.shape, layers.is_transposed(linear)
        channels = filter.channels(self.in_features)
        self._filter = filter if channels is None else None
        self._threshold = filter.threshold() if channels is None else None
        with torch.inference_mode(False):
            columns = None if channels is None else channels.nonzero().flatten().to(matrix.device)
            values = matrix.T if columns is None else matrix.index_select(1, columns)
            self.values = nn.Parameter(values.clone(memory_format=torch.contiguous_format), linear.weight.requires_grad)
            self.register_parameter("bias", linear.bias)
            self.register_buffer("columns", columns)
        self.train(linear.training)

    @property
    def layout(self) -> str:
        return "columns"

    def forward(self, input: Tensor) -> Tensor:
        """`input @ weight.T + bias`, after the filter."""
        if input.is_nested:
            return on_nested(self.forward, input)
        if input.shape[-1:] != (self.in_features,):
            raise TensorError(
                f"the layer takes {self.in_features} input features, and the input has the shape {list(input.shape)}"
            )
        x, threshold = input, self._threshold
        if self._filter is None:
            rows = input.reshape(-1, self.in_features).index_select(1, self.columns)  # type: ignore[arg-type]
            return self._run(rows.view(*input.shape[:-1], rows.shape[1]), self.values.T, self.bias, 0.0)
        if threshold is None or not self._filter.covers(input):
            x, threshold = self._filter.apply(input), 0.0
        if len(own := self._parameters) < 2:  # a parametrization has taken one over
            return self._run(x, self.values, self.bias, threshold)
        return self._run(x, own["values"], own["bias"], threshold)  # type: ignore[arg-type]

    @staticmethod
    def _run(x: Tensor, values: Tensor, bias: Tensor | None, threshold: float) -> Tensor:
        if is_compiling() or type(x) is not Tensor or torch.is_grad_enabled() or is_watched():
            is_plain = is_transformed() or (not x.is_meta and torch.is_autocast_enabled(x.device.type))
            function = products.plain if is_plain else torch.ops.sparseframe.column_linear
            return function(x, values, bias, threshold)
        return products.multiply(x, values, bias, threshold)

    def _matrix(self) -> Tensor:
        if self.columns is None:
            return self.values.T.clone()
        return self.values.new_zeros(self.out_features, self.in_features).index_copy(1, self.columns, self.values)

    def _filters(self) -> list[InputFilter]:
        if self._filter is not None:
            return [*super()._filters(), self._filter]
        kept = torch.zeros(self.in_features, dtype=torch.bool, device="cpu")
        return [*super()._filters(), MaskFilter([kept.index_fill_(0, self.columns.cpu(), True)])]  # type: ignore[union-attr]

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, stored={self.values.numel()}"
        )
