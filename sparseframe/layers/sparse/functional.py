"""`linear` and `to_dense`, for tensors in torch's sparse layouts."""

import torch
from torch import Tensor

from sparseframe.errors import TensorError, located
from sparseframe.layers.sparse import operators
from sparseframe.layers.sparse.autograd import densified, values_of
from sparseframe.layers.sparse.structure import Structure
from sparseframe.torch_private import is_transformed


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `input @ weight.T + bias` with a sparse weight, without ever making it dense.

    >>> weight = torch.tensor([[0.0, 2.0], [3.0, 0.0]]).to_sparse().requires_grad_()
    >>> linear(torch.tensor([[10.0, 20.0]]), weight).sum().backward()
    >>> weight.grad.to_dense()
    tensor([[ 0., 20.],
            [10.,  0.]])

    :param input: A dense tensor of any rank and strides, with the inputs last.
    :param weight: A COO, CSR, CSC, BSR or BSC matrix of (outputs, inputs). Its gradient has its layout and pattern,
        stored zeros included. That of an uncoalesced COO weight is coalesced.
    :param bias: One value for each output, or None.
    :returns: A dense tensor with the outputs last.
    :raises TensorError: If the indices are damaged, or the shapes or dtypes do not match.
    """
    for name, tensor in ("input", input), ("weight", weight), ("bias", input if bias is None else bias):
        if not isinstance(tensor, Tensor):
            raise TensorError(f"the {name} must be a torch tensor, not {type(tensor).__name__}")
    _refuse_transforms()
    structure, values = matrix_values(weight)
    indices = structure.indices
    return operators.linear(input, bias, values, [*indices.values()], " ".join(indices), structure.name, *weight.shape)


def to_dense(tensor: Tensor) -> Tensor:
    """Make a sparse tensor dense. Its gradient has the tensor's layout and pattern.

    >>> sparse = torch.eye(2).to_sparse().requires_grad_()
    >>> (to_dense(sparse) * 3).sum().backward()
    >>> sparse.grad.values()
    tensor([3., 3.])

    :param tensor: A tensor in any of torch's sparse layouts, which may be batched or hybrid.
    :returns: The dense tensor. One that is dense already is returned as it is.
    :raises TensorError: If the indices are damaged.
    """
    if not isinstance(tensor, Tensor):
        raise TensorError(f"expected a torch tensor, not {type(tensor).__name__}")
    if tensor.layout == torch.strided:
        return tensor
    _refuse_transforms()
    return densified(tensor)


def matrix_values(weight: Tensor) -> tuple[Structure, Tensor]:
    """The structure and 1-D values of a sparse matrix."""
    if weight.layout == torch.strided:
        raise TensorError("the weight is dense; convert it first, as with weight.to_sparse_csr()")
    if weight.dim() != 2 or weight.dense_dim() or not weight.is_floating_point():
        found = f"{weight.dtype} {list(weight.shape)}" + (" with dense axes" if weight.dense_dim() else "")
        raise TensorError(f"the weight must be a float matrix that is sparse along both axes, not {found}")
    with located("the weight"):
        return values_of(weight)


def _refuse_transforms() -> None:
    if is_transformed():
        raise TensorError("torch.func and forward-mode AD do not take sparse tensors; use SparseLinear.from_sparse")
