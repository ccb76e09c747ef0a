"""Gives batch norms the statistics of a changed model.

The data's own mean and variance would not do: it is too little, and unlike what training saw. So each statistic moves
as far as the change has moved it on the data, as in Frantar et al., "Optimal Brain Compression", 2022.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.calibration.data import Data, spread_sample
from sparseframe.calibration.devices import on_device
from sparseframe.errors import TensorError
from sparseframe.model import layers
from sparseframe.model.batch import explained
from sparseframe.model.fast_matmul import FastMatmuls
from sparseframe.model.reports import Progress, tracked

_BATCHES = 32
_EPSILON = 1e-5  # of a norm that does not say
_NEGLIGIBLE = 0.01  # of the running variance; a channel that varies less on the data tells nothing
_LARGEST_FACTOR = 1e4  # on a variance


def is_batch_norm(module: nn.Module) -> bool:
    """Also a detector's frozen one, which has a class of its own."""
    is_named = any("BatchNorm" in kind.__name__ for kind in type(module).__mro__)
    return is_named and all(
        getattr(module._buffers.get(name), "ndim", 0) == 1 for name in ("running_mean", "running_var")
    )


def batch_norms(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if is_batch_norm(module)}


class NormStatistics:
    """What the batch norms of a model get on the data, before it is changed."""

    def __init__(self, model: nn.Module, data: Data, progress: Progress) -> None:
        self._batches = spread_sample(data, _BATCHES)
        self._group = data.group
        self._progress = progress
        self._running = {
            name: (_wide(norm.running_mean).clone(), _wide(norm.running_var) + getattr(norm, "eps", _EPSILON))
            for name, norm in batch_norms(model).items()
        }
        self._sums: dict[tuple[int, str], Tensor] = {}
        self._group.gather(lambda: self._run(model, lambda k, name, norm, sums: self._sums.update({(k, name): sums})))

    def corrected(
        self, model: nn.Module, kept: Mapping[str, Tensor], fitted: Collection[str | None]
    ) -> Iterator[tuple[str, Tensor]]:
        """The keys and new values of the changed model's buffers. `kept` has the channels of norms that lost some.

        The `fitted` ones stay: a least-squares fit is right to lose some variance. One pass does, since each norm is
        corrected by the batches so far before the next one gets its input.
        """
        copied = layers.shallow_copy(model)
        norms = {name: norm for name, norm in batch_norms(copied).items() if name not in fitted}
        totals = {
            name: _wide(each.running_mean.new_zeros(2, 3, len(each.running_mean))) for name, each in norms.items()
        }

        def correct(name: str) -> None:
            mean, variance = (each[kept.get(name, slice(None))] for each in self._running[name])
            (old_mean, old), (new_mean, new) = map(_moments, totals[name])
            epsilon = getattr(norms[name], "eps", _EPSILON)
            factor = (new + _NEGLIGIBLE * variance) / (old + _NEGLIGIBLE * variance)
            factor = factor.nan_to_num(1)
            moved = (variance * factor.clamp(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)).clamp(min=epsilon)
            values = new_mean - (old_mean - mean) * (moved / variance).nan_to_num(1).sqrt(), moved - epsilon
            for key, value in zip(("running_mean", "running_var"), values, strict=True):
                norms[name]._buffers[key] = value.to(norms[name]._buffers[key])

        def see(number: int, name: str, norm: nn.Module, sums: Tensor) -> None:
            if name in norms and (number, name) in self._sums:
                totals[name] += torch.stack([self._sums[number, name][:, kept.get(name, slice(None))], sums])
                correct(name)

        if not norms:
            return
        self._group.gather(lambda: self._run(copied, see))
        self._group.add_up(*totals.values())
        for name in (name for name, total in totals.items() if total.any()):
            if not totals[name].isfinite().all():
                raise TensorError(f"{name}: its input holds NaN or infinity on the data")
            correct(name)
            yield from (
                (f"{name}.{key}".lstrip("."), getattr(norms[name], key)) for key in ("running_mean", "running_var")
            )

    def _run(self, model: nn.Module, see: Callable[[int, str, nn.Module, Tensor], object]) -> None:
        def hook(name: str, norm: Any, args: Any) -> None:
            if args and args[0].numel() and args[0].shape[1:2] == norm.running_mean.shape:
                see(number, name, norm, _sums(args[0]))

        with ExitStack() as hooks, FastMatmuls(), on_device(model):
            for name, norm in batch_norms(model).items():
                hooks.enter_context(norm.register_forward_pre_hook(functools.partial(hook, name)))
            for number, batch in enumerate(tracked(self._batches, "normalize", self._progress)):  # noqa: B007
                with explained(batch):
                    batch.run(model)


def _sums(x: Tensor) -> Tensor:
    """For each channel: the count of its values, their sum, and that of their squares."""
    axes = 0, *range(2, x.dim())
    mean = x.float().mean(axes, keepdim=True)
    variance = _wide((x - mean).square_().mean(axes))
    mean = _wide(mean.flatten())
    return torch.stack([torch.ones_like(mean), mean, variance + mean.square()]) * (x.numel() / x.shape[1])


def _wide(tensor: Tensor) -> Tensor:
    """On the CPU, since Apple's GPUs have no float64."""
    return tensor.cpu().double()


def _moments(sums: Tensor) -> tuple[Tensor, Tensor]:
    mean = sums[1] / sums[0]
    return mean, (sums[2] / sums[0] - mean.square()).clamp(min=0)
