"""Foretells what pruning each layer to some patterns would do to the model's output, without pruning it."""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor, nn

from sparseframe.calibration.data import Data
from sparseframe.calibration.fitting import Fit
from sparseframe.calibration.sweep import Sweep
from sparseframe.errors import ConfigError
from sparseframe.host.patterns import NM, Blocks, Pattern
from sparseframe.model import layer_types
from sparseframe.model.reports import Progress
from sparseframe.model.steps import Loss
from sparseframe.pruning.masks.tensors import create_mask
from sparseframe.pruning.weights.aiming import aim_for, row_scales
from sparseframe.pruning.weights.planning import Rule, plan_layers, too_small

_DAMPING = 0.1  # since many weights go at once, the others make up for less than they would for one


@attrs.frozen(kw_only=True, eq=False)
class Estimate:
    """The harm of each pattern to the layer of that `name`, which is infinite if the pattern does not suit it.

    Each of its `weights` has so many `uses` in a call.
    """

    name: str
    weights: int
    uses: int
    losses: Tensor
    is_for_first_token: bool


def estimates(
    model: nn.Module, patterns: Sequence[NM | Blocks], data: Data, loss: Loss | None, progress: Progress
) -> list[Estimate]:
    """For the layers that `prune` takes by default, and fits for the model's output."""
    try:
        plan = plan_layers(model, NM(2, 4), None, None)
    except ConfigError:
        return []
    chosen = {candidate.slot: candidate for candidate, verdict in plan.items() if isinstance(verdict, Rule)}
    aim = aim_for(model, chosen.values(), data, loss, progress, [])
    if aim is None:
        return []
    axes = {slot: candidate.axes for slot, candidate in chosen.items() if aim.covers(slot)}
    found = []
    for block in Sweep(model, data, axes, hessian=True, in_turn=False, aim=attrs.evolve(aim, reference=None)):
        for slot, fit in block.items():
            if isinstance(fit, Fit):
                costs = _costs(layer_types.as_matrix(slot.module).detach(), fit, aim.emphasis.outputs[slot.path])
                unsuited = [too_small(each, slot.weight.shape, axes[slot], asked_for=False) for each in patterns]
                losses = [
                    torch.inf if why else _loss(costs, each) for each, why in zip(patterns, unsuited, strict=True)
                ]
                found.append(
                    Estimate(
                        name=slot.path,
                        weights=costs.numel(),
                        uses=aim.places[slot.path].rows,
                        losses=torch.tensor(losses, dtype=torch.float64, device="cpu"),
                        is_for_first_token=slot.path in aim.emphasis.first_token_only,
                    )
                )
                progress("estimate", len(found), len(axes))
    return found


def _costs(weight: Tensor, fit: Fit, sensitivity: Tensor) -> Tensor:
    """That of removing each weight alone, if the others of its row make up for it."""
    sensitivity = sensitivity.to(weight.device)
    hessian = fit.damped()
    norms = hessian.diagonal().sqrt()
    hessian.div_(norms).div_(norms[:, None]).diagonal().add_(_DAMPING)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian))
    return (weight * norms * row_scales(sensitivity)).square_().mul_(sensitivity.mean() / inverse.diagonal())


def _loss(costs: Tensor, pattern: Pattern) -> float:
    return float(costs.masked_fill(create_mask(costs, pattern), 0).sum())
