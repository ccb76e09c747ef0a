"""Keeps tensors for later: the first in memory, and the rest in a temporary file that vanishes with the process."""

import functools
import tempfile
import weakref
from collections.abc import Hashable
from typing import IO, Any

import attrs
import torch
from torch import Tensor

from sparseframe.model.commit import commit
from sparseframe.model.paging import bytes_of, temporary_errors
from sparseframe.torch_private import tree_flatten, tree_unflatten

MEMORY_BYTES = 2**24


@attrs.frozen(eq=False)
class _Handle:
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    number: int


class OffloadStore:
    """Holds copies of the tensors in nested tuples, lists and mappings. Other objects are held as they are."""

    def __init__(self, memory_share: float = 1) -> None:
        """`memory_share` is the part of the usual memory that it may take."""
        self.bytes = 0
        self._memory_share = memory_share
        self._trees: dict[Hashable, tuple[list[Any], Any]] = {}
        self._contents: list[Tensor | int] = []  # a tensor, or its offset in the file
        self._file: IO[bytes] | None = None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._trees

    def put(self, key: Hashable, tree: object) -> None:
        leaves, structure = tree_flatten(tree)
        self._trees[key] = [self._stored(leaf) if _is_plain(leaf) else leaf for leaf in leaves], structure

    def get(self, key: Hashable) -> Any:
        """A copy, which the caller may write to."""
        leaves, structure = self._trees[key]
        return tree_unflatten([self._read(leaf) if isinstance(leaf, _Handle) else leaf for leaf in leaves], structure)

    def blank(self, key: Hashable, zeros: dict[object, Tensor]) -> Any:
        """The same with zeros for every tensor, also after `empty`. `zeros` holds those that have been made."""

        def made(handle: _Handle) -> Tensor:
            kind = (handle.shape, handle.dtype, handle.device)
            if kind not in zeros:
                zeros[kind] = torch.zeros(handle.shape, dtype=handle.dtype, device=handle.device)
            return zeros[kind]

        leaves, structure = self._trees[key]
        return tree_unflatten([made(leaf) if isinstance(leaf, _Handle) else leaf for leaf in leaves], structure)

    def empty(self) -> None:
        """Free the tensors, and remember only their shapes."""
        self._contents.clear()
        if self._file is not None:
            self._file.close()

    def _stored(self, tensor: Tensor) -> _Handle:
        self.bytes += tensor.nbytes
        if self.bytes <= self._memory_share * MEMORY_BYTES:
            self._contents.append(tensor.detach().clone())
        else:
            self._contents.append(self._write(tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()))
        return _Handle(tensor.shape, tensor.dtype, tensor.device, len(self._contents) - 1)

    def _write(self, tensor: Tensor) -> int:
        with temporary_errors():
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            offset = self._file.seek(0, 2)
            self._file.write(bytes_of(tensor))
            self._file.flush()
        return offset

    def _read(self, handle: _Handle) -> Tensor:
        content = self._contents[handle.number]
        if isinstance(content, Tensor):
            return content.clone()
        file: Any = self._file
        file.seek(content)
        tensor = torch.empty(handle.shape, dtype=handle.dtype, device="cpu")
        file.readinto(bytes_of(tensor))
        return tensor.to(handle.device)


def _is_plain(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested


class Undo:
    """A context for writes to weights, which are taken back if it ends in an error. The old values are offloaded."""

    def __init__(self) -> None:
        self._store = OffloadStore(memory_share=1 / 16)
        self._written = list[Tensor]()

    def write(self, weight: Tensor, values: Tensor) -> None:
        self._store.put(len(self._written), weight)
        self._written.append(weight)
        _copy(weight, values)

    def __enter__(self) -> "Undo":
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if kind is not None:
            commit([functools.partial(self._restore, k) for k in reversed(range(len(self._written)))])

    def _restore(self, k: int) -> None:
        _copy(self._written[k], self._store.get(k))


def _copy(weight: Tensor, values: Tensor) -> None:
    with torch.inference_mode():  # allows the write whichever mode the weight was made in
        weight.copy_(values)
