"""Makes `save_pretrained` and its like write dense weights, or refuse.

They write `state_dict()`, and their loaders give random weights to a layer whose keys they do not know.
"""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.errors import CheckpointError, TensorError, some
from sparseframe.model import embedders, huggingface, structure
from sparseframe.model.patching import wrap

_ADVICE = "use sf.save or import sparseframe.hf to keep the model as it is, or sf.export for plain weights"
_SAVERS = (
    ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained"),
    ("huggingface_hub.hub_mixin", "ModelHubMixin", "save_pretrained"),
    ("diffusers.models.modeling_utils", "ModelMixin", "save_pretrained"),
    ("peft.peft_model", "PeftModel", "save_pretrained"),
    ("sentence_transformers.base.modules.module", "Module", "save_torch_weights"),
)

dense_weights: ContextVar[dict[nn.Module, Tensor] | None] = ContextVar("dense_weights", default=None)
"""While it is set, `state_dict()` gives dense weights. It keeps those that were made, so that tied ones stay tied."""

checkpoint_writers: list[Callable[[Any, Mapping[str, Any]], bool]] = []
"""`sparseframe.hf` adds one. From the model and the call's arguments it writes a checkpoint, or returns False."""

_is_plain: ContextVar[bool] = ContextVar("is_plain", default=False)


@contextmanager
def without_checkpoints() -> Iterator[None]:
    """The libraries write their own files, whatever has been imported."""
    token = _is_plain.set(True)
    try:
        yield
    finally:
        _is_plain.reset(token)


def guard() -> None:
    """Wrap the methods of those libraries that have been imported."""
    for module, kind, method in _SAVERS:
        wrap(_imported(module, kind), method, _save)
    for model_type in embedders.model_types().values():
        wrap(model_type, "save", _save)
    wrap(_imported("accelerate.accelerator", "Accelerator"), "save_model", _accelerate_save)
    wrap(_imported("transformers.modeling_utils", "PreTrainedModel"), "tie_weights", _tie_weights)


def _imported(module: str, kind: str) -> type | None:
    return getattr(sys.modules.get(module), kind, None)


def _accelerate_save(method: Callable[..., Any], accelerator: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Its files for a transformers model are meant for `from_pretrained`."""
    if not huggingface.is_model(getattr(model, "module", model)):
        return method(accelerator, model, *args, **kwargs)
    _refuse_loss(model, "save_model")
    with _writing_dense():
        return method(accelerator, model, *args, **kwargs)


def _save(method: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(model, nn.Module):
        return method(model, *args, **kwargs)
    if huggingface.saves_only_adapters(model):
        packed = [name for name, module in model.named_modules() if _is_packed(module)]
        if packed:
            warnings.warn("only the adapters are saved; keep their compressed base with sf.save", stacklevel=3)
        with _writing_dense() if any("modules_to_save" in name for name in packed) else nullcontext():
            return method(model, *args, **kwargs)
    call = inspect.signature(method).bind(model, *args, **kwargs)
    if checkpoint_writers and not _is_plain.get() and dense_weights.get() is None:
        if any(write(model, call.arguments) for write in checkpoint_writers):
            return None
        if embedders.is_model(model):  # each of its transformers models then writes a checkpoint of its own
            return method(model, *args, **kwargs)
    _refuse_loss(model, method.__name__)
    if call.arguments.get("state_dict") is None and dense_weights.get() is None and structure.recorded(model):
        warnings.warn(f"the model is shrunk, so its library cannot open these files; {_ADVICE}", stacklevel=3)
    if call.arguments.get("state_dict") is not None and any(map(_is_packed, model.modules())):
        call.arguments["state_dict"] = _with_dense_weights(model, call.arguments["state_dict"])
    with _writing_dense():
        return method(*call.args, **call.kwargs)


def _refuse_loss(model: nn.Module, saver: str) -> None:
    """Raise if a layer does something that no dense weight can stand for."""
    for name, module in model.named_modules():
        for part in module, *module._forward_pre_hooks.values():
            if lost := getattr(part, "dense_loses", None):
                raise CheckpointError(
                    f"{saver} would lose the {lost} of {name or 'the model'}; {_ADVICE}. "
                    'A Trainer needs save_strategy="no"'
                )


def _is_packed(module: object) -> bool:
    return hasattr(type(module), "_check_seal")


def _with_dense_weights(model: nn.Module, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    packed = model.state_dict()
    with _writing_dense():
        dense = model.state_dict()
    own = [key for key in packed if key not in dense]
    if not given.keys() & set(own):
        return dict(given)
    if other := [key for key in own if key not in given or not torch.equal(given[key].to(packed[key]), packed[key])]:
        raise CheckpointError(
            f"state_dict differs from the compressed model at {some(other)}; load it first, or {_ADVICE}"
        )
    return {key: tensor for key, tensor in dense.items() if key not in packed} | {
        key: given[key] for key in given.keys() - set(own)
    }


@contextmanager
def _writing_dense() -> Iterator[None]:
    token = dense_weights.set({})
    try:
        yield
    finally:
        dense_weights.reset(token)


def _tie_weights(method: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    """Weights that are both packed stay as they are: they share a table, or were rounded from the same weight."""
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    packed = {key for key in (*ties, *ties.values()) if _is_packed_key(model, key)}
    if not packed:
        return method(model, *args, **kwargs)
    for target, source in ties.items():
        if (target in packed) != (source in packed):
            raise TensorError(
                f"{target} cannot be tied to {source}, since only one of them is compressed or quantized; "
                "tie them beforehand, or exclude that layer"
            )
    model.all_tied_weights_keys = {target: source for target, source in ties.items() if target not in packed}
    try:
        return method(model, recompute_mapping=False)
    finally:
        model.all_tied_weights_keys = ties


def _is_packed_key(model: nn.Module, key: str) -> bool:
    path, _, name = key.rpartition(".")
    layer: Any = model
    for part in filter(None, path.split(".")):
        layer = getattr(layer, part, None)
    return (_is_packed(layer) and name == "weight") or _is_packed(getattr(layer, f"{name}_quantized", None))
