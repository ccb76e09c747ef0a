"""The checks of mask algorithms and checkers."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from sparseframe.host.patterns import NM, Pattern
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import Checker, MaskAlgorithm
from sparseframe.model.axes import Axes
from sparseframe.pruning.masks.algorithms import BoundAlgorithm
from sparseframe.pruning.masks.tensors import create_mask
from sparseframe.testing.cases import PATTERNS, Cases, expect, expect_refusal

_SHAPES = (32, 64), (7, 10), (1, 17), (8, 12, 3, 3)
_SCORES: dict[str, Callable[[tuple[int, ...]], Tensor]] = {
    "random": torch.randn,
    "equal": torch.ones,
    "float64": lambda shape: torch.randn(shape, dtype=torch.float64),
    "bfloat16": lambda shape: torch.randn(shape, dtype=torch.bfloat16),
    "partly infinite": lambda shape: torch.randn(shape).masked_fill(torch.rand(shape) < 0.1, math.inf),
}


def check_mask_algorithm(name: str, *, options: Mapping[str, Any] | None = None) -> None:
    """Check that masks pass their checker on ragged shapes, ties and infinity, are repeatable, and keep high scores.

    :param name: That of a `MaskAlgorithm`.
    :param options: Its options.
    :raises PluginError: At the first broken promise.
    """
    spec = default_registry().get(MaskAlgorithm, name)
    patterns = [pattern for pattern in PATTERNS if pattern.kind in spec.patterns]
    with Cases(spec) as case:
        for pattern, shape, kind in itertools.product(patterns, _SHAPES, _SCORES):
            with case(f"{pattern} and {kind} scores of shape {list(shape)}"):
                algorithm = BoundAlgorithm(name, pattern, options)
                scores = _SCORES[kind](shape)
                given = scores.clone()
                mask = algorithm.mask(given, pattern, Axes(), absolute=False)
                expect(torch.equal(given, scores), "it must not change the scores")
                again = algorithm.mask(given, pattern, Axes(), absolute=False)
                expect(torch.equal(mask, again), "the same scores must give the same mask")
                if (shape, kind) == (_SHAPES[0], "random"):
                    expect(mask.float().mean() >= 0.7 * _density(pattern), "it must keep about what the pattern allows")
                    expect(scores[mask].mean() > -0.25, "it must prefer higher scores")
                    if spec.magnitudes:
                        _check_magnitudes(algorithm, scores, pattern)


def check_checker(name: str, *, options: Mapping[str, Any] | None = None) -> None:
    """Check that a checker finds a violation wherever it lies, and passes the masks of its algorithms.

    :param name: That of a `Checker`.
    :param options: Its options.
    :raises PluginError: At the first broken promise.
    """
    registry = default_registry()
    spec = registry.get(Checker, name)
    target = spec.bind(options)
    names = (spec.name, registry.full_name(Checker, name))
    algorithms = {full: each for full, each in registry.offers(MaskAlgorithm).items() if each.checker in names}

    def violation(kept: Tensor, pattern: Pattern) -> str | None:
        given = kept.clone()
        found = target(given[None] if spec.stacks else given, pattern)
        expect(torch.equal(given, kept), "it must not change its input")
        expect(found is None or (isinstance(found, str) and found), f"it must return None or a sentence, not {found!r}")
        return found  # type: ignore[no-any-return]

    with Cases(spec) as case:
        for pattern, shape in itertools.product(PATTERNS, [(16, 32), (9, 19)]):
            if pattern.kind not in spec.patterns:
                continue
            with case(f"{pattern} and the shape {list(shape)}"):
                expect(not violation(torch.zeros(shape, dtype=torch.bool), pattern), "it must pass a tensor of zeros")
                for about, kept in _violations(shape, pattern).items():
                    expect(violation(kept, pattern), f"it must refuse {about}")
                for full, algorithm in algorithms.items():
                    if pattern.kind in algorithm.patterns and not options:
                        fewer = create_mask(torch.randn(shape), pattern, full) & (torch.rand(shape) < 0.8)
                        expect(not violation(fewer, pattern), f'it must pass a mask of "{full}" with further zeros')


def _check_magnitudes(algorithm: BoundAlgorithm, values: Tensor, pattern: Pattern) -> None:
    signed, plain = (algorithm.mask(each, pattern, Axes(), absolute=True) for each in (values, values.abs()))
    expect(torch.equal(signed, plain), "with absolute=True, signs must make no difference")
    values[-1, -1] = math.nan
    at_nan = functools.partial(algorithm.mask, values, pattern, Axes(), absolute=True)
    expect_refusal(at_nan, "with magnitudes=True, it must raise TensorError at NaN")


def _violations(shape: tuple[int, int], pattern: Pattern) -> dict[str, Tensor]:
    found = {"a dense tensor": torch.ones(shape, dtype=torch.bool)}
    if not isinstance(pattern, NM):
        return found | {"a tensor with half of the zeros": torch.rand(shape) >= pattern.sparsity / 2}
    for place, (row, column) in {"first": (0, 0), "last": [(n // pattern.m - 1) * pattern.m for n in shape]}.items():
        found[f"a tensor whose {place} M x M block is full"] = kept = torch.zeros(shape, dtype=torch.bool)
        kept[row : row + pattern.m, column : column + pattern.m] = True
    return found


def _density(pattern: Pattern) -> float:
    return pattern.n / pattern.m if isinstance(pattern, NM) else 1 - pattern.sparsity
