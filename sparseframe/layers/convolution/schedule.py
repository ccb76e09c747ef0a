"""Cuts a program's steps into stages, and gives its buffers their places."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from sparseframe.layers.convolution.kernels import runner
from sparseframe.layers.convolution.kernels.runner import WIDTH


@attrs.frozen(eq=False)
class Buffer:
    """It has so many `rows` in each tile, for so many `pixels` in each image. Or it is a call's `tensor`, by number."""

    rows: int
    pixels: int
    tensor: int | None = None

    def floats(self, images: int) -> int:
        return tiles_of(images, self.pixels) * self.rows * WIDTH


@attrs.frozen(eq=False)
class Step:
    """It gets its own tile of each buffer, but all of those that it reads `whole`. A residual `may_be_target`.

    A step that `is_part` makes some rows of its target, side by side with those for the others.
    """

    kernel: Any
    source: Buffer
    target: Buffer
    other: Buffer | None = None
    arguments: Sequence[int] = ()
    whole: Collection[Buffer] = ()
    may_be_target: bool = False
    is_part: bool = False

    @property
    def buffers(self) -> tuple[Buffer, Buffer, Buffer]:
        return self.source, self.target, self.other or self.source


def tiles_of(images: int, pixels: int) -> int:
    return -(-images * pixels // WIDTH)


class Schedule:
    """In a stage, a tile goes through all steps while it is in the cache. Threads wait for each other between stages.

    A buffer that only one stage uses is passing: each thread has one tile of it.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._stage_of = _stages(steps)
        self._homes = self._overwritten()
        uses: dict[Buffer, list[int]] = {}
        for number, step in enumerate(steps):
            for buffer in step.buffers:
                if buffer.tensor is None:
                    uses.setdefault(self._homes.get(buffer, buffer), []).append(number)
        stages = {buffer: (self._stage_of[own[0]], self._stage_of[own[-1]]) for buffer, own in uses.items()}
        self._kept = {buffer: span for buffer, span in stages.items() if span[0] < span[1]}
        spans = {buffer: (own[0], own[-1]) for buffer, own in uses.items() if buffer not in self._kept}
        self._passing, self.passing_floats = _placed(spans, {buffer: buffer.rows * WIDTH for buffer in spans})

    def kept_places(self, images: int) -> tuple[dict[Buffer, int], int]:
        """With the floats that they take in all."""
        return _placed(self._kept, {buffer: buffer.floats(images) for buffer in self._kept})

    def step_table(self, kept: Mapping[Buffer, int]) -> np.ndarray[Any, Any]:
        def fields(buffer: Buffer, step: Step) -> tuple[int, int, int, int]:
            if buffer.tensor is not None:
                return runner.FIRST_TENSOR + buffer.tensor, 0, 0, buffer.rows * buffer.pixels
            home = self._homes.get(buffer, buffer)
            if home in kept:
                return runner.KEPT, kept[home], 0 if buffer in step.whole else buffer.rows * WIDTH, 0
            return runner.PASSING, self._passing[home], 0, 0

        table = np.zeros((len(self._steps), runner.STEP_FIELDS), np.int64)
        for row, step in zip(table, self._steps, strict=True):
            own = [step.kernel.address, *(k for buffer in step.buffers for k in fields(buffer, step)), *step.arguments]
            row[: len(own)] = own
        return table

    def stage_table(self) -> np.ndarray[Any, Any]:
        rows = []
        for _, own in itertools.groupby(range(len(self._steps)), self._stage_of.__getitem__):
            first, *rest = own
            step, count = self._steps[first], 1 + len(rest)
            rows.append((first, *((count, 1) if step.is_part else (1, count)), step.target.pixels))
        return np.array(rows, np.int64)

    def _overwritten(self) -> dict[Buffer, Buffer]:
        """The targets that take the place of their residual, which nothing reads any more, with that place's owner."""
        last_steps = {buffer: k for k, step in enumerate(self._steps) for buffer in step.buffers}
        read_whole = {(self._stage_of[k], buffer) for k, step in enumerate(self._steps) for buffer in step.whole}
        homes: dict[Buffer, Buffer] = {}
        for number, step in enumerate(self._steps):
            other = step.other
            if not step.may_be_target or other is None or other is step.source:
                continue
            if last_steps[other] == number and (self._stage_of[number], other) not in read_whole:
                homes[step.target] = homes.get(other, other)
        return homes


def _stages(steps: Sequence[Step]) -> list[int]:
    numbers: list[int] = []
    written: list[Buffer] = []
    for last, step in zip([None, *steps], steps, strict=False):
        goes_on = bool(written) and written[0].pixels == step.target.pixels and not set(written) & set(step.whole)
        if last is not None and (last.is_part or step.is_part):
            goes_on = last.is_part and step.is_part and last.target is step.target
        numbers.append(numbers[-1] + (not goes_on) if numbers else 0)
        written = [*written, step.target] if goes_on else [step.target]
    return numbers


def _placed(spans: Mapping[Buffer, tuple[int, int]], sizes: Mapping[Buffer, int]) -> tuple[dict[Buffer, int], int]:
    """Each goes to the first gap among those whose spans meet its own. They must come in the order of their starts."""
    places: dict[Buffer, int] = {}
    alive: list[Buffer] = []
    for buffer, (start, _) in spans.items():
        alive = sorted((each for each in alive if spans[each][1] >= start), key=places.__getitem__)
        place = 0
        for each in alive:
            if place + sizes[buffer] > places[each]:
                place = places[each] + sizes[each]
        places[buffer] = place
        alive.append(buffer)
    return places, max((places[buffer] + sizes[buffer] for buffer in places), default=0)
