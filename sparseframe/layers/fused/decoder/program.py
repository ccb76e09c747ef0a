"""Turns a decoder's plan into stages of launches, for one shape of tokens."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparseframe.kernels import LANES, Kernel
from sparseframe.kernels.threads import Launch, recording
from sparseframe.layers.fused.decoder.kernels import attention, rows
from sparseframe.layers.fused.decoder.kernels.replay import Replay
from sparseframe.layers.fused.decoder.matmuls import Inputs, Matmul
from sparseframe.layers.fused.decoder.plan import LONGEST_SOURCE, Plan
from sparseframe.layers.fused.kernels import tables
from sparseframe.layers.fused.kernels.attention import LOG2_E
from sparseframe.layers.fused.kernels.matmul import ACTIVATIONS
from sparseframe.layers.fused.kernels.rowwise import norm_fields
from sparseframe.layers.fused.kernels.runner import bits_of
from sparseframe.layers.fused.plan import (
    Attention,
    CrossAttention,
    Linear,
    Mlp,
    Norm,
    Projection,
    Sublayer,
    side_by_side,
)
from sparseframe.layers.fused.probing import sizes_of
from sparseframe.model.compressed import all_filters
from sparseframe.model.key_values import Room

Angles = Sequence[Sequence[Tensor]]


class Shape(NamedTuple):
    """A program takes `length` tokens of each sequence, and treats sparse inputs as for a call of `whole_length`."""

    sequences: int
    length: int
    whole_length: int
    has_head: bool
    threads: int


def cache_fields(seen: int, room: Room, is_real: Tensor | None) -> tuple[int, int, int]:
    """`is_real` covers the `seen` tokens and any new ones."""
    return seen, room.address, 0 if is_real is None else is_real.data_ptr()


class _Rows(NamedTuple):
    address: int
    stride: int


class RowProgram:
    """It ends in the head, or else in the last norm."""

    def __init__(self, plan: Plan, matmul: Callable[[Linear], Matmul], shape: Shape) -> None:
        self._matmul = matmul
        self._shape = shape.sequences, shape.length
        self._rows = shape.sequences * shape.length
        self._whole_length = shape.whole_length
        self._threads = shape.threads
        self._stages: list[list[Launch]] = []
        self._alive: list[Any] = []  # all that the launches have the address of
        self._buffers: dict[tuple[Any, int], Tensor] = {}
        self._angles: dict[int, list[Tensor]] = {}
        self._call = np.zeros(2 * attention.CALL_FIELDS, np.int64)
        self._attentions = iter(enumerate(plan.attentions))
        self._sources = itertools.count()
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
        if shape.has_head:
            (result,) = self._add_linears(result, [Linear(plan.head)])
            result = result[:, :outputs]
        self._result = result.unflatten(0, self._shape)
        self._replay = Replay(self._stages, shape.threads)

    def run(self, x: Tensor, angles: Angles, caches: Sequence[int]) -> Tensor:
        """`caches` are the `cache_fields` of the decoder's own tokens, and then those of its source."""
        self._stream.copy_(x)
        for number, (cosines, sines) in self._angles.items():
            cosines.copy_(angles[number][0])
            sines.copy_(angles[number][1])
        self._call[:] = caches
        self._replay()
        return torch.clone(self._result, memory_format=torch.contiguous_format)

    def _add_output(self, sublayer: Sublayer, x: Tensor) -> _Rows:
        """A removed attention still runs, as it does in the model, whose cache has a layer for it."""
        if isinstance(sublayer.mixer, Attention):
            x = self._add_attention(sublayer.mixer, x)
        elif isinstance(sublayer.mixer, CrossAttention):
            x = self._add_cross_attention(sublayer.mixer, x)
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
        fields += causal.window, number
        bias = 0 if causal.bias is None else causal.bias.data_ptr()
        self._add_mixing([*fields, attention.OWN, bias, bits_of((mixer.cap or 0) * LOG2_E)], depths[1:], 0)
        return mixed

    def _add_cross_attention(self, mixer: CrossAttention, x: Tensor) -> Tensor:
        depth = len(mixer.query.rows) // mixer.heads
        mixed = self._buffer("mixed", mixer.heads * depth)
        fields = [*self._add_projections(x, [mixer.query])[0], depth, depth, 0, *[0, 0, 0, depth, 0] * 2]
        fields += mixed.data_ptr(), mixer.heads, 1, bits_of(mixer.scale * LOG2_E), 0, 0, 0, 0
        fields += (
            LONGEST_SOURCE,
            next(self._sources),
            attention.MASKED_SOURCE if mixer.is_masked else attention.SOURCE,
            0,
            0,
        )
        self._add_mixing(fields, (depth, depth), attention.CALL_FIELDS)
        return mixed

    def _add_mixing(self, fields: Sequence[int], depths: Sequence[int], first_call_field: int) -> None:
        sequences, length = self._shape
        parts = min(fields[attention.HEADS], self._threads // math.gcd(sequences, self._threads))
        padded = [depth + -depth % LANES for depth in depths]
        scratch = attention.scratch_floats(sum(padded), fields[attention.WINDOW])
        arguments = self._table([*fields, length, parts]), self._call[first_call_field:].ctypes.data
        self._add(attention.attention(*padded), sequences * parts, scratch, arguments)

    def _add_projections(self, x: Tensor, projections: Sequence[Projection]) -> list[_Rows]:
        """A layer that several of them are part of runs once."""
        linears = {id(each.linear.holder): each.linear for each in projections}
        outputs = dict(zip(linears, self._add_linears(x, list(linears.values())), strict=True))
        found = [outputs[id(each.linear.holder)][:, each.rows[0] :] for each in projections]
        return [_Rows(each.data_ptr(), each.stride(0)) for each in found]

    def _add_linears(self, x: Tensor, linears: Sequence[Linear]) -> list[Tensor]:
        thresholds = list(map(self._threshold, linears))
        numbers: dict[Any, int] = {}

        def spare(threshold: float, key: Any, floats: int) -> Tensor:
            return self._memory(("prepared", numbers.setdefault((threshold, key), len(numbers))), floats)

        inputs = {}
        for threshold in set(thresholds):
            own = spare(threshold, "above", x.numel()).view_as(x) if threshold else x
            if threshold:
                arguments = x.data_ptr(), own.data_ptr(), x.shape[1], int(np.float32(threshold).view(np.int32))
                self._add(rows.thresholding(), self._rows, 0, arguments)
            inputs[threshold] = Inputs(own, len(linears), self._threads, functools.partial(spare, threshold))
        matmuls = list(map(self._matmul, linears))
        outputs = [self._buffer(("output", k), len(matmul.bias)) for k, matmul in enumerate(matmuls)]
        launches = []
        for matmul, threshold, y in zip(matmuls, thresholds, outputs, strict=True):
            launches += matmul.launches(inputs[threshold], y)
        self._stages += [[each for own in inputs.values() for stage in own.stage.values() for each in stage], launches]
        return outputs

    def _threshold(self, linear: Linear) -> float:
        filters = [] if linear.layer is None else all_filters(linear.layer)
        sequence = torch.empty(self._whole_length, 0, device="cpu")
        return max((each.threshold() or 0 for each in filters if each.covers(sequence)), default=0)

    def _add(self, kernel: Kernel, tasks: int, scratch_floats: int, arguments: Sequence[int]) -> None:
        with recording() as launches:
            kernel.job(tasks, self._threads, scratch_floats, arguments)()
        self._stages.append(launches)

    def _buffer(self, role: Any, features: int) -> Tensor:
        return self._memory(role, self._rows * features).view(self._rows, features)

    def _memory(self, role: Any, floats: int) -> Tensor:
        """Blocks share it. A register's worth may be read past the end."""
        if (role, floats) not in self._buffers:
            self._buffers[role, floats] = torch.zeros(floats + LANES, dtype=torch.float32, device="cpu")[:-LANES]
        return self._buffers[role, floats]

    def _norm(self, norm: Norm | None) -> int:
        return 0 if norm is None else self._table(norm_fields(norm))

    def _table(self, fields: Sequence[int]) -> int:
        self._alive.append(np.array(fields, np.int64))
        return int(self._alive[-1].ctypes.data)
