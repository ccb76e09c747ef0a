"""Gathers the statistics of a model's weights, one block at a time."""

import functools
from collections.abc import Iterator, Mapping

from torch import nn

from sparseframe.calibration.blocks import find_blocks
from sparseframe.calibration.data import Data
from sparseframe.calibration.devices import on_device, resident
from sparseframe.calibration.fitting import Aim, Regressions, Targets
from sparseframe.calibration.moments import Moments
from sparseframe.calibration.statistics import Statistics
from sparseframe.calibration.stream import Stream
from sparseframe.calibration.tracing import trace
from sparseframe.model.axes import Axes
from sparseframe.model.batch import explained
from sparseframe.model.fast_matmul import FastMatmuls
from sparseframe.model.layer_masks import Slot

SLOW_NOTE = "Stored outputs cannot stand in for this model's blocks, so earlier blocks ran anew for each later one."


class Sweep:
    """Iterating gives the statistics of each block's weights, or None for a weight that no sample reached.

    The model must be in eval mode. With `in_turn`, the caller may change those weights before it asks for more: the
    block then runs again, for the next one's inputs. The layers that an `aim` covers get a `Fit`, and with
    `in_turn` they come a stage at a time, so that each sees what the earlier ones of its block have become.
    """

    def __init__(
        self,
        model: nn.Module,
        data: Data,
        weights: Mapping[Slot, Axes],
        *,
        hessian: bool,
        in_turn: bool,
        aim: Aim | None = None,
    ) -> None:
        self.notes: list[str] = []
        self._model = model
        self._data = data
        self._hessian = hessian
        self._in_turn = in_turn
        self._aim = aim
        axes = {id(slot.weight): axes for slot, axes in weights.items()}
        self._route = trace(model, data, axes, lambda block: any(id(p) in axes for p in block.parameters()))
        self._is_used_once = {slot for slot in weights if id(slot.weight) in self._route.used_once}
        self._on_route: list[dict[Slot, Axes]] = [{} for _ in self._route.blocks]
        # A weight that several blocks use, or one block several times, is watched through whole forward passes.
        self._elsewhere: dict[nn.Module | None, dict[Slot, Axes]] = {}
        homes = {module: block for block in find_blocks(model) for module in block.modules()}
        positions = {block: position for position, block in enumerate(self._route.blocks)}
        for slot in weights:
            position = self._route.owners.get(id(slot.weight), positions.get(homes.get(slot.module)))  # type: ignore[arg-type]
            if position is not None:
                self._on_route[position][slot] = weights[slot]
            else:
                home = homes.get(slot.module) if id(slot.weight) in self._route.owners else None
                self._elsewhere.setdefault(home, {})[slot] = weights[slot]

    def __iter__(self) -> Iterator[dict[Slot, Statistics | None]]:
        yield from self._along_route()
        group = self._data.group
        for weights in self._elsewhere.values():
            moments = Moments(self._model, weights, self._hessian)
            group.gather(functools.partial(self._whole_passes, moments))
            yield moments.statistics(group)

    def _along_route(self) -> Iterator[dict[Slot, Statistics | None]]:
        batches = self._data.batches
        group = self._data.group
        stream = Stream(self._model, batches, self._route)
        aim = self._aim
        targets = Targets(aim, self._model, batches, self._route) if aim and aim.reference else None
        for position, weights in enumerate(self._on_route, 1):
            fitted = [slot for slot in weights if aim is not None and aim.covers(slot)]
            if targets is not None:
                group.gather(functools.partial(targets.advance, fitted))
            with resident(self._route.blocks[position - 1]):
                for slots in self._stages(weights, fitted):
                    own = {slot: weights[slot] for slot in slots}
                    moments: Moments | Regressions
                    if aim is not None and slots and slots[0] in fitted:
                        moments = Regressions(self._model, own, aim, targets)
                    else:
                        moments = Moments(self._model, own, self._hessian)
                    if not self._in_turn:
                        group.gather(functools.partial(stream.advance, moments.watching))
                    elif slots:
                        all_once = all(map(self._is_used_once.__contains__, slots))
                        group.gather(functools.partial(stream.look, functools.partial(moments.watching, stop=all_once)))
                    yield moments.statistics(group)
                    del moments  # before the next ones take their memory
                if self._in_turn and position < len(self._on_route):
                    group.gather(stream.advance)
        if any(group.gather(lambda: bool(stream.off_route))) and len(self._on_route) > 1:
            self.notes = [SLOW_NOTE]

    def _stages(self, weights: Mapping[Slot, Axes], fitted: list[Slot]) -> list[list[Slot]]:
        """Without `in_turn` there is one, and an aim must cover all of its layers or none."""
        if self._aim is None or not self._in_turn or not fitted:
            return [list(weights)]
        others = [slot for slot in weights if slot not in fitted]
        return [others] * bool(others) + list(self._aim.stages(fitted))

    def _whole_passes(self, moments: Moments) -> None:
        for batch in self._data.batches:
            with FastMatmuls(), on_device(self._model), moments.watching(batch), explained(batch):
                batch.run(self._model)
