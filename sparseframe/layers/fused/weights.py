"""Reads the layers' weights for the fused kernels."""

from typing import Any

import torch
from torch import Tensor

from sparseframe.layers.fused.packing import Matrix, Packed, pack
from sparseframe.layers.fused.plan import Linear, Projection
from sparseframe.layers.linear import any_matrix
from sparseframe.layers.low_precision.linear import LowPrecisionLinear
from sparseframe.layers.removed import RemovedLinear


class PackedWeights:
    """Packs each projection once, however many programs use it."""

    def __init__(self) -> None:
        self._known: dict[Any, tuple[Packed, Any]] = {}

    def __call__(self, projection: Projection, gain: Tensor | None = None) -> Packed:
        holder = projection.linear.holder
        key = id(holder), projection.rows, None if gain is None else gain.numpy().tobytes()
        if key not in self._known:
            with torch.no_grad():
                self._known[key] = pack(_matrix(projection, gain)), holder  # which keeps its id taken
        return self._known[key][0]


def _matrix(projection: Projection, gain: Tensor | None) -> Matrix:
    values, scales, bias = _tensors(projection.linear)
    precision = getattr(projection.linear.layer, "precision", None)
    rows = torch.tensor(projection.rows, device="cpu")
    ones = torch.ones(len(rows), dtype=torch.float32, device="cpu")
    factors = ones if gain is None else gain.detach()
    return Matrix(
        values=values.detach()[rows],
        scales=(scales[rows] if scales is not None and scales.numel() else ones[:, None]) * factors[:, None],
        bias=ones * 0 if bias is None else bias.detach()[rows] * factors,
        group_size=precision and precision.group_size,
        is_integer=bool(precision and precision.activations),
    )


def _tensors(linear: Linear) -> tuple[Any, Tensor | None, Any]:
    layer = linear.layer
    if layer is None:
        return linear.weight, None, linear.bias
    if isinstance(layer, LowPrecisionLinear):
        rounded = layer.rounded()
        return rounded.codes.to_dense(), rounded.scales.float(), layer.bias
    if isinstance(layer, RemovedLinear):  # the kernel reads no input where there is no weight
        return torch.zeros(layer.out_features, 1, dtype=torch.float32, device="cpu"), None, layer.bias
    return any_matrix(layer), None, layer.bias
