"""The processes that share one calibration or recovery. Without a process group, that is this one alone."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import attrs
import torch
from torch import Tensor, distributed

from sparseframe.errors import SparseframeError

_Result = TypeVar("_Result")


@attrs.frozen
class Team:
    """Every rank must call each method, in the same order."""

    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls, wanted: bool = True) -> "Team":
        if wanted and distributed.is_available() and distributed.is_initialized():
            return cls(distributed.get_rank(), distributed.get_world_size())
        return cls()

    def add_up(self, tensor: Tensor) -> Tensor:
        """The sum over all ranks, in place."""
        if self.size > 1:
            on_gpu = distributed.get_backend() == "nccl"
            distributed.all_reduce(moved := tensor.to(torch.cuda.current_device()) if on_gpu else tensor)
            tensor.copy_(moved)
        return tensor

    def gather(self, work: Callable[[], _Result]) -> list[_Result]:
        """What `work` returns on each rank. An error of ours on one rank is raised on all, so that none waits."""
        if self.size == 1:
            return [work()]
        results: list[Any] = [None] * self.size
        try:
            own: object = work()
        except SparseframeError as error:
            own = error
        distributed.all_gather_object(results, own)
        for result in results:
            if isinstance(result, SparseframeError):
                raise result
        return results

    def first(self, work: Callable[[], _Result]) -> _Result:
        """What `work` returns on rank 0, which alone runs it."""
        return self.gather(lambda: None if self.rank else work())[0]  # type: ignore[return-value]

    def share(self, costs: Sequence[float]) -> list[int]:
        """The numbers of this rank's jobs, when each job in turn from the largest goes to the least busy rank."""
        loads, mine = [0.0] * self.size, []
        for job in sorted(range(len(costs)), key=lambda job: -costs[job]):
            rank = loads.index(min(loads))
            loads[rank] += costs[job]
            mine += [job] if rank == self.rank else []
        return sorted(mine)


@contextmanager
def launched() -> Iterator[Team]:
    """The team of a pipeline. Under torchrun it makes a process group for the while, unless the program has one."""
    is_launched = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    if not is_launched or distributed.is_initialized():
        yield Team.current()
        return
    distributed.init_process_group(timeout=timedelta(days=1))  # the others wait while rank 0 saves and measures
    try:
        yield Team.current()
    finally:
        distributed.destroy_process_group()
