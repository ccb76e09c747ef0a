"""The three products in plain torch, for any device and dtype. None of them builds the dense weight."""

import torch
from torch import Tensor

_GATHERED_AT_ONCE = 2**20  # values


class PlainProducts:
    """From each value's row and column. A place beyond `shape` is padding."""

    def __init__(self, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> None:
        self._real = ((rows < shape[0]) & (columns < shape[1])).nonzero().flatten()
        self._places, self._shape, self._count = torch.stack([rows, columns])[:, self._real], shape, len(rows)

    def multiply(self, x: Tensor, values: Tensor, *, transposed: bool) -> Tensor:
        """`x @ weight.T`, or `x @ weight`, for a matrix `x`."""
        weight = torch.sparse_coo_tensor(self._places, values[self._real], self._shape, check_invariants=False)
        return torch.mm(weight.t() if transposed else weight, x.T.contiguous()).T.contiguous()

    def sample(self, grad: Tensor, x: Tensor) -> Tensor:
        """The entries of `grad.T @ x` at the stored places, and zero for padding."""
        by_output, by_input, result = grad.T.contiguous(), x.T.contiguous(), x.new_zeros(self._count)
        step = max(1, _GATHERED_AT_ONCE // max(1, len(x)))
        for real, (rows, columns) in zip(self._real.split(step), self._places.split(step, 1), strict=True):
            result[real] = by_output.index_select(0, rows).mul_(by_input.index_select(0, columns)).sum(1)
        return result
