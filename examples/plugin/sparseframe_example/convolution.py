"""A quantization rewrite: convolutions keep their weights as int8, and dequantize them for each call."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import sparseframe as sf


class Int8Weight(sf.QuantizedWeight):
    codes: Tensor
    scales: Tensor

    def __init__(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> None:
        super().__init__(codes.shape, dtype, codes.device)
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales)

    def dequantize(self) -> Tensor:
        return (self.codes * self.scales.view(-1, 1, 1, 1)).to(self.dtype)


class Int8Conv2d(nn.Conv2d):
    weight_quantized: Int8Weight

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.weight_quantized.dequantize()


class ConvolutionRewrite(sf.Rewrite):
    def __init__(self, bits: int) -> None:
        """The spec offers only 8 bits."""

    def find(self, model: Any) -> Mapping[tuple[str, ...], str | None]:
        uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
        return {
            (f"{name}.weight".lstrip("."),): None if uses[id(layer.weight)] == 1 else "its weight is shared or computed"
            for name, layer in model.named_modules()
            if type(layer) is nn.Conv2d
        }

    def quantize(self, model: Any, chosen: Sequence[tuple[str, ...]], run: Callable[[], None]) -> Iterator[Int8Weight]:
        for (key,) in chosen:
            weight = model.get_parameter(key)
            if not weight.isfinite().all():
                raise sf.TensorError("its weight holds NaN or infinity")
            scales = weight.float().abs().amax((1, 2, 3)) / 127
            codes = (weight / scales.view(-1, 1, 1, 1)).nan_to_num().round().to(torch.int8)
            result = Int8Weight(codes, scales, weight.dtype)
            result.error = float(((result.dequantize() - weight).norm() / weight.norm()).nan_to_num())
            yield result

    def install(self, model: Any, weights: Mapping[str, sf.QuantizedWeight]) -> Any:
        layers = {key: model.get_submodule(key.rpartition(".")[0]) for key in weights}
        if others := [key for key, layer in layers.items() if type(layer) is not nn.Conv2d]:
            raise sf.TensorError(f"{others[0]} is not the weight of an nn.Conv2d")
        for key, layer in layers.items():
            del layer.weight
            layer.__class__, layer.weight_quantized = Int8Conv2d, weights[key]
        return model

    def restore(self, shape: Sequence[int], dtype: torch.dtype, tensors: Mapping[str, Tensor]) -> Int8Weight:
        found = {name: (tensor.dtype == torch.int8, tuple(tensor.shape)) for name, tensor in tensors.items()}
        if len(shape) != 4 or found != {"codes": (True, tuple(shape)), "scales": (False, (shape[0],))}:
            raise sf.TensorError(
                f"a weight of {list(shape)} needs int8 codes of that shape, and a scale for each output"
            )
        return Int8Weight(tensors["codes"], tensors["scales"], dtype)
