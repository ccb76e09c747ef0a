"""Lets peft put LoRA adapters on compressed layers, whose classes it does not know."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from sparseframe.errors import ConfigError
from sparseframe.model.patching import wrap


def guard() -> None:
    wrap(getattr(sys.modules.get("peft.tuners.lora.model"), "LoraModel", None), "_create_new_module", _adapted)
    wrap(getattr(sys.modules.get("peft.peft_model"), "PeftModel", None), "__init__", _with_float_tables)
    wrap(getattr(sys.modules.get("peft.tuners.tuners_utils"), "BaseTuner", None), "__init__", _with_float_tables)


def unwrapped(model: Any) -> Any:
    """The base of a model whose adapters have been replaced. transformers may have put those in by itself."""
    if hasattr(model, "unload"):
        return model.unload()
    if vars(model).get("_hf_peft_config_loaded"):
        vars(model).pop("peft_config", None)
        vars(model)["_hf_peft_config_loaded"] = False
    return model


def _with_float_tables(initialize: Callable[..., None], wrapper: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """peft looks for an embedding among the parameters, and may train it."""
    for module in list(model.modules()):
        if hasattr(type(module), "untie"):
            module.untie()
    initialize(wrapper, model, *args, **kwargs)


def _adapted(create: Callable[..., Any], config: Any, adapter_name: str, target: Any, **options: Any) -> Any:
    """peft builds the adapter around a dense copy, which the compressed layer then replaces."""
    if not hasattr(type(target), "_check_seal") or not hasattr(type(target), "to_dense"):
        return create(config, adapter_name, target, **options)
    dense = target.to_dense()
    adapted = create(config, adapter_name, dense, **options)
    if not torch.equal(dense.weight, target._dense_weight()):
        raise ConfigError(
            f"init_lora_weights={config.init_lora_weights!r} changes the base layer's weight, and that is compressed; "
            "add the adapters before compress"
        )
    adapted.base_layer = target
    return adapted
