"""Turns sublayers into the steps that the kernels run."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
from torch import Tensor

from sparseframe.layers.fused.kernels import amx, amx_attention, amx_matmul, attention, matmul, rowwise, runner, tables
from sparseframe.layers.fused.kernels.bfloat16 import HAS_BFLOAT16
from sparseframe.layers.fused.kernels.runner import bits_of
from sparseframe.layers.fused.packing import Packed
from sparseframe.layers.fused.plan import Attention, Linear, Mlp, Norm, Projection, Sublayer, side_by_side
from sparseframe.layers.fused.steps import Buffer, Step, table_of, tasks_for
from sparseframe.model.structure import computes_first_token


class Program:
    """The steps from a stack's input to its output. Its kernels are compiled when a tile width is first needed.

    If the model reads only the first token after some attention, the steps end with that sublayer, and give only that
    token's output. The program for the `rest` is then to run on it. One that `fills_cache` also writes out each
    attention's keys and values.
    """

    def __init__(self, sublayers: Sequence[Sublayer], packed: Callable[..., Packed], fills_cache: bool = False) -> None:
        self._packed = packed
        self._fills_cache = fills_cache
        self._steps: list[Step] = []
        self._alive: list[object] = []  # all that the steps have the address of
        self._rounded: dict[tuple[Buffer, str], Buffer] = {}
        self._free = 0
        self.attentions = 0
        self.passing_rows = 0
        self.scratch_floats = 0
        self.uses_amx = False
        self._is_for_first_tokens = False

        last = max((k for k, each in enumerate(sublayers) if each.attends), default=None)
        may_end = last is not None and not any(each.is_parallel for each in sublayers)
        end = last + 1 if may_end and last is not None and _is_for_first_token(sublayers[last]) else None
        self.gives_first_token = end is not None
        self.rest = Program(sublayers[end:], packed) if end and sublayers[end:] else None
        sublayers = sublayers[:end]
        first = sublayers[0]
        self.inputs = len(first.output.rows) if first.is_removed else packed(first.projections()[0]).inputs
        self.outputs = len(sublayers[-1].output.rows)
        mixers = [each.mixer for each in sublayers if isinstance(each.mixer, Attention) and each.attends]
        self._stream = Buffer(0, True)
        self._stream_rows = _rounded_up(max(self.inputs, *(len(each.output.rows) for each in sublayers)))
        heads = [each.heads * _rounded_up(max(each.depth, each.value_depth)) for each in mixers]
        self._projection_rows = max(heads, default=0)
        self.kept_rows = self._stream_rows + 5 * self._projection_rows + attention.MOST_TOGETHER

        self._add(rowwise.transfer, (False,), self._stream, self._stream, [self.inputs], "waits")
        for k, group in enumerate(side_by_side(sublayers), 1):
            self._add_group(group, k == end)
        self._add(rowwise.transfer, (True,), self._stream, self._stream, [self.outputs], "waits")

        self.table = table_of(self._steps)
        self._compiled: set[int] = set()
        self.tasks = functools.lru_cache(64)(functools.partial(tasks_for, self._steps))

    @classmethod
    def of_matmul(cls, weight: Packed) -> "Program":
        """For a single layer with int8 inputs."""
        return cls([Sublayer(output=Projection(Linear(None), range(weight.outputs)))], lambda *_: weight)

    def compile(self, width: int) -> None:
        if width not in self._compiled:
            self.table[:, tables.WIDTHS.index(width)] = [step.kernel(width).address for step in self._steps]
            self._compiled.add(width)

    def compile_all(self) -> None:
        runner.runner()
        for width in tables.WIDTHS:
            self.compile(width)
        if self.rest is not None:
            self.rest.compile_all()

    def _add_group(self, group: list[Sublayer], is_for_first_tokens: bool) -> None:
        """Attention comes last, since no passing value outlives its wait for the other tiles."""
        self._free = 0
        self._rounded.clear()
        group = sorted(group, key=lambda sublayer: sublayer.attends)
        for sublayer, x in zip(group, list(map(self._add_input, group)), strict=True):
            if sublayer.attends:
                x = self._add_attention(sublayer.mixer, x, is_for_first_tokens)  # type: ignore[arg-type]
            elif isinstance(sublayer.mixer, Mlp) and not sublayer.is_removed:
                x = self._add_mlp(sublayer.mixer, x)
            self._add_ending(sublayer, x)

    def _add_input(self, sublayer: Sublayer) -> Buffer:
        if sublayer.before is None or sublayer.is_removed:
            return self._stream
        x = self._passing(len(sublayer.before.weight))
        self._add_norm(sublayer.before, self._stream, x)
        return x

    def _add_ending(self, sublayer: Sublayer, x: Buffer) -> None:
        if sublayer.inner is None:
            self._add_matmuls(x, {self._stream: sublayer.output}, gain=sublayer.gain, adds=sublayer.is_residual)
        else:
            output = self._passing(len(sublayer.output.rows))
            self._add_matmuls(x, {output: sublayer.output})
            self._add_norm(sublayer.inner, output, self._stream, adds=True)
        if sublayer.after is not None:
            self._add_norm(sublayer.after, self._stream, self._stream)

    def _add_norm(self, norm: Norm, source: Buffer, target: Buffer, *, adds: bool = False) -> None:
        self._alive.append(norm)
        self._add(rowwise.norm, (), source, target, [*rowwise.norm_fields(norm), adds], "none")

    def _add_mlp(self, mlp: Mlp, x: Buffer) -> Buffer:
        projections = {self._passing(len(each.rows)): each for each in (mlp.gate, mlp.up) if each is not None}
        self._add_matmuls(x, projections, activation=mlp.activation)
        return list(projections)[-1]

    def _add_attention(self, mixer: Attention, x: Buffer, is_for_first_tokens: bool) -> Buffer:
        # Keys and values alternate between two places, since other tiles may still be reading the last block's.
        number = self.attentions
        self.attentions += 1
        places = (0, 1, 2) if number % 2 else (0, 3, 4)
        query, key, value = (Buffer(self._stream_rows + k * self._projection_rows, True) for k in places)
        mixed = self._passing(self._projection_rows)
        projections = {query: mixer.query, key: mixer.key, value: mixer.value}
        shape = [mixer.heads, mixer.heads // mixer.key_heads, mixer.depth, mixer.value_depth]
        about = [*shape, key.row, value.row, bits_of(mixer.scale), number]
        is_rough = HAS_BFLOAT16 and all(self._packed(each).dtype == "int8" for each in projections.values())
        if is_rough and amx.HAS_AMX:
            self.uses_amx = True
            kernel, constants = amx_attention.amx_attention, tuple[bool, ...]()
            conversions = {
                "queries": [mixer.heads, mixer.depth, bits_of(mixer.scale * attention.LOG2_E)],
                "keys": [mixer.key_heads, mixer.depth, bits_of(1)],
                "values": [mixer.key_heads, mixer.value_depth, bits_of(1)],
            }
            for (role, arguments), (target, projection) in zip(conversions.items(), projections.items(), strict=True):
                self._add_matmuls(x, {mixed: projection})  # one at a time, so that the floats stay in the cache
                self._add_to_heads(mixer, role, mixed, number)
                self._add(amx_attention.conversion, (role,), mixed, target, arguments, "waits")
        else:
            kernel, constants = attention.attention, (is_rough,)
            self._add_matmuls(x, projections)
            if is_for_first_tokens:  # the queries' matmul
                self._steps[-3] = attrs.evolve(self._steps[-3], is_for_first_tokens=not self._steps[-3].takes_group)
            for role, buffer in ("queries", query), ("keys", key), ("values", value):
                self._add_to_heads(mixer, role, buffer, number)
            if is_rough:
                self._add(attention.pairing, (), query, query, about, "waits")
        self._is_for_first_tokens = is_for_first_tokens
        self._add(kernel, constants, query, mixed, about, "waits", reads_other_tiles=True)
        return mixed

    def _add_to_heads(self, mixer: Attention, role: str, buffer: Buffer, number: int) -> None:
        """All that happens between a projection and the attention."""
        heads, depth, norm, cache = {
            "queries": (mixer.heads, mixer.depth, mixer.query_norm, None),
            "keys": (mixer.key_heads, mixer.depth, mixer.key_norm, tables.CACHED_KEYS),
            "values": (mixer.key_heads, mixer.value_depth, None, tables.CACHED_VALUES),
        }[role]
        if norm is not None:
            for head in (buffer._replace(row=buffer.row + k * depth) for k in range(heads)):
                self._add_norm(norm, head, head)
        if mixer.rotary is not None and role != "values":
            self.scratch_floats = max(self.scratch_floats, 2 * mixer.rotary.turned * tables.WIDEST)
            arguments = [heads, depth, mixer.rotary.turned, mixer.rotary.gap, number]
            self._add(attention.rotation, (), buffer, buffer, arguments, "waits")
        if cache is not None and self._fills_cache:
            self._add(attention.caching, (), buffer, buffer, [heads, depth, number, cache], "waits")

    def _add_matmuls(
        self,
        x: Buffer,
        projections: dict[Buffer, Projection],
        *,
        gain: Tensor | None = None,
        adds: bool = False,
        activation: str | None = None,
    ) -> None:
        """The `activation` is for the last projection, which is then multiplied by the first if that is another."""
        weights = [self._packed(projection, gain) for projection in projections.values()]
        sources = [self._codes(x, weight) if weight.dtype == "int8" else x for weight in weights]
        for k, (weight, source, target) in enumerate(zip(weights, sources, projections, strict=True)):
            kind, *factors = matmul.ACTIVATIONS[activation if k == len(weights) - 1 else None]
            gate = next(iter(projections)).row - target.row if kind else 0
            arguments = [*weight.arguments(), adds, target.is_kept, gate, kind, *map(bits_of, factors)]
            fields = source, target, arguments, "follows" if k else "waits"
            if weight.is_for_amx:
                self.uses_amx = True
                self.scratch_floats = max(self.scratch_floats, amx_matmul.SCRATCH_FLOATS)
                self._add(amx_matmul.amx_matmul, (weight.form == "masked",), *fields, takes_group=True)
            else:
                self._add(matmul.matmul, (weight.dtype, weight.form), *fields, band=weight.band)
        self._alive += weights

    def _codes(self, x: Buffer, weight: Packed) -> Buffer:
        """`x` rounded for that weight, once for all that read it alike."""
        key = x, weight.order
        if key not in self._rounded:
            self._rounded[key] = self._passing(1 + (weight.inputs + tables.AMX_PANEL) // 4)  # AMX reads whole panels
            self._add(rowwise.rounding, key[1:], x, self._rounded[key], [weight.inputs], "none")
        return self._rounded[key]

    def _passing(self, rows: int) -> Buffer:
        buffer = Buffer(self._free, False)
        self._free += _rounded_up(rows)
        self.passing_rows = max(self.passing_rows, self._free)
        return buffer

    def _add(self, kernel: Callable[..., Any], constants: tuple[Any, ...], *fields: Any, **flags: Any) -> None:
        flags["is_for_first_tokens"] = self._is_for_first_tokens and not flags.get("takes_group")
        self._steps.append(Step(lambda width: kernel(width, *constants), *fields, **flags))


def _is_for_first_token(sublayer: Sublayer) -> bool:
    layer = sublayer.output.linear.layer
    return layer is not None and computes_first_token(layer)


def _rounded_up(rows: int) -> int:
    """Kernels read whole octets, and write whole slices."""
    return -(-rows // 32) * 32
