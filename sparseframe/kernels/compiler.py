"""Compiles kernels to C functions."""

import functools
import hashlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import llvmlite
import numba
from numba import njit, types
from numba.core.ccallback import CFunc

from sparseframe.kernels.cache import KernelCache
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
    source = Path(inspect.getfile(body))
    variant = (
        (numba.__version__, llvmlite.__version__, sys.implementation.cache_tag, TARGET, LANES),
        (_sources(Path(__file__).parent), _sources(source.parent), source.name, body.__code__.co_firstlineno),
        (kinds, [cell.cell_contents for cell in body.__closure__ or ()]),
    )
    # The name is that of the symbol too, so variants that different processes compiled never clash.
    body.__qualname__ = f"{body.__name__}_{hashlib.sha256(repr(variant).encode()).hexdigest()[:16]}"
    compiled: Any = CFunc(body, (tuple(kinds), types.void), locals={}, options={"error_model": "numpy"})
    if source.suffix == ".py" and source.is_file():  # an edit to a kernel in a notebook could not be seen
        compiled._cache = KernelCache(body.__qualname__, source)
    compiled.compile()
    return compiled


@functools.cache
def _sources(folder: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))).hexdigest()
