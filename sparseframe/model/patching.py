"""Wraps a method of another library, where that has no hook and would go wrong on our layers without a word.

A wrapper is put in when it is first needed, and passes every other model straight on.
"""

import functools
from collections.abc import Callable
from typing import Any


def wrap(kind: type | None, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls of the method become `wrapper(method, self, ...)`. Repeating this, or a `kind` of None, does nothing.

    A class method stays one.
    """
    owner = next((base for base in getattr(kind, "__mro__", ()) if name in vars(base)), None)
    if owner is None or (owner, name, wrapper) in _wrapped:
        return
    is_of_class = isinstance(vars(owner)[name], classmethod)
    method = vars(owner)[name].__func__ if is_of_class else vars(owner)[name]

    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(method, *args, **kwargs)

    setattr(owner, name, classmethod(wrapped) if is_of_class else wrapped)
    _wrapped.add((owner, name, wrapper))


_wrapped: set[tuple[type, str, Callable[..., Any]]] = set()
