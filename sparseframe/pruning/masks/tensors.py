"""Masks and checks for single tensors."""

from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from sparseframe.errors import TensorError
from sparseframe.host.patterns import PatternLike, parse_pattern
from sparseframe.model import sharding
from sparseframe.model.axes import Axes
from sparseframe.pruning.masks.algorithms import BoundAlgorithm, BoundChecker


@attrs.frozen
class CheckResult:
    """Truthy if the tensor has the pattern. Otherwise `violation` describes the first place where it has not."""

    violation: str | None

    def __bool__(self) -> bool:
        return self.violation is None

    def __str__(self) -> str:
        return self.violation or "the pattern holds"


def create_mask(
    weight: Tensor,
    pattern: PatternLike,
    algorithm: str | None = None,
    *,
    axis: int | None = None,
    algorithm_options: Mapping[str, Any] | None = None,
) -> Tensor:
    """Make the mask that keeps the largest magnitudes, and among equals the lower index.

    >>> create_mask(torch.tensor([[0.1, -3.0, 2.0, 0.5]]), "2:4")
    tensor([[False,  True,  True, False]])

    :param weight: A tensor of any real dtype.
    :param pattern: "N:M", a sparsity, or blocks, such as "75% in 4x4 blocks".
    :param algorithm: The mask algorithm's name. For N:M it is "1d", the default, "2d_greedy" or "2d_best".
    :param axis: The axis that groups run along. The default, 1, is the inputs of a Linear or Conv weight; pass 0 for
        GPT-2's Conv1D. Blocks span this axis and the first other one, at each index of the rest.
    :param algorithm_options: The algorithm's options.
    :returns: A bool tensor of the weight's shape, in which True is kept.
    :raises PatternError: If the pattern is impossible, or the algorithm does not take it.
    :raises TensorError: If the weight is complex, holds NaN or lacks that axis.
    """
    pattern = parse_pattern(pattern)
    bound = BoundAlgorithm(algorithm, pattern, algorithm_options)
    values, axes = _with_axes(weight, axis)
    if values.is_complex():
        raise TensorError("complex weights cannot be ranked; pass their absolute values")
    if values.numel() == 0:
        return values.bool().view(weight.shape)
    return bound.mask(values, pattern, axes, absolute=True).contiguous().view(weight.shape)


def check_sparsity(
    tensor: Tensor,
    pattern: PatternLike,
    checker: str | None = None,
    *,
    axis: int | None = None,
    checker_options: Mapping[str, Any] | None = None,
) -> CheckResult:
    """Check that the non-zeros of a tensor fit a pattern.

    >>> print(check_sparsity(torch.tensor([[1.0, 0.0, 2.0, 3.0]]), "2:4"))
    row 0 has 3 non-zeros in inputs 0 to 3; 2:4 allows 2

    :param tensor: A weight or a mask.
    :param pattern: As in `create_mask`.
    :param checker: The checker's name. For N:M it is "1d", the default, or "2d". A sparsity goes to "density", and
        blocks to "block".
    :param axis: As in `create_mask`.
    :param checker_options: The checker's options.
    :returns: A result that is truthy if they fit. Otherwise its `violation` says where they first do not.
    :raises PatternError: If the pattern is impossible, or the checker does not take it.
    :raises TensorError: If the tensor lacks that axis.
    """
    pattern = parse_pattern(pattern)
    bound = BoundChecker(checker, pattern, checker_options)
    values, axes = _with_axes(tensor, axis)
    return CheckResult(bound.violation(values.bool(), pattern, axes) if values.numel() else None)


def calculate_density(tensor: Tensor) -> float:
    """Measure how much of a tensor is not zero. NaN is not zero, and -0.0 is.

    >>> calculate_density(torch.tensor([1.0, 0.0, -0.0, float("nan")]))
    0.5

    :param tensor: A dense or sparse tensor.
    :returns: The fraction of non-zeros, from 0 to 1.
    :raises TensorError: If the tensor is empty.
    """
    if isinstance(tensor, Tensor) and tensor.layout != torch.strided:
        stored = tensor.detach().to_sparse_coo().coalesce().values()
    else:
        stored = _dense(tensor)
    if tensor.numel() == 0:
        raise TensorError("an empty tensor has no density")
    return int(stored.bool().count_nonzero()) / tensor.numel()


def _dense(tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TensorError(f"expected a torch tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_meta:
        raise TensorError(f"expected a dense tensor with values, not a {tensor.layout} one on {tensor.device}")
    return sharding.whole(tensor)


def _with_axes(tensor: object, axis: int | None) -> tuple[Tensor, Axes]:
    values = _dense(tensor)
    axes = Axes.of(values.shape, min(1, values.dim() - 1) if axis is None else axis)
    return (values[None], Axes()) if values.dim() == 1 else (values, axes)
