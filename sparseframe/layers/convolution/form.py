"""What a compressed convolution is, apart from its tensors, and what it computes, in plain torch."""

import functools
import json
import math
from collections.abc import Sequence
from typing import Literal

import attrs
import torch
from torch import Tensor

from sparseframe.errors import TensorError
from sparseframe.host.records import build
from sparseframe.layers.precision import Precision, round_inputs

Layout = Literal["shared", "scattered", "depthwise"]


@attrs.frozen(kw_only=True)
class Form:
    """`shape` is the dense weight's. The `padding` is zeros, on both sides. Without a `precision` it has floats."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    precision: Precision | None
    layout: Layout

    def __attrs_post_init__(self) -> None:
        has_rank = {len(self.stride), len(self.padding), len(self.dilation)} == {len(self.kernel)} <= {1, 2}
        if not has_rank or min(*self.shape, *self.stride, *self.dilation, self.groups) < 1 or min(self.padding) < 0:
            raise TensorError(f"there is no compressed convolution of the shape {list(self.shape)} with those settings")
        is_depthwise = self.shape[:2] == (self.groups, 1) and not self.is_integer
        has_whole_quads = self.groups == 1 or not self.is_integer or not self.shape[1] % 4
        if self.outputs % self.groups or not has_whole_quads or (self.layout == "depthwise" and not is_depthwise):
            raise TensorError(f"{self.groups} groups do not go with the shape {list(self.shape)}")

    @property
    def outputs(self) -> int:
        return self.shape[0]

    @property
    def inputs(self) -> int:
        return self.shape[1] * self.groups

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.shape[2:]

    @property
    def taps(self) -> int:
        """The positions of the kernel."""
        return math.prod(self.kernel)

    @property
    def is_integer(self) -> bool:
        """Whether the inputs are rounded too."""
        return self.precision is not None and self.precision.activations is not None

    def text(self) -> str:
        """As an operator's argument."""
        return json.dumps(attrs.asdict(self))

    def output_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """For a batch of that shape. Raises `TensorError` if it does not fit."""
        if len(shape) != len(self.shape) or shape[1] != self.inputs:
            raise TensorError(
                f"the layer takes {self.inputs} channels in {len(self.kernel)}-D, "
                f"and the input has the shape {list(shape)}"
            )
        axes = zip(shape[2:], self.kernel, self.stride, self.padding, self.dilation, strict=True)
        sizes = [(size + 2 * margin - gap * (taps - 1) - 1) // step + 1 for size, taps, step, margin, gap in axes]
        if any(size < 1 for size in (*sizes, *shape[2:])):
            raise TensorError(f"an input of {list(shape[2:])} is too small for a kernel of {list(self.kernel)}")
        return shape[0], self.outputs, *sizes

    def convolved(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """With a dense weight, and inputs as they are."""
        function = torch.conv1d if len(self.kernel) == 1 else torch.conv2d
        return function(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)


@functools.lru_cache(1024)
def read_form(text: str) -> Form:
    return build(Form, json.loads(text))


def rounded_inputs(x: Tensor, taps: int) -> Tensor:
    """A float32 batch, after int8. A kernel of one tap has a scale for each pixel, and others one for each image."""
    if taps == 1:
        return torch.mul(*round_inputs(x.movedim(1, -1))).movedim(-1, 1)
    return torch.mul(*round_inputs(x.flatten(1))).view(x.shape)


def is_channels_last(x: Tensor) -> bool:
    """Whether a convolution's output is to be. torch has that order only for pictures."""
    return x.dim() == 4 and not x.is_contiguous() and x.stride(1) == 1


def memory_format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format
