"""Keeps a search's memory near what it holds."""

from sparseframe.model import heap, paging
from sparseframe.model.batch import Batch
from sparseframe.model.offload import MEMORY_BYTES
from sparseframe.model.reports import Progress

_HEAVY = "weigh", "refit", "calibrate", "distil", "time"  # the stages that need much memory


def on_disk(batches: list[Batch]) -> list[Batch]:
    """With their large tensors, such as pictures, paged. What a step has read of those is given back."""
    size = sum(tensor.nbytes for batch in batches for tensor in batch.tensors if tensor.nbytes >= paging.SMALLEST)
    return batches if size <= MEMORY_BYTES else [batch.mapped(paging.paged) for batch in batches]


class Trimmer:
    """Stands before a progress callback, and gives freed memory back."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def __call__(self, stage: str, done: int, total: int) -> None:
        if not done and stage in _HEAVY:
            heap.release_memory()
        heap.trim_at_times()
        self._progress(stage, done, total)
