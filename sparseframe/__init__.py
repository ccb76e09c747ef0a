"""Prune a PyTorch model, save it smaller and run it faster on an ordinary CPU.

Names that need torch are imported on first use, so that `import sparseframe` is quick.
"""

import importlib
from typing import TYPE_CHECKING

from sparseframe.errors import (
    CheckpointError,
    ConfigError,
    PatternError,
    PluginError,
    PluginWarning,
    SparseframeError,
    TensorError,
)
from sparseframe.host.hookspecs import hookimpl
from sparseframe.host.registry import Registry, default_registry
from sparseframe.host.specs import (
    ActivationStrategy,
    Checker,
    LayoutHandler,
    MaskAlgorithm,
    Pruner,
    QuantizationRewrite,
)
from sparseframe.patterns import NM, Unstructured

if TYPE_CHECKING:
    from sparseframe.checkpoint.exporting import export
    from sparseframe.checkpoint.loading import load
    from sparseframe.checkpoint.saving import save
    from sparseframe.pipeline.runner import Pipeline
    from sparseframe.pipeline.steps import Compress, Prune
    from sparseframe.sparse.layout import Layout, PackedWeight
    from sparseframe.sparse.linear import SparseLinear
    from sparseframe.verbs.compression import compress
    from sparseframe.verbs.masks import calculate_density, check_sparsity, create_mask
    from sparseframe.verbs.pruning import prune

_LAZY = {
    "Compress": "pipeline.steps",
    "Layout": "sparse.layout",
    "PackedWeight": "sparse.layout",
    "Pipeline": "pipeline.runner",
    "Prune": "pipeline.steps",
    "SparseLinear": "sparse.linear",
    "calculate_density": "verbs.masks",
    "check_sparsity": "verbs.masks",
    "compress": "verbs.compression",
    "create_mask": "verbs.masks",
    "export": "checkpoint.exporting",
    "load": "checkpoint.loading",
    "prune": "verbs.pruning",
    "save": "checkpoint.saving",
}

__all__ = [
    "NM",
    "ActivationStrategy",
    "Checker",
    "CheckpointError",
    "Compress",
    "ConfigError",
    "Layout",
    "LayoutHandler",
    "MaskAlgorithm",
    "PackedWeight",
    "PatternError",
    "Pipeline",
    "PluginError",
    "PluginWarning",
    "Prune",
    "Pruner",
    "QuantizationRewrite",
    "Registry",
    "SparseLinear",
    "SparseframeError",
    "TensorError",
    "Unstructured",
    "calculate_density",
    "check_sparsity",
    "compress",
    "create_mask",
    "default_registry",
    "export",
    "hookimpl",
    "load",
    "prune",
    "save",
]

if not TYPE_CHECKING:  # a type checker that saw __getattr__ would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
