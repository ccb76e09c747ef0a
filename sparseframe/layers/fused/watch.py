"""Tells at each call, in microseconds, whether some modules are still as they were when they were recognised."""

import ctypes
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter, itemgetter, methodcaller
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.model import huggingface
from sparseframe.model.packed import PackedModule, fingerprint
from sparseframe.model.torch_private import global_hooks

_WHOLE = 2**14  # bytes, up to which all of a tensor is compared
_SAMPLE = 256  # bytes of a larger one

_tables = itemgetter("_parameters", "_buffers", "_modules")
_hooks = itemgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_training = itemgetter("training")
_stand_ins = methodcaller("get", "forward"), methodcaller("get", "_compiled_call_impl")
_requires_grad = attrgetter("requires_grad")


class Watch:
    """It sees new attributes, modules and tensors, and each write that torch counts.

    Of writes through `.data` or NumPy it sees those to a small tensor, and those that reach a large one's first values.
    """

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        modules = list(dict.fromkeys(module for root in roots for module in root.modules()))
        self._attributes = [vars(module) for module in modules]
        self._settled = [vars(module) for module in modules if not isinstance(module, PackedModule)]  # those cache
        self._copies = [own | {"training": False} for own in self._settled]
        self._members = list(self._current_members())
        self._identities = list(map(id, self._members))
        self._tensors = [each for each in self._members if isinstance(each, Tensor) and each.layout == torch.strided]
        self._fingerprint = fingerprint(self._tensors)
        self._samples = [_sample(tensor) for tensor in self._tensors if tensor.is_cpu and tensor.numel()]
        self._values = list(map(memoryview.tobytes, self._samples))

    def is_observed(self) -> bool:
        """Whether the layers themselves must run: for training, for a hook, or for a forward that was put in."""
        if any(map(_training, self._attributes)) or any(global_hooks):
            return True
        if any(map(_stand_ins[0], self._attributes)) or any(map(_stand_ins[1], self._attributes)):
            return True
        tables = filter(None, chain.from_iterable(map(_hooks, self._attributes)))
        return not all(map(huggingface.is_idle_recorder, chain.from_iterable(map(dict.values, tables))))

    def takes_gradients(self) -> bool:
        return any(map(_requires_grad, self._tensors))

    def has_changed(self) -> bool:
        try:
            if self._settled != self._copies:
                return True
        except (RuntimeError, ValueError):  # an attribute is another tensor or array
            return True
        return (
            list(map(id, self._current_members())) != self._identities
            or fingerprint(self._tensors) != self._fingerprint
            or list(map(memoryview.tobytes, self._samples)) != self._values  # last: the addresses must still hold
        )

    def _current_members(self) -> Iterator[Any]:
        return chain.from_iterable(map(dict.values, chain.from_iterable(map(_tables, self._attributes))))


def _sample(tensor: Tensor) -> memoryview:
    """Some of its memory, from the first value that is not zero. NumPy's view would forbid resizing it."""
    size = tensor.element_size()
    count = min(tensor.numel(), tensor.untyped_storage().nbytes() // size - int(tensor.storage_offset()))
    first = 0
    if count * size > _WHOLE:
        first = int((tensor.detach().as_strided((min(count, 2**16),), (1,)) != 0).byte().argmax())
        count = min(count - first, _SAMPLE // size)
    return memoryview((ctypes.c_char * (count * size)).from_address(tensor.data_ptr() + first * size))
