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
    """A bool mask of the weight's shape that keeps (True) the largest magnitudes, and among equals the lower index.

    Groups run along `axis`: by default 1, the inputs of a Linear or Conv weight. Pass 0 for GPT-2's Conv1D.
    For N:M, `algorithm` is "1d" (the default), "2d_greedy" or "2d_best". Blocks, and the 2D algorithms, span `axis` and
    the first other one, at each index of the rest. The weight has any real dtype; NaN raises `TensorError`.

    >>> create_mask(torch.tensor([[0.1, -3.0, 2.0, 0.5]]), "2:4")
    tensor([[False,  True,  True, False]])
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
    """Whether the non-zeros of a weight or mask fit `pattern`. `axis` is as in `create_mask`.

    For N:M, `checker` is "1d" (the default) or "2d". A sparsity goes to "density", and blocks to "block".

    >>> print(check_sparsity(torch.tensor([[1.0, 0.0, 2.0, 3.0]]), "2:4"))
    row 0 has 3 non-zeros in inputs 0 to 3; 2:4 allows 2
    """
    pattern = parse_pattern(pattern)
    bound = BoundChecker(checker, pattern, checker_options)
    values, axes = _with_axes(tensor, axis)
    return CheckResult(bound.violation(values.bool(), pattern, axes) if values.numel() else None)


def calculate_density(tensor: Tensor) -> float:
    """The share of values that are not zero. NaN is not zero, and -0.0 is.

    >>> calculate_density(torch.tensor([1.0, 0.0, -0.0, float("nan")]))
    0.5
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
