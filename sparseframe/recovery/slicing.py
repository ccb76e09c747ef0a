"""Cuts batches that are too slow for a budget of time into smaller ones."""

import operator
import time
from collections.abc import Iterator

import attrs
from torch import nn

from sparseframe.calibration.data import Data
from sparseframe.model.batch import Batch
from sparseframe.model.fast_matmul import FastMatmuls
from sparseframe.model.outputs import outputs_of

_FORWARDS = 64  # that the budget should hold: measuring and tracing take about 12, and a step 4
_TOLERANCE = 1e-3


def sliced_to_fit(data: Data, teacher: nn.Module, seconds: float, notes: list[str]) -> Data:
    """The same examples, in batches that leave time for steps, if the model computes each example by itself."""
    rows = data.group.first(lambda: _affordable_rows(teacher, data.probe, seconds / _FORWARDS))
    if rows is None:
        return data
    notes.append(f"The batches were cut to {rows} of their {data.probe.shape[0]} examples each, to fit the time.")
    batches = [part for batch in data.batches for part in _slices(batch, rows)]
    most = max(data.group.gather(lambda: len(batches)))
    return attrs.evolve(data, batches=batches, probe=next(_slices(data.probe, rows)), most=most)


def _affordable_rows(model: nn.Module, batch: Batch, seconds: float) -> int | None:
    """None if the whole batch takes no more than `seconds`, or cannot be cut. Finding out takes a few times those."""
    if not _has_rows(batch) or batch.shape[0] == 1:
        return None
    rows = 1
    total = batch.shape[0]
    earlier = None
    while True:
        part = next(_slices(batch, rows))
        start = time.monotonic()
        try:
            with FastMatmuls():
                scores = outputs_of(part.run(model), model, part).scores
        except Exception:  # its first axis does not count examples
            return None
        spent = time.monotonic() - start
        if spent * total / rows <= seconds or len(scores) != rows:
            return None
        if earlier is not None:
            if (scores[: len(earlier)] - earlier).norm() > _TOLERANCE * earlier.norm():
                return None
            if spent > seconds:
                return len(earlier)
        rows = min(2 * rows, total)
        earlier = scores


def _has_rows(batch: Batch) -> bool:
    tensors = batch.tensors
    return bool(tensors) and all(tensor.dim() and tensor.shape[:1] == batch.shape[:1] for tensor in tensors)


def _slices(batch: Batch, rows: int) -> Iterator[Batch]:
    if not _has_rows(batch):
        yield batch
        return
    for start in range(0, batch.shape[0], rows):
        yield batch.mapped(operator.itemgetter(slice(start, start + rows)))
