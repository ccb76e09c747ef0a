"""Packed N:M: exactly N values for every M inputs, and each one's position within its group in a few bits.

Outputs are taken `BLOCK` at a time and lie side by side, one to a vector lane. A 32-bit word holds the positions of
as many whole groups of one output as fit. Both axes are padded with zeros to whole blocks and words.

| tensor    | order                                  |
|-----------|----------------------------------------|
| values    | block, word, group, slot (N), output   |
| positions | block, word, output                    |
| pattern   | N, M                                   |
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import attrs
import torch
from torch import Tensor
from torch.nn.functional import pad

import sparseframe as sf
from sparseframe_layouts.octets import OctetLayout
from sparseframe_layouts.schedule import OUTPUT_TILE_FLOATS, Product, Work, scale_arguments
from sparseframe_layouts.strips import Products

BLOCK = 16
GROUP_SIZES = (4, 8, 16)
TALLEST_PICKING_TILE = 12

_TILE_CYCLES = {16: 2.2, 24: 2.7, 32: 3.2, 48: 4.2, 64: 5.2}
_PICKING_CYCLES = {4: (0.14, 0.16), 8: (0.08, 0.27), 16: (0.05, 0.62)}  # by M: once, and for each row
# With AVX-512 one permute picks from any group, and only the tallest tiles beat that.
_WIDE_TILE_CYCLES, _WIDE_PICKING_CYCLES = {64: 6.0, 128: 10.0}, (0.07, 0.085)
_WIDENING_CYCLES = 1.0  # for a register
_BAND_SIZE = 2**17  # weights
_INDICES = {"positions": torch.int32, "pattern": torch.int32}


@attrs.frozen
class Geometry:
    """How one N:M pattern fills a word of positions."""

    n: int
    m: int

    @property
    def bits(self) -> int:
        """Bits in one position."""
        return self.m.bit_length() - 1

    @property
    def groups(self) -> int:
        """Groups in one word; at most as many as span 64 inputs, which is what the tallest tile can cache."""
        return min(32 // (self.n * self.bits), 64 // self.m)

    @property
    def allowed(self) -> bool:
        return self.m in GROUP_SIZES and 0 < self.n < self.m and self.groups > 0

    def grid(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """The blocks and words that cover a weight."""
        return -(-shape[0] // BLOCK), -(-shape[1] // (self.groups * self.m))

    def shifts(self, device: torch.device) -> Tensor:
        """Where each position of a word starts, as a column."""
        return torch.arange(self.groups * self.n, dtype=torch.int32, device=device)[:, None] * self.bits


class NmLayout(sf.Layout):
    """N:M with M of 4, 8 or 16 and N up to 8. The pattern is read from the weight; 2:4 takes 53% of dense."""

    def pack(self, weight: Tensor) -> sf.PackedWeight:
        geometry = _tightest(weight)
        blocks, words = geometry.grid(weight.shape)
        values = weight.values().new_empty(blocks, words, geometry.groups * geometry.n, BLOCK)
        positions = values.new_empty(blocks, words, BLOCK, dtype=torch.int32)
        for band, rows, columns, band_values in _bands(weight):
            _pack_band(geometry, rows, columns, band_values, values[band], positions[band])
        pattern = torch.tensor([geometry.n, geometry.m], dtype=torch.int32, device=weight.device)
        indices = {"positions": positions.flatten(), "pattern": pattern}
        return sf.PackedWeight(shape=weight.shape, values=values.flatten(), indices=indices)

    def unpack(self, packed: sf.PackedWeight) -> tuple[Tensor, Tensor]:
        geometry, device = _geometry(packed), packed.values.device
        blocks, words = geometry.grid(packed.shape)
        fields = packed.indices["positions"].view(blocks, words, 1, BLOCK) >> geometry.shifts(device)
        groups = torch.arange(words * geometry.groups * geometry.n, device=device).view(words, -1, 1) // geometry.n
        columns = groups * geometry.m + (fields & (geometry.m - 1))
        rows = torch.arange(blocks * BLOCK, device=device).view(blocks, 1, 1, BLOCK)
        return rows.expand_as(columns).flatten(), columns.flatten()

    def check(self, packed: sf.PackedWeight) -> None:
        positions, pattern = packed.vectors(_INDICES)
        if len(pattern) != 2 or not (geometry := _geometry(packed)).allowed:
            raise sf.TensorError(f"the nm layout cannot hold the pattern {pattern[:8].tolist()}")
        blocks, words = geometry.grid(packed.shape)
        needed = blocks * words * BLOCK * geometry.groups * geometry.n, blocks * words * BLOCK
        if (found := (len(packed.values), len(positions))) != needed:
            raise sf.TensorError(f"the counts of values and positions must be {needed}, not {found}")

    def prepare_backward(self, packed: sf.PackedWeight) -> sf.Gradients:
        return Products(lambda: self.unpack(packed), packed.shape, (1, 1))

    def cost(self, packed: sf.PackedWeight, rows: int) -> float:
        return _work(packed.shape, _geometry(packed), lanes=8).cost(rows)

    def prepare_forward(self, packed: sf.PackedWeight) -> Callable[[Tensor, Tensor, Tensor, Tensor], None]:
        return _product(packed, "float32", False, (0, 0, 0))

    def narrow(self, precision: sf.Precision) -> Sequence[sf.NarrowLayout]:
        return [NarrowNmLayout(precision), *([OctetLayout(precision)] if precision.activations else [])]


class NarrowNmLayout(NmLayout, sf.NarrowLayout):
    """The same with narrow values."""

    name = "nm"

    def estimate(self, weight: Tensor, rows: Sequence[int]) -> list[float]:
        geometry = _tightest(weight)
        work = _work(weight.shape, geometry, self.lanes, _WIDENING_CYCLES / self.lanes)
        return work.from_memory(work.stored * (weight.dtype.itemsize + geometry.bits / 8), rows)

    def prepare_narrow(
        self, packed: sf.PackedWeight, scales: Tensor
    ) -> Callable[[Tensor, Tensor, Tensor, Tensor], None]:
        size = self.precision.group_size
        return _product(packed, self.precision.weights, size is not None, scale_arguments(scales, size))


def _product(
    packed: sf.PackedWeight, dtype: str, has_groups: bool, scales: Sequence[Tensor | int]
) -> Callable[[Tensor, Tensor, Tensor, Tensor], None]:
    from sparseframe.kernels import LANES, thread_count
    from sparseframe_layouts.nm_kernels import multiply, scratch_floats

    geometry = _geometry(packed)
    return Product(
        work=_work(packed.shape, geometry, LANES),
        unit=BLOCK,
        kernel=functools.partial(multiply, geometry, dtype=dtype, has_groups=has_groups),
        scratch_floats=functools.partial(scratch_floats, packed.shape[1]),
        thread_count=thread_count,
        indices=(packed.indices["positions"], *scales),
        output_tile_floats=OUTPUT_TILE_FLOATS * (2 if LANES == 16 else 1),  # AVX-512 comes with a larger L2 cache
    ).forward


def _geometry(packed: sf.PackedWeight) -> Geometry:
    return Geometry(*packed.indices["pattern"].tolist())


def _bands(weight: Tensor) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """A few blocks at a time, so that temporaries stay small: the blocks, and their rows, columns and values."""
    (rows, columns), (outputs, inputs) = weight.indices(), weight.shape
    count = max(1, _BAND_SIZE // (BLOCK * inputs))
    tops = range(0, outputs, count * BLOCK)
    starts = torch.searchsorted(rows.contiguous(), rows.new_tensor([*tops, outputs])).tolist()
    for top, start, end in zip(tops, starts, starts[1:], strict=False):
        yield (
            slice(top // BLOCK, top // BLOCK + count),
            rows[start:end] - top,
            columns[start:end],
            weight.values()[start:end],
        )


def _pack_band(geometry: Geometry, rows: Tensor, columns: Tensor, given: Tensor, values: Tensor, words: Tensor) -> None:
    """Fill a band's part of the packed `values` and of the `words` of positions."""
    n, m, (blocks, width, _) = geometry.n, geometry.m, words.shape
    groups = rows * (width * geometry.groups) + (columns >> geometry.bits)
    places = groups * n
    for back in range(1, n):  # entries come sorted, so those of one group are neighbours
        places[back:] += groups[back:] == groups[:-back]
    by_row = given.new_zeros(values.numel()).scatter_(0, places, given)
    positions = torch.full_like(by_row, -1, dtype=torch.int32).scatter_(0, places, (columns & (m - 1)).int())
    _fill_short_groups(positions.view(-1, n), m)
    by_row, positions = (tensor.view(blocks, BLOCK, width, -1).permute(0, 2, 3, 1) for tensor in (by_row, positions))
    values.copy_(by_row)
    words.copy_((positions << geometry.shifts(words.device)).sum(2, dtype=torch.int32))


def _tightest(weight: Tensor) -> Geometry:
    """The pattern that stores the fewest values; among equals, the one with the smallest groups."""
    fullest, quads = dict.fromkeys(GROUP_SIZES, 1), -(-weight.shape[1] // 16) * 4
    for _, rows, columns, _ in _bands(weight):
        counts = torch.bincount(rows * quads + (columns >> 2), minlength=4)
        counts = pad(counts, (0, -len(counts) % 4))
        fullest = {m: max(n, int(counts.view(-1, m // 4).sum(1).max())) for m, n in fullest.items()}
    fitting = [Geometry(n, m) for m, n in fullest.items()]
    if not any(geometry.allowed for geometry in fitting):
        found = ", ".join(f"{geometry.n}:{geometry.m}" for geometry in fitting)
        raise sf.PatternError(
            f"the nm layout holds at most 3:4, 7:8 or 8:16, and this weight's fullest groups are {found}"
        )
    return min((geometry for geometry in fitting if geometry.allowed), key=lambda geometry: geometry.n / geometry.m)


def _fill_short_groups(positions: Tensor, m: int) -> None:
    """Give the empty slots (-1) of each group its lowest free positions, so that no place is stored twice."""
    short = (positions[:, -1] < 0).nonzero().flatten()
    partial = positions[short].long()
    taken = partial.new_zeros(len(short), m + 1, dtype=torch.uint8).scatter_(1, partial % (m + 1), 1)[:, :m]
    rank = ((partial < 0).cumsum(1) - 1).clamp(min=0)
    positions[short] = partial.where(partial >= 0, taken.argsort(dim=1, stable=True).gather(1, rank)).int()


def _work(shape: tuple[int, ...], geometry: Geometry, lanes: int, widening: float = 0) -> Work:
    once, per_row = _WIDE_PICKING_CYCLES if lanes == 16 else _PICKING_CYCLES[geometry.m]
    tiles = _WIDE_TILE_CYCLES if lanes == 16 else _TILE_CYCLES
    cycles = {height: once + per_row * height for height in range(1, TALLEST_PICKING_TILE + 1)}
    cycles |= {height: cost for height, cost in tiles.items() if height % lanes == 0 and height <= 8 * lanes}
    stored = math.prod(geometry.grid(shape)) * BLOCK * geometry.groups * geometry.n
    return Work(outputs=shape[0], inputs=shape[1], stored=stored, cycles={h: c + widening for h, c in cycles.items()})
