"""Chooses the layers that a verb works on."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import attrs
from torch import nn

from sparseframe import huggingface, layers
from sparseframe.errors import ConfigError, suggest
from sparseframe.sparse.linear import SparseLinear

Globs = str | Sequence[str] | None

# At the top level, also inside the wrappers of torch.compile and DataParallel.
_HEAD = re.compile(r"(_orig_mod\.|module\.)*(classifier|head|lm_head)(\.|$)")


@attrs.frozen(kw_only=True, eq=False)
class Candidate:
    """A module with a weight of rank two or more. `left_out` is why the selection passes over it, if it does."""

    name: str
    module: nn.Module
    left_out: str | None
    asked_for: bool


def read_globs(globs: object) -> tuple[str, ...] | None:
    """A lone string is one pattern, never a list of characters."""
    if globs is None:
        return None
    found = tuple(globs) if isinstance(globs, Iterable) and not isinstance(globs, str | dict) else (globs,)
    if not all(isinstance(glob, str) for glob in found):
        raise ConfigError(f"expected a list of patterns for module names, found {globs!r:.80}")
    return found


def select(model: nn.Module, include: Globs, exclude: Globs) -> list[Candidate]:
    """Every module that has a matrix, in order. A pattern covers the modules that it names and all within them."""
    if not isinstance(model, nn.Module):
        raise ConfigError(f"expected a torch.nn.Module, not {type(model).__name__}")
    aliases: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if layers.is_linear(module) or isinstance(module, SparseLinear) or _has_matrix(module):
            aliases.setdefault(module, []).append(name)
    include, exclude = read_globs(include), read_globs(exclude)
    if include == ():
        raise ConfigError("include is an empty list, which selects nothing; leave it out to select every layer")
    included, excluded = _matches("include", include or (), aliases), _matches("exclude", exclude or (), aliases)
    candidates = []
    for module, names in aliases.items():
        left_out = "excluded" if module in excluded else "not included" if include and module not in included else None
        candidates.append(Candidate(name=names[0], module=module, left_out=left_out, asked_for=module in included))
    return candidates


def output_heads(model: nn.Module) -> set[nn.Module]:
    """The layers that turn features into the task's answer."""
    heads = {module for name, module in model.named_modules() if _HEAD.match(name)}
    for module in model.modules():
        if huggingface.is_model(module):
            heads |= huggingface.head_modules(module)
    return heads


def weight_problem(layer: nn.Module) -> str | None:
    """Why the layer's weight cannot be read and written as a plain matrix, if it cannot."""
    weight = layer._parameters.get("weight")
    if weight is None:
        return "its weight is computed by a parametrization or a hook; remove that first"
    if isinstance(weight, nn.UninitializedParameter) or weight.is_meta:
        return "its weight has no values yet"
    if type(weight) is not nn.Parameter or not weight.is_floating_point() or weight.is_sparse or weight.is_sparse_csr:
        return "its weight is not an ordinary dense float tensor"
    return "its weight is empty" if weight.numel() == 0 else None


def _has_matrix(module: nn.Module) -> bool:
    return any(parameter.dim() >= 2 for parameter in module.parameters(recurse=False))


def _matches(key: str, globs: Sequence[str], aliases: dict[nn.Module, list[str]]) -> set[nn.Module]:
    matched: set[nn.Module] = set()
    for glob in globs:
        hits = {
            module
            for module, names in aliases.items()
            if any(fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*") for name in names)
        }
        if not hits:
            raise ConfigError(f'{key}: "{glob}" matches no layer. {_advice(glob, [n[0] for n in aliases.values()])}')
        matched |= hits
    return matched


def _advice(glob: str, names: list[str]) -> str:
    parts = [name.split(".") for name in names]
    inner = [f"*.{part}.*" for path in parts for part in path[1:-1] if not part.isdigit()]
    return suggest(glob, [*names, *(f"*.{path[-1]}" for path in parts if len(path) > 1), *inner])
