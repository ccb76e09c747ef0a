"""Masks and checks for single tensors."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import attrs
import torch
from torch import Tensor

from sparseframe.errors import PatternError, PluginError, TensorError
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import Checker, MaskAlgorithm, PatternSpec
from sparseframe.patterns import Pattern, PatternLike, parse_pattern

_Spec = TypeVar("_Spec", bound=PatternSpec)
_DEFAULTS: dict[tuple[type[PatternSpec], str], str] = {
    (MaskAlgorithm, "n:m"): "1d",
    (MaskAlgorithm, "unstructured"): "unstructured",
    (Checker, "n:m"): "1d",
    (Checker, "unstructured"): "density",
}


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
    `algorithm` defaults to "1d" for N:M and to "unstructured" for a share of zeros. NaN raises `TensorError`.

    >>> create_mask(torch.tensor([[0.1, -3.0, 2.0, 0.5]]), "2:4")
    tensor([[False,  True,  True, False]])
    """
    pattern = parse_pattern(pattern)
    select = mask_selector(algorithm, pattern, algorithm_options)
    moved, axis = _groups_last(_dense(weight), axis)
    if moved.is_complex():
        raise TensorError("complex weights cannot be ranked; pass their absolute values")
    if moved.numel() == 0:
        return torch.ones_like(weight, dtype=torch.bool)
    scores = (moved if moved.is_floating_point() else moved.double()).abs()  # abs(-128) overflows an int8
    return select(scores.reshape(-1, moved.shape[-1]), pattern).reshape(moved.shape).movedim(-1, axis).contiguous()


def check_sparsity(
    tensor: Tensor,
    pattern: PatternLike,
    checker: str | None = None,
    *,
    axis: int | None = None,
    checker_options: Mapping[str, Any] | None = None,
) -> CheckResult:
    """Whether the non-zeros of a weight or mask fit `pattern`. `axis` is as in `create_mask`.

    `checker` defaults to "1d" for N:M and to "density" for a share of zeros. Rows count through the other axes.

    >>> print(check_sparsity(torch.tensor([[1.0, 0.0, 2.0, 3.0]]), "2:4"))
    row 0 has 3 non-zeros in inputs 0 to 3; 2:4 allows 2
    """
    pattern = parse_pattern(pattern)
    check = find_spec(Checker, checker, pattern).bind(checker_options, "checker_options")
    kept, _ = _groups_last(_dense(tensor) != 0, axis)
    return CheckResult(check(kept.reshape(-1, kept.shape[-1]), pattern) if kept.numel() else None)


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
    return int(stored.count_nonzero()) / tensor.numel()


def mask_selector(
    algorithm: str | None, pattern: Pattern, options: Mapping[str, Any] | None
) -> Callable[[Tensor, Pattern], Tensor]:
    """The mask algorithm as `select(scores, pattern)`, with its input and its result checked."""
    spec = find_spec(MaskAlgorithm, algorithm, pattern)
    return functools.partial(_select, spec, spec.bind(options, "algorithm_options"), _checker_of(spec, pattern))


def mask_checker(algorithm: str | None, pattern: Pattern) -> Callable[[Tensor, Pattern], str | None]:
    """The checker that the mask algorithm names."""
    return _checker_of(find_spec(MaskAlgorithm, algorithm, pattern), pattern)


def check_mask(mask: object, shape: torch.Size, violation: Callable[[Tensor], str | None], author: str) -> None:
    """Raise `PluginError` unless what `author` returned is a mask of that shape without a violation."""
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape != shape:
        found = f"{mask.dtype} {list(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
        raise PluginError(f"{author} must return a bool mask of shape {list(shape)}, not {found}")
    if message := violation(mask):
        raise PluginError(f"{author} returned a mask that breaks the pattern: {message}")


def _select(
    spec: MaskAlgorithm,
    select: Callable[..., Tensor],
    check: Callable[..., str | None],
    scores: Tensor,
    pattern: Pattern,
) -> Tensor:
    if count := int(scores.isnan().count_nonzero()):
        raise TensorError(f"{count} of {scores.numel()} values are NaN and cannot be ranked")
    mask = select(scores, pattern)
    check_mask(mask, scores.shape, lambda kept: check(kept, pattern), f'the mask algorithm "{spec.name}"')
    return mask


def _checker_of(spec: MaskAlgorithm, pattern: Pattern) -> Callable[[Tensor, Pattern], str | None]:
    return find_spec(Checker, spec.checker, pattern).bind()


def find_spec(kind: type[_Spec], name: str | None, pattern: Pattern) -> _Spec:
    """The mask algorithm or checker called `name`, or the default for the pattern, if it takes that pattern."""
    spec = default_registry().get(kind, _DEFAULTS[kind, pattern.kind] if name is None else name)
    if pattern.kind not in spec.patterns:
        raise PatternError(f'the {kind.kind} "{spec.name}" takes {" or ".join(spec.patterns)} patterns, not {pattern}')
    return spec


def _dense(tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TensorError(f"expected a torch tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_meta:
        raise TensorError(f"expected a dense tensor with values, not a {tensor.layout} one on {tensor.device}")
    return tensor.detach()


def _groups_last(tensor: Tensor, axis: int | None) -> tuple[Tensor, int]:
    axis = min(1, tensor.dim() - 1) if axis is None else axis
    if not -tensor.dim() <= axis < tensor.dim():
        raise TensorError(f"a tensor of shape {list(tensor.shape)} has no axis to group along at {axis}")
    return tensor.movedim(axis, -1), axis
