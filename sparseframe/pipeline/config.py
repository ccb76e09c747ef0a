"""The tables of a pipeline file. docs/pipelines.md describes the keys."""

import re
from pathlib import Path
from typing import Any, Literal

import attrs
import tomli
from attrs.validators import ge, le, optional

from sparseframe.errors import ConfigError
from sparseframe.pipeline.gate import Gate
from sparseframe.records import build

MAX_FILE_BYTES = 2**20
MAX_BATCH_SIZE = 2**16
MAX_LENGTH = 2**20


@attrs.frozen(kw_only=True)
class ModelTable:
    name: str | None = None
    factory: str | None = None
    architecture: str | None = None
    dtype: Literal["float32", "bfloat16", "float16", "auto"] | None = None

    def __attrs_post_init__(self) -> None:
        if bool(self.name) == bool(self.factory):
            raise ConfigError("give either name (a Hugging Face name or a folder) or factory")
        if self.factory and not re.fullmatch(r"[\w.]+:[\w.]+", self.factory):
            raise ConfigError(f'factory must be "package.module:function", not "{self.factory}"')
        if self.factory and (self.architecture or self.dtype):
            raise ConfigError("architecture and dtype go with name; a factory decides them itself")


@attrs.frozen(kw_only=True)
class DataTable:
    calibration: str | None = None
    evaluation: str | None = None
    text_column: str = "text"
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
    path: str | None = None
    export: str | None = None

    def __attrs_post_init__(self) -> None:
        if "" in (self.path, self.export):
            raise ConfigError("a folder's name cannot be empty")


@attrs.frozen(kw_only=True)
class Config:
    """A whole file. The steps stay tables here, since their keys depend on their kind."""

    model: ModelTable | None = None
    data: DataTable = DataTable()
    steps: list[dict[str, Any]] = attrs.Factory(list)
    measure: MeasureTable = MeasureTable()
    gate: Gate = attrs.Factory(Gate)
    output: OutputTable = OutputTable()


def read_config(path: Path) -> Config:
    try:
        table = tomli.loads(read_text(path, MAX_FILE_BYTES))
    except (tomli.TOMLDecodeError, RecursionError) as error:
        hint = "; write Windows paths with / or in 'single quotes'" if re.search("escape|hex", str(error)) else ""
        raise ConfigError(f"not valid TOML: {error}{hint}") from error
    return build(Config, table)


def read_text(path: Path, limit: int) -> str:
    """A UTF-8 file of at most `limit` bytes, with or without a byte-order mark, in any style of line ending."""
    try:
        if path.stat().st_size > limit:
            raise ConfigError(f"the file is larger than the limit of {limit // 2**20} MiB")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read the file: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"the file is not UTF-8 (see byte {error.start}); save it as UTF-8") from error


def resolve(base: Path, name: str) -> Path:
    """A path from a pipeline file in the folder `base`. Either kind of slash works, and so does ~."""
    return (base / Path(name.replace("\\", "/")).expanduser()).resolve()
