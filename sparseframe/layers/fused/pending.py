"""Puts off a module's work, so that one kernel can do it together with that of the modules after it.

The model's own loop still calls each block. All but the last return a tensor whose values are not there yet. Should
anything else use it, they are computed then, and it becomes an ordinary tensor.
"""

import abc
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparseframe.torch_private import tree_leaves

_DESCRIPTIONS = {Tensor.dim, Tensor.size, Tensor.numel, Tensor.is_floating_point}
_DESCRIPTIONS |= {getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_nested")}


class Work(abc.ABC):
    """That which gives a float32 tensor of some `shape`."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = shape
        self.promised: Any = lambda: None

    def promise(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=torch.float32, device="cpu")
        tensor.__class__ = Pending
        tensor.work = self  # type: ignore[attr-defined]
        self.promised = weakref.ref(tensor)
        return tensor

    def settle(self) -> None:
        """Give the promised tensor its values, if anyone still has it."""
        tensor = self.promised()
        if type(tensor) is Pending:
            values = self.values()
            tensor.__class__ = Tensor  # type: ignore[assignment]
            del tensor.work
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(values)

    @abc.abstractmethod
    def values(self) -> Tensor: ...

    def followed_by(self, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        """The result of a torch function of the promised tensor, if that can be put off too."""
        return None


class Pending(Tensor):
    work: Work

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DESCRIPTIONS:
            return Tensor.__torch_function__(func, (), args, kwargs)  # type: ignore[no-untyped-call]
        if args and type(args[0]) is Pending and (result := args[0].work.followed_by(func, args, kwargs)) is not None:
            return result
        settle(tree_leaves((args, kwargs)))
        return func(*args, **kwargs)


def settle(values: Any) -> None:
    for value in values:
        if type(value) is Pending:
            value.work.settle()
