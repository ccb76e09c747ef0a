"""Decides, before any work, which layers `compress` can replace, or why not."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from torch import nn

from sparseframe.errors import ConfigError
from sparseframe.layers.convolution.layer import is_convolution, is_plain_convolution
from sparseframe.layers.linear import CompressedLinear
from sparseframe.layers.low_precision.linear import LowPrecisionLinear
from sparseframe.layers.removed import RemovedLinear
from sparseframe.model import input_filters, layer_masks, layers, sharding
from sparseframe.model.compressed import CompressedLayer
from sparseframe.model.experts import one_by_one
from sparseframe.model.parted import Parted, in_parts
from sparseframe.model.selection import (
    Candidate,
    Globs,
    check_model,
    is_pruned,
    select,
    skipped_by_default,
    weight_problem,
)

Goal = Literal["sparse", "kernels", "low_precision", "format"]
"""What `compress` was asked for. "kernels" is "sparse", and also chooses the kernels of low-precision layers anew."""

Plan = dict[Candidate, str | None]

_REPLACED: dict[Goal, Any] = {
    "kernels": LowPrecisionLinear,
    "low_precision": CompressedLayer,
    "format": CompressedLayer,
}


@contextmanager
def as_layers(model: nn.Module) -> Iterator[None]:
    """Experts, and the weights of attention and recurrent modules, are linear layers within. Replaced ones stay so."""
    check_model(model)
    tied = {slot.module for slots in layer_masks.sharers(model).values() if len(set(slots)) > 1 for slot in slots}
    with one_by_one(model), in_parts(model, tied):
        yield


def plan_layers(model: nn.Module, include: Globs, exclude: Globs, goal: Goal) -> Plan:
    """The layers for the report, each with the reason if it cannot be replaced. Raises `ConfigError` if none could."""
    candidates = [c for c in select(model, include, exclude) if not isinstance(c.module, RemovedLinear)]
    again = _REPLACED.get(goal, ())

    def is_wanted(candidate: Candidate) -> bool:
        is_weight = candidate.orientation is not None and candidate.slot.name == "weight"
        return is_weight and (
            goal == "format" or layers.is_linear(candidate.module) or is_convolution(candidate.module)
        )

    if isinstance(model, again) or any(c.module is model and is_wanted(c) for c in candidates):
        raise ConfigError(
            "a lone layer cannot be replaced in place: use SparseLinear.from_dense, or wrap it in a module"
        )
    if not any(is_wanted(c) or isinstance(c.module, CompressedLayer) for c in candidates if not c.left_out):
        raise ConfigError("there is no layer to compress: the selection holds no linear layer, Conv1d or Conv2d")
    obstacles = _obstacles(model, goal == "low_precision")
    special = skipped_by_default(model) if goal == "format" else {}
    plan: Plan = {}
    for candidate in candidates:
        layer = candidate.module
        if layer in special and not candidate.asked_for and is_wanted(candidate):
            plan[candidate] = candidate.left_out or f"{special[layer]}; name it in include to compress it"
        elif is_wanted(candidate) or isinstance(layer, again) or (goal == "sparse" and _is_filtered_since(layer)):
            plan[candidate] = candidate.left_out or _reason(candidate, obstacles, goal)
        elif candidate.orientation is not None and candidate.slot.mask is not None:
            plan[candidate] = candidate.left_out or f"there is no compressed {type(layer).__name__} of this kind"
    return plan


def _is_filtered_since(layer: nn.Module) -> bool:
    """Whether its inputs have been sparsified since it got a kernel that does not skip them."""
    is_dense = isinstance(layer, LowPrecisionLinear) and layer.precision.is_integer and not layer.is_pruned
    return is_dense and layer.layout != "columns" and bool(input_filters.filters(layer))


def _obstacles(model: nn.Module, is_low_precision: bool) -> dict[nn.Module, str]:
    """The layers whose place in the model rules out a swap. A low-precision head may be tied to embeddings."""
    obstacles = dict[nn.Module, str]()
    for slots in layer_masks.sharers(model).values():
        for slot in slots:
            others = [other for other in slots if other != slot and slot.name == "weight"]
            if others and not (is_low_precision and all(isinstance(other.module, nn.Embedding) for other in others)):
                obstacles[slot.module] = f"its weight is tied to {others[0].label}"
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention) and not isinstance(module, Parted):
            obstacles[module.out_proj] = "MultiheadAttention reads its weight directly"
    return obstacles


def _reason(candidate: Candidate, obstacles: dict[nn.Module, str], goal: Goal) -> str | None:
    layer = candidate.module
    hooked = "it has hooks, which a new layer would lose" if input_filters.has_other_hooks(layer) else None
    if isinstance(layer, CompressedLayer):
        is_built_in = isinstance(layer, CompressedLinear) or is_convolution(layer)
        return hooked if is_built_in and goal != "format" else "already compressed"
    if problem := weight_problem(candidate.slot):
        return problem
    weight = candidate.slot.weight
    if sharding.is_sharded(weight):
        return "its weight is sharded over several processes"
    if goal in ("sparse", "kernels"):
        if not input_filters.filters(layer) and not is_pruned(weight):
            return "not pruned" if candidate.slot.mask is None else "its zeros have been filled in, or are too few"
        if weight.requires_grad and candidate.slot.mask is None and not weight.any():
            return "it is all zeros, and a sparse layer could never learn"
    if layer in obstacles:
        return obstacles[layer]
    is_plain = layers.is_plain_linear(layer) or is_plain_convolution(layer)
    if "forward" in vars(layer) or ((layers.is_linear(layer) or is_convolution(layer)) and not is_plain):
        return f"{type(layer).__name__} has a forward of its own"
    extra = sorted(set(layer.state_dict()) - {"weight", "bias"})
    return hooked or (f"it holds {extra[0]}, which a new layer would lose" if extra else None)
