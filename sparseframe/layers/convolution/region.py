"""Takes over the calls of a module that has compressed convolutions in it, if nothing needs its own code to run."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

from sparseframe.host.switches import uses_kernels
from sparseframe.layers.convolution.graph import Map, Operation, merged
from sparseframe.layers.convolution.holdings import Holdings
from sparseframe.layers.convolution.layer import CompressedConvolution
from sparseframe.layers.convolution.tracing import Call, Trace, Untraceable, trace
from sparseframe.layers.fused.arguments import Arguments, is_plain
from sparseframe.layers.fused.watch import Watch
from sparseframe.model.interception import call_plainly
from sparseframe.torch_private import is_watched, tree_leaves, tree_unflatten

_KEPT_SHAPES = 16
_CONSTANTS = {type(None), bool, int, float, str}


def region_owners(model: nn.Module, taken: Collection[nn.Module]) -> Iterator[nn.Module]:
    """The modules with compressed convolutions within, and none of those whose calls are `taken` over already."""
    for module in model.modules():
        inner = list(module.modules())[1:]
        is_called = not isinstance(module, nn.ModuleList | nn.ModuleDict)
        is_free = module not in taken and not any(each in taken for each in inner)
        if is_called and is_free and any(isinstance(each, CompressedConvolution) for each in inner):
            yield module


class Region:
    """The handler for one module's calls. If it cannot be traced, the regions within it get their turn."""

    def __init__(self) -> None:
        self._known: _Known | None = None
        self._refused: set[Any] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {"_known": None, "_refused": set()}

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or module.training or is_watched() or not uses_kernels():
            return call_plainly(module, args, kwargs)
        arguments = Arguments(args, kwargs)
        tensors = [leaf for leaf in arguments.leaves if type(leaf) not in _CONSTANTS]
        is_usual = bool(tensors) and not has_torch_function(tensors) and all(map(is_plain, tensors))
        replay = self._replay(module, arguments, tensors) if is_usual else None
        return call_plainly(module, args, kwargs) if replay is None else replay(tensors)

    def _replay(self, module: nn.Module, arguments: Arguments, tensors: list[Tensor]) -> "_Replay | None":
        leaves = (
            (leaf.dtype, leaf.dim()) if isinstance(leaf, Tensor) else (type(leaf), leaf) for leaf in arguments.leaves
        )
        kind = arguments.structure, *leaves
        if kind in self._refused:
            return None
        known = self._known
        state = "changed" if known is None else known.state()
        if known is None or state == "changed":
            known = self._known = _Known(module)
            state = known.state()
        if state != "same":
            return None
        key = kind, *((x.shape, x.stride()) for x in tensors)
        replays = known.replays
        if key not in replays:
            try:
                replay = _Replay(trace(module, arguments))
            except Untraceable:
                self._refused.add(kind)
                self._known = None
                return None
            except Exception:  # the module itself is to say what is wrong with such an input
                replay = None
            replays = known.replays = dict([*replays.items(), (key, replay)][-_KEPT_SHAPES:])
        return replays[key]


class _Known:
    """The replays of a module, for as long as it stays as it is."""

    def __init__(self, module: nn.Module) -> None:
        self.replays: dict[Any, _Replay | None] = {}
        self._watch = Watch(module.modules())
        self._holdings = Holdings(module.modules())

    def state(self) -> str:
        state = self._watch.state()
        return "changed" if state == "same" and not self._holdings.are_unchanged() else state


class _Node(NamedTuple):
    """After it, nothing reads the `dropped` maps."""

    run: Callable[..., Sequence[Tensor]]
    read: Sequence[Map]
    made: Sequence[Map]
    dropped: Collection[Map]


class _Replay:
    def __init__(self, traced: Trace) -> None:
        self._trace = traced
        self._nodes: list[_Node] = []
        needed = {leaf for leaf in traced.results if isinstance(leaf, Map)}
        for node in reversed(traced.nodes):
            run, read, made = _of_call(node) if isinstance(node, Call) else _of_operations(node, needed)
            self._nodes.insert(0, _Node(run, read, made, {*read, *made} - needed))
            needed.update(read)
        traced.nodes.clear()

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        values = dict(zip(self._trace.given, tensors, strict=True))
        for run, read, made, dropped in self._nodes:
            values.update(zip(made, run(*map(values.__getitem__, read)), strict=True))
            for each in dropped:
                del values[each]
        results = [values[leaf] if isinstance(leaf, Map) else leaf for leaf in self._trace.results]
        return tree_unflatten(results, self._trace.nesting)


def _of_call(call: Call) -> tuple[Callable[..., Sequence[Tensor]], list[Map], list[Map]]:
    def run(*tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        args, kwargs = tree_unflatten([next(given) if isinstance(x, Map) else x for x in call.leaves], call.nesting)
        result = call.function(*args, **kwargs)
        return [result] if isinstance(result, Tensor) else tree_leaves(result)

    return run, [leaf for leaf in call.leaves if isinstance(leaf, Map)], call.made


def _of_operations(
    operations: list[Operation], needed: Collection[Map]
) -> tuple[Callable[..., Sequence[Tensor]], list[Map], list[Map]]:
    from sparseframe.layers.convolution.program import Program

    targets = dict.fromkeys(each.target for each in operations)
    given = list(dict.fromkeys(x for each in operations for x in each.read if x not in targets))
    wanted = [each for each in targets if each in needed]
    return Program(merged(operations, wanted), given, wanted), given, wanted
