"""Turns a decoder's plan into stages of launches, for one shape of a few tokens."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparseframe.kernels import LANES, Kernel, thread_count
from sparseframe.kernels.threads import Launch, recording
from sparseframe.layers.fused.decoder.calls import Call
from sparseframe.layers.fused.decoder.kernels import attention, rows
from sparseframe.layers.fused.decoder.kernels.replay import Replay
from sparseframe.layers.fused.decoder.matmuls import Matmul, matmul_of
from sparseframe.layers.fused.decoder.plan import Plan
from sparseframe.layers.fused.kernels import tables
from sparseframe.layers.fused.kernels.attention import LOG2_E
from sparseframe.layers.fused.kernels.matmul import ACTIVATIONS
from sparseframe.layers.fused.kernels.rowwise import norm_fields
from sparseframe.layers.fused.kernels.runner import bits_of
from sparseframe.layers.fused.plan import Attention, Linear, Mlp, Norm, Projection, Sublayer, side_by_side
from sparseframe.layers.fused.probing import sizes_of
from sparseframe.layers.fused.recognition import Unrecognised
from sparseframe.model.key_values import Room

Angles = Sequence[Sequence[Tensor]]


class Programs:
    """Those of one plan. Each has buffers of its own, so a thread takes one that is idle, or makes another."""

    unit = LANES

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._matmuls: dict[int, Matmul] = {}
        self._idle = defaultdict[tuple[int, int, int], list[RowProgram]](list)
        self._serves: dict[tuple[int, int], bool] = {}

    def serves(self, sequences: int, length: int) -> bool:
        if (sequences, length) not in self._serves:
            key = sequences, length, thread_count()
            try:
                self._idle[key].append(self._made(*key))
            except Unrecognised:
                self._serves[sequences, length] = False
            self._serves.setdefault((sequences, length), True)
        return self._serves[sequences, length]

    def run(self, x: Tensor, angles: Angles, call: Call, room: Room) -> Tensor:
        """Returns the head's outputs."""
        key = len(x), x.shape[1], thread_count()
        try:
            program = self._idle[key].pop()
        except IndexError:
            program = self._made(*key)
        logits = program.run(x, angles, call, room)
        self._idle[key].append(program)
        return logits

    def compile_all(self, most_tokens: int) -> None:
        for sequences in range(1, most_tokens + 1):
            with suppress(Unrecognised):
                self._made(sequences, 1, thread_count())

    def _made(self, sequences: int, length: int, threads: int) -> "RowProgram":
        with torch.inference_mode(False), torch.no_grad():
            return RowProgram(self._plan, self._matmul, sequences, length, threads)

    def _matmul(self, linear: Linear) -> Matmul:
        if id(linear.holder) not in self._matmuls:
            self._matmuls.setdefault(id(linear.holder), matmul_of(linear))
        return self._matmuls[id(linear.holder)]


class _Rows(NamedTuple):
    address: int
    stride: int


class RowProgram:
    """With one token in each sequence it ends in the head, and else in the last norm."""

    def __init__(
        self, plan: Plan, matmul: Callable[[Linear], Matmul], sequences: int, length: int, threads: int
    ) -> None:
        self._plan = plan
        self._matmul = matmul
        self._shape = sequences, length
        self._rows = sequences * length
        self._threads = threads
        self._stages: list[list[Launch]] = []
        self._alive: list[Any] = []  # all that the launches have the address of
        self._buffers: dict[tuple[Any, int], Tensor] = {}
        self._angles: dict[int, list[Tensor]] = {}
        self._call = np.zeros(attention.CALL_FIELDS, np.int64)
        self._attentions = iter(enumerate(plan.attentions))
        self._width, outputs = sizes_of(plan.head)
        self._ones = torch.ones(self._width, dtype=torch.float32, device="cpu")
        self._stream = self._buffer("stream", self._width).unflatten(0, self._shape)

        last: tuple[Sublayer, _Rows] | None = None  # which has not been added to the stream yet
        for group in side_by_side(plan.sublayers):
            inputs = [self._buffer(("input", k), self._width) for k in range(len(group))]
            for sublayer, x in zip(group, inputs, strict=True):
                self._add_join(last, sublayer.before, x)
                last = None
            for sublayer, x in zip(group, inputs, strict=True):
                if last is not None:
                    self._add_join(last, None, None)
                last = sublayer, self._add_output(sublayer, x)
        result = self._buffer("result", self._width)
        self._add_join(last, plan.norm, result)
        if length == 1:
            (result,) = self._add_linears(result, [Linear(plan.head)])
            result = result[:, :outputs]
        self._result = result.unflatten(0, self._shape)
        self._replay = Replay(self._stages, threads)

    def run(self, x: Tensor, angles: Angles, call: Call, room: Room) -> Tensor:
        self._stream.copy_(x)
        for number, (cosines, sines) in self._angles.items():
            cosines.copy_(angles[number][0])
            sines.copy_(angles[number][1])
        self._call[:] = call.seen, room.address, 0 if call.is_real is None else call.is_real.data_ptr()
        self._replay()
        if self._shape[1] == 1:
            return torch.clone(self._result, memory_format=torch.contiguous_format)
        return self._plan.head(self._result[:, -call.kept :])  # type: ignore[no-any-return]

    def _add_output(self, sublayer: Sublayer, x: Tensor) -> _Rows:
        """A removed attention still runs, as it does in the model, whose cache has a layer for it."""
        if isinstance(sublayer.mixer, Attention):
            x = self._add_attention(sublayer.mixer, x)
        elif sublayer.mixer is not None and not sublayer.is_removed:
            x = self._add_mlp(sublayer.mixer, x)
        if not sublayer.is_removed:
            return self._add_projections(x, [sublayer.output])[0]
        bias = getattr(sublayer.output.linear.layer, "bias", None)
        self._alive.append(self._ones * (0 if bias is None else bias.detach()))
        return _Rows(self._alive[-1].data_ptr(), 0)

    def _add_join(self, last: tuple[Sublayer, _Rows] | None, before: Norm | None, x: Tensor | None) -> None:
        ending = [0] * 5
        if last is not None:
            sublayer, output = last
            gain = self._ones if sublayer.gain is None else sublayer.gain
            ending = [*output, self._norm(sublayer.inner), gain.data_ptr(), self._norm(sublayer.after)]
        arguments = self._stream.data_ptr(), self._width, *ending, self._norm(before), 0 if x is None else x.data_ptr()
        self._add(rows.joining(), self._rows, self._width, arguments)

    def _add_mlp(self, mlp: Mlp, x: Tensor) -> Tensor:
        up, *gates = self._add_projections(x, [each for each in (mlp.up, mlp.gate) if each is not None])
        neurons = self._buffer("neurons", len(mlp.up.rows))
        kind, *factors = ACTIVATIONS[mlp.activation]
        own = self._table([*[0] * tables.ACTIVATION, kind, *map(bits_of, factors)])
        arguments = *up, *(gates[0] if gates else (0, 0)), neurons.data_ptr(), neurons.shape[1], own
        self._add(rows.activation(), self._rows, LANES, arguments)
        return neurons

    def _add_attention(self, mixer: Attention, x: Tensor) -> Tensor:
        number, causal = next(self._attentions)
        projections = [mixer.query, mixer.key, mixer.value]
        depths = mixer.depth, mixer.depth, mixer.value_depth
        norms = mixer.query_norm, mixer.key_norm, None
        fields: list[int] = []
        for projection, own, depth, norm in zip(
            projections, self._add_projections(x, projections), depths, norms, strict=True
        ):
            head_stride = projection.rows[depth % len(projection.rows)] - projection.rows[0]
            fields += *own, head_stride, depth, self._norm(norm)

        mixed = self._buffer("mixed", mixer.heads * mixer.value_depth)
        fields += mixed.data_ptr(), mixer.heads, mixer.heads // mixer.key_heads, bits_of(mixer.scale * LOG2_E)
        if mixer.rotary is None or causal.angles is None:
            fields += [0] * 4
        else:
            angles = [self._buffer((role, causal.angles), mixer.rotary.turned) for role in ("cosines", "sines")]
            self._angles[causal.angles] = [each.unflatten(0, self._shape) for each in angles]
            fields += mixer.rotary.turned, mixer.rotary.gap, *(each.data_ptr() for each in angles)
        sequences, length = self._shape
        parts = min(mixer.heads, self._threads // math.gcd(sequences, self._threads))
        fields += causal.window, number, length, parts

        padded = [depth + -depth % LANES for depth in depths[1:]]
        scratch = attention.scratch_floats(sum(padded), causal.window)
        arguments = self._table(fields), self._call.ctypes.data
        self._add(attention.attention(*padded), sequences * parts, scratch, arguments)
        return mixed

    def _add_projections(self, x: Tensor, projections: Sequence[Projection]) -> list[_Rows]:
        """A layer that several of them are part of runs once."""
        linears = {id(each.linear.holder): each.linear for each in projections}
        outputs = dict(zip(linears, self._add_linears(x, list(linears.values())), strict=True))
        found = [outputs[id(each.linear.holder)][:, each.rows[0] :] for each in projections]
        return [_Rows(each.data_ptr(), each.stride(0)) for each in found]

    def _add_linears(self, x: Tensor, linears: Sequence[Linear]) -> list[Tensor]:
        outputs = []
        stages: list[list[Launch]] = [[], []]
        for k, matmul in enumerate(map(self._matmul, linears)):
            outputs.append(self._buffer(("output", k), len(matmul.bias)))
            spare = functools.partial(self._buffer, ("rounded", k), x.shape[1])
            for stage, launches in zip(stages, matmul.launches(x, outputs[-1], self._threads, spare), strict=True):
                stage += launches
        self._stages += stages
        return outputs

    def _add(self, kernel: Kernel, tasks: int, scratch_floats: int, arguments: Sequence[int]) -> None:
        with recording() as launches:
            kernel.job(tasks, self._threads, scratch_floats, arguments)()
        self._stages.append(launches)

    def _buffer(self, role: Any, features: int) -> Tensor:
        """Blocks share them. A register's worth may be read past the end."""
        if (role, features) not in self._buffers:
            memory = torch.zeros(self._rows * features + LANES, dtype=torch.float32, device="cpu")
            self._buffers[role, features] = memory[:-LANES].view(self._rows, features)
        return self._buffers[role, features]

    def _norm(self, norm: Norm | None) -> int:
        return 0 if norm is None else self._table(norm_fields(norm))

    def _table(self, fields: Sequence[int]) -> int:
        self._alive.append(np.array(fields, np.int64))
        return int(self._alive[-1].ctypes.data)
