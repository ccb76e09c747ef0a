"""Gives the memory of earlier candidates back to the system."""

import ctypes
import gc
import os

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if os.name == "posix" else None


def release_memory() -> None:
    """A fused model refers to itself, so only a collection frees it. And glibc keeps freed pages until it is asked."""
    gc.collect()
    release_free_pages()


def release_free_pages() -> None:
    if _trim is not None:
        _trim(0)
