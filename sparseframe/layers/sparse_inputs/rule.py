"""What an activation strategy implements."""

import abc
from collections.abc import Mapping

from torch import Tensor

from sparseframe.host.patterns import NM, Unstructured


class InputRule(abc.ABC):
    """A way to choose the zeros in a layer's input. It keeps nothing itself: one object serves every layer.

    `apply` alone makes a rule that needs no data. `measure` and `fit` calibrate a `state` for each layer, which is
    saved with the model. `channels` and `threshold` let `compress` build the rule into the matmul.
    """

    def measure(self, rows: Tensor) -> Mapping[str, Tensor]:
        """Collect statistics of one batch.

        :param rows: A layer's input as float32 (tokens, channels), without padding.
        :returns: Sums by name, which the host adds up over all batches and ranks.
        """
        return {}

    def fit(self, pattern: NM | Unstructured, sums: Mapping[str, Tensor], norms: Tensor) -> Mapping[str, Tensor]:
        """Calibrate the rule for one layer.

        :param pattern: The pattern to reach.
        :param sums: The totals of what `measure` gave.
        :param norms: For each channel, the norm of the weights that read it.
        :returns: The layer's state.
        """
        return {}

    @abc.abstractmethod
    def apply(self, x: Tensor, pattern: NM | Unstructured, state: Mapping[str, Tensor]) -> Tensor:
        """Set part of an input to zero.

        :param x: The input, of any rank and float dtype, with its channels last. It must not be changed.
        :param pattern: The layer's pattern.
        :param state: What `fit` gave.
        :returns: A copy of `x` with zeros in it.
        """

    def channels(self, state: Mapping[str, Tensor]) -> Tensor | None:
        """Say whether `apply` always keeps the same channels.

        :param state: What `fit` gave.
        :returns: The bool mask of those channels, or None.
        """
        return None

    def threshold(self, state: Mapping[str, Tensor]) -> float | None:
        """Say whether `apply` does nothing but drop small values.

        :param state: What `fit` gave.
        :returns: The absolute value up to which inputs become zero, or None.
        """
        return None
