"""The OpenMP runtime that torch has loaded. Importing this makes it safe to use after a fork."""

import ctypes
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from sparseframe.torch_private import extension_file

_SOFT_PAUSE = 1
# A place in a program's source, as LLVM's interface wants one: the flag for C, and a text.
_SOURCE = ctypes.create_string_buffer(b";unknown;unknown;0;0;;")
_LOCATION = (ctypes.c_int64 * 3)(2 << 32, 0, ctypes.addressof(_SOURCE))


class Runtime(NamedTuple):
    """`run(function, data)` calls a C function on each of torch's threads. `data` is that `argument` of it, from 0.

    The team always has torch's size. For any other, GNU's runtime would end threads, and create them anew later.
    """

    run: Callable[[int, int], None]
    argument: int


def gnu_runtime(library: ctypes.CDLL) -> Runtime | None:
    """LLVM's runtime has this interface too, except on Windows."""
    if (parallel := getattr(library, "GOMP_parallel", None)) is None:
        return None
    parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    parallel.restype = None
    return Runtime(lambda function, data: parallel(function, data, torch.get_num_threads(), 0), 0)


def llvm_runtime(library: ctypes.CDLL) -> Runtime | None:
    """Intel's has the same interface."""
    if (fork := getattr(library, "__kmpc_fork_call", None)) is None:
        return None
    fork.argtypes = ctypes.c_void_p, ctypes.c_int32, ctypes.c_void_p  # and then any others
    fork.restype = None
    return Runtime(lambda function, data: fork(_LOCATION, 1, function, ctypes.c_void_p(data)), 2)


def _libraries() -> list[ctypes.CDLL]:
    """Windows does not look for a name among a library's dependencies."""
    if sys.platform != "win32":
        return [ctypes.CDLL(extension_file)]
    folder = Path(torch.__file__).parent / "lib"
    return [ctypes.CDLL(str(path)) for name in ("libiomp5md.dll", "libomp*.dll") for path in folder.glob(name)]


def _guard_forks(library: ctypes.CDLL) -> None:
    """GNU's runtime in a child waits forever for the threads that its parent had, so those end first.

    A release that cannot end them leaves the child with one thread. LLVM's runtime looks after itself.
    """
    if gnu_runtime(library) is None or llvm_runtime(library) is not None:
        return
    if (pause := getattr(library, "omp_pause_resource_all", None)) is not None:
        os.register_at_fork(before=lambda: pause(_SOFT_PAUSE))
    else:
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


RUNTIME = next(filter(None, (gnu_runtime(each) or llvm_runtime(each) for each in _libraries())), None)
if sys.platform != "win32":
    _guard_forks(*_libraries())
