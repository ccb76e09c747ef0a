"""The tables `[data]` and `[measure]` of a pipeline file, and the reading of text files."""

import os
import re
from pathlib import Path
from typing import Any

import attrs
from attrs.validators import ge, gt, le, lt, optional

from sparseframe.errors import ConfigError
from sparseframe.host.records import READ

MAX_BATCH_SIZE = 2**16
MAX_LENGTH = 2**20
TEXT_COLUMN = "text"
WINDOWS_HINT = "write Windows paths with / or in 'single quotes'"


def _read_path(name: object) -> str:
    if not isinstance(name, str):
        raise ConfigError(f"expected a string in quotes, found {name!r:.80}")
    if not name.strip():
        raise ConfigError("a name cannot be empty")
    if re.search(r"[\0-\x1f\ud800-\udfff]", name):  # in "out\test", TOML sees a tab
        raise ConfigError(f"{name!r:.80} holds a control character; {WINDOWS_HINT}")
    if os.name != "nt" and re.match(r"[A-Za-z]:[\\/]|\\\\", name):
        raise ConfigError(f"{name} is on a Windows drive, which this machine does not have")
    return name


def path_field() -> Any:
    return attrs.field(default=None, metadata={READ: _read_path})


@attrs.frozen(kw_only=True)
class DataTable:
    task: str | None = None
    task_options: dict[str, Any] | None = None
    calibration: str | None = path_field()
    evaluation: str | None = path_field()
    text_column: str | tuple[str, str] = TEXT_COLUMN
    label_column: str | None = None
    file_column: str | None = None
    batch_size: int | None = attrs.field(default=None, validator=optional([ge(1), le(MAX_BATCH_SIZE)]))
    max_length: int = attrs.field(default=512, validator=[ge(2), le(MAX_LENGTH)])
    calibration_limit: int | None = attrs.field(default=None, validator=optional(ge(1)))
    recovery_limit: int | None = attrs.field(default=None, validator=optional(ge(1)))
    evaluation_limit: int | None = attrs.field(default=None, validator=optional(ge(1)))
    hold_out: float | None = attrs.field(default=None, validator=optional([gt(0), lt(1)]))


@attrs.frozen(kw_only=True)
class MeasureTable:
    quality: bool = True
    latency: bool = True
    batch_size: int | None = attrs.field(default=None, validator=optional([ge(1), le(MAX_BATCH_SIZE)]))
    sequence_length: int = attrs.field(default=128, validator=[ge(1), le(MAX_LENGTH)])
    new_tokens: int | None = attrs.field(default=None, validator=optional([ge(1), le(MAX_LENGTH)]))


def read_text(path: Path, limit: int) -> str:
    """A UTF-8 file of at most `limit` bytes, with or without a byte-order mark, in any style of line ending."""
    try:
        if path.stat().st_size > limit:
            raise ConfigError(f"the file is larger than the limit of {limit // 2**20} MiB")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read the file: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"the file is not UTF-8 (see byte {error.start}); save it as UTF-8") from error
    if "\0" in text:
        raise ConfigError("the file holds NUL bytes, as UTF-16 and binary files do; save it as UTF-8")
    return text
