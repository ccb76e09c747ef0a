"""Keeps compiled kernels on disk, in place of Numba's own cache.

That one runs whatever a file holds, and looks only in a folder that it can write to. Here a kernel is one file, which
starts with the SHA-256 of its name and content. One that fails that check is compiled and written again.
"""

import hashlib
import pickle
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba import config
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps
from numba.misc.appdirs import user_cache_dir

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class CacheFile:
    """`name` must stand for all that the content depends on. One of its folders lies beside the `source`."""

    def __init__(self, name: str, source: Path) -> None:
        folders = [Path(config.CACHE_DIR, "sparseframe")] if config.CACHE_DIR else []
        folders += [source.parent / "__pycache__", Path(user_cache_dir("numba", False), "sparseframe")]
        self._name = name
        self._paths = [folder / f"{name}.nbc" for folder in folders]

    def read(self) -> bytes | None:
        """From the first sound file, or None. An earlier folder that can be written to gets a copy."""
        for position, path in enumerate(self._paths):
            content = self._read(path)
            if content is not None:
                self._write(content, self._paths[:position])
                _log("loaded from", path)
                return content
        return None

    def write(self, content: bytes) -> None:
        self._write(content, self._paths)

    def _read(self, path: Path) -> bytes | None:
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        content = stored[_CHECKSUM_BYTES:]
        return content if stored[:_CHECKSUM_BYTES] == self._checksum(content) else None

    def _write(self, content: bytes, paths: Iterable[Path]) -> None:
        """To the first of `paths` that takes it. Other processes see the whole file or none."""
        for path in paths:
            partial = path.with_suffix(f".{uuid.uuid4().hex}")
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                partial.write_bytes(self._checksum(content) + content)
                partial.replace(path)
            except OSError:
                with suppress(OSError):
                    partial.unlink()
            else:
                _log("saved to", path)
                return

    def _checksum(self, content: bytes) -> bytes:
        return hashlib.sha256(self._name.encode() + content).digest()


class KernelCache(CacheFile):
    """Serves a Numba function as its cache."""

    def load_overload(self, signature: object, context: Any) -> Any:
        context.refresh()
        content = self.read()
        return None if content is None else CompileResult._rebuild(context, *pickle.loads(content))

    def save_overload(self, signature: object, compiled: Any) -> None:
        if not compiled.library.has_dynamic_globals:  # such code holds addresses of this process
            self.write(dumps(compiled._reduce()))


def _log(action: str, path: Path) -> None:
    if config.DEBUG_CACHE:  # NUMBA_DEBUG_CACHE=1
        print(f"[cache] data {action} {str(path)!r}")
