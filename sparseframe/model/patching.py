"""Wraps a method of another library, where that has no hook and would go wrong on our layers without a word.

A wrapper is put in when the first such layer is made, and passes every other model straight on.
"""

import functools
from collections.abc import Callable
from typing import Any


def wrap(kind: type | None, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls of the method become `wrapper(method, self, ...)`. Repeating this, or a `kind` of None, does nothing."""
    owner = next((base for base in getattr(kind, "__mro__", ()) if name in vars(base)), None)
    if owner is None or (owner, name) in _wrapped:
        return
    method = vars(owner)[name]

    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(method, *args, **kwargs)

    setattr(owner, name, wrapped)
    _wrapped.add((owner, name))


_wrapped: set[tuple[type, str]] = set()
