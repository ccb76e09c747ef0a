"""The hooks. They only register: each takes no argument and yields specs, once, when its plugin is loaded."""

from collections.abc import Iterable

import pluggy

from sparseframe.host.specs import (
    ActivationStrategy,
    Checker,
    LayerFormat,
    LayoutHandler,
    MaskAlgorithm,
    Pruner,
    QuantizationRewrite,
    Scorer,
    Spec,
    StepKind,
    Task,
)

PLUGIN_API_VERSION = 3
"""Rises when plugins gain something. A plugin states the least that it needs as `SPARSEFRAME_PLUGIN_API`."""

PROJECT = "sparseframe"
hookimpl = pluggy.HookimplMarker(PROJECT)
_hookspec = pluggy.HookspecMarker(PROJECT)


@_hookspec
def sparseframe_mask_algorithms() -> Iterable[MaskAlgorithm]:
    """Yield ways to turn scores into a mask."""
    return ()


@_hookspec
def sparseframe_checkers() -> Iterable[Checker]:
    """Yield tests of whether a tensor has a pattern."""
    return ()


@_hookspec
def sparseframe_pruners() -> Iterable[Pruner]:
    """Yield ways to score, and perhaps adjust, a layer's weights."""
    return ()


@_hookspec
def sparseframe_scorers() -> Iterable[Scorer]:
    """Yield ways to rank whole heads and neurons."""
    return ()


@_hookspec
def sparseframe_layout_handlers() -> Iterable[LayoutHandler]:
    """Yield ways to hold a sparse weight in memory and multiply by it."""
    return ()


@_hookspec
def sparseframe_activation_sparsifiers() -> Iterable[ActivationStrategy]:
    """Yield ways to make a layer's inputs sparse."""
    return ()


@_hookspec
def sparseframe_quantization_rewrites() -> Iterable[QuantizationRewrite]:
    """Yield rewrites of a model to low precision."""
    return ()


@_hookspec
def sparseframe_layer_formats() -> Iterable[LayerFormat]:
    """Yield kinds of compressed layer, which can be built, saved, loaded and exported."""
    return ()


@_hookspec
def sparseframe_steps() -> Iterable[StepKind]:
    """Yield kinds of step for pipeline files."""
    return ()


@_hookspec
def sparseframe_tasks() -> Iterable[Task]:
    """Yield tasks, each with its data files and its metrics."""
    return ()


YIELDS: dict[str, type[Spec]] = {
    "sparseframe_mask_algorithms": MaskAlgorithm,
    "sparseframe_checkers": Checker,
    "sparseframe_pruners": Pruner,
    "sparseframe_scorers": Scorer,
    "sparseframe_layout_handlers": LayoutHandler,
    "sparseframe_activation_sparsifiers": ActivationStrategy,
    "sparseframe_quantization_rewrites": QuantizationRewrite,
    "sparseframe_layer_formats": LayerFormat,
    "sparseframe_steps": StepKind,
    "sparseframe_tasks": Task,
}
