"""Runs some operations on a batch, in one call of the kernels."""

from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparseframe.kernels.threads import Scratch, thread_count
from sparseframe.kernels.waiting import YIELD
from sparseframe.layers.convolution.form import memory_format
from sparseframe.layers.convolution.graph import Map, Operation
from sparseframe.layers.convolution.kernels import runner
from sparseframe.layers.convolution.schedule import Schedule, tiles_of
from sparseframe.layers.convolution.steps import Steps

_CHUNK_FLOATS = 2**21  # that the images which go through all steps together may keep; then they stay in the L3 cache
_OWN_FLOATS = 2**23  # with more, threads share each image
_LASTING_FLOATS = 2**24  # more than that are freed after each call
_CHUNK_PIXELS = 2**22
_LINE = 16  # floats

_memory = Scratch()


class _Job(NamedTuple):
    """One `run` takes so many `images`, and has the addresses of what is `alive`."""

    run: Callable[..., None]
    images: int
    shared_floats: int
    counters: bytes
    alive: object


class Program:
    """For any count of images, each of the sizes that the maps have. Several threads may call it at once."""

    def __init__(self, operations: Sequence[Operation], given: Sequence[Map], wanted: Sequence[Map]) -> None:
        self._given = given
        self._wanted = wanted
        self._operations = operations
        self._steps = Steps(operations, given, wanted, 1, 1)
        self._schedule = schedule = Schedule(self._steps.steps)
        pixels = max(step.target.pixels for step in self._steps.steps)
        for_an_image = max(1, schedule.kept_places(runner.WIDTH)[1] // runner.WIDTH)
        self._chunk = max(1, min(_CHUNK_FLOATS // for_an_image, _CHUNK_PIXELS // pixels))
        self._jobs: dict[tuple[int, int], _Job] = {}

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        """Nothing is checked here: they are float32, on the CPU, and of the right shapes."""
        images = len(tensors[0])
        inputs = [
            x.contiguous(memory_format=memory_format(own.is_channels_last))
            for x, own in zip(tensors, self._given, strict=True)
        ]
        outputs = [empty((images, *own.shape[1:]), own.is_channels_last) for own in self._wanted]
        key = images, thread_count()
        job = self._jobs.get(key) or self._jobs.setdefault(key, self._job(*key))
        memory = _memory if job.shared_floats <= _LASTING_FLOATS else Scratch()
        fields = array("q", [0] * (runner.SPACES + runner.KEPT) + [memory.reserve(4 * job.shared_floats)])
        fields.extend(map(Tensor.data_ptr, inputs + outputs))
        fields.frombytes(job.counters)
        for first in range(0, images, job.images):
            call = fields[:]
            job.run(call.buffer_info()[0], first, images)
        return outputs

    def _job(self, images: int, threads: int) -> _Job:
        """Threads that each take whole images never wait, and pass nothing between cores."""
        steps, schedule = self._steps, self._schedule
        is_even = not images % threads or images > 4 * threads
        is_shared = not is_even or schedule.kept_places(self._chunk)[1] > _OWN_FLOATS
        chunks = -(-images // self._chunk)
        chunk = -(-images // (chunks if is_shared else chunks + -chunks % threads))
        pixels = (each.target.pixels for each in self._operations if each.kind == "convolution")
        if is_shared and any(tiles_of(chunk, own) < threads for own in pixels):
            steps = Steps(self._operations, self._given, self._wanted, chunk, threads)
            schedule = Schedule(steps.steps)
        kept, floats = schedule.kept_places(chunk)
        table, stages = schedule.step_table(kept), schedule.stage_table()
        taken_at = runner.SPACES + runner.FIRST_TENSOR + len(self._given) + len(self._wanted)
        passing_at = steps.scratch_floats + -steps.scratch_floats % _LINE
        kept_at = passing_at + schedule.passing_floats
        tables = table.ctypes.data, stages.ctypes.data, len(stages)
        arguments = chunk, *tables, threads * is_shared, taken_at, passing_at, kept_at, YIELD
        if is_shared:
            run = runner.runner().job(threads, threads, kept_at, arguments)
            return _Job(run, chunk, floats, bytes(8 * threads * len(stages)), (steps, table, stages))
        run = runner.runner().job(-(-images // chunk), threads, kept_at + floats, arguments)
        return _Job(run, images, 0, b"", (table, stages))


def empty(shape: Sequence[int], channels_last: bool) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu", memory_format=memory_format(channels_last))
