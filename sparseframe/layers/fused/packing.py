"""Packs a weight for the fused matmul.

The inputs are cut into panels that fit the L1 cache, and the outputs into slices of a few. A slice of a panel is a run
of steps. Each step has one value for each output: a float, or a word of four int8 weights. Vectors have five forms:

- shared: a step has one index, and all of the slice's outputs read that row. It suits tall blocks.
- dense: the same with twice the outputs, where there are the registers for that.
- scattered: each output has its own index. Outputs are sorted by length within bands, so that a slice has little
  padding and the loop's end is predicted. With floats, loads are the limit, so a slice may start with paired steps,
  in which the second half of its outputs reads the same rows as the first.
- picked, for int8: a step has one index of eight inputs, and each output picks any four of them. It suits 2:4.
- matrix, for ARM's i8mm: the same with all eight weights, which takes no longer than four in the shared form.

AMX has two more, for int8. A step is 64 inputs of each of 32 outputs, and a slice starts at a cache line:

- whole: every weight is there.
- masked: only the non-zeros are, and in place of indices there is a bit for each weight.

Each slice also has a head, with each output's number, integer offset, scale and bias. Floats need no offset, and have
the count of paired steps there.
"""

from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from sparseframe.kernels import thread_count
from sparseframe.kernels.low_precision import BYTE_BIAS, SATURATES
from sparseframe.kernels.processor import HAS_I8MM, IS_ARM
from sparseframe.layers.fused.kernels.amx import HAS_AMX
from sparseframe.layers.fused.kernels.tables import AMX_PANEL, INDEX_UNIT, NARROW_BAND, PANEL, SLICES, WIDE_BAND

Array = np.ndarray[Any, Any]

# The time of one output's share of a step, beside that in the shared form.
_DENSE = 0.96
_SCATTERED_FLOAT = 1.4
_SCATTERED_INTEGER = 1.6 if IS_ARM else 1.15
_PICKED = 1.35 if SATURATES else 1.9
_PAIRS_PAY = 0.2  # for their second loop, once that share of the steps is paired
_AMX_BEATS = 0.125  # vectors, once that share of the quads is stored
_FEW_THREADS = 3  # for which wide bands are enough; they leave less padding
_MASKS_PAY = 0.6  # while no more than that share of the weights is stored

# For each byte of flags: the positions of those that are set, and then the others, as eight bytes.
_NON_ZEROS_FIRST = (
    np.array([sorted(range(8), key=lambda k: ~flags >> k & 1) for flags in range(256)], np.uint8)
    .view(np.uint64)
    .ravel()
)


@attrs.frozen(kw_only=True, eq=False)
class Matrix:
    """(outputs, inputs) `values`, with `scales` for each `group_size` inputs. If `is_integer`, inputs are rounded."""

    values: Tensor
    scales: Tensor
    bias: Tensor
    group_size: int | None = None
    is_integer: bool = False


@attrs.frozen(kw_only=True, eq=False)
class Packed:
    """`arrays` are each panel's first row, each slice's first step, the heads, the indices and the values."""

    dtype: str
    form: str
    inputs: int
    outputs: int
    panel: int
    band: int
    arrays: tuple[Array, ...]

    @property
    def is_for_amx(self) -> bool:
        return self.form in ("whole", "masked")

    @property
    def order(self) -> str:
        """That in which it reads int8 codes."""
        return "lines" if self.is_for_amx else "octets" if self.form in ("picked", "matrix") else "quads"

    def arguments(self) -> list[int]:
        """The first ones of the kernel."""
        slices = (len(self.arrays[1]) - 1) // len(self.arrays[0])
        return [slices, len(self.arrays[0]), self.inputs, self.panel, *(array.ctypes.data for array in self.arrays)]


def pack(matrix: Matrix) -> Packed:
    """In the form that takes the least time."""
    if matrix.is_integer:
        dtype, values = "int8", matrix.values.numpy()
    elif matrix.values.dtype == torch.float32:
        dtype, values = "float32", matrix.values.numpy()
    else:  # bfloat16 holds every int8 code
        dtype, values = "bfloat16", matrix.values.bfloat16().view(torch.uint16).numpy()
    panel = _panel_size(matrix, PANEL * (4 if matrix.is_integer else 1), 8)
    panels = _in_panels(values, panel, max(SLICES["dense"], SLICES["picked"]))
    if HAS_AMX and matrix.is_integer and np.count_nonzero(panels.view(np.int32)) > _AMX_BEATS * values.size / 4:
        panel = _panel_size(matrix, AMX_PANEL, 64)
        panels = _in_panels(values, panel, SLICES["whole"])
        form = "masked" if np.count_nonzero(values) <= _MASKS_PAY * values.size else "whole"
    else:
        form = _fastest_form(panels, matrix.is_integer)
    values = panels

    rows = np.broadcast_to(np.arange(values.shape[1]), values.shape[:2])
    paired = np.zeros(values.shape[:2], np.int32)
    band = NARROW_BAND
    if form in ("whole", "masked"):
        lengths, indices, steps = _for_amx(values, form == "masked")
    elif form == "picked":
        lengths, indices, steps = _picked(values)
    elif form == "matrix":
        lengths, indices, (steps,) = _shared(SLICES[form], values.view(np.int64), np.arange(0, panel // 4, 2))
    else:
        words, units = _quads(values) if matrix.is_integer else (values, np.arange(panel))
        if form in ("dense", "shared"):
            lengths, indices, (steps,) = _shared(SLICES[form], words, units)
        else:
            band = WIDE_BAND if thread_count() <= _FEW_THREADS else NARROW_BAND
            rows = _by_length(words, band)
            words = words[np.arange(len(words))[:, None], rows]
            if not matrix.is_integer:
                paired, words, units = _paired(words, units)
            lengths, indices, steps = _scattered(words, units)

    first_inputs = np.arange(len(values)) * panel
    arrays = (
        (1 + first_inputs // 4 if matrix.is_integer else first_inputs).astype(np.int32),
        np.concatenate([[0], lengths.cumsum()]).astype(np.int32),
        _heads(matrix, values, first_inputs, rows, paired, SLICES[form]),
        indices,
        steps,
    )
    outputs, inputs = matrix.values.shape
    panel += -panel % 64 * (form in ("whole", "masked"))
    sizes = {"inputs": inputs, "outputs": outputs, "panel": panel, "band": band}
    return Packed(dtype=dtype, form=form, **sizes, arrays=tuple(map(_aligned, arrays)))


def _aligned(array: Array) -> Array:
    """A copy that starts at a cache line, with one to spare after it."""
    memory = torch.empty(array.nbytes + 64, dtype=torch.uint8, device="cpu").numpy()
    copied = memory[: array.nbytes].view(array.dtype).reshape(array.shape)
    copied[...] = array
    return copied


def _in_panels(values: Array, panel: int, size: int) -> Array:
    """By panel, output and input, with zeros to fill the last panel and the last slice of that `size`."""
    values = np.pad(values, ((0, -len(values) % size), (0, -values.shape[1] % panel)))
    return np.ascontiguousarray(values.reshape(len(values), -1, panel).swapaxes(0, 1))


def _panel_size(matrix: Matrix, largest: int, unit: int) -> int:
    """Whole units, unless a group of scales is smaller."""
    inputs = matrix.values.shape[1]
    if matrix.scales.shape[1] > 1:
        return min(matrix.group_size or inputs, 1 << largest.bit_length() - 1)
    panels = -(-inputs // largest)
    return -(-inputs // (unit * panels)) * unit


def _fastest_form(values: Array, is_integer: bool) -> str:
    is_stored = (values.view(np.int32) if is_integer else values) != 0

    def filled(size: int) -> float:
        return size * float(np.count_nonzero(_sliced(is_stored, size).any(2)))

    costs = {
        "shared": filled(SLICES["shared"]),
        "scattered": np.count_nonzero(is_stored) * (_SCATTERED_INTEGER if is_integer else _SCATTERED_FLOAT),
    }
    if SLICES["dense"] > SLICES["shared"]:
        costs["dense"] = _DENSE * filled(SLICES["dense"])
    if is_integer and HAS_I8MM:
        costs["matrix"] = 4 * float(np.count_nonzero(_sliced(values.view(np.int64), 4).any(2)))
    if is_integer and not IS_ARM:  # whose shuffle takes as long as the dot product that it saves
        costs["picked"] = 4 * _PICKED * float(((_sliced(_counts(values), 4).max(2) + 3) // 4).sum())
    return min(costs, key=costs.__getitem__)


def _sliced(array: Array, size: int) -> Array:
    return array.reshape(len(array), -1, size, array.shape[2])


def _quads(codes: Array) -> tuple[Array, Array]:
    """The words of four weights for each panel and output, and the row that each goes with.

    Without VNNI, x86 adds two products in 16 bits, which saturate if the weights add up to over 128. The second of
    such a pair moves to a word of its own, so that the result is exact.
    """
    units = np.arange(codes.shape[2] // 4)
    if not SATURATES:
        return codes.view(np.int32), units
    moved = np.zeros_like(codes)
    moved[..., 1::2] = codes[..., 1::2] * (np.abs(codes[..., ::2].astype(np.int16) + codes[..., 1::2]) > 128)
    return np.concatenate([codes - moved, moved], 2).view(np.int32), np.tile(units, 2)


def _shared(size: int, words: Array, units: Array, *more: Array) -> tuple[Array, Array, list[Array]]:
    """Each slice's count of steps, each step's index, and its values of `words` and of any `more` arrays."""
    is_stored = (_sliced(words, size) != 0).any(2)
    indices = np.broadcast_to((units * INDEX_UNIT).astype(np.uint16), is_stored.shape)[is_stored]
    return is_stored.sum(2), indices, [_sliced(each, size).swapaxes(2, 3)[is_stored] for each in (words, *more)]


def _by_length(words: Array, band: int) -> Array:
    """Each panel's order of outputs."""
    counts = np.count_nonzero(words, axis=2)
    return np.argsort(counts + np.arange(words.shape[1]) // band * (words.shape[2] + 1), axis=1, kind="stable")


def _paired(values: Array, units: Array) -> tuple[Array, Array, Array]:
    """Each output's count of paired steps, and the `values` and `units` with the columns for those steps in front."""
    size = SLICES["scattered"]
    halves = values.reshape(-1, 2, size // 2, values.shape[2])
    is_common = (halves != 0).all(1, keepdims=True)
    ranks = is_common.cumsum(3, dtype=np.int16)
    counts = ranks[..., -1:].min(2, keepdims=True)
    if size * counts.sum() < _PAIRS_PAY * np.count_nonzero(values):
        return np.zeros(values.shape[:2], np.int32), values, units
    is_paired = is_common & (ranks <= counts)
    bits = halves.view(f"u{values.itemsize}")  # a float infinity times zero would be NaN
    columns = np.concatenate([bits * is_paired, bits * ~is_paired], 3).view(values.dtype)
    paired = counts.astype(np.int32).repeat(size).reshape(values.shape[:2])
    return paired, columns.reshape(*values.shape[:2], -1), np.tile(units, 2)


def _scattered(words: Array, units: Array) -> tuple[Array, Array, Array]:
    """Each slice's count of steps, and the steps' indices and values."""
    size = SLICES["scattered"]
    is_stored = words.reshape(-1, words.shape[2]) != 0
    counts = np.count_nonzero(is_stored, axis=1)
    lengths = counts.reshape(-1, size).max(1)
    ranks = np.arange(lengths.max())
    is_filled = ranks < counts[:, None]
    is_step = (ranks < lengths[:, None]).ravel()
    entries = np.flatnonzero(is_stored)

    def in_steps(array: Array) -> Array:
        by_output = np.zeros(is_filled.shape, array.dtype)
        by_output[is_filled] = array.take(entries)
        by_step = by_output.reshape(len(lengths), size, len(ranks)).swapaxes(1, 2).reshape(-1, size)
        return by_step.compress(is_step, 0)

    return lengths, in_steps(np.tile((units * INDEX_UNIT).astype(np.uint16), len(counts))), in_steps(words)


def _picked(codes: Array) -> tuple[Array, Array, Array]:
    """An octet's first four non-zeros are a step, and any others a second one."""
    octets = codes.reshape(*codes.shape[:2], -1, 8)
    positions = _NON_ZEROS_FIRST[np.packbits(octets != 0, axis=None, bitorder="little")].view(np.uint8)
    halves = positions.reshape(-1, 2, 4)[:, : 1 + bool((_counts(codes) > 4).any())]
    chosen = octets.ravel()[np.arange(0, octets.size, 8, dtype=np.int32)[:, None, None] + halves]
    # The highest weight is paired with the lowest, so that hardly any pair saturates.
    keys = chosen.astype(np.int16) * 8 + halves
    keys = np.stack(_highest_with_lowest(*(keys[..., k] for k in range(4))), -1).reshape(*codes.shape[:2], -1)
    words, units = _quads((keys >> 3).astype(np.int8))
    where = (keys & 7).astype(np.uint8).view(np.int32)[..., units]
    lengths, indices, (words, where) = _shared(4, words, units // halves.shape[1] * 2, where)
    return lengths, indices, np.concatenate([words, where[:, :2] | where[:, 2:] << 4], 1)


def _for_amx(codes: Array, has_masks: bool) -> tuple[Array, Array, Array]:
    """Each slice's count of cache lines, the masks and the values."""
    size = SLICES["whole"]
    codes = np.pad(codes, ((0, 0), (0, 0), (0, -codes.shape[2] % 64)))
    slices = codes.reshape(-1, size, codes.shape[2] // 64, 64).swapaxes(1, 2).reshape(-1, size * codes.shape[2])
    if not has_masks:
        return np.full(len(slices), slices.shape[1] // 64), np.zeros(0, np.uint8), slices
    is_stored = slices != 0
    masks = np.packbits(is_stored, axis=None, bitorder="little")
    runs = [own.compress(flags) for own, flags in zip(slices, is_stored, strict=True)]
    lengths = np.array([-(-len(run) // 64) for run in runs])
    values = np.zeros(64 * lengths.sum(), np.int8)
    for run, start in zip(runs, 64 * (lengths.cumsum() - lengths), strict=True):
        values[start : start + len(run)] = run
    return lengths, masks, values


def _counts(codes: Array) -> Array:
    """Those of the non-zeros in each octet."""
    return np.asarray(np.bitwise_count((codes != 0).view(np.uint64)))


def _highest_with_lowest(a: Array, b: Array, c: Array, d: Array) -> list[Array]:
    lows = np.minimum(a, b), np.minimum(c, d)
    highs = np.maximum(a, b), np.maximum(c, d)
    return [np.minimum(*lows), np.maximum(*highs), np.maximum(*lows), np.minimum(*highs)]


def _heads(matrix: Matrix, values: Array, first_inputs: Array, rows: Array, paired: Array, size: int) -> Array:
    spare = (0, 0), (0, values.shape[1] - len(matrix.values))
    groups = first_inputs // (matrix.group_size or matrix.values.shape[1]) * (matrix.scales.shape[1] > 1)
    scales = np.pad(matrix.scales.numpy().T[groups], spare)
    biases = np.pad(matrix.bias.numpy()[None], ((0, len(values) - 1), spare[1]))
    offsets = np.take_along_axis(-BYTE_BIAS * values.sum(2, dtype=np.int32), rows, 1) if matrix.is_integer else paired
    fields = [np.take_along_axis(field.view(np.int32), rows, 1) for field in (scales, biases)]
    return np.stack([field.reshape(-1, size) for field in (rows.astype(np.int32), offsets, *fields)], 1)
