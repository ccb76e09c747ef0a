"""Fits a strategy's filters to data, and shares the zeros among layers."""

import math
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from sparseframe.calibration.data import Data, spread_sample
from sparseframe.errors import TensorError
from sparseframe.host.patterns import NM, Unstructured
from sparseframe.layers.sparse_inputs.filters import Strategy, StrategyFilter, blamed
from sparseframe.model.reports import Progress, tracked
from sparseframe.pruning.activations.trial import Site, Sums, Trial
from sparseframe.pruning.weights.sensitivity import LEAST_KEPT, cheapest

_ROUGH_BATCHES = 4
_DIFFERENTIATED_BATCHES = 8
_TRIED_SPARSITIES = 6
_SLICES = 96

_Patterns = dict[Site, NM | Unstructured]


@attrs.frozen
class Fitting:
    strategy: Strategy
    progress: Progress

    def run(self, trial: Trial, patterns: _Patterns, data: Data | None, scope: str) -> _Patterns:
        """Give the trial its filters, and return the pattern of each site that the data reaches, if it needs any.

        Zeros change what later layers read, so the filters are fitted behind rough ones from a few batches.
        """
        sums: Sums = {site: {} for site in patterns}
        if data is not None and not all(map(is_empty, patterns.values())):
            if self.strategy.needs_data:
                sums = trial.measure(
                    self.strategy, tracked(spread_sample(data, _ROUGH_BATCHES), "sample", self.progress)
                )
            if scope == "sensitivity":
                patterns = patterns | self._sparsities(trial, sums, next(iter(patterns.values())), data)
            if self.strategy.needs_data:
                trial.filters = self._filters(patterns, sums)
                sums = trial.measure(self.strategy, tracked(data.batches, "calibrate", self.progress))
        trial.filters = self._filters(patterns, sums)
        return {site: pattern for site, pattern in patterns.items() if site in sums}

    def _filters(self, patterns: _Patterns, sums: Sums) -> dict[Site, StrategyFilter]:
        return {s: self._filter(s, patterns[s], own) for s, own in sums.items() if not is_empty(patterns[s])}

    def _filter(self, site: Site, pattern: NM | Unstructured, sums: Mapping[str, Tensor]) -> StrategyFilter:
        with blamed(self.strategy.name):
            state = {key: t.detach().clone() for key, t in self.strategy.rule.fit(pattern, sums, site.norms).items()}
        found = StrategyFilter(strategy=self.strategy, pattern=pattern, state=state, axis=site.axis)
        found.check(len(site.norms))
        return found

    def _sparsities(self, trial: Trial, sums: Sums, target: Any, data: Data) -> _Patterns:
        """The cheapest slices of all layers become zero. Between the sparsities that are tried, harm follows a cube."""
        most = min(1 - (1 - target.sparsity) * LEAST_KEPT, math.nextafter(1, 0))
        tried = [Unstructured(most * (k / _TRIED_SPARSITIES)) for k in range(1, _TRIED_SPARSITIES + 1)]
        choices = {site: [self._filter(site, each, own) for each in tried] for site, own in sums.items()}
        found = trial.harms(choices, tracked(spread_sample(data, _DIFFERENTIATED_BATCHES), "measure", self.progress))
        harms = torch.stack([own["harms"] for own in found.values()] or [torch.zeros(1)])
        if not (harms.isfinite().all() and harms.any()):
            raise TensorError("sensitivity cannot be measured: the model's output has no finite gradient on the data")
        roots = nn.functional.pad(harms, (1, 0))[None] ** (1 / 3)
        curves = nn.functional.interpolate(roots, _SLICES + 1, mode="linear", align_corners=True)[0] ** 3
        sizes = torch.tensor([[site.weights] for site in found], dtype=torch.float64)
        prices = curves.diff().cummax(1).values / sizes
        zeros = cheapest(prices, (sizes * most / _SLICES).expand_as(prices), target.sparsity * float(sizes.sum()))
        return {site: Unstructured(min(most, z / site.weights)) for site, z in zip(found, zeros, strict=True)}


def is_empty(pattern: NM | Unstructured) -> bool:
    return pattern.n == pattern.m if isinstance(pattern, NM) else pattern.sparsity == 0
