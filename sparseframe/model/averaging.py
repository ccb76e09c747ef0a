"""Makes torch's `AveragedModel` average a model's values, and leave its masks, indices and integer codes whole."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from sparseframe.errors import TensorError
from sparseframe.model.patching import wrap


def guard() -> None:
    wrap(AveragedModel, "update_parameters", _update)


class _Values(nn.Module):
    """A model, without the buffers that must not be averaged."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.masks = _masks(model)
        self.packed = [module for module in model.modules() if hasattr(type(module), "_check_seal")]

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        hidden = {id(buffer) for module in self.packed for buffer in module.buffers()} | set(map(id, self.masks))
        return (buffer for buffer in self.model.buffers() if id(buffer) not in hidden)


def _update(method: Callable[..., None], average: Any, model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        return method(average, model)
    own = _Values(average.module)
    source = _Values(model)
    if not (own.masks or own.packed or source.masks or source.packed):
        return method(average, model)
    if list(map(type, own.packed)) != list(map(type, source.packed)):
        raise TensorError("the averaged copy is not compressed as the model is; make it after compress and quantize")
    differing = [pair for pair in zip(own.packed, source.packed, strict=True) if not _have_same_buffers(*pair)]
    if differing and average.n_averaged > 0:
        raise TensorError("compressed layers with different patterns or codes cannot be averaged; average dense ones")
    for layer, other in differing:
        layer.load_state_dict(other.state_dict())

    stand_in = copy.copy(average)
    vars(stand_in)["_modules"] = {"module": own}
    method(stand_in, source)
    if [mask.shape for mask in own.masks] == [mask.shape for mask in source.masks]:
        for mask, latest in zip(own.masks, source.masks, strict=True):
            mask.copy_(latest)


def _masks(model: nn.Module) -> list[Tensor]:
    return [
        buffer
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name.endswith("_mask") and name.removesuffix("_mask") in module._parameters and buffer.dtype == torch.bool
    ]


def _have_same_buffers(layer: nn.Module, other: nn.Module) -> bool:
    ours = list(layer.buffers())
    theirs = list(other.buffers())
    return len(ours) == len(theirs) and all(torch.equal(a, b.to(a)) for a, b in zip(ours, theirs, strict=True))
