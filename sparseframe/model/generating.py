"""Tells whether this thread is in a `generate` in which no code of the user's can change the model."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from sparseframe.model.patching import wrap

_CALLBACKS = "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "custom_generate"

undisturbed = ContextVar[object | None]("undisturbed", default=None)
"""An object that stands for that call, or None."""


def notice_generation() -> None:
    wrap(getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None), "generate", _generate)


def _generate(generate: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    has_callbacks = len(args) > 2 or not all(_are_the_librarys(kwargs.get(name)) for name in _CALLBACKS)
    token = undisturbed.set(None if has_callbacks else object())
    try:
        return generate(model, *args, **kwargs)
    finally:
        undisturbed.reset(token)


def _are_the_librarys(callbacks: Any) -> bool:
    """Whisper's `generate` passes on a list of those."""
    if not isinstance(callbacks, list):
        return not callbacks
    return all(
        type(each).__module__.startswith("transformers.") and not any(map(callable, vars(each).values()))
        for each in callbacks
    )
