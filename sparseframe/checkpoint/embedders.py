"""Describes a model of sentence-transformers in a checkpoint, in that library's own files, for rebuilding it."""

from pathlib import Path
from typing import Any

from torch import nn

from sparseframe.checkpoint.manifest import Embedder
from sparseframe.checkpoint.state import dense_state, ties
from sparseframe.errors import CheckpointError, describe
from sparseframe.model import embedders, huggingface, input_filters, layers, pretrained, savers
from sparseframe.model.compressed import densified


class _Absent(nn.Module):
    """Stands in for the transformers model, whose files are the checkpoint's own."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        pass


def obstacle(model: Any) -> str | None:
    """Why the library could not build this model around one transformers model, if it could not."""
    inner = getattr(model[0], "model", None)
    if type(model) not in embedders.model_types().values():
        return "its class is not one of that library's own"
    if foreign := [m for m in model if not type(m).__module__.startswith("sentence_transformers.")]:
        return f"{type(foreign[0]).__name__} is not one of that library's modules"
    others = (module for child in list(model)[1:] for module in child.modules())
    if not huggingface.is_model(inner) or any(map(huggingface.is_model, others)):
        return "it does not begin with its only transformers model"
    prefix = f"{next(iter(model._modules))}."
    if any(key.startswith(prefix) != source.startswith(prefix) for key, source in ties(dense_state(model)).items()):
        return "its transformers model shares a weight with a later module"
    return None


def write_settings(model: Any, folder: Path) -> Embedder:
    """The tokenizer, the prompts and the later modules, with dense weights that only serve to build them."""
    outline: Any = layers.shallow_copy(model)
    outline[0].model = _Absent(model[0].model.config)
    outline = densified(outline)
    for module in outline.modules():
        input_filters.remove(module)
    try:
        with pretrained.quiet(), savers.without_checkpoints():
            outline.save(str(folder), create_model_card=False)
    except Exception as error:  # the tokenizers library raises a bare Exception, also for a full disk
        raise CheckpointError(f"cannot write the model's modules: {describe(error)}") from error
    return Embedder(kind=embedders.kind(model) or "SentenceTransformer")
