"""Takes over the calls of one module, and leaves its class, its `forward` and its hooks as they are.

A module's `__call__` looks up `_call_impl`, which is ours on the instance. Were a release of torch to stop doing so,
the module would simply run as ever.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

_CALL = "_call_impl"
_REPLICATE = "_replicate_for_data_parallel"


def intercept(module: nn.Module, handler: Callable[..., Any]) -> None:
    """Calls become `handler(module, *args, **kwargs)`. That lasts through pickling and deep copies."""
    vars(module)[_CALL] = functools.partial(handler, module)
    vars(module)[_REPLICATE] = functools.partial(_replica, module)


def handler_of(module: nn.Module) -> Any:
    return getattr(vars(module).get(_CALL), "func", None)


def release(module: nn.Module) -> None:
    vars(module).pop(_CALL, None)
    vars(module).pop(_REPLICATE, None)


def call_plainly(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """The call that was intercepted, with its hooks."""
    return type(module)._call_impl(module, *args, **kwargs)


def _replica(module: nn.Module) -> nn.Module:
    """DataParallel copies a module's attributes, and the copy must not call the original."""
    replica: nn.Module = getattr(type(module), _REPLICATE)(module)
    release(replica)
    return replica
