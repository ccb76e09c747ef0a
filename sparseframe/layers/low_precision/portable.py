"""A low-precision linear layer in the standard operators of ONNX."""

import torch
from torch import Tensor, nn

from sparseframe.layers.precision import Precision, dequantized

LEAST_PEAK = 1e-30
_MIDDLE = 128


class PortableLinear(nn.Module):
    """It runs only while it is being exported.

    With int8 inputs both factors are unsigned. Without VNNI, ONNX Runtime's sums of unsigned by signed bytes saturate.
    """

    codes: Tensor
    scales: Tensor

    def __init__(self, codes: Tensor, scales: Tensor, bias: Tensor | None, precision: Precision) -> None:
        """`codes` are (outputs, inputs)."""
        super().__init__()
        self.out_features, self.in_features = codes.shape
        self._precision = precision
        scales = scales.to(torch.float32, copy=True)
        self._in_integers = precision.activations is not None and scales.shape[1] == 1
        self.register_buffer("codes", (codes.T.short() + _MIDDLE).byte().contiguous() if self._in_integers else codes)
        self.register_buffer("scales", scales.flatten() if self._in_integers else scales)
        self.register_buffer("bias", None if bias is None else bias.detach().float())

    @property
    def weight(self) -> Tensor:
        if self._in_integers:
            return ((self.codes.float() - _MIDDLE) * self.scales).T
        return dequantized(self.codes, self.scales, self._precision)

    def forward(self, input: Tensor) -> Tensor:
        if self._precision.activations is None:
            return nn.functional.linear(input, self.weight, self.bias)  # type: ignore[arg-type]
        peaks = input.abs().amax(-1, keepdim=True).clamp(min=LEAST_PEAK)
        codes = (input * (127 / peaks)).round()
        if not self._in_integers:
            return nn.functional.linear(codes * (peaks / 127), self.weight, self.bias)  # type: ignore[arg-type]
        middle = torch.tensor(_MIDDLE, dtype=torch.uint8)
        factors = (codes + _MIDDLE).to(torch.uint8), self.codes, middle, middle
        shape = (*input.shape[:-1], self.out_features)
        sums = torch.onnx.ops.symbolic("MatMulInteger", factors, dtype=torch.int32, shape=shape)
        output = sums.float() * self.scales * (peaks / 127)
        return output if self.bias is None else output + self.bias  # type: ignore[operator]
