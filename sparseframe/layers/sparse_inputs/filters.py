"""The two kinds of filter: masks that were given, and a strategy with its state."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import attrs
import torch
from torch import Tensor

from sparseframe import errors
from sparseframe.errors import PatternError, PluginError, TensorError
from sparseframe.host.patterns import NM, Blocks, Pattern, Unstructured
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import ActivationStrategy
from sparseframe.layers.sparse_inputs.rule import InputRule
from sparseframe.model.input_filters import InputFilter

Features = tuple[tuple[int, ...], ...]


@attrs.define(eq=False, slots=False)
class MaskFilter(InputFilter):
    """Multiplies the input by one mask, or else each of the `features` along `feature_dim` by its own."""

    masks: list[Tensor]
    features: Features | None = None
    feature_dim: int = 0

    def apply(self, x: Tensor) -> Tensor:
        if self.features is None:
            return _masked(x, self.masks[0])
        for feature, mask in zip(self.features, self.masks, strict=True):
            index = feature_index(x, feature, self.feature_dim)
            x = x.index_copy(self.feature_dim, index, _masked(x.index_select(self.feature_dim, index), mask))
        return x

    def channels(self, count: int) -> Tensor | None:
        mask = self.masks[0]
        is_plain = self.features is None and mask.shape[-1:] == (count,) and mask.numel() == count
        return mask.flatten() != 0 if is_plain and ((mask == 0) | (mask == 1)).all() else None


def feature_index(x: Tensor, feature: Sequence[int], dim: int) -> Tensor:
    if not -x.dim() <= dim < x.dim() or not all(-x.shape[dim] <= k < x.shape[dim] for k in feature):
        raise TensorError(f"an input of shape {list(x.shape)} has no features {list(feature)} along axis {dim}")
    return torch.tensor(feature, device=x.device) % x.shape[dim]


def check_mask_shape(mask: Tensor, shape: Sequence[int]) -> None:
    """A mask is repeated to fit the input, and never the other way round."""
    sizes = [1] * (mask.dim() - len(shape)) + list(shape)
    if any(own != 1 and own != size for own, size in zip(mask.shape[::-1], sizes[::-1], strict=False)):
        raise TensorError(
            f"a mask of shape {list(mask.shape)} does not fit an input of shape {list(shape)}; "
            "reduce_fn must remove the axes whose size changes, such as the batch and the sequence"
        )


def _masked(x: Tensor, mask: Tensor) -> Tensor:
    check_mask_shape(mask, x.shape)
    mask = mask.to(x.device).reshape(mask.shape[max(0, mask.dim() - x.dim()) :])
    if mask.dtype == torch.bool:
        return x.where(mask, 0)
    return x.where(mask != 0, 0) * mask.to(x.dtype)  # multiplying alone would turn infinity into NaN


@attrs.frozen(eq=False)
class Strategy:
    """A strategy's `rule`, with the "plugin:name" and the `options` that make it again."""

    name: str
    options: dict[str, Any]
    rule: InputRule

    @classmethod
    def find(cls, name: str, pattern: Pattern, options: Mapping[str, Any] | None) -> "Strategy":
        spec = find_spec(name, pattern)
        full_name = default_registry().full_name(ActivationStrategy, name)
        target = spec.bind(options)
        with blamed(name):
            rule = target()
            if not isinstance(rule, InputRule):
                raise PluginError(f'the target of the strategy "{name}" must return a sparseframe.InputRule')
        return cls(full_name, spec.plain_options(options), rule)

    @property
    def needs_data(self) -> bool:
        return type(self.rule).measure is not InputRule.measure


def find_spec(name: str, pattern: Pattern) -> ActivationStrategy:
    spec = default_registry().get(ActivationStrategy, name)
    if isinstance(pattern, Blocks) or pattern.kind not in spec.patterns:
        raise PatternError(f'the strategy "{name}" takes {" or ".join(spec.patterns)} patterns, not {pattern}')
    return spec


def blamed(strategy: str) -> AbstractContextManager[None]:
    return errors.blamed(f'the strategy "{strategy}"')


@attrs.define(eq=False, slots=False, kw_only=True)
class StrategyFilter(InputFilter):
    """The channels are along `axis`, which counts from the end. Sequences above `max_tokens` pass as they are."""

    strategy: Strategy
    pattern: NM | Unstructured
    state: dict[str, Tensor]
    axis: int = -1
    max_tokens: int | None = None

    def apply(self, x: Tensor) -> Tensor:
        if not self.covers(x):
            return x
        state = {key: tensor.to(x.device) for key, tensor in self.state.items()}
        apply = self.strategy.rule.apply
        if self.axis == -1:
            return apply(x, self.pattern, state)
        return apply(x.movedim(self.axis, -1), self.pattern, state).movedim(-1, self.axis)

    def channels(self, count: int) -> Tensor | None:
        return self.strategy.rule.channels(self.state) if self.axis == -1 and self.max_tokens is None else None

    def sparsity(self, count: int) -> float:
        return 1 - self.pattern.n / self.pattern.m if isinstance(self.pattern, NM) else self.pattern.sparsity

    def threshold(self) -> float | None:
        return self.strategy.rule.threshold(self.state)

    def covers(self, x: Tensor) -> bool:
        return self.max_tokens is None or x.dim() < 2 or x.shape[-2 if self.axis == -1 else -1] <= self.max_tokens

    def check(self, count: int) -> None:
        """Raise `PluginError` unless the rule keeps its promises on a few rows of `count` channels."""
        x = torch.randn(4, count, generator=torch.Generator(), dtype=torch.float32, device="cpu")
        rule = self.strategy.rule
        with blamed(self.strategy.name):
            channels = rule.channels(self.state)
            threshold = rule.threshold(self.state)
            x *= 2 * threshold if threshold and threshold < 1e30 else 1
            found = rule.apply(given := x.clone(), self.pattern, self.state)
            problem = None
            if not isinstance(found, Tensor) or (found.shape, found.dtype) != (x.shape, x.dtype):
                problem = "apply must return a tensor of its input's shape and dtype"
            elif not torch.equal(given, x):
                problem = "apply must not change its input"
            elif channels is not None and (channels.shape != (count,) or not torch.equal(found, x.where(channels, 0))):
                problem = f"channels must be the bool mask of {count} that apply uses"
            elif threshold is not None and not (threshold >= 0 and torch.equal(found, x.where(x.abs() > threshold, 0))):
                problem = "threshold must be the one that apply uses, and at least 0"
        if problem:
            raise PluginError(f'the strategy "{self.strategy.name}": {problem}')
