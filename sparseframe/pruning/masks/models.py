"""The functions for a model's masks: take them from its zeros, check them, apply them again, remove them."""

import functools
from typing import ClassVar

import attrs
import torch
from torch import Tensor, nn

from sparseframe.errors import ConfigError, TensorError, some
from sparseframe.host.text import counted
from sparseframe.model import layer_masks, sharding
from sparseframe.model.commit import commit
from sparseframe.model.layer_masks import Slot
from sparseframe.model.reports import LayerReport, Report, note_lines, skip_reasons
from sparseframe.model.selection import (
    LEAST_SPARSITY,
    Candidate,
    Globs,
    check_model,
    select,
    type_problem,
    weight_problem,
)
from sparseframe.pruning.masks.tensors import CheckResult


@attrs.frozen(kw_only=True, repr=False)
class MaskReport(Report):
    """The masks that were "adopted", "applied" or "removed". A layer's `sparsity` is that of its mask."""

    kind: ClassVar[str] = "masks"
    action: str
    layers: tuple[LayerReport, ...]

    def __str__(self) -> str:
        count = sum(layer.action == self.action for layer in self.layers)
        return "\n".join([f"{self.action.capitalize()} {counted(count, 'mask')}.", *note_lines(self.layers)])


def adopt_masks(model: nn.Module, *, include: Globs = None, exclude: Globs = None) -> MaskReport:
    """Give each pruned weight the mask of its non-zeros, in place of any earlier one. No weight changes.

    A weight with under 5% zeros gets none, and neither does one that is all zeros, such as a new adapter's.

    >>> layer = nn.Linear(4, 1)
    >>> layer.weight.data[0, 1:3] = 0
    >>> _ = adopt_masks(layer)
    >>> layer.weight_mask
    tensor([[ True, False, False,  True]])

    :param model: A model that something else has pruned.
    :param include: Glob patterns on module names. Only layers that match, or lie within a match, are taken.
    :param exclude: Glob patterns for layers to leave alone. It wins over `include`.
    :returns: A report of the `layers`.
    :raises ConfigError: If no weight gets a mask.
    """
    candidates = select(model, include, exclude)
    sharers = layer_masks.sharers(model)
    reports = []
    changes = []
    for candidate in candidates:
        if reason := candidate.left_out or not_adoptable(candidate):
            reports.append(LayerReport(name=candidate.name, action="skipped", note=reason))
            continue
        with torch.inference_mode(False):
            mask = sharding.whole(candidate.slot.weight).bool()
        slots = [slot for slot in sharers[id(candidate.slot.weight)] if not slot.is_blocked]
        changes += [functools.partial(slot.set_mask, mask) for slot in slots]
        reports.append(_layer_report(candidate.slot, mask, "adopted"))
    if not changes:
        why = skip_reasons(reports) or "the model has no layer with a matrix"
        raise ConfigError(f"there are no zeros to take masks from: {why}")
    commit(changes)
    return MaskReport(action="adopted", layers=tuple(reports))


def check_masks(model: nn.Module) -> CheckResult:
    """Check that every weight is zero wherever its mask says so. A model without masks fails.

    >>> import sparseframe as sf
    >>> model = nn.Sequential(nn.Linear(4, 2))
    >>> _ = sf.prune(model, "2:4"), model[0].weight.data.add_(1)
    >>> print(check_masks(model))
    0.weight has 4 non-zeros outside its mask
    >>> _ = apply_masks(model)
    >>> bool(check_masks(model))
    True

    :param model: The model to check.
    :returns: A result that is truthy if it passes. Otherwise its `violation` names the first weight that does not.
    :raises TensorError: If a mask no longer has its weight's shape.
    """
    masks = _masks(model)
    for slot, mask in masks.items():
        if count := layer_masks.strays(slot, mask):
            return CheckResult(f"{slot.key} has {counted(count, 'non-zero')} outside its mask")
    return CheckResult(None if masks else "the model has no masks")


def apply_masks(model: nn.Module) -> MaskReport:
    """Set every weight to zero outside its mask, in place.

    :param model: A model with masks.
    :returns: A report of the `layers`, with a note on each that had non-zeros outside its mask.
    :raises ConfigError: If the model has no masks.
    """
    masks = _masks(model)
    if not masks:
        raise ConfigError("the model has no masks: prune it, or take masks from its zeros with adopt_masks")
    strays = {slot: layer_masks.strays(slot, mask) for slot, mask in masks.items()}
    parts = [(sharding.local(s.weight), sharding.local_part(mask, s.weight)) for s, mask in masks.items() if strays[s]]
    with torch.inference_mode():  # allows the write whichever mode the weight was made in
        commit([functools.partial(_zero_outside, *part) for part in parts])
    note = "its weight had non-zeros outside the mask"
    reports = [_layer_report(slot, mask, "applied", note if strays[slot] else None) for slot, mask in masks.items()]
    return MaskReport(action="applied", layers=tuple(reports))


def remove_masks(model: nn.Module) -> MaskReport:
    """Drop every mask and leave the weights as they are. Training then fills the zeros.

    :param model: The model to change.
    :returns: A report of the `layers` that had a mask.
    """
    check_model(model)
    masks = layer_masks.masks(model)
    commit([functools.partial(slot.set_mask, None) for slot in masks])
    return MaskReport(action="removed", layers=tuple(_layer_report(s, mask, "removed") for s, mask in masks.items()))


def not_adoptable(candidate: Candidate) -> str | None:
    """Why the layer's zeros make no mask, if they do not."""
    if problem := type_problem(candidate) or weight_problem(candidate.slot):
        return problem
    if candidate.slot.is_blocked:
        return f"it has a {candidate.slot.name}_mask of its own"
    count = sharding.count_nonzero(candidate.slot.weight)
    if count == 0:
        return "it is all zeros, and a mask would keep it from learning"
    return "not pruned" if count > (1 - LEAST_SPARSITY) * candidate.slot.weight.numel() else None


def _masks(model: nn.Module) -> dict[Slot, Tensor]:
    check_model(model)
    sharding.settle(model)
    if empty := [slot.key for slot, mask in layer_masks.masks(model).items() if mask.is_meta]:
        raise TensorError(f"{some(empty)} is on the meta device, and has no values")
    return layer_masks.fitting_masks(model)


def _zero_outside(weight: Tensor, mask: Tensor) -> None:
    weight.masked_fill_(~mask.to(weight.device), 0)


def _layer_report(slot: Slot, mask: Tensor, action: str, note: str | None = None) -> LayerReport:
    return LayerReport(name=slot.label, action=action, note=note, sparsity=1 - int(mask.count_nonzero()) / mask.numel())
