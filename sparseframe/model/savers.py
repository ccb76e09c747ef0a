"""Makes `save_pretrained` and its like write dense weights, or refuse.

They write `state_dict()`, and their loaders give random weights to a layer whose keys they do not know.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.errors import CheckpointError, TensorError, some
from sparseframe.model import embedders
from sparseframe.model.patching import wrap

_ADVICE = "use sf.save to keep the model as it is, or sf.export for plain weights"
_SAVERS = {
    "transformers.modeling_utils": "PreTrainedModel",
    "huggingface_hub.hub_mixin": "ModelHubMixin",
    "diffusers.models.modeling_utils": "ModelMixin",
}

dense_weights: ContextVar[dict[nn.Module, Tensor] | None] = ContextVar("dense_weights", default=None)
"""While it is set, `state_dict()` gives dense weights. It keeps those that were made, so that tied ones stay tied."""


def guard() -> None:
    """Wrap the methods of those libraries that have been imported."""
    kinds = [getattr(sys.modules.get(module), name, None) for module, name in _SAVERS.items()]
    for kind in kinds:
        wrap(kind, "save_pretrained", _save)
    for kind in embedders.model_types():
        wrap(kind, "save", _save)
    wrap(kinds[0], "tie_weights", _tie_weights)


def _save(method: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(model, nn.Module) or getattr(model, "_hf_peft_config_loaded", False):  # it saves only adapters
        return method(model, *args, **kwargs)
    for name, module in model.named_modules():
        if reason := _lost(module):
            raise CheckpointError(f"{method.__name__} would lose the {reason} of {name or 'the model'}; {_ADVICE}")
    call = inspect.signature(method).bind(model, *args, **kwargs)
    if call.arguments.get("state_dict") is not None and any(map(_is_packed, model.modules())):
        call.arguments["state_dict"] = _with_dense_weights(model, call.arguments["state_dict"])
    with _writing_dense():
        return method(*call.args, **call.kwargs)


def _lost(module: nn.Module) -> str | None:
    """What the module does that no dense weight can stand for."""
    parts = module, *module._forward_pre_hooks.values()
    return next(filter(None, (getattr(part, "_beyond_weights", None) for part in parts)), None)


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
