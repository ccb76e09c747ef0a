"""Turns sublayers into the steps that the kernels run, and shares those among threads."""

import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import attrs
import numpy as np
from torch import Tensor

from sparseframe.layers.fused.kernels import attention, matmul, rowwise, tables
from sparseframe.layers.fused.packing import Array, Packed
from sparseframe.layers.fused.plan import Attention, Mlp, Norm, Projection, Sublayer

_SHARING_COSTS = 1.15  # times the work of whole tiles, as threads wait for each other and pass values between cores


class _Buffer(NamedTuple):
    row: int
    is_kept: bool


@attrs.frozen(eq=False)
class _Step:
    """`sharing` says whether threads can share it, and if so, whether a part needs only that part of the last step."""

    kernel: Callable[[int], Any]
    source: _Buffer
    target: _Buffer
    arguments: Sequence[int]
    sharing: Literal["none", "waits", "follows"]
    reads_other_tiles: bool = False


class Program:
    """The steps from a stack's input to its output. Its kernels are compiled when a tile width is first needed."""

    def __init__(self, sublayers: Sequence[Sublayer], packed: Callable[..., Packed]) -> None:
        self._packed = packed
        self._steps: list[_Step] = []
        self._alive: list[object] = []  # all that the steps have the address of
        self._rounded: dict[tuple[_Buffer, bool], _Buffer] = {}
        self._free = 0
        self.attentions = 0
        self.passing_rows = 0
        self.scratch_rows = 0

        self.inputs = packed(sublayers[0].projections()[0]).inputs
        self.outputs = len(sublayers[-1].output.rows)
        mixers = [each.mixer for each in sublayers if isinstance(each.mixer, Attention)]
        self._stream = _Buffer(0, True)
        self._stream_rows = _rounded_up(max(self.inputs, *(len(each.output.rows) for each in sublayers)))
        self._projection_rows = _rounded_up(max((len(p.rows) for m in mixers for p in (m.query, m.value)), default=0))
        self.kept_rows = self._stream_rows + 5 * self._projection_rows + attention.MOST_TOGETHER

        self._add(rowwise.transfer, (False,), self._stream, self._stream, [self.inputs], "waits")
        for sublayer in sublayers:
            self._add_sublayer(sublayer)
        self._add(rowwise.transfer, (True,), self._stream, self._stream, [self.outputs], "waits")

        self.table = np.zeros((len(self._steps), tables.STEP_FIELDS), np.int64)
        for row, step in zip(self.table, self._steps, strict=True):
            row[tables.SOURCE : tables.OWN + len(step.arguments)] = *step.source, *step.target, *step.arguments
        self._compiled: set[int] = set()
        self.tasks = functools.lru_cache(64)(functools.partial(_tasks, self._steps))

    def compile(self, width: int) -> None:
        if width not in self._compiled:
            self.table[:, tables.WIDTHS.index(width)] = [step.kernel(width).address for step in self._steps]
            self._compiled.add(width)

    def _add_sublayer(self, sublayer: Sublayer) -> None:
        self._free = 0
        self._rounded.clear()
        x = self._stream
        if sublayer.before is not None:
            x = self._passing(len(sublayer.before.weight))
            self._add_norm(sublayer.before, x)
        if isinstance(sublayer.mixer, Attention):
            x = self._add_attention(sublayer.mixer, x)
        elif sublayer.mixer is not None:
            x = self._add_mlp(sublayer.mixer, x)
        self._add_matmuls(x, {self._stream: sublayer.output}, sublayer.gain, sublayer.is_residual)
        if sublayer.after is not None:
            self._add_norm(sublayer.after, self._stream)

    def _add_norm(self, norm: Norm, target: _Buffer) -> None:
        arguments = [len(norm.weight), norm.centres, _bits(norm.epsilon), norm.weight.data_ptr(), norm.bias.data_ptr()]
        self._alive.append(norm)
        self._add(rowwise.norm, (), self._stream, target, arguments, "none")

    def _add_mlp(self, mlp: Mlp, x: _Buffer) -> _Buffer:
        neurons = len(mlp.up.rows)
        projections = {self._passing(neurons): each for each in (mlp.gate, mlp.up) if each is not None}
        self._add_matmuls(x, projections)
        buffers = list(projections)
        arguments = [neurons, mlp.gate is not None]
        self._add(rowwise.activation, (mlp.activation,), buffers[0], buffers[-1], arguments, "follows")
        return buffers[-1]

    def _add_attention(self, mixer: Attention, x: _Buffer) -> _Buffer:
        # Keys and values alternate between two places, since other tiles may still be reading the last block's.
        number = self.attentions
        self.attentions += 1
        places = (0, 1, 2) if number % 2 else (0, 3, 4)
        query, key, value = (_Buffer(self._stream_rows + k * self._projection_rows, True) for k in places)
        self._add_matmuls(x, {query: mixer.query, key: mixer.key, value: mixer.value})
        if mixer.rotary is not None:
            self.scratch_rows = max(self.scratch_rows, 2 * mixer.rotary.turned)
            rotary = [mixer.depth, mixer.rotary.turned, mixer.rotary.gap, number]
            self._add(attention.rotation, (), query, query, [mixer.heads, *rotary], "waits")
            self._add(attention.rotation, (), key, key, [mixer.key_heads, *rotary], "follows")
        value_depth = len(mixer.value.rows) // mixer.key_heads
        mixed = self._passing(mixer.heads * value_depth)
        shape = [mixer.heads, mixer.heads // mixer.key_heads, mixer.depth, value_depth]
        arguments = [*shape, key.row, value.row, _bits(mixer.scale), number]
        self._steps.append(_Step(attention.attention, query, mixed, arguments, "waits", reads_other_tiles=True))
        return mixed

    def _add_matmuls(
        self, x: _Buffer, projections: dict[_Buffer, Projection], gain: Tensor | None = None, adds: bool = False
    ) -> None:
        weights = [self._packed(projection, gain) for projection in projections.values()]
        sources = [self._codes(x, weight) if weight.dtype == "int8" else x for weight in weights]
        for k, (weight, source, target) in enumerate(zip(weights, sources, projections, strict=True)):
            constants = weight.dtype, weight.form
            self._add(matmul.matmul, constants, source, target, weight.arguments(adds), "follows" if k else "waits")
        self._alive += weights

    def _codes(self, x: _Buffer, weight: Packed) -> _Buffer:
        """`x` rounded for that weight, once for all that read it alike."""
        key = x, weight.form == "picked"
        if key not in self._rounded:
            self._rounded[key] = self._passing(1 + _rounded_up(weight.inputs) // 4)
            self._add(rowwise.rounding, key[1:], x, self._rounded[key], [weight.inputs], "none")
        return self._rounded[key]

    def _passing(self, rows: int) -> _Buffer:
        buffer = _Buffer(self._free, False)
        self._free += _rounded_up(rows)
        self.passing_rows = max(self.passing_rows, self._free)
        return buffer

    def _add(self, kernel: Callable[..., Any], constants: tuple[Any, ...], *fields: Any) -> None:
        self._steps.append(_Step(lambda width: kernel(width, *constants), *fields))


def _rounded_up(rows: int) -> int:
    """Kernels read whole octets, and write whole slices."""
    return -(-rows // 8) * 8


def _bits(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


def _tasks(steps: Sequence[_Step], whole_tiles: int, last_width: int, threads: int) -> tuple[Array, bool]:
    """The table of tasks, and whether threads share tiles. They do so only if whole ones would leave some idle."""
    tiles = whole_tiles + 1
    last = last_width / tables.WIDEST
    longest = max(-(-whole_tiles // threads), whole_tiles // threads + last)
    shares = longest * threads > _SHARING_COSTS * (whole_tiles + last)

    def starts_stage(at: int) -> bool:
        if not shares:
            return steps[at].reads_other_tiles
        return steps[at].sharing == "waits" or (steps[at].sharing == "none" and steps[at - 1].sharing != "none")

    rows: list[tuple[int, ...]] = []
    for first, end in itertools.pairwise([0, *filter(starts_stage, range(1, len(steps))), len(steps)]):
        parts = threads if shares and steps[first].sharing != "none" else 1
        done = len(rows)
        rows += [(first, end, tile, part, parts, done) for tile in range(tiles) for part in range(parts)]
    return np.array(rows, np.int64), shares
