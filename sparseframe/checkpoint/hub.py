"""Fetches a checkpoint from the Hugging Face Hub, into the Hub's own cache."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from sparseframe.checkpoint.folder import folder_path, listed_files
from sparseframe.checkpoint.manifest import MANIFEST
from sparseframe.errors import CheckpointError, ConfigError, describe, located
from sparseframe.host.extras import require


def checkpoint_folder(name: object, revision: str | None) -> Path:
    """A folder, or the fetched one of a string such as "owner/model", unless "owner" is a folder here."""
    path = folder_path(name)
    if revision is not None and not isinstance(revision, str):
        raise ConfigError(f"revision: expected a branch, a tag or a commit, found {revision!r:.40}")
    is_hub_name = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
    if not is_hub_name or os.path.lexists(path) or (revision is None and path.parent.is_dir()):
        if revision is not None:
            raise ConfigError(f'revision goes with a name on the Hub, such as "owner/model", and not with {path}')
        return path
    with located(f"{name}: there is no such folder, so the hub was tried"):
        try:
            return fetched(str(name), revision=revision)
        except ConfigError as error:
            raise CheckpointError(str(error)) from error


def fetched(name: str, *, revision: str | None, subfolder: str = "", **options: Any) -> Path:
    """The manifest and the files that it lists, all of one commit. The `options` are those of `hf_hub_download`."""
    hub = require("huggingface_hub", "a name on the Hub")
    absent = require("huggingface_hub.errors", "a name on the Hub").EntryNotFoundError
    try:
        manifest = Path(hub.hf_hub_download(name, MANIFEST, revision=revision, subfolder=subfolder, **options))
        commit = manifest.parents[len(Path(subfolder).parts)].name
        for file in listed_files(manifest):
            with suppress(absent):  # its owner may have removed the card, and `load` names a file that it needs
                hub.hf_hub_download(name, file, revision=commit, subfolder=subfolder, **options)
    except CheckpointError:
        raise
    except Exception as error:  # the hub's client raises a great many kinds
        raise CheckpointError(f"cannot fetch {MANIFEST} and its files: {describe(error)}") from error
    return manifest.parent
