"""Random gradients that show how much a model's output depends on each part of it.

Their mean square in any direction is the curvature, in that direction, of the divergence from the model's own
predictions: the Fisher information. For an output that is not logits, it is that of the squared error.
"""

from typing import Any

import attrs
import torch
from torch import Tensor, nn

from sparseframe.calibration.data import Data, spread_sample
from sparseframe.model.batch import Batch, explained
from sparseframe.model.fast_matmul import FastMatmuls
from sparseframe.model.outputs import outputs_of
from sparseframe.model.padding import Padding
from sparseframe.model.steps import Distance, Loss

_CONFIDENCE = 0.8  # the mean probability of the likeliest class, at most
_PREDICTIONS = 32  # from which that is judged
_BATCHES = 4
_TEMPERATURES = [2 ** (power / 4) for power in range(121)]


@attrs.frozen
class Objective:
    """What counts in a model's output: its main tensor, or the part that a task's `distance` names.

    Logits are divided by the `temperature`. A model that is sure of its examples would else show damage only at the
    few that it is least sure of.
    """

    distance: Distance | None = None
    temperature: float = 1

    @classmethod
    def of(cls, model: nn.Module, data: Data, loss: Loss | None = None, who: str = "the model") -> "Objective":
        plain = cls(loss if isinstance(loss, Distance) else None)
        return attrs.evolve(plain, temperature=data.group.first(lambda: plain._softening(model, data, who)))

    def scores(self, model: nn.Module, batch: Batch, output: Any) -> tuple[Tensor, bool]:
        """The tensor without padding, and whether it holds logits."""
        if self.distance is not None:
            return self.distance.part(output, batch), False
        found = outputs_of(output, model, batch)
        scores = Padding(model, batch).dropped_from(found.scores, found.scores.dim() - 1, "decoder")
        return scores / self.temperature if found.are_logits and self.temperature != 1 else scores, found.are_logits

    def others(self, model: nn.Module, batch: Batch, output: Any) -> tuple[Tensor, ...]:
        """The float results beside the scores, such as a detector's boxes."""
        return outputs_of(output, model, batch).others if self.distance is None else ()

    def random_loss(self, model: nn.Module, batch: Batch, generator: torch.Generator) -> Tensor:
        """Run the model with autograd, and project its output on a random direction."""
        with torch.enable_grad():
            output = batch.run(model, grad=True)
            others = self.others(model, batch, output)
            main = _projected(*self.scores(model, batch, output), generator)
            return sum((_projected(other, False, generator) for other in others), main)

    def _softening(self, model: nn.Module, data: Data, who: str) -> float:
        rows = list[Tensor]()
        for batch in spread_sample(data, _BATCHES * data.group.size) or [data.probe]:
            with FastMatmuls(), explained(batch, who):
                scores, are_logits = self.scores(model, batch, batch.run(model))
            if not are_logits:
                return 1
            rows += scores.reshape(-1, scores.shape[-1])[:: max(1, scores.shape[:-1].numel() // _PREDICTIONS)].clone()
            if len(rows) >= _PREDICTIONS:
                break
        logits = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-torch.inf)
        return next((t for t in _TEMPERATURES if (logits / t).softmax(-1).amax(-1).mean() <= _CONFIDENCE), 1)


def _projected(scores: Tensor, are_logits: bool, generator: torch.Generator) -> Tensor:
    direction = torch.randn(scores.shape, generator=generator, device="cpu").to(scores)
    if are_logits:  # give the direction the covariance diag(p) - p p', and then its expected length
        chances = scores.detach().softmax(-1)
        length = (1 - chances.norm(dim=-1, keepdim=True).square()).clamp(min=0).sqrt()
        direction.mul_(chances.sqrt())
        direction.sub_(chances.mul_(direction.sum(-1, keepdim=True)))
        direction.mul_(length / direction.norm(dim=-1, keepdim=True).clamp(min=1e-20))
    else:
        direction.sign_()
    return torch.dot(scores.flatten(), direction.flatten())
