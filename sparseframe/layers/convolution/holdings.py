"""What modules hold beside their parameters and submodules: settings, lists, configurations and other objects."""

import inspect
from collections import deque
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from sparseframe.model.packed import PackedModule, fingerprint

_DEPTH = 4
_CONTAINERS = dict, list, set, deque
_TORCHS = frozenset(vars(nn.Module()))


class Holdings:
    """A snapshot of them, and of any further `containers`."""

    def __init__(self, modules: Iterable[nn.Module], containers: Iterable[Any] = ()) -> None:
        own = (vars(module) for module in modules if not isinstance(module, PackedModule))
        values = [value for table in own for name, value in table.items() if name not in _TORCHS]
        found = {id(each): each for each in containers}
        self._tensors: list[Tensor] = []
        for _ in range(_DEPTH):
            self._tensors += [each for each in values if isinstance(each, Tensor)]
            new = {id(each): each for each in map(_contents, values) if each is not None and id(each) not in found}
            found |= new
            values = [value for each in new.values() for value in (each.values() if isinstance(each, dict) else each)]
        self._containers = [each for each in found.values() if not isinstance(each, tuple)]
        self._copies = [each.copy() for each in self._containers]
        self._fingerprint = fingerprint(self._tensors)

    def are_unchanged(self) -> bool:
        try:
            return self._containers == self._copies and fingerprint(self._tensors) == self._fingerprint
        except (RuntimeError, ValueError):  # one holds another tensor or array
            return False

    def restore(self) -> None:
        for container, earlier in zip(self._containers, self._copies, strict=True):
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(earlier)


def _contents(value: Any) -> Any:
    if type(value) in (*_CONTAINERS, tuple):
        return value
    is_code = callable(value) or inspect.ismodule(value)
    return None if is_code or isinstance(value, Tensor) else getattr(value, "__dict__", None)
