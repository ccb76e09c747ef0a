"""The tables of a pipeline file. docs/pipelines.md describes the keys."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import attrs
import tomli
from attrs.validators import ge, le, lt, optional

from sparseframe.errors import ConfigError
from sparseframe.pipeline.gate import Gate
from sparseframe.pipeline.overrides import override
from sparseframe.records import READ, build

MAX_FILE_BYTES = 2**20
MAX_BATCH_SIZE = 2**16
MAX_LENGTH = 2**20
FACTORY = r"[\w.]+:[\w.]+"

_WINDOWS_HINT = "write Windows paths with / or in 'single quotes'"


def _read_path(name: object) -> str:
    if not isinstance(name, str):
        raise ConfigError(f"expected a string in quotes, found {name!r:.80}")
    if not name.strip():
        raise ConfigError("a name cannot be empty")
    if re.search(r"[\0-\x1f\ud800-\udfff]", name):  # in "out\test", TOML sees a tab
        raise ConfigError(f"{name!r:.80} holds a control character; {_WINDOWS_HINT}")
    if os.name != "nt" and re.match(r"[A-Za-z]:[\\/]|\\\\", name):
        raise ConfigError(f"{name} is on a Windows drive, which this machine does not have")
    return name


def _path() -> Any:
    return attrs.field(default=None, metadata={READ: _read_path})


@attrs.frozen(kw_only=True)
class ModelTable:
    name: str | None = _path()
    factory: str | None = None
    factory_path: str | None = _path()
    architecture: str | None = None
    dtype: Literal["float32", "bfloat16", "float16", "auto"] | None = None

    def __attrs_post_init__(self) -> None:
        if bool(self.name) == bool(self.factory):
            raise ConfigError("give either name (a Hugging Face name or a folder) or factory")
        if self.factory and not re.fullmatch(FACTORY, self.factory):
            raise ConfigError(f'factory must be "package.module:function", not "{self.factory}"')
        if self.factory and (self.architecture or self.dtype):
            raise ConfigError("architecture and dtype go with name; a factory decides them itself")
        if self.factory_path and not self.factory:
            raise ConfigError("factory_path goes with factory")


@attrs.frozen(kw_only=True)
class DataTable:
    calibration: str | None = _path()
    evaluation: str | None = _path()
    text_column: str | tuple[str, str] = "text"
    label_column: str | None = None
    batch_size: int | None = attrs.field(default=None, validator=optional([ge(1), le(MAX_BATCH_SIZE)]))
    max_length: int = attrs.field(default=512, validator=[ge(2), le(MAX_LENGTH)])
    calibration_limit: int | None = attrs.field(default=None, validator=optional(ge(1)))
    recovery_limit: int | None = attrs.field(default=None, validator=optional(ge(1)))
    evaluation_limit: int | None = attrs.field(default=None, validator=optional(ge(1)))


@attrs.frozen(kw_only=True)
class MeasureTable:
    quality: bool = True
    latency: bool = True
    batch_size: int = attrs.field(default=4, validator=[ge(1), le(MAX_BATCH_SIZE)])
    sequence_length: int = attrs.field(default=128, validator=[ge(1), le(MAX_LENGTH)])


@attrs.frozen(kw_only=True)
class OutputTable:
    path: str | None = _path()
    export: str | None = _path()
    html: str | None = _path()


@attrs.frozen(kw_only=True)
class Config:
    """A whole file. The steps stay tables here, since their keys depend on their kind."""

    seed: int | None = attrs.field(default=None, validator=optional([ge(0), lt(2**32)]))
    model: ModelTable | None = None
    data: DataTable = DataTable()
    steps: list[dict[str, Any]] = attrs.Factory(list)
    measure: MeasureTable = MeasureTable()
    gate: Gate = attrs.Factory(Gate)
    output: OutputTable = OutputTable()


def read_config(path: Path, overrides: Mapping[str, Any]) -> Config:
    text = read_text(path, MAX_FILE_BYTES)
    try:
        table = tomli.loads(text)
    except (ValueError, RecursionError) as error:
        hint = f"; {_WINDOWS_HINT}" if re.search("(?i)escape|hex", str(error)) else ""
        raise ConfigError(f"not valid TOML: {error}{hint}") from error
    for key, value in overrides.items():
        override(table, key, value)
    return build(Config, table)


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


def resolve(base: Path, name: str) -> Path:
    """A path from a pipeline file in the folder `base`. Either kind of slash works, and so does ~."""
    return (base / os.path.expanduser(name.replace("\\", "/"))).resolve()  # noqa: PTH111 (pathlib's raises at ~x)
