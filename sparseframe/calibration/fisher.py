"""Random gradients that show how much a model's output depends on each part of it.

Their mean square in any direction is the curvature, in that direction, of the divergence from the model's own
predictions: the Fisher information. For an output that is not logits, it is that of the squared error.
"""

from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.model.batch import Batch
from sparseframe.model.outputs import outputs_of
from sparseframe.model.padding import Padding


def real_scores(model: nn.Module, batch: Batch, output: Any) -> tuple[Tensor, bool]:
    """The output's main tensor without padding, and whether it holds logits."""
    found = outputs_of(output, model, batch)
    return Padding(model, batch).dropped_from(found.scores, found.scores.dim() - 1, "decoder"), found.are_logits


def random_loss(model: nn.Module, batch: Batch, generator: torch.Generator) -> Tensor:
    """Run the model with autograd, and project its output on a random direction."""
    with torch.enable_grad():
        scores, are_logits = real_scores(model, batch, batch.run(model, grad=True))
        direction = torch.randn(scores.shape, generator=generator, device="cpu").to(scores)
        if are_logits:  # give the direction the covariance diag(p) - p p'
            chances = scores.detach().softmax(-1)
            direction.mul_(chances.sqrt())
            direction.sub_(chances.mul_(direction.sum(-1, keepdim=True)))
        return torch.dot(scores.flatten(), direction.flatten())
