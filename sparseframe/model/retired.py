"""Catches an optimizer that still holds parameters which a model has replaced."""

import functools
import warnings
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from sparseframe.errors import ConfigError

_retired = WeakIdKeyDictionary()


@attrs.frozen
class _Retired:
    name: str
    cause: str
    is_frozen: bool
    successors: frozenset[int]  # the ids of the model's new parameters


def retire(parameters: Sequence[tuple[str, nn.Parameter]], model: nn.Module, cause: str, *, frozen: bool) -> None:
    """Note those of the named `parameters` that `model` has lost. `frozen` says that their successors do not train."""
    kept = set(map(id, model.parameters()))
    successors = frozenset(kept - {id(parameter) for _, parameter in parameters})
    for name, parameter in parameters:
        is_real = not nn.parameter.is_lazy(parameter) and not parameter.is_inference()
        if is_real and parameter.requires_grad and parameter.is_leaf and id(parameter) not in kept:
            _watch_optimizers()
            _retired[parameter] = _Retired(name, cause, frozen, successors)
            parameter.register_post_accumulate_grad_hook(_reinstate)  # another model still trains it


def _reinstate(parameter: Tensor) -> None:
    _retired.pop(parameter, None)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_check)


def _check(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling() or not _retired:
        return
    held = {id(parameter): parameter for group in optimizer.param_groups for parameter in group["params"]}
    stale = [
        parameter
        for parameter in held.values()
        if parameter in _retired and parameter.requires_grad and held.keys().isdisjoint(_retired[parameter].successors)
    ]
    if lost := next((_retired[parameter] for parameter in stale if not _retired[parameter].is_frozen), None):
        raise ConfigError(
            f"the optimizer was made before {lost.cause}, which replaced {lost.name}, so it would not train that; "
            "make a new one from model.parameters()"
        )
    if stale:
        first = _retired[stale[0]]
        message = f"the optimizer was made before {first.cause}, which froze {first.name}: it trains only the rest"
        warnings.warn(message, stacklevel=3)
    for parameter in stale:
        _reinstate(parameter)
