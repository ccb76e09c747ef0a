"""What a run leaves beside its weights: the resolved pipeline, the versions and the report."""

import os
import platform
import sys
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from importlib import metadata
from pathlib import Path
from typing import Any

import attrs
import tomli_w
import torch

from sparseframe.checkpoint.folder import RUN_PREFIX
from sparseframe.host.patterns import NM, Blocks, Unstructured
from sparseframe.host.registry import default_registry
from sparseframe.model.steps import Step
from sparseframe.pipeline.config import Config, resolve

FILES = PIPELINE, VERSIONS, REPORT = tuple(
    RUN_PREFIX + name for name in ("pipeline.toml", "versions.json", "report.json")
)

_PACKAGES = "sparseframe", "numba", "numpy", "safetensors"
_OPTIONAL_PACKAGES = "transformers", "tokenizers"
_PATHS = {
    "model": ("name", "factory_path"),
    "data": ("calibration", "evaluation"),
    "output": ("path", "export", "html"),
}


def versions() -> dict[str, Any]:
    """What a result depends on, beyond the pipeline and its inputs."""
    packages = {}
    for name in *_PACKAGES, *filter(sys.modules.__contains__, _OPTIONAL_PACKAGES):
        with suppress(metadata.PackageNotFoundError):
            packages[name] = metadata.version(name)
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),  # which names the build too
        **packages,
        "plugins": {name: each.source for name, each in default_registry().plugins.items() if each.status == "loaded"},
        "machine": f"{platform.system()} {platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
    }


def resolved_pipeline(config: Config, steps: Sequence[Step], base: Path, folder: Path) -> str:
    """The TOML of a pipeline with its defaults filled in, for a file in `folder`."""
    table: dict[str, Any] = attrs.asdict(config) | {"steps": [step.table() for step in steps]}
    if config.model and config.model.factory:
        table["model"]["factory_path"] = config.model.factory_path or "."
    for name, keys in _PATHS.items():
        for key in keys:
            path = (table[name] or {}).get(key)
            if path and (key != "name" or resolve(base, path).is_dir()):
                table[name][key] = relative(resolve(base, path), folder)
    return tomli_w.dumps({key: value for key, value in plain_table(table).items() if value != {}})


def relative(path: Path, folder: Path) -> str:
    """So that folders can move together, and a published one does not show where it was made."""
    try:
        return Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix()
    except ValueError:  # on another drive
        return path.resolve().as_posix()


def plain_table(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): plain_table(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [plain_table(item) for item in value]
    if isinstance(value, Unstructured):
        return value.sparsity
    if isinstance(value, Blocks):  # its own text is rounded
        return f"{Decimal(repr(value.sparsity)).scaleb(2):f}% in {value.shape[0]}x{value.shape[1]} blocks"
    if attrs.has(type(value)) and not isinstance(value, NM):
        return plain_table(attrs.asdict(value, recurse=False))
    return value if isinstance(value, str | int | float) else str(value)
