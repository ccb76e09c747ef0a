"""The check of pruners."""

import copy
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.calibration.statistics import Statistics
from sparseframe.host.patterns import NM, Pattern
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import Pruner
from sparseframe.pruning.weights.prune import prune
from sparseframe.testing.cases import PATTERNS, Cases, expect

_LAYERS: dict[str, Callable[[], tuple[nn.Module, Tensor]]] = {
    "a Linear": lambda: (nn.Linear(64, 32), torch.randn(256, 64)),
    "a ragged Linear": lambda: (nn.Linear(19, 7), torch.randn(64, 19)),
    "a bfloat16 Linear": lambda: (nn.Linear(16, 8).bfloat16(), torch.randn(64, 16).bfloat16()),
    "a grouped convolution": lambda: (nn.Conv2d(16, 8, 3, groups=2), torch.randn(8, 16, 8, 8)),
    "fewer samples than inputs": lambda: (nn.Linear(16, 8), torch.randn(4, 16)),
    "an input that is always zero": lambda: (nn.Linear(16, 8), torch.randn(64, 16) * torch.arange(16).sign()),
    "an output whose weights are zero": lambda: (_without_first_output(nn.Linear(16, 8)), torch.randn(64, 16)),
}


def check_pruner(name: str, *, options: Mapping[str, Any] | None = None) -> None:
    """Check that a pruner takes its mask from `select`, changes no argument, and gives finite, repeatable weights.

    :param name: That of a `Pruner`.
    :param options: Its options.
    :raises PluginError: At the first broken promise.
    """
    spec = default_registry().get(Pruner, name)
    with Cases(spec) as case:
        with case("a direct call"):
            _check_call(
                functools.partial(spec.bind(options), **{"name": "layer"} if spec.takes_name else {}), spec.needs
            )
        for pattern, about in itertools.product(PATTERNS, _LAYERS):
            with case(f"{pattern} and {about}"):
                dense, x = _LAYERS[about]()
                first = copy.deepcopy(dense)
                second = copy.deepcopy(dense)
                for layer in first, second:
                    prune(layer, pattern, name, [x], options=options, distributed=False)
                weights: list[Any] = [first.weight, second.weight]
                expect(weights[0].isfinite().all(), "its weights must be finite")
                expect(torch.equal(*weights), "the same layer and data must give the same weights")
                if (pattern, about) == (NM(2, 4), "a Linear"):
                    # A mask by chance loses half of the output's square, and the worst one 0.8.
                    lost = (first(x) - dense(x)).square().sum() / (dense(x) - dense(0 * x)).square().sum()
                    expect(lost < 0.6, "it must keep the layer's output at least as well as chance does")


def _check_call(target: Callable[..., Any], needs: str | None) -> None:
    def first_two(scores: Tensor, pattern: Pattern) -> Tensor:
        expect(not scores.isnan().any(), "its scores must not hold NaN")
        return (torch.arange(scores.shape[1]) % 4 < 2).expand_as(scores)

    weight = torch.randn(8, 16)
    x = torch.randn(64, 16)
    tensors = [weight, x.square().mean(0)[None], (x.T @ x / len(x))[None]]
    given = [tensor.clone() for tensor in tensors]
    statistics = Statistics(samples=len(x), squares=given[1], hessian=None if needs == "squares" else given[2])
    _, mask = target(given[0], None if needs == "nothing" else statistics, NM(2, 4), first_two)
    expect(all(map(torch.equal, given, tensors)), "it must change neither the weight nor the statistics")
    expect(torch.equal(mask, first_two(weight, NM(2, 4))), "its mask must be the one that select returns")


def _without_first_output(layer: nn.Linear) -> nn.Linear:
    layer.weight.detach()[0] = 0
    return layer
