"""Fair timing: the dense baselines, and interleaved rounds."""

import random
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.model import layers
from sparseframe.torch_private import onednn_int8_linear, onednn_int8_prepack, onednn_linear, onednn_prepack


class OneDnnLinear(nn.Module):
    """A dense float32 layer on oneDNN with its weight prepacked, which is often twice as fast as nn.Linear."""

    def __init__(self, linear: Any, rows: int) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias  # model code may read them
        self.packed = onednn_prepack(layers.matrix(linear).detach().contiguous(), rows)

    def forward(self, input: Tensor) -> Tensor:
        return onednn_linear(input, self.packed, self.bias, "none", [], "")  # type: ignore[no-any-return]


class OneDnnInt8Linear(nn.Module):
    """What torch's dynamic int8 layer does, on plain tensors. Inputs get seven bits, so that no product saturates."""

    def __init__(self, linear: Any) -> None:
        super().__init__()
        self.bias = None if linear.bias is None else linear.bias.detach()
        weight, self.scales = _with_scales(linear)
        self.zeros = torch.zeros_like(self.scales, dtype=torch.int64)
        self.packed = onednn_int8_prepack((weight / self.scales[:, None]).round().to(torch.int8), None)

    def forward(self, input: Tensor) -> Tensor:
        least, most = map(float, input.aminmax())
        step = (max(most, 0) - min(least, 0)) / 127 or 1.0
        zero = round(-min(least, 0) / step)
        codes = input.mul(1 / step).add_(zero + 0.5).to(torch.uint8)
        weight = self.packed, self.scales, self.zeros, self.bias
        return onednn_int8_linear(codes, step, zero, *weight, 1.0, 0, torch.float32, "none", [], "")  # type: ignore[no-any-return]


def with_onednn(model: nn.Module, run: Callable[[nn.Module], object]) -> nn.Module | None:
    """A copy of `model` on the same tensors, with each linear layer that `run` calls prepacked for the rows it gets.

    None if torch has no oneDNN, or no layer qualifies.
    """
    if onednn_prepack is None:
        return None
    copied = layers.shallow_copy(model)
    rows: dict[nn.Module, int] = {}

    def note(layer: nn.Module, _: object, output: Tensor) -> None:
        if not output.is_nested:
            rows[layer] = output.numel() // output.shape[-1]

    hooks = [layer.register_forward_hook(note) for layer in copied.modules() if _qualifies(layer)]
    run(copied)
    for hook in hooks:
        hook.remove()
    return (
        layers.replace(copied, {layer: OneDnnLinear(layer, count) for layer, count in rows.items()}) if rows else None
    )


def with_dynamic_int8(model: nn.Module) -> nn.Module | None:
    """A copy of a float32 `model` with torch's dynamic int8 layers, or without those, with oneDNN's. Else None."""
    quantized = _torchs_int8() or (onednn_int8_prepack and OneDnnInt8Linear)
    if not quantized:
        return None
    copied = layers.shallow_copy(model)
    read_directly = {module.out_proj for module in copied.modules() if isinstance(module, nn.MultiheadAttention)}
    with warnings.catch_warnings(action="ignore"):
        return layers.replace(
            copied, {m: quantized(m) for m in copied.modules() if _qualifies(m) and m not in read_directly}
        )


def median_seconds(calls: Mapping[str, Callable[[], object]], budget: float, least_rounds: int = 5) -> dict[str, float]:
    """The median time of each call. They take turns for about `budget` seconds, after one turn to warm up."""
    for call in calls.values():
        call()
    times: dict[str, list[float]] = {name: [] for name in calls}
    order = random.Random(0)  # a call pays for what the one before it did to the cache and the heap
    deadline = time.perf_counter() + budget
    rounds = 0
    while rounds < least_rounds or time.perf_counter() < deadline:
        for name in order.sample(list(calls), len(calls)):
            start = time.perf_counter()
            calls[name]()
            times[name].append(time.perf_counter() - start)
        rounds += 1
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def _torchs_int8() -> Callable[[Any], nn.Module] | None:
    """torch is going to drop its quantized tensors, and these layers."""
    try:
        from torch import qint8
        from torch.ao.nn.quantized.dynamic import Linear
    except ImportError:
        return None

    def quantized(layer: Any) -> nn.Module:
        weight, scales = _with_scales(layer)
        result: Any = Linear(weight.shape[1], len(weight), layer.bias is not None)
        codes = torch.quantize_per_channel(weight, scales.double(), torch.zeros_like(scales).long(), 0, qint8)
        result.set_weight_bias(codes, None if layer.bias is None else layer.bias.detach())
        return result  # type: ignore[no-any-return]

    return quantized


def _with_scales(layer: Any) -> tuple[Tensor, Tensor]:
    weight = layers.matrix(layer).detach().contiguous()
    return weight, (weight.abs().amax(1) / 127).clamp(min=1e-12)


def _qualifies(layer: Any) -> bool:
    return layers.is_plain_linear(layer) and layer.weight.dtype == torch.float32 and layer.weight.is_cpu
