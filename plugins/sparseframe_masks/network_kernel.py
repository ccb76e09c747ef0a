"""Compiles a selection network to a SIMD kernel, in which each vector lane works on a block of its own."""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from sparseframe.kernels import LANES, Bytes, Floats, Kernel, advance, prefetch, thread_count
from sparseframe_masks import networks
from sparseframe_masks.networks import LARGEST_SCORE, Goal

_VALUES_PER_TASK = 2**15  # at least one step
_PREFETCH_BYTES = 2048
_I8, _I32, _I64 = map(ir.IntType, (8, 32, 64))


def select(blocks: Tensor, goal: Goal, n: int, m: int, absolute: bool) -> tuple[Tensor, bool]:
    """Return the mask, and whether all scores were in range: not NaN and, for sums, from 0 to `LARGEST_SCORE`.

    `blocks` is float32 or float64, from `chunks.to_blocks` with a width of `LANES * m`.
    """
    size = blocks.element_size()
    step = _lanes(goal, size) * m * goal.height(m)
    steps = blocks.numel() // step
    mask = blocks.new_empty(blocks.shape, dtype=torch.bool)
    outside = blocks.new_zeros(1, dtype=torch.uint8)
    run = _kernel(int(goal), n, m, size).job(-(-steps // (_VALUES_PER_TASK // step)), thread_count(), 0)
    run(blocks.data_ptr(), mask.data_ptr(), outside.data_ptr(), blocks.shape[3] * blocks.shape[4], steps, absolute)
    return mask, not outside.item()


def _lanes(goal: Goal, size: int) -> int:
    return LANES // 2 if goal.sums or size == 8 else LANES


@functools.cache
def _kernel(goal: int, n: int, m: int, size: int) -> Kernel:
    height = Goal(goal).height(m)
    stride = _lanes(Goal(goal), size) * m
    steps_per_task = _VALUES_PER_TASK // (stride * height)

    def select_blocks(
        task: int, scratch: Floats, scores: Bytes, mask: Bytes, outside: Bytes, columns: int, steps: int, absolute: int
    ) -> None:
        first = task * steps_per_task
        row = first * stride // columns * height
        column = first * stride % columns
        for _ in range(min(steps_per_task, steps - first)):
            at = row * columns + column
            for r in range(height):
                for line in range(0, stride * size, 64):
                    prefetch(scores, (at + r * columns) * size + line + _PREFETCH_BYTES // height)
            if _select_step(advance(scores, at * size), advance(mask, at), columns, absolute, goal, n, m, size):
                outside[0] = 1
            column += stride
            if column == columns:
                row += height
                column = 0

    return Kernel(select_blocks)


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _select_step(
    _: Any, scores: Any, mask: Any, columns: Any, absolute: Any, goal: Any, n: Any, m: Any, size: Any
) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        step = _Step(builder, Goal(goal.literal_value), n.literal_value, m.literal_value, size.literal_value)
        return step.emit(*values[:4])

    return types.boolean(scores, mask, columns, absolute, goal, n, m, size), generate


@attrs.frozen
class _Step:
    """Emits the LLVM code for one vector of blocks that lie side by side. A score takes `size` bytes."""

    builder: Any
    goal: Goal
    n: int
    m: int
    size: int

    @property
    def lanes(self) -> int:
        return _lanes(self.goal, self.size)

    def emit(self, scores: Any, mask: Any, columns: Any, absolute: Any) -> Any:
        build = self.builder
        starts = [build.mul(columns, _I64(row)) for row in range(self.goal.height(self.m))]
        rows = [self._load(build.gep(scores, [build.mul(start, _I64(self.size))]), absolute) for start in starts]
        entries = [self._shuffle(row, range(k, self.lanes * self.m, self.m)) for row in rows for k in range(self.m)]
        if self.goal.sums and self.size == 4:
            entries = [build.fpext(entry, ir.VectorType(ir.DoubleType(), self.lanes)) for entry in entries]
        code = networks.run(self.goal, [_Vector(self, entry) for entry in entries], self.n, self.m, self._where)
        for row, start in enumerate(starts):
            self._store(build.gep(mask, [start]), (code >> (len(rows) - 1 - row) * self.m).value)
        flags = functools.reduce(build.or_, map(self._is_outside, rows))
        bits = ir.IntType(flags.type.count)
        return build.icmp_unsigned("!=", build.bitcast(flags, bits), bits(0))

    def vector(self, operand: "_Vector | int") -> Any:
        if isinstance(operand, _Vector):
            return operand.value
        element = ir.IntType(1) if isinstance(operand, bool) else _I32 if self.lanes == LANES else _I64
        return ir.VectorType(element, self.lanes)([int(operand)] * self.lanes)

    def _where(self, condition: Any, yes: "_Vector | int", no: "_Vector | int") -> "_Vector":
        return _Vector(self, self.builder.select(condition.value, self.vector(yes), self.vector(no)))

    def _load(self, address: Any, absolute: Any) -> Any:
        """Load one row of the blocks, and clear the sign bits if `absolute` is set."""
        build = self.builder
        count = self.lanes * self.m
        word = ir.IntType(8 * self.size)
        words = build.load(build.bitcast(address, ir.VectorType(word, count).as_pointer()), align=1)
        sign = build.shl(build.zext(build.trunc(absolute, ir.IntType(1)), word), word(word.width - 1))
        others = build.insert_element(ir.VectorType(word, 1)(None), build.not_(sign), _I32(0))
        floats = ir.VectorType(ir.FloatType() if self.size == 4 else ir.DoubleType(), count)
        return build.bitcast(build.and_(words, self._shuffle(others, [0] * count)), floats)

    def _store(self, address: Any, code: Any) -> None:
        """Store the lowest M bits of each lane as M bytes."""
        build = self.builder
        positions = range(self.lanes * self.m)
        word = ir.IntType(next(bits for bits in (8, 16, 32) if bits >= self.m))
        copies = self._shuffle(build.trunc(code, ir.VectorType(word, self.lanes)), [k // self.m for k in positions])
        bits = build.and_(copies, copies.type([1 << (self.m - 1 - k % self.m) for k in positions]))
        kept = build.zext(build.icmp_unsigned("!=", bits, bits.type(None)), ir.VectorType(_I8, len(positions)))
        build.store(kept, build.bitcast(address, kept.type.as_pointer()), align=1)

    def _is_outside(self, row: Any) -> Any:
        if not self.goal.sums:
            return self.builder.fcmp_unordered("uno", row, row)
        # As unsigned integers, NaN and every negative number lie above the limit too.
        limit = torch.tensor(LARGEST_SCORE, dtype=getattr(torch, f"float{8 * self.size}"), device="cpu")
        words = ir.VectorType(ir.IntType(8 * self.size), row.type.count)
        limits = words([int(limit.view(getattr(torch, f"int{8 * self.size}")))] * words.count)
        return self.builder.icmp_unsigned(">=", self.builder.bitcast(row, words), limits)

    def _shuffle(self, vector: Any, order: Any) -> Any:
        return self.builder.shuffle_vector(vector, vector, ir.VectorType(_I32, len(order))(list(order)))


def _operator(instruction: str, *, reflected: bool = False) -> Callable[["_Vector", Any], "_Vector"]:
    def apply(self: "_Vector", other: Any) -> "_Vector":
        build = self.step.builder
        operands = [self.value, self.step.vector(other)][:: -1 if reflected else 1]
        is_float = not isinstance(self.value.type.element, ir.IntType)
        if instruction in ("<", ">", "=="):
            return _Vector(self.step, (build.fcmp_ordered if is_float else build.icmp_signed)(instruction, *operands))
        return _Vector(self.step, getattr(build, f"f{instruction}" if is_float else instruction)(*operands))

    return apply


@attrs.frozen(eq=False)
class _Vector:
    """An LLVM vector. Its Python operators emit the instructions that compute them."""

    step: _Step
    value: Any

    __add__ = __radd__ = _operator("add")
    __sub__ = _operator("sub")
    __rsub__ = _operator("sub", reflected=True)
    __mul__ = _operator("mul")
    __lshift__ = _operator("shl")
    __rlshift__ = _operator("shl", reflected=True)
    __rshift__ = _operator("lshr")
    __rrshift__ = _operator("lshr", reflected=True)
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __lt__ = _operator("<")
    __gt__ = _operator(">")
    __eq__ = _operator("==")  # type: ignore[assignment]
