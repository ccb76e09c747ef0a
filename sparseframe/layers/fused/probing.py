"""Runs a module's own forward with its linear layers hollowed out, and records all that passes around them.

A hollow layer returns made-up values. So a probe needs no kernel, is not blurred by rounding to int8, and shows the
rest of the module at sizes from tiny to huge, whatever its weights are.
"""

import copy
import functools
import operator
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sparseframe.layers.fused.plan import Linear
from sparseframe.layers.linear import CompressedLinear
from sparseframe.layers.removed import RemovedLinear
from sparseframe.model import layers
from sparseframe.torch_private import redispatch

_SOFTMAX = {functional.softmax, torch.softmax, Tensor.softmax}
_NORMS = {functional.layer_norm, functional.rms_norm, torch.layer_norm, torch.rms_norm}
_ACTIVATIONS = {
    functional.gelu: "gelu",
    functional.silu: "silu",
    functional.relu: "relu",
    torch.relu: "relu",
    Tensor.relu: "relu",
}

Filler = Callable[[int, tuple[int, ...]], Tensor]
"""Makes up an output, from the number of the matmul and its shape."""

Transform = tuple[Callable[[Tensor], Tensor], list[float]]
"""What might be a norm: a function of one tensor, and the floats that it knows."""


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, CompressedLinear | RemovedLinear) or layers.is_plain_linear(module)


def activation_name(function: Any, kwargs: Mapping[str, Any]) -> str | None:
    """That of a call of one of torch's own activations."""
    name = _ACTIVATIONS.get(function)
    return "gelu_tanh" if name == "gelu" and kwargs.get("approximate") == "tanh" else name


@attrs.frozen(eq=False)
class Matmul:
    linear: Linear
    input: Tensor
    output: Tensor


@attrs.frozen(eq=False)
class Softmax:
    """It works on `products + bias`, of that `shape`. Where only their sum was seen, that is the `bias`.

    `products` takes a slice of the keys.
    """

    shape: tuple[int, ...]
    bias: Tensor | None
    is_causal: bool = False
    products: Callable[[slice], Tensor] | None = None


class Trace(TorchFunctionMode):
    """A hollow copy of a module, and what happens in one run of it."""

    def __init__(self, module: nn.Module, filler: Filler) -> None:
        super().__init__()
        self.matmuls: list[Matmul] = []
        self.softmaxes: list[Softmax] = []
        self.activations: list[tuple[Tensor, Tensor]] = []  # the input and the output
        self.transforms: list[Transform] = []
        self._filler = filler
        self._weights = {id(parameter) for parameter in module.parameters()}
        self.copy = layers.shallow_copy(module)
        self.copy_of = dict(zip(module.modules(), self.copy.modules(), strict=True))
        for original, copied in self.copy_of.items():
            vars(copied).update({k: copy.copy(v) for k, v in vars(copied).items() if isinstance(v, list | deque)})
            copied.training = False
            copied._forward_hooks.clear()
            copied._forward_pre_hooks.clear()
            if is_linear(original):
                vars(copied)["forward"] = functools.partial(self._hollow_layer, original)
            elif not copied._modules:
                self.transforms.append((copied, _floats(vars(copied).values())))
        self._state = self._attributes()

    def run(self, call: Callable[[nn.Module], Any]) -> Any:
        """Return `call(copy)`."""
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), self:
            return call(self.copy)

    def has_side_effects(self) -> bool:
        """Whether the run has set an attribute or added to one, which a kernel would not do."""
        state = self._attributes()
        return len(state) != len(self._state) or not all(map(operator.is_, state, self._state))

    def _attributes(self) -> list[Any]:
        values = [value for module in self.copy.modules() for value in vars(module).values()]
        containers = [value for value in values if isinstance(value, dict | list | deque | set)]
        return values + [each for own in containers for each in (own.values() if isinstance(own, dict) else own)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.multi_head_attention_forward and redispatch is not None:
            with self:
                return redispatch(func, types, args, kwargs)
        if func is functional.linear:
            return self._hollow_function(*args, **kwargs)
        if func is functional.scaled_dot_product_attention:
            self.softmaxes.append(_attention(*args, **kwargs))
        elif func in _SOFTMAX:
            self.softmaxes.append(Softmax(args[0].shape, args[0].clone()))
        elif func in _NORMS:
            self.transforms.append((lambda x: func(x, *args[1:], **kwargs), _floats([*args, *kwargs.values()])))
        elif func in _ACTIVATIONS:
            self.activations.append((args[0].clone(), func(args[0].clone(), *args[1:], **kwargs)))
        return func(*args, **kwargs)

    def _hollow_layer(self, layer: Any, input: Tensor) -> Tensor:
        return self._hollow(Linear(layer), input, *sizes_of(layer))

    def _hollow_function(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if id(weight) not in self._weights or (bias is not None and id(bias) not in self._weights):
            return functional.linear(input, weight, bias)
        return self._hollow(Linear(None, weight, bias), input, *weight.shape[::-1])

    def _hollow(self, linear: Linear, input: Tensor, inputs: int, outputs: int) -> Tensor:
        if input.shape[-1] != inputs or input.dtype != torch.float32:
            raise ValueError(f"a layer with {inputs} inputs got {input.dtype} {list(input.shape)}")
        output = self._filler(len(self.matmuls), (*input.shape[:-1], outputs))
        self.matmuls.append(Matmul(linear, input.clone(), output.clone()))
        return output


class ScoresTrace(Trace):
    """For long sequences: it records only the scores, and spares the work of attending."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.scaled_dot_product_attention and len(args) >= 3:
            self.softmaxes.append(_attention(*args, **kwargs or {}))
            return zero_outputs(0, (*args[0].shape[:-1], args[2].shape[-1]))
        if func in _ACTIVATIONS:
            return args[0]
        return super().__torch_function__(func, types, args, kwargs)

    def _hollow(self, linear: Linear, input: Tensor, inputs: int, outputs: int) -> Tensor:
        return self._filler(0, (*input.shape[:-1], outputs))


def sizes_of(layer: nn.Module) -> tuple[int, int]:
    """A linear layer's inputs and outputs."""
    if isinstance(layer, CompressedLinear | RemovedLinear):
        return layer.in_features, layer.out_features
    outputs, inputs = layers.matrix(layer).shape
    return inputs, outputs


def zero_outputs(number: int, shape: tuple[int, ...]) -> Tensor:
    return torch.zeros(shape, dtype=torch.float32, device="cpu")


def unit_outputs(number: int, shape: tuple[int, ...]) -> Tensor:
    return torch.ones(shape, dtype=torch.float32, device="cpu")


def _floats(values: Any) -> list[float]:
    return [value for value in values if isinstance(value, float)]


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Softmax:
    def products(chosen: slice) -> Tensor:
        keys = key[..., chosen, :]
        keys = keys.repeat_interleave(query.shape[-3] // key.shape[-3], -3) if enable_gqa else keys
        return query @ keys.mT * (query.shape[-1] ** -0.5 if scale is None else scale)

    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).float()
    return Softmax((*query.shape[:-1], key.shape[-2]), attn_mask, is_causal, products)
