"""Keeps a search's memory near what it holds. It does nothing without glibc, which keeps freed pages until asked."""

import ctypes
import gc
import mmap
import os
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from sparseframe.checkpoint.folder import file_errors
from sparseframe.model.batch import Batch
from sparseframe.model.offload import MEMORY_BYTES
from sparseframe.model.reports import Progress

_HEAVY = "weigh", "refit", "calibrate", "distil", "time"  # the stages that need much memory
_PAUSE = 1.0  # seconds, since a page that was given back is slow to get again
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's names for them
_SMALL, _LARGE = 2**18, 2**25  # glibc's own threshold rises to the larger as a model runs

_library = ctypes.CDLL(None) if os.name == "posix" else None
_malloc_trim, _set_option = (getattr(_library, name, lambda *values: None) for name in ("malloc_trim", "mallopt"))
_files = weakref.WeakSet[mmap.mmap]()


def release_memory() -> None:
    """A fused model refers to itself, so only a collection frees it."""
    gc.collect()
    _trim()


def on_disk(batches: list[Batch]) -> list[Batch]:
    """With their large tensors, such as pictures, in a temporary file. What a step has read of it is given back."""
    size = sum(tensor.nbytes for batch in batches for tensor in batch.tensors if tensor.nbytes >= _SMALL)
    if size <= MEMORY_BYTES or not hasattr(mmap, "MADV_DONTNEED"):
        return batches
    starts = {}
    with file_errors(f"cannot keep the data in {tempfile.gettempdir()}"), tempfile.TemporaryFile() as file:
        for tensor in (tensor for batch in batches for tensor in batch.tensors if tensor.nbytes >= _SMALL):
            starts[tensor] = file.seek(-file.tell() % mmap.PAGESIZE, os.SEEK_CUR)
            file.write(tensor.flatten().view(torch.uint8).numpy().data)
        file.flush()
        _files.add(pages := mmap.mmap(file.fileno(), 0))

    def mapped(tensor: Tensor) -> Tensor:
        if tensor not in starts:
            return tensor
        return torch.frombuffer(pages, dtype=tensor.dtype, count=tensor.numel(), offset=starts[tensor]).view_as(tensor)

    return [batch.mapped(mapped) for batch in batches]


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
    """Stands before a progress callback. Tensors of many sizes leave holes in the heap, and this gives those back."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._next = 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        if not done and stage in _HEAVY:
            release_memory()
        elif time.monotonic() >= self._next:
            _trim()
            self._next = time.monotonic() + _PAUSE
        self._progress(stage, done, total)


def _trim() -> None:
    _malloc_trim(0)
    for pages in _files:
        pages.madvise(mmap.MADV_DONTNEED)
