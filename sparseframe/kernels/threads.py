"""Runs a kernel's tasks on torch's own threads.

Numba's parallel mode is not used: it starts a second OpenMP runtime, which kills forked workers and overwrites
torch's thread count.
"""

import ctypes
import functools
import inspect
import os
import struct
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types

from sparseframe import openmp
from sparseframe.kernels.compiler import Offsets, compile_kernel
from sparseframe.kernels.registers import operation
from sparseframe.kernels.vectors import advance
from sparseframe.kernels.waiting import take_number

# The threads share an array of int64: these fields, then the kernel's own arguments.
_NEXT_TASK, _NEXT_WORKER, _WORKERS, _TASKS, _FUNCTION, _SCRATCH_BYTES, _SCRATCH, _ARGUMENTS = range(8)

_CYCLES_TO_WAKE = 30_000  # less work than this does not pay for waking the team
_CYCLES_PER_THREAD = 1_500  # at least, once it is awake


class Kernel:
    """A compiled `body(task, scratch, ...)`, to be run once for each task number.

    `scratch` is float memory that belongs to the running thread, aligned to a cache line and not cleared. The other
    parameters are annotated `int`, `Floats`, `Bytes`, `Words` or `Offsets`, and pointers are passed as addresses.
    Integers that the body closes over are compile-time constants.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        """Compile a kernel, or take it from the cache on disk.

        :param body: The function for one task.
        """
        self._argument_count = len(inspect.signature(body).parameters) - 2
        self._compiled = compile_kernel(body)
        self._worker()  # so that a warm-up leaves nothing to compile

    def job(
        self, tasks: int, threads: int, scratch_floats: int, last_arguments: Sequence[int] = ()
    ) -> Callable[..., None]:
        """Settle all that does not change between calls, since a small matmul takes only microseconds.

        :param tasks: The count of tasks, which are numbered from 0.
        :param threads: The most threads to run them on.
        :param scratch_floats: The size of each thread's scratch memory.
        :param last_arguments: The last arguments of the body, if they are the same at every call.
        :returns: A function of the remaining arguments that runs all tasks.
        """
        stride = (scratch_floats * 4 + 127) & -128
        threads = max(1, min(threads, tasks))
        varying = self._argument_count - len(last_arguments)
        needed = stride * threads
        runtime = openmp.RUNTIME
        worker = self._worker().address
        blank = array("q", (0, 0, threads, tasks, self._compiled.address, stride, 0, *[0] * varying, *last_arguments))
        fill = struct.Struct(f"{1 + varying}q").pack_into
        work = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(worker)

        def run(*arguments: int) -> None:
            if _recorder.launches is not None:
                whole = (*arguments, *last_arguments)
                _recorder.launches.append(Launch(self, self._compiled.address, tasks, scratch_floats, whole))
                return
            shared = blank[:]
            fill(shared, 8 * _SCRATCH, _local.reserve(needed), *arguments)
            address = shared.buffer_info()[0]
            if threads == 1:
                work(address, None, address)
            elif runtime:
                runtime.run(worker, address)
            else:
                _run_in_pool(functools.partial(work, address, None, address), threads)

        run.kernel = self  # type: ignore[attr-defined]  # the machine code lives only as long as its owner
        return run

    def _worker(self) -> Any:
        return _compile_worker(self._argument_count, openmp.RUNTIME.argument if openmp.RUNTIME else 0)


class Launch(NamedTuple):
    """A call of a job. The `kernel` keeps the C function at `address` alive."""

    kernel: Kernel
    address: int
    tasks: int
    scratch_floats: int
    arguments: tuple[int, ...]


@contextmanager
def recording() -> Iterator[list[Launch]]:
    """This thread's jobs do not run, and are listed instead."""
    outer = _recorder.launches
    _recorder.launches = launches = list[Launch]()
    try:
        yield launches
    finally:
        _recorder.launches = outer


class _Recorder(threading.local):
    launches: list[Launch] | None = None


def _run_in_pool(work: Callable[[], None], threads: int) -> None:
    helpers: list[Future[None]] = []
    try:
        helpers += (_pool().submit(work) for _ in range(threads - 1))
        work()
    finally:
        while not all(helper.done() for helper in helpers):
            with suppress(KeyboardInterrupt):  # the helpers write to memory that only the caller keeps alive
                wait(helpers)


def thread_count(cycles: int = 2**62) -> int:
    """Return the threads that a kernel may use, which is torch's count unless the job is small.

    :param cycles: About how long the job takes on one thread.
    """
    if cycles < _CYCLES_TO_WAKE and _recorder.launches is None:  # a recorded job runs on threads that are awake
        return 1
    return min(torch.get_num_threads(), cycles // _CYCLES_PER_THREAD or 1)


class Scratch(threading.local):
    """Memory that each thread keeps from call to call."""

    _memory: torch.Tensor | None = None
    _address = _capacity = 0

    def reserve(self, size: int) -> int:
        """Return the address of at least `size` bytes, which hold anything."""
        if self._capacity < size:
            self._memory = torch.empty(size, dtype=torch.uint8, device="cpu")
            self._address = self._memory.data_ptr()
            self._capacity = size
        return self._address


@operation(lambda *_: types.void)
def call_body(builder: Any, function: Any, task: Any, scratch: Any, arguments: Any, count: int) -> None:
    # Addresses and 64-bit integers are passed alike in every 64-bit calling convention.
    values = [task, scratch, *(builder.load(builder.gep(arguments, [task.type(k)])) for k in range(count))]
    kind = ir.FunctionType(ir.VoidType(), [task.type] * len(values))
    builder.call(builder.inttoptr(function, kind.as_pointer()), values)


@functools.cache
def _compile_worker(argument_count: int, job_argument: int) -> Any:
    """The job is its first or its third argument. Threads beyond the job's count leave at once."""

    def work(first: Offsets, second: Offsets, third: Offsets) -> None:
        job = third if job_argument else first
        number = take_number(advance(job, _NEXT_WORKER))
        scratch = job[_SCRATCH] + number * job[_SCRATCH_BYTES]
        while number < job[_WORKERS]:
            task = take_number(advance(job, _NEXT_TASK))
            if task >= job[_TASKS]:
                break
            call_body(job[_FUNCTION], task, scratch, advance(job, _ARGUMENTS), argument_count)

    return compile_kernel(work)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="sparseframe")


_local = Scratch()
_recorder = _Recorder()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
