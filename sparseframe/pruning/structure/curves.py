"""For each width of a part: the units to keep, and what losing the others costs once the rest makes up for them."""

from collections.abc import Callable

import attrs
import torch
from torch import Tensor

from sparseframe.calibration.fitting import Fit
from sparseframe.calibration.statistics import Statistics
from sparseframe.errors import PluginError
from sparseframe.model.fast_matmul import matmul
from sparseframe.pruning.structure.channels import Channels
from sparseframe.pruning.structure.parts import Part, Width
from sparseframe.pruning.structure.trial import Trial

Score = Callable[[Tensor, Statistics, int], Tensor]

ANY_DIRECTION = 0.01  # of the mean sensitivity; an error also does harm where the gradients show none
_FORETOLD = 0.25  # of the harm by second moments is added, for what the trial's few batches miss


@attrs.frozen(eq=False)
class Curve:
    """`losses` has the expected harm to the model's output of each of the `widths`.

    `excess` is how many times larger that is, at about half of the width, than the second moments have foretold.
    """

    part: Part | Channels
    widths: list[Width]
    losses: Tensor
    scores: Tensor
    excess: float

    def units(self, width: Width) -> Tensor:
        """Those that it keeps, in rising order."""
        return _ranked(self.scores, self.part.width, width.per_group)[: width.units].sort().values


def curve(part: Part, weight: Tensor, fit: Fit, sensitivity: Tensor, trial: Trial, score: Score) -> Curve:
    """`weight` is the reader's, and `sensitivity` the second moments of the gradient at its output."""
    widths = part.widths()
    hessian = fit.damped()
    size = float(sensitivity.diagonal().mean())
    metric = sensitivity / (size or 1) + ANY_DIRECTION * torch.eye(len(weight)).to(sensitivity)
    weighted = torch.linalg.cholesky(metric).T @ weight.to(metric)
    scores = torch.zeros(part.width.units, device="cpu")
    if not part.is_fixed and part.width.units > 1:
        given = Statistics(samples=fit.samples, squares=hessian.diagonal()[None].clone(), hessian=hessian[None].clone())
        scores = checked(score(weighted.clone(), given, part.depth), part)
    losses = dict[Width, float]()
    for per_group in {width.per_group for width in widths}:
        order = part.columns(_ranked(scores, part.width, per_group)).to(weight.device)
        factor = cholesky(hessian[order][:, order])
        foretold = size * matmul(weighted[:, order], factor.T).square_().sum(0)
        effects = matmul(weight.to(factor)[:, order], factor.T)
        harms = trial.harms(part.reader, order, fit.mean, factor, effects).add_(foretold, alpha=_FORETOLD)
        left = from_each_on(harms)[:: part.depth]
        losses |= {width: float(left[width.units]) for width in widths if width.per_group == per_group}
    half = len(order) // 2
    excess = float((harms[half:].sum() / foretold[half:].sum()).nan_to_num(1, 1).clamp(min=_FORETOLD))
    return Curve(part, widths, torch.tensor([losses[width] for width in widths], dtype=torch.float64), scores, excess)


def _ranked(scores: Tensor, width: Width, per_group: int) -> Tensor:
    """The best `per_group` units of each group, from the best group on, and then all others."""
    values, members = scores.view(width).sort(dim=1, descending=True, stable=True)
    groups = values[:, :per_group].sum(1).argsort(descending=True, stable=True)
    units = (members + width.per_group * torch.arange(width.groups, device="cpu")[:, None])[groups]
    return torch.cat([units[:, :per_group].flatten(), units[:, per_group:].flatten()])


def cholesky(hessian: Tensor) -> Tensor:
    """With H = L L', the inputs are L z for white z, and the first k inputs tell exactly the first k of those."""
    norms = hessian.diagonal().sqrt()
    return torch.linalg.cholesky(hessian.div_(norms).div_(norms[:, None])).mul_(norms[:, None])  # type: ignore[no-any-return]


def from_each_on(terms: Tensor) -> Tensor:
    """Their sums without the first k, for k from none to all."""
    return torch.nn.functional.pad(terms.cpu().double(), (0, 1)).flip(0).cumsum(0).flip(0)


def checked(scores: object, part: Part | Channels) -> Tensor:
    if not isinstance(scores, Tensor) or scores.shape != (part.width.units,) or not scores.isfinite().all():
        raise PluginError(f"it must return a finite score for each of the {part.width.units} {part.unit}s")
    return scores.detach().cpu().double()
