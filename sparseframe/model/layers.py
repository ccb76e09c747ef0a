"""Linear layers as matrices of (outputs, inputs), and swapping them for others."""

import copy
import functools
import sys
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.errors import TensorError, some
from sparseframe.model import huggingface, interception
from sparseframe.model.linear_probe import computes_matmul


def linear_types() -> tuple[type[nn.Module], ...]:
    """The layer types that can be compressed. A model can hold a Conv1D only if transformers has been imported."""
    module = sys.modules.get("transformers.pytorch_utils")
    return (nn.Linear,) if module is None else (nn.Linear, module.Conv1D)


def is_linear(module: object) -> bool:
    return isinstance(module, linear_types())


def is_plain_linear(module: nn.Module) -> bool:
    """Whether calling the module computes the matmul and nothing else, so that another layer can stand in."""
    if not is_linear(module) or "forward" in vars(module):
        return False
    has_usual_forward = any(type(module).forward is kind.forward for kind in linear_types())
    return has_usual_forward or (isinstance(module, nn.Linear) and computes_matmul(module))


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def require_values(model: nn.Module) -> None:
    """Raise `TensorError` if the model cannot run. accelerate fetches offloaded weights at each call, so those pass."""
    offloaded = {part for module in model.modules() if "_hf_hook" in vars(module) for part in module.modules()}
    empty = [
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and tensor.is_meta and module not in offloaded
    ]
    if empty:
        raise TensorError(f"{some(empty)} is on the meta device, and has no values yet; load the weights first")


def is_transposed(layer: nn.Module) -> bool:
    """Whether the layer stores its weight as (inputs, outputs)."""
    return not isinstance(layer, nn.Linear)


def oriented(layer: nn.Module, tensor: Tensor) -> Tensor:
    """Turn a tensor of the weight's shape into (outputs, inputs), or back. The result is a view."""
    return tensor.T if is_transposed(layer) else tensor


def matrix(layer: Any) -> Tensor:
    """The weight as (outputs, inputs)."""
    return oriented(layer, layer.weight)


def empty_linear(inputs: int, outputs: int, *, transposed: bool) -> Any:
    """A layer whose parameters are still to be set."""
    if transposed:
        from transformers.pytorch_utils import Conv1D
    with torch.device("meta"):
        return Conv1D(outputs, inputs) if transposed else nn.Linear(inputs, outputs)


def shallow_copy(model: nn.Module) -> nn.Module:
    """A copy of the tree of modules that shares every tensor with `model`, for swapping layers in. It is not fused."""
    copies: dict[nn.Module, nn.Module] = {}
    for module in model.modules():
        copies[module] = clone = object.__new__(type(module))
        vars(clone).update({k: copy.copy(v) if isinstance(v, dict | set) else v for k, v in vars(module).items()})
    for clone in copies.values():
        clone._modules.update({name: copies[child] for name, child in clone._modules.items() if child is not None})
        vars(clone).pop("_compiled_call_impl", None)
        interception.release(clone)
        vars(clone).update({key: _rebound(value, copies) for key, value in vars(clone).items() if callable(value)})
    return copies[model]


def _rebound(value: Any, copies: Mapping[nn.Module, nn.Module]) -> Any:
    """A method or partial of the copy, for one that a module keeps of itself, as accelerate's hooks do."""
    if isinstance(value, types.MethodType):
        return types.MethodType(value.__func__, _rebound(value.__self__, copies))
    if type(value) is functools.partial:
        function, *arguments = (_rebound(part, copies) for part in (value.func, *value.args))
        return functools.partial(function, *arguments, **value.keywords)
    return copies.get(value, value) if isinstance(value, nn.Module) else value


def detached_copy(model: nn.Module) -> tuple[nn.Module, dict[int, nn.Parameter]]:
    """A `shallow_copy` with frozen parameters of its own on the same memory, and those by the id of the model's."""
    huggingface.settle(model, for_inference=True)
    clone = shallow_copy(model)
    copies = {id(p): nn.Parameter(_differentiable(p.detach()), requires_grad=False) for p in model.parameters()}
    for module in clone.modules():
        module._parameters.update({name: copies[id(p)] for name, p in module._parameters.items() if p is not None})
        module._buffers.update({name: _differentiable(b) for name, b in module._buffers.items() if b is not None})
    return clone, copies


def _differentiable(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() else tensor


def replace(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """Swap modules wherever they stand in `model`. Returns `model`, or its own replacement if it has one."""
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child is not None and child in replacements:
                parent._modules[name] = replacements[child]
                if isinstance(parent, nn.TransformerEncoderLayer):
                    parent.activation_relu_or_gelu = 0  # turns off its fused path, which would not call the new layer
    return replacements.get(model, model)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model within torch.compile, DistributedDataParallel and DataParallel."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    inner = model._modules.get("_orig_mod")
    return unwrapped(inner) if inner is not None else model


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
