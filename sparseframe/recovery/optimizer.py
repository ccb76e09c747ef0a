"""Adam, with rates that follow each tensor's size and each channel's gradients, so one setting suits any model."""

import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from sparseframe.errors import TensorError
from sparseframe.layers.sparse.zeroing import zero_outside
from sparseframe.model.process_group import ProcessGroup
from sparseframe.recovery.student import Student

_BETAS = 0.9, 0.99
_EPSILON = 1e-12  # the gradients of a mean relative error are far below Adam's usual 1e-8
_WARM_UP = 4  # steps
_LEAST_SIZE = 0.02  # of a bias or a norm's scale, which may start at zero
_MOST_BOOST = 2.0  # of a channel's rate over the typical channel's


class Optimizer:
    """A step moves a typical weight by up to about `rate` times the root mean square of its tensor's kept weights.

    A pruned weight never gets a gradient, so it stays zero exactly. `state` is all that a resumed run needs.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter], student: Student, rate: float) -> None:
        self._parameters = parameters
        self._masks = {key: student.masks[key].to(p.device) for key, p in parameters.items() if key in student.masks}
        self.state = dict[str, Tensor]()
        self._channels = {key: student.channels(key) for key in parameters}
        for key, parameter in parameters.items():
            size = parameter.detach().norm() / max(1, int(parameter.count_nonzero())) ** 0.5
            is_vector = parameter.dim() < 2 and not key.endswith("values")
            self.state[f"rate/{key}"] = rate * size.clamp(min=_LEAST_SIZE * is_vector)
            self.state[f"step/{key}"] = torch.zeros((), dtype=torch.float32, device="cpu")
            self.state |= {f"{name}/{key}": torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}

    @contextmanager
    def training(self) -> Iterator[None]:
        for parameter in self._parameters.values():
            parameter.requires_grad_()
        yield
        for parameter in self._parameters.values():
            parameter.requires_grad_(False).grad = None

    def share_gradients(self, group: ProcessGroup) -> None:
        """Give every rank the sum of all ranks' gradients. Adam's step does not depend on their scale."""
        if group.size == 1:
            return
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters.values()]
        group.add_up(*gradients)
        for parameter, gradient in zip(self._parameters.values(), gradients, strict=True):
            parameter.grad = gradient

    def descend(self, loss: Tensor, number: int, fraction: float, group: ProcessGroup) -> bool:
        """A backward pass, which `step` is to follow. Returns whether any gradient came.

        On a single rank, each parameter moves as soon as its gradient is whole, so that those never pile up.
        """
        came = list[str]()

        def receive(key: str, parameter: Tensor) -> None:
            came.append(key)
            if group.size == 1:
                self.step(number, fraction, key)

        with ExitStack() as hooks:
            for key, parameter in self._parameters.items():
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(functools.partial(receive, key)))
            loss.backward(inputs=[*self._parameters.values()])
        return bool(came)

    @torch.no_grad()
    def step(self, number: int, fraction: float, *keys: str) -> None:
        """The rate rises over the first steps, and falls along a cosine as `fraction` goes to one."""
        pace = min(1, (number + 1) / _WARM_UP) * (1 + math.cos(math.pi * fraction)) / 2
        for key in keys or self._parameters:
            parameter = self._parameters[key]
            gradient = parameter.grad
            if gradient is None:
                continue
            if key in self._masks:
                zero_outside(gradient, self._masks[key])
            count = float(self.state[f"step/{key}"].add_(1))
            mean = self.state[f"exp_avg/{key}"].lerp_(gradient, 1 - _BETAS[0])
            squares = self.state[f"exp_avg_sq/{key}"].lerp_(gradient.square_(), 1 - _BETAS[1])
            divisor = torch.add(squares, _EPSILON**2, out=gradient).sqrt_()
            for axis in range(2 if parameter.dim() >= 2 else 0):
                divisor.mul_(_stiffness(squares.sum([k for k in range(squares.dim()) if k != axis], keepdim=True)))
            for channels, length in self._channels[key]:
                divisor.mul_(
                    _stiffness(squares.new_zeros(length).index_add_(0, channels, squares)).index_select(0, channels)
                )
            correction = math.sqrt(1 - _BETAS[1] ** count) / (1 - _BETAS[0] ** count)
            parameter.addcdiv_(mean, divisor, value=-pace * correction * float(self.state[f"rate/{key}"]))
            parameter.grad = None


def _stiffness(sums: Tensor) -> Tensor:
    """The size of each channel's gradients over the median channel's, from the sums of their squares.

    Adam moves all weights equally far. On the few channels with huge activations, that is mostly noise in the output.
    """
    typical = sums.where(sums > 0, math.nan).nanmedian().nan_to_num(1.0)
    return (sums / typical).sqrt_().clamp_(min=1 / _MOST_BOOST)


def check_finite(parameters: list[Tensor], where: str, group: ProcessGroup) -> None:
    broken = not all(parameter.isfinite().all() for parameter in parameters)
    if group.add_up(torch.tensor([float(broken)])).any():
        raise TensorError(f"{where} gave NaN or infinity: check the data and the teacher, or lower the pace")
