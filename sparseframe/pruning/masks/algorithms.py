"""Calls mask algorithms and checkers: arranges a weight as they expect it, and checks what they return."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from sparseframe.errors import PatternError, PluginError, TensorError
from sparseframe.host.patterns import NM, Pattern, Unstructured
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import Checker, MaskAlgorithm, PatternSpec
from sparseframe.model.axes import Axes

_Spec = TypeVar("_Spec", bound=PatternSpec)
_DEFAULTS: dict[type[PatternSpec], dict[str, str]] = {
    MaskAlgorithm: {"n:m": "1d", "unstructured": "unstructured", "block": "block"},
    Checker: {"n:m": "1d", "unstructured": "density", "block": "block"},
}


def find_spec(kind: type[_Spec], name: str | None, pattern: Pattern) -> _Spec:
    """The mask algorithm or checker called `name`, or the default for the pattern, if it takes that pattern."""
    spec = default_registry().get(kind, _DEFAULTS[kind][pattern.kind] if name is None else name)
    if pattern.kind not in spec.patterns:
        raise PatternError(f'the {kind.kind} "{spec.name}" takes {" or ".join(spec.patterns)} patterns, not {pattern}')
    return spec


class BoundChecker:
    """A checker with its options."""

    def __init__(self, name: str | None, pattern: Pattern, options: Mapping[str, Any] | None = None) -> None:
        self._spec = find_spec(Checker, name, pattern)
        self._check: Callable[..., str | None] = self._spec.bind(options, "checker_options")

    def violation(self, kept: Tensor, pattern: Pattern, axes: Axes) -> str | None:
        """A sentence about the first place where a bool tensor breaks the pattern, or None."""
        return self.in_stack(_arranged(kept, pattern, axes), pattern, axes, kept.shape)

    def in_stack(self, stack: Tensor, pattern: Pattern, axes: Axes, shape: torch.Size) -> str | None:
        """`violation`, for a tensor of that shape which has been arranged."""
        first = 0
        if self._spec.stacks:
            message = self._check(stack, pattern)
            if message is None or len(stack) == 1 or not isinstance(pattern, NM):
                return message
            last = len(stack)
            while last - first > 1:
                middle = (first + last) // 2
                first, last = (first, middle) if self._check(stack[first:middle], pattern) else (middle, last)
        for index in range(first, len(stack)):
            if message := self._check(
                stack[index : index + 1] if self._spec.stacks else stack[index].contiguous(), pattern
            ):
                return message if len(stack) == 1 else f"in {axes.index(index, shape)}, {message}"
        return message if self._spec.stacks else None


class BoundAlgorithm:
    """A mask algorithm with its options, and the checker that it names."""

    def __init__(self, name: str | None, pattern: Pattern, options: Mapping[str, Any] | None) -> None:
        self._spec = find_spec(MaskAlgorithm, name, pattern)
        if isinstance(pattern, NM) and pattern.m > (limit := self._spec.largest_m or pattern.m):
            raise PatternError(f'the pattern {pattern} is above the limit of M = {limit} for "{self._spec.name}"')
        self._select = self._spec.bind(options, "algorithm_options")
        self.checker = BoundChecker(self._spec.checker, pattern)

    def mask(self, scores: Tensor, pattern: Pattern, axes: Axes, *, absolute: bool) -> Tensor:
        """The checked mask of the highest scores, or of the highest absolute values, in the shape of `scores`."""
        if scores.is_mps:  # which has no float64
            return self.mask(scores.cpu(), pattern, axes, absolute=absolute).to(scores.device)
        stack = _arranged(scores, pattern, axes)
        keywords = {}
        if absolute and stack.dtype in (torch.int64, torch.uint64):
            stack = _wide_magnitudes(stack)
        if self._spec.magnitudes:
            keywords["absolute"] = absolute
        else:
            if absolute:
                stack = (stack if stack.is_floating_point() else stack.double()).abs()  # abs(-128) overflows an int8
            stack = stack.contiguous()
            refuse_nan(stack)

        author = f'the mask algorithm "{self._spec.name}"'
        masks = []
        for part in [stack] if self._spec.stacks else stack:
            masks.append(self._select(part, pattern, **keywords))
            check_shape(masks[-1], part.shape, author)
        mask = masks[0].reshape(stack.shape) if len(masks) == 1 else torch.stack(masks)
        if message := self.checker.in_stack(mask, pattern, axes, scores.shape):
            raise PluginError(f"{author} returned a mask that breaks the pattern: {message}")
        return (axes.from_matrix if isinstance(pattern, Unstructured) else axes.from_stack)(mask, scores.shape)


def check_shape(mask: object, shape: torch.Size, author: str) -> None:
    """Raise `PluginError` unless what `author` returned is a mask of that shape."""
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape != shape:
        found = f"{mask.dtype} {list(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
        raise PluginError(f"{author} must return a bool mask of shape {list(shape)}, not {found}")


def refuse_nan(scores: Tensor) -> None:
    if count := int(scores.isnan().count_nonzero()):
        raise TensorError(f"{count} of {scores.numel()} values are NaN and cannot be ranked")


def _arranged(tensor: Tensor, pattern: Pattern, axes: Axes) -> Tensor:
    if isinstance(pattern, Unstructured):  # its count is over the whole tensor
        return axes.ordered(tensor).reshape(1, -1, tensor.shape[axes.inputs])
    return axes.stack(tensor)


def _wide_magnitudes(integers: Tensor) -> Tensor:
    """The absolute values of 64-bit integers as float64, moved apart where rounding would make two of them equal."""
    rounded = integers.double().abs_()
    if rounded.max() < 2**53:
        return rounded
    distinct, inverse = np.unique(np.abs(integers.cpu().numpy()).view(np.uint64), return_inverse=True)
    steps = np.arange(len(distinct))
    rising = np.maximum.accumulate(distinct.astype(np.float64).view(np.int64) - steps) + steps
    return torch.from_numpy(rising.view(np.float64)[inverse]).view(integers.shape).to(integers.device)
