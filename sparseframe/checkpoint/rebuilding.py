"""Builds the Hugging Face model that a checkpoint describes, once it is clear that its weights justify that."""

import itertools
import json
import re
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from sparseframe.checkpoint.folder import MAX_RECORD_BYTES, regular
from sparseframe.checkpoint.reader import Reader
from sparseframe.errors import CheckpointError, describe
from sparseframe.model import assembly, companions, pretrained

MAX_COUNT = 2**16
MAX_MODULES_PER_TENSOR = 16
MAX_BUFFER_VALUES = 2**28  # GPT-Neo's causal masks, the largest in common use, are half of that

_ADVICE = "so pass a fresh instance: load(folder, model=...)"
_COUNTS = re.compile(r"(^|_)(layers?|labels|blocks|experts|depths?|repeats?)$")


def rebuilt(path: Path, reader: Reader, files: Collection[str]) -> nn.Module:
    """The model, with parameters that take no memory."""
    origin = reader.manifest.transformers
    if origin is None:
        raise CheckpointError(f"transformers cannot rebuild its model, {_ADVICE}")
    for name in "config.json", "generation_config.json":
        if regular(path / name).exists():
            check_settings(path / name)
        elif name in files:
            raise CheckpointError(f"{name} is missing")
    if pretrained.config_digest(path) != origin.config:
        raise CheckpointError("config.json is not what was saved; restore it, or build the model and pass it as model=")
    reader.check_expansion(_ADVICE)
    with _at_most(MAX_MODULES_PER_TENSOR * (len(reader.shapes) + 16)), torch.device("meta"):
        sketch = pretrained.empty_model(path, origin.architecture, origin.attention)
    if sum(tensor.numel() for tensor in (*sketch.parameters(), *sketch.buffers())) > (
        reader.most_values + MAX_BUFFER_VALUES
    ):
        raise CheckpointError(f"config.json describes a far larger model than the weights, {_ADVICE}")
    model = pretrained.with_pooler(pretrained.empty_model(path, origin.architecture, origin.attention), origin.pooler)
    embedder = reader.manifest.embedder
    if embedder is None:
        return model  # type: ignore[no-any-return]
    if missing := [name for name in files if companions.is_companion(name) and not regular(path / name).exists()]:
        raise CheckpointError(f"{missing[0]} is missing")
    return assembly.assembled(assembly.hollowed(model), path, embedder.kind)  # type: ignore[no-any-return]


def check_settings(path: Path) -> None:
    """transformers makes lists of these lengths as soon as it reads them."""

    def check(table: dict[str, object]) -> None:
        for key, value in table.items():
            counts = (value if isinstance(value, list) else [value]) if _COUNTS.search(key) else []
            if any(isinstance(count, int | float) and count > MAX_COUNT for count in counts):
                raise CheckpointError(f"{path.name}: {key} is past the limit of {MAX_COUNT:,}, {_ADVICE}")

    if path.stat().st_size > MAX_RECORD_BYTES:
        raise CheckpointError(f"{path.name} is larger than the limit of {MAX_RECORD_BYTES // 2**20} MiB")
    try:
        json.loads(path.read_bytes(), object_hook=check)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path.name} is not what was saved: {describe(error)}") from error


@contextmanager
def _at_most(modules: int) -> Iterator[None]:
    thread = threading.get_ident()
    made = itertools.count(1)

    def count(*_: object) -> None:
        if threading.get_ident() == thread and next(made) > modules:
            raise CheckpointError(f"config.json describes far more layers than the weights, {_ADVICE}")

    with nn.modules.module.register_module_module_registration_hook(count):
        yield
