"""Rounds weights so that later ones make up for the error of earlier ones: Frantar et al., "GPTQ", 2022."""

from collections.abc import Collection

import attrs
import torch
from torch import Tensor, nn

from sparseframe.calibration.blocks import plainly
from sparseframe.calibration.data import Data, spread_sample
from sparseframe.calibration.statistics import Statistics
from sparseframe.calibration.sweep import Sweep
from sparseframe.errors import located
from sparseframe.layers.low_precision.choice import RoundedWeight
from sparseframe.layers.precision import Precision
from sparseframe.model import layers
from sparseframe.model.fast_matmul import matmul
from sparseframe.model.reports import Progress
from sparseframe.model.selection import Candidate

BATCHES = 16
_LEAST_DAMPING = 0.01
_DAMPING = 0.1  # with as many samples as inputs
_AT_ONCE = 128  # inputs, whose errors are passed on in one matmul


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
                if statistics is not None:
                    with located(slot.label):
                        found[slot.module] = compensated(layers.matrix(slot.module).detach(), precision, statistics)
            done += len(block)
            if block:
                progress("round", done, len(weights))
    return found


def compensated(matrix: Tensor, precision: Precision, statistics: Statistics) -> RoundedWeight:
    """Zeros stay zero. A row that would come out worse on the data than by rounding to the nearest gets that."""
    assert statistics.hessian is not None
    nearest = RoundedWeight.of(matrix, precision)
    inputs = matrix.shape[1]
    steps = nearest.scales.repeat_interleave(min(precision.group_size or inputs, inputs), 1)[:, :inputs]
    exact = (matrix.float() / steps).nan_to_num_(0, 0, 0)
    hessian = _damped(statistics)
    order = hessian.diagonal().argsort(descending=True, stable=True)
    codes = torch.empty_like(exact)
    codes[:, order] = _in_turn(exact[:, order].T.contiguous(), steps[:, order].T, hessian[order][:, order]).T

    def harm(found: Tensor) -> Tensor:
        errors = (found - exact).mul_(steps)
        return torch.linalg.vecdot(matmul(errors, hessian), errors)  # type: ignore[no-any-return]

    is_better = harm(codes) < harm(nearest.codes.float())
    return attrs.evolve(nearest, codes=codes.to(torch.int8).where(is_better[:, None], nearest.codes))


def _damped(statistics: Statistics) -> Tensor:
    assert statistics.hessian is not None
    squares = statistics.squares[0]
    size = squares.max().clamp(min=1e-30)
    typical = squares[squares > 0].median().nan_to_num(1)
    hessian = statistics.hessian[0].clone()
    hessian.diagonal().add_(squares + typical, alpha=_LEAST_DAMPING + _DAMPING * len(squares) / statistics.samples)
    return hessian.div_(size).float()


def _in_turn(exact: Tensor, steps: Tensor, hessian: Tensor) -> Tensor:
    """With a row for each input. For H = U U' with an upper U, input j takes on U[i, j] / U[j, j] of each error i."""
    norms = hessian.diagonal().sqrt()
    upper = torch.linalg.cholesky((hessian / norms / norms[:, None]).flip(0, 1)).flip(0, 1) * norms[:, None]
    shares = (upper / upper.diagonal()).T.contiguous()
    inverses = steps.reciprocal().where(exact != 0, 0).contiguous()
    codes = torch.empty_like(exact)
    errors = torch.zeros_like(exact)
    for start in range(0, len(exact), _AT_ONCE):
        earlier = shares[start : start + _AT_ONCE, :start] @ errors[:start]
        for j, passed in enumerate(earlier, start):
            passed.addmv_(errors[start:j].T, shares[j, start:j])
            torch.addcmul(exact[j], passed, inverses[j], out=codes[j]).round_().clamp_(-127, 127)
            torch.mul(exact[j] - codes[j], steps[j], out=errors[j])
    return codes
