"""Rounds contiguous float32 rows on the CPU as `round_inputs` does, in one pass."""

import functools
from array import array
from collections.abc import Callable

import torch
from torch import Tensor

_VALUES_PER_TASK = 2**15


def rounded(x: Tensor) -> tuple[Tensor, bool]:
    """The codes times their steps, and whether any row has become NaN."""
    result = torch.empty_like(x)
    flag = array("b", [0])
    round_into(x, result, flag.buffer_info()[0])
    return result, bool(flag[0])


def round_into(x: Tensor, result: Tensor, flag: int) -> None:
    """`flag` is the address of a byte, which is set if a row becomes NaN."""
    _job(x.numel(), x.shape[-1], True, _thread_count()())(x.data_ptr(), result.data_ptr(), flag)


def as_codes(x: Tensor) -> tuple[Tensor, Tensor]:
    """The int8 codes of a matrix, and a column of steps."""
    codes = torch.empty_like(x, dtype=torch.int8)
    steps = x.new_empty(len(x), 1)
    _job(x.numel(), x.shape[-1], False, _thread_count()())(x.data_ptr(), steps.data_ptr(), codes.data_ptr())
    return codes, steps


@functools.cache
def _thread_count() -> Callable[[], int]:
    from sparseframe.kernels import thread_count

    return thread_count


@functools.lru_cache(256)
def _job(size: int, inputs: int, as_floats: bool, threads: int) -> Callable[..., None]:
    from sparseframe.layers.low_precision.kernels import rounder

    rows = size // inputs
    span = max(1, _VALUES_PER_TASK // inputs)
    return rounder(as_floats).job(-(-rows // span), threads, inputs // 4 + 1, (rows, span, inputs))
