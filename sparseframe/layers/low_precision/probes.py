"""Times kernels once on this machine, since their estimates were fitted on others.

A few rows wait for memory, and their estimates go by bytes everywhere. With more, the instructions decide.
"""

import hashlib
import math
import os
import struct
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import sparseframe
from sparseframe.host.switches import uses_kernels
from sparseframe.layers.low_precision.prepared import Prepared
from sparseframe.torch_private import is_watched

FEWEST_ROWS = 8
_MANY_ROWS = 128
_SMALLEST = 2**18  # weights; a smaller layer's time is mostly Python's
_SIDE = 1024
_ROUNDS = 7
_FACTOR = struct.Struct("d")
_known: dict[str, float] = {}


def can_probe(codes: Tensor) -> bool:
    is_wanted = os.environ.get("SPARSEFRAME_PROBES", "1") != "0"
    return is_wanted and codes.is_cpu and codes.shape.numel() >= _SMALLEST and uses_kernels() and not is_watched()


def sample_of(entries: Tensor) -> Tensor:
    """A corner of a COO matrix."""
    shape = [min(size, _SIDE) for size in entries.shape]
    rows, columns = indices = entries.indices()
    inside = (rows < shape[0]) & (columns < shape[1])
    parts = indices[:, inside], entries.values()[inside], shape
    return torch.sparse_coo_tensor(*parts, is_coalesced=True, check_invariants=False)


def probed_rows(rows: int) -> int:
    return FEWEST_ROWS if rows * rows < FEWEST_ROWS * _MANY_ROWS else _MANY_ROWS


def kind_of(shape: torch.Size, count: int) -> tuple[int, ...]:
    """Weights share their probes if their samples have about the same shape, and they about the same density."""
    return *(min(size, _SIDE).bit_length() for size in shape), round(math.log2(max(1, count) / shape.numel()) - 0.25)


def seconds(weight: Prepared, rows: int) -> float:
    """The least of a few calls, since whatever else runs only adds to it."""
    x = torch.randn(
        rows, weight.form.shape[1], generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu"
    )
    times = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        weight.linear(x, None)
        times.append(time.perf_counter() - start)
    return min(times)


def remembered(key: object, measure: Callable[[], float]) -> float:
    """It is kept beside the compiled kernels, for this processor and count of threads."""
    from sparseframe.kernels.cache import CacheFile
    from sparseframe.kernels.processor import TARGET

    machine = TARGET, torch.cpu.get_capabilities().get("cpu_name"), torch.get_num_threads()
    about = repr((key, machine, torch.__version__, sparseframe.__version__))
    if about not in _known:
        file = CacheFile(f"probe_{hashlib.sha256(about.encode()).hexdigest()[:16]}", Path(__file__))
        if (content := file.read()) is None:
            file.write(content := _FACTOR.pack(measure()))
        (_known[about],) = _FACTOR.unpack(content)
    return _known[about]
