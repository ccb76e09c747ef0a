"""Keeps a search's memory near what it holds."""

import mmap
import os
import tempfile

import torch
from torch import Tensor

from sparseframe.checkpoint.folder import file_errors
from sparseframe.model import heap
from sparseframe.model.batch import Batch
from sparseframe.model.offload import MEMORY_BYTES
from sparseframe.model.reports import Progress

_HEAVY = "weigh", "refit", "calibrate", "distil", "time"  # the stages that need much memory


def on_disk(batches: list[Batch]) -> list[Batch]:
    """With their large tensors, such as pictures, in a temporary file. What a step has read of it is given back."""
    size = sum(tensor.nbytes for batch in batches for tensor in batch.tensors if tensor.nbytes >= heap.SMALL)
    if size <= MEMORY_BYTES or not hasattr(mmap, "MADV_DONTNEED"):
        return batches
    starts = {}
    with file_errors(f"cannot keep the data in {tempfile.gettempdir()}"), tempfile.TemporaryFile() as file:
        for tensor in (tensor for batch in batches for tensor in batch.tensors if tensor.nbytes >= heap.SMALL):
            starts[tensor] = file.seek(-file.tell() % mmap.PAGESIZE, os.SEEK_CUR)
            file.write(tensor.flatten().view(torch.uint8).numpy().data)
        file.flush()
        heap.mapped_files.add(pages := mmap.mmap(file.fileno(), 0))

    def mapped(tensor: Tensor) -> Tensor:
        if tensor not in starts:
            return tensor
        return torch.frombuffer(pages, dtype=tensor.dtype, count=tensor.numel(), offset=starts[tensor]).view_as(tensor)

    return [batch.mapped(mapped) for batch in batches]


class Trimmer:
    """Stands before a progress callback, and gives freed memory back."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def __call__(self, stage: str, done: int, total: int) -> None:
        if not done and stage in _HEAVY:
            heap.release_memory()
        heap.trim_at_times()
        self._progress(stage, done, total)
