"""The tables of a pipeline file. docs/pipelines.md describes the keys."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import attrs
import tomli
from attrs.validators import ge, lt, optional

from sparseframe.errors import ConfigError
from sparseframe.evaluation.gate import Gate
from sparseframe.evaluation.settings import WINDOWS_HINT, DataTable, MeasureTable, path_field, read_text
from sparseframe.host.records import build
from sparseframe.pipeline.overrides import override

MAX_FILE_BYTES = 2**20
FACTORY = r"[\w.]+:[\w.]+"


@attrs.frozen(kw_only=True)
class ModelTable:
    name: str | None = path_field()
    revision: str | None = None
    factory: str | None = None
    factory_path: str | None = path_field()
    architecture: str | None = None
    dtype: Literal["float32", "bfloat16", "float16", "auto"] | None = None
    offload: bool | None = None

    def __attrs_post_init__(self) -> None:
        if bool(self.name) == bool(self.factory):
            raise ConfigError("give either name (a Hugging Face name or a folder) or factory")
        if self.factory and not re.fullmatch(FACTORY, self.factory):
            raise ConfigError(f'factory must be "package.module:function", not "{self.factory}"')
        if self.factory and (self.architecture or self.dtype or self.revision):
            raise ConfigError("revision, architecture and dtype go with name; a factory decides them itself")
        if self.factory and self.offload:
            raise ConfigError("offload goes with name, since a factory makes its model in memory")
        if self.factory_path and not self.factory:
            raise ConfigError("factory_path goes with factory")


@attrs.frozen(kw_only=True)
class OutputTable:
    path: str | None = path_field()
    export: str | None = path_field()
    export_format: Literal["safetensors", "onnx", "gguf"] | None = None
    html: str | None = path_field()

    def __attrs_post_init__(self) -> None:
        if self.export_format and not self.export:
            raise ConfigError("export_format goes with export")


@attrs.frozen(kw_only=True)
class Config:
    """A whole file. The steps stay tables here, since their keys depend on their kind."""

    seed: int | None = attrs.field(default=None, validator=optional([ge(0), lt(2**32)]))
    model: ModelTable | None = None
    data: DataTable = attrs.Factory(DataTable)
    steps: list[dict[str, Any]] = attrs.Factory(list)
    measure: MeasureTable = attrs.Factory(MeasureTable)
    gate: Gate = attrs.Factory(Gate)
    output: OutputTable = OutputTable()


def read_config(path: Path, overrides: Mapping[str, Any]) -> Config:
    text = read_text(path, MAX_FILE_BYTES)
    try:
        table = tomli.loads(text)
    except (ValueError, RecursionError) as error:
        hint = f"; {WINDOWS_HINT}" if re.search("(?i)escape|hex", str(error)) else ""
        raise ConfigError(f"not valid TOML: {error}{hint}") from error
    for key, value in overrides.items():
        override(table, key, value)
    return build(Config, table)


def resolve(base: Path, name: str) -> Path:
    """A path from a pipeline file in the folder `base`. Either kind of slash works, and so does ~."""
    return (base / os.path.expanduser(name.replace("\\", "/"))).resolve()  # noqa: PTH111 (pathlib's raises at ~x)
