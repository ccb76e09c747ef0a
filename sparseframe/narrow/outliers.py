"""Measures what rounding its inputs to int8 does to each layer's output."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.activations.collector import Collector
from sparseframe.calibration.data import prepare
from sparseframe.calibration.fisher import spread_sample
from sparseframe.calibration.padding import Padding
from sparseframe.calibration.products import FastProducts, product
from sparseframe.errors import TensorError
from sparseframe.model import input_filters, layers
from sparseframe.model.batch import evaluating, explained
from sparseframe.reports import Progress
from sparseframe.sparse.compressed import any_matrix
from sparseframe.sparse.precision import round_inputs
from sparseframe.team import Team

_BATCHES, _ROWS_OF_A_BATCH = 8, 64
_OUTLIER = 8  # times the typical channel's size


def input_errors(
    model: nn.Module, names: Mapping[nn.Module, str], data: Iterable[Any], progress: Progress
) -> dict[nn.Module, float]:
    """For each layer that the data reaches: the mean over rows of the error in the output, relative to its size.

    That size leaves out the channels that are outliers, or they would hide the loss of all the others.
    """
    twin, errors = layers.detached_twin(model)[0], dict[nn.Module, list[Tensor]]()
    twins = dict(zip(model.modules(), twin.modules(), strict=True))
    generator = torch.Generator().manual_seed(0)  # a fixed stride would see the same places of every text

    def watch(layer: nn.Module, x: Tensor) -> Tensor:
        rows = padding.dropped_from(x, x.dim() - 1, names[layer]).reshape(-1, x.shape[-1]).float()
        if not rows.isfinite().all():
            raise TensorError(f"{names[layer]}: its input holds NaN or infinity on the data")
        rows = rows[torch.randperm(len(rows), generator=generator, device="cpu")[:_ROWS_OF_A_BATCH]]
        if len(rows):
            errors.setdefault(layer, []).append(_errors(rows, any_matrix(layer)))
        return x

    for module in twins.values():
        input_filters.remove(module, Collector)
    for layer in names:
        input_filters.Tap(functools.partial(watch, layer)).attach(twins[layer])
    batches = spread_sample(prepare(model, data, Team.current(False)), _BATCHES)
    for done, batch in enumerate(batches):
        progress("calibrate", done, len(batches))
        padding = Padding(twin, batch)
        with evaluating(twin), FastProducts(), explained(batch):
            batch.run(twin)
    progress("calibrate", len(batches), len(batches))
    return {layer: float(torch.cat(own).mean()) for layer, own in errors.items()}


def _errors(rows: Tensor, weight: Tensor) -> Tensor:
    sizes = rows.square().mean(0).sqrt()
    usual = rows.where(sizes <= _OUTLIER * sizes[sizes > 0].median().nan_to_num(0), 0)
    both = product(torch.cat([torch.mul(*round_inputs(rows)) - rows, usual]), weight.detach().float())
    changes, signals = both.norm(dim=1).chunk(2)
    return (changes / signals).nan_to_num(0).clamp(max=1).cpu()  # type: ignore[no-any-return]
