"""Runs some operations on a batch, in one call of the kernels."""

from array import array
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sparseframe.kernels.threads import Scratch, thread_count
from sparseframe.layers.convolution.form import memory_format
from sparseframe.layers.convolution.graph import Map, Operation
from sparseframe.layers.convolution.kernels import runner
from sparseframe.layers.convolution.schedule import Schedule
from sparseframe.layers.convolution.steps import Steps
from sparseframe.layers.fused.kernels.runner import YIELD

_CHUNK_FLOATS = 2**21  # that the images which go through all steps together may keep; then they stay in the L3 cache
_OWN_FLOATS = 2**23  # with more, threads share each image
_LASTING_FLOATS = 2**24  # more than that are freed after each call
_CHUNK_PIXELS = 2**22
_LINE = 16  # floats

_memory = Scratch()


class Program:
    """For any count of images, each of the sizes that the maps have. Several threads may call it at once."""

    def __init__(self, operations: Sequence[Operation], given: Sequence[Map], wanted: Sequence[Map]) -> None:
        self._given = given
        self._wanted = wanted
        self._steps = Steps(operations, given, wanted)
        self._schedule = schedule = Schedule(self._steps.steps)
        pixels = max(step.target.pixels for step in self._steps.steps)
        for_an_image = max(1, schedule.kept_places(runner.WIDTH)[1] // runner.WIDTH)
        self._chunk = max(1, min(_CHUNK_FLOATS // for_an_image, _CHUNK_PIXELS // pixels))
        kept, self._kept_floats = schedule.kept_places(self._chunk)
        self._table = schedule.step_table(kept)
        self._jobs: dict[tuple[int, int], tuple[Callable[..., None], int, bool, object]] = {}

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        """Nothing is checked here: they are float32, on the CPU, and of the right shapes."""
        images = len(tensors[0])
        inputs = [
            x.contiguous(memory_format=memory_format(own.is_channels_last))
            for x, own in zip(tensors, self._given, strict=True)
        ]
        outputs = [empty((images, *own.shape[1:]), own.is_channels_last) for own in self._wanted]
        key = images, thread_count()
        job, chunk, is_shared, _ = self._jobs.get(key) or self._jobs.setdefault(key, self._job(*key))
        memory = _memory if self._kept_floats <= _LASTING_FLOATS else Scratch()
        kept = memory.reserve(4 * self._kept_floats) if is_shared else 0
        fields = [0] * (runner.SPACES + runner.KEPT) + [kept, *map(Tensor.data_ptr, inputs + outputs)]
        for first in range(0, images, chunk if is_shared else images):
            call = array("q", fields)
            job(call.buffer_info()[0], first, images)
        return outputs

    def _job(self, images: int, threads: int) -> tuple[Callable[..., None], int, bool, object]:
        """Threads that each take whole images never wait, and pass nothing between cores."""
        is_even = not images % threads or images > 4 * threads
        is_shared = not is_even or self._kept_floats > _OWN_FLOATS
        chunks = -(-images // self._chunk)
        chunk = -(-images // (chunks if is_shared else chunks + -chunks % threads))
        tasks = self._schedule.task_table(chunk, threads if is_shared else 1)
        passing_at = self._steps.scratch_floats + -self._steps.scratch_floats % _LINE
        kept_at = passing_at + self._schedule.passing_floats
        own_tasks = 0 if is_shared else len(tasks)
        arguments = chunk, self._table.ctypes.data, tasks.ctypes.data, own_tasks, passing_at, kept_at, YIELD
        count = len(tasks) if is_shared else -(-images // chunk)
        job = runner.runner().job(count, threads, kept_at + (0 if is_shared else self._kept_floats), arguments)
        return job, chunk, is_shared, tasks


def empty(shape: Sequence[int], channels_last: bool) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu", memory_format=memory_format(channels_last))
