"""The verb `keep_masks`."""

import functools
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.utils.hooks import RemovableHandle

from sparseframe import huggingface, layer_masks, sharding
from sparseframe.errors import ConfigError, some
from sparseframe.layer_masks import Slot
from sparseframe.reports import PruneReport
from sparseframe.training import ranks, state
from sparseframe.training.schedule import Gradual, check_schedule, follow
from sparseframe.training.zeroing import zero_outside
from sparseframe.verbs.commit import commit
from sparseframe.verbs.selection import check_model, select
from sparseframe.verbs.upkeep import not_adoptable

# These update each weight from its own gradient alone, so gradients at masked places do no harm and can stay.
_ELEMENTWISE = {
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
}

_keepers: weakref.WeakKeyDictionary[optim.Optimizer, dict[str, "MaskKeeper"]] = weakref.WeakKeyDictionary()


def keep_masks(model: nn.Module, optimizer: Any, *, schedule: Gradual | None = None) -> "MaskKeeper":
    """Set the model's weights to zero outside their masks after each step of a torch optimizer or transformers Trainer.

    It follows whichever masks the model has at each step, so pruning may come before or after. The optimizer stays the
    same object, and its `state_dict()` carries the masks: to resume, call this before loading that. `schedule` prunes
    while the model trains. Under DDP or FSDP2, pass the wrapped model, on every rank.

    >>> import sparseframe as sf
    >>> model = nn.Linear(16, 8)
    >>> optimizer = optim.AdamW(model.parameters())
    >>> _ = sf.prune(model, "2:4"), keep_masks(model, optimizer)
    >>> model(torch.randn(4, 16)).square().mean().backward()
    >>> optimizer.step()
    >>> sf.calculate_density(model.weight)
    0.5
    """
    check_model(model)
    sharding.settle(model)
    keeper = MaskKeeper(model, schedule)
    if huggingface.is_trainer(optimizer):
        _check_overlap(model, list(optimizer.model.parameters()), "the Trainer's model")
        huggingface.on_optimizer(optimizer, lambda made: keeper._attach(_innermost(made)))
    else:
        optimizer = _innermost(optimizer)
        _check_overlap(model, [p for group in optimizer.param_groups for p in group["params"]], "the optimizer")
        keeper._refresh()
        keeper._attach(optimizer)
    return keeper


class MaskKeeper:
    """What `keep_masks` returns. `steps` counts the optimizer's steps, and `report` is the schedule's latest."""

    def __init__(self, model: nn.Module, schedule: Gradual | None) -> None:
        self.steps = 0
        self.report: PruneReport | None = None
        self._wrapped, self._model, self._schedule = model, _unwrapped(model), schedule
        self._handles: list[RemovableHandle] = []
        self._seen: list[Tensor] | None = None
        self._parts: dict[Slot, Tensor] = {}
        self._stepping = self._removed = self._started = False
        if schedule is not None:
            check_schedule(schedule, self._model)

    def state_dict(self) -> dict[str, Any]:
        """The masks and the count of steps. The optimizer's own `state_dict()` already holds them."""
        return state.pack(self._model, self.steps)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Give the model those masks, and continue from that step. If they do not fit, nothing changes."""
        commit(self._restoring(state_dict))

    def remove(self) -> None:
        """Take the hooks off the optimizer. The masks stay on the model."""
        self._removed = True
        while self._handles:
            self._handles.pop().remove()

    def _attach(self, optimizer: optim.Optimizer) -> None:
        keepers = _keepers.setdefault(optimizer, {})  # one for each model, by its key in the optimizer's state
        if self._removed or self in keepers.values():
            return
        key = next((k for k, other in keepers.items() if other._model is self._model), f"sparseframe.{len(keepers)}")
        if key in keepers:
            keepers[key].remove()
        keepers[key] = self
        pending: list[Callable[[], None]] = []

        def check_state(_: optim.Optimizer, saved: dict[str, Any]) -> None:
            pending[:] = self._restoring(saved[key]) if key in saved else []

        def finish_loading(_: optim.Optimizer) -> None:
            commit(pending)
            pending.clear()

        self._handles += [
            optimizer.register_step_pre_hook(torch.compiler.disable(self._before_step)),
            optimizer.register_step_post_hook(torch.compiler.disable(self._after_step)),
            optimizer.register_state_dict_post_hook(lambda _, saved: saved | {key: self.state_dict()}),
            optimizer.register_load_state_dict_pre_hook(check_state),
            optimizer.register_load_state_dict_post_hook(finish_loading),
        ]

    def _restoring(self, saved: Mapping[str, Any]) -> list[Callable[[], None]]:
        steps, changes = state.unpack(self._model, saved)
        return [*changes, functools.partial(setattr, self, "steps", steps)]

    def _before_step(self, optimizer: optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
        self._refresh()
        if not self._started:
            _warn_of_unheld_zeros(self._model)
        self._started = self._stepping = True
        if type(optimizer) in _ELEMENTWISE:
            return None
        self._zero(lambda weight: weight.grad)
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._with_masked_gradients(args[1]), *args[2:]), kwargs
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._with_masked_gradients(kwargs["closure"])}
        return None

    def _after_step(self, optimizer: optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        self._refresh()
        self._zero(lambda weight: weight)
        # The hooks run twice if a subclass calls its parent's step, and a fused optimizer is called to skip a step.
        is_step, self._stepping = self._stepping and not getattr(optimizer, "found_inf", False), False
        self.steps += is_step
        if is_step and self._schedule is not None:
            self.report = follow(self._schedule, self._model, self.steps) or self.report
            self._refresh()

    def _with_masked_gradients(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def evaluate() -> Any:
            loss = closure()
            self._zero(lambda weight: weight.grad)
            return loss

        return evaluate

    def _refresh(self) -> None:
        """Take up any mask or weight that is new since the last look."""
        sharding.settle(self._wrapped)
        masks = layer_masks.fitting_masks(self._model)
        seen = [tensor for slot, mask in masks.items() for tensor in (slot.weight, mask)]
        if self._seen is None or list(map(id, seen)) != list(map(id, self._seen)):
            ranks.agree(self._wrapped)
            self._seen, self._parts = seen, {s: sharding.local_part(mask, s.weight) for s, mask in masks.items()}

    def _zero(self, pick: Callable[[Tensor], Tensor | None]) -> None:
        for slot, mask in self._parts.items():
            tensor = pick(slot.weight) if slot.weight.requires_grad else None
            if tensor is not None and tensor.layout == torch.strided:
                zero_outside(sharding.local(tensor), mask)


def _warn_of_unheld_zeros(model: nn.Module) -> None:
    bare = [c for c in select(model, None, None) if c.slot.mask is None and not not_adoptable(c)]
    if names := [c.name or "the model" for c in bare if c.slot.weight.requires_grad]:
        message = (
            f"training will fill the zeros of {some(names)}, which have no mask; sparseframe.adopt_masks makes one"
        )
        warnings.warn(message, stacklevel=1)


def _check_overlap(model: nn.Module, trained: list[Tensor], trainer: str) -> None:
    if not set(map(id, trained)) & set(map(id, model.parameters())):
        raise ConfigError(f"{trainer} has none of the model's parameters; make it after loading or sharding the model")


def _innermost(optimizer: Any) -> optim.Optimizer:
    """The optimizer itself, out of wrappers such as Accelerate's."""
    while isinstance(getattr(optimizer, "optimizer", None), optim.Optimizer) and "state" not in vars(optimizer):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, optim.Optimizer):
        raise ConfigError(f"expected a torch optimizer or a transformers Trainer, not {type(optimizer).__name__}")
    return optimizer


def _unwrapped(model: nn.Module) -> nn.Module:
    """The model without DDP or torch.compile around it, so that names are the same with and without them."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _unwrapped(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else _unwrapped(inner)
