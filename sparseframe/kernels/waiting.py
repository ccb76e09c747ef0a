"""Counters that threads share: to hand out work, and to wait until it is done."""

import ctypes
import os
from typing import Any

from llvmlite import ir
from numba import types

from sparseframe.kernels.compiler import Offsets, subroutine
from sparseframe.kernels.registers import I64, operation

_yield = ctypes.CDLL("kernel32").SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield
YIELD = ctypes.cast(_yield, ctypes.c_void_p).value or 0
"""The address of the function that lets other threads run. Cached code cannot hold it, so it is an argument."""

_SPINS = 20_000  # after which a thread lets others run: the one that it waits for may have no core


@operation(lambda counter: types.int64)
def take_number(builder: Any, counter: Any) -> Any:
    return builder.atomic_rmw("add", counter, I64(1), "monotonic")


@operation(lambda counter: types.int64)
def acquire(builder: Any, counter: Any) -> Any:
    return builder.load_atomic(counter, "acquire", 8)


@operation(lambda counter, count: types.void)
def count_done(builder: Any, counter: Any, count: Any) -> None:
    builder.atomic_rmw("add", counter, count, "release")


@operation(lambda function: types.void)
def _call_plain(builder: Any, function: Any) -> None:
    builder.call(builder.inttoptr(function, ir.FunctionType(ir.VoidType(), []).as_pointer()), [])


@subroutine
def wait_until(done: Offsets, count: int, let_others_run: int) -> None:
    spins = 0
    while acquire(done) < count:
        spins += 1
        if spins > _SPINS:
            _call_plain(let_others_run)
