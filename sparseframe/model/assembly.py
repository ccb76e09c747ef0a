"""Has sentence-transformers build one of its models around a transformers model that is already there."""

import copy
import tempfile
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from torch import nn

from sparseframe.host.extras import require
from sparseframe.model import companions, embedders, layers, pretrained
from sparseframe.model.patching import wrap

supplied: ContextVar[nn.Module | None] = ContextVar("supplied", default=None)
"""While it is set, `from_pretrained` returns it."""


def assembled(inner: Any, folder: Path, kind: embedders.Kind) -> Any:
    """The tokenizer, the other modules and the prompts are read from `folder`."""
    library = require("sentence_transformers", f"a {kind}")
    wrap(require("transformers", f"a {kind}").PreTrainedModel, "from_pretrained", _from_pretrained)
    token = supplied.set(inner)
    try:
        with pretrained.explained(f"sentence-transformers cannot build the {kind}"), pretrained.quiet():
            return getattr(library, kind)(str(folder), device=str(inner.device), local_files_only=True).eval()
    finally:
        supplied.reset(token)


def hollowed(model: Any) -> Any:
    """Give it parameters that take no memory. The library could not move them from the meta device."""
    hollow: dict[nn.Parameter, nn.Parameter] = {}
    for module in list(model.modules()):
        for name, old in module.named_parameters(recurse=False, remove_duplicate=False):
            zeros = old.new_zeros((), device="cpu" if old.is_meta else old.device).expand(old.shape)
            module._parameters[name] = hollow.setdefault(old, nn.Parameter(zeros, old.requires_grad))
    return model


def hollow_embedder(model: Any, tokenizer: Any, files: Mapping[str, bytes]) -> Any:
    """The SentenceTransformer of a bare encoder and its companion `files`. Its copy of that encoder has no weights."""
    hollow = hollowed(layers.shallow_copy(model))
    hollow.config = copy.deepcopy(model.config)
    with tempfile.TemporaryDirectory() as scratch:
        model.config.save_pretrained(scratch)
        tokenizer.save_pretrained(scratch)
        companions.write(files, Path(scratch))
        return assembled(hollow, Path(scratch), "SentenceTransformer").requires_grad_(False)


def _from_pretrained(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    ready = supplied.get()
    return method(*args, **kwargs) if ready is None else ready
