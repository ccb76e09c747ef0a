"""Runs a program's steps on torch's threads."""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.datamodel import default_manager

from sparseframe.kernels import LANES, Floats, Kernel, Offsets, advance, subroutine
from sparseframe.kernels.compiler import compile_kernel
from sparseframe.kernels.registers import I64, operation
from sparseframe.layers.fused.kernels import tables

YIELD = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value if os.name == "posix" else 0

_SPINS = 20_000  # after which a thread lets others run: the one that it waits for may have no core


def step_kernel(build: Callable[..., Callable[..., None]]) -> Callable[..., Any]:
    """Compile the body that `build` returns, once for each of its arguments.

    A body takes `source`, `target`, its `own` arguments, the `call`, its `tile`, its `part` of `parts`, and `scratch`.
    """
    return functools.cache(lambda *constants: compile_kernel(build(*constants)))


def pointer_to(kind: Any) -> Any:
    """Return the operation that turns an address into a pointer of that kind."""

    @operation(lambda address: kind)
    def pointer_at(builder: Any, address: Any) -> Any:
        return builder.inttoptr(address, default_manager[kind].get_value_type())

    return pointer_at


floats_at = pointer_to(Floats)
table_at = pointer_to(Offsets)


@subroutine
def width_of(call: Offsets, tile: int) -> int:
    """The least width that holds the tile's tokens. Only the last tile can be narrow."""
    width = tables.WIDEST
    while width > LANES and call[tables.TOKENS] - tile * tables.WIDEST <= width // 2:
        width //= 2
    return width


@subroutine
def share_of(outputs: int, part: int, parts: int) -> tuple[int, int]:
    """The first of a part's outputs, and the end. Steps that share by this can follow each other without a wait."""
    bands = (outputs + tables.BAND - 1) // tables.BAND
    return bands * part // parts * tables.BAND, min(outputs, bands * (part + 1) // parts * tables.BAND)


@operation(lambda pointer, offset: types.float64)
def number_at(builder: Any, pointer: Any, offset: Any) -> Any:
    """Return the float64 whose bits are `pointer[offset]`."""
    return builder.bitcast(builder.load(builder.gep(pointer, [offset])), ir.DoubleType())


@operation(lambda counter: types.int64)
def _acquire(builder: Any, counter: Any) -> Any:
    return builder.load_atomic(counter, "acquire", 8)


@operation(lambda counter: types.void)
def _release(builder: Any, counter: Any) -> None:
    builder.atomic_rmw("add", counter, I64(1), "release")


@operation(lambda function: types.void)
def _call_plain(builder: Any, function: Any) -> None:
    builder.call(builder.inttoptr(function, ir.FunctionType(ir.VoidType(), []).as_pointer()), [])


@operation(lambda *_: types.void)
def _call_step(
    builder: Any, function: Any, source: Any, target: Any, own: Any, call: Any, task: Any, scratch: Any
) -> None:
    share = [builder.load(builder.gep(task, [I64(field)])) for field in (tables.TILE, tables.PART, tables.PARTS)]
    arguments = [source, target, own, call, *share, scratch]
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(function, kind.as_pointer()), arguments)


@functools.cache
def runner() -> Kernel:
    """Tasks are taken in order, and each waits only for earlier ones. So any number of threads gets through them."""

    def run_steps(number: int, scratch: Floats, call: Offsets) -> None:
        task = advance(table_at(call[tables.TASKS]), number * tables.TASK_FIELDS)
        done = advance(call, tables.DONE)
        spins = 0
        while _acquire(done) < task[tables.WAITS_FOR]:
            spins += 1
            if spins > _SPINS and call[tables.YIELD]:
                _call_plain(call[tables.YIELD])

        first = task[tables.TILE] * tables.WIDEST
        width = width_of(call, task[tables.TILE])
        variant = (width < tables.WIDEST) + (2 * width < tables.WIDEST)
        kept = advance(floats_at(call[tables.KEPT]), first * call[tables.KEPT_ROWS])
        if call[tables.PASSING]:
            passing = advance(floats_at(call[tables.PASSING]), first * call[tables.PASSING_ROWS])
        else:
            passing = scratch
            scratch = advance(scratch, tables.WIDEST * call[tables.PASSING_ROWS])
        for at in range(task[tables.FIRST_STEP], task[tables.END_STEP]):
            step = advance(table_at(call[tables.STEPS]), at * tables.STEP_FIELDS)
            source = advance(kept if step[tables.SOURCE_IS_KEPT] else passing, step[tables.SOURCE] * width)
            target = advance(kept if step[tables.TARGET_IS_KEPT] else passing, step[tables.TARGET] * width)
            _call_step(step[variant], source, target, advance(step, tables.OWN), call, task, scratch)
        _release(done)

    return Kernel(run_steps)
