"""A scorer that does not look at the data."""

from torch import Tensor

import sparseframe as sf


def score(weight: Tensor, statistics: sf.Statistics, size: int) -> Tensor:
    """Return the norm of the weights that read each head or neuron."""
    return weight.unflatten(1, (-1, size)).square().sum((0, 2)).sqrt()
