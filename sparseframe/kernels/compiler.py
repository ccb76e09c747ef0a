"""Compiles kernels to C functions and keeps them on disk."""

import functools
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from numba import cfunc, njit, types

from sparseframe.kernels.processor import LANES, TARGET

if TYPE_CHECKING:
    Floats: TypeAlias = Any
    Bytes: TypeAlias = Any
    Words: TypeAlias = Any
    Offsets: TypeAlias = Any
else:
    Floats = types.CPointer(types.float32)
    Bytes = types.CPointer(types.uint8)
    Words = types.CPointer(types.uint32)
    Offsets = types.CPointer(types.int64)

POINTERS = {
    "float32": types.CPointer(types.float32),
    "bfloat16": types.CPointer(types.uint16),
    "int8": types.CPointer(types.int8),
}
"""The annotation for values of each dtype that `widen` takes."""

_Function = TypeVar("_Function", bound=Callable[..., Any])


def subroutine(function: _Function) -> _Function:
    """Mark a function that kernels call. It is compiled into each of them."""
    return njit(function, forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)  # type: ignore[no-any-return]


def compile_kernel(body: Callable[..., None]) -> Any:
    """Compile `body` for the types in its annotations. The C function at the result's `address` dies with it."""
    kinds = [types.int64 if p.annotation is int else p.annotation for p in inspect.signature(body).parameters.values()]
    # Numba names a cache file after the function, watches only the function's own source file, and does not lock.
    # A name per variant keeps edited helpers from being served stale and parallel processes from swapping code.
    sources = [_sources(folder) for folder in (Path(__file__).parent, Path(inspect.getfile(body)).parent)]
    variant = (TARGET, LANES, sources, kinds, [cell.cell_contents for cell in body.__closure__ or ()])
    body.__qualname__ = f"{body.__name__}_{hashlib.sha256(repr(variant).encode()).hexdigest()[:16]}"
    compile_body = functools.partial(cfunc, types.void(*kinds), error_model="numpy")
    try:
        return compile_body(cache=True)(body)
    except (OSError, RuntimeError):  # no folder can be written, or the disk is full
        return compile_body(cache=False)(body)


@functools.cache
def _sources(folder: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))).hexdigest()
