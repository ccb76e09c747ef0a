"""Gives freed memory back to the system. It does nothing without glibc, which keeps such pages until it is asked."""

import ctypes
import gc
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sparseframe.model import paging

_SMALL, _LARGE = 2**18, 2**25  # glibc's own threshold for mapping rises to the larger as a model runs
_PAUSE = 0.5  # seconds, since a page that was given back is slow to get again
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's names for them

_library = ctypes.CDLL(None) if os.name == "posix" else None
_malloc_trim, _set_option = (getattr(_library, name, lambda *values: None) for name in ("malloc_trim", "mallopt"))
_next_trim = 0.0


def trim_at_times() -> None:
    """For loops over batches: tensors of many sizes leave holes in the heap."""
    if time.monotonic() >= _next_trim:
        _trim()


def release_memory() -> None:
    """A fused model refers to itself, so only a collection frees it."""
    gc.collect()
    _trim()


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


def _trim() -> None:
    global _next_trim
    _malloc_trim(0)
    paging.drop_all()
    _next_trim = time.monotonic() + _PAUSE
