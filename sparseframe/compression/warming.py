"""The function `warm_up`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from sparseframe.errors import ConfigError, located
from sparseframe.host.switches import uses_kernels
from sparseframe.layers.convolution.layer import CompressedConvolution
from sparseframe.layers.fused.decoder.decoder import Decoder
from sparseframe.layers.fused.examples import ExampleCalls
from sparseframe.layers.fused.fusing import stacks_of
from sparseframe.layers.quantized import QuantizedWeight
from sparseframe.model.batch import evaluating
from sparseframe.model.compressed import CompressedLayer
from sparseframe.model.interception import handler_of
from sparseframe.model.reports import Progress, tracked

# A kernel serves one height of tile. These counts reach each height, and each way of serving many rows.
_ROWS = (*range(1, 17), 24, 32, 48, 64, 96, 128, 256)


def warm_up(model: nn.Module, *, progress: Progress | None = None) -> None:
    """Compile every kernel that the model's inference can need, so that no later call waits for one.

    The kernels also go into the cache on disk, for other processes. The model's own `forward` and hooks do not run.

    :param model: A compressed, quantized or loaded model.
    :param progress: A callback `progress(stage, done, total)`.
    :raises ConfigError: If it is no `nn.Module`.
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"warm_up takes a torch.nn.Module, not {type(model).__name__}")
    if not uses_kernels():
        return
    convolutions = [each.prepared() for each in model.modules() if isinstance(each, CompressedConvolution)]
    if served := [(each.form, each.packed) for each in convolutions if each.has_kernel]:
        from sparseframe.layers.convolution.steps import compile_all

        compile_all(served)
    stacks = stacks_of(model)
    calls = ExampleCalls(model, [block for stack in stacks.values() for block in stack.blocks])
    with evaluating(model), torch.no_grad():
        for name, module in tracked(dict(model.named_modules()).items(), "warm up", progress):
            with located(name):
                if module in stacks:
                    stacks[module].warm_up(calls)
                if isinstance(handler := handler_of(module), Decoder):
                    handler.warm_up(module)
                for arguments in _examples(module):
                    module.forward(*arguments)


def _examples(module: Any) -> Iterable[tuple[torch.Tensor | None, ...]]:
    if issubclass(type(module), CompressedLayer) and hasattr(module, "in_features"):
        return ((module._like().new_ones(rows, module.in_features),) for rows in _ROWS)
    is_quantized = any(isinstance(child, QuantizedWeight) for child in module.children())
    if not is_quantized or not isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return ()
    weights = torch.ones(1, 1, dtype=module.weight.dtype, device=module.weight.device)
    indices = weights.long() - 1
    if isinstance(module, nn.EmbeddingBag) and module.mode == "sum":
        return (indices,), (indices, None, weights)
    return ((indices,),)
