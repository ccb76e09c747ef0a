"""Adds up the statistics of one block's weights."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from sparseframe.calibration.statistics import Statistics
from sparseframe.calibration.stream import Stop
from sparseframe.calibration.uses import Input, Inputs, Uses
from sparseframe.errors import TensorError, needing_memory
from sparseframe.host.text import format_bytes
from sparseframe.model.axes import Axes
from sparseframe.model.batch import Batch
from sparseframe.model.fast_matmul import matmul
from sparseframe.model.layer_masks import Slot
from sparseframe.model.padding import Padding
from sparseframe.model.process_group import ProcessGroup
from sparseframe.torch_private import write_count

MAX_INPUTS = 2**16  # of a weight with a Hessian, which then takes 16 GiB
_VALUES_AT_ONCE = 2**22
_BAND = 192  # rows of the Hessian; each band is computed from its diagonal on


class Moments:
    """The sums for some weights. Layers that read the same tensor share the work on it."""

    def __init__(self, model: nn.Module, weights: Mapping[Slot, Axes], hessian: bool) -> None:
        self._model = model
        self._axes = {id(slot.weight): axes for slot, axes in weights.items()}
        self._sums = {id(slot.weight): Sums(slot, axes, hessian) for slot, axes in weights.items()}

    def watching(self, batch: Batch, *, stop: bool = False) -> Uses:
        """The context in which the weights' uses on this batch are added. With `stop`, it ends when each had one."""
        waiting = set(self._sums)
        padding = Padding(self._model, batch)
        latest = list[tuple[Tensor, object, int, list[Tensor]]]()

        def see(weight: Tensor, inputs: Inputs) -> None:
            sums = self._sums[id(weight)]
            for found in inputs():
                x = found.values
                state = (found.values.is_inference() or write_count(found.values), "decoder" in sums.slot.key)
                if not latest or latest[0][0] is not x or latest[0][1] != state:
                    real = (
                        x
                        if found.is_real
                        else padding.dropped_from(x, found.leading, sums.slot.key, found.sequence_first)
                    )
                    with needing_memory(sums.no_memory):
                        latest[:] = [(x, state, *sums.terms(real, found))]
                sums.add(found, *latest[0][2:])
            waiting.discard(id(weight))
            if stop and not waiting:
                raise Stop

        return Uses(self._axes, see)

    def statistics(self, group: ProcessGroup) -> dict[Slot, Statistics | None]:
        """The means over all ranks; None for a weight that no sample reached. This uses up the sums."""
        return {sums.slot: sums.means(group) for sums in self._sums.values()}


class Sums:
    """Those of one weight."""

    def __init__(self, slot: Slot, axes: Axes, hessian: bool) -> None:
        weight = slot.weight
        groups = 3 if slot.name == "in_proj_weight" and _is_attention(slot) else axes.groups
        self.slot = slot
        self._hessian = hessian
        self._inputs = weight.numel() // weight.shape[axes.outputs]
        if hessian and self._inputs > MAX_INPUTS:
            raise TensorError(
                f"{slot.label}: its {self._inputs:,} inputs are above the limit of {MAX_INPUTS:,} for a Hessian; "
                'exclude it, or use "wanda"'
            )
        shape = (groups, self._inputs, self._inputs) if hessian else (groups, self._inputs)
        dtype = torch.promote_types(weight.dtype, torch.float32)
        what = "Hessian" if hessian else "statistics"
        size = format_bytes(math.prod(shape) * dtype.itemsize)
        self.no_memory = (
            f"{slot.label or 'the model'}: out of memory for its {what} of {size}, over {self._inputs:,} inputs; "
            'exclude it, use "wanda", or take smaller batches'
        )
        with needing_memory(self.no_memory):
            self._total = torch.zeros(shape, dtype=dtype, device=weight.device)
        self._fourths = self._total.new_zeros(groups, self._inputs)
        self._counts = torch.zeros(groups, dtype=torch.int64)

    def terms(self, x: Tensor, found: Input) -> tuple[int, list[Tensor]]:
        """The count of samples in `x`, and their sums: of fourth powers, then of squares or of a Hessian's bands."""
        groups = found.groups if found.part is None else 1
        total = list[Tensor]()
        for piece in x.split(max(1, _VALUES_AT_ONCE // max(1, math.prod(x.shape[1:])))):
            rows = piece.reshape(-1, groups, self._inputs).to(self._total.dtype)
            with torch.autocast(x.device.type, enabled=False):
                squares = rows.square()
                terms = _bands(rows.permute(1, 2, 0).contiguous()) if self._hessian else [squares.sum(0)]
                terms.insert(0, squares.square_().sum(0))
            total = [a.add_(b) for a, b in zip(total, terms, strict=True)] if total else terms
        return x.numel() // (groups * self._inputs), total

    def add(self, found: Input, count: int, terms: list[Tensor]) -> None:
        groups = slice(None) if found.part is None else slice(found.part, found.part + 1)
        terms = [term.to(self._total.device) for term in terms]
        self._counts[groups] += count
        self._fourths[groups] += terms[0] if terms else 0
        for k, term in enumerate(terms[1:]):
            band = (slice(k * _BAND, (k + 1) * _BAND), slice(k * _BAND, None)) if self._hessian else ()
            self._total[groups, *band] += term

    def means(self, group: ProcessGroup) -> Statistics | None:
        counts = self._counts
        total = self._total
        group.add_up(counts, total, self._fourths)
        samples = int(counts.min())
        if samples == 0:
            return None
        total /= counts.to(total).view(-1, *[1] * (total.dim() - 1))
        squares = total.diagonal(dim1=1, dim2=2).clone() if self._hessian else total
        if not squares.isfinite().all():
            raise TensorError(
                f"{self.slot.label or 'the model'}: its input holds NaN or infinity on the data, or overflows"
            )
        if self._hessian:
            for end in range(_BAND, self._inputs, _BAND):
                total[:, end:, end - _BAND : end] = total[:, end - _BAND : end, end:].mT
        kurtosis = (self._fourths / counts.to(total)[:, None] / squares / squares).nan_to_num_(0, 0)
        return Statistics(samples=samples, squares=squares, hessian=total if self._hessian else None, kurtosis=kurtosis)


def _is_attention(slot: Slot) -> bool:
    return isinstance(slot.module, nn.MultiheadAttention)


def _bands(columns: Tensor) -> list[Tensor]:
    """For (groups, inputs, samples): the bands of `columns @ columns.mT`."""
    starts = range(0, columns.shape[1], _BAND)
    if len(columns) > 1:
        return [columns[:, k : k + _BAND] @ columns[:, k:].mT for k in starts]
    return [matmul(columns[0, k : k + _BAND], columns[0, k:])[None] for k in starts]
