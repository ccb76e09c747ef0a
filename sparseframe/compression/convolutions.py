"""The part of `compress` that makes convolutions."""

import attrs
import torch
from torch import nn

from sparseframe.compression.low_precision import Rounding
from sparseframe.errors import TensorError
from sparseframe.layers.convolution.layer import CompressedConvolution, is_depthwise, precision_obstacle
from sparseframe.layers.low_precision.choice import RoundedWeight
from sparseframe.model.selection import is_pruned

_DENSEST = 0.55  # share of non-zeros up to which float32 is as fast as torch's dense convolution


def convolution_layer(layer: nn.Module, rounding: Rounding) -> tuple[CompressedConvolution, list[str]] | str:
    """The new layer and notes on it, or else why there is none."""
    dense = layer.to_dense() if isinstance(layer, CompressedConvolution) else layer
    weight = dense.get_parameter("weight").detach()
    precision = rounding.precision
    if precision is None:
        if count := int(weight.isnan().count_nonzero()):
            raise TensorError(f"its weight holds {count} NaN")
        reason = None if rounding.layout else _float_obstacle(dense, weight)
        return reason or (CompressedConvolution(dense, weight, weight.dtype), [])

    only_weights = attrs.evolve(precision, activations=None)
    if reason := precision_obstacle(dense, only_weights):
        return reason
    if reason := precision_obstacle(dense, precision):
        precision, notes = only_weights, [f"keeps float inputs, since {reason}"]
    else:
        precision = rounding.precision_for(layer, notes := [])
    if isinstance(layer, CompressedConvolution) and layer.precision is not None:
        if layer.precision.weights != precision.weights:
            return f"it has {layer.precision} already, and rounding twice would add up"
        rounded = attrs.evolve(layer.rounded(), precision=precision)
    elif weight.dtype == precision.dtype and not is_pruned(weight):
        return f"not pruned, and {precision.weights} already"
    elif layer in rounding.compensated:
        rounded = attrs.evolve(rounding.compensated.pop(layer), precision=precision)
    else:
        rounded = RoundedWeight.of(weight.flatten(1), precision)
    return CompressedConvolution(dense, rounded, weight.dtype), notes


def _float_obstacle(layer: nn.Module, weight: torch.Tensor) -> str | None:
    if not is_pruned(weight):
        return "not pruned"
    if weight.dtype != torch.float32 or not weight.is_cpu:
        return f"it is {weight.dtype} on {weight.device}, and the fast kernels take float32 on the CPU"
    if weight.count_nonzero() > _DENSEST * weight.numel() and not is_depthwise(layer):
        return f"sparse would be slower with under {1 - _DENSEST:.0%} zeros"
    return None
