"""Calls a pruner on one weight, and checks what it returns."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn.functional import pad

from sparseframe.calibration.statistics import Statistics
from sparseframe.errors import PluginError, TensorError
from sparseframe.host.patterns import NM, Pattern
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import Pruner
from sparseframe.model import sharding
from sparseframe.model.axes import Axes
from sparseframe.model.selection import Candidate
from sparseframe.pruning.masks.algorithms import BoundAlgorithm, check_shape, refuse_nan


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
        self.method = method
        self._author = f'the pruner "{method}"'
        spec = default_registry().get(Pruner, method)
        self.needs = spec.needs
        self.objective = spec.objective
        self._takes_name = spec.takes_name
        self._target = spec.bind(options)
        self._algorithm = BoundAlgorithm(algorithm, pattern, algorithm_options)

    @property
    def needs_data(self) -> bool:
        return self.needs in ("squares", "hessian")

    def prune(
        self, layer: Candidate, pattern: Pattern, statistics: Statistics | None, weight: Tensor | None = None
    ) -> tuple[Tensor | None, Tensor]:
        """The new values, or None if they are the old ones, and the mask. A `weight` stands in for the layer's."""
        weight = sharding.whole(layer.slot.weight) if weight is None else weight
        view = _MatrixView(weight.shape, layer.axes, pattern)

        def select(scores: Tensor, pattern: Pattern) -> Tensor:
            if scores.shape != view.shape:  # a part of the matrix
                groups = layer.axes.groups if len(scores) == view.shape[0] else 1
                return self._algorithm.mask(scores, pattern, Axes(groups=groups), absolute=False)
            return view.matrix(self._algorithm.mask(view.weight(scores), pattern, layer.axes, absolute=False))

        given = None if statistics is None or self.needs == "nothing" else view.statistics(statistics)
        result = self._named(layer)(view.matrix(weight, copy=True), given, pattern, select)
        if not isinstance(result, tuple) or len(result) != 2 or getattr(result[0], "shape", None) != view.shape:
            raise PluginError(f"{self._author} must return a weight of shape {list(view.shape)} and its mask")
        check_shape(result[1], view.shape, self._author)
        values, mask = map(view.weight, result)
        if message := self._algorithm.checker.violation(mask, pattern, layer.axes):
            raise PluginError(f"{self._author} returned a mask that breaks the pattern: {message}")
        if torch.equal(values, weight):
            return None, mask
        if values.isnan().any():
            raise PluginError(f"{self._author} returned a weight that holds NaN")
        if (values.isinf() & mask & ~weight.isinf()).any():
            raise TensorError(f"{self._author} needs weights that are too large for {weight.dtype}")
        return values, mask

    def scores(self, layer: Candidate, pattern: Pattern) -> Tensor:
        """What the pruner would rank the weight by, in the weight's shape."""

        def stop(scores: Tensor, pattern: Pattern) -> Tensor:
            raise _Scored(scores)

        weight = sharding.whole(layer.slot.weight)
        view = _MatrixView(weight.shape, layer.axes, pattern)
        try:
            self._named(layer)(view.matrix(weight, copy=True), None, pattern, stop)
        except _Scored as scored:
            scores = scored.args[0]
            if scores.shape == view.shape:
                refuse_nan(scores)
                return view.weight(scores)
        raise PluginError(f"{self._author} does not score a whole layer at once, which a global threshold needs")

    def _named(self, layer: Candidate) -> Callable[..., Any]:
        return functools.partial(self._target, name=layer.name) if self._takes_name else self._target


class _MatrixView:
    """A weight as the pruner sees it. Zeros fill each kernel position up to whole groups, so that none crosses two."""

    def __init__(self, shape: torch.Size, axes: Axes, pattern: Pattern) -> None:
        self._full = shape
        self._axes = axes
        self._inputs = shape[axes.inputs]
        positions = shape.numel() // (shape[axes.outputs] * self._inputs)
        self._padding = -self._inputs % pattern.m if isinstance(pattern, NM) and positions > 1 else 0
        self.shape = torch.Size((shape[axes.outputs], positions * (self._inputs + self._padding)))

    def matrix(self, tensor: Tensor, *, copy: bool = False) -> Tensor:
        """Pruners get a copy, so that even one that writes to its argument and then fails leaves the model alone."""
        ordered = self._axes.ordered(tensor)
        if self._padding:
            ordered = pad(ordered, (0, self._padding))
        elif copy:
            ordered = ordered.clone(memory_format=torch.contiguous_format)
        return ordered.reshape(self.shape).contiguous()

    def statistics(self, statistics: Statistics) -> Statistics:
        """With an input that is always zero for each column that fills up a group."""

        def filled(tensor: Tensor) -> Tensor:
            return pad(torch.unflatten(tensor, -1, (-1, self._inputs)), (0, self._padding)).flatten(-2)

        if not self._padding:
            return statistics
        hessian = None if statistics.hessian is None else filled(filled(statistics.hessian).mT)
        kurtosis = None if statistics.kurtosis is None else filled(statistics.kurtosis)
        return attrs.evolve(statistics, squares=filled(statistics.squares), hessian=hessian, kurtosis=kurtosis)

    def weight(self, matrix: Tensor) -> Tensor:
        by_position = matrix.reshape(len(matrix), -1, self._inputs + self._padding)
        return self._axes.from_matrix(by_position[..., : self._inputs], self._full)
