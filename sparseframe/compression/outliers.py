"""Measures what rounding its inputs to int8 does to each layer's output."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.calibration.data import Data, spread_sample
from sparseframe.errors import TensorError
from sparseframe.layers.convolution.form import rounded_inputs
from sparseframe.layers.convolution.layer import is_convolution
from sparseframe.layers.linear import any_matrix
from sparseframe.layers.precision import round_inputs
from sparseframe.model import input_filters
from sparseframe.model.batch import evaluating, explained
from sparseframe.model.compressed import as_dense_layer
from sparseframe.model.fast_matmul import FastMatmuls, matmul
from sparseframe.model.padding import Padding
from sparseframe.model.reports import Progress, tracked

_BATCHES = 8
_ROWS_OF_A_BATCH = 64
_IMAGES_OF_A_BATCH = 2
_FEWEST_VALUES = 16  # of a channel, to tell how it varies
_FAINT = 1e-4  # of the typical variance
_OUTLIER = 8  # times the typical channel's size


def input_errors(
    model: nn.Module, names: Mapping[nn.Module, str], data: Data, progress: Progress | None
) -> dict[nn.Module, float]:
    """For each layer that the data reaches: the mean over rows or images of the relative error in the output.

    The output's size leaves out the channels that are outliers, or they would hide the loss of all the others.
    """
    copy_of = input_filters.unobserved_copies(model)
    copied = copy_of[model]
    errors: dict[nn.Module, list[Tensor]] = {}
    generator = torch.Generator().manual_seed(0)  # a fixed stride would see the same positions of every text

    def watch(layer: Any, x: Tensor) -> Tensor:
        if is_convolution(layer):
            rows, count = x.reshape(-1, *x.shape[1 - layer.weight.dim() :]).float(), _IMAGES_OF_A_BATCH
        else:
            rows = padding.dropped_from(x, x.dim() - 1, names[layer]).reshape(-1, x.shape[-1]).float()
            count = _ROWS_OF_A_BATCH
        if not rows.isfinite().all():
            raise TensorError(f"{names[layer]}: its input holds NaN or infinity on the data")
        rows = rows[torch.randperm(len(rows), generator=generator, device="cpu")[:count]]
        if len(rows):
            errors.setdefault(layer, []).append(
                (_convolution_errors if is_convolution(layer) else _errors)(rows, layer)
            )
        return x

    for layer in names:
        input_filters.Tap(functools.partial(watch, layer)).attach(copy_of[layer])
    batches = spread_sample(data, _BATCHES)
    for batch in tracked(batches, "calibrate", progress):
        padding = Padding(copied, batch)
        with evaluating(copied), FastMatmuls(), explained(batch):
            batch.run(copied)
    return {layer: float(torch.cat(own).mean()) for layer, own in errors.items()}


def _convolution_errors(images: Tensor, layer: Any) -> Tensor:
    """Each output channel counts alike, by how much it varies, since a batch norm mostly follows."""
    weight = layer.weight.detach().float()
    inputs = torch.cat([rounded_inputs(images, weight.shape[2:].numel()) - images, images])
    changes, outputs = as_dense_layer(layer)._conv_forward(inputs, weight, None).flatten(2).chunk(2)  # type: ignore[operator]
    variances = (
        outputs.var((0, 2), correction=0) if outputs[:, 0].numel() >= _FEWEST_VALUES else outputs.square().mean((0, 2))
    )
    typical = variances[variances > 0].median().nan_to_num(1)
    return (changes.square().mean(2) / (variances + _FAINT * typical)).mean(1).sqrt().clamp(max=1).cpu()  # type: ignore[no-any-return]


def _errors(rows: Tensor, layer: Any) -> Tensor:
    sizes = rows.square().mean(0).sqrt()
    usual = rows.where(sizes <= _OUTLIER * sizes[sizes > 0].median().nan_to_num(0), 0)
    both = matmul(torch.cat([torch.mul(*round_inputs(rows)) - rows, usual]), any_matrix(layer).detach().float())
    changes, signals = both.norm(dim=1).chunk(2)
    return (changes / signals).nan_to_num(0).clamp(max=1).cpu()  # type: ignore[no-any-return]
