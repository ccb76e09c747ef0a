"""What losing channels costs: the sum of what it costs each layer that reads them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparseframe.calibration.fitting import Fit
from sparseframe.calibration.statistics import Statistics
from sparseframe.model import layer_types
from sparseframe.model.fast_matmul import matmul
from sparseframe.pruning.structure.channels import Channels
from sparseframe.pruning.structure.curves import ANY_DIRECTION, Curve, Score, checked, cholesky, from_each_on


class Reading(NamedTuple):
    """A reader's columns for some channels, unit by unit. Its rows are scaled so that errors do equal harm.

    Without a `hessian` nothing makes up for a column, and the columns are scaled by their inputs too.
    """

    weight: Tensor
    hessian: Tensor | None
    samples: int


def reading(channels: Channels, name: str, layer: Any, statistics: Statistics, sensitivity: Tensor) -> Reading:
    sensitivity = sensitivity.diagonal() if sensitivity.dim() == 2 else sensitivity
    weight = layer_types.as_matrix(layer).detach() * (sensitivity + ANY_DIRECTION * sensitivity.mean()).sqrt()[:, None]
    owners = channels.owners[channels.readers[name]]
    owners = owners.repeat(weight.shape[1] // len(owners))
    columns = owners.argsort(stable=True)[int((owners < 0).sum()) :].to(weight.device)
    if isinstance(statistics, Fit):
        return Reading(weight[:, columns], statistics.damped()[columns][:, columns], statistics.samples)
    by_group = weight.unflatten(0, (len(statistics.squares), -1)) * statistics.squares.sqrt()[:, None]
    return Reading(by_group.flatten(0, 1).norm(dim=0, keepdim=True)[:, columns], None, statistics.samples)


def channel_curve(channels: Channels, readings: Sequence[Reading], score: Score) -> Curve:
    units = channels.width.units
    scores = torch.zeros(units, dtype=torch.float64, device="cpu")
    for weight, hessian, samples in readings:
        if hessian is None:
            scores += weight.square().view(units, -1).sum(1).cpu()
        else:
            given = Statistics(samples=samples, squares=hessian.diagonal()[None].clone(), hessian=hessian[None].clone())
            scores += checked(score(weight.clone(), given, weight.shape[1] // units), channels)

    ranked = scores.argsort(descending=True, stable=True)
    losses = torch.zeros(units + 1, dtype=torch.float64, device="cpu")
    for weight, hessian, _ in readings:
        order = torch.arange(weight.shape[1], device="cpu").view(units, -1)[ranked].flatten().to(weight.device)
        effects = (
            weight[:, order] if hessian is None else matmul(weight[:, order], cholesky(hessian[order][:, order]).T)
        )
        losses += from_each_on(effects.square_().sum(0))[:: len(order) // units]
    widths = channels.widths()
    return Curve(channels, widths, losses[[width.units for width in widths]], scores, 1)
