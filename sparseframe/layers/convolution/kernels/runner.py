"""Runs a program's steps on torch's threads."""

import functools
from typing import Any

from llvmlite import ir
from numba import types

from sparseframe.kernels import Floats, Kernel, Offsets, advance, subroutine
from sparseframe.kernels.registers import I64, operation
from sparseframe.kernels.waiting import acquire, count_done, take_number, wait_until
from sparseframe.layers.fused.kernels.runner import floats_at
from sparseframe.layers.fused.kernels.tables import WIDEST

WIDTH = WIDEST  # pixels of a tile

# A buffer lies in a space, at an offset that may grow with the tile and with the first image. All count floats.
SPACE, OFFSET, PER_TILE, PER_IMAGE, BUFFER_FIELDS = range(5)
PASSING, KEPT, FIRST_TENSOR = range(3)  # the spaces: the thread's own, one for all tiles, and the call's tensors

# A step: its function, three buffers, and its own arguments.
OWN = 1 + 3 * BUFFER_FIELDS
MOST_ARGUMENTS = 16  # every step gets that many, and C lets it ignore the last ones
STEP_FIELDS = OWN + MOST_ARGUMENTS

# A stage: its first step, the count of its parts and of the steps in each, and the pixels of an image there. Each part
# of each tile is a task.
FIRST_STEP, PARTS, STEPS, PIXELS, STAGE_FIELDS = range(5)

# A call: its count of finished tasks on a cache line of its own, and the address of each space. After those, each
# share has the count of its tasks that were taken, for each stage.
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
def _buffer(fields: Offsets, spaces: tuple[Floats, Floats, Offsets], tile: int, first_image: int) -> Floats:
    passing, kept, call = spaces
    space = fields[SPACE]
    start = passing if space == PASSING else kept if space == KEPT else floats_at(call[SPACES + space])
    return advance(start, fields[OFFSET] + tile * fields[PER_TILE] + first_image * fields[PER_IMAGE])


@subroutine
def _run_task(
    steps: Offsets, stage: Offsets, spaces: Any, task: int, first_image: int, images: int, scratch: Floats
) -> None:
    part, tile = divmod(task, (images * stage[PIXELS] + WIDTH - 1) // WIDTH)
    first = stage[FIRST_STEP] + part * stage[STEPS]
    for at in range(first, first + stage[STEPS]):
        step = advance(steps, at * STEP_FIELDS)
        source = _buffer(advance(step, 1), spaces, tile, first_image)
        target = _buffer(advance(step, 1 + BUFFER_FIELDS), spaces, tile, first_image)
        other = _buffer(advance(step, 1 + 2 * BUFFER_FIELDS), spaces, tile, first_image)
        _call_step(step, tile, images, source, target, other, scratch)


@functools.cache
def runner() -> Kernel:
    """Threads either work on `shares` of one chunk of images, or without any, each takes a chunk alone.

    A thread starts each stage with the same share, whose pixels are in its cache, and then helps with the others. So
    any number of threads gets through them. Its memory is the steps' scratch, then the passing buffers, and then the
    kept ones if it works alone.
    """

    def run_convolutions(
        number: int,
        scratch: Floats,
        call: Offsets,
        first_image: int,
        end_image: int,
        chunk: int,
        steps: Offsets,
        stages: Offsets,
        stage_count: int,
        shares: int,
        taken_at: int,
        passing_at: int,
        kept_at: int,
        let_others_run: int,
    ) -> None:
        kept = floats_at(call[SPACES + KEPT]) if shares else advance(scratch, kept_at)
        spaces = advance(scratch, passing_at), kept, call
        first_image += 0 if shares else number * chunk
        images = min(chunk, end_image - first_image)

        so_far = 0
        for position in range(stage_count):
            stage = advance(stages, position * STAGE_FIELDS)
            tasks = (images * stage[PIXELS] + WIDTH - 1) // WIDTH * stage[PARTS]
            if not shares:
                for task in range(tasks):
                    _run_task(steps, stage, spaces, task, first_image, images, scratch)
                continue
            finished = 0
            for turn in range(number, number + shares):
                share = turn % shares
                taken = advance(call, taken_at + share * stage_count + position)
                first, end = tasks * share // shares, tasks * (share + 1) // shares
                while first + acquire(taken) < end:
                    task = first + take_number(taken)
                    if task >= end:
                        break
                    _run_task(steps, stage, spaces, task, first_image, images, scratch)
                    finished += 1
            so_far += tasks
            count_done(advance(call, DONE), finished)
            wait_until(advance(call, DONE), so_far, let_others_run)

    return Kernel(run_convolutions)
