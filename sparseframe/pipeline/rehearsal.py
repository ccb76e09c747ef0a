"""A dry run: quick stand-ins for the steps show what they would make, and nothing is written."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import attrs

from sparseframe.checkpoint.saving import stored_bytes
from sparseframe.checkpoint.state import dense_bytes, saveable_state
from sparseframe.errors import located
from sparseframe.pipeline.preparation import Prepared
from sparseframe.pipeline.steps import Step
from sparseframe.pipeline.weights import WeightReport, matrices
from sparseframe.reports import LayerReport, QuantizeReport, Report, memory_bytes, note_lines
from sparseframe.text import columns, counted, format_bytes


@attrs.frozen(kw_only=True)
class PlannedStep:
    """What a step would do to each layer."""

    kind: str
    layers: tuple[LayerReport, ...]


@attrs.frozen(kw_only=True, repr=False)
class DryRunReport(Report):
    """The expected result. The bytes are the whole model's, on disk without the file's header."""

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
        lines = [*columns([("WEIGHT", "SHAPE", "PATTERN", "FORM", "ZEROS", "ON DISK"), *rows], right=(4, 5)), ""]
        for index, step in enumerate(self.steps):
            count = sum(layer.action != "skipped" for layer in step.layers)
            about = counted(count, "layer") if step.layers else "changes only values"
            lines += [f"steps[{index}] {step.kind}: {about}", *note_lines(step.layers)]
        return "\n".join([
            *lines,
            *self.notes,
            f"Expected in memory: {format_bytes(self.bytes_after)}, from {format_bytes(self.bytes_before)}.",
            f"Expected on disk: {format_bytes(self.weight_bytes)}, from {format_bytes(self.dense_bytes)}.",
            *(f"A run would write {path}" for path in self.outputs),
            "This was a dry run, and nothing was written.",
        ])  # fmt: skip


def rehearse(steps: Sequence[Step], prepared: Prepared) -> DryRunReport:
    """It changes the prepared model."""
    model, planned, notes = prepared.source.model, [], list(prepared.notes)
    before = memory_bytes(model)
    for index, (step, context) in enumerate(zip(steps, prepared.contexts, strict=True)):
        if getattr(step, "scope", None) == "sensitivity":
            notes.append(f"steps[{index}] will share the zeros by sensitivity; here each layer has the same share.")
        with located(f"steps[{index}]"):
            done = step.rehearse(model, context)
        model = done.model if isinstance(done, QuantizeReport) else model
        planned.append(PlannedStep(kind=step.kind, layers=getattr(done, "layers", ())))
    destinations = prepared.destinations
    return DryRunReport(
        steps=tuple(planned),
        weights=tuple(report for report, _, _ in matrices(model)),
        bytes_before=before,
        bytes_after=memory_bytes(model),
        dense_bytes=dense_bytes(saveable_state(model)),
        weight_bytes=sum(stored_bytes(model).values()),
        outputs=tuple(filter(None, [*destinations.folders, destinations.html])),
        notes=tuple(notes),
    )
