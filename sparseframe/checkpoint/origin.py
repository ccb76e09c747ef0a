"""Decides, when a Hugging Face model is saved, whether its configuration alone would rebuild that very model."""

import re
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from sparseframe.checkpoint.manifest import TransformersModel
from sparseframe.checkpoint.rebuilding import check_settings
from sparseframe.checkpoint.state import State, dense_shapes, dense_state, key_of
from sparseframe.errors import CheckpointError, ConfigError, TensorError, some
from sparseframe.model import experts, huggingface, layers, parted, pretrained, structure
from sparseframe.model.packed import PackedModule

_TRANSPARENT = "sparseframe", "transformers", "accelerate"  # whose hooks and wrappers come back, or change no result
_NO_EFFECT = re.compile("^_|^num_emb|_features$|_channels$|training|checkpoint|cache|inplace|sparse$|grad|padding_idx")
_ROUNDING = 2**-7  # of a buffer that has been cast to bfloat16


def recorded_origin(model: nn.Module, state: State, staging: Path, notes: list[str]) -> TransformersModel | None:
    """How `load` can rebuild the model from the configuration in `staging`. If it cannot, a note says why."""
    if reason := obstacle(model, state, staging, notes):
        notes.append(f"transformers cannot rebuild this model from its configuration ({reason}): load it with model=.")
        return None
    return TransformersModel(
        architecture=type(model).__name__,
        attention=huggingface.attention(model),
        config=pretrained.config_digest(staging),
        pooler=pretrained.has_pooler(model),
    )


def obstacle(model: nn.Module, state: State, staging: Path, notes: list[str], *, is_export: bool = False) -> str | None:
    """Why the configuration in `staging` builds another model, if it surely does. Doubts go into `notes`."""
    architecture = pretrained.architecture(model)
    if architecture is None:
        return "its class is not one of transformers' own"
    try:
        check_settings(staging / "config.json")
        rebuilt = pretrained.empty_model(staging, architecture, huggingface.attention(model))
        pretrained.with_pooler(rebuilt, is_export or pretrained.has_pooler(model))
        structure.reshape(rebuilt, structure.recorded(model))
        for name, module in list(rebuilt.named_modules()):
            if experts.can_split(module) and key_of(name, "down_proj.0.weight") in state:
                experts.split(module)
        parted.part_like(rebuilt, state)
    except (CheckpointError, ConfigError, TensorError) as error:
        return str(error)
    if dense_shapes(dense_state(rebuilt)) != dense_shapes(state):
        return "its weights have other names or shapes"
    doubts: list[str] = []
    if difference := next(_differences(model, rebuilt, doubts), None):
        return difference
    if doubts:
        notes.append(f"The configuration does not hold {some(doubts)}; if you changed that, do so again after loading.")
    if hooked := [name or "the model" for name, module in model.named_modules() if _has_foreign_hooks(module)]:
        notes.append(f"The folder holds no code, so the hooks of {some(hooked)} are not saved.")
    return None


def _differences(model: nn.Module, rebuilt: nn.Module, doubts: list[str]) -> Iterator[str]:
    """Some models change themselves as they run, as BigBird and Swin do. What may be that goes into `doubts`."""
    if function := huggingface.custom_function(model):
        yield f'it runs "{function}", a function of your own'
    theirs = dict(rebuilt.named_modules(remove_duplicate=False))
    for name, module in model.named_modules(remove_duplicate=False):
        other = theirs.get(name)
        label = name or "the model"
        if isinstance(module, PackedModule) or _computes_nothing(module, other):
            continue
        if other is None or not _is_same_kind(module, other):
            if type(module).__module__ == type(other).__module__ and ".modeling_" in type(module).__module__:
                doubts.append(f"the class of {label}")
            else:
                yield f"{label} has been replaced by {type(module).__name__}"
        elif "forward" in vars(module) and not _is_transparent(module.forward) and "_hf_hook" not in vars(module):
            yield f"{label} has a forward of its own"
        elif not _adapts_to_inputs(module):
            yield from (f"{label}.{key} has been changed" for key in _changed_settings(module, other))
            if type(module).__module__.startswith("torch.nn."):
                yield from (f"{label}.{key} has been changed" for key in _changed_integers(module, other))
            else:
                doubts += [f"{label}.{key}" for key in _changed_integers(module, other)]


def _computes_nothing(*modules: nn.Module | None) -> bool:
    """In eval mode. Some models also add their loss as a module when they are first given labels."""
    idle = {"torch.nn.modules.dropout", "torch.nn.modules.loss"}
    others = [module for module in modules if module is not None and not isinstance(module, nn.Identity)]
    return all(idle & {kind.__module__ for kind in type(module).__mro__} for module in others)


def _is_same_kind(module: nn.Module, other: nn.Module) -> bool:
    holds_packed = any(isinstance(child, PackedModule) for child in module.children())  # a rewrite may swap its class
    is_linear = layers.is_plain_linear(module) and layers.is_plain_linear(other)
    is_same_class = type_before_parametrizations(module) is type_before_parametrizations(other)
    return is_same_class or is_linear or (holds_packed and isinstance(module, type(other)))


def _adapts_to_inputs(module: nn.Module) -> bool:
    return any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope"))


def _changed_settings(module: nn.Module, other: nn.Module) -> Iterator[str]:
    """Its floats, such as a norm's epsilon, its functions, and the buffers that a constructor computes."""
    for key, value in vars(module).items():
        expected = vars(other).get(key)
        if isinstance(value, int | float) and isinstance(expected, float) and value != expected and "drop" not in key:
            yield key
        is_function = isinstance(value, types.FunctionType | types.BuiltinFunctionType)
        if is_function and callable(expected) and value.__name__ != getattr(expected, "__name__", None):
            yield key
    for key in module._non_persistent_buffers_set:
        if _differ(module._buffers.get(key), other._buffers.get(key)):
            yield key


def _changed_integers(module: nn.Module, other: nn.Module) -> Iterator[str]:
    """Its switches and sizes, such as a stride."""
    for key, value in vars(module).items():
        ours, theirs = (each if isinstance(each, tuple | list) else [each] for each in (value, vars(other).get(key)))
        are_integers = all(isinstance(part, int) for part in (*ours, *theirs))
        if are_integers and len({*ours, *theirs}) > 1 and list(ours) != list(theirs) and not _NO_EFFECT.search(key):
            yield key


def _differ(ours: Tensor | None, theirs: Tensor | None) -> bool:
    if ours is None or theirs is None or ours.shape != theirs.shape or ours.is_meta or theirs.is_meta:
        return False  # a cache that grows
    expected = theirs.to(ours.dtype).double()
    return not torch.allclose(ours.cpu().double(), expected, rtol=_ROUNDING, atol=1e-6, equal_nan=True)


def _has_foreign_hooks(module: nn.Module) -> bool:
    return not all(map(_is_transparent, (*module._forward_pre_hooks.values(), *module._forward_hooks.values())))


def _is_transparent(function: Any) -> bool:
    function = getattr(function, "func", function)
    return str(getattr(function, "__module__", "")).partition(".")[0] in _TRANSPARENT
