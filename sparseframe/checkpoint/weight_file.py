"""Writes and maps a safetensors file one tensor at a time, which that library does only for a whole file."""

import json
import mmap
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import TensorSpec
from torch import Tensor

from sparseframe.model import paging
from sparseframe.model.layers import dtype_name
from sparseframe.model.offload import OffloadStore

_ALIGNMENT = 64  # bytes, as of torch's own memory
_LENGTH = struct.Struct("<Q")
_MEMORY_SHARE = 2
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "I8": torch.int8}

LARGEST_COPY = 2**25  # bytes; a copy of more, as of an embedding table, would be the peak of the whole load


class Writer:
    """Tensors that lie in the memory of the `lasting` ones are written from there. Others wait in an offload store."""

    def __init__(self, lasting: Iterable[Tensor]) -> None:
        self._lasting = {tensor.untyped_storage().data_ptr() for tensor in lasting}
        self._store = OffloadStore(_MEMORY_SHARE)
        self._tensors: dict[str, Tensor] = {}  # those in the store are on the meta device

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if tensor.untyped_storage().data_ptr() not in self._lasting:
                self._store.put(name, _plain(tensor))
                tensor = torch.empty_like(tensor, device="meta")
            self._tensors[name] = tensor

    def write(self, path: Path, metadata: Mapping[str, str]) -> None:
        """The format allows no gaps, so those come first whose sizes keep the next one aligned."""
        tensors = self._tensors
        names = sorted(tensors, key=lambda k: (tensors[k].nbytes % _ALIGNMENT > 0, -tensors[k].element_size(), k))
        header: dict[str, Any] = {"__metadata__": dict(metadata)}
        end = 0
        for name in names:
            tensor = tensors[name]
            spec = TensorSpec(dtype=dtype_name(tensor.dtype), shape=tensor.shape, data_ptr=0, data_len=tensor.nbytes)
            header[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": [end, end := end + tensor.nbytes]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-(_LENGTH.size + len(text)) % _ALIGNMENT)
        with path.open("wb") as file:
            file.write(_LENGTH.pack(len(text)) + text)
            for name in names:
                tensor = self._store.get(name) if name in self._store else _plain(tensors[name])
                file.write(paging.bytes_of(tensor))


class Mapped:
    """A private mapping of a file that safetensors has checked. A write to its tensors does not reach the file."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        self._start = _LENGTH.size + _LENGTH.unpack_from(self._pages)[0]
        self._header = json.loads(self._pages[_LENGTH.size : self._start])

    def tensor(self, name: str) -> Tensor | None:
        """None if a copy is better."""
        record = self._header[name]
        dtype = _DTYPES.get(record["dtype"])
        start, end = (self._start + offset for offset in record["data_offsets"])
        is_aligned = dtype and not start % (dtype.itemsize if end - start > LARGEST_COPY else _ALIGNMENT)
        if dtype is None or not is_aligned or end - start < paging.SMALLEST:
            return None
        count = (end - start) // dtype.itemsize
        return torch.frombuffer(self._pages, dtype=dtype, count=count, offset=start).view(record["shape"])

    def drop_pages(self) -> None:
        """Those that checks have read. No tensor may have been written to yet."""
        self._pages.madvise(mmap.MADV_DONTNEED)


def _plain(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
