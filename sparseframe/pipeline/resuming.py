"""Keeps the model after each step that read data, so that a run that was stopped does not repeat it."""

import json
import shutil
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import attrs
import torch
from torch import nn

from sparseframe.calibration.blocks import plainly
from sparseframe.calibration.data import contents, digest
from sparseframe.checkpoint import filters
from sparseframe.checkpoint.folder import RUN_PREFIX, annotate
from sparseframe.checkpoint.loading import load
from sparseframe.checkpoint.manifest import MANIFEST, VERSION
from sparseframe.checkpoint.saving import save
from sparseframe.errors import CheckpointError, SparseframeError, located
from sparseframe.host.records import build
from sparseframe.model import huggingface
from sparseframe.model.batch import Batch, explained, tensors_in
from sparseframe.model.decoding import with_decoder_inputs
from sparseframe.model.reports import Report
from sparseframe.model.steps import Step, StepContext
from sparseframe.pipeline.report.record import versions

_FINISHED = "finished"
_STEPS = f"{RUN_PREFIX}steps.json"


class FinishedSteps:
    """Made before the first step. Kept work serves a run with the same model, data, versions and steps up to there."""

    def __init__(
        self, folder: Path | None, model: nn.Module, steps: Sequence[Step], contexts: list[StepContext]
    ) -> None:
        worth_it = [k for k, context in enumerate(contexts[:-1]) if context.data is not None and folder is not None]
        self._folder = Path(folder or "", _FINISHED)
        self._keys = dict[int, str]()
        self.notes = list[str]()
        if worth_it:
            first = (contexts[worth_it[0]].data or [])[0]
            key = digest([VERSION, versions(), contexts[0].seed, *traits(model, first)])
            for k in range(worth_it[-1] + 1):
                batches = [*(contexts[k].data or ()), *(contexts[k].evaluation or ())]
                key = digest([key, repr(steps[k]), *contents(batches)])
                self._keys |= {k + 1: key} if k in worth_it else {}

    def resume(self, model: nn.Module) -> tuple[nn.Module, list[Report]]:
        """The model after the steps that an earlier run finished, and their reports."""
        if not self._keys or not (self._folder / _STEPS).is_file():
            return model, []
        with located(f"cannot go on from {self._folder}, so delete it"):
            try:
                kept = json.loads((self._folder / _STEPS).read_bytes())
                if kept["key"] != self._keys.get(len(kept["reports"])):
                    return model, []
            except (KeyError, TypeError, ValueError) as error:
                raise CheckpointError(f"{_STEPS} is damaged") from error
            model = load(self._folder, model)
            reports = [restored_report(name, fields, model) for name, fields in kept["reports"]]
        self.notes.append(f"The steps up to steps[{len(reports) - 1}] were finished by an earlier run.")
        return model, reports

    def keep(self, model: nn.Module, reports: Sequence[Report]) -> None:
        """Call it after each step."""
        if len(reports) not in self._keys:
            return
        try:
            kept = list(map(kept_report, reports))
            text = json.dumps({"key": self._keys[len(reports)], "reports": kept})
            for name, fields in json.loads(text)["reports"]:
                restored_report(name, fields, model)  # a plugin's report may not come back from JSON
            with interrupt_deferred():
                save(model, self._folder)
                annotate(self._folder, MANIFEST, {_STEPS: text})
        except (SparseframeError, TypeError) as error:
            self.notes.append(f"The result of steps[{len(reports) - 1}] could not be kept for resuming: {error}")


def discard(folder: Path) -> None:
    """Remove a run's progress, and the folder if nothing else is in it."""
    if (folder / _FINISHED / MANIFEST).is_file():
        shutil.rmtree(folder / _FINISHED)
    for step in folder.glob("step-[0-9]*"):
        shutil.rmtree(step, ignore_errors=True)
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def interrupt_deferred() -> Iterator[None]:
    """A first Ctrl-C takes effect when the block ends, and a second at once."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, signal.default_int_handler))
    try:
        yield
    finally:
        was_pressed = signal.signal(signal.SIGINT, signal.default_int_handler) is signal.default_int_handler
    if was_pressed:
        raise KeyboardInterrupt


def traits(model: nn.Module, batch: Batch) -> list[object]:
    """Its output stands for its code, and for the settings that its tensors do not show."""
    with plainly(model), explained(batch), torch.random.fork_rng(devices=[]):
        outputs = list(tensors_in(with_decoder_inputs(model, [batch])[0].run(model)))
    records, states = filters.encode(model)
    tensors = [*outputs, *model.parameters(), *model.buffers(), *states.values()]
    plain = [t for t in tensors if not nn.parameter.is_lazy(t) and t.layout == torch.strided and not t.is_nested]
    return [str(model), repr(records), str(model.config) if huggingface.is_model(model) else None, *plain]


def kept_report(report: Report) -> tuple[str, dict[str, Any]]:
    """The name of its class, and its fields."""
    return f"{type(report).__module__}:{type(report).__qualname__}", report.to_dict()


def restored_report(name: str, fields: dict[str, Any], model: nn.Module) -> Report:
    """The steps have imported their reports' classes, so nothing that the file names is imported."""
    module, _, own = name.partition(":")
    kind: Any = getattr(sys.modules.get(module), own, None)
    if not isinstance(kind, type) or not issubclass(kind, Report):
        raise CheckpointError(f"there is no report class {name} at the top level of a module")
    return build(kind, fields | ({"model": model} if "model" in attrs.fields_dict(cast(Any, kind)) else {}))
