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
        """Sums over float32 `rows` of (tokens, channels), without padding. The host adds up all batches and ranks."""
        return {}

    def fit(self, pattern: NM | Unstructured, sums: Mapping[str, Tensor], norms: Tensor) -> Mapping[str, Tensor]:
        """A layer's state. `norms` has, for each channel, the norm of the weights that read it."""
        return {}

    @abc.abstractmethod
    def apply(self, x: Tensor, pattern: NM | Unstructured, state: Mapping[str, Tensor]) -> Tensor:
        """A copy of `x`, which has any rank and float dtype and its channels last, with zeros in it."""

    def channels(self, state: Mapping[str, Tensor]) -> Tensor | None:
        """The bool mask of the channels that `apply` keeps, if they are always the same."""
        return None

    def threshold(self, state: Mapping[str, Tensor]) -> float | None:
        """The absolute value up to which `apply` makes inputs zero, if that is all that it does."""
        return None
