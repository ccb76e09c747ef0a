"""The orders in which these kernels read their weights. Each is packed with zeros up to whole runs and strips."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from sparseframe.errors import PatternError
from sparseframe.host.switches import uses_kernels
from sparseframe.layers.encoding import from_nibbles, to_nibbles
from sparseframe.layers.low_precision.own import OwnLayout
from sparseframe.layers.low_precision.strips.sizes import LINE, RUN, STEP, STRIP
from sparseframe.layers.sparse.layout import PackedWeight

_CALL_CYCLES = 10_000
_CYCLES_PER_BYTE = 0.25
_NEON_PICKING = 2  # times the dense kernel's time, since only that one has dot products there
_JUMP_BYTES = 2048  # that a sweep reads in the time that is lost where an input's weights begin


class ShortsLayout(OwnLayout):
    """It packs a band of `_band` outputs at a time, in `_bits` for each weight."""

    _band = STRIP
    _source: ClassVar[Any]

    @property
    def _bits(self) -> int:
        return self.precision.bits

    def estimate(self, weight: Tensor, rows: Sequence[int]) -> list[float]:
        reading = _CYCLES_PER_BYTE * self._bits / 8
        per_weight = (math.hypot((0.5 + 0.6 * count) / self.lanes, reading) for count in rows)
        return [_CALL_CYCLES + weight.shape.numel() * cycles for cycles in per_weight]

    def prepare_narrow(self, packed: PackedWeight, scales: Tensor) -> Callable[[Tensor, Tensor, Tensor, Tensor], None]:
        from sparseframe.layers.low_precision.strips.matmul import StripMatmul

        return StripMatmul(self._source, packed.shape, self.precision, scales)

    def _size(self, shape: Sequence[int]) -> int:
        return math.prod(self._padded_shape(shape)) * self._bits // 8

    def _padded_shape(self, shape: Sequence[int]) -> tuple[int, int]:
        run = min(RUN, self.precision.group_size or RUN)
        return shape[0] + -shape[0] % self._band, shape[1] + -shape[1] % run

    def _padded(self, codes: Tensor) -> Tensor:
        outputs, inputs = self._padded_shape(codes.shape)
        return pad(codes.to_dense(), (0, inputs - codes.shape[1], 0, outputs - len(codes)))


class StripLayout(ShortsLayout):
    """Dense int4, by strip, eight inputs and output. The even inputs come first in a word, and then the odd ones."""

    name = _source = "strips"

    def _values(self, codes: Tensor) -> Tensor:
        padded = self._padded(codes)
        return to_nibbles(padded.view(len(padded) // STRIP, STRIP, -1, 4, 2).permute(0, 2, 1, 4, 3).flatten(3))

    def look_up(self, packed: PackedWeight, scales: Tensor, outputs: Tensor) -> Tensor:
        """In a kernel, since torch's many small steps would take a twentieth of a small model's token."""
        if not (scales.is_cpu and outputs.is_cpu and outputs.dtype == torch.int64 and uses_kernels()):
            return super().look_up(packed, scales, outputs)
        from sparseframe.layers.low_precision.strips.kernels import lookup

        inputs = packed.shape[1]
        outputs = outputs.contiguous()
        rows = scales.new_empty(len(outputs), inputs, dtype=torch.float32)
        sizes = inputs, self._padded_shape(packed.shape)[1] // 8, scales.shape[1], self.precision.group_size or 0
        lookup().job(len(outputs), 1, 1, sizes)(*map(Tensor.data_ptr, (outputs, rows, packed.values, scales)))
        return rows

    def rows(self, packed: PackedWeight, outputs: Tensor | None) -> Tensor:
        words = _by_output(packed.values.view(-1, self._padded_shape(packed.shape)[1] // 8, STRIP, 4), outputs)
        return _cropped(from_nibbles(words).unflatten(2, (2, 4)).transpose(2, 3).flatten(1), packed, outputs)


class PickedLayout(ShortsLayout):
    """2:4 in int4. A step has a word of weights for each output of a strip, and then two bytes of their positions.

    The first kept of each four inputs come first, and then the second ones.
    """

    name = _source = "picked"
    _bits = 3

    def estimate(self, weight: Tensor, rows: Sequence[int]) -> list[float]:
        if (self._padded(weight).view(-1, 4).ne(0).sum(1, dtype=torch.int8) > 2).any():
            raise PatternError("it is not 2:4")
        return [cycles * (_NEON_PICKING if self.has_dotprod else 1) for cycles in super().estimate(weight, rows)]

    def _values(self, codes: Tensor) -> Tensor:
        padded = self._padded(codes)
        a, b, c, d = quads = padded.view(len(padded) // STRIP, STRIP, -1, STEP // 4, 4).permute(4, 0, 2, 1, 3)
        is_zero = (quads == 0).byte()
        first = is_zero[0] * (1 + is_zero[1])  # at most 2, and the second lies behind it
        second = torch.maximum(3 - is_zero[3] * (1 + is_zero[2]), first + 1)
        kept = a.where(first == 0, b.where(first == 1, c)), d.where(second == 3, c.where(second == 2, b))
        where = torch.stack([first, second], 3)
        positions = where[..., 0] | where[..., 1] << 2 | where[..., 2] << 4 | where[..., 3] << 6
        return torch.cat([to_nibbles(torch.cat(kept, 3)).flatten(2), positions.flatten(2)], 2)

    def rows(self, packed: PackedWeight, outputs: Tensor | None) -> Tensor:
        steps = packed.values.view(-1, self._padded_shape(packed.shape)[1] // STEP, 6 * STRIP).view(torch.uint8)
        words, bytes_ = (_by_output(part.unflatten(2, (STRIP, -1)), outputs) for part in steps.split(4 * STRIP, 2))
        numbers = torch.arange(4, dtype=torch.uint8, device=steps.device)
        positions = (bytes_[..., None] >> 2 * numbers & 3)[..., None]
        spread = from_nibbles(words).unflatten(2, (2, 4))[..., None] * (positions == numbers)
        return _cropped((spread[:, :, 0] + spread[:, :, 1]).flatten(1), packed, outputs)


class ColumnLayout(ShortsLayout):
    """int8 or int4 by input, so that the weights of an input that is zero need not be read.

    Within a line, the outputs lie so that they come in order once the kernel has interleaved two lines.
    """

    name = _source = "columns"

    def pays(self, outputs: int, sparsity: float) -> bool:
        """Whether it reads one row's weights sooner than a kernel that reads them all, in one sweep."""
        run = outputs * self._bits / 8
        return (1 - sparsity) * (1 + _JUMP_BYTES / run) < 1

    @property
    def _band(self) -> int:  # type: ignore[override]
        return 8 * LINE // self._bits

    def _values(self, codes: Tensor) -> Tensor:
        padded = self._padded(codes)
        lines = padded.view(-1, 2, 16 // self._bits, 4, 4, padded.shape[1]).permute(5, 0, 3, 1, 4, 2).flatten(1)
        return to_nibbles(lines) if self._bits == 4 else lines

    def rows(self, packed: PackedWeight, outputs: Tensor | None) -> Tensor:
        inputs = self._padded_shape(packed.shape)[1]
        lines = packed.values.view(inputs, -1)
        if outputs is None:
            codes = from_nibbles(lines) if self._bits == 4 else lines
            in_order = codes.view(inputs, -1, 4, 2, 4, 16 // self._bits).permute(1, 3, 5, 2, 4, 0).flatten(0, 4)
            return _cropped(in_order, packed, None)
        fields = 16 // self._bits
        short = outputs // self._band * (LINE // 2) + outputs % 16 // 4 * 8 + outputs // (16 * fields) % 2 * 4
        shorts = lines.view(torch.int16).T[short + outputs % 4]
        highest = shorts << (16 - self._bits * (1 + outputs // 16 % fields)).short()[:, None]
        return _cropped((highest >> 16 - self._bits).to(torch.int8), packed, outputs)


def _by_output(strips: Tensor, outputs: Tensor | None) -> Tensor:
    """From (strips, steps, outputs of a strip, bytes) to (outputs, steps, bytes)."""
    return strips.transpose(1, 2).flatten(0, 1) if outputs is None else strips[outputs // STRIP, :, outputs % STRIP]


def _cropped(rows: Tensor, packed: PackedWeight, outputs: Tensor | None) -> Tensor:
    return rows[: packed.shape[0] if outputs is None else None, : packed.shape[1]].contiguous()
