"""Finds the layers of adapters, such as LoRA's, which are there to be trained and not pruned."""

import re

from torch import nn

_NAME = re.compile(r"(^|\.)(lora_(A|B|a|b|up|down|magnitude_vector)|prompt_encoder)(\.|$)")


def adapter_modules(model: nn.Module) -> set[nn.Module]:
    """All that peft adds around a base layer, and whatever has LoRA's usual names."""
    found = {module for name, module in model.named_modules() if _NAME.search(name)}
    for module in model.modules():
        if hasattr(type(module), "adapter_layer_names") and (base := module._modules.get("base_layer")) is not None:
            found |= set(module.modules()) - set(base.modules())
    return found
