"""Replaces a set of files in a folder all at once, and touches no others.

Everything is first written to a staging folder inside it. One rename then puts the record in place, a JSON file that
lists the files and names the staging folder: that is the commit. The files follow by renames, and if the process dies
in between, whoever opens the folder next completes them.
"""

import errno
import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import attrs
from safetensors import SafetensorError

from sparseframe.checkpoint.manifest import EXPORT_RECORD, MANIFEST, WEIGHTS, check_version
from sparseframe.errors import CheckpointError, ConfigError, describe, located, some
from sparseframe.host.paths import stays_inside

MAX_RECORD_BYTES = 64 * 2**20
RUN_PREFIX = "sparseframe-run-"  # of the files about how the weights were made, which never outlive those


@attrs.frozen(kw_only=True)
class Record:
    """The SHA-256 of each file that was written, the folder that they were staged in, and the writer's own content."""

    files: dict[str, str]
    staging: str
    content: dict[str, Any]


def folder_path(folder: object) -> Path:
    """A function's `folder` argument."""
    if not isinstance(folder, str | os.PathLike) or folder == "":
        raise ConfigError(
            f"expected the path of a folder, not {'an empty one' if folder == '' else type(folder).__name__}"
        )
    return Path(folder).expanduser()


def publish(
    folder: Path, record_name: str, write: Callable[[Path], dict[str, Any]], *, keeps: Callable[[str], bool]
) -> list[str]:
    """Let `write` fill a staging folder and return the record's content, then commit. Returns the new files' names.

    Files of the earlier record that are not written again are removed, unless edited since or `keeps(name)`.
    """
    with located(folder), file_errors("cannot write"), _created(folder), _locked(folder):
        owned = _owned(folder, record_name)
        for leftover in folder.glob(f"{_staging_prefix(record_name)}*"):  # of saves killed before their commit
            shutil.rmtree(leftover, ignore_errors=True)
        staging = Path(tempfile.mkdtemp(prefix=_staging_prefix(record_name), dir=folder))
        try:
            content = write(staging)
            names = sorted(path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file())
            files = {name: digest(staging / name) for name in names}
            _refuse_foreign(folder, (name for name in names if not _holds(folder / name, files[name])), owned)
            listed = {name: own for name, own in owned.items() if keeps(name) and not name.startswith(RUN_PREFIX)}
            listed |= files
            text = json.dumps(content | {"files": listed, "staging": staging.name}, indent=1)
            (staging / record_name).write_text(text + "\n", encoding="utf-8")
            for name in names:
                with _if_offered():
                    shutil.copymode(staging / record_name, staging / name)  # safetensors makes its files private
            for path in *staging.rglob("*"), staging:
                flush(path)
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        (staging / record_name).replace(folder / record_name)
        flush(folder)
        _complete(folder, Record(files=files, staging=staging.name, content=content))
        for name in owned.keys() - listed.keys():
            if _holds(folder / name, owned[name]):
                (folder / name).unlink()
    return [record_name, *names]


def annotate(folder: Path, record_name: str, texts: dict[str, str]) -> None:
    """Replace the files about the run, whose names start with `RUN_PREFIX`, write these, and keep all else."""

    def write(staging: Path) -> dict[str, Any]:
        record = _read(folder / record_name)
        if record is None:
            raise CheckpointError(f"{record_name} is gone")
        for name, text in texts.items():
            (staging / name).write_text(text.rstrip() + "\n", encoding="utf-8", errors="replace")
        return record.content

    publish(folder, record_name, write, keeps=lambda name: True)


def check_writable(folder: Path, record_name: str, names: Iterable[str]) -> None:
    """Raise now the errors that `publish` would raise for these files, as far as they can be known."""
    with located(folder), file_errors("cannot write"):
        nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise CheckpointError(f"{nearest} is not a folder that can be written to")
        _refuse_foreign(folder, names, _owned(folder, record_name))


def is_foreign(folder: Path, record_name: str, name: str) -> bool:
    """Whether the folder has a file of that name that sparseframe did not write, or that has been edited since."""
    with located(folder), file_errors("cannot read"):
        return bool(_foreign(folder, [name], _owned(folder, record_name)))


def listed_files(record: Path) -> list[str]:
    found = _read(record)
    return [] if found is None else list(found.files)


@contextmanager
def opened(folder: Path, record_name: str) -> Iterator[Record]:
    """The folder's record. No save to the folder commits until the block ends."""
    if not folder.is_dir():
        raise CheckpointError("there is no such folder")
    with _locked(folder, shared=True):
        record = _read(folder / record_name)
        if record is None:
            raise CheckpointError(f"it has no {record_name}, so sparseframe.save did not write it")
        _complete(folder, record)
        yield record


def regular(path: Path) -> Path:
    """Reading a pipe or a device might never end."""
    if path.exists() and not path.is_file():
        raise CheckpointError(f"{path.name} is not an ordinary file")
    return path


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def file_errors(what: str) -> Iterator[None]:
    """Turn errors of the file system and of safetensors into ours."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{what}: {describe(error)}") from error


def _read(path: Path) -> Record | None:
    if not path.is_file():
        return None
    with located(path.name):
        if path.stat().st_size > MAX_RECORD_BYTES:
            raise CheckpointError(f"it is larger than the limit of {MAX_RECORD_BYTES // 2**20} MiB")
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"it is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise CheckpointError("it is not a JSON object")
        check_version(content)
        files = content.pop("files", None)
        staging = content.pop("staging", None)
        if not isinstance(files, dict) or not all(stays_inside(path.parent, name) for name in files):
            raise CheckpointError("files must list names inside the folder")
        if not isinstance(staging, str) or not re.fullmatch(rf"{re.escape(_staging_prefix(path.name))}\w+", staging):
            raise CheckpointError("staging does not name a staging folder")
        if not all(stays_inside(path.parent / staging, name) for name in files):
            raise CheckpointError("its staging folder links to another folder")
    return Record(files=files, staging=staging, content=content)


def _staging_prefix(record_name: str) -> str:
    return f".{Path(record_name).stem}-staging-"


def _complete(folder: Path, record: Record) -> None:
    staging = folder / record.staging
    if staging.is_dir() and not staging.is_symlink():
        for name in record.files:
            if (staging / name).is_file():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileNotFoundError):  # another reader was quicker
                    (staging / name).replace(folder / name)
        flush(folder)
        shutil.rmtree(staging, ignore_errors=True)


def _holds(path: Path, sha256: str) -> bool:
    return path.is_file() and digest(path) == sha256


def _owned(folder: Path, record_name: str) -> dict[str, str]:
    """The files of the earlier record, in place, with the hashes that they were written with."""
    if any((folder / other).exists() for other in {MANIFEST, EXPORT_RECORD} - {record_name}):
        raise CheckpointError("a checkpoint and an export cannot share a folder; choose another")
    try:
        record = _read(folder / record_name)
    except CheckpointError as error:
        raise CheckpointError(f"{error}. Choose another folder, or empty this one.") from error
    if record is None:
        return {}
    _complete(folder, record)
    return record.files


def _foreign(folder: Path, names: Iterable[str], owned: dict[str, str]) -> list[str]:
    def is_ours(name: str) -> bool:
        # Nothing else writes our weights file, so one that differs is damaged and may be replaced.
        return name in owned and (name == WEIGHTS or _holds(folder / name, owned[name]))

    return [name for name in names if os.path.lexists(folder / name) and not is_ours(name)]


def _refuse_foreign(folder: Path, names: Iterable[str], owned: dict[str, str]) -> None:
    if foreign := _foreign(folder, names, owned):
        raise CheckpointError(
            f"this would overwrite {some(foreign)}, which sparseframe did not write or which has changed since. "
            "Choose another folder, or move it away."
        )


@contextmanager
def _created(folder: Path) -> Iterator[None]:
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        with suppress(OSError):
            for path in new:
                path.rmdir()
        raise


@contextmanager
def _locked(folder: Path, *, shared: bool = False) -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def flush(path: Path) -> None:
    """Write a file, or a folder's list of names, through to the disk."""
    with _if_offered():
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _if_offered() -> Iterator[None]:
    """Network shares and Windows refuse some calls, each with a code of its own. Only a loss of data is an error."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise
