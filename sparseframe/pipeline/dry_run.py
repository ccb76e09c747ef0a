"""A dry run: quick stand-ins for the steps show what they would make, and nothing is written."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import attrs
import torch
from torch import nn

from sparseframe.checkpoint.saving import stored_bytes
from sparseframe.checkpoint.state import dense_bytes, saveable_state
from sparseframe.errors import located
from sparseframe.host.text import columns, counted, format_bytes
from sparseframe.model import paging
from sparseframe.model.reports import LayerReport, Report, layer_reports, memory_bytes, no_progress, note_lines
from sparseframe.model.steps import Step, StepContext, outcome
from sparseframe.pipeline.preparation import Prepared
from sparseframe.pipeline.report.weights import WeightReport, matrices


@attrs.frozen(kw_only=True)
class PlannedStep:
    """What a step would do to each layer."""

    kind: str
    layers: tuple[LayerReport, ...]
    keeps_layers: bool = attrs.field(metadata={"data": False})


@attrs.frozen(kw_only=True, repr=False)
class DryRunReport(Report):
    """The expected result. The bytes are the whole model's, on disk without the file's header.

    `dense_bytes` is the size of the files that the model was loaded from, or else of its dense tensors.
    """

    kind: ClassVar[str] = "dry_run"
    steps: tuple[PlannedStep, ...]
    weights: tuple[WeightReport, ...]
    bytes_before: int
    bytes_after: int
    dense_bytes: int
    weight_bytes: int
    outputs: tuple[Path, ...]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        rows = [
            (w.name, " x ".join(map(str, w.shape)), w.pattern, w.form, f"{w.sparsity:.1%}", format_bytes(w.bytes))
            for w in self.weights
        ]
        lines = [*columns([("WEIGHT", "SHAPE", "PATTERN", "FORM", "SPARSITY", "ON DISK"), *rows], right=(4, 5)), ""]
        for index, step in enumerate(self.steps):
            count = sum(layer.action != "skipped" for layer in step.layers)
            unlisted = "changes only values" if step.keeps_layers else "changes layers"
            about = counted(count, "layer") if step.layers else unlisted
            lines += [f"steps[{index}] {step.kind}: {about}", *note_lines(step.layers)]
        return "\n".join([
            *lines,
            *self.notes,
            f"Expected in memory: {format_bytes(self.bytes_after)}, from {format_bytes(self.bytes_before)}.",
            f"Expected on disk: {format_bytes(self.weight_bytes)}, from {format_bytes(self.dense_bytes)}.",
            *(f"A run would write {path}" for path in self.outputs),
            "This was a dry run, and nothing was written.",
        ])  # fmt: skip


def dry_run_steps(steps: Sequence[Step], prepared: Prepared) -> DryRunReport:
    """It changes the prepared model."""
    model = prepared.source.model
    planned = []
    notes = list(prepared.notes)
    before = memory_bytes(model)
    on_disk = prepared.source.file_bytes or dense_bytes(model, saveable_state(model))
    for index, (step, context) in enumerate(zip(steps, prepared.contexts, strict=True)):
        if getattr(step, "scope", None) == "sensitivity":
            notes.append(f"steps[{index}] will allocate sparsity by sensitivity; here each layer has the same.")
        model, done = _stand_in(index, step, model, context)
        keeps_layers = not (step.prunes or step.replaces_layers)
        planned.append(PlannedStep(kind=step.kind, layers=layer_reports(done), keeps_layers=keeps_layers))
    destinations = prepared.destinations
    return DryRunReport(
        steps=tuple(planned),
        weights=tuple(report for report, _, _ in matrices(model)),
        bytes_before=before,
        bytes_after=memory_bytes(model),
        dense_bytes=on_disk,
        weight_bytes=sum(stored_bytes(model).values()),
        outputs=tuple(filter(None, [*destinations.folders, destinations.html])),
        notes=tuple(notes),
    )


def check_order(steps: Sequence[Step], prepared: Prepared) -> None:
    """Raise now what a step would raise because an earlier one has replaced its layers. A copy goes through them."""
    first = int(bool(steps) and steps[0].kind == "shrink")  # any step can take what that leaves
    replacing = [index for index, step in enumerate(steps) if step.replaces_layers and index >= first]
    kinds = [step.kind for step in steps[replacing[0] :]] if replacing else []
    if sorted(kinds) in ([], ["compress"], ["quantize"], ["compress", "quantize"]):  # these take different layers
        return
    try:
        model = paging.deep_copy(prepared.source.model)
    except Exception:  # then the step itself says it
        return
    with torch.random.fork_rng(devices=[]):
        for index, (step, context) in enumerate(zip(steps, prepared.contexts, strict=True)):
            model = _stand_in(index, step, model, attrs.evolve(context, progress=no_progress))[0]


def _stand_in(index: int, step: Step, model: nn.Module, context: StepContext) -> tuple[nn.Module, Report]:
    with located(f"steps[{index}]"):
        # By its older name, which a released program's subclass may have overridden.
        return outcome(step, model, step.rehearse(model, attrs.evolve(context, folder=None)))
