"""Saves the progress of a recovery, so that a killed run can go on."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from sparseframe.checkpoint.folder import file_errors, flush
from sparseframe.errors import located
from sparseframe.model.process_group import ProcessGroup

Entry = tuple[dict[str, Tensor], dict[str, Any]]
_PREFIX = "recovery-"


class Journal:
    """Named entries of tensors and plain facts, each a file that appears whole. Only rank 0 touches the files.

    `key` stands for the run's models, data and settings, so that no other run is ever continued.
    """

    def __init__(self, folder: Path | None, key: str, group: ProcessGroup) -> None:
        self._folder = folder
        self._stem = f"{_PREFIX}{key[:16]}-"
        self._group = group
        self.has_others = folder is not None and group.first(lambda: self._open(folder))

    @property
    def is_kept(self) -> bool:
        return self._folder is not None

    def read(self, name: str) -> Entry | None:
        return None if self._folder is None else self._group.first(lambda: _read(self._path(name)))

    def write(self, name: str, tensors: Mapping[str, Tensor], **facts: Any) -> None:
        if self._folder is not None:
            self._group.first(lambda: _write(self._path(name), tensors, facts))

    def _path(self, name: str) -> Path:
        return Path(self._folder or "", f"{self._stem}{name}.safetensors")

    def _open(self, folder: Path) -> bool:
        with located(folder), file_errors("cannot keep progress"):
            folder.mkdir(parents=True, exist_ok=True)
            trial = self._path("trial")
            trial.touch()
            trial.unlink()
            return any(not path.name.startswith(self._stem) for path in _entries(folder))


def _entries(folder: Path) -> list[Path]:
    return [
        path for path in folder.glob(f"{_PREFIX}{'[0-9a-f]' * 16}-*") if path.suffix in (".safetensors", ".partial")
    ]


def _read(path: Path) -> Entry | None:
    """It maps nothing, since Windows cannot replace a file that is mapped."""
    if not path.exists():
        return None
    advice = "cannot resume from it, so delete it"
    with located(path), file_errors(advice), safe_open(path, "pt", backend="pread") as file:
        return file.get_tensors(), json.loads(file.metadata()["facts"])


def _write(path: Path, tensors: Mapping[str, Tensor], facts: dict[str, Any]) -> None:
    partial = path.with_suffix(".partial")
    with located(path), file_errors("cannot keep progress"):
        save_file({key: t.detach().contiguous() for key, t in tensors.items()}, partial, {"facts": json.dumps(facts)})
        flush(partial)
        partial.replace(path)
