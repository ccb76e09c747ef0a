"""Tells whether a subclass of `nn.Linear` with a forward of its own, such as Falcon's, computes the plain matmul."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparseframe.model.weight_view import function_name

_INPUTS, _OUTPUTS = 24, 8
_USUAL = {*vars(nn.Module()), "in_features", "out_features"}
_USUAL |= {"_call_impl", "_replicate_for_data_parallel", "_is_hf_initialized"}
_FUNCTIONS = {"linear", "matmul", "__matmul__", "T", "t", "mT", "transpose", "add", "add_"}
_verdicts: dict[Any, bool] = {}


def computes_matmul(layer: nn.Module) -> bool:
    """It must hold nothing but a weight and a bias, and take one argument.

    It may call only what a matmul needs. So it cannot look at a shape, a dtype or a value, and one input tells all.
    """
    is_bare = layer._parameters.keys() == {"weight", "bias"} and layer._buffers.keys() <= {"weight_mask"}
    if not is_bare or layer._modules or not vars(layer).keys() <= _USUAL:
        return False
    key = type(layer), layer._parameters["bias"] is None
    if key not in _verdicts:
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            try:
                takes_one = len(inspect.signature(layer.forward).parameters) == 1
                _verdicts[key] = takes_one and _passes(layer, training=False) and _passes(layer, training=True)
            except Exception:  # then it needs more than a matmul does
                _verdicts[key] = False
    return _verdicts[key]


class _OnlyMatmuls(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if function_name(func) not in _FUNCTIONS:
            raise NotImplementedError
        return func(*args, **kwargs or {})


def _passes(layer: nn.Module, *, training: bool) -> bool:
    """On a small copy."""
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    x, weight, bias = drawn(2, 3, _INPUTS), drawn(_OUTPUTS, _INPUTS), drawn(_OUTPUTS)
    parameters: Any = {"weight": weight, "bias": None if layer._parameters["bias"] is None else bias}
    expected = nn.functional.linear(x, **parameters)
    small: Any = object.__new__(type(layer))
    vars(small).update(vars(layer), in_features=_INPUTS, out_features=_OUTPUTS, training=training)
    vars(small).update(_parameters=parameters, _buffers={})
    before = dict(vars(small))
    with _OnlyMatmuls():
        found = small.forward(x)
    return found.shape == expected.shape and torch.allclose(found, expected, atol=1e-4) and vars(small) == before
