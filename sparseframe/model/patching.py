"""Wraps a method of another library, where that has no hook and would go wrong on our layers without a word.

A wrapper is put in when it is first needed, and passes every other model straight on.
"""

import functools
from collections.abc import Callable
from typing import Any


def wrap(kind: type | None, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls of the method become `wrapper(method, self, ...)`. Repeating this, or a `kind` of None, does nothing.

    A class method or a static one stays so.
    """
    owner = next((base for base in getattr(kind, "__mro__", ()) if name in vars(base)), None)
    if owner is None or (owner, name, wrapper) in _wrapped:
        return
    found = vars(owner)[name]
    is_decorated = isinstance(found, classmethod | staticmethod)
    method = found.__func__ if is_decorated else found

    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(method, *args, **kwargs)

    setattr(owner, name, type(found)(wrapped) if is_decorated else wrapped)
    _wrapped.add((owner, name, wrapper))


_wrapped: set[tuple[type, str, Callable[..., Any]]] = set()
