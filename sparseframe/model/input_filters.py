"""Where activation sparsity lives: in forward pre-hooks that are plain objects, and so follow deepcopy and pickle."""

import abc
import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sparseframe.errors import TensorError
from sparseframe.model import layers, savers


class InputHook(abc.ABC):
    """Replaces a layer's first input, whether that comes by position or by keyword. The other inputs pass."""

    keyword: str | None = None
    number = -1

    @abc.abstractmethod
    def apply(self, x: Tensor) -> Tensor:
        """What the layer gets. `x` is not changed."""

    def apply_nested(self, x: Tensor) -> Tensor:
        return on_nested(self.apply, x)

    def attach(self, layer: nn.Module) -> RemovableHandle:
        handle = layer.register_forward_pre_hook(self, with_kwargs=True)
        self.keyword = next(iter(inspect.signature(layer.forward).parameters), None)
        self.number = handle.id
        mark(layer)
        return handle

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """A new process numbers its hooks from zero again, and one with this number would take this one's place."""
        vars(self).update(fields)
        RemovableHandle.next_id = max(RemovableHandle.next_id, self.number + 1)

    def __call__(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key = self.keyword if self.keyword in kwargs else next(iter(kwargs), "")
        x = args[0] if args else kwargs.get(key)
        if not isinstance(x, Tensor):
            raise TensorError(f"the first input of {type(layer).__name__} must be a tensor to be sparsified")
        x = self.apply_nested(x) if x.is_nested else self.apply(x)
        return ((x, *args[1:]), kwargs) if args else (args, {**kwargs, key: x})


class Observer(InputHook):
    """A hook that collects inputs for the user. A copy of the model that we run for ourselves leaves it out."""


class Tap(InputHook):
    """Passes the input through a function, for measuring."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self._function = function

    def apply(self, x: Tensor) -> Tensor:
        return self._function(x)


class InputFilter(InputHook):
    """A hook that makes some of the input zero. `compress`, `save` and `export` know these."""

    dense_loses = "activation sparsity"

    def attach(self, layer: nn.Module) -> RemovableHandle:
        savers.guard()
        return super().attach(layer)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        savers.guard()
        super().__setstate__(fields)

    def channels(self, count: int) -> Tensor | None:
        """The bool mask of the last axis, which has `count` channels, if applying that is all that the filter does."""
        return None

    def sparsity(self, count: int) -> float:
        """The share of `count` channels that it is meant to make zero, as far as that is known."""
        kept = self.channels(count)
        return 0 if kept is None else 1 - float(kept.float().mean())

    def threshold(self) -> float | None:
        """The absolute value up to which inputs become zero, if that is all that it does."""
        return None

    def covers(self, x: Tensor) -> bool:
        """Whether the filter acts on this input."""
        return True


def filters(layer: nn.Module) -> list[InputFilter]:
    """The layer's hooks that are filters, in the order in which they run."""
    return [hook for hook in layer._forward_pre_hooks.values() if isinstance(hook, InputFilter)]


def remove(layer: nn.Module, kind: type[InputHook] = InputFilter, only: Callable[[Any], bool] = bool) -> None:
    for key in [key for key, hook in layer._forward_pre_hooks.items() if isinstance(hook, kind) and only(hook)]:
        del layer._forward_pre_hooks[key], layer._forward_pre_hooks_with_kwargs[key]
        mark(layer)


def mark(layer: nn.Module) -> None:
    """Make torch.compile tell a layer with our hooks from one without.

    It reuses code that was compiled for a like layer without hooks, and never looks whether this one has any. It does
    look at the class of the dict of parameters.
    """
    is_hooked = any(isinstance(hook, InputHook) for hook in layer._forward_pre_hooks.values())
    vars(layer)["_parameters"] = (OrderedDict if is_hooked else dict)(layer._parameters)


def has_other_hooks(layer: nn.Module) -> bool:
    hooks: list[Mapping[int, Any]] = [layer._forward_hooks, layer._backward_hooks, layer._backward_pre_hooks]
    return any(hooks) or len(layer._forward_pre_hooks) > len(filters(layer))


def on_nested(function: Callable[[Tensor], Tensor], x: Any) -> Tensor:
    """A function of rows, on a nested tensor, such as nn.TransformerEncoder makes of padded input."""
    if x.layout is torch.jagged:
        return torch.nested.nested_tensor_from_jagged(function(x.values()), x.offsets(), x.lengths())
    parts = x.unbind()
    return torch.nested.as_nested_tensor(list(function(torch.cat(parts)).split([len(part) for part in parts])))


def unobserved_copies(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """For each module, its counterpart in a detached copy of the model without observers."""
    copy_of = dict(zip(model.modules(), layers.detached_copy(model)[0].modules(), strict=True))
    for module in copy_of.values():
        remove(module, Observer)  # type: ignore[type-abstract]
    return copy_of
