"""Runs a program's steps on torch's threads."""

import functools
import struct
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.datamodel import default_manager

from sparseframe.kernels import Floats, Kernel, Offsets, advance, subroutine
from sparseframe.kernels.compiler import compile_kernel
from sparseframe.kernels.registers import operation
from sparseframe.kernels.waiting import count_done, wait_until
from sparseframe.layers.fused.kernels import tables


def step_kernel(build: Callable[..., Callable[..., None]]) -> Callable[..., Any]:
    """Compile the body that `build` returns, once for each of its arguments.

    A body takes `source`, `target`, its `own` arguments, the `call`, the `task`, its `tile`, and `scratch`.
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
    is_last = (tile + 1) * tables.WIDEST >= call[tables.TOKENS]
    return call[tables.LAST_WIDTH] if is_last else tables.WIDEST


@subroutine
def _has_first_token(call: Offsets, tile: int) -> bool:
    positions = table_at(call[tables.POSITION_OF])
    found = False
    for token in range(tile * tables.WIDEST, min((tile + 1) * tables.WIDEST, call[tables.TOKENS])):
        found |= positions[token] == 0
    return found


@subroutine
def share_of(outputs: int, task: Offsets) -> tuple[int, int]:
    """The first of the task's outputs, and the end. Steps that share by this can follow each other without a wait."""
    part, parts, band = task[tables.PART], task[tables.PARTS], task[tables.BAND]
    bands = (outputs + band - 1) // band
    return min(outputs, bands * part // parts * band), min(outputs, bands * (part + 1) // parts * band)


def bits_of(number: float) -> int:
    """As `number_at` reads them."""
    return int(struct.unpack("q", struct.pack("d", number))[0])


@operation(lambda pointer, offset: types.float64)
def number_at(builder: Any, pointer: Any, offset: Any) -> Any:
    """Return the float64 whose bits are `pointer[offset]`."""
    return builder.bitcast(builder.load(builder.gep(pointer, [offset])), ir.DoubleType())


@operation(lambda *_: types.void)
def _call_step(
    builder: Any, function: Any, source: Any, target: Any, own: Any, call: Any, task: Any, tile: Any, scratch: Any
) -> None:
    arguments = [source, target, own, call, task, tile, scratch]
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(function, kind.as_pointer()), arguments)


@functools.cache
def runner() -> Kernel:
    """Tasks are taken in order, and each waits only for earlier ones. So any number of threads gets through them."""

    def run_steps(number: int, scratch: Floats, call: Offsets) -> None:
        task = advance(table_at(call[tables.TASKS]), number * tables.TASK_FIELDS)
        done = advance(call, tables.DONE)
        wait_until(done, task[tables.WAITS_FOR], call[tables.YIELD])

        passing, first_passing = floats_at(call[tables.PASSING]), 0
        if not call[tables.PASSING]:
            passing, first_passing = scratch, task[tables.FIRST_TILE]
            scratch = advance(scratch, task[tables.TILES] * tables.WIDEST * call[tables.PASSING_ROWS])
        steps = table_at(call[tables.STEPS])
        first = task[tables.FIRST_STEP]
        while first < task[tables.END_STEP]:
            takes_group = steps[first * tables.STEP_FIELDS + tables.TAKES_GROUP]
            end = first + 1  # a tile goes through as many steps as it can, while it is in the cache
            while end < task[tables.END_STEP] and steps[end * tables.STEP_FIELDS + tables.TAKES_GROUP] == takes_group:
                end += 1
            for tile in range(
                task[tables.FIRST_TILE], task[tables.FIRST_TILE] + (1 if takes_group else task[tables.TILES])
            ):
                width = width_of(call, tile)
                variant = (width < tables.WIDEST) + (2 * width < tables.WIDEST)
                kept = advance(floats_at(call[tables.KEPT]), tile * tables.WIDEST * call[tables.KEPT_ROWS])
                passed = advance(passing, (tile - first_passing) * tables.WIDEST * call[tables.PASSING_ROWS])
                for at in range(first, end):
                    step = advance(steps, at * tables.STEP_FIELDS)
                    if step[tables.IS_FOR_FIRST_TOKENS] and not _has_first_token(call, tile):
                        continue
                    source = advance(kept if step[tables.SOURCE_IS_KEPT] else passed, step[tables.SOURCE] * width)
                    target = advance(kept if step[tables.TARGET_IS_KEPT] else passed, step[tables.TARGET] * width)
                    _call_step(step[variant], source, target, advance(step, tables.OWN), call, task, tile, scratch)
            first = end
        count_done(done, 1)

    return Kernel(run_steps)
