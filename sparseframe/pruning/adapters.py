"""The function `merge_adapters`."""

import copy
from collections.abc import Iterable
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor, nn

from sparseframe.calibration.blocks import plainly
from sparseframe.calibration.data import prepare
from sparseframe.calibration.statistics import Statistics
from sparseframe.calibration.sweep import Sweep
from sparseframe.errors import ConfigError, describe
from sparseframe.host.text import counted
from sparseframe.layers.fused.fusing import unfuse
from sparseframe.model import adapters, layer_masks, layer_types, layers
from sparseframe.model.compressed import CompressedLayer
from sparseframe.model.fast_matmul import matmul
from sparseframe.model.layer_masks import Slot
from sparseframe.model.process_group import ProcessGroup
from sparseframe.model.reports import LayerReport, Progress, Report, no_progress, note_lines, tracked
from sparseframe.model.retired import retire
from sparseframe.model.selection import check_model

_DAMPING = 0.01
_ITERATIONS = 50


@attrs.frozen(kw_only=True, repr=False)
class MergeReport(Report):
    """`model` has no adapters. A layer's `error` is the part of its adapter's effect that the mask has cost.

    That is measured in its outputs if it was fitted to data, and else in its weights.
    """

    kind: ClassVar[str] = "merge_adapters"
    model: Any = attrs.field(repr=False, eq=False, metadata={"data": False})
    layers: tuple[LayerReport, ...]

    def __str__(self) -> str:
        errors = [layer.error for layer in self.layers if layer.error is not None]
        cost = f" The masks cost {sum(errors) / len(errors):.0%} of an adapter's effect, on average." if errors else ""
        return "\n".join(
            [f"Merged the adapters of {counted(len(self.layers), 'layer')}.{cost}", *note_lines(self.layers)]
        )


def merge_adapters(
    model: nn.Module, data: Iterable[Any] | None = None, *, progress: Progress | None = None
) -> MergeReport:
    """Merge peft's active adapters into their layers, in place, and keep every pruned weight at zero.

    A compressed layer with an adapter becomes a dense one with a mask, so call `compress` again afterwards. On any
    error the model is as it was.

    :param model: A model with LoRA or DoRA adapters.
    :param data: Batches of inputs. With them, the kept weights of linear layers make up for the part of an adapter that
        falls on pruned ones.
    :param progress: A callback `progress(stage, done, total)`.
    :returns: A report whose `model` is the result, without peft's wrapper, and which has each of the `layers`.
    :raises ConfigError: If the model has no adapters, one cannot be merged, or the data is wrong.
    """
    check_model(model)
    progress = progress or no_progress
    adapted = _outermost_adapters(model)
    if not adapted:
        raise ConfigError("the model has no adapters of peft's that can be merged")
    sharers = layer_masks.sharers(model)
    merged = {}
    before: dict[Slot, Tensor] = {}
    errors: dict[str, list[tuple[float, bool]]] = {name: [] for name in adapted}
    with plainly(model):
        for name in tracked(adapted, "merge", progress):
            merged[name] = _merged(name, adapted[name], sharers, before)
        for done, (slot, statistics) in enumerate(_statistics(model, merged, data), 1):
            errors[slot.path].append((_mask(slot, before[slot], statistics), statistics is not None))
            progress("mask", done, len(before))

    parameters = list(model.named_parameters())
    reports = tuple(_report(name, adapted[name], errors[name]) for name in merged)
    unfuse(model)
    layers.replace(model, {adapted[name]: layer.train(adapted[name].training) for name, layer in merged.items()})
    result = adapters.unwrapped(model)
    retire(parameters, result, "merge_adapters", frozen=True)
    return MergeReport(model=result, layers=reports)


def _outermost_adapters(model: nn.Module) -> dict[str, nn.Module]:
    found = {name: m for name, m in model.named_modules() if "base_layer" in m._modules and hasattr(m, "merge")}
    inner = {part for module in found.values() for part in module.modules() if part is not module}
    return {name: module for name, module in found.items() if module not in inner}


def _merged(name: str, adapted: Any, sharers: dict[int, list[Slot]], before: dict[Slot, Tensor]) -> nn.Module:
    """A new dense module, with its masks not yet applied. `before` gets the old values of the weights that have one."""
    base = adapted.get_base_layer()
    if getattr(adapted, "merged", False):
        raise ConfigError(f"{name}: its adapter is merged already; call unmerge_adapter first")
    if any(len(sharers.get(id(parameter), ())) > 1 for parameter in base.parameters()):
        raise ConfigError(f"{name}: its weight is tied to another layer, which its adapter does not change")
    known = {id(module.config): module.config for module in adapted.modules() if "config" in vars(module)}
    if isinstance(base, CompressedLayer):
        known[id(base)] = dense = base.to_dense()
        Slot(dense, "weight").set_mask(dense.get_parameter("weight") != 0 if base.is_pruned else None)
    trial = copy.deepcopy(adapted, known)
    before |= {slot: getattr(slot.module, slot.name).detach().clone() for slot in layer_masks.masks(trial)}
    try:
        if hasattr(trial, "unload_and_optionally_merge_module"):
            return trial.unload_and_optionally_merge_module(merge=True, safe_merge=True, adapter_names=None)  # type: ignore[no-any-return]
        trial.merge(safe_merge=True)
    except Exception as error:
        raise ConfigError(f"{name}: peft cannot merge its adapter: {describe(error)}") from error
    return trial.get_base_layer()  # type: ignore[no-any-return]


def _statistics(
    model: nn.Module, merged: dict[str, nn.Module], data: Iterable[Any] | None
) -> Iterable[tuple[Slot, Statistics | None]]:
    """For each masked weight, with its adapter's name as the path. Only a linear layer that data reaches has any."""
    slots = [attrs.evolve(slot, path=name) for name, module in merged.items() for slot in layer_masks.masks(module)]
    linear = {
        slot: layer_types.weights_of(slot.module)["weight"].axes(slot.weight)
        for slot in slots
        if data is not None and slot.module is merged[slot.path] and layers.is_linear(slot.module)
    }
    yield from ((slot, None) for slot in slots if slot not in linear)
    if linear:
        trial = layers.shallow_copy(model)
        layers.replace(trial, {trial.get_submodule(name): module for name, module in merged.items()})
        for block in Sweep(trial, prepare(trial, data, ProcessGroup()), linear, hessian=True, in_turn=True):
            yield from block.items()


def _mask(slot: Slot, before: Tensor, statistics: Statistics | None) -> float:
    """Apply the weight's mask, and return its error."""
    assert slot.mask is not None
    if statistics is None or statistics.hessian is None:
        lost = slot.weight.where(~slot.mask, 0).float().norm() / (slot.weight - before).float().norm()
        slot.weight.masked_fill_(~slot.mask, 0)
        return float(lost.nan_to_num(0))
    layer = slot.module
    hessian = statistics.hessian[0].float()
    target, old, mask = (layers.oriented(layer, each) for each in (slot.weight.float(), before.float(), slot.mask))
    fitted = _nearest(target, mask, hessian)
    lost, effect = (torch.linalg.vecdot(matmul(each, hessian), each).sum() for each in (target - fitted, target - old))
    slot.weight.copy_(layers.oriented(layer, fitted))
    return float((lost / effect).nan_to_num(0).clamp(min=0).sqrt())


def _nearest(target: Tensor, mask: Tensor, hessian: Tensor) -> Tensor:
    """The masked matrix whose outputs come nearest to the target's: conjugate gradients, for all rows at once."""
    squares = hessian.diagonal()
    damped = hessian + torch.diag(_DAMPING * (squares + squares.median()) + 1e-30)
    scales = mask / damped.diagonal()
    weight = target.where(mask, 0)
    residual = matmul(target - weight, damped)
    direction = residual * scales
    size = torch.linalg.vecdot(residual, direction)[:, None]
    for _ in range(_ITERATIONS):
        change = matmul(direction, damped)
        step = (size / torch.linalg.vecdot(direction, change)[:, None]).nan_to_num(0, 0, 0)
        weight += step * direction
        residual -= step * change
        earlier, size = size, torch.linalg.vecdot(residual, residual * scales)[:, None]
        direction = residual * scales + (size / earlier).nan_to_num(0, 0, 0) * direction
    return weight


def _report(name: str, adapted: Any, errors: list[tuple[float, bool]]) -> LayerReport:
    """`errors` has that of each of its masked weights, and whether it was fitted."""
    notes = {
        "it is no longer compressed": isinstance(adapted.get_base_layer(), CompressedLayer),
        "it was not fitted to data": not all(is_fitted for _, is_fitted in errors),
    }
    note = "; ".join(text for text, applies in notes.items() if applies)
    return LayerReport(name=name, action="merged", note=note or None, error=max(errors, default=[None])[0])
