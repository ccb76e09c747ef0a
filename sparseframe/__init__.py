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
    QualityError,
    SparseframeError,
    TensorError,
)
from sparseframe.host.hookspecs import PLUGIN_API_VERSION, hookimpl
from sparseframe.host.registry import Registry, default_registry
from sparseframe.host.specs import (
    ActivationStrategy,
    Checker,
    LayoutHandler,
    MaskAlgorithm,
    Pruner,
    QuantizationRewrite,
)
from sparseframe.host.switches import uses_kernels
from sparseframe.patterns import NM, Blocks, Unstructured

if TYPE_CHECKING:
    from sparseframe import asp as asp
    from sparseframe import testing as testing
    from sparseframe.activations.rule import InputRule
    from sparseframe.activations.sparsifier import ActivationSparsifier
    from sparseframe.calibration.statistics import Statistics
    from sparseframe.checkpoint.exporting import export
    from sparseframe.checkpoint.loading import load
    from sparseframe.checkpoint.saving import save
    from sparseframe.model.layer_types import register_layer_type
    from sparseframe.pipeline.runner import Pipeline
    from sparseframe.pipeline.steps import Compress, Prune, Quantize, Recover, SparsifyActivations
    from sparseframe.quantized import QuantizedWeight, Rewrite
    from sparseframe.sparse.functional import linear, to_dense
    from sparseframe.sparse.layout import Gradients, Layout, NarrowLayout, PackedWeight, TorchLayout
    from sparseframe.sparse.linear import SparseLinear
    from sparseframe.sparse.precision import Precision
    from sparseframe.training.keeper import keep_masks
    from sparseframe.training.schedule import Gradual
    from sparseframe.verbs.activations import sparsify_activations
    from sparseframe.verbs.compression import compress
    from sparseframe.verbs.masks import calculate_density, check_sparsity, create_mask
    from sparseframe.verbs.pruning import prune
    from sparseframe.verbs.quantization import quantize
    from sparseframe.verbs.recovery import recover
    from sparseframe.verbs.upkeep import adopt_masks, apply_masks, check_masks, remove_masks

_LAZY = {
    "ActivationSparsifier": "activations.sparsifier",
    "Compress": "pipeline.steps",
    "Gradual": "training.schedule",
    "Gradients": "sparse.layout",
    "InputRule": "activations.rule",
    "Layout": "sparse.layout",
    "NarrowLayout": "sparse.layout",
    "PackedWeight": "sparse.layout",
    "Pipeline": "pipeline.runner",
    "Precision": "sparse.precision",
    "Prune": "pipeline.steps",
    "Quantize": "pipeline.steps",
    "QuantizedWeight": "quantized",
    "Recover": "pipeline.steps",
    "Rewrite": "quantized",
    "SparseLinear": "sparse.linear",
    "SparsifyActivations": "pipeline.steps",
    "Statistics": "calibration.statistics",
    "TorchLayout": "sparse.layout",
    "adopt_masks": "verbs.upkeep",
    "apply_masks": "verbs.upkeep",
    "calculate_density": "verbs.masks",
    "check_masks": "verbs.upkeep",
    "check_sparsity": "verbs.masks",
    "compress": "verbs.compression",
    "create_mask": "verbs.masks",
    "export": "checkpoint.exporting",
    "keep_masks": "training.keeper",
    "linear": "sparse.functional",
    "load": "checkpoint.loading",
    "prune": "verbs.pruning",
    "quantize": "verbs.quantization",
    "recover": "verbs.recovery",
    "register_layer_type": "model.layer_types",
    "remove_masks": "verbs.upkeep",
    "save": "checkpoint.saving",
    "sparsify_activations": "verbs.activations",
    "to_dense": "sparse.functional",
}

__all__ = [
    "NM",
    "PLUGIN_API_VERSION",
    "ActivationSparsifier",
    "ActivationStrategy",
    "Blocks",
    "Checker",
    "CheckpointError",
    "Compress",
    "ConfigError",
    "Gradients",
    "Gradual",
    "InputRule",
    "Layout",
    "LayoutHandler",
    "MaskAlgorithm",
    "NarrowLayout",
    "PackedWeight",
    "PatternError",
    "Pipeline",
    "PluginError",
    "PluginWarning",
    "Precision",
    "Prune",
    "Pruner",
    "QualityError",
    "QuantizationRewrite",
    "Quantize",
    "QuantizedWeight",
    "Recover",
    "Registry",
    "Rewrite",
    "SparseLinear",
    "SparseframeError",
    "SparsifyActivations",
    "Statistics",
    "TensorError",
    "TorchLayout",
    "Unstructured",
    "adopt_masks",
    "apply_masks",
    "calculate_density",
    "check_masks",
    "check_sparsity",
    "compress",
    "create_mask",
    "default_registry",
    "export",
    "hookimpl",
    "keep_masks",
    "linear",
    "load",
    "prune",
    "quantize",
    "recover",
    "register_layer_type",
    "remove_masks",
    "save",
    "sparsify_activations",
    "to_dense",
    "uses_kernels",
]

if not TYPE_CHECKING:  # a type checker that saw __getattr__ would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name in ("asp", "testing"):
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
