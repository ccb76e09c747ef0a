"""What the layers that `compress` swaps in have in common."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C import _are_functorch_transforms_active, _is_any_autocast_enabled, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from sparseframe.errors import TensorError
from sparseframe.model import input_filters, layers
from sparseframe.model.input_filters import InputFilter
from sparseframe.model.packed import PackedModule
from sparseframe.model.weight_view import READ_ONLY, PlainWeightView, WeightView, is_in_encoder, keep_skipping_padding

_Module = TypeVar("_Module", bound=nn.Module)


class CompressedLinear(PackedModule):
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
        if is_in_encoder() and not (self._like().requires_grad and torch.is_grad_enabled()):
            return PlainWeightView(shape, self._like().detach(), self._dense_weight)
        return WeightView(shape, self._like(), self._dense_weight, getattr(self, "_rescale", None))

    def to_dense(self) -> nn.Module:
        """A dense copy, of the kind that this layer was made from: nn.Linear or GPT-2's Conv1D."""
        dense = layers.empty_linear(self.in_features, self.out_features, transposed=self.transposed)
        dense.weight = nn.Parameter(self._own_dense_weight(), self._like().requires_grad)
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

    def _dense_key(self, prefix: str) -> str:
        return f"{prefix}weight"

    def _values_of(self, matrix: Tensor) -> Tensor | None:
        """The `values` that give this (outputs, inputs) matrix, if any do."""
        raise NotImplementedError

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        """It also takes a dense weight that fits, as `save_pretrained` writes and a Trainer resumes from."""
        if (weight := state_dict.get(f"{prefix}weight")) is not None:
            fits = weight.shape == self.weight.shape
            weight = weight.detach().to(self._like().device, self._like().dtype)
            values = self._values_of(weight.T if self.transposed else weight) if fits else None
            if values is None:
                errors = args[-1]
                errors.append(f"{prefix}weight does not fit the compressed layer; load it before compress")
                return
            own = {prefix + name: buffer for name, buffer in self._buffers.items() if buffer is not None}
            own = {key: t for key, t in own.items() if key.removeprefix(prefix) not in self._non_persistent_buffers_set}
            state_dict = {**state_dict, **own, f"{prefix}values": values}
            del state_dict[f"{prefix}weight"]
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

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
    """A shallow copy of `model` with dense layers in place of the compressed ones. It shares all other tensors."""
    copied = layers.shallow_copy(model)
    return layers.replace(copied, {m: m.to_dense() for m in copied.modules() if isinstance(m, CompressedLinear)})


def install(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """`layers.replace`, for compressed layers that are there to stay."""
    model = layers.replace(model, replacements)
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and any(isinstance(m, CompressedLinear) for m in module.modules()):
            keep_skipping_padding(module)
    return model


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
