"""Tells at each call whether some modules are still as they were when they were recognised.

A kernel has just driven Python's objects out of the cache, so the time goes by how many of them are touched.
"""

import ctypes
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.model import huggingface, input_filters
from sparseframe.model.packed import PackedModule, fingerprint
from sparseframe.torch_private import global_hooks

_SAMPLE = 64  # bytes of each tensor
_SEARCHED = 2**16  # values, for the first that is not zero
_TABLES = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_NOT_ITS_OWN = frozenset(vars(nn.Module())) | {"_call_impl", "_replicate_for_data_parallel", "_is_hf_initialized"}


class Watch:
    """It sees new attributes, modules, tensors and filters, and each write that torch counts.

    Of writes through `.data` or NumPy it sees those that reach a tensor's first values that are not zero.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list(dict.fromkeys(modules))
        self._attributes = [vars(module) for module in self._modules]
        self._contents = _Snapshot(self._modules, ())
        self._filters = list(map(input_filters.filters, self._modules))
        self._idle: _Snapshot | None = None  # of a time when nothing needed the layers, with `_recorders` as its hooks
        self._recorders: list[Any] = []
        self._tensors = [tensor for module in self._modules for tensor in _weights(module)]
        self._fingerprint = fingerprint(self._tensors)
        self._samples = [_sample(tensor) for tensor in self._tensors if tensor.is_cpu]
        self._values = b"".join(self._samples)

    def state(self) -> str:
        """It is "observed" while the layers must run, for training, a hook, gradients or a forward that was put in.

        Otherwise it is "changed" or "same".
        """
        if any(global_hooks):
            return "observed"
        if self._idle is None or not self._idle.holds():
            if any(own["training"] or "forward" in own or own.get("_compiled_call_impl") for own in self._attributes):
                return "observed"
            if not self._contents.holds(counts=False) or self._filters != [*map(input_filters.filters, self._modules)]:
                return "changed"
            hooks = [hook for own in self._attributes for table in _HOOKS for hook in own[table].values()]
            hooks = [hook for hook in hooks if not isinstance(hook, input_filters.InputFilter)]
            if not all(map(huggingface.is_idle_recorder, hooks)):
                return "observed"
            self._recorders = hooks[:1]
            self._idle = _Snapshot(self._modules, ("training", *_HOOKS))
        if not all(map(huggingface.is_idle_recorder, self._recorders)):
            return "observed"
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self._tensors):
            return "observed"
        # The samples come last, since their addresses must still hold.
        is_same = fingerprint(self._tensors) == self._fingerprint and b"".join(self._samples) == self._values
        return "same" if is_same else "changed"


class _Snapshot:
    """Of the modules' own attributes, their tables of members, and `more` of their attributes."""

    def __init__(self, modules: list[nn.Module], more: tuple[str, ...]) -> None:
        self._attributes = [vars(module) for module in modules]
        self._counts = list(map(len, self._attributes))
        self._getters = [operator.itemgetter("_modules", *_names(module), *more) for module in modules]
        self._values = [
            _with_copied_tables(getter(own)) for getter, own in zip(self._getters, self._attributes, strict=True)
        ]

    def holds(self, *, counts: bool = True) -> bool:
        try:
            has_no_more = not counts or list(map(len, self._attributes)) == self._counts
            return has_no_more and list(map(operator.call, self._getters, self._attributes)) == self._values
        except (KeyError, RuntimeError, ValueError):  # one is gone, or is another tensor or array
            return False


def _names(module: nn.Module) -> list[str]:
    """Those that decide what it computes. A compressed layer's other attributes are caches."""
    own = [] if isinstance(module, PackedModule) else [name for name in vars(module) if name not in _NOT_ITS_OWN]
    return [*(table for table in _TABLES[:2] if vars(module)[table]), *own]


def _with_copied_tables(values: Any) -> Any:
    if isinstance(values, dict):
        return dict(values)
    return tuple(dict(value) if isinstance(value, dict) else value for value in values)


def _weights(module: nn.Module) -> list[Tensor]:
    """A compressed layer's indices mean nothing without new values, so they are left out."""
    tensors = {**module._parameters, **module._buffers}
    return [
        tensor
        for name, tensor in tensors.items()
        if tensor is not None and tensor.layout == torch.strided and tensor.numel()
        if tensor.is_floating_point() or name == "values" or not isinstance(module, PackedModule)
    ]


def _sample(tensor: Tensor) -> memoryview:
    """NumPy's view of the memory would forbid resizing it."""
    size = tensor.element_size()
    count = min(tensor.numel(), tensor.untyped_storage().nbytes() // size - int(tensor.storage_offset()))
    first = int((tensor.detach().as_strided((min(count, _SEARCHED),), (1,)) != 0).byte().argmax())
    memory = ctypes.c_char * min((count - first) * size, _SAMPLE)
    return memoryview(memory.from_address(tensor.data_ptr() + first * size))
