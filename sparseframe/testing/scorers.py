"""The check of scorers."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from sparseframe.calibration.statistics import Statistics
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import Scorer
from sparseframe.pruning.structure.shrink import shrink
from sparseframe.testing.cases import Cases, expect


def check_scorer(name: str, *, options: Mapping[str, Any] | None = None) -> None:
    """Check that a scorer gives each head or neuron a finite, repeatable score, and a useless one the lowest.

    :param name: That of a `Scorer`.
    :param options: Its options.
    :raises PluginError: At the first broken promise.
    """
    spec = default_registry().get(Scorer, name)
    with Cases(spec) as case:
        for units, size in (40, 1), (5, 8), (2, 3):
            with case(f"{units} units of {size} inputs"):
                weight = torch.randn(12, units, size)
                weight[:, 1] = 0
                x = torch.randn(512, units * size)
                hessian = (x.T @ x / len(x))[None]
                statistics = Statistics(samples=len(x), squares=x.square().mean(0)[None], hessian=hessian)
                first, second = (
                    spec.bind(options)(weight.flatten(1).clone(), copy.deepcopy(statistics), size) for _ in range(2)
                )
                expect(getattr(first, "shape", None) == (units,), f"it must return a tensor of {units} scores")
                expect(first.isfinite().all(), "its scores must be finite")
                expect(torch.equal(first, second), "the same layer and data must give the same scores")
                expect(first.argmin() == 1, "a unit whose weights are all zero must score lowest")
        with case("a whole MLP"):
            model = nn.Sequential(nn.Linear(8, 24), nn.ReLU(), nn.Linear(24, 4))
            shrink(model, 0.5, [torch.randn(256, 8)], method=name, options=options, distributed=False)
