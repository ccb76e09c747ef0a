"""Measures the harm of a cut on batches that it was not fitted to, for each example as a whole.

Second moments by token can be off by a factor of fifty, and by another in each layer. They flatter the fit, and they
take the errors of an example's tokens to be independent, which in the later layers of a picture they are not.
"""

import functools
from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn

from sparseframe.calibration.data import Data
from sparseframe.calibration.emphasis import backward_passes
from sparseframe.calibration.fisher import Objective
from sparseframe.model.batch import Batch
from sparseframe.model.fast_matmul import matmul
from sparseframe.model.offload import OffloadStore
from sparseframe.model.reports import Progress


class Trial:
    """Keeps the inputs of the layers of these `names`, and the gradients at their outputs."""

    def __init__(
        self, model: nn.Module, data: Data, objective: Objective, names: Collection[str], progress: Progress
    ) -> None:
        self._batches = data.batches
        self._store = OffloadStore(memory_share=1 / 16)
        backward_passes(model, data, objective, names, self._watch, progress)

    def harms(self, name: str, order: Tensor, mean: Tensor, factor: Tensor, effects: Tensor) -> Tensor:
        """That of losing each entry of z, where the layer's inputs in that `order` are their `mean` plus `factor` z.

        `effects` has a column for each entry, with what it adds to the layer's outputs. It is a mean over the batches.
        """
        total = factor.new_zeros(len(order))
        for batch in self._batches:
            if (batch, name, "gradient") in self._store:
                x, gradient = (self._store.get((batch, name, key)).to(factor) for key in ("input", "gradient"))
                rows = (x - mean)[..., order].reshape(-1, len(order))
                white = torch.linalg.solve_triangular(factor.T, rows, upper=True, left=False)
                changes = matmul(gradient.reshape(len(rows), -1), effects.T).mul_(white)
                total += changes.view(len(x), -1, len(order)).sum(1).square_().sum(0)
        return total.nan_to_num_(0, 0) / max(1, len(self._batches))

    def _watch(self, batch: Batch, name: str, x: Tensor) -> Callable[[Tensor], None]:
        self._keep((batch, name, "input"), x)
        return functools.partial(self._keep, (batch, name, "gradient"))

    def _keep(self, key: tuple[Batch, str, str], tensor: Tensor) -> None:
        self._store.put(key, torch.atleast_2d(tensor.detach().bfloat16()))
