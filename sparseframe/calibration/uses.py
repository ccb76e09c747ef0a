"""Watches the torch functions that apply a weight, so that it does not matter which module calls them."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparseframe.calibration.windows import transposed_windows, windows
from sparseframe.model.axes import Axes
from sparseframe.torch_private import base_of


@attrs.frozen(eq=False)
class Input:
    """The first `leading` axes of `values` count samples, and the rest are flattened to (groups, inputs).

    With `part`, it is the input of that one group alone. `is_real` says that padding has been dropped.
    """

    values: Tensor
    leading: int
    groups: int = 1
    part: int | None = None
    sequence_first: bool | None = None
    is_real: bool = False


Inputs = Callable[[], Iterable[Input]]
_Found = Iterator[tuple[Tensor, int, Inputs]]
"""Weights, each with the axis that is summed over, and a way to get its inputs."""


class Uses(TorchFunctionMode):
    """Calls `see(weight, inputs)` before each use of a weight whose id is in `weights`."""

    def __init__(self, weights: Mapping[int, Axes], see: Callable[[Tensor, Inputs], object]) -> None:
        super().__init__()
        self._weights = weights
        self._see = see

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        reader = _READERS.get(func)
        if reader is not None:
            for weight, axis, inputs in reader(func, *args, **kwargs or {}):
                if _is_transposed(weight):
                    weight, axis = base_of(weight), 1 - axis  # type: ignore[assignment]
                axes = self._weights.get(id(weight))
                if axes is not None and axes.inputs == axis:
                    self._see(weight, inputs)
        return func(*args, **kwargs or {})


def _is_transposed(weight: Tensor) -> bool:
    base = base_of(weight) if type(weight) is Tensor else None
    return base is not None and (base.shape[::-1], base.stride()[::-1]) == (weight.shape, weight.stride())


def _rows(x: Tensor, **fields: Any) -> Inputs:
    return lambda: [Input(torch.atleast_2d(x), max(1, x.dim() - 1), **fields)]


def _linear(func: object, input: Tensor, weight: Tensor, bias: object = None) -> _Found:
    yield weight, 1, _rows(input)


def _matmul(func: object, *args: Any, **kwargs: Any) -> _Found:
    left, right = [*args, *(kwargs[key] for key in ("input", "mat1", "mat2", "other") if key in kwargs)][-2:]
    if isinstance(right, Tensor) and right.dim() == 2:
        yield right, 0, _rows(left)
    if isinstance(right, Tensor) and left.dim() == 2:
        yield left, 1, lambda: _rows(right.mT if right.dim() > 1 else right)()


def _convolution(
    func: object,
    input: Tensor,
    weight: Tensor,
    bias: object = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> _Found:
    settings = weight.shape, stride, padding, dilation, groups
    yield weight, 1, lambda: [Input(windows(input, *settings), weight.dim() - 1, groups, sequence_first=False)]


def _transposed_convolution(
    func: object,
    input: Tensor,
    weight: Tensor,
    bias: object = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> _Found:
    settings = weight.shape, stride, padding, output_padding, dilation
    if groups == 1:
        yield weight, 0, lambda: [Input(transposed_windows(input, *settings), weight.dim() - 1, sequence_first=False)]


def _attention(func: Callable[..., Any], *args: Any, **kwargs: Any) -> _Found:
    given = inspect.signature(func).bind(*args, **kwargs).arguments
    query = given["query"]
    padded = given.get("key_padding_mask")

    def rows(x: Tensor, like_keys: bool, **fields: Any) -> Inputs:
        if like_keys and padded is not None:
            return _rows(x[(padded == 0).t()], is_real=True, **fields)
        return _rows(x, sequence_first=True, is_real=like_keys and query is not given["key"], **fields)

    def mixed() -> Iterable[Input]:
        identity = torch.eye(query.shape[-1], dtype=query.dtype, device=query.device)
        values, _ = func(**given | {"out_proj_weight": identity, "out_proj_bias": None})
        return rows(values, query is given["key"])()

    sources = (query, query is given["key"]), (given["key"], True), (given["value"], True)
    for part, (x, like_keys) in enumerate(sources):
        if given.get("use_separate_proj_weight"):
            yield given[f"{'qkv'[part]}_proj_weight"], 1, rows(x, like_keys)
        else:
            yield given["in_proj_weight"], 1, rows(x, like_keys, groups=3, part=part)
    yield given["out_proj_weight"], 1, mixed


def _cell(func: object, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, *biases: object) -> _Found:
    yield w_ih, 1, _rows(input)
    yield w_hh, 1, _rows(hx if isinstance(hx, Tensor) else hx[0])


def _recurrent(func: Callable[..., Any], x: Tensor, *rest: Any) -> _Found:
    """The weights on the hidden state get the layer's outputs, which are that state one step later."""
    sizes = rest[:1] if isinstance(rest[0], Tensor) and not rest[0].is_floating_point() else ()  # of a packed sequence
    hx, weights, has_biases, layers, _, _, both_ways, *batch_first = rest[len(sizes) :]
    ways = 1 + both_ways
    each = len(weights) // layers

    @functools.cache
    def before(layer: int) -> Tensor:
        if layer == 0:
            return x
        own = slice((layer - 1) * ways, layer * ways)
        state = hx[own] if isinstance(hx, Tensor) else [part[own] for part in hx]
        settings = has_biases, 1, 0.0, False, both_ways, *batch_first
        return func(before(layer - 1), *sizes, state, weights[(layer - 1) * each : layer * each], *settings)[0]  # type: ignore[no-any-return]

    def rows(layer: int, way: int | None) -> Iterable[Input]:
        values = before(layer) if way is None else before(layer + 1).chunk(ways, -1)[way]
        return _rows(values, is_real=bool(sizes), sequence_first=batch_first == [False])()

    for layer in range(layers):
        for way in range(ways):
            first = layer * each + way * each // ways
            yield weights[first], 1, functools.partial(rows, layer, None)
            yield weights[first + 1], 1, functools.partial(rows, layer, way)


_READERS: dict[object, Callable[..., _Found]] = {
    nn.functional.linear: _linear,
    nn.functional.multi_head_attention_forward: _attention,
    **dict.fromkeys((torch.matmul, torch.mm, torch.addmm, Tensor.matmul, Tensor.__matmul__, Tensor.mm), _matmul),
    **dict.fromkeys((torch.conv1d, torch.conv2d, torch.conv3d), _convolution),
    **dict.fromkeys((torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d), _transposed_convolution),
    **dict.fromkeys((torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell), _cell),
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), _recurrent),
}
