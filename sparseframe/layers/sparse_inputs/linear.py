"""The layer that `compress` swaps in where inputs are sparse."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from sparseframe.errors import PatternError
from sparseframe.host.records import build
from sparseframe.layers import encoding
from sparseframe.layers.linear import CompressedLinear, require_fit, require_linear
from sparseframe.layers.sparse_inputs import operators
from sparseframe.layers.sparse_inputs.filters import MaskFilter, StrategyFilter
from sparseframe.model import input_filters, layers
from sparseframe.model.compressed import all_filters, filtered
from sparseframe.model.input_filters import InputFilter, on_nested
from sparseframe.model.layers import dtype_name
from sparseframe.model.packed import StoredWeight
from sparseframe.torch_private import is_transformed, is_watched


class ColumnLinear(CompressedLinear):
    """A dense layer with a filter built in.

    For a filter of fixed channels, `values` is the weight's kept `columns`. For any other it is (inputs, outputs), so
    that each input's weights lie together, and a few rows can skip those of the inputs that the filter makes zero.
    """

    format = "core:columns"
    columns: Tensor | None

    def __init__(self, linear: Any, weight: Tensor, filters: Sequence[InputFilter]) -> None:
        """It takes over the bias of `linear`, and copies `weight`, which has that layer's shape.

        The last of the filters is built in, and the others stay hooks.
        """
        matrix = layers.oriented(linear, weight.detach())
        super().__init__(matrix.shape, linear.bias, layers.is_transposed(linear))
        filtered(self, filters[:-1])
        filter = copy.deepcopy(filters[-1])
        channels = filter.channels(self.in_features)
        self._filter = filter if channels is None else None
        self.dense_loses = filter.dense_loses if channels is None else None
        self._threshold = filter.threshold() if channels is None else None
        with torch.inference_mode(False):
            columns = None if channels is None else channels.nonzero().flatten().to(matrix.device)
            values = matrix.T if columns is None else matrix.index_select(1, columns)
            self.values = nn.Parameter(values.clone(memory_format=torch.contiguous_format), linear.weight.requires_grad)
            self.register_buffer("columns", columns)
        self._set_seal()
        self.train(linear.training)

    @property
    def layout(self) -> str:
        return "columns"

    def forward(self, input: Tensor) -> Tensor:
        """`input @ weight.T + bias`, after the filter."""
        if input.is_nested:
            return on_nested(self.forward, input)
        is_direct = not (is_compiling() or type(input) is not Tensor or torch.is_grad_enabled() or is_watched())
        if is_direct and (again := self._prepared) is not None:
            own = self._parameters
            if "values" in own and "bias" in own and (y := again(input, own["values"], own["bias"])) is not None:
                return y  # type: ignore[no-any-return]
        require_fit(input, None, self.out_features, self.in_features)
        x = input
        values = self.values
        threshold = 0.0
        if self._filter is None:
            self._check_seal()
            rows = input.reshape(-1, self.in_features).index_select(1, self.columns)  # type: ignore[arg-type]
            x, values = rows.view(*input.shape[:-1], rows.shape[1]), values.T  # type: ignore[assignment]
        elif self._threshold is None or not self._filter.covers(input):
            x = self._filter.apply(input)
        else:
            threshold = self._threshold
            if is_direct:
                self._prepared = operators.prepare(x, values, self.bias, threshold)
        if is_direct:
            return operators.multiply(x, values, self.bias, threshold)
        is_plain = is_transformed() or (not x.is_meta and torch.is_autocast_enabled(x.device.type))
        return (operators.plain if is_plain else torch.ops.sparseframe.column_linear)(x, values, self.bias, threshold)

    @classmethod
    def build(cls, module: Any, **options: Any) -> "ColumnLinear":
        return cls._with_filters(module, module.weight, None)

    def encode(self) -> StoredWeight:
        """Dropped columns are stored as zeros are. The host saves the filters."""
        weight = self._dense_weight().detach().contiguous()
        return encoding.encode_dense(weight, weight != 0, self.transposed)

    @classmethod
    def decode(cls, stored: StoredWeight) -> Tensor:
        return encoding.decode_dense(stored, build(encoding.Settings, stored.settings))

    @classmethod
    def restore(cls, module: nn.Module, stored: StoredWeight) -> "ColumnLinear":
        weight = cls.decode(stored)
        return cls._with_filters(module, weight, stored.settings["transposed"] if stored.settings["encoding"] else None)

    @classmethod
    def _with_filters(cls, module: nn.Module, weight: Tensor, transposed: bool | None) -> "ColumnLinear":
        filters = input_filters.filters(module)
        if not filters:
            raise PatternError("its columns need a filter on its input")
        require_linear(module, transposed)
        return cls(module, weight, filters)

    def _describe(self, matrix: Tensor) -> str:
        return f"sparse inputs, {dtype_name(self.values.dtype)}"

    def _values_of(self, matrix: Tensor) -> Tensor:
        return matrix.T if self.columns is None else matrix.index_select(1, self.columns)

    def _matrix(self) -> Tensor:
        self._check_seal()
        if self.columns is None:
            return self.values.T.clone()
        return self.values.new_zeros(self.out_features, self.in_features).index_copy(1, self.columns, self.values)

    def _filters(self) -> list[InputFilter]:
        if self._filter is not None:
            return [*super()._filters(), self._filter]
        kept = torch.zeros(self.in_features, dtype=torch.bool, device="cpu")
        return [*super()._filters(), MaskFilter([kept.index_fill_(0, self.columns.cpu(), True)])]  # type: ignore[union-attr]


def on_every_token(model: nn.Module) -> nn.Module:
    """The model, or if some of its filters leave long sequences dense, a shallow copy in which they do not."""
    if not any(getattr(each, "max_tokens", None) for module in model.modules() for each in all_filters(module)):
        return model
    copied = layers.shallow_copy(model)
    for module in copied.modules():
        module._forward_pre_hooks.update({key: _unlimited(hook) for key, hook in module._forward_pre_hooks.items()})
        if isinstance(module, ColumnLinear):
            module._filter = _unlimited(module._filter)
            module._prepared = None
    return copied


def _unlimited(hook: Any) -> Any:
    if isinstance(hook, StrategyFilter):
        hook = copy.copy(hook)
        hook.max_tokens = None
    return hook
