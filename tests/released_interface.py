"""Describes the public interface as a flat table, through public names alone.

released_interface.json is what this gave for the last release. For a new release, add its rows and parameters.
"""

import enum
import importlib
import inspect
import json
import tempfile
from contextlib import chdir
from pathlib import Path

import torch
from click.testing import CliRunner

import sparseframe as sf
import tiny_models
from sparseframe.cli import main

MODULES = "sparseframe", "sparseframe.asp", "sparseframe.kernels", "sparseframe.testing"
PLUGINS = [f"sparseframe_{name}" for name in ("activations", "layouts", "masks", "pruners", "quantization")]
PIPELINE = """
model.name = "model"
data = { calibration = "a.csv", evaluation = "a.csv" }
measure = { batch_size = 1, sequence_length = 4 }
output = { path = "out", export = "export" }
steps = [
  { kind = "prune", pattern = "2:4", method = "wanda" },
  { kind = "recover", steps = 2 },
  { kind = "sparsify_activations", pattern = 0.3 },
  { kind = "compress", weights = "int8" },
  { kind = "quantize" },
]
"""
COMMANDS = (
    "run p.toml --dry-run",
    "run p.toml",
    "export out other",
    "inspect out",
    "check out --pattern 2:4",
    "bench out --seconds 0 --sequence-length 4",
    "plugins",
    "plugins admm",
)


def parameters(function):
    """Each one's name, kind and default. A default that is no plain value is only said to exist."""

    def default(value):
        is_plain = isinstance(value, str | int | float | tuple | enum.Enum | None)
        return "required" if value is inspect.Parameter.empty else repr(value) if is_plain else "optional"

    if isinstance(function, enum.EnumMeta):  # whose signature is Python's own
        return None
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [[parameter.name, parameter.kind.name, default(parameter.default)] for parameter in found]


def names():
    """The parameters of each name, or None if it is no function."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, key = getattr(module, name), f"{module.__name__}.{name}"
            found[key] = parameters(value) if inspect.isfunction(value) or inspect.isclass(value) else None
            if inspect.isclass(value):
                found |= {f"{key} is a {base.__name__}": None for base in public_bases(value)}
                found |= {f"{key}.{member}": own for member, own in members(value)}
    return found | {importlib.import_module(name).__name__: None for name in PLUGINS}


def public_bases(kind):
    return [
        base
        for base in kind.__mro__[1:-1]
        if not base.__module__.startswith("sparseframe") or base.__name__ in sf.__all__
    ]


def members(kind):
    own = {name for base in kind.__mro__ if base.__module__.startswith("sparseframe") for name in vars(base)}
    for name in sorted(name for name in own if not name.startswith("_")):
        value = getattr(kind, name)
        yield name, parameters(value) if inspect.isroutine(value) else None


def flags():
    """Whether each argument and flag is required, and its default."""
    return {
        f"{name} {spelling}": [parameter.required, str(parameter.to_info_dict()["default"])]
        for name, command in main.commands.items()
        for parameter in command.params
        for spelling in parameter.opts
    }


def operators():
    importlib.import_module("sparseframe_quantization.operators")
    names()  # which imports every layer
    return sorted(str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("sparseframe::"))


def specs():
    """The names of what the built-in plugins offer, and of their options."""
    kinds = [
        getattr(sf, name) for name in ("ActivationStrategy", "Checker", "LayoutHandler", "MaskAlgorithm", "Pruner")
    ]
    offers = [item for kind in (*kinds, sf.QuantizationRewrite) for item in sf.default_registry().offers(kind).items()]
    return {f"{spec.kind} {name}": parameters(spec.options) if spec.options else [] for name, spec in offers}


def json_keys():
    """The path to every key that a command prints."""

    def paths(value, path):
        if isinstance(value, list):
            return {found for item in value for found in paths(item, f"{path}[]")}
        items = value.items() if isinstance(value, dict) else ()
        return {path, *(found for key, item in items for found in paths(item, f"{path}.{key}"))}

    found = set()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        tiny_models.classifier().save_pretrained("model")
        tiny_models.tokenizer().save_pretrained("model")
        Path("a.csv").write_text("text,label\na good film,1\nthe plot is dull,0\n")
        Path("p.toml").write_text(PIPELINE)
        for command in COMMANDS:
            result = CliRunner().invoke(main, [*command.split(), "--json"])
            assert result.exit_code == 0, result.output
            found |= paths(json.loads(result.stdout), command)
    return sorted(found)
