"""Runs a program on a batch."""

import functools
from array import array
from collections.abc import Callable, Sequence

from torch import Tensor

from sparseframe.kernels.threads import Scratch, thread_count
from sparseframe.kernels.waiting import YIELD
from sparseframe.layers.fused.kernels import attention, runner, tables
from sparseframe.layers.fused.plan import Operands
from sparseframe.layers.fused.program import Program
from sparseframe.layers.fused.tokens import Tokens, without_padding

_TOKENS_AT_ONCE = 1024  # which bounds the working memory, for up to eight threads
_memory = Scratch()


def execute(program: Program, x: Tensor, operands: Sequence[Operands], y: Tensor) -> None:
    """Fill `y` from `x`, which are float32 (sequences, positions, features) with the features in a row.

    Padding becomes zeros. Nothing is checked here: the caller has compared all shapes with the program's.
    """
    sequences, length, _ = x.shape
    tokens, biases = without_padding(operands, sequences, length)
    if len(tokens.sequences) < sequences * length:
        y.zero_()
    fields = []
    for own, bias in zip(operands, biases, strict=True):
        fields += _described(bias, 4) if bias is not None else [0] * 5
        fields += [field for table in own.angles for field in _described(table, 2)] or [0] * 6
        fields += [field for held in own.cache for field in _described(held, 3)] or [0] * 8
    ends = [*_described(x, 2), *_described(y, 2)]
    threads = thread_count()
    for group in tokens.groups(max(_TOKENS_AT_ONCE, 4 * tables.WIDEST * threads)):
        _run(program, group, threads, ends, fields)


def _described(tensor: Tensor, axes: int) -> list[int]:
    """Its address and strides, with zero for an axis that is broadcast."""
    sizes_and_strides = zip(tensor.shape[:axes], tensor.stride(), strict=False)
    return [tensor.data_ptr(), *(stride * (size > 1) for size, stride in sizes_and_strides)]


def _run(program: Program, tokens: Tokens, threads: int, ends: list[int], operands: list[int]) -> None:
    whole_tiles, rest = divmod(len(tokens.sequences) - 1, tables.WIDEST)
    last_width = min(width for width in tables.WIDTHS if width > rest)
    if whole_tiles and program.uses_amx:
        last_width = tables.WIDEST  # so that it can be in a group
    program.compile(last_width)
    if whole_tiles:
        program.compile(tables.WIDEST)
    tasks, shares_tiles = program.tasks(whole_tiles, last_width, threads)

    row_bytes = 4 * tables.WIDEST * (whole_tiles + 1)
    kept_bytes = row_bytes * program.kept_rows
    kept = _memory.reserve(kept_bytes + row_bytes * program.passing_rows * shares_tiles)
    memory = kept, program.kept_rows, (kept + kept_bytes) * shares_tiles, program.passing_rows
    work = program.table.ctypes.data, tasks.ctypes.data, YIELD, last_width
    call = array("q", (*ends, *tokens.fields, *memory, *work))
    call.extend([0] * (tables.OPERANDS - len(call)) + operands)

    scratch = max(attention.scratch_floats(tokens.longest), program.scratch_floats)
    scratch += program.passing_rows * tables.WIDEST * (tables.GROUP if program.uses_amx else 1) * (not shares_tiles)
    _job(len(tasks), threads, 1 << scratch.bit_length())(call.buffer_info()[0])


@functools.lru_cache(256)
def _job(tasks: int, threads: int, scratch_floats: int) -> Callable[..., None]:
    return runner.runner().job(tasks, threads, scratch_floats)
