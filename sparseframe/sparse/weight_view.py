"""What the `weight` of a compressed layer returns.

Model code reads a Linear's weight for its dtype, device or shape (T5 does on every call), or hands it to a function.
The view answers the first kind for free, and builds the dense matrix only for the second, without keeping it.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sparseframe.errors import TensorError

READ_ONLY = "the weight of a compressed or quantized layer is read-only: exclude the layer, or change it beforehand"

_DESCRIPTIONS = {"device", "dim", "dtype", "element_size", "grad", "is_cpu", "is_cuda", "is_floating_point", "is_meta"}
_DESCRIPTIONS |= {
    "is_nested",
    "is_sparse",
    "layout",
    "ndim",
    "numel",
    "requires_grad",
    "nbytes",
    "shape",
    "size",
    "__len__",
}
_WRITES = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}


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
        view = Tensor._make_wrapper_subclass(
            cls, shape, dtype=values.dtype, device=values.device, requires_grad=values.requires_grad
        )
        view.stored, view.build, view.rescale = values, build, rescale
        return view

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _DESCRIPTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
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
        in_place = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        if isinstance(kwargs.get("out"), cls) or (
            in_place and isinstance(args[0] if args else kwargs.get("tensor"), cls)
        ):
            raise TensorError(READ_ONLY)
        args, kwargs = tree_map_only(cls, lambda view: view.build(), (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda view: view.build(), (args, kwargs or {}))
        return func(*args, **kwargs)
