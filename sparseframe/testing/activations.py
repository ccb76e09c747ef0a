"""The check of activation strategies."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.compression.compress import compress
from sparseframe.host.patterns import NM, Unstructured
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import ActivationStrategy
from sparseframe.model import input_filters
from sparseframe.pruning.activations.sparsify import sparsify_activations
from sparseframe.pruning.masks.tensors import check_sparsity
from sparseframe.testing.cases import Cases, expect, expect_close, reloaded

_PATTERNS: tuple[NM | Unstructured, ...] = Unstructured(0.3), Unstructured(0.7), NM(2, 4)


def check_activation_sparsifier(name: str, *, options: Mapping[str, Any] | None = None) -> None:
    """Check that a strategy only makes zeros, about as many as asked, and survives compiling, `compress` and saving.

    :param name: That of an `ActivationStrategy`.
    :param options: Its options.
    :raises PluginError: At the first broken promise.
    """
    spec = default_registry().get(ActivationStrategy, name)
    with Cases(spec) as case, torch.no_grad():
        for pattern, channels in itertools.product(_PATTERNS, (64, 50)):
            if pattern.kind in spec.patterns:
                with case(f"{pattern} and {channels} channels"):
                    _check_model(name, pattern, channels, options)


def _check_model(name: str, pattern: NM | Unstructured, channels: int, options: Mapping[str, Any] | None) -> None:
    def build() -> nn.Module:
        return nn.Sequential(nn.Linear(channels, 8))

    def draw(*shape: int) -> Tensor:
        return torch.randn(*shape, channels) * torch.linspace(0.5, 2, channels)

    model: Any = build()
    sparsify_activations(model, pattern, name, draw(4, 128).unbind(), options=options, distributed=False)
    fitted: Any = input_filters.filters(model[0])[0]
    rule = fitted.strategy.rule
    sparse = fitted.apply(x := draw(256))
    if isinstance(pattern, NM):
        expect(check_sparsity(sparse, pattern), "each token must have the pattern")
    sparsity = (sparse == 0).float().mean()
    wanted = getattr(pattern, "sparsity", 0.5)
    expect(
        abs(sparsity - wanted) < 0.1,
        f"it must make about {wanted:.0%} zeros on such data, not {sparsity:.0%}",
    )

    for given in x, draw(), draw(2, 3), draw(0), draw(5).bfloat16(), 0 * draw(2):
        found = fitted.apply(given)
        about = f"{given.dtype} {list(given.shape)}"
        expect((found.shape, found.dtype) == (given.shape, given.dtype), f"apply must keep the form of {about}")
        expect(((found == given) | (found == 0)).all(), f"apply must only make zeros, also in {about}")
    spoilt = fitted.apply(x.index_fill(0, torch.tensor(0), math.nan))
    expect(torch.equal(spoilt[1:], sparse[1:]), "NaN in one token must not change the others")

    halves = [rule.measure(half.clone()) for half in x.chunk(2)]
    for key, whole in rule.measure(x.clone()).items():
        expect_close(halves[0][key] + halves[1][key], whole, f'the measure "{key}" must add up over batches')

    y = model(x[:3])
    graph = torch.export.export(model, (x[:3],), strict=True).module()  # as fullgraph, and it fills no cache
    expect_close(graph(x[:3]), y, "its graph must compute the same")
    expect_close(reloaded(model, build)(x[:3]), y, "a saved model must load as it was")
    compress(model)
    expect_close(model(x[:3]), y, "a compressed model must compute the same")
