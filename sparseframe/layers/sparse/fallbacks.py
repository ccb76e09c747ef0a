"""Sparse matmuls without our kernels: in plain torch for any device and dtype, and on NVIDIA's 2:4 tensor cores."""

from collections.abc import Callable

import torch
from torch import Tensor

from sparseframe.model.packed import fingerprint

_GATHERED_AT_ONCE = 2**20  # values


class PlainMatmuls:
    """From each value's row and column. A position beyond `shape` is padding."""

    def __init__(self, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> None:
        self._real = ((rows < shape[0]) & (columns < shape[1])).nonzero().flatten()
        self._flat_indices = torch.stack([rows, columns])[:, self._real]
        self._shape = shape
        self._count = len(rows)

    def multiply(self, x: Tensor, values: Tensor, *, transposed: bool) -> Tensor:
        """`x @ weight.T`, or `x @ weight`, for a matrix `x`."""
        weight = torch.sparse_coo_tensor(self._flat_indices, values[self._real], self._shape, check_invariants=False)
        return torch.mm(weight.t() if transposed else weight, x.T.contiguous()).T.contiguous()

    def sample(self, grad: Tensor, x: Tensor) -> Tensor:
        """The entries of `grad.T @ x` at the stored positions, and zero for padding."""
        by_output = grad.T.contiguous()
        by_input = x.T.contiguous()
        result = x.new_zeros(self._count)
        step = max(1, _GATHERED_AT_ONCE // max(1, len(x)))
        for real, (rows, columns) in zip(self._real.split(step), self._flat_indices.split(step, 1), strict=True):
            result[real] = by_output.index_select(0, rows).mul_(by_input.index_select(0, columns)).sum(1)
        return result


_MULTIPLE = 64  # both of torch's back ends take sides that are multiples of this


def is_for_tensor_cores(values: Tensor, shape: tuple[int, int]) -> bool:
    """As far as can be told while a graph is traced."""
    has_shape = shape[0] % _MULTIPLE == shape[1] % _MULTIPLE == 0 and 2 * len(values) == shape[0] * shape[1]
    return _is_on_cuda(values) and has_shape


class SemiStructured:
    """torch's form of a weight. It holds the values, so it is made anew after each write that torch counts.

    A fused optimizer's writes are not counted. So once it is trained, it is made for each call until it is frozen.
    """

    def __init__(self) -> None:
        self._is_trained = False
        self._memory: Tensor | None = None  # which keeps other values from getting its address
        self._state: object = None
        self._weight: Tensor | None = None

    def note_training(self) -> None:
        self._is_trained, self._state = True, None

    def weight(self, values: Tensor, dtype: torch.dtype, dense: Callable[[], Tensor]) -> Tensor | None:
        """None if the weight is not 2:4, or the GPU has no such cores."""
        state = fingerprint([values]), dtype
        may_go_stale = self._is_trained and values.requires_grad
        if may_go_stale or state != self._state:
            matrix = dense().to(dtype) if _has_cores(values.device) else None
            fits = matrix is not None and bool((matrix.view(-1, 4).count_nonzero(1) <= 2).all())
            self._weight = torch.sparse.to_sparse_semi_structured(matrix) if fits else None  # type: ignore[arg-type]
            self._memory, self._state = values.detach(), None if may_go_stale else state
        return self._weight


def _is_on_cuda(values: Tensor) -> bool:
    return values.is_cuda


def _has_cores(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0) and torch.backends.cusparselt.is_available()
