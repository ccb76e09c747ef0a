"""Finds out what a module's forward does with tensors of certain shapes, without any values."""

import functools
import inspect
import random
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function

from sparseframe.layers.convolution.form import is_channels_last, memory_format
from sparseframe.layers.convolution.functions import READERS, STARTERS
from sparseframe.layers.convolution.graph import MAX_PIXELS, Map, Operation
from sparseframe.layers.convolution.holdings import Holdings
from sparseframe.layers.convolution.layer import CompressedConvolution
from sparseframe.layers.fused.arguments import Arguments
from sparseframe.model import layers
from sparseframe.model.compressed import CompressedLayer
from sparseframe.model.weight_view import DESCRIPTIONS, function_name, is_in_place
from sparseframe.torch_private import tree_flatten, tree_leaves, tree_map_only

_MAP = "_sparseframe_map"
_CONSTANTS = type(None), bool, int, float, str
_CASTS = {"contiguous", "to", "float", "type_as"}
_MAY_DO_NOTHING = {"dropout", "dropout1d", "dropout2d", *_CASTS}
# Their results' shapes go by those of their arguments, and they draw no random numbers.
_REPEATABLE = {
    *READERS,
    *_CASTS,
    *("adaptive_max_pool1d", "adaptive_max_pool2d", "avg_pool1d"),
    *("interpolate", "pixel_shuffle", "pixel_unshuffle", "conv_transpose1d", "conv_transpose2d", "linear", "matmul"),
    *(
        "layer_norm",
        "group_norm",
        "instance_norm",
        "normalize",
        "softmax",
        "log_softmax",
        "mean",
        "sum",
        "amax",
        "norm",
    ),
    *("sigmoid", "hardsigmoid", "tanh", "elu", "mish", "prelu", "exp", "sqrt", "rsqrt", "pow", "abs", "neg", "sub"),
    *("div", "__rsub__", "flatten", "unflatten", "view", "view_as", "reshape", "permute", "transpose", "squeeze"),
    *("unsqueeze", "expand", "expand_as", "clone", "detach", "chunk", "split", "stack", "__getitem__"),
}


class Untraceable(BaseException):
    """It is no Exception, which the model might catch."""


@attrs.frozen(eq=False)
class Call:
    """One that torch does, on the `leaves` in that `nesting`. It makes a tensor for each of `made`."""

    function: Callable[..., Any]
    leaves: list[Any]
    nesting: Any
    made: list[Map]


@attrs.frozen(eq=False)
class Trace:
    """The `nodes` lead from the maps of the arguments' tensors to the `results`, which have that `nesting`."""

    given: list[Map]
    nodes: list[Call | list[Operation]]
    results: list[Any]
    nesting: Any


def trace(module: nn.Module, arguments: Arguments) -> Trace:
    """Raises `Untraceable` if the forward reads values, draws random numbers, or leaves anything behind."""
    copied = layers.shallow_copy(module)
    for original, own in zip(module.modules(), copied.modules(), strict=True):
        if isinstance(original, CompressedLayer):
            vars(own)["forward"] = functools.partial(_call_layer, original)
    holdings = Holdings(copied.modules(), map(vars, copied.modules()))
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    tracer = _Tracer()
    with torch.inference_mode(False), torch.no_grad():
        tensors = {
            number: tracer.marked(leaf.new_empty_strided(leaf.shape, leaf.stride()).fill_(0))
            for number, leaf in enumerate(arguments.leaves)
            if isinstance(leaf, Tensor)
        }
        given = list(map(_map_of, tensors.values()))
        try:
            with tracer:
                results, nesting = tree_flatten(arguments.call(copied, tensors))
        finally:
            is_pure = _rewind(*states)
            if not holdings.are_unchanged():
                holdings.restore()
                is_pure = False
    results = [_map_of(leaf) or leaf for leaf in results]
    del tensors
    is_pure &= not any(each() is not None for each in tracer.tensors)
    if not is_pure or not all(isinstance(leaf, (Map, *_CONSTANTS)) for leaf in results):
        raise Untraceable
    return Trace(given, tracer.nodes, results, nesting)  # type: ignore[arg-type]


class _Tracer(TorchFunctionMode):
    """A tensor that depends on the input is marked with its map. It holds nothing until torch is to read it."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Call | list[Operation]] = []
        self.tensors: list[weakref.ref[Tensor]] = []
        self._blank: set[Map] = set()
        self._in_tiles: set[Map] = set()  # the results of the last node, if that is the kernels'

    def marked(self, tensor: Tensor, own: Map | None = None) -> Tensor:
        vars(tensor)[_MAP] = own or Map(tuple(tensor.shape), is_channels_last(tensor))
        self.tensors.append(weakref.ref(tensor))
        return tensor

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_layer = isinstance(func, CompressedLayer)
        name = "layer" if is_layer else function_name(func)
        if name in DESCRIPTIONS or name == "is_contiguous":
            return func(*args, **kwargs)
        writes = is_in_place(name, kwargs)
        if "out" in kwargs or (writes and not (args and _map_of(args[0]))):
            raise Untraceable
        traced = list(filter(_map_of, tree_leaves((args, kwargs))))
        if not traced:
            return func(*args, **kwargs)
        if isinstance(func, CompressedConvolution):
            return self._convolution(func, args[0])
        name = name if name.endswith("__") else name.removesuffix("_")
        if name in _MAY_DO_NOTHING and func(*args, **kwargs) is args[0] and not kwargs.get("training"):
            return args[0]
        operation = self._operation(name, args, kwargs, traced, writes)
        if operation is not None:
            return self._add(operation, args[0] if writes else None)
        is_indexed = name == "__getitem__" and any(map(_map_of, tree_leaves(args[1])))
        is_view_of_constant = name.endswith("_as") and not _map_of(args[0])
        if not is_layer and (name not in _REPEATABLE or is_indexed or is_view_of_constant or kwargs.get("training")):
            raise Untraceable
        return self._call(func.forward if is_layer else func, args, kwargs, traced)

    def _convolution(self, layer: CompressedConvolution, x: Tensor) -> Tensor:
        fits = _suits(x) and x.dim() == len(layer._shape) and layer._like().dtype == torch.float32
        if not fits or not layer.prepared().has_kernel_for(x):
            return self._call(layer.forward, (x,), {}, [x])  # type: ignore[no-any-return]
        with self:
            x = layer.padded(x)
        return self._add(layer.prepared().operation(vars(x)[_MAP], layer.bias), None)

    def _operation(self, name: str, args: Any, kwargs: Any, traced: list[Tensor], writes: bool) -> Operation | None:
        """A write may stay in the kernels only if no view can see it."""
        reader = READERS.get(name)
        in_tiles = [_map_of(each) in self._in_tiles for each in traced]
        if reader is None or not (in_tiles[0] if writes else any(in_tiles) or name in STARTERS):
            return None
        if not all(_suits(each) and len(each) == len(traced[0]) for each in traced):
            return None
        args, kwargs = tree_map_only(Tensor, lambda tensor: _map_of(tensor) or tensor, (args, kwargs))
        try:
            _signature(reader).bind(*args, **kwargs)
        except TypeError:
            return None
        has_one_input = len(traced) == 1 and isinstance(next(iter((*args, *kwargs.values()))), Map)
        operation = reader(*args, **kwargs) if has_one_input or name in ("add", "mul", "cat", "concat") else None
        return operation if operation and operation.target.pixels <= MAX_PIXELS else None

    def _add(self, operation: Operation, written: Tensor | None) -> Tensor:
        target = operation.target
        last = self.nodes[-1] if self.nodes else None
        if not isinstance(last, list) or last[0].target.shape[0] != target.shape[0]:
            self.nodes.append(last := [])
            self._in_tiles = set()
        last.append(operation)
        self._in_tiles.add(target)
        self._blank.add(target)
        if written is None:
            order = memory_format(target.is_channels_last)
            written = torch.empty(target.shape, dtype=torch.float32, device="cpu", memory_format=order)
        return self.marked(written, target)

    def _call(self, function: Any, args: Any, kwargs: Any, traced: Sequence[Tensor]) -> Any:
        leaves, nesting = tree_flatten((args, kwargs))
        leaves = [_map_of(leaf) or leaf for leaf in leaves]
        for tensor in traced:
            if _map_of(tensor) in self._blank:
                tensor.fill_(1)
        result = function(*args, **kwargs)
        tensors = tree_leaves(result)
        if not all(type(each) is Tensor for each in tensors):
            raise Untraceable
        made = [_map_of(each) or _map_of(self.marked(each)) for each in tensors]
        self.nodes.append(Call(function, leaves, nesting, made))  # type: ignore[arg-type]
        self._in_tiles = set()
        return result


_signature = functools.cache(inspect.signature)


def _map_of(leaf: object) -> Map | None:
    return vars(leaf).get(_MAP) if type(leaf) is Tensor else None


def _suits(x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.dim() in (3, 4) and x.numel() > 0 and x.shape[2:].numel() <= MAX_PIXELS


def _call_layer(layer: CompressedLayer, input: Tensor) -> Any:
    """The tracer gets the layer as one function."""
    return handle_torch_function(layer, (input,), input)


def _rewind(of_torch: Tensor, of_python: Any, of_numpy: Any) -> bool:
    """Put the random generators back in these states. Returns whether they were in them anyway."""
    is_same = torch.equal(of_torch, torch.get_rng_state()) and of_python == random.getstate()
    if is_same and all(map(np.array_equal, of_numpy, np.random.get_state())):
        return True
    torch.set_rng_state(of_torch)
    random.setstate(of_python)
    np.random.set_state(of_numpy)
    return False
