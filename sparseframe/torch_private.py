"""The private names of torch that sparseframe uses, each with a fallback that needs only public ones.

A fallback gives the same results more slowly, so a torch release that drops a name cannot break `import`. The tables
in which every `nn.Module` keeps its parameters, buffers, children and hooks, and its methods for subclasses to
override, are used where they are needed: nothing could stand in for them.
"""

import itertools
import pkgutil
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def _find(name: str, fallback: Any) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return fallback


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))(_map(function, part) for part in tree)
    if isinstance(tree, dict):
        items = {key: _map(function, part) for key, part in tree.items()}
        return items if type(tree) is dict else type(tree)(**items)
    return function(tree)


def _flatten(tree: Any) -> tuple[list[Any], Any]:
    leaves: list[Any] = []

    def numbered(leaf: Any) -> int:
        leaves.append(leaf)
        return len(leaves) - 1

    return leaves, _map(numbered, tree)


tree_flatten = _find("torch.utils._pytree:tree_flatten", _flatten)
tree_unflatten = _find("torch.utils._pytree:tree_unflatten", lambda leaves, numbers: _map(leaves.__getitem__, numbers))


def tree_leaves(tree: object) -> list[Any]:
    return tree_flatten(tree)[0]  # type: ignore[no-any-return]


def tree_map_only(kind: Any, function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = tree_flatten(tree)
    return tree_unflatten([function(leaf) if isinstance(leaf, kind) else leaf for leaf in leaves], structure)


# What compiled graphs allocate with. It skips the dispatcher, which takes as long as a small matmul.
allocate: Callable[..., Tensor] = _find(
    "torch._C:_dynamo.guards._empty_strided_cpu",
    lambda sizes, strides, dtype: torch.empty_strided(sizes, strides, dtype=dtype, device="cpu"),
)
# Autograd forbids writes to a view that an operator returns.
reshaped: Callable[..., Tensor] = _find("torch:ops.aten._unsafe_view", lambda tensor, shape: tensor.view(shape).clone())
without_modes = _find("torch.utils._python_dispatch:_disable_current_modes", nullcontext)
plain_torch_function = _find("torch._C:_disabled_torch_function_impl", None)
tensor_without_memory = _find("torch:Tensor._make_wrapper_subclass", None)
integer_matmul = _find("torch:_int_mm", None)
onednn_linear: Any = _find("torch:ops.mkldnn._linear_pointwise", None) if torch.backends.mkldnn.is_available() else None
onednn_prepack: Any = onednn_linear and _find("torch:ops.mkldnn._reorder_linear_weight", None)
onednn_int8_linear: Any = onednn_linear and _find("torch:ops.onednn.qlinear_pointwise", None)
onednn_int8_prepack: Any = onednn_int8_linear and _find("torch:ops.onednn.qlinear_prepack", None)

redispatch = _find("torch.overrides:redispatch_function", None)  # public, but recent
global_hooks = [
    _find(f"torch.nn.modules.module:_global_{kind}_hooks", {0: "unknown"}) for kind in ("forward", "forward_pre")
]
"""The tables of the hooks that run for every module. The fallback is never empty, so such hooks are never skipped."""

extension_file: str | None = _find("torch._C:__file__", None)
"""The library in which to look for torch's OpenMP runtime. With None, ctypes looks among the global symbols."""

_calls = itertools.count()
write_count: Callable[[Tensor], int] = attrgetter("_version") if hasattr(Tensor, "_version") else lambda _: next(_calls)
"""Rises with each write. The fallback always rises, so nothing is ever taken to be unchanged."""

_is_autocast = _find("torch._C:_is_any_autocast_enabled", lambda: True)
_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", lambda: 1)
is_jit_tracing: Callable[[], bool] = _find("torch._C:_is_tracing", _find("torch.jit:is_tracing", None))
in_functorch: Callable[[], bool] = _find("torch._C:_are_functorch_transforms_active", lambda: False)


def is_transformed() -> bool:
    """Whether torch.func or forward-mode AD is at work, which operators of our own do not serve."""
    return not torch.compiler.is_compiling() and (in_functorch() or getattr(forward_ad, "_current_level", -1) >= 0)


def is_watched() -> bool:
    """Whether a tracer, a transform or autocast may need to see this call."""
    is_traced = _is_autocast() or _dispatch_modes() or is_jit_tracing() or in_functorch()
    return bool(is_traced) or getattr(forward_ad, "_current_level", -1) >= 0


def base_of(view: Tensor) -> Tensor | None:
    """The tensor that this one is a view of, if that is known."""
    return getattr(view, "_base", None)


def with_step_hooks(optimizers: Iterable[Any]) -> list[Any]:
    """Those that can take hooks. A wrapper, such as Accelerate's, never calls the constructor that allows them."""
    return [each for each in optimizers if any("step_post_hooks" in name for name in getattr(each, "__dict__", ()))]


def is_in_onnx_export() -> bool:
    """Also under Dynamo, which the exporter falls back on, and which would otherwise always answer False."""
    return torch.onnx.is_in_onnx_export()


vars(is_in_onnx_export)["_dynamo_marked_constant"] = True  # as `assume_constant_result` does, but that imports Dynamo
