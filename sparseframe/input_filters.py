"""Where activation sparsity lives: in forward pre-hooks that are plain objects, and so follow deepcopy and pickle."""

import abc
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sparseframe.errors import TensorError


class InputHook(abc.ABC):
    """Replaces a layer's first input, whether that comes by position or by keyword. The other inputs pass."""

    keyword: str | None = None

    @abc.abstractmethod
    def apply(self, x: Tensor) -> Tensor:
        """What the layer gets. `x` is not changed."""

    def attach(self, layer: nn.Module) -> RemovableHandle:
        self.keyword = next(iter(inspect.signature(layer.forward).parameters), None)
        return layer.register_forward_pre_hook(self, with_kwargs=True)

    def __call__(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key = self.keyword if self.keyword in kwargs else next(iter(kwargs), "")
        x = args[0] if args else kwargs.get(key)
        if not isinstance(x, Tensor):
            raise TensorError(f"the first input of {type(layer).__name__} must be a tensor to be sparsified")
        x = on_nested(self.apply, x) if x.is_nested else self.apply(x)
        return ((x, *args[1:]), kwargs) if args else (args, {**kwargs, key: x})


class InputFilter(InputHook):
    """A hook that makes some of the input zero. `compress`, `save` and `export` know these."""

    def channels(self, count: int) -> Tensor | None:
        """The bool mask of the last axis, which has `count` channels, if applying that is all that the filter does."""
        return None

    def threshold(self) -> float | None:
        """The absolute value up to which inputs become zero, if that is all that it does."""
        return None

    def covers(self, x: Tensor) -> bool:
        """Whether the filter acts on this input."""
        return True


def filters(layer: nn.Module) -> list[InputFilter]:
    """The layer's hooks that are filters, in the order in which they run."""
    return [hook for hook in layer._forward_pre_hooks.values() if isinstance(hook, InputFilter)]


def remove(layer: nn.Module, kind: type[InputFilter] = InputFilter) -> None:
    for key in [key for key, hook in layer._forward_pre_hooks.items() if isinstance(hook, kind)]:
        del layer._forward_pre_hooks[key], layer._forward_pre_hooks_with_kwargs[key]


def has_other_hooks(layer: nn.Module) -> bool:
    hooks: list[Mapping[int, Any]] = [layer._forward_hooks, layer._backward_hooks, layer._backward_pre_hooks]
    return any(hooks) or len(layer._forward_pre_hooks) > len(filters(layer))


def on_nested(function: Callable[[Tensor], Tensor], x: Any) -> Tensor:
    """A function of rows, on a nested tensor, such as nn.TransformerEncoder makes of padded input."""
    if x.layout is torch.jagged:
        return torch.nested.nested_tensor_from_jagged(function(x.values()), x.offsets(), x.lengths())
    parts = x.unbind()
    return torch.nested.as_nested_tensor(list(function(torch.cat(parts)).split([len(part) for part in parts])))
