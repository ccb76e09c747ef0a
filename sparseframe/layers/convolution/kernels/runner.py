"""Runs a program's steps on torch's threads."""

import functools
from typing import Any

from llvmlite import ir
from numba import types

from sparseframe.kernels import Floats, Kernel, Offsets, advance, subroutine
from sparseframe.kernels.registers import I64, operation
from sparseframe.layers.fused.kernels.runner import count_done, floats_at, wait_until
from sparseframe.layers.fused.kernels.tables import WIDEST

WIDTH = WIDEST  # pixels of a tile

# A buffer lies in a space, at an offset that may grow with the tile and with the first image. All count floats.
SPACE, OFFSET, PER_TILE, PER_IMAGE, BUFFER_FIELDS = range(5)
PASSING, KEPT, FIRST_TENSOR = range(3)  # the spaces: the thread's own, one for all tiles, and the call's tensors

# A step: its function, three buffers, and its own arguments.
OWN = 1 + 3 * BUFFER_FIELDS
MOST_ARGUMENTS = 16  # every step gets that many, and C lets it ignore the last ones
STEP_FIELDS = OWN + MOST_ARGUMENTS

# A task: a run of steps, the pixels of an image there, its share of the tiles, and the tasks that must be done first.
FIRST_STEP, END_STEP, PIXELS, PART, PARTS, WAITS_FOR, TASK_FIELDS = range(7)

# A call: its count of finished tasks on a cache line of its own, and then the address of each space.
DONE, SPACES = 8, 16


@operation(lambda *_: types.void)
def _call_step(
    builder: Any, step: Any, tile: Any, images: Any, source: Any, target: Any, other: Any, scratch: Any
) -> None:
    own = [builder.load(builder.gep(step, [I64(k)])) for k in range(OWN, STEP_FIELDS)]
    arguments = [tile, images, source, target, other, scratch, *own]
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(builder.load(step), kind.as_pointer()), arguments)


@subroutine
def _buffer(fields: Offsets, call: Offsets, passing: Floats, kept: Floats, tile: int, first_image: int) -> Floats:
    space = fields[SPACE]
    start = passing if space == PASSING else kept if space == KEPT else floats_at(call[SPACES + space])
    return advance(start, fields[OFFSET] + tile * fields[PER_TILE] + first_image * fields[PER_IMAGE])


@functools.cache
def runner() -> Kernel:
    """Threads either share the tasks of one chunk of images, or each does all of its `own_tasks` for a chunk alone.

    A thread's memory is the steps' scratch, then the passing buffers, and then the kept ones if it works alone.
    """

    def run_convolutions(
        number: int,
        scratch: Floats,
        call: Offsets,
        first_image: int,
        end_image: int,
        chunk: int,
        steps: Offsets,
        tasks: Offsets,
        own_tasks: int,
        passing_at: int,
        kept_at: int,
        let_others_run: int,
    ) -> None:
        passing = advance(scratch, passing_at)
        if own_tasks:
            first_task, end_task = 0, own_tasks
            first_image += number * chunk
            kept = advance(scratch, kept_at)
        else:
            first_task, end_task = number, number + 1
            kept = floats_at(call[SPACES + KEPT])
            wait_until(advance(call, DONE), tasks[number * TASK_FIELDS + WAITS_FOR], let_others_run)
        images = min(chunk, end_image - first_image)

        for task_number in range(first_task, end_task):
            task = advance(tasks, task_number * TASK_FIELDS)
            tiles = (images * task[PIXELS] + WIDTH - 1) // WIDTH
            for tile in range(tiles * task[PART] // task[PARTS], tiles * (task[PART] + 1) // task[PARTS]):
                for at in range(task[FIRST_STEP], task[END_STEP]):
                    step = advance(steps, at * STEP_FIELDS)
                    source = _buffer(advance(step, 1), call, passing, kept, tile, first_image)
                    target = _buffer(advance(step, 1 + BUFFER_FIELDS), call, passing, kept, tile, first_image)
                    other = _buffer(advance(step, 1 + 2 * BUFFER_FIELDS), call, passing, kept, tile, first_image)
                    _call_step(step, tile, images, source, target, other, scratch)
        count_done(advance(call, DONE))

    return Kernel(run_convolutions)
