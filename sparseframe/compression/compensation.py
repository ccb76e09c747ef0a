"""Rounds weights so that later ones make up for the error of earlier ones: Frantar et al., "GPTQ", 2022."""

from collections.abc import Collection
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from sparseframe.calibration.blocks import plainly
from sparseframe.calibration.data import Data, spread_sample
from sparseframe.calibration.statistics import Statistics
from sparseframe.calibration.sweep import Sweep
from sparseframe.errors import located
from sparseframe.layers.convolution.layer import is_convolution, is_plain_convolution
from sparseframe.layers.low_precision.choice import RoundedWeight
from sparseframe.layers.precision import Precision, round_weight
from sparseframe.model import layer_types, layers, paging
from sparseframe.model.fast_matmul import matmul
from sparseframe.model.heap import trim_at_times
from sparseframe.model.reports import Progress
from sparseframe.model.selection import Candidate, is_pruned

BATCHES = 16
_LEAST_DAMPING = 0.01
_DAMPING = 0.1  # with as many samples as inputs
_AT_ONCE = 128  # inputs, whose errors are passed on in one matmul
_BAND = 2**21  # weights


def can_compensate(layer: Any, precision: Precision) -> bool:
    """Convolutions with groups, and compressed layers, are rounded to the nearest."""
    return layers.is_linear(layer) or (is_plain_convolution(layer) and layer.groups == 1 and not precision.group_size)


def compensated_weights(
    model: nn.Module, chosen: Collection[Candidate], precision: Precision, data: Data, progress: Progress
) -> dict[nn.Module, RoundedWeight]:
    """For those of the dense layers that the data reaches."""
    weights = {candidate.slot: candidate.axes for candidate in chosen}
    found = {}
    done = 0
    progress("round", done, len(weights))
    with plainly(model):
        sample = attrs.evolve(data, batches=spread_sample(data, BATCHES))
        for block in Sweep(model, sample, weights, hessian=True, in_turn=False):
            for slot, statistics in block.items():
                trim_at_times()
                if statistics is not None:
                    with located(slot.label):
                        weight = compensated(layer_types.as_matrix(slot.module).detach(), precision, statistics)
                    if is_convolution(slot.module):
                        weight = attrs.evolve(weight, codes=layer_types.as_weight(slot.module, weight.codes).flatten(1))
                    found[slot.module] = attrs.evolve(weight, codes=paging.beside(slot.weight, weight.codes))
            done += len(block)
            if block:
                progress("round", done, len(weights))
            block.clear()
            statistics = None
    return found


def compensated(matrix: Tensor, precision: Precision, statistics: Statistics) -> RoundedWeight:
    """Zeros stay zero. A row that would come out worse on the data than by rounding to the nearest gets that."""
    order, factor = _factored(statistics)
    importance = torch.empty_like(factor[0]).index_copy_(0, order, factor.diagonal().square())
    codes, scales = round_weight(matrix, precision, importance)
    groups = order // (precision.group_size or len(order))

    def harm(errors: Tensor) -> Tensor:
        return matmul(errors.T, factor.T).square_().sum(1)

    height = max(_AT_ONCE, _BAND // len(order))
    for rows, nearest, own in zip(matrix.split(height), codes.split(height), scales.split(height), strict=True):
        trim_at_times()
        steps = own.T.float()[groups]
        exact = (rows.T[order] / steps).float().nan_to_num_(0, 0, 0)
        found = _in_turn(exact, steps, factor, precision.limits)
        is_better = harm((found - exact).mul_(steps)) < harm((nearest.T[order] - exact).mul_(steps))
        nearest[:, order] = found.T.to(torch.int8).where(is_better[:, None], nearest[:, order])
    return RoundedWeight(codes, scales, precision, is_pruned(matrix))


def _factored(statistics: Statistics) -> tuple[Tensor, Tensor]:
    """The inputs from the least to the largest, and the lower L of their damped Hessian L L'."""
    assert statistics.hessian is not None
    squares = statistics.squares[0]
    typical = squares[squares > 0].median().nan_to_num(1)
    damping = (squares + typical) * (_LEAST_DAMPING + _DAMPING * len(squares) / statistics.samples)
    norms, order = (squares + damping).sqrt().sort(descending=True, stable=True)
    norms, order = norms.flip(0), order.flip(0)
    correlations = statistics.hessian[0][order[:, None], order].div_(norms).div_(norms[:, None]).float()
    factor = torch.linalg.cholesky(correlations.fill_diagonal_(1).T, out=correlations.T)
    return order, factor.mul_((norms / norms[-1]).float()[:, None])


def _in_turn(exact: Tensor, steps: Tensor, factor: Tensor, limits: tuple[int, int]) -> Tensor:
    """With a row for each input, from the last to the first. Input j takes on L[i, j] / L[j, j] of each error i."""
    inverses = (steps * factor.diagonal()[:, None]).reciprocal_().where(exact != 0, 0)
    codes = torch.empty_like(exact)
    errors = torch.zeros_like(exact)
    for end in range(len(exact), 0, -_AT_ONCE):
        start = max(0, end - _AT_ONCE)
        earlier = factor[end:, start:end].T @ errors[end:]
        for j in range(end - 1, start - 1, -1):
            passed = earlier[j - start].addmv_(errors[j + 1 : end].T, factor[j + 1 : end, j])
            torch.addcmul(exact[j], passed, inverses[j], out=codes[j]).round_().clamp_(*limits)
            torch.mul(exact[j] - codes[j], steps[j], out=errors[j])
    return codes
