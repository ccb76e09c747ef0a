"""The report of a whole run, and its table."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
from torch import nn

from sparseframe.checkpoint.saving import SaveReport
from sparseframe.compression.report import CompressReport
from sparseframe.evaluation.common_metrics import Agreement, OutputError
from sparseframe.evaluation.measurement import Latency
from sparseframe.evaluation.quality import Quality
from sparseframe.host.text import columns, counted, format_bytes
from sparseframe.model.reports import Report
from sparseframe.pruning.weights.prune import PruneReport

_LAST_RESORTS = Agreement, OutputError
_TITLES = {
    "macro_f1": "macro F1",
    "entity_f1": "entity F1",
    "f1": "F1",
    "spearman": "Spearman",
    "ndcg_at_10": "nDCG@10",
    "chrf": "chrF",
}


@attrs.frozen(kw_only=True, repr=False)
class PipelineReport(Report):
    """The changed `model`, each step's report, and the measurements. Sparsity and bytes are the whole model's.

    `file_bytes_before` is the size of the weight files that the model was loaded from, if it was. `commit` is
    the one on the Hub that it came from.
    """

    model: nn.Module = attrs.field(repr=False, eq=False, metadata={"data": False})
    steps: tuple[Report, ...]
    kinds: tuple[str, ...] = attrs.field(metadata={"data": False})
    task: str
    commit: str | None = None
    sparsity_before: float
    sparsity_after: float
    bytes_before: int
    bytes_after: int
    file_bytes_before: int | None = None
    quality: tuple[Quality, ...]
    latency: Latency | None
    saved: SaveReport | None
    exported: SaveReport | None
    html: Path | None = None
    notes: tuple[str, ...]
    gate_failures: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        steps = [{"kind": kind, **step.to_dict()} for kind, step in zip(self.kinds, self.steps, strict=True)]
        return super().to_dict() | {"steps": steps}

    def portable(self) -> dict[str, Any]:
        """`to_dict` without the paths, for a folder that may be moved or published."""
        found = self.to_dict()
        for table in filter(None, (found["saved"], found["exported"])):
            del table["path"]
        return {key: value for key, value in found.items() if key != "html"}

    def __str__(self) -> str:
        paths = {"Saved": self.saved and self.saved.path, "Exported": self.exported and self.exported.path}
        files = [f"{action} {path}" for action, path in (paths | {"Reported in": self.html}).items() if path]
        table = columns([("", "before", "after", ""), *self.rows()], right=(1, 2))
        failures = [f"Past the gate: {failure}." for failure in self.gate_failures]
        return "\n".join([*self.step_lines(), *files, "", *table, *failures]).lstrip("\n")

    def step_lines(self) -> list[str]:
        """What each step did, and the notes."""
        compressed = any(isinstance(s, CompressReport) and any(layer.layout for layer in s.layers) for s in self.steps)
        return [
            *(s.summary() if isinstance(s, PruneReport) and compressed else str(s) for s in self.steps),
            *self.notes,
        ]

    def rows(self) -> Iterator[tuple[str, str, str, str]]:
        """Each measure's name, its text before and after, and a remark."""
        pruned = [step for step in self.steps if isinstance(step, PruneReport)]
        remark = f"{pruned[-1].sparsity:.1%} in the pruned layers" if len(set(map(_pruned_names, pruned))) == 1 else ""
        yield "sparsity", f"{self.sparsity_before:.1%}", f"{self.sparsity_after:.1%}", remark
        yield _size_row("bytes in memory", self.bytes_before, self.bytes_after)
        if self.saved:
            yield _size_row("bytes on disk", self.file_bytes_before or self.saved.dense_bytes, self.saved.weight_bytes)
        has_better = any(not isinstance(q.definition, _LAST_RESORTS) and not q.is_at_chance for q in self.quality[:1])
        for quality in self.quality:
            if not (has_better and isinstance(quality.definition, _LAST_RESORTS)):
                yield _quality_row(quality)
        if time := self.latency:
            setting = f"input {' x '.join(map(str, time.shape))}, {counted(time.threads, 'thread')}"
            yield _time_row("latency", time.before_ms, time.after_ms, setting)
            yield _time_row("fastest dense", time.fastest_dense_ms, time.after_ms, time.fastest_dense)
            if time.dense_int8_ms is not None:
                yield _time_row("dense int8", time.dense_int8_ms, time.after_ms, "torch's dynamic layers")


def title_of(metric: str) -> str:
    return _TITLES.get(metric, metric.replace("_", " "))


def _pruned_names(step: PruneReport) -> tuple[str, ...]:
    return tuple(layer.name for layer in step.layers if layer.action == "pruned")


def _quality_row(quality: Quality) -> tuple[str, str, str, str]:
    metric = quality.definition
    about = f"{counted(quality.count, metric.unit)} on {quality.data}"
    about += ", against the dense model" * (quality.against_dense and metric.of_dense is None)
    about += f"; loss {quality.loss:.2f}"
    about += " (95%: {:.2f} to {:.2f})".format(*quality.interval) if quality.interval else ""
    return title_of(metric.name), metric.text(quality.before), metric.text(quality.after), about


def _size_row(name: str, before: int, after: int) -> tuple[str, str, str, str]:
    return name, format_bytes(before), format_bytes(after), f"{after / max(before, 1):.0%} of the size"


def _time_row(name: str, before: float, after: float, remark: str) -> tuple[str, str, str, str]:
    digits = 1 if after >= 10 else 3
    return name, f"{before:.{digits}f} ms", f"{after:.{digits}f} ms", f"{before / after:.2f}x the speed ({remark})"
