"""Writes what pruning has found into a model, and says what that did to each layer."""

from collections.abc import Iterable

import attrs
import torch
from torch import Tensor, nn

from sparseframe.calibration.batch_norm import NormStatistics
from sparseframe.calibration.devices import home_of
from sparseframe.calibration.fitting import Aim
from sparseframe.host.text import counted
from sparseframe.model import paging, sharding, structure
from sparseframe.model.layer_masks import Slot
from sparseframe.model.offload import Undo
from sparseframe.model.reports import LayerReport
from sparseframe.model.selection import Candidate
from sparseframe.pruning.weights.planning import Rule
from sparseframe.pruning.weights.solving import UNREACHED, Solution


@attrs.frozen(kw_only=True, eq=False)
class Change:
    """A mask for all slots that share a weight. The other tensors are this process's part of it."""

    slots: list[Slot]
    mask: Tensor
    weight: Tensor
    kept: Tensor
    notes: tuple[str, ...]

    def apply(self) -> None:
        with torch.inference_mode():  # allows the write whichever mode the weight was made in
            self.weight.masked_fill_(~self.kept, 0)  # multiplying would turn infinity into NaN
        for slot in self.slots:
            slot.set_mask(self.mask)


def correct_norms(
    model: nn.Module, norms: NormStatistics, changes: Iterable[Change], aim: Aim | None, undo: Undo
) -> list[str]:
    for change in changes:
        undo.write(change.weight, change.weight.where(change.kept, 0))
    fitted = set() if aim is None else {aim.places[name].norm for name in aim.emphasis.outputs} - {None}
    corrected = dict(norms.corrected(model, {}, fitted))
    for key, values in corrected.items():
        undo.write(model.get_buffer(key), values)
    return [f"The statistics of {counted(len(corrected) // 2 + len(fitted), 'batch norm')} were corrected on the data."]


def change_for(
    model: nn.Module, candidate: Candidate, solution: Solution, sharers: dict[int, list[Slot]], undo: Undo
) -> Change:
    """New values are written at once, and so are zeros that later blocks are calibrated behind."""
    weight = candidate.slot.weight
    home = home_of(weight)
    mask = paging.beside(home, sharding.agreed(solution.mask.to(home.device).contiguous(), weight))
    own = sharding.local(weight) if home is weight else weight  # a view would stay on the device
    kept = sharding.local_part(mask, weight).to(home.device)
    if solution.values is not None or solution.squares is not None:
        values = own if solution.values is None else sharding.local_part(solution.values.to(weight.device), weight)
        undo.write(own, values.where(kept.to(values.device), 0))
    for key, bias in solution.bias.items():
        undo.write(structure.tensor_at(model, key), bias.to(weight.device))
    slots = [slot for slot in sharers[id(weight)] if not slot.is_blocked]
    return Change(slots=slots, mask=mask, weight=own, kept=kept, notes=solution.notes)


def keeps_more(mask: Tensor, earlier: Tensor | None) -> bool:
    return earlier is not None and int(mask.count_nonzero()) > int(earlier.count_nonzero())


def layer_report(
    candidate: Candidate,
    verdict: Rule | str,
    zeros: dict[int, int],
    sharers: dict[int, list[Slot]],
    changes: dict[int, Change],
    loosened: bool,
) -> LayerReport:
    weight = candidate.module._parameters.get(candidate.slot.name)
    if weight is None or id(weight) not in zeros:
        reason = verdict if isinstance(verdict, str) else UNREACHED
        return LayerReport(name=candidate.name, action="skipped", note=reason)
    others = [slot.label for slot in sharers[id(weight)] if slot != candidate.slot]
    notes = {
        f"its weight and mask are shared with {', '.join(others)}": others,
        "every one of its weights is zero": zeros[id(weight)] == weight.numel(),
        "its mask replaces one that kept fewer, so training can fill some zeros": loosened,
        **dict.fromkeys(changes[id(weight)].notes, True),
    }
    return LayerReport(
        name=candidate.name,
        action="pruned",
        note="; ".join(note for note, applies in notes.items() if applies) or None,
        pattern=str(verdict.pattern) if isinstance(verdict, Rule) else None,
        sparsity=zeros[id(weight)] / weight.numel(),
    )
