"""A convolution with int8 weights in the standard operators of ONNX."""

from typing import Any

from torch import Tensor, nn

from sparseframe.layers.low_precision.choice import RoundedWeight
from sparseframe.layers.low_precision.portable import LEAST_PEAK


class PortableConvolution(nn.Module):
    """It runs only while it is being exported. Rounded inputs go back to floats: ONNX's ConvInteger has one scale."""

    codes: Tensor
    scales: Tensor

    def __init__(self, shell: Any, weight: RoundedWeight, bias: Tensor | None) -> None:
        super().__init__()
        public = {name: value for name, value in vars(shell).items() if not name.startswith("_")}
        vars(self).update(public, _convolve=shell._conv_forward)
        shape = shell.weight.shape
        self._rounds_inputs = weight.precision.activations is not None
        self._axes = (1,) if shape[2:].numel() == 1 else tuple(range(1, len(shape)))
        self.register_buffer("codes", weight.codes.view(shape))
        self.register_buffer("scales", weight.scales.view(-1, *[1] * (len(shape) - 1)).clone())
        self.register_buffer("bias", None if bias is None else bias.detach().float())

    @property
    def weight(self) -> Tensor:
        return self.codes.float() * self.scales

    def forward(self, input: Tensor) -> Tensor:
        if self._rounds_inputs:
            axes = [axis - self.codes.dim() for axis in self._axes]  # it may have no batch
            peaks = input.abs().amax(axes, keepdim=True).clamp(min=LEAST_PEAK)
            input = (input * (127 / peaks)).round() * (peaks / 127)
        return self._convolve(input, self.weight, self.bias)  # type: ignore[no-any-return,operator]
