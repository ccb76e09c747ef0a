"""2:4 inference in half precision on NVIDIA's sparse tensor cores, through torch's semi-structured tensors."""

from collections.abc import Callable

import torch
from torch import Tensor

_MULTIPLE = 64  # both of torch's back ends take sides that are multiples of this


def may_apply(values: Tensor, shape: tuple[int, int]) -> bool:
    return (
        values.is_cuda
        and values.dtype in (torch.float16, torch.bfloat16)
        and shape[0] % _MULTIPLE == shape[1] % _MULTIPLE == 0
        and 2 * len(values) == shape[0] * shape[1]
        and torch.cuda.get_device_capability(values.device) >= (8, 0)
        and torch.backends.cusparselt.is_available()
    )


class SemiStructured:
    """torch's form of a weight. It holds the values, so it is made anew when they differ from a copy that is kept."""

    def __init__(self) -> None:
        self._values: Tensor | None = None
        self._weight: Tensor | None = None

    def weight(self, values: Tensor, dense: Callable[[], Tensor]) -> Tensor | None:
        """None if the weight is not 2:4."""
        if self._values is None or self._values.dtype != values.dtype or not torch.equal(self._values, values):
            matrix = dense()
            fits = bool((matrix.view(-1, 4).count_nonzero(1) <= 2).all())
            self._weight = torch.sparse.to_sparse_semi_structured(matrix) if fits else None
            self._values = values.detach().clone()
        return self._weight
