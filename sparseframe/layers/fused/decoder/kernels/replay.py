"""Runs stages of recorded launches in one call."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from sparseframe.kernels import Kernel, Offsets, advance
from sparseframe.kernels.threads import Launch, call_body
from sparseframe.kernels.waiting import YIELD, count_done, wait_until
from sparseframe.layers.fused.kernels.runner import table_at

_FUNCTION, _NUMBER, _WAITS_FOR, _ARGUMENTS, _FIELDS = range(5)
_MOST_ARGUMENTS = 20  # every function gets that many, and C lets it ignore the last ones
_LINE = 8  # fields in a cache line


class Replay:
    """A stage's launches may run side by side, once the stage before is done. One thread may use it at a time."""

    def __init__(self, stages: Sequence[Sequence[Launch]], threads: int) -> None:
        self._launches = list(itertools.chain.from_iterable(stages))
        self._arguments = np.zeros((len(self._launches), _MOST_ARGUMENTS), np.int64)
        for row, launch in zip(self._arguments, self._launches, strict=True):
            row[: len(launch.arguments)] = launch.arguments
        addresses = itertools.count(self._arguments.ctypes.data, self._arguments.strides[0])
        tasks: list[tuple[int, ...]] = []
        for stage in stages:
            done = len(tasks)
            for launch, address in zip(stage, addresses, strict=False):
                tasks += [(launch.address, number, done, address) for number in range(launch.tasks)]
        self._tasks = np.array(tasks, np.int64)
        self._done = np.zeros(2 * _LINE, np.int64)
        arguments = self._tasks.ctypes.data, self._done[_LINE:].ctypes.data, YIELD
        self._job = _runner().job(len(tasks), threads, max(each.scratch_floats for each in self._launches), arguments)

    def __call__(self) -> None:
        self._done[_LINE] = 0
        self._job()


@functools.cache
def _runner() -> Kernel:
    def replay(number: int, scratch: int, tasks: Offsets, done: Offsets, let_others_run: int) -> None:
        task = advance(tasks, number * _FIELDS)
        wait_until(done, task[_WAITS_FOR], let_others_run)
        call_body(task[_FUNCTION], task[_NUMBER], scratch, table_at(task[_ARGUMENTS]), _MOST_ARGUMENTS)
        count_done(done, 1)

    return Kernel(replay)
