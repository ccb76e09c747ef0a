"""Conformance checks for plugin authors: one for each kind of spec, to call from any test runner.

Each takes a name that the default registry knows, returns None, and raises `sparseframe.PluginError` at the first
broken promise. The inputs are small and seeded. A spec may refuse some patterns with `PatternError`, but not all.

>>> check_mask_algorithm("1d")
"""

from sparseframe.testing.activations import check_activation_sparsifier
from sparseframe.testing.formats import check_layer_format
from sparseframe.testing.layouts import check_layout
from sparseframe.testing.masks import check_checker, check_mask_algorithm
from sparseframe.testing.pipelines import check_step, check_task
from sparseframe.testing.pruners import check_pruner
from sparseframe.testing.quantization import check_quantization_rewrite
from sparseframe.testing.scorers import check_scorer

__all__ = [
    "check_activation_sparsifier",
    "check_checker",
    "check_layer_format",
    "check_layout",
    "check_mask_algorithm",
    "check_pruner",
    "check_quantization_rewrite",
    "check_scorer",
    "check_step",
    "check_task",
]
