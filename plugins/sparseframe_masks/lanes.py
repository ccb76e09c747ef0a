"""Compiles a network to a kernel in which each vector lane works on a block of its own."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from sparseframe.kernels import LANES, Bytes, Floats, Kernel, advance, prefetch, thread_count
from sparseframe_masks import networks
from sparseframe_masks.networks import LARGEST_SCORE, Goal

_VALUES_PER_TASK = 2**15
_PREFETCH_BYTES = 2048
_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def select(stack: Tensor, goal: Goal, n: int, m: int, absolute: bool) -> tuple[Tensor, bool]:
    """The mask, and whether the scores were ordinary: none is NaN, nor, for sums, negative or above `LARGEST_SCORE`.

    `stack` is contiguous float32 or float64, with whole blocks down and a multiple of `LANES` blocks across.
    """
    size, height, columns = stack.element_size(), goal.height(m), stack.shape[2]
    step = _lanes(goal, size) * m * height
    steps, steps_per_task = stack.numel() // step, max(1, _VALUES_PER_TASK // step)
    mask, unusual = stack.new_empty(stack.shape, dtype=torch.bool), stack.new_zeros(1, dtype=torch.uint8)
    run = _kernel(int(goal), n, m, size).job(-(-steps // steps_per_task), thread_count(), 0)
    run(stack.data_ptr(), mask.data_ptr(), unusual.data_ptr(), columns, steps, steps_per_task, absolute)
    return mask, not unusual.item()


def _lanes(goal: Goal, size: int) -> int:
    return LANES // 2 if goal.sums or size == 8 else LANES


@functools.cache
def _kernel(goal: int, n: int, m: int, size: int) -> Kernel:
    height, stride = Goal(goal).height(m), _lanes(Goal(goal), size) * m

    def select_blocks(
        task: int,
        scratch: Floats,
        scores: Bytes,
        mask: Bytes,
        unusual: Bytes,
        columns: int,
        steps: int,
        steps_per_task: int,
        absolute: int,
    ) -> None:
        first = task * steps_per_task
        row, column = first * stride // columns * height, first * stride % columns
        for _ in range(min(steps_per_task, steps - first)):
            at = row * columns + column
            for r in range(height):
                for line in range(0, stride * size, 64):
                    prefetch(scores, (at + r * columns) * size + line + _PREFETCH_BYTES // height)
            if _select_step(advance(scores, at * size), advance(mask, at), columns, absolute, goal, n, m, size):
                unusual[0] = 1
            column += stride
            if column == columns:
                row, column = row + height, 0

    return Kernel(select_blocks)


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _select_step(
    _: Any, scores: Any, mask: Any, columns: Any, absolute: Any, goal: Any, n: Any, m: Any, size: Any
) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        constants = n.literal_value, m.literal_value, size.literal_value
        return _Step(builder, Goal(goal.literal_value), *constants).emit(*values[:4])

    return types.boolean(scores, mask, columns, absolute, goal, n, m, size), generate


class _Step:
    """Writes the code for one register of blocks that lie side by side."""

    def __init__(self, builder: Any, goal: Goal, n: int, m: int, size: int) -> None:
        self.builder, self.goal, self.n, self.m, self.size = builder, goal, n, m, size
        self.lanes, self.height = _lanes(goal, size), goal.height(m)
        self.integers = ir.VectorType(_I32 if self.lanes == LANES else _I64, self.lanes)

    def emit(self, scores: Any, mask: Any, columns: Any, absolute: Any) -> Any:
        build, m = self.builder, self.m
        starts = [build.mul(columns, _I64(row)) for row in range(self.height)]
        rows = [self._load(build.gep(scores, [build.mul(start, _I64(self.size))]), absolute) for start in starts]
        entries = [self._shuffle(row, range(k, self.lanes * m, m)) for row in rows for k in range(m)]
        if self.goal.sums and self.size == 4:
            entries = [build.fpext(entry, ir.VectorType(ir.DoubleType(), self.lanes)) for entry in entries]
        code = networks.run(self.goal, [_Lanes(self, entry) for entry in entries], self.n, m, self._where)
        for row, start in enumerate(starts):
            self._store(build.gep(mask, [start]), (code >> (self.height - 1 - row) * m).value)
        flags = functools.reduce(build.or_, map(self._is_unusual, rows))
        bits = ir.IntType(flags.type.count)
        return build.icmp_unsigned("!=", build.bitcast(flags, bits), bits(0))

    def vector(self, operand: "_Lanes | int") -> Any:
        if isinstance(operand, _Lanes):
            return operand.value
        kind = ir.VectorType(ir.IntType(1), self.lanes) if isinstance(operand, bool) else self.integers
        return kind([int(operand)] * self.lanes)

    def _where(self, condition: Any, yes: "_Lanes | int", no: "_Lanes | int") -> "_Lanes":
        return _Lanes(self, self.builder.select(condition.value, self.vector(yes), self.vector(no)))

    def _load(self, address: Any, absolute: Any) -> Any:
        build, count, word = self.builder, self.lanes * self.m, ir.IntType(8 * self.size)
        words = build.load(build.bitcast(address, ir.VectorType(word, count).as_pointer()), align=1)
        sign = build.shl(build.zext(build.trunc(absolute, ir.IntType(1)), word), word(word.width - 1))
        others = build.insert_element(ir.VectorType(word, 1)(None), build.not_(sign), _I32(0))
        floats = ir.VectorType(ir.FloatType() if self.size == 4 else ir.DoubleType(), count)
        return build.bitcast(build.and_(words, self._shuffle(others, [0] * count)), floats)

    def _store(self, address: Any, code: Any) -> None:
        """Turn the lowest M bits of each lane into M bytes."""
        build, m, count = self.builder, self.m, self.lanes * self.m
        narrow = ir.IntType(next(bits for bits in (8, 16, 32) if bits >= m))
        copies = self._shuffle(build.trunc(code, ir.VectorType(narrow, self.lanes)), [k // m for k in range(count)])
        bits = build.and_(copies, copies.type([1 << (m - 1 - k % m) for k in range(count)]))
        kept = build.zext(build.icmp_unsigned("!=", bits, bits.type(None)), ir.VectorType(_I8, count))
        build.store(kept, build.bitcast(address, kept.type.as_pointer()), align=1)

    def _is_unusual(self, row: Any) -> Any:
        build, count = self.builder, row.type.count
        if not self.goal.sums:
            return build.fcmp_unordered("uno", row, row)
        # As unsigned integers, NaN and every negative number lie above the limit too.
        limit = torch.tensor(LARGEST_SCORE, dtype=getattr(torch, f"float{8 * self.size}"), device="cpu")
        words = ir.VectorType(ir.IntType(8 * self.size), count)
        limits = words([int(limit.view(getattr(torch, f"int{8 * self.size}")))] * count)
        return build.icmp_unsigned(">=", build.bitcast(row, words), limits)

    def _shuffle(self, vector: Any, order: Any) -> Any:
        return self.builder.shuffle_vector(vector, vector, ir.VectorType(_I32, len(order))(list(order)))


def _operator(instruction: str, *, reflected: bool = False) -> Callable[["_Lanes", Any], "_Lanes"]:
    def apply(self: "_Lanes", other: Any) -> "_Lanes":
        build, operands = self.step.builder, [self.value, self.step.vector(other)][:: -1 if reflected else 1]
        real = not isinstance(self.value.type.element, ir.IntType)
        if instruction in ("<", ">", "=="):
            return _Lanes(self.step, (build.fcmp_ordered if real else build.icmp_signed)(instruction, *operands))
        return _Lanes(self.step, getattr(build, f"f{instruction}" if real else instruction)(*operands))

    return apply


class _Lanes:
    """A vector whose operators write the instructions that compute them."""

    def __init__(self, step: _Step, value: Any) -> None:
        self.step, self.value = step, value

    __add__ = __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", reflected=True)
    __rshift__, __rrshift__ = _operator("lshr"), _operator("lshr", reflected=True)
    __mul__, __and__, __or__ = _operator("mul"), _operator("and_"), _operator("or_")
    __lt__, __gt__, __eq__ = _operator("<"), _operator(">"), _operator("==")  # type: ignore[assignment]
