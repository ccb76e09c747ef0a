"""What the built-in compressed linear layers have in common."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.errors import PatternError, TensorError
from sparseframe.model import layers
from sparseframe.model.axes import Axes
from sparseframe.model.compressed import CompressedLayer
from sparseframe.model.layers import dtype_name
from sparseframe.model.packed import PackedModule
from sparseframe.model.recognition import recognize

_RECOGNIZED = 2**17  # weights


class CompressedLinear(CompressedLayer):
    """A linear layer whose weight is held as `values`. `transposed` says that the dense one was GPT-2's Conv1D."""

    values: nn.Parameter
    _prepared: Any = None  # the kernel of the last call, which holds addresses

    def __init__(self, shape: Sequence[int], bias: nn.Parameter | None, transposed: bool) -> None:
        PackedModule.__init__(self)
        self.out_features, self.in_features = shape
        self.transposed = transposed
        self._shape = tuple(shape)[:: -1 if transposed else 1]
        self.register_parameter("values", None)  # so that it comes before the bias
        self.register_parameter("bias", bias)

    @property
    def layout(self) -> str:
        """The name of the way in which the weight is held, such as "csr"."""
        raise NotImplementedError

    def describe(self) -> str:
        with torch.no_grad():
            return self._describe(self._matrix())

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, layout={self.layout}, stored={self.values.numel()}"
        )

    def _describe(self, matrix: Tensor) -> str:
        """`describe`, for a caller that has the dense matrix at hand."""
        return f"{pattern_of(matrix)}, {dtype_name(self.values.dtype)}"

    def _matrix(self) -> Tensor:
        """A new dense weight of (outputs, inputs), through which gradients flow."""
        raise NotImplementedError

    def _values_of(self, matrix: Tensor) -> Tensor | None:
        """The `values` that give this (outputs, inputs) matrix, if any do."""
        raise NotImplementedError

    def _dense_weight(self) -> Tensor:
        return self._matrix().T if self.transposed else self._matrix()

    def _like(self) -> Tensor:
        return self.values

    def _non_zeros(self) -> int:
        return int(self.values.count_nonzero())

    def _shell(self) -> nn.Module:
        return layers.empty_linear(self.in_features, self.out_features, transposed=self.transposed)  # type: ignore[no-any-return]

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._prepared = None  # which would keep the old weights alive
        return super()._apply(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_prepared": None}

    def _state_for(self, weight: Tensor) -> dict[str, Tensor] | None:
        values = self._values_of(weight.T if self.transposed else weight)
        return None if values is None else {"values": values}


def any_matrix(layer: nn.Module) -> Tensor:
    """The weight of a dense or compressed linear layer, as (outputs, inputs)."""
    return layer._matrix() if isinstance(layer, CompressedLinear) else layers.matrix(layer)


def pattern_of(matrix: Tensor) -> str:
    """The name of the pattern in bands of rows from all over the matrix."""
    bands = matrix.detach().split(64)[:: max(1, matrix.numel() // _RECOGNIZED)]
    return recognize(torch.cat(bands).bool().cpu(), Axes())


def require_linear(module: nn.Module, transposed: bool | None = None) -> None:
    """Raise `PatternError` unless a compressed linear layer can replace the module, in that orientation if given."""
    if not layers.is_plain_linear(module) or transposed not in (None, layers.is_transposed(module)):
        kind = "Conv1D" if transposed else "nn.Linear"
        raise PatternError(f"it is a compressed {kind}, and the model has {type(module).__name__} there")


def require_fit(x: Tensor, bias: Tensor | None, outputs: int, inputs: int) -> None:
    """Raise `TensorError` unless the input and the bias go with a weight of that shape."""
    if x.layout is not torch.strided:
        raise TensorError(f"a compressed layer takes dense input, not a tensor of layout {x.layout}")
    if x.dim() == 0 or x.shape[-1] != inputs:
        raise TensorError(f"the layer takes {inputs} input features, and the input has the shape {list(x.shape)}")
    if bias is not None and bias.shape != (outputs,):
        raise TensorError(f"the layer has {outputs} outputs, and its bias has the shape {list(bias.shape)}")


def empty_output(x: Tensor, bias: Tensor | None, weight: Iterable[Tensor], outputs: int, inputs: int) -> Tensor:
    """The checked result of a fake operator, which also gets every call in which one tensor is on the meta device."""
    devices = {str(tensor.device) for tensor in (x, bias, *weight) if tensor is not None}
    if len(devices) > 1:
        raise TensorError(f"the input, weight and bias must be on one device, not on {' and '.join(sorted(devices))}")
    require_fit(x, bias, outputs, inputs)
    return x.new_empty(*x.shape[:-1], outputs)


@functools.lru_cache(1024)
def result_form(shape: torch.Size, outputs: int) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    """The arguments of `allocate` for the float32 result of an input of that shape."""
    sizes = *shape[:-1], outputs
    return sizes, tuple(math.prod(max(1, size) for size in sizes[k + 1 :]) for k in range(len(sizes))), torch.float32


def ordinary(tensor: Tensor) -> Tensor:
    """Not an inference tensor, whose writes torch does not count."""
    return tensor.clone() if tensor.is_inference() else tensor.detach()
