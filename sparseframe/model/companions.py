"""The files that make a transformers model a sentence-transformers one: its pooling, last layers and length limit.

They go from the model's source into its checkpoints and exports. They are copied, and never run.
"""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sparseframe.errors import CheckpointError, describe
from sparseframe.host.paths import stays_inside
from sparseframe.model import huggingface

MAX_BYTES = 2**30
_MODULES = "modules.json"
_TRANSFORMER = "sentence_bert_config.json"
_SETTINGS = _MODULES, _TRANSFORMER, "config_sentence_transformers.json"
_REMEMBERED = "_sparseframe_companions"


def is_companion(name: str) -> bool:
    return name in _SETTINGS or re.match(r"\d+_\w+/", name) is not None


def remember(model: Any, checkpoint: Path, listed: Collection[str]) -> None:
    """Keep those among a checkpoint's `listed` files with the model, since the folder may be gone when it is saved."""
    if _MODULES in listed and huggingface.is_model(model):
        vars(model)[_REMEMBERED] = {name: content for name, content in _in_folder(checkpoint).items() if name in listed}


def fetch(model: Any, commit: str | None, notes: list[str]) -> None:
    """Keep those of the model's source with it. `commit` is the one on the Hub that it came from."""
    vars(model)[_REMEMBERED] = of_model(model, notes, commit)


def of_model(model: Any, notes: list[str], commit: str | None = None) -> Mapping[str, bytes]:
    """Each file's content, by its name. It appends to `notes` if they cannot be had."""
    if not huggingface.is_model(model):
        return {}
    if _REMEMBERED in vars(model):
        return vars(model)[_REMEMBERED]  # type: ignore[no-any-return]
    name = model.name_or_path
    has_head = "For" in type(model).__name__ or model.can_generate()
    if not name or (has_head and type(model).__name__ not in (model.config.architectures or ())):
        return {}
    try:
        folder = Path(name) if Path(name).is_dir() else _downloaded(name, commit, may_ask_hub=not has_head)
        return {} if folder is None else _in_folder(folder)
    except Exception as error:  # the hub's client raises a great many kinds
        notes.append(f'If "{name}" has sentence-transformers settings, they are not saved along: {describe(error)}')
        return {}


def _in_folder(folder: Path) -> dict[str, bytes]:
    if not (folder / _MODULES).is_file():
        return {}
    paths = [folder / name for name in _SETTINGS]
    for name in _module_folders(folder / _MODULES):
        if not stays_inside(folder, f"{name}/file") or not (folder / name).exists():
            continue  # Normalize has no files
        paths += sorted((folder / name).rglob("*"))
    paths = [path for path in paths if path.is_file()]
    if sum(path.stat().st_size for path in paths) > MAX_BYTES:
        raise CheckpointError(f"its sentence-transformers modules are above the limit of {MAX_BYTES // 2**30} GiB")
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    with suppress(KeyError, OSError, TypeError, ValueError):  # later releases keep the limit with the tokenizer alone
        limit = json.loads((folder / "tokenizer_config.json").read_bytes())["model_max_length"]
        if "max_seq_length" not in (settings := json.loads(files[_TRANSFORMER])) and limit < 2**31:
            files[_TRANSFORMER] = json.dumps(settings | {"max_seq_length": limit}, indent=2).encode()
    return files


def write(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _module_folders(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            return [str(module["path"]) for module in json.loads(file.read(2**20)) if module["path"]]
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{_MODULES} is not a list of modules with paths") from error


def _downloaded(name: str, commit: str | None, *, may_ask_hub: bool) -> Path | None:
    """The folder in the hub's cache, with the modules' files. transformers alone fetches none of them."""
    import huggingface_hub as hub
    from transformers.utils.hub import cached_file

    is_hub_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)
    if not is_hub_name or not isinstance(
        config := hub.try_to_load_from_cache(name, "config.json", revision=commit), str
    ):
        return None
    revision = Path(config).parent.name
    modules = hub.try_to_load_from_cache(name, _MODULES, revision=revision)
    if modules is None and may_ask_hub:
        modules = cached_file(name, _MODULES, revision=revision, _raise_exceptions_for_missing_entries=False)
    if not isinstance(modules, str):
        return None
    patterns = [*_SETTINGS, *(f"{folder}/*" for folder in _module_folders(Path(modules)))]
    return Path(hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
