"""Runs a call of any length as chunks, each on the program for its shape."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from sparseframe.kernels import LANES, thread_count
from sparseframe.layers.fused.decoder.calls import FEW_TOKENS, Call
from sparseframe.layers.fused.decoder.matmuls import Matmul, matmul_of
from sparseframe.layers.fused.decoder.plan import Plan
from sparseframe.layers.fused.decoder.program import Angles, RowProgram, Shape, cache_fields
from sparseframe.layers.fused.plan import Linear
from sparseframe.layers.fused.recognition import Unrecognised
from sparseframe.model.compressed import all_filters
from sparseframe.model.key_values import Room

_CHUNK = 128  # tokens
_KEPT_SHAPES = 32
_ANY_LENGTH = 2**31


class Programs:
    """Those of one plan. Each has buffers of its own, so a thread takes one that is idle, or makes another."""

    unit = LANES

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._matmuls: dict[int, Matmul] = {}
        self._idle = functools.lru_cache(_KEPT_SHAPES)(lambda shape: list[RowProgram]())
        self._serves: dict[Shape, bool] = {}
        self._linears = [each.linear for own in plan.sublayers if not own.is_removed for each in own.projections()]
        layers = [plan.head, *(linear.layer for linear in self._linears if linear.layer is not None)]
        limits = {getattr(each, "max_tokens", None) for layer in layers for each in all_filters(layer)}
        self._limits = sorted({*filter(None, limits), _ANY_LENGTH})

    @functools.cached_property
    def has_many_rows(self) -> bool:
        return all(self._matmul(linear).has_many_rows for linear in self._linears)

    def shapes(self, sequences: int, length: int) -> list[Shape] | None:
        """Those of a call's chunks, or None if the kernels cannot serve it."""
        is_few = sequences * length <= FEW_TOKENS
        if not is_few and (sequences > _CHUNK or not self.has_many_rows):
            return None
        whole = next(limit for limit in self._limits if limit >= length)
        has_head = length == 1 and (is_few or self._matmul(Linear(self._plan.head)).has_many_rows)
        shapes = [Shape(sequences, own, whole, has_head, thread_count()) for own in _chunks(sequences, length)]
        return shapes if all(map(self._can_make, shapes)) else None

    def run(
        self, shapes: list[Shape], x: Tensor, angles: Angles, call: Call, room: Room, source: Room | None
    ) -> Tensor:
        """Returns the head's outputs."""
        crossing = (0, 0, 0)
        if source is not None and call.source is not None:
            crossing = cache_fields(call.source.cache.get_seq_length(), source, call.source.is_real)
        if len(shapes) == 1:
            result = self._run(shapes[0], x, angles, cache_fields(call.seen, room, call.is_real) + crossing)
            return result if shapes[0].has_head else self._plan.head(result[:, -call.kept :])
        results = []
        for shape, end in zip(shapes, itertools.accumulate(shape.length for shape in shapes), strict=True):
            own = slice(end - shape.length, end)
            is_real = None if call.is_real is None else call.is_real[:, : call.seen + end].contiguous()
            tables = [[table[:, own] for table in each] for each in angles]
            result = self._run(shape, x[:, own], tables, cache_fields(call.seen + own.start, room, is_real) + crossing)
            results += [result] if not call.kept or end > x.shape[1] - call.kept else []
        return self._plan.head(torch.cat(results, 1)[:, -call.kept :])  # type: ignore[no-any-return]

    def compile_all(self) -> None:
        for sequences in range(1, FEW_TOKENS + 1):
            with suppress(Unrecognised):
                self._made(Shape(sequences, 1, 1, True, thread_count()))

    def _can_make(self, shape: Shape) -> bool:
        if shape not in self._serves:
            try:
                self._idle(shape).append(self._made(shape))
            except Unrecognised:
                self._serves[shape] = False
        return self._serves.setdefault(shape, True)

    def _run(self, shape: Shape, x: Tensor, angles: Angles, caches: Sequence[int]) -> Tensor:
        idle = self._idle(shape)
        try:
            program = idle.pop()
        except IndexError:
            program = self._made(shape)
        result = program.run(x, angles, caches)
        idle.append(program)
        return result

    def _made(self, shape: Shape) -> RowProgram:
        with torch.inference_mode(False), torch.no_grad():
            return RowProgram(self._plan, self._matmul, shape)

    def _matmul(self, linear: Linear) -> Matmul:
        if id(linear.holder) not in self._matmuls:
            with torch.inference_mode(False):
                self._matmuls.setdefault(id(linear.holder), matmul_of(linear))
        return self._matmuls[id(linear.holder)]


def _chunks(sequences: int, length: int) -> Iterator[int]:
    """All but the last are multiples of a few tokens, so that few programs serve every length."""
    few = max(1, FEW_TOKENS // sequences)
    while length:
        own = min(length, _CHUNK // sequences) // few * few or length
        yield own
        length -= own
