"""Changes a model all or nothing."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sparseframe.calibration.shelf import Shelf


class Undo:
    """A context for writes to weights, which are taken back if it ends in an error. The old values wait on a shelf."""

    def __init__(self) -> None:
        self._shelf, self._written = Shelf(memory_share=1 / 16), list[Tensor]()

    def write(self, weight: Tensor, values: Tensor) -> None:
        """Each weight may be written once."""
        self._shelf.put(len(self._written), weight)
        self._written.append(weight)
        _copy(weight, values)

    def __enter__(self) -> "Undo":
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if kind is not None:
            commit([functools.partial(self._restore, k) for k in range(len(self._written))])

    def _restore(self, k: int) -> None:
        _copy(self._written[k], self._shelf.get(k))


def _copy(weight: Tensor, values: Tensor) -> None:
    with torch.inference_mode():  # allows the write whichever mode the weight was made in
        weight.copy_(values)


def commit(changes: Sequence[Callable[[], object]]) -> None:
    """Apply changes that are fully prepared and can be repeated. Ctrl-C takes effect once all are made."""
    done, interrupt = 0, None
    while done < len(changes):
        try:
            while done < len(changes):
                changes[done]()
                done += 1
        except KeyboardInterrupt as error:
            interrupt = error
    if interrupt:
        raise interrupt
