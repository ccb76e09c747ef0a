"""Rounds contiguous float32 rows on the CPU as `round_inputs` does, in one pass."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

_VALUES_PER_TASK = 2**15


def rounded(x: Tensor) -> Tensor:
    """The codes times their steps."""
    result = torch.empty_like(x)
    _run(x, result.data_ptr(), 0)
    return result


def as_codes(x: Tensor) -> tuple[Tensor, Tensor]:
    """The int8 codes of a matrix, and a column of steps."""
    codes, steps = torch.empty_like(x, dtype=torch.int8), x.new_empty(len(x), 1)
    _run(x, steps.data_ptr(), codes.data_ptr())
    return codes, steps


def _run(x: Tensor, result: int, codes: int) -> None:
    _job(x.numel(), x.shape[-1], not codes, _thread_count()())(x.data_ptr(), result, codes)


@functools.cache
def _thread_count() -> Callable[[], int]:
    from sparseframe.kernels import thread_count

    return thread_count


@functools.lru_cache(256)
def _job(size: int, inputs: int, as_floats: bool, threads: int) -> Callable[..., None]:
    from sparseframe.narrow.kernels import rounder

    rows, share = size // inputs, max(1, _VALUES_PER_TASK // inputs)
    return rounder(as_floats).job(-(-rows // share), threads, inputs // 4 + 1, (rows, share, inputs))
