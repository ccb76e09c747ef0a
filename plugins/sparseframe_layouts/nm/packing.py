"""Finds a weight's N:M pattern, and packs, unpacks and checks it."""

from collections.abc import Iterator, Sequence

import attrs
import torch
from torch import Tensor

import sparseframe as sf
from sparseframe_layouts.indexing import group_slots
from sparseframe_layouts.nm import BLOCK

_GROUP_SIZES = (4, 8, 16)
_BAND_SIZE = 2**17  # weights


@attrs.frozen
class Geometry:
    """Says how one N:M pattern fills a word of positions."""

    n: int
    m: int

    @property
    def bits(self) -> int:
        """A position takes this many bits."""
        return self.m.bit_length() - 1

    @property
    def groups(self) -> int:
        """A word holds this many groups. They span at most 64 inputs, which is what the tallest tile can cache."""
        return min(32 // (self.n * self.bits), 64 // self.m)

    @property
    def allowed(self) -> bool:
        return self.m in _GROUP_SIZES and 0 < self.n < self.m and self.groups > 0

    def grid(self, shape: Sequence[int]) -> tuple[int, int]:
        """Count the blocks and words that cover a weight."""
        return -(-shape[0] // BLOCK), -(-shape[1] // (self.groups * self.m))

    def shifts(self, device: torch.device) -> Tensor:
        """Return the bit at which each position of a word starts, as a column."""
        return torch.arange(self.groups * self.n, dtype=torch.int32, device=device)[:, None] * self.bits


class NmPacking(sf.Layout):
    def pack(self, weight: Tensor) -> sf.PackedWeight:
        geometry = tightest_geometry(weight)
        blocks, words = geometry.grid(weight.shape)
        values = weight.values().new_empty(blocks, words, geometry.groups * geometry.n, BLOCK)
        positions = values.new_empty(blocks, words, BLOCK, dtype=torch.int32)
        for band, rows, columns, band_values in _bands(weight):
            _pack_band(geometry, rows, columns, band_values, values[band], positions[band])
        pattern = torch.tensor([geometry.n, geometry.m], dtype=torch.int32, device=weight.device)
        indices = {"positions": positions.flatten(), "pattern": pattern}
        return sf.PackedWeight(shape=weight.shape, values=values.flatten(), indices=indices)

    def unpack(self, packed: sf.PackedWeight) -> tuple[Tensor, Tensor]:
        geometry = geometry_of(packed)
        device = packed.values.device
        blocks, words = geometry.grid(packed.shape)
        fields = packed.indices["positions"].view(blocks, words, 1, BLOCK) >> geometry.shifts(device)
        groups = torch.arange(words * geometry.groups * geometry.n, device=device).view(words, -1, 1) // geometry.n
        columns = fields.bitwise_and_(geometry.m - 1).long().add_(groups * geometry.m)
        del fields
        rows = torch.arange(blocks * BLOCK, device=device).view(blocks, 1, 1, BLOCK)
        return rows.expand_as(columns).flatten(), columns.flatten()

    def check(self, packed: sf.PackedWeight) -> None:
        _, pattern = packed.vectors({"positions": torch.int32, "pattern": torch.int32})
        if len(pattern) != 2 or not geometry_of(packed).allowed:
            raise sf.TensorError(f"the nm layout cannot hold the pattern {pattern[:8].tolist()}")
        geometry = geometry_of(packed)
        blocks, words = geometry.grid(packed.shape)
        check_counts(packed, blocks * words * BLOCK * geometry.groups * geometry.n, blocks * words * BLOCK)


def check_counts(packed: sf.PackedWeight, values: int, positions: int) -> None:
    found = (len(packed.values), len(packed.indices["positions"]))
    if found != (values, positions):
        raise sf.TensorError(f"the counts of values and positions must be {values, positions}, not {found}")


def geometry_of(packed: sf.PackedWeight) -> Geometry:
    return Geometry(*packed.indices["pattern"].tolist())


def tightest_geometry(weight: Tensor) -> Geometry:
    """Find the pattern that stores the fewest values, and among equals the one with the smallest groups."""
    fullest = dict.fromkeys(_GROUP_SIZES, 1)
    quads = -(-weight.shape[1] // 16) * 4
    for _, rows, columns, _ in _bands(weight):
        counts = torch.bincount(rows * quads + (columns >> 2), minlength=4)
        counts = torch.nn.functional.pad(counts, (0, -len(counts) % 4))
        fullest = {m: max(n, int(counts.view(-1, m // 4).sum(1).max())) for m, n in fullest.items()}
    fitting = [Geometry(n, m) for m, n in fullest.items()]
    if not any(geometry.allowed for geometry in fitting):
        found = ", ".join(f"{geometry.n}:{geometry.m}" for geometry in fitting)
        raise sf.PatternError(
            f"the nm layout holds at most 3:4, 7:8 or 8:16, and this weight's fullest groups are {found}"
        )
    return min((geometry for geometry in fitting if geometry.allowed), key=lambda geometry: geometry.n / geometry.m)


def _bands(weight: Tensor) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Yield a few blocks at a time with their rows, columns and values, so that temporaries stay small."""
    rows, columns = weight.indices()
    outputs, inputs = weight.shape
    count = max(1, _BAND_SIZE // (BLOCK * inputs))
    tops = range(0, outputs, count * BLOCK)
    starts = torch.searchsorted(rows.contiguous(), rows.new_tensor([*tops, outputs])).tolist()
    for top, start, end in zip(tops, starts, starts[1:], strict=False):
        blocks = slice(top // BLOCK, top // BLOCK + count)
        yield blocks, rows[start:end] - top, columns[start:end], weight.values()[start:end]


def _pack_band(geometry: Geometry, rows: Tensor, columns: Tensor, given: Tensor, values: Tensor, words: Tensor) -> None:
    """Fill a band's part of the packed `values` and of the `words` of positions."""
    blocks, width, _ = words.shape
    slots = group_slots(rows * (width * geometry.groups) + (columns >> geometry.bits), geometry.n)
    by_row = given.new_zeros(values.numel()).scatter_(0, slots, given)
    positions = torch.full_like(by_row, -1, dtype=torch.int32).scatter_(0, slots, (columns & (geometry.m - 1)).int())
    _fill_short_groups(positions.view(-1, geometry.n), geometry.m)
    by_row, positions = (tensor.view(blocks, BLOCK, width, -1).permute(0, 2, 3, 1) for tensor in (by_row, positions))
    values.copy_(by_row)
    words.copy_((positions << geometry.shifts(words.device)).sum(2, dtype=torch.int32))


def _fill_short_groups(positions: Tensor, m: int) -> None:
    """Give the empty slots (-1) of each group its lowest free positions, so that no position is stored twice."""
    short = (positions[:, -1] < 0).nonzero().flatten()
    partial = positions[short].long()
    taken = partial.new_zeros(len(short), m + 1, dtype=torch.uint8).scatter_(1, partial % (m + 1), 1)[:, :m]
    rank = ((partial < 0).cumsum(1) - 1).clamp(min=0)
    positions[short] = partial.where(partial >= 0, taken.argsort(dim=1, stable=True).gather(1, rank)).int()
