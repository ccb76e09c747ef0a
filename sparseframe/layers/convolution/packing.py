"""The order in which a compressed convolution holds its weight. It is the same on every processor.

A unit is what one multiply reads: a channel at a tap, or with int8 inputs, a quad of channels. Each group's units go
by tap and then by channel, and are cut into panels that fit the L1 cache. A panel's outputs are cut into slices, and a
slice is a run of steps, each with a value for each of its outputs: one weight, or a word of four.

- shared: a step has one index, and all of the slice's outputs read that unit. It suits dense weights and tall blocks.
- scattered: each output has its own index. Outputs are sorted by length within bands, so that slices have little
  padding.
- depthwise: the values are the dense weight, and there are no indices.

`lengths` has each slice's count of steps, and `order` its outputs. One past the last output fills up a slice.

If many weights in the words are zeros, as at 2:4, they are left out, and the `masks` have a bit for each weight.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from sparseframe.errors import TensorError
from sparseframe.layers.convolution.form import Form, Layout

SLICES = {"shared": 8, "scattered": 4}
BAND = 64  # outputs
SCATTERED_COSTS = {False: 1.4, True: 1.2}  # of a value, beside one that is shared: for floats and for integers

_PANEL = 192  # units
_SPARE = 64  # values after the last, which kernels may read
_MASKS_PAY = 0.8  # if they leave no more than that share of the values' bytes
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Packed(NamedTuple):
    values: Tensor
    indices: Tensor
    lengths: Tensor
    order: Tensor
    masks: Tensor


class Sizes(NamedTuple):
    """Those of one group. A tap has `rows` of its `units`."""

    rows: int
    units: int
    panels: int
    panel: int
    slices: int

    @classmethod
    def of(cls, form: Form) -> "Sizes":
        rows = -(-form.shape[1] // 4) if form.is_integer else form.shape[1]
        units = rows * form.taps
        panels = -(-units // _PANEL)
        return cls(rows, units, panels, -(-units // panels), -(-form.outputs // (form.groups * SLICES[form.layout])))


def fastest_layout(weight: Tensor, form: Form) -> Layout:
    """For a `form` that is shared."""
    is_stored = _words(weight, form) != 0
    size = SLICES["shared"]
    shared = size * np.count_nonzero(is_stored.reshape(-1, size, is_stored.shape[2]).any(1))
    return "shared" if shared <= SCATTERED_COSTS[form.is_integer] * np.count_nonzero(is_stored) else "scattered"


def pack(weight: Tensor, form: Form) -> Packed:
    """From the dense weight or its codes, on the CPU."""
    if form.layout == "depthwise":
        none = weight.new_empty(0, dtype=torch.uint8)
        return Packed(weight.flatten().clone(), none, none.clone(), none.int(), none.clone())
    words = _words(weight, form)
    blocks, height, panel = words.shape
    size = SLICES[form.layout]
    order = np.broadcast_to(np.arange(height), (blocks, height))
    if form.layout == "shared":
        steps = words.reshape(-1, size, panel).swapaxes(1, 2)
        is_step = steps.any(2)
        indices = np.nonzero(is_step)[1]
    else:
        counts = np.count_nonzero(words, axis=2)
        order = np.argsort(counts + order // BAND * (panel + 1), axis=1, kind="stable")
        words = words[np.arange(blocks)[:, None], order].reshape(-1, size, panel)
        is_step = np.arange(panel) < np.count_nonzero(words, axis=2).max(1, keepdims=True)
        units = np.argsort(words == 0, axis=2, kind="stable")[..., : is_step.any(0).sum()]
        is_step = is_step[:, : units.shape[2]]
        steps = np.take_along_axis(words, units, 2).swapaxes(1, 2)
        indices = units.swapaxes(1, 2)[is_step] * (steps[is_step] != 0)
    in_group = form.outputs // form.groups
    firsts = np.arange(blocks)[:, None] * form.groups // blocks * in_group
    arrays = (
        indices.astype(np.uint8),
        is_step.sum(1).astype(np.uint8),
        np.where(order < in_group, firsts + order, form.outputs).astype(np.int32),
    )
    values = torch.from_numpy(np.concatenate([steps[is_step].ravel(), np.zeros(_SPARE, steps.dtype)]))
    values, masks = _masked(values.view(weight.dtype), form)
    return Packed._make([values, *(torch.from_numpy(each.ravel()).clone() for each in arrays), masks])


def unpack(packed: Sequence[Tensor], form: Form) -> Tensor:
    """The dense weight or its codes. Gradients flow to the values that are not zero."""
    values = _expanded(packed)
    values = values.view(torch.int32) if form.is_integer else values
    values = values.where(values != 0, 0)
    if form.layout == "depthwise":
        return values.view(form.shape)
    sizes = Sizes.of(form)
    words = values.new_zeros((form.outputs + 1) * sizes.units).index_add(0, _places(packed, form), values[:-_SPARE])
    matrix = words[: form.outputs * sizes.units].view(form.outputs, form.taps, sizes.rows)
    matrix = matrix.view(torch.int8) if form.is_integer else matrix
    return matrix[..., : form.shape[1]].mT.reshape(form.shape).contiguous()


def values_of(weight: Tensor, packed: Sequence[Tensor], form: Form) -> Tensor:
    """What a float weight of the dense shape has at the places of the values that are not zero."""
    found = weight.flatten()
    if form.layout != "depthwise":
        matrix = pad(weight.flatten(2).mT, (0, 0, 0, 0, 0, 1))
        found = pad(matrix.flatten()[_places(packed, form)], (0, _SPARE))
    return found.where(packed[0] != 0, 0)


def addresses(packed: Packed, form: Form, firsts: Sequence[int]) -> np.ndarray[Any, Any]:
    """Where each tensor goes on, by each of these `firsts` among a panel's slices, and by group and panel."""
    size = SLICES[form.layout]
    slices = np.add.outer(firsts, np.arange(0, len(packed.lengths), Sizes.of(form).slices))
    steps = np.concatenate([[0], packed.lengths.numpy().cumsum(dtype=np.int64)])[slices]
    weights = steps * size * (4 if form.is_integer else 1)
    values = weights
    if len(packed.masks):
        values = np.concatenate([[0], np.bitwise_count(packed.masks.numpy()).cumsum(dtype=np.int64)])[weights // 8]
    offsets = values, steps * (1 if form.layout == "shared" else size), slices, slices * size, weights // 8
    return np.stack([t.data_ptr() + t.element_size() * own for t, own in zip(packed, offsets, strict=True)], -1)


def check(packed: Packed, form: Form) -> None:
    """Raise `TensorError` unless the kernels can read it safely."""
    of_values = packed.values.dtype if form.precision is None else form.precision.dtype
    dtypes = of_values, torch.uint8, torch.uint8, torch.int32, torch.uint8
    for name, tensor, dtype in zip(packed._fields, packed, dtypes, strict=True):
        if (tensor.dtype, tensor.dim(), tensor.device) != (
            dtype,
            1,
            packed.values.device,
        ) or not tensor.is_contiguous():
            raise TensorError(f"its {name} must be a contiguous 1-D {dtype} tensor on {packed.values.device}")
    counts = [math.prod(form.shape), 0, 0, 0, 0]
    if form.layout != "depthwise":
        sizes, size, steps = Sizes.of(form), SLICES[form.layout], int(packed.lengths.sum())
        slices = form.groups * sizes.panels * sizes.slices
        indices = steps if form.layout == "shared" else steps * size
        values = (steps * size + _SPARE) * (4 if form.is_integer else 1)
        counts = [values, indices, slices, slices * size, 0]
        if len(packed.masks) and form.is_integer:
            counts[0], counts[-1] = int(_flags(packed.masks).count_nonzero()) + _SPARE, values // 8
    if list(map(len, packed)) != counts:
        raise TensorError(f"its values, indices, lengths, order and masks must have the sizes {counts}")
    if form.layout == "depthwise":
        return
    slots = torch.arange(sizes.slices * size, device=packed.order.device)
    in_group = form.outputs // form.groups
    firsts = torch.arange(0, form.outputs, in_group, device=slots.device)[:, None, None]
    order = packed.order.view(form.groups, sizes.panels, -1).sort().values
    if (order != (firsts + slots).where(slots < in_group, form.outputs)).any():
        raise TensorError("its order must name each output once for each panel")
    if (packed.lengths > sizes.panel).any() or (_units(packed, form)[1] >= sizes.units).any():
        raise TensorError("its indices must stay within its inputs")


def _masked(values: Tensor, form: Form) -> tuple[Tensor, Tensor]:
    """The values to hold, and their masks."""
    flags = values != 0
    if not form.is_integer or flags.count_nonzero() + len(flags) / 8 >= _MASKS_PAY * (len(flags) - 4 * _SPARE):
        return values.clone(), values.new_empty(0, dtype=torch.uint8)
    return pad(values[flags], (0, _SPARE)), torch.from_numpy(np.packbits(flags.numpy(), bitorder="little")).clone()


def _flags(masks: Tensor) -> Tensor:
    return (masks[:, None] >> torch.arange(8, dtype=torch.uint8, device=masks.device) & 1).bool().flatten()


def _expanded(packed: Sequence[Tensor]) -> Tensor:
    values, *_, masks = packed
    return values.new_zeros(8 * len(masks)).masked_scatter(_flags(masks), values) if len(masks) else values


def _words(weight: Tensor, form: Form) -> np.ndarray[Any, Any]:
    """The bits of each value, by group and panel, output, and unit."""
    sizes = Sizes.of(form)
    by_tap = weight.where(weight != 0, 0).flatten(2).mT
    by_tap = pad(by_tap, (0, -form.shape[1] % 4 * form.is_integer)).flatten().clone()
    words = by_tap.view(torch.int32 if form.is_integer else _BITS[weight.element_size()]).view(
        form.groups, -1, sizes.units
    )
    height = sizes.slices * SLICES[form.layout]
    words = pad(words, (0, sizes.panels * sizes.panel - sizes.units, 0, height - words.shape[1]))
    return words.view(form.groups, height, sizes.panels, -1).transpose(1, 2).reshape(-1, height, sizes.panel).numpy()


def _units(packed: Sequence[Tensor], form: Form) -> tuple[Tensor, Tensor]:
    """The slice of each step, and the one or several units that it reads."""
    _, indices, lengths, *_ = packed
    sizes = Sizes.of(form)
    indices = indices.view(-1, 1 if form.layout == "shared" else SLICES[form.layout])
    slices = torch.repeat_interleave(lengths.long(), output_size=len(indices))
    return slices, (slices // sizes.slices % sizes.panels * sizes.panel)[:, None] + indices


def _places(packed: Sequence[Tensor], form: Form) -> Tensor:
    """Each value's flat index into (outputs + 1, units)."""
    slices, units = _units(packed, form)
    return (packed[3].view(-1, SLICES[form.layout])[slices].long() * Sizes.of(form).units + units).flatten()
