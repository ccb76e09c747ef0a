"""Tensors whose memory is a file, so that a model may be larger than memory. It needs a POSIX system.

The system reads a page when it is used, and drops it when room is short. The work goes block by block, so few are.
"""

import copy
import ctypes
import functools
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparseframe.errors import SparseframeError, describe

IS_POSSIBLE = os.name == "posix"
SMALLEST = 2**16  # bytes that are worth a mapping

_PAUSE = 0.01  # seconds
_ROOM = 2**26  # bytes of such pages that may stay
_Module = TypeVar("_Module", bound=nn.Module)
_storages = weakref.WeakSet[torch.UntypedStorage]()
_lock = threading.Lock()


def paged(tensor: Tensor) -> Tensor:
    """A copy in a temporary file, which vanishes with it. A small or unusual tensor stays as it is."""
    is_usual = type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
    if not (IS_POSSIBLE and is_usual) or tensor.nbytes < SMALLEST:
        return tensor
    tensor = tensor.resolve_conj().resolve_neg().contiguous()
    with temporary_errors(), tempfile.NamedTemporaryFile() as file:
        file.write(bytes_of(tensor))  # a write to a mapping would crash on a full disk
        file.flush()
        storage: Any = torch.UntypedStorage.from_file(file.name, shared=True, nbytes=tensor.nbytes)
    with _lock:
        _storages.add(storage)
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())


def is_paged(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and not tensor.is_sparse and tensor.untyped_storage() in _storages


def holds_paged(model: nn.Module) -> bool:
    return bool(_storages) and any(map(is_paged, (*model.parameters(), *model.buffers())))


def beside(weight: Tensor, tensor: Tensor) -> Tensor:
    """The tensor, paged if the weight is."""
    return paged(tensor) if _storages and is_paged(weight) else tensor


def deep_copy(model: _Module) -> _Module:
    """What is paged in the model is paged in the copy."""
    known: dict[int, Any] = {}
    for tensor in filter(is_paged, (*model.parameters(), *model.buffers())) if _storages else ():
        own = paged(tensor.detach())
        known[id(tensor)] = nn.Parameter(own, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else own
    return copy.deepcopy(model, known)


def drop_pages(address: int, size: int) -> None:
    """Those that the range touches. They must lie in a shared mapping, or be unchanged."""
    start = address - address % mmap.PAGESIZE
    _library().madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + size - start), mmap.MADV_DONTNEED)


def drop_all() -> None:
    with _lock:
        storages = list(_storages)
    for storage in storages:
        drop_pages(storage.data_ptr(), storage.nbytes())


@contextmanager
def dropping() -> Iterator[None]:
    """Linux counts used pages as the process's memory until it needs the room, and job limits go by that count."""
    is_over = threading.Event()

    def watch(status: int) -> None:
        least = _file_bytes(status)
        while not is_over.wait(_PAUSE):
            if _file_bytes(status) > least + _ROOM:
                drop_all()
                least = _file_bytes(status)

    try:
        status = os.open("/proc/self/statm", os.O_RDONLY)
    except OSError:  # it is another system
        yield
        return
    watcher = threading.Thread(target=watch, args=[status], name="sparseframe paging")
    watcher.start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()
        os.close(status)


@contextmanager
def temporary_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SparseframeError(
            f"cannot keep tensors in {tempfile.gettempdir()}: {describe(error)}. Set TMPDIR to a folder with room."
        ) from error


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous tensor on the CPU. NumPy's view of it would forbid resizing it."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


@functools.cache
def _library() -> ctypes.PyDLL:
    """Its calls keep the GIL. Getting that back after each of a model's tensors would take seconds."""
    return ctypes.PyDLL(None)


def _file_bytes(status: int) -> int:
    return int(os.pread(status, 256, 0).split()[2]) * mmap.PAGESIZE
