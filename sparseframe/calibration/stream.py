"""Takes all batches through a model one block at a time, driven by the model's own forward."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import attrs
from torch import Tensor, nn

from sparseframe.calibration.blocks import Call, intercepted
from sparseframe.calibration.devices import on_device, resident
from sparseframe.model.batch import Batch, explained
from sparseframe.model.fast_matmul import FastMatmuls
from sparseframe.model.heap import trim_at_times
from sparseframe.model.offload import OffloadStore

Watch = Callable[[Batch], AbstractContextManager[Any]]


@attrs.frozen(kw_only=True, eq=False)
class Route:
    """The blocks that a forward pass calls once each, in order, and those that it was not seen to call.

    `last_reader` has the position of the last block that depends on each one's output. It is None if stored outputs
    cannot stand in for the blocks. `owners` has, for the id of each weight that was used, the position of the block
    that used it, or None if no single one did. `used_once` has those that were in just one matmul.
    """

    blocks: list[nn.Module]
    unseen: list[nn.Module]
    last_reader: list[int] | None
    owners: dict[int, int | None]
    used_once: set[int]


class Stop(BaseException):
    """Ends a forward pass. It is no Exception, which the model might catch."""


@attrs.frozen
class Hook:
    """The context of a `Watch` may give one. It gets the block, its first argument and its output."""

    see: Callable[[nn.Module, Any, Any], object]


class Stream:
    """At `position`, earlier blocks return their stored outputs, or zeros if nothing depends on those any more.

    A batch that takes another way than the route gets real forward passes, which stop after the block.
    """

    def __init__(self, model: nn.Module, batches: Sequence[Batch], route: Route) -> None:
        self.model = model
        self.batches = batches
        self.route = route
        self.stores: list[OffloadStore] = []
        self.off_route = set(range(len(batches)) if route.last_reader is None else ())

    @property
    def position(self) -> int:
        return len(self.stores)

    @property
    def block(self) -> nn.Module:
        return self.route.blocks[self.position]

    def visit(self, index: int, action: Callable[[Call], object]) -> None:
        """Run one batch up to the present block, and hand its call to `action`, unless the batch does not reach it."""
        trim_at_times()
        with FastMatmuls(), on_device(self.model), explained(self.batches[index]):
            if index in self.off_route or not self._replay(index, action):
                self.off_route.add(index)
                self._run(index, action)

    def look(self, watch: Watch) -> None:
        """Run the present block on every batch, each within `watch(batch)`, which may end it by raising `Stop`."""
        with resident(self.block):
            for index, batch in enumerate(self.batches):
                self.visit(index, functools.partial(self._watched, watch, batch))

    def advance(self, watch: Watch = nullcontext) -> None:
        """Run the present block on every batch, each within `watch(batch)`, and store its outputs."""
        store = OffloadStore()

        def keep(index: int, call: Call) -> None:
            store.put(index, self._watched(watch, self.batches[index], call))

        with resident(self.block):
            for index in range(len(self.batches)):
                self.visit(index, functools.partial(keep, index))
        for earlier, stale in enumerate(self.stores):
            if not self._is_read(earlier, self.position + 1):
                stale.empty()
        self.stores.append(store)

    def _watched(self, watch: Watch, batch: Batch, call: Any) -> Any:
        with watch(batch) as hook:
            output = call()
            if isinstance(hook, Hook):
                hook.see(self.block, next(iter((*call.args, *call.keywords.values())), None), output)
            return output

    def _is_read(self, position: int, start: int) -> bool:
        return self.route.last_reader is not None and self.route.last_reader[position] >= start

    def _replay(self, index: int, action: Callable[[Call], object]) -> bool:
        passed = 0
        arrived = False
        zeros = dict[object, Tensor]()

        def handle(block: nn.Module, call: Call) -> Any:
            nonlocal passed, arrived
            if arrived:
                return call()
            if block is not self.route.blocks[passed]:
                raise Stop
            if passed == self.position:
                arrived = True
                action(call)
                raise Stop
            store = self.stores[passed]
            passed = passed + 1
            return store.get(index) if self._is_read(passed - 1, self.position) else store.blank(index, zeros)

        try:
            with intercepted([*self.route.blocks, *self.route.unseen], handle):
                self.batches[index].run(self.model)
        except Stop:
            pass
        except Exception:
            if arrived:
                raise
        return arrived

    def _run(self, index: int, action: Callable[[Call], object]) -> None:
        def handle(block: nn.Module, call: Call) -> None:
            action(call)
            raise Stop

        try:
            with intercepted([self.block], handle):
                self.batches[index].run(self.model)
        except Stop:
            pass
