"""Tells whether a subclass of `nn.Linear` with a forward of its own, such as Falcon's, computes the plain matmul."""

import inspect
import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

_INPUTS, _OUTPUTS = 24, 8
_SETTINGS = type(None), bool, int, float, str
_NOT_ITS_OWN = frozenset(vars(nn.Module())) | {
    "in_features",
    "out_features",
    "_call_impl",
    "_replicate_for_data_parallel",
}
_verdicts: dict[Any, bool] = {}


def computes_matmul(layer: nn.Module) -> bool:
    """It must have nothing but a weight, a bias and plain settings, and take one argument."""
    settings = {name: value for name, value in vars(layer).items() if name not in _NOT_ITS_OWN}
    is_bare = layer._parameters.keys() == {"weight", "bias"} and layer._buffers.keys() <= {"weight_mask"}
    if not is_bare or layer._modules or not all(isinstance(value, _SETTINGS) for value in settings.values()):
        return False
    key = type(layer), layer._parameters["bias"] is None, *settings.items()
    if key not in _verdicts:
        with torch.inference_mode(False), torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
            try:
                _verdicts[key] = len(inspect.signature(layer.forward).parameters) == 1 and all(_trials(layer))
            except Exception:  # then it needs more than a matmul does
                _verdicts[key] = False
    return _verdicts[key]


def _trials(layer: nn.Module) -> Iterator[bool]:
    """On a small copy, in both modes, and at sizes that would show any rounding or limit."""
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    small: Any = object.__new__(type(layer))
    weight, bias = nn.Parameter(drawn(_OUTPUTS, _INPUTS)), nn.Parameter(drawn(_OUTPUTS))
    parameters: Any = {"weight": weight, "bias": None if layer._parameters["bias"] is None else bias}
    vars(small).update(vars(layer), in_features=_INPUTS, out_features=_OUTPUTS)
    vars(small).update(_parameters=parameters, _buffers={})
    for small.training, size, leading in itertools.product((False, True), (1e-3, 1e5), ((3,), (2, 3))):
        x = drawn(*leading, _INPUTS) * size
        before = dict(vars(small))
        found, expected = small.forward(x.clone()), nn.functional.linear(x, **parameters)
        has_form = (found.shape, found.dtype) == (expected.shape, expected.dtype)
        yield has_form and bool((found - expected).norm() < 1e-5 * expected.norm()) and vars(small) == before
    with suppress(RuntimeError):  # one that casts takes inputs that a compressed layer would refuse
        small.forward(drawn(3, _INPUTS).bfloat16())
        yield False
