"""Keeps a search's memory near what it holds. It does nothing without glibc, which keeps freed pages until asked."""

import ctypes
import gc
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

_PAUSE = 1.0  # seconds, since a page that was given back is slow to get again
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's names for them
_SMALL, _LARGE = 2**18, 2**25  # glibc's own threshold rises to the larger as a model runs

_library = ctypes.CDLL(None) if os.name == "posix" else None
_trim, _set_option = (getattr(_library, name, lambda *values: None) for name in ("malloc_trim", "mallopt"))


def release_memory() -> None:
    """A fused model refers to itself, so only a collection frees it."""
    gc.collect()
    _trim(0)


@contextmanager
def off_the_heap() -> Iterator[None]:
    """For copies of a model. They would leave holes of their size in the heap, which later tensors touch one by one."""
    release_memory()
    _set_option(_MMAP_THRESHOLD, _SMALL)
    try:
        yield
    finally:
        _set_option(_MMAP_THRESHOLD, _LARGE)
        _set_option(_TRIM_THRESHOLD, 2 * _LARGE)


class Trimmer:
    """A progress callback. Tensors of many sizes leave holes in the heap, and this gives those back now and then."""

    def __init__(self) -> None:
        self._next = 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        if time.monotonic() >= self._next:
            _trim(0)
            self._next = time.monotonic() + _PAUSE
