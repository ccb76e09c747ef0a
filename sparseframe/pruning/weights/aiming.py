"""Pruning for the model's output: layers are refitted toward the unpruned model, most where that is sensitive."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from sparseframe.calibration.data import Data
from sparseframe.calibration.emphasis import Emphasis, NoGradient
from sparseframe.calibration.fisher import Objective
from sparseframe.calibration.fitting import Aim
from sparseframe.calibration.taps import survey
from sparseframe.model import input_filters, layer_masks
from sparseframe.model.reports import Progress
from sparseframe.model.selection import Candidate
from sparseframe.model.steps import Loss

_ANY_OUTPUT = 0.3  # of the mean sensitivity; an error also does harm where the gradients show none


def aim_for(
    model: nn.Module, chosen: Collection[Candidate], data: Data, loss: Loss | None, progress: Progress, notes: list[str]
) -> Aim | None:
    """It covers the layers that can be fitted and share no parameter. None without any, or a gradient."""
    sharers = layer_masks.sharers(model)
    places = survey(model, data.probe)
    modules = {candidate.module for candidate in chosen if not input_filters.filters(candidate.module)}
    names = [name for name in places if model.get_submodule(name) in modules]
    names = [name for name in names if all(len(sharers[id(p)]) == 1 for p in model.get_submodule(name).parameters())]
    if not names:
        return None
    try:
        emphasis = Emphasis(model, data, Objective.of(model, data, loss), names, (), progress)
    except NoGradient as error:
        notes.append(f"Each layer was fitted to its own output, since {error}.")
        return None
    return Aim(places=places, emphasis=emphasis, reference=model)


def row_scales(sensitivity: Tensor) -> Tensor:
    """A column of factors for a layer's outputs, after which an error does equal harm in each."""
    relative = (sensitivity / sensitivity.mean()).nan_to_num(1)
    return torch.sqrt((relative + _ANY_OUTPUT) / (1 + _ANY_OUTPUT))[:, None]
