"""The least-squares problem that SparseGPT and ADMM both solve: keep a layer's output on the calibration data."""

from collections.abc import Callable

import torch
from torch import Tensor

import sparseframe as sf
from sparseframe_pruners.smoothing import smoothed_squares, without_faint_inputs

Pattern = sf.NM | sf.Unstructured | sf.Blocks
Select = Callable[[Tensor, Pattern], Tensor]

_MIN_RAISED_DAMPING = 1e-4
_MAX_DAMPING = 1e4
_DEAD_INPUT = 1e-8  # the norm given to an input that is always zero, as a fraction of the largest


class Problem:
    """A layer whose inputs are scaled to the same norm, so that one damping suits them all.

    `weight` is (groups, outputs of a group, inputs), and `hessian` (groups, inputs, inputs) with a unit diagonal.
    """

    def __init__(self, weight: Tensor, statistics: sf.Statistics, damping: float, smoothing: float) -> None:
        if statistics.hessian is None:
            raise sf.ConfigError("this pruner needs statistics with a Hessian")
        squares = smoothed_squares(statistics, smoothing)
        norms = (without_faint_inputs(squares, weight) if smoothing else squares).sqrt()[:, None]
        self._norms = torch.where(norms > 0, norms, float(norms.max()) * _DEAD_INPUT or 1.0)
        self._notes = statistics.notes
        self._dtype = weight.dtype
        self.damping = damping
        self.weight = weight.view(len(norms), -1, weight.shape[1]) * self._norms
        self.hessian = (statistics.hessian / self._norms).div_(self._norms.mT)
        self.hessian.diagonal(dim1=1, dim2=2).fill_(1)
        if statistics.samples < int(statistics.squares[0].count_nonzero()):
            statistics.notes.append(f"a damping of {damping:g} makes up for the missing samples")

    def cholesky(self, hessian: Tensor, shift: float = 0) -> Tensor:
        """Return the lower Cholesky factor of `hessian` plus damping and `shift`. Damping rises until there is one."""
        asked = self.damping
        while self.damping <= _MAX_DAMPING:
            hessian.diagonal(dim1=1, dim2=2).fill_(1 + self.damping + shift)
            factor, failed = torch.linalg.cholesky_ex(hessian)
            if not failed.any() and factor.diagonal(dim1=1, dim2=2).min() ** 2 > _MIN_RAISED_DAMPING / 2:
                if self.damping != asked:
                    self._notes.append(f"damping was raised to {self.damping:g} to invert its Hessian")
                return factor  # type: ignore[no-any-return]
            self.damping = max(10 * self.damping, _MIN_RAISED_DAMPING)
        raise sf.TensorError("the Hessian of its inputs cannot be inverted with any damping")

    def unscaled(self, weight: Tensor) -> Tensor:
        """Turn a solution back into the layer's weight matrix."""
        return (weight / self._norms).flatten(0, 1).to(self._dtype)
