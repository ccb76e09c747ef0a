"""For each width of a part: the units to keep, and what losing the others costs once the rest makes up for them."""

from collections.abc import Callable

import attrs
import torch
from torch import Tensor

from sparseframe.calibration.fitting import Fit
from sparseframe.calibration.statistics import Statistics
from sparseframe.errors import PluginError
from sparseframe.model.fast_matmul import matmul
from sparseframe.pruning.structure.parts import Part, Width

Score = Callable[[Tensor, Statistics, int], Tensor]

_ANY_DIRECTION = 0.01  # of the mean sensitivity; an error also does harm where the gradients show none


@attrs.frozen(eq=False)
class Curve:
    """`losses` has the expected harm to the model's output of each of the `widths`."""

    part: Part
    widths: list[Width]
    losses: Tensor
    scores: Tensor

    def units(self, width: Width) -> Tensor:
        """Those that it keeps, in rising order."""
        return _ranked(self.scores, self.part.width, width.per_group)[: width.units].sort().values


def curve(part: Part, weight: Tensor, fit: Fit, sensitivity: Tensor, score: Score) -> Curve:
    """`weight` is the reader's, and `sensitivity` the second moments of the gradient at its output."""
    widths = part.widths()
    hessian = fit.damped()
    size = float(sensitivity.diagonal().mean())
    metric = sensitivity / (size or 1) + _ANY_DIRECTION * torch.eye(len(weight)).to(sensitivity)
    weighted = torch.linalg.cholesky(metric).T @ weight.to(metric)
    scores = torch.zeros(part.width.units, device="cpu")
    if not part.is_fixed and part.width.units > 1:
        given = Statistics(samples=fit.samples, squares=hessian.diagonal()[None].clone(), hessian=hessian[None].clone())
        scores = _checked(score(weighted.clone(), given, part.depth), part)
    losses = dict[Width, float]()
    for per_group in {width.per_group for width in widths}:
        order = _ranked(scores, part.width, per_group)
        left = _losses(weighted, hessian, part.columns(order).to(weight.device))[:: part.depth]
        losses |= {width: size * float(left[width.units]) for width in widths if width.per_group == per_group}
    return Curve(part, widths, torch.tensor([losses[width] for width in widths], dtype=torch.float64), scores)


def _ranked(scores: Tensor, width: Width, per_group: int) -> Tensor:
    """The best `per_group` units of each group, from the best group on, and then all others."""
    values, members = scores.view(width).sort(dim=1, descending=True, stable=True)
    groups = values[:, :per_group].sum(1).argsort(descending=True, stable=True)
    units = (members + width.per_group * torch.arange(width.groups, device="cpu")[:, None])[groups]
    return torch.cat([units[:, :per_group].flatten(), units[:, per_group:].flatten()])


def _losses(weight: Tensor, hessian: Tensor, order: Tensor) -> Tensor:
    """The squared error with only the first k inputs in that order, for k from none to all.

    With H = L L', the inputs are L z for white z, and the first k inputs tell exactly the first k of those.
    """
    norms = hessian.diagonal()[order].sqrt()
    factor = torch.linalg.cholesky(hessian[order][:, order].div_(norms).div_(norms[:, None]))
    terms = matmul(weight[:, order] * norms, factor.T.contiguous()).square_().sum(0).double().cpu()
    return torch.cat([terms.flip(0).cumsum(0).flip(0), terms.new_zeros(1)])


def _checked(scores: object, part: Part) -> Tensor:
    if not isinstance(scores, Tensor) or scores.shape != (part.width.units,) or not scores.isfinite().all():
        raise PluginError(f"it must return a finite score for each of the {part.width.units} {part.unit}s")
    return scores.detach().cpu().double()
