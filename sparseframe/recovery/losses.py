"""How far the student's outputs are from the teacher's."""

import torch
from torch import Tensor

from sparseframe.calibration.padding import Padding
from sparseframe.errors import TensorError
from sparseframe.team import Team


def relative_error(found: Tensor, target: Tensor, padding: Padding | None = None, name: str = "") -> Tensor:
    """The mean squared error of each token or image, over its squared norm or the median one, whichever is larger.

    A few tokens of a language model have norms hundreds of times the others', and would drown them out.
    """
    if padding is not None:
        found, target = (padding.dropped_from(x, x.dim() - 1, name) for x in (found, target))
    if target.dim() > 3:
        found, target = found.flatten(1), target.flatten(1)
    norms = torch.linalg.vector_norm(torch.atleast_1d(target), dim=-1).square()
    floor = float(norms.median()) or float(norms.mean()) or 1.0
    return torch.mean((found - target).square().sum(-1) / norms.clamp(min=floor))


def divergence(logits: Tensor, target: Tensor) -> float:
    """The mean Kullback-Leibler divergence from the target's predictions."""
    chances = target.softmax(-1)
    terms = (target.log_softmax(-1) - logits.log_softmax(-1)).mul_(chances).masked_fill_(chances == 0, 0)
    return float(terms.sum(-1).mean().clamp(min=0))


def with_divergence_gradient(logits: Tensor, target: Tensor) -> Tensor:
    """A number with the gradient of `divergence`, in a third of its passes over a large vocabulary."""
    slope = logits.detach().softmax(-1).sub_(target.softmax(-1))
    return torch.dot(logits.flatten(), slope.flatten()) / (logits.numel() // logits.shape[-1])


def check_finite(parameters: list[Tensor], where: str, team: Team) -> None:
    broken = not all(parameter.isfinite().all() for parameter in parameters)
    if team.add_up(torch.tensor([float(broken)])).any():
        raise TensorError(f"{where} gave NaN or infinity: check the data and the teacher, or lower the pace")
