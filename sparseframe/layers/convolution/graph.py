"""The operations that the kernels can do on feature maps, and merging those that one kernel does together."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

import attrs
import torch
from torch import Tensor

from sparseframe.layers.convolution.form import Form

SPARE_ROWS = 8
"""After the channels of a tile, and of whatever has a value for each channel. Kernels may read and write them."""

MAX_PIXELS = 2**28
"""Of an image with its padding. Kernels number them in 32 bits."""


@attrs.frozen(eq=False)
class Map:
    """Stands for a tensor. For the kernels it is (images, channels, height, width), or has no height."""

    shape: tuple[int, ...]
    is_channels_last: bool = False

    @property
    def channels(self) -> int:
        return self.shape[1]

    @property
    def size(self) -> tuple[int, ...]:
        return plane(self.shape[2:], 1)

    @property
    def pixels(self) -> int:
        return math.prod(self.shape[2:])


class Windows(NamedTuple):
    """Each is for the height and the width. The `padding` lies before the first pixel."""

    kernel: tuple[int, ...] = 1, 1
    stride: tuple[int, ...] = 1, 1
    dilation: tuple[int, ...] = 1, 1
    padding: tuple[int, ...] = 0, 0


class Activation(NamedTuple):
    """A "clamp" has its limits in the `numbers`, and a "leaky_relu" its slope."""

    name: str = "clamp"
    numbers: tuple[float, ...] = -math.inf, math.inf


@attrs.frozen(kw_only=True, eq=False)
class Operation:
    """Its result is multiplied by the `scale` and moved by the `shift`, gets the `residual`, and is activated.

    A "copy" puts its `sources` one after another, and a "sum" is over each image's pixels. The `weight` of a
    "convolution" is a `Weight`, and that of a "depthwise" one is (channels, taps). Tensors have the spare rows.
    """

    kind: Literal["copy", "convolution", "depthwise", "maximum", "padding", "sum"]
    sources: tuple[Map, ...]
    target: Map
    windows: Windows = attrs.Factory(Windows)
    weight: Any = None
    scale: Tensor = attrs.Factory(lambda self: by_channel(1, self.target.channels), takes_self=True)
    shift: Tensor = attrs.Factory(lambda self: by_channel(0, self.target.channels), takes_self=True)
    residual: Map | None = None
    activation: Activation = attrs.Factory(Activation)

    @property
    def read(self) -> tuple[Map, ...]:
        return self.sources if self.residual is None else (*self.sources, self.residual)

    @property
    def is_linear(self) -> bool:
        return self.residual is None and self.activation == Activation()

    @property
    def keeps_scale(self) -> bool:
        return bool((self.scale[:-SPARE_ROWS] == 1).all()) and not self.shift.any()


def plane(sizes: Sequence[int], height: int) -> tuple[int, ...]:
    """With that `height`, if there is only a width."""
    return (height, *sizes)[-2:]


def by_channel(values: Tensor | float, channels: int, *more: int) -> Tensor:
    """New float32 rows, and the spare ones."""
    result = torch.zeros(channels + SPARE_ROWS, *more, dtype=torch.float32, device="cpu")
    result[:channels] = values
    return result


def convolution_of(source: Map, form: Form, weight: Any, **fields: Any) -> Operation:
    windows = Windows(plane(form.kernel, 1), plane(form.stride, 1), plane(form.dilation, 1), plane(form.padding, 0))
    return Operation(
        kind="depthwise" if form.layout == "depthwise" else "convolution",
        sources=(source,),
        target=Map(form.output_shape(source.shape), source.is_channels_last),
        windows=windows,
        weight=weight,
        **fields,
    )


def merged(operations: Sequence[Operation], wanted: Collection[Map]) -> list[Operation]:
    """They give the same `wanted` maps."""
    uses = Counter([*wanted, *(each for operation in operations for each in operation.read)])
    by_target: dict[Map, Operation] = {}
    for operation in operations:
        if operation.residual in by_target and operation.kind == "copy" and operation.keeps_scale:
            operation = _with_later_first(operation, list(by_target))
        source, *others = operation.sources
        earlier = by_target.get(source)
        if earlier is not None and uses[source] == 1 and not others and (both := _joined(earlier, operation)):
            del by_target[source]
            operation = both
        by_target[operation.target] = operation
    return list(by_target.values())


def _with_later_first(total: Operation, order: list[Map]) -> Operation:
    """Of the two terms of a sum, the one that is made last can take the other as its residual."""
    first, second = total.read
    if first in order and order.index(first) > order.index(second):
        return total
    return attrs.evolve(total, sources=(second,), residual=first)


def _joined(first: Operation, second: Operation) -> Operation | None:
    if first.kind == "padding":
        if second.kind not in ("convolution", "depthwise"):
            return None
        padding = tuple(map(sum, zip(first.windows.padding, second.windows.padding, strict=True)))
        return attrs.evolve(second, sources=first.sources, windows=second.windows._replace(padding=padding))
    if second.kind != "copy":
        return None
    ending = {"target": second.target, "activation": second.activation}
    if first.is_linear:
        scale, shift = first.scale * second.scale, first.shift * second.scale + second.shift
        return attrs.evolve(first, scale=scale, shift=shift, residual=second.residual, **ending)  # type: ignore[arg-type]
    if first.activation == Activation() and second.residual is None and second.keeps_scale:
        return attrs.evolve(first, **ending)  # type: ignore[arg-type]
    return None
