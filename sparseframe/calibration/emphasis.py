"""Measures how much each token and each output of a layer matters to the model's output. A pixel is a token."""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.calibration.data import Data
from sparseframe.calibration.devices import on_device
from sparseframe.calibration.fisher import Objective
from sparseframe.errors import TensorError, describe, is_out_of_memory
from sparseframe.model import layer_types, layers
from sparseframe.model.batch import Batch
from sparseframe.model.fast_matmul import FastMatmuls, matmul
from sparseframe.model.reports import Progress, tracked

_PIXELS_OF_AN_IMAGE = 192  # that are read, unless the images are few
_SAMPLES_FOR_AN_INPUT = 32


class NoGradient(TensorError):
    """The model's output cannot be differentiated."""


def backward_passes(
    model: nn.Module,
    data: Data,
    objective: Objective,
    names: Collection[str],
    watch: Callable[[Batch, str, Tensor], Callable[[Tensor], None]],
    progress: Progress,
) -> None:
    """One for each batch. `watch` gets each of those layers' names and inputs, and returns a hook for its gradient."""
    copied = layers.detached_copy(model)[0]
    generator = torch.Generator().manual_seed(data.group.rank)
    zero = torch.zeros((), device="cpu", requires_grad=True)  # all gradients lead here, and none to a weight

    def hook(name: str, layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        shifted = output + zero
        if shifted.requires_grad:
            shifted.register_hook(watch(batch, name, next(iter((*args, *kwargs.values())))))
        return shifted

    for name in names:
        copied.get_submodule(name).register_forward_hook(functools.partial(hook, name), with_kwargs=True)
    for batch in tracked(data.batches, "weigh", progress):
        try:
            with FastMatmuls(), on_device(copied):
                loss = objective.random_loss(copied, batch, generator)
                if loss.requires_grad:
                    loss.backward(inputs=[zero])
        except Exception as error:
            cause = "there is not the memory" if is_out_of_memory(error) else describe(error)
            raise NoGradient(f"the model cannot be differentiated ({cause})") from error


class Emphasis:
    """It takes one backward pass for each batch. The layers go by their names.

    `outputs` has the mean over the batches of the sum over their tokens of g g', for the gradient g at a layer's
    output: all of it for the layers in `whole`, and else its diagonal. An error e costs about e' outputs e.
    `first_token_only` has the layers of which the model reads only each sequence's first output.
    """

    def __init__(
        self,
        model: nn.Module,
        data: Data,
        objective: Objective,
        names: Collection[str],
        whole: Collection[str],
        progress: Progress,
    ) -> None:
        self.outputs = dict[str, Tensor]()
        self._tokens = dict[tuple[Batch, str], Tensor]()
        self._fewest_pixels = dict[str, int]()  # of a batch, for each convolution
        for name in names:
            layer = model.get_submodule(name)
            weight = layer_types.as_matrix(layer)
            if layer_types.is_convolution(layer):
                self._fewest_pixels[name] = _SAMPLES_FOR_AN_INPUT * weight.shape[1] // max(1, data.most)
            shape = (len(weight),) * (1 + (name in whole))
            self.outputs[name] = weight.new_zeros(shape, dtype=torch.promote_types(weight.dtype, torch.float32))
        group = data.group
        counts = group.gather(lambda: self._measure(model, data, objective, progress))
        group.add_up(*self.outputs.values())
        if not all(each.isfinite().all() for each in self.outputs.values()):
            raise NoGradient("the model's output has no finite gradient on the data")
        if not any(each.any() for each in self.outputs.values()):
            raise NoGradient("no gradient reaches the layers from the model's output")
        for each in self.outputs.values():
            each /= sum(counts)
        first, later = zip(*group.gather(self._readings), strict=True)
        self.first_token_only: set[str] = set.union(*first) - set.union(*later)

    def of_tokens(self, batch: Batch, name: str) -> Tensor | None:
        """The size of the gradient at each of the layer's tokens, or None if that tells nothing.

        Its square would be the true weight, and leave too few tokens that count. Of many pixels, only a
        sample is not zero.
        """
        sizes = self._tokens.get((batch, name)) if self.outputs[name].any() else None
        if sizes is None or name not in self._fewest_pixels:
            return sizes
        return sizes / self.outputs[name].sum().sqrt()  # those of an untrained network would underflow in a Hessian

    def _measure(self, model: nn.Module, data: Data, objective: Objective, progress: Progress) -> int:
        def watch(batch: Batch, name: str, x: Tensor) -> Callable[[Tensor], None]:
            return functools.partial(self._note, batch, name)

        backward_passes(model, data, objective, self.outputs, watch, progress)
        return len(data.batches)

    def _note(self, batch: Batch, name: str, gradient: Tensor) -> None:
        total = self.outputs[name]
        gradient = gradient.to(total.dtype)
        if name in self._fewest_pixels:
            squares = gradient.square()
            total += squares.sum((0, *range(2, gradient.dim()))).to(total)
            count = max(self._fewest_pixels[name], _PIXELS_OF_AN_IMAGE * len(gradient))
            self._tokens[batch, name] = _sampled(squares.sum(1).sqrt_().to(total), count)
            return
        sizes = gradient.norm(dim=-1)
        self._tokens[batch, name] = sizes.to(total)
        columns = gradient[sizes != 0].T.contiguous()
        with torch.autocast(gradient.device.type, enabled=False):
            total += (matmul(columns, columns) if total.dim() == 2 else columns.square().sum(1)).to(total)

    def _readings(self) -> tuple[set[str], set[str]]:
        """The layers that were read at the first of several tokens, and those that were read at any other."""
        first = set[str]()
        later = set[str]()
        for (_, name), sizes in self._tokens.items():
            if sizes.dim() != 2 or name in self._fewest_pixels or sizes[:, 1:].any():
                later.add(name)
            elif sizes.shape[1] > 1 and sizes.any():
                first.add(name)
        return first, later


def _sampled(sizes: Tensor, count: int) -> Tensor:
    """At most so many are left, each drawn by its size. On average they are as before."""
    if sizes.numel() <= count or not 0 < (total := float(sizes.sum())) < math.inf:
        return sizes
    order = torch.randperm(sizes.numel(), generator=torch.Generator().manual_seed(0), device="cpu").to(sizes.device)
    reached = (sizes.flatten()[order].cumsum(0) * (count / total)).round_()
    draws = reached.diff(prepend=reached.new_zeros(1))
    return torch.empty_like(draws).index_copy_(0, order, draws * (total / count)).view(sizes.shape)
