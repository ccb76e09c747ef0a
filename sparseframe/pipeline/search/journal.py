"""Keeps the search's state and each candidate's weights, so that a killed run can go on."""

import copy
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
from torch import nn

from sparseframe.checkpoint.folder import file_errors
from sparseframe.checkpoint.loading import load
from sparseframe.checkpoint.saving import save
from sparseframe.errors import CheckpointError, ConfigError, located
from sparseframe.host.records import build
from sparseframe.model import layers
from sparseframe.model.heap import off_the_heap
from sparseframe.pipeline.search.candidates import Candidate
from sparseframe.pipeline.search.latencies import Latencies
from sparseframe.pipeline.search.margin import Answers

_STATE = "search.json"


@attrs.define(kw_only=True)
class State:
    """`rounds` are done, after `seconds` of the `limit`. The script began anew at `first_round`, when that was raised.

    `key` stands for the model, the data, the goal and the machine.
    `recipes` are the steps of the precisions that follow the usual ones.
    `pace` has, for each kind of work, the seconds that a unit of it took.
    `excess` has, by a layer's name, that of its part's curve.
    """

    key: str
    limit: float
    seconds: float = 0.0
    rounds: int = 0
    first_round: int = 0
    batches: int = 0
    dense_ms: float = 0.0
    precision: int = 0
    candidates: list[Candidate] = attrs.Factory(list)
    answers: Answers | None = None
    latencies: Latencies | None = None
    recipes: list[list[dict[str, Any]]] = attrs.Factory(list)
    pace: dict[str, float] = attrs.Factory(dict)
    excess: dict[str, float] = attrs.Factory(dict)
    notes: list[str] = attrs.Factory(list)


class Journal:
    """One rank's folder."""

    def __init__(self, folder: Path, dense: nn.Module) -> None:
        self._folder = folder
        self._dense = dense

    def read(self, key: str) -> State | None:
        """None unless it holds progress for this very search."""
        path = self._folder / _STATE
        if not path.is_file():
            return None
        with located(f"cannot go on from {self._folder}, so delete it"):
            try:
                content = json.loads(path.read_bytes())
                return build(State, content) if content["key"] == key else None
            except (KeyError, TypeError, ValueError, ConfigError) as error:
                raise CheckpointError(f"{_STATE} is damaged") from error

    def write(self, state: State) -> None:
        partial = self._folder / f"{_STATE}.partial"
        with located(self._folder), file_errors("cannot keep progress"):
            self._folder.mkdir(parents=True, exist_ok=True)
            partial.write_text(json.dumps(attrs.asdict(state)), encoding="utf-8")
            partial.replace(self._folder / _STATE)

    def keep(self, number: int, model: nn.Module) -> None:
        save(model, self._path(number))

    def has(self, number: int) -> bool:
        return self._path(number).is_dir()

    def model(self, number: int | None) -> nn.Module:
        """A new one with tensors of its own, as it was kept. None is the dense model."""
        with off_the_heap():
            if number is None:
                return copy.deepcopy(self._dense)
            return load(self._path(number), layers.detached_copy(self._dense)[0])  # type: ignore[no-any-return]

    def files(self, number: int) -> dict[str, bytes]:
        """For another rank, which may be on another machine."""
        folder = self._path(number)
        return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    def take(self, number: int, files: Mapping[str, bytes]) -> None:
        with located(self._folder), file_errors("cannot keep progress"):
            for name, content in files.items():
                (self._path(number) / name).parent.mkdir(parents=True, exist_ok=True)
                (self._path(number) / name).write_bytes(content)

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _path(self, number: int) -> Path:
        return self._folder / f"candidate-{number}"
