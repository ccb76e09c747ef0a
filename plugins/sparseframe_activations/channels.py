"""A fixed mask of channels."""

from collections.abc import Mapping

from torch import Tensor

import sparseframe as sf


class Channels(sf.InputRule):
    """A channel counts by its root mean square times the norm of the weights that read it."""

    def measure(self, rows: Tensor) -> Mapping[str, Tensor]:
        return {"squares": rows.double().square_().sum(0)}

    def fit(self, pattern: sf.NM | sf.Unstructured, sums: Mapping[str, Tensor], norms: Tensor) -> Mapping[str, Tensor]:
        if isinstance(pattern, sf.Unstructured) and pattern.zeros(count := len(norms)) == count:
            pattern = sf.Unstructured(1 - 1 / count)
        return {"mask": sf.create_mask((sums["squares"].sqrt() * norms)[None], pattern)[0]}

    def apply(self, x: Tensor, pattern: sf.NM | sf.Unstructured, state: Mapping[str, Tensor]) -> Tensor:
        return x.where(state["mask"], 0)

    def channels(self, state: Mapping[str, Tensor]) -> Tensor:
        return state["mask"]
