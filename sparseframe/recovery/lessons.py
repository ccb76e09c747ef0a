"""Chooses the batches that recovery trains on, and those that it is judged on."""

import attrs
from torch import nn

from sparseframe.calibration.augmentation import Augmenter
from sparseframe.calibration.comparison import MOST_BATCHES
from sparseframe.calibration.data import Data, batch_at, hold_out
from sparseframe.model.batch import Batch

_HELD_ONE_IN = 16
_MADE_UP = 0.5
_GOLDEN = 0.618034  # its multiples fall evenly between whole numbers


def split(data: Data) -> tuple[Data, Data]:
    """The batches to train on and those to judge by, which are the same if there are too few to hold any out."""
    count = min(MOST_BATCHES, min(data.group.gather(lambda: len(data.batches))) // _HELD_ONE_IN)
    if not count:
        return data, data
    training, judging = hold_out(data.batches, count)
    return attrs.evolve(data, batches=training, most=data.most - count), attrs.evolve(data, batches=judging, most=count)


class Lessons:
    """A batch for each step. The fraction `made_up` of them are variations on the data.

    By default that is half, if the teacher is sure of the data, as it is of what it was trained on; and else none.
    """

    def __init__(self, model: nn.Module, data: Data, made_up: float | None, is_sure: bool, seed: int) -> None:
        self.batches = data.batches or [data.probe]
        self._augmenter = Augmenter(model, data)
        self.made_up = (_MADE_UP * is_sure if made_up is None else made_up) * self._augmenter.varies
        self._seed = seed
        self._group = data.group

    def at(self, step: int) -> tuple[Batch, int | None]:
        """With its number among the `batches`, unless it is made up."""
        index = batch_at(step, len(self.batches), self._seed)
        if (step + 1) * _GOLDEN % 1 >= self.made_up:
            return self.batches[index], index
        seed = hash((self._seed, step, self._group.rank))
        return self._augmenter.varied(self.batches[index], seed), None
