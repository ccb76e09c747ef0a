"""Keeps `nn.TransformerEncoder` on the path that drops padding, and returns zeros in its place.

It leaves that path if a weight of its first layer overrides `__torch_function__`, as that of a compressed layer does.
So while an encoder runs, those layers show a view that does not.
"""

import threading

from torch import nn
from torch.compiler import is_compiling


class _Running(threading.local):
    is_inside = False


_running = _Running()


def keep_skipping_padding(encoder: nn.TransformerEncoder) -> None:
    if _enter not in encoder._forward_pre_hooks.values():
        encoder.register_forward_pre_hook(_enter)
        encoder.register_forward_hook(_leave, always_call=True)


def is_running() -> bool:
    """Whether this thread is within such an encoder."""
    return _running.is_inside


def _enter(*_: object) -> None:
    if not is_compiling():
        _running.is_inside = True


def _leave(*_: object) -> None:
    if not is_compiling():
        _running.is_inside = False
