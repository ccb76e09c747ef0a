"""Finds a model's blocks, and stands in for their `forward`."""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.model import layer_types
from sparseframe.model.batch import evaluating
from sparseframe.model.compressed import CompressedLayer
from sparseframe.torch_private import tree_leaves

Call = Callable[[], Any]
"""Runs a block on the arguments that the model gave it."""


@contextmanager
def plainly(model: nn.Module) -> Iterator[None]:
    """In eval mode, uncompiled and without gradients. Autocast may not keep cast weights, since they change."""
    uncompiled = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
    with uncompiled, torch.inference_mode(False), torch.no_grad(), evaluating(model):
        was_caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        torch.clear_autocast_cache()
        try:
            yield
        finally:
            torch.set_autocast_cache_enabled(was_caching)


def find_blocks(model: nn.Module) -> dict[nn.Module, str]:
    """The members of the outermost lists of like modules, and each layer outside those; with their names."""
    found: dict[nn.Module, str] = {}

    def visit(module: nn.Module, name: str, is_member: bool) -> None:
        if is_member or is_layer(module):
            found.setdefault(module, name)
            return
        members = _members(module)
        for key, child in module.named_children():
            visit(child, f"{name}.{key}" if name else key, child in members)

    visit(model, "", is_member=False)
    return found


def is_layer(module: nn.Module) -> bool:
    return isinstance(module, CompressedLayer) or bool(layer_types.weights_of(module))


def main_tensor(output: object) -> Tensor | None:
    """The first float tensor in a block's output."""
    return next((leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point()), None)


@contextmanager
def intercepted(blocks: Iterable[nn.Module], handle: Callable[[nn.Module, Any], Any]) -> Iterator[None]:
    """Each block returns `handle(block, call)`, where `call` is a partial of its own forward. Its hooks still run."""

    def stand_in(block: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(forward)(lambda *a, **k: handle(block, functools.partial(forward, *a, **k)))

    own = {block: vars(block).get("forward") for block in blocks}
    try:
        for block in own:
            vars(block)["forward"] = stand_in(block, block.forward)
        yield
    finally:
        for block, forward in own.items():
            vars(block).pop("forward", None)
            if forward is not None:
                vars(block)["forward"] = forward


def _members(module: nn.Module) -> list[nn.Module]:
    """The children of a list that are blocks. A Sequential qualifies only by repeating a class that is no layer."""
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        return []
    children = [child for child in module.children() if any(map(is_layer, child.modules()))]
    callable_ones = [child for child in children if not isinstance(child, nn.ModuleList | nn.ModuleDict)]
    if isinstance(module, nn.ModuleList):
        return callable_ones
    kinds = Counter(map(type, callable_ones))
    return [child for child in callable_ones if kinds[type(child)] > 1]
