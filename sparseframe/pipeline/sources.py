"""Gets the model that a `[model]` table names."""

import math
import pkgutil
import sys
import tempfile
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import attrs
from torch import nn

from sparseframe.checkpoint.hub import fetched
from sparseframe.checkpoint.loading import load
from sparseframe.checkpoint.manifest import MANIFEST, WEIGHTS
from sparseframe.errors import CheckpointError, ConfigError, describe, located, some
from sparseframe.model import companions, embedders, huggingface, paging, pretrained
from sparseframe.model.reports import Progress
from sparseframe.pipeline.config import ModelTable, resolve

_LARGEST_IN_MEMORY = 2**31  # bytes, unless the table says where the weights go


@attrs.frozen(eq=False)
class Source:
    """A model, its tokenizer if it has one, and what the user should know about how it was loaded.

    `file_bytes` is the size of the weight files that it came from, if that is known. One from the Hub has its
    `hub_name` and its `commit`.
    """

    model: nn.Module
    tokenizer: Any = None
    notes: tuple[str, ...] = ()
    file_bytes: int | None = None
    hub_name: str | None = None
    commit: str | None = None


def load_source(table: ModelTable, base: Path) -> Source:
    """`base` is the folder that paths and the factory's module are looked up in first."""
    if table.factory:
        with located("model.factory"):
            return _from_factory(table.factory, resolve(base, table.factory_path or "."))
    with located("model.name"):
        return _from_name(table, base)


def load_checkpoint(path: Path, factory: str | None, progress: Progress) -> Source:
    """For a command's PATH and --factory."""
    fresh = None if factory is None else load_source(ModelTable(factory=factory), Path.cwd())
    model = _load(path, fresh and fresh.model, "--factory MODULE:FUNCTION", progress)
    if huggingface.is_model(model) and (fresh is None or fresh.tokenizer is None):
        return _with_preprocessor(model, str(path), [])
    return Source(model, fresh and fresh.tokenizer)


def _load(path: Path, fresh: Any, advice: str, progress: Progress | None) -> Any:
    try:
        return load(path, fresh, progress=progress)
    except CheckpointError as error:
        raise CheckpointError(str(error).replace("load(folder, model=...)", advice)) from error


def _from_name(table: ModelTable, base: Path) -> Source:
    name = str(table.name)
    folder = resolve(base, name)
    if folder.is_dir():
        if table.revision:
            raise ConfigError(f"revision goes with a name on the Hub, and {folder} is a folder")
        return (
            _from_checkpoint(table, folder) if (folder / MANIFEST).exists() else _pretrained(table, str(folder), None)
        )
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or "\\" in name or folder.exists():
        raise ConfigError(f"there is no folder {folder}")
    with located(f"there is no folder {folder}, so the hub was tried"):
        commit = pretrained.hub_commit(name, table.revision)
    if pretrained.has_file(name, commit, MANIFEST):
        source = _from_checkpoint(table, fetched(name, revision=commit))
    else:
        source = _pretrained(table, name, commit)
    return attrs.evolve(source, hub_name=name, commit=commit)


def _from_checkpoint(table: ModelTable, folder: Path) -> Source:
    if table.offload:
        raise ConfigError("offload is for a dense model; a sparseframe checkpoint is mapped as far as it can be")
    if table.architecture or table.dtype:
        raise ConfigError("a sparseframe checkpoint fixes its own architecture and dtype")
    model = _load(folder, None, "name a factory that returns sparseframe.load(folder, fresh)", None)
    source = Source(model) if embedders.is_model(model) else _with_preprocessor(model, str(folder), [])
    return attrs.evolve(source, file_bytes=(folder / WEIGHTS).stat().st_size)


def _pretrained(table: ModelTable, name: str, commit: str | None) -> Source:
    if table.offload and not paging.IS_POSSIBLE:
        raise ConfigError("offload needs Linux or macOS")
    limit = {None: _LARGEST_IN_MEMORY, True: 0, False: math.inf}[table.offload]
    model, unused = pretrained.from_pretrained(name, table.architecture, table.dtype or "float32", commit, limit)
    notes = []
    if paging.holds_paged(model):
        notes.append(f"The weights were offloaded to {tempfile.gettempdir()}; offload = false keeps them in memory.")
    if unused:
        notes.append(f"The model's files also hold {some(unused)}, which {type(model).__name__} does not use.")
    if table.dtype is None and (stored := pretrained.stored_dtype(name, commit)) not in (None, "float32"):
        notes.append(f'The model is stored as {stored} and was loaded as float32; dtype = "auto" keeps it.')
    companions.fetch(model, commit, notes)
    source = _with_preprocessor(model, name, notes, commit)
    return attrs.evolve(source, file_bytes=pretrained.weight_files_bytes(name, commit))


def _with_preprocessor(model: nn.Module, name: str, notes: list[str], commit: str | None = None) -> Source:
    try:
        return Source(model, pretrained.find_preprocessor(name, model, commit), tuple(notes))
    except ConfigError as error:
        return Source(model, None, (*notes, f"No tokenizer or processor is saved along: {error}"))


def _forget_namesakes(package: str, base: Path) -> None:
    """Another pipeline's model.py, imported earlier, must not answer for the one in `base`."""
    here = PathFinder.find_spec(package, [str(base)])
    if here and here.origin and getattr(sys.modules.get(package), "__file__", here.origin) != here.origin:
        for name in [name for name in sys.modules if name.partition(".")[0] == package]:
            del sys.modules[name]


def _from_factory(factory: str, base: Path) -> Source:
    _forget_namesakes(factory.partition(":")[0].partition(".")[0], base)
    sys.path.insert(0, str(base))
    try:
        made = pkgutil.resolve_name(factory)()
    except Exception as error:
        raise ConfigError(f"{factory} failed: {describe(error)}") from error
    finally:
        sys.path.remove(str(base))
    model, tokenizer = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"{factory} must return a torch.nn.Module, or one and its tokenizer, not {type(made).__name__}"
        )
    return Source(model, tokenizer)
