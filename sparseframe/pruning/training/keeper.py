"""The function `keep_masks`."""

import functools
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.utils.hooks import RemovableHandle

from sparseframe.errors import ConfigError, some
from sparseframe.layers.sparse.zeroing import zero_outside
from sparseframe.model import huggingface, layer_masks, sharding
from sparseframe.model.commit import commit
from sparseframe.model.layers import unwrapped
from sparseframe.model.selection import check_model, select
from sparseframe.pruning.masks.models import not_adoptable
from sparseframe.pruning.training import optimizers, ranks, state
from sparseframe.pruning.training.schedule import Gradual, check_schedule, follow, prepare
from sparseframe.pruning.weights.prune import PruneReport

_keepers: weakref.WeakKeyDictionary[optim.Optimizer, dict[str, "MaskKeeper"]] = weakref.WeakKeyDictionary()


def keep_masks(model: nn.Module, optimizer: Any, *, schedule: Gradual | None = None) -> "MaskKeeper":
    """Set a model's weights to zero outside their masks after each step of an optimizer.

    It follows whichever masks the model has at each step, so pruning may come before or after.

    >>> import sparseframe as sf
    >>> model = nn.Linear(16, 8)
    >>> optimizer = optim.AdamW(model.parameters())
    >>> _ = sf.prune(model, "2:4"), keep_masks(model, optimizer)
    >>> model(torch.randn(4, 16)).square().mean().backward()
    >>> optimizer.step()
    >>> sf.calculate_density(model.weight)
    0.5

    :param model: The model. Under DDP or FSDP2, pass the wrapped one, on every rank.
    :param optimizer: A torch optimizer or a transformers Trainer. It stays the same object, and its `state_dict()` now
        carries the masks: to resume, call this before loading that.
    :param schedule: A schedule that prunes while the model trains.
    :returns: A keeper, which counts the `steps` and has the schedule's latest `report`. Its `remove()` ends all this.
    :raises ConfigError: If the optimizer cannot take hooks, or holds none of the model's parameters.
    """
    check_model(model)
    sharding.settle(model)
    keeper = MaskKeeper(model, schedule)
    if huggingface.is_trainer(optimizer):
        _check_overlap(model, optimizer.model.parameters(), "the Trainer's model")
        huggingface.on_optimizer(optimizer, lambda made: keeper._attach(optimizers.with_hooks(made)))
    else:
        found = optimizers.with_hooks(optimizer)
        _check_overlap(model, optimizers.parameters(found[0]), "the optimizer")
        keeper._refresh()
        keeper._attach(found)
    if schedule is not None:
        prepare(schedule, keeper._model)
    return keeper


class MaskKeeper:
    """What `keep_masks` returns. `steps` counts the optimizer's steps, and `report` is the schedule's latest."""

    def __init__(self, model: nn.Module, schedule: Gradual | None) -> None:
        self.steps = 0
        self.report: PruneReport | None = None
        self._wrapped = model
        self._model = unwrapped(model)
        self._schedule = schedule
        self._handles: list[RemovableHandle] = []
        self._seen: list[Tensor] | None = None
        self._parts: dict[int, Tensor] = {}
        self._stepping: int | None = None  # the id of the outermost optimizer that is in its step
        self._removed = self._started = False
        if schedule is not None:
            check_schedule(schedule, self._model)

    def state_dict(self) -> dict[str, Any]:
        """The masks and the count of steps. The optimizer's own `state_dict()` already holds them."""
        return state.pack(self._model, self.steps, self._schedule)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Give the model those masks and no others, and go on from that step. If they do not fit, nothing changes."""
        commit(self._restoring(state_dict))

    def remove(self) -> None:
        """Take the hooks off the optimizer. The masks stay on the model."""
        self._removed = True
        while self._handles:
            self._handles.pop().remove()

    def _attach(self, found: list[optim.Optimizer]) -> None:
        optimizer = found[0]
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
            *(each.register_step_pre_hook(torch.compiler.disable(self._before_step)) for each in found),
            *(each.register_step_post_hook(torch.compiler.disable(self._after_step)) for each in found),
            optimizer.register_state_dict_post_hook(lambda _, saved: saved | {key: self.state_dict()}),
            optimizer.register_load_state_dict_pre_hook(check_state),
            optimizer.register_load_state_dict_post_hook(finish_loading),
        ]

    def _restoring(self, saved: Mapping[str, Any]) -> list[Callable[[], None]]:
        steps, changes = state.unpack(self._model, saved, self._schedule)
        return [*changes, functools.partial(vars(self).update, steps=steps, _started=False)]

    def _before_step(self, optimizer: optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
        self._refresh()
        if not self._started:
            _warn_of_unheld_zeros(self._model)
        self._started = True
        self._stepping = self._stepping or id(optimizer)
        if optimizers.is_elementwise(optimizer):
            return None
        self._mask_gradients(optimizer)
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._with_masked_gradients(optimizer, args[1]), *args[2:]), kwargs
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._with_masked_gradients(optimizer, kwargs["closure"])}
        return None

    def _after_step(self, optimizer: optim.Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        self._refresh()
        for weight, mask in self._held_by(optimizer):
            # A write to a weight that the step left alone would spoil a graph that still needs it.
            if weight.grad is not None or (weight.requires_grad and not optimizers.is_elementwise(optimizer)):
                zero_outside(sharding.local(weight), mask)
        if self._stepping != id(optimizer):  # the hooks run twice if a step calls its parent class's, or another's
            return
        self._stepping = None
        if optimizers.has_stepped(optimizer):
            self.steps += 1
            if self._schedule is not None:
                self.report = follow(self._schedule, self._model, self.steps) or self.report
                self._refresh()

    def _mask_gradients(self, optimizer: optim.Optimizer) -> None:
        for weight, mask in self._held_by(optimizer):
            if weight.grad is not None and weight.grad.layout == torch.strided:
                zero_outside(sharding.local(weight.grad), mask)

    def _with_masked_gradients(self, optimizer: optim.Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        def evaluate() -> Any:
            loss = closure()
            self._mask_gradients(optimizer)
            return loss

        return evaluate

    def _held_by(self, optimizer: optim.Optimizer) -> list[tuple[Tensor, Tensor]]:
        """The optimizer's masked weights, each with this process's part of its mask."""
        return [(p, self._parts[id(p)]) for p in optimizers.parameters(optimizer) if id(p) in self._parts]

    def _refresh(self) -> None:
        """Take up any mask or weight that is new since the last look."""
        sharding.settle(self._wrapped)
        masks = layer_masks.fitting_masks(self._model)
        seen = [tensor for slot, mask in masks.items() for tensor in (slot.weight, mask)]
        if self._seen is None or list(map(id, seen)) != list(map(id, self._seen)):
            ranks.agree(self._wrapped)
            self._parts = {id(slot.weight): sharding.local_part(mask, slot.weight) for slot, mask in masks.items()}
            self._seen = seen


def _warn_of_unheld_zeros(model: nn.Module) -> None:
    bare = [c for c in select(model, None, None) if c.slot.mask is None and not not_adoptable(c)]
    if names := [c.name or "the model" for c in bare if c.slot.weight.requires_grad]:
        message = (
            f"training will fill the zeros of {some(names)}, which have no mask; sparseframe.adopt_masks makes one"
        )
        warnings.warn(message, stacklevel=1)


def _check_overlap(model: nn.Module, trained: Iterable[Tensor], trainer: str) -> None:
    if not set(map(id, trained)) & set(map(id, model.parameters())):
        raise ConfigError(f"{trainer} has none of the model's parameters; make it after loading or sharding the model")
