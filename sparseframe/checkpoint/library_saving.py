"""Makes `save_pretrained` and `SentenceTransformer.save` write a checkpoint."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from sparseframe.checkpoint import embedders as embedder_files
from sparseframe.checkpoint.saving import save
from sparseframe.errors import ConfigError
from sparseframe.model import embedders, huggingface, input_filters, layer_masks, savers, structure
from sparseframe.model.packed import PackedModule


def install() -> None:
    savers.checkpoint_writers[:] = [_write]
    savers.guard()


def _write(model: Any, arguments: Mapping[str, Any]) -> bool:
    """False leaves it to the library. A Trainer passes `state_dict`, and can only resume from dense weights."""
    is_whole = huggingface.is_model(model) or (embedders.is_model(model) and not embedder_files.obstacle(model))
    has_adapters = any(map(huggingface.saves_only_adapters, model.modules()))
    if not is_whole or has_adapters or "state_dict" in arguments or not _is_changed(model):
        return False
    if arguments.get("push_to_hub") or arguments.get("variant"):
        raise ConfigError("a sparseframe checkpoint takes no push_to_hub or variant; save it, and upload the folder")
    if arguments.get("is_main_process", True):
        for note in save(model, arguments.get("save_directory") or arguments["path"]).notes:
            warnings.warn(note, stacklevel=4)
    return True


def _is_changed(model: nn.Module) -> bool:
    is_compressed = any(isinstance(module, PackedModule) or input_filters.filters(module) for module in model.modules())
    return is_compressed or bool(layer_masks.masks(model) or structure.recorded(model))
