"""What the layers that `compress` swaps in have in common."""

import copy
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import Tensor, nn
from torch._C import _are_functorch_transforms_active, _is_any_autocast_enabled, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from sparseframe.errors import TensorError
from sparseframe.model import input_filters, layers
from sparseframe.model.input_filters import InputFilter
from sparseframe.sparse.weight_view import READ_ONLY, WeightView

_Module = TypeVar("_Module", bound=nn.Module)


class CompressedLinear(nn.Module):
    """A linear layer whose weight is held as `values`. `transposed` says that the dense one was GPT-2's Conv1D."""

    in_features: int
    out_features: int
    transposed: bool
    values: nn.Parameter
    bias: nn.Parameter | None

    @property
    def layout(self) -> str:
        """The name of the way in which the weight is held, such as "csr"."""
        raise NotImplementedError

    @property
    def weight(self) -> Tensor:
        """The weight as the dense layer had it, read-only. It is built when its values are used, and is not kept."""
        if is_compiling():
            return self._dense_weight()
        shape = (self.in_features, self.out_features) if self.transposed else (self.out_features, self.in_features)
        return WeightView(shape, self._like(), self._dense_weight, getattr(self, "_rescale", None))

    def to_dense(self) -> nn.Module:
        """A dense copy, of the kind that this layer was made from: nn.Linear or GPT-2's Conv1D."""
        dense = layers.empty_linear(self.in_features, self.out_features, transposed=self.transposed)
        dense.weight = nn.Parameter(self._dense_weight().detach().contiguous(), self._like().requires_grad)
        dense.bias = None if self.bias is None else nn.Parameter(self.bias.detach().clone(), self.bias.requires_grad)
        return filtered(dense.train(self.training), self._filters())  # type: ignore[no-any-return]

    def _like(self) -> Tensor:
        """A tensor with the dense weight's dtype, device and `requires_grad`."""
        return self.values

    def _matrix(self) -> Tensor:
        """A new dense weight of (outputs, inputs), through which gradients flow."""
        raise NotImplementedError

    def _filters(self) -> list[InputFilter]:
        """Those that a dense layer needs to give the same result."""
        return input_filters.filters(self)

    def _dense_weight(self) -> Tensor:
        return self._matrix().T if self.transposed else self._matrix()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise TensorError(READ_ONLY)
        super().__setattr__(name, value)


def all_filters(layer: nn.Module) -> list[InputFilter]:
    """The layer's filters, with one that `compress` has built into it."""
    return layer._filters() if isinstance(layer, CompressedLinear) else input_filters.filters(layer)


def any_matrix(layer: nn.Module) -> Tensor:
    """The weight of a dense or compressed layer, as (outputs, inputs)."""
    return layer._matrix() if isinstance(layer, CompressedLinear) else layers.matrix(layer)


def filtered(layer: _Module, filters: Iterable[InputFilter]) -> _Module:
    """`layer`, with copies of the filters attached."""
    for each in filters:
        copy.deepcopy(each).attach(layer)
    return layer


def densified(model: nn.Module) -> nn.Module:
    """A twin of `model` with dense layers in place of the compressed ones. It shares all other tensors."""
    twin = layers.twin(model)
    return layers.replace(twin, {m: m.to_dense() for m in twin.modules() if isinstance(m, CompressedLinear)})


def is_transformed() -> bool:
    """Whether torch.func or forward-mode AD is at work, which operators of our own do not serve."""
    return not is_compiling() and (_are_functorch_transforms_active() or forward_ad._current_level >= 0)


def is_watched() -> bool:
    """Whether a tracer, a transform or autocast needs to see this call."""
    return bool(
        _is_any_autocast_enabled()
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )
