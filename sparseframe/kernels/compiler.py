"""Compiles kernels to C functions."""

import functools
import hashlib
import inspect
import itertools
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

_TOOLKIT = Path(__file__).absolute().parent
_Function = TypeVar("_Function", bound=Callable[..., Any])


def subroutine(function: _Function) -> _Function:
    """Mark a function that kernels call. It is compiled into each of them.

    :param function: A function that Numba can compile.
    :returns: Its compiled form.
    """
    return njit(function, forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)  # type: ignore[no-any-return]


def compile_kernel(body: Callable[..., None]) -> Any:
    """Compile `body` for the types in its annotations. The C function at the result's `address` dies with it."""
    kinds = [types.int64 if p.annotation is int else p.annotation for p in inspect.signature(body).parameters.values()]
    source = Path(inspect.getfile(body)).absolute()
    root = _source_root(source)
    variant = (
        (numba.__version__, llvmlite.__version__, sys.implementation.cache_tag, TARGET, LANES),
        (_hash_sources(_TOOLKIT), _hash_sources(root), source.relative_to(root).parts, body.__code__.co_firstlineno),
        (kinds, [cell.cell_contents for cell in body.__closure__ or ()]),
    )
    # The name is that of the symbol too, so variants that different processes compiled never clash.
    body.__qualname__ = f"{body.__name__}_{hashlib.sha256(repr(variant).encode()).hexdigest()[:16]}"
    compiled: Any = CFunc(body, (tuple(kinds), types.void), locals={}, options={"error_model": "numpy"})
    if source.suffix == ".py" and source.is_file():  # an edit to a kernel in a notebook could not be seen
        compiled._cache = KernelCache(body.__qualname__, source)
    compiled.compile()
    return compiled


def _source_root(source: Path) -> Path:
    """Return the folder whose code a kernel in `source` may inline, besides the toolkit.

    That is the kernel's top-level package. Within sparseframe it is the subpackage, so that most edits to the library
    recompile nothing. For a script outside any package it is the script's folder.
    """
    packages = itertools.takewhile(lambda folder: _is_package(folder) and folder != _TOOLKIT.parent, source.parents)
    return [source.parent, *packages][-1]


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").is_file()


@functools.cache
def _hash_sources(folder: Path) -> str:
    # A script may lie in a home folder, so only a package is searched to its full depth.
    paths = folder.rglob("*.py") if _is_package(folder) else folder.glob("*.py")
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()
