"""What the `weight` of a compressed layer returns.

Model code reads a Linear's weight for its dtype, device or shape (T5 does on every call), or hands it to a function.
The view answers the first kind for free, and builds the dense matrix only for the second, without keeping it.
"""

import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from sparseframe.errors import TensorError
from sparseframe.torch_private import (
    in_functorch,
    plain_torch_function,
    tensor_without_memory,
    tree_leaves,
    tree_map_only,
)

READ_ONLY = (
    "the weight of a compressed or quantized layer is read-only: exclude the layer, change it beforehand, "
    "or work on a clone()"
)

DESCRIPTIONS = {"device", "dim", "dtype", "element_size", "grad", "layout", "nbytes", "ndim", "numel", "shape", "size"}
DESCRIPTIONS |= {"is_cpu", "is_cuda", "is_floating_point", "is_meta", "is_nested", "is_sparse", "requires_grad"}
DESCRIPTIONS |= {"__len__"}
_AUTOGRAD = {"requires_grad_", "is_leaf", "grad_fn", "retain_grad", "register_hook"}
_WRITES = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}
_WRITES |= {"__ifloordiv__", "__imod__"}


class WeightView(Tensor):
    """A read-only tensor with no memory of its own.

    Overriding `__torch_function__` also makes torch's fused Transformer paths, which bypass the layers, step aside.
    """

    stored: Tensor
    build: Callable[[], Tensor]
    rescale: Callable[[float], None] | None

    @staticmethod
    def __new__(
        cls,
        shape: tuple[int, ...],
        values: Tensor,
        build: Callable[[], Tensor],
        rescale: Callable[[float], None] | None = None,
    ) -> "WeightView":
        """`rescale` multiplies the weight by a positive number, if doing so to `values` would not."""
        if tensor_without_memory is None:
            return build().as_subclass(WeightPart)  # type: ignore[return-value]
        view: WeightView = tensor_without_memory(
            cls, shape, dtype=values.dtype, device=values.device, requires_grad=values.requires_grad
        )
        view.stored = values
        view.build = build
        view.rescale = rescale
        return view

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function_name(func)
        if name in DESCRIPTIONS:
            return Tensor.__torch_function__(func, (), args, kwargs)  # type: ignore[no-untyped-call]
        if name in ("data", "detach"):
            return cls(args[0].shape, args[0].stored.detach(), lambda: args[0].build().detach(), args[0].rescale)
        if name in ("mul_", "div_") and len(args) == 2 and isinstance(args[1], int | float):
            # Scaling keeps the zeros. RWKV does it before inference.
            if args[0].stored.numel():
                func(args[0].stored, args[1], **kwargs)
                return args[0]
            if args[0].rescale and 0 < args[1] < math.inf and not kwargs:
                args[0].rescale(args[1] if name == "mul_" else 1 / args[1])
                return args[0]
        return _read(func, name, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        _refuse_write(func.overloadpacket.__name__, args, kwargs or {})
        args, kwargs = tree_map_only(cls, lambda view: view.build(), (args, kwargs or {}))
        return func(*args, **kwargs)


class PlainWeightView(WeightView):
    """One that torch takes for an ordinary tensor. No gradient flows through it."""

    if plain_torch_function is not None:
        __torch_function__ = plain_torch_function


class WeightPart(Tensor):
    """A row, a transpose or any other view of a weight that was built. A write to it would never reach the layer."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_is_param":  # as nn.Parameter sets it: this is now another layer's own weight
            self.__class__ = nn.Parameter  # type: ignore[assignment]
        else:
            super().__setattr__(name, value)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function_name(func)
        if name in DESCRIPTIONS or name in _AUTOGRAD:
            return Tensor.__torch_function__(func, (), args, kwargs)  # type: ignore[no-untyped-call]
        return _read(func, name, args, kwargs or {})


def function_name(func: Any) -> str:
    return str(func.__self__.__name__ if func.__name__ == "__get__" else func.__name__)


def is_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    """Whether torch's function of that name writes to its first argument."""
    return name in _WRITES or (name.endswith("_") and not name.endswith("__")) or bool(kwargs.get("inplace"))


def _refuse_write(name: str, args: Any, kwargs: dict[str, Any]) -> None:
    in_place = is_in_place(name, kwargs)
    targets = [kwargs.get("out"), (args[0] if args else kwargs.get("tensor")) if in_place else None]
    if any(isinstance(target, WeightView | WeightPart) for target in tree_leaves(targets)):
        raise TensorError(READ_ONLY)


def _read(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `func` on the weights' values. Whatever it returns of their memory is read-only too."""
    _refuse_write(name, args, kwargs)
    built: list[Tensor] = []

    def values(view: Tensor) -> Tensor:
        built.append(view.build() if isinstance(view, WeightView) else view.as_subclass(Tensor))
        return built[-1]

    def protected(result: Tensor) -> Tensor:
        has_memory = type(result) is Tensor and result.layout == torch.strided and result.numel()
        return (
            result.as_subclass(WeightPart) if has_memory and any(_shares_memory(result, b) for b in built) else result
        )

    args, kwargs = tree_map_only((WeightView, WeightPart), values, (args, kwargs))
    result = func(*args, **kwargs)
    if name in ("numpy", "__array__"):
        result.flags.writeable = False
    if in_functorch() or name in ("__reduce_ex__", "_base"):
        return result
    return tree_map_only(Tensor, protected, result)


def _shares_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()


class _Running(threading.local):
    is_inside = False


_running = _Running()


def keep_skipping_padding(encoder: nn.TransformerEncoder) -> None:
    """Keep the encoder on the path that drops padding, and returns zeros in its place.

    It leaves that path if a weight of its first layer overrides `__torch_function__`, as that of a compressed layer
    does. So while it runs, those layers show a view that does not.
    """
    if _enter not in encoder._forward_pre_hooks.values():
        encoder.register_forward_pre_hook(_enter)
        encoder.register_forward_hook(_leave, always_call=True)


def is_in_encoder() -> bool:
    """Whether this thread is within an encoder that `keep_skipping_padding` has seen."""
    return _running.is_inside


def _enter(*_: object) -> None:
    if not is_compiling():
        _running.is_inside = True


def _leave(*_: object) -> None:
    if not is_compiling():
        _running.is_inside = False
