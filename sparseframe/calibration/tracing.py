"""Learns a model's route from one batch: the order of its blocks, and which outputs each of them depends on."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from sparseframe.calibration.blocks import find_blocks, intercepted, main_tensor
from sparseframe.calibration.data import Data
from sparseframe.calibration.stream import Route, Stream
from sparseframe.calibration.uses import Uses
from sparseframe.model.axes import Axes
from sparseframe.model.batch import Batch, explained
from sparseframe.model.fast_matmul import FastMatmuls
from sparseframe.torch_private import tree_leaves

_MOST_STORED = 8  # blocks whose outputs are needed at once
_COMPARED = 4096  # values of each output
_TOLERANCE = 1e-3
_TO_PYTHON = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__", "__array__"}


def trace(model: nn.Module, data: Data, weights: Mapping[int, Axes], wanted: Callable[[nn.Module], bool]) -> Route:
    """The route up to the last `wanted` block, for the `weights` with these ids. Replaying it has been checked."""
    blocks = find_blocks(model)
    tracer = _Tracer()
    batch = data.probe
    uses = Uses(weights, lambda weight, inputs: tracer.users[id(weight)].append(tracer.running))
    with FastMatmuls(), tracer, uses, intercepted(blocks, tracer.handle), explained(batch):
        batch.run(model)

    once = [k for k, block in enumerate(tracer.calls) if tracer.counts[block] == 1]
    once = once[: max((position + 1 for position, k in enumerate(once) if wanted(tracer.calls[k])), default=0)]
    positions = {k: position for position, k in enumerate(once)}
    reads = list[set[int]]()
    for sources in tracer.sources:  # a block that is called again and again runs anew each time, on what it reads
        reads.append({end for k in sources for end in ([k] if k in positions else reads[k])})
    last_reader = [max((p for p, later in enumerate(once) if k in reads[later]), default=0) for k in once]
    route = Route(
        blocks=[tracer.calls[k] for k in once],
        unseen=[block for block in blocks if not tracer.counts[block]],
        last_reader=last_reader,
        owners={key: positions.get(ks[0]) if len(set(ks)) == 1 else None for key, ks in tracer.users.items()},
        used_once={key for key, users in tracer.users.items() if len(users) == 1},
    )
    stored = max((sum(last >= p for last in last_reader[:p]) for p in range(len(once))), default=0)
    can_store = stored <= _MOST_STORED and tracer.opaque.isdisjoint(once[:-1])
    if can_store and _replays(model, [batch, *data.batches[-1:]], route, [tracer.samples[k] for k in once]):
        return route
    return attrs.evolve(route, last_reader=None)


class _Tracer(TorchFunctionMode):
    """Follows each block's output through the operations between the blocks. Calls are numbered in order."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[nn.Module] = []
        self.counts: Counter[nn.Module] = Counter()
        self.sources: list[set[int]] = []
        self.samples: list[Tensor] = []
        self.users: defaultdict[int, list[int]] = defaultdict(list)
        self.opaque: set[int] = set()  # calls that returned objects which cannot be stored
        self.running = -1
        self._made_from = WeakIdKeyDictionary()
        self._decided_by: set[int] = set()  # outputs that Python code has looked at

    def handle(self, block: nn.Module, call: Any) -> Any:
        if self.running >= 0:
            self.counts[block] += 2
            return call()
        self.counts[block] += 1
        self.running = len(self.calls)
        self.calls.append(block)
        self.sources.append(self._sources((call.args, call.keywords)) | self._decided_by)
        output = call()
        self.samples.append(_sample(output))
        if not all(isinstance(leaf, Tensor | str | int | float | None) for leaf in tree_leaves(output)):
            self.opaque.add(self.running)
        self._mark(_tensors(output), {self.running})
        self.running = -1
        return output

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if self.running < 0 and (sources := self._sources((args, kwargs))):
            name = getattr(func, "__name__", "")
            self._decided_by |= sources if name in _TO_PYTHON else set()
            self._mark(_tensors(args[0] if name == "__setitem__" else result), sources)
        return result

    def _sources(self, tree: object) -> set[int]:
        return {source for tensor in _tensors(tree) for source in self._made_from.get(tensor, ())}

    def _mark(self, tensors: Iterable[Tensor], sources: set[int]) -> None:
        for tensor in tensors:
            self._made_from[tensor] = sources


def _replays(model: nn.Module, batches: Sequence[Batch], route: Route, samples: Sequence[Tensor]) -> bool:
    """Whether the first batch gives those outputs again. The second overwrites any state that blocks keep."""
    stream = Stream(model, batches, route)
    for expected in samples:
        try:
            stream.advance()
        except Exception:
            return False
        if 0 in stream.off_route:
            return False
        found = _sample(stream.stores[-1].get(0))
        if found.shape != expected.shape or (found - expected).norm() > _TOLERANCE * expected.norm():
            return False
    return True


def _sample(output: object) -> Tensor:
    tensor = main_tensor(output)
    if tensor is None:
        return torch.empty(0)
    return tensor.flatten()[:: tensor.numel() // _COMPARED | 1].cpu().double().nan_to_num(0, 0, 0)


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
