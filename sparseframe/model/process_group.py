"""The processes that share one calibration or recovery. Without a process group, that is this one alone."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

import attrs
import torch
from torch import Tensor, distributed

from sparseframe.errors import SparseframeError, describe
from sparseframe.host.records import read_switch

_Result = TypeVar("_Result")
_KNOWN_TO_ALL = "_sparseframe_known_to_all"
_is_alone = ContextVar("is_alone", default=False)


@attrs.frozen
class ProcessGroup:
    """Every rank must call each method, in the same order.

    Each exchange starts with a vote on whether all are well. A rank that fails joins the next vote, wherever the others
    are by then, so that none is left waiting.
    """

    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls, wanted: bool = True) -> "ProcessGroup":
        is_wanted = read_switch(wanted, "distributed") and not _is_alone.get()
        if is_wanted and distributed.is_available() and distributed.is_initialized():
            return cls(distributed.get_rank(), distributed.get_world_size())
        return cls()

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error on any rank within the block is raised on all."""
        try:
            yield
        except Exception as error:
            if self.size > 1 and not hasattr(error, _KNOWN_TO_ALL):
                self._vote(error)
            raise
        self.meet()

    def meet(self) -> None:
        """Wait for all ranks, and raise the error of one that has failed."""
        if self.size > 1:
            self._vote(None)

    def add_up(self, tensor: Tensor, *others: Tensor) -> Tensor:
        """Give each tensor its sum over all ranks, in place, and return the first."""
        if self.size > 1:
            self.meet()
            for each in tensor, *others:
                _all_reduce(each)
        return tensor

    def gather(self, work: Callable[[], _Result]) -> list[_Result]:
        """What `work` returns on each rank."""
        if self.size == 1:
            return [work()]
        with self.together():
            own = work()
        return self._all_gather(own)

    def first(self, work: Callable[[], _Result]) -> _Result:
        """What `work` returns on rank 0, which alone runs it."""
        return self.gather(lambda: None if self.rank else work())[0]  # type: ignore[return-value]

    def share(self, costs: Sequence[float]) -> list[int]:
        """The numbers of this rank's jobs, when each job in turn from the largest goes to the least busy rank."""
        loads = [0.0] * self.size
        mine = []
        for job in sorted(range(len(costs)), key=lambda job: -costs[job]):
            rank = loads.index(min(loads))
            loads[rank] += costs[job]
            mine += [job] if rank == self.rank else []
        return sorted(mine)

    def _vote(self, error: Exception | None) -> None:
        """Returns if all are well, or this rank has an `error` of its own to raise."""
        if error is not None:
            setattr(error, _KNOWN_TO_ALL, True)
        if not _all_reduce(torch.tensor([float(error is not None)], device="cpu")).any():
            return
        is_ours = isinstance(error, SparseframeError)
        own = error and ((type(error), str(error)) if is_ours else (SparseframeError, describe(error)))
        rank, (kind, message) = next((rank, each) for rank, each in enumerate(self._all_gather(own)) if each)
        if error is None:
            shared = kind(f"rank {rank}: {message}")
            setattr(shared, _KNOWN_TO_ALL, True)
            raise shared

    def _all_gather(self, own: Any) -> list[Any]:
        results: list[Any] = [None] * self.size
        distributed.all_gather_object(results, own)
        return results


def _all_reduce(tensor: Tensor) -> Tensor:
    """A group that the program has started may serve only its GPUs, and gloo does not serve Apple's."""
    served = [pair.partition(":")[0] for pair in distributed.get_backend_config().split(",")]
    moved = tensor if tensor.device.type in served else tensor.to(served[0])
    distributed.all_reduce(moved)
    return tensor.copy_(moved)


@contextmanager
def alone() -> Iterator[None]:
    """Within it, this rank does not share the work of a step."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


@contextmanager
def launched() -> Iterator[ProcessGroup]:
    """The process group of a pipeline. Under torchrun it starts torch's for the while, unless the program has."""
    is_launched = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    if not is_launched or distributed.is_initialized():
        yield ProcessGroup.current()
        return
    # Left to itself, a build for CUDA takes NCCL alone. The others wait long while rank 0 saves and measures.
    distributed.init_process_group("gloo", timeout=timedelta(days=1))
    try:
        yield ProcessGroup.current()
    finally:
        distributed.destroy_process_group()
