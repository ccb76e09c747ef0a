"""Adam, with rates that follow each tensor's size, so that one setting suits any model."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from sparseframe.training.zeroing import zero_outside

_BETAS = 0.9, 0.99
_EPSILON = 1e-12  # the gradients of a mean relative error are far below Adam's usual 1e-8
_WARM_UP = 4  # steps
_LEAST_SIZE = 0.02  # of a bias or a norm's scale, which may start at zero


class Optimizer:
    """A step moves a weight by up to about `rate` times the root mean square of its tensor's kept weights.

    A pruned weight never gets a gradient, so it stays zero exactly. `state` is all that a resumed run needs.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter], masks: Mapping[str, Tensor], rate: float) -> None:
        self._parameters, self._masks, self.state = parameters, masks, dict[str, Tensor]()
        self._adam = torch.optim.Adam(
            [{"params": [p], "key": key} for key, p in parameters.items()], betas=_BETAS, eps=_EPSILON, fused=True
        )
        for key, parameter in parameters.items():
            size = parameter.detach().norm() / max(1, int(parameter.count_nonzero())) ** 0.5
            is_vector = key not in masks and not key.endswith("values")
            self.state[f"rate/{key}"] = rate * size.clamp(min=_LEAST_SIZE * is_vector)
            own = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self._adam.state[parameter] = own | {"step": torch.zeros((), dtype=torch.float32, device=parameter.device)}
            self.state |= {f"{name}/{key}": tensor for name, tensor in self._adam.state[parameter].items()}

    @contextmanager
    def training(self) -> Iterator[None]:
        for parameter in self._parameters.values():
            parameter.requires_grad_()
        yield
        for parameter in self._parameters.values():
            parameter.requires_grad_(False).grad = None

    def step(self, number: int, fraction: float) -> None:
        """The rate rises over the first steps, and falls along a cosine as `fraction` goes to one."""
        pace = min(1, (number + 1) / _WARM_UP) * (1 + math.cos(math.pi * fraction)) / 2
        for group in self._adam.param_groups:
            key, parameter = group["key"], group["params"][0]
            group["lr"] = pace * float(self.state[f"rate/{key}"])
            if parameter.grad is not None and key in self._masks:
                zero_outside(parameter.grad, self._masks[key])
        self._adam.step()
        self._adam.zero_grad()
