"""Calls a pruner on one weight, and checks what it returns."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from sparseframe.axes import Axes
from sparseframe.errors import PluginError
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import Pruner
from sparseframe.patterns import Pattern
from sparseframe.verbs.algorithms import BoundAlgorithm, check_shape, refuse_nan


class _Scored(BaseException):
    """Stops a pruner at its first `select`. It is no Exception, which the pruner might catch."""


class BoundPruner:
    """A pruner and a mask algorithm, with their options, for one kind of pattern."""

    def __init__(
        self,
        pattern: Pattern,
        method: str,
        algorithm: str | None,
        options: Mapping[str, Any] | None,
        algorithm_options: Mapping[str, Any] | None,
    ) -> None:
        self.method, self._author = method, f'the pruner "{method}"'
        self._prune = default_registry().get(Pruner, method).bind(options)
        self._algorithm = BoundAlgorithm(algorithm, pattern, algorithm_options)

    def prune(self, weight: Tensor, axes: Axes, pattern: Pattern) -> tuple[Tensor | None, Tensor]:
        """The new values, or None if they are the old ones, and the mask. Both have the weight's shape."""
        shape = _matrix_shape(weight, axes)

        def select(scores: Tensor, pattern: Pattern) -> Tensor:
            if scores.shape != shape:  # a part of the matrix
                return self._algorithm.mask(scores, pattern, Axes(), absolute=False)
            whole = axes.from_matrix(scores, weight.shape)
            return axes.matrix(self._algorithm.mask(whole, pattern, axes, absolute=False))

        result = self._call(weight, axes, pattern, select)
        if not isinstance(result, tuple) or len(result) != 2 or getattr(result[0], "shape", None) != shape:
            raise PluginError(f"{self._author} must return a weight of shape {list(shape)} and its mask")
        check_shape(result[1], shape, self._author)
        values, mask = (axes.from_matrix(matrix, weight.shape) for matrix in result)
        if message := self._algorithm.checker.violation(mask, pattern, axes):
            raise PluginError(f"{self._author} returned a mask that breaks the pattern: {message}")
        if torch.equal(values, weight):
            return None, mask
        if values.isnan().any():
            raise PluginError(f"{self._author} returned a weight that holds NaN")
        return values, mask

    def scores(self, weight: Tensor, axes: Axes, pattern: Pattern) -> Tensor:
        """What the pruner would rank the weight by, in the weight's shape."""

        def stop(scores: Tensor, pattern: Pattern) -> Tensor:
            raise _Scored(scores)

        try:
            self._call(weight, axes, pattern, stop)
        except _Scored as scored:
            if (scores := scored.args[0]).shape == _matrix_shape(weight, axes):
                refuse_nan(scores)
                return axes.from_matrix(scores, weight.shape)
        raise PluginError(f"{self._author} does not score a whole layer at once, which a global threshold needs")

    def _call(self, weight: Tensor, axes: Axes, pattern: Pattern, select: Callable[[Tensor, Pattern], Tensor]) -> Any:
        # The pruner gets a copy, so that even one that writes to its argument and then fails leaves the model alone.
        copy = axes.ordered(weight).clone(memory_format=torch.contiguous_format)
        return self._prune(copy.flatten(1), None, pattern, select)


def _matrix_shape(weight: Tensor, axes: Axes) -> torch.Size:
    return torch.Size((weight.shape[axes.outputs], weight.numel() // weight.shape[axes.outputs]))
