"""int8 weights for int8 inputs, with at most four values among each octet of eight inputs, as 2:4 and 4:8 have.

Outputs are taken `BLOCK` at a time, one to a vector lane, and a lane holds an octet's four values. Two octets make a
pair, whose positions share bytes: the first octet's are in the lower half of each. Both axes are padded with zeros.

| tensor    | order                            |
|-----------|----------------------------------|
| values    | block, pair, octet, output, slot |
| positions | block, pair, output, slot        |
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import sparseframe as sf
from sparseframe_layouts.schedule import Product, Work, scale_arguments

BLOCK = 16

_DECODING_CYCLES, _CYCLES, _VNNI_CYCLES, _PORTABLE_CYCLES = (
    3.0,
    2.4,
    0.9,
    20.0,
)  # for a register: once, and for each row


class OctetLayout(sf.NarrowLayout):
    name = "octets"
    rounds_inputs = True

    def pack(self, weight: Tensor) -> sf.PackedWeight:
        (blocks, pairs), places = _grid(weight.shape), 4 * (octets := _octets(weight))
        for back in range(1, 4):  # entries come sorted, so those of one octet are neighbours
            places[back:] += octets[back:] == octets[:-back]
        values = weight.values().new_zeros(blocks * BLOCK * pairs * 8).scatter_(0, places, weight.values())
        positions = torch.zeros_like(values, dtype=torch.uint8).scatter_(0, places, (weight.indices()[1] & 7).byte())
        values, positions = (t.view(blocks, BLOCK, pairs, 2, 4).permute(0, 2, 3, 1, 4) for t in (values, positions))
        indices = {"positions": (positions[:, :, 0] | positions[:, :, 1] << 4).flatten()}
        return sf.PackedWeight(shape=weight.shape, values=values.flatten(), indices=indices)

    def unpack(self, packed: sf.PackedWeight) -> tuple[Tensor, Tensor]:
        (blocks, pairs), device = _grid(packed.shape), packed.values.device
        both = packed.indices["positions"].view(blocks, pairs, BLOCK, 4)
        firsts = 8 * torch.arange(2 * pairs, device=device).view(pairs, 2, 1, 1)
        columns = firsts + (torch.stack([both, both >> 4], 2) & 7)
        rows = torch.arange(blocks * BLOCK, device=device).view(blocks, 1, 1, BLOCK, 1)
        return rows.expand_as(columns).flatten(), columns.flatten()

    def check(self, packed: sf.PackedWeight) -> None:
        (positions,), stored = packed.vectors({"positions": torch.uint8}), _stored(packed.shape)
        if (found := (len(packed.values), len(positions))) != (stored, stored // 2):
            raise sf.TensorError(f"the counts of values and positions must be {stored, stored // 2}, not {found}")

    def estimate(self, weight: Tensor, rows: Sequence[int]) -> list[float]:
        _octets(weight)
        return self._work(weight.shape, self.lanes).from_memory(1.5 * _stored(weight.shape), rows)

    def prepare_narrow(
        self, packed: sf.PackedWeight, scales: Tensor
    ) -> Callable[[Tensor, Tensor, Tensor, Tensor], None]:
        from sparseframe.kernels import LANES, thread_count
        from sparseframe_layouts.octet_kernel import multiply, scratch_floats

        return Product(
            work=self._work(packed.shape, LANES),
            unit=BLOCK,
            kernel=multiply,
            scratch_floats=functools.partial(scratch_floats, packed.shape[1]),
            thread_count=thread_count,
            indices=(packed.indices["positions"], *scale_arguments(scales, self.precision.group_size)),
            output_tile_floats=2**62,  # it has none
        ).forward

    def _work(self, shape: Sequence[int], lanes: int) -> Work:
        per_row = _PORTABLE_CYCLES if lanes == 4 else _VNNI_CYCLES if self.has_vnni else _CYCLES
        heights = [height for height in (1, 2, 4, 8, 16) if height <= max(8, lanes)]
        cycles = {height: (_DECODING_CYCLES + per_row * height) / (4 * lanes) for height in heights}
        return Work(outputs=shape[0], inputs=shape[1], stored=_stored(shape), cycles=cycles)


def _grid(shape: Sequence[int]) -> tuple[int, int]:
    return -(-shape[0] // BLOCK), -(-shape[1] // 16)


def _stored(shape: Sequence[int]) -> int:
    blocks, pairs = _grid(shape)
    return blocks * BLOCK * pairs * 8


def _octets(weight: Tensor) -> Tensor:
    """The number of each entry's octet. Raises `PatternError` if one is too full."""
    rows, columns = weight.indices()
    octets: Tensor = (columns >> 3).add_(rows, alpha=2 * _grid(weight.shape)[1])
    if (octets[4:] == octets[:-4]).any():
        raise sf.PatternError("octets hold at most 4:8")
    return octets
