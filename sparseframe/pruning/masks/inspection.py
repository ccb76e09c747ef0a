"""What `sparseframe inspect` and `sparseframe check` find out about stored weights."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor

from sparseframe.checkpoint.stored import Stored, stored_tensors
from sparseframe.errors import ConfigError, TensorError, located
from sparseframe.host.patterns import parse_pattern
from sparseframe.host.text import columns, counted, format_bytes, printable
from sparseframe.model.axes import Axes
from sparseframe.model.layers import dtype_name
from sparseframe.model.recognition import recognize
from sparseframe.model.reports import LayerReport, Progress, Report, note_lines, skip_reasons, tracked
from sparseframe.model.selection import Globs, apply_globs
from sparseframe.pruning.masks.algorithms import BoundChecker
from sparseframe.pruning.weights.planning import too_small


@attrs.frozen(kw_only=True)
class TensorReport:
    """One stored tensor. `pattern` and `axis`, which the groups run along, are None below rank two."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    non_zeros: int
    density: float | None
    pattern: str | None
    axis: int | None
    bytes: int
    dense_bytes: int


@attrs.frozen(kw_only=True, repr=False)
class Inspection(Report):
    """Every stored tensor, and the totals."""

    path: Path
    tensors: tuple[TensorReport, ...]
    density: float | None
    bytes: int
    dense_bytes: int

    def __str__(self) -> str:
        """A row for each matrix, one for all other tensors, and the total."""
        rows = [("TENSOR", "SHAPE", "DTYPE", "PATTERN", "DENSITY", "BYTES")]
        for tensor in self.tensors:
            if tensor.pattern is not None:
                along = f", axis {tensor.axis}" if tensor.axis != 1 and tensor.pattern[0].isdigit() else ""
                about = tensor.name, " x ".join(map(str, tensor.shape)), tensor.dtype, tensor.pattern + along
                rows.append((*about, f"{tensor.density:.1%}", format_bytes(tensor.bytes)))
        if others := [tensor.bytes for tensor in self.tensors if tensor.pattern is None]:
            rows.append((counted(len(others), "other tensor"), "", "", "", "", format_bytes(sum(others))))
        rows.append(
            ("total", "", "", "", "" if self.density is None else f"{self.density:.1%}", format_bytes(self.bytes))
        )
        lines = columns(rows, right=(4, 5))
        if self.bytes != self.dense_bytes:
            lines[-1] += f" ({format_bytes(self.dense_bytes)} dense)"
        return "\n".join(lines)


@attrs.frozen(kw_only=True, repr=False)
class Verdict(Report):
    """Each matrix "passed", "failed" or was "skipped". `ok` means that none failed."""

    path: Path
    pattern: str
    ok: bool
    layers: tuple[LayerReport, ...]

    def __str__(self) -> str:
        """Each failure, the reasons for skips, and the count."""
        failed = [f"  failed {layer.name}: {layer.note}" for layer in self.layers if layer.action == "failed"]
        passed = sum(layer.action == "passed" for layer in self.layers)
        skipped = note_lines(layer for layer in self.layers if layer.action == "skipped")
        total = counted(passed + len(failed), "weight")
        summary = (
            f"OK: {self.pattern} holds in {total}."
            if self.ok
            else f"FAILED: {self.pattern} is broken in {len(failed)} of {total}."
        )
        return "\n".join(map(printable, [*failed, *skipped, summary]))


def inspect(path: Path, axis: int | None, progress: Progress) -> Inspection:
    """The density, pattern and bytes of each tensor."""
    with stored_tensors(path) as stored:
        keys = _in_order(stored.shapes)
        tensors = []
        for key in tracked(keys, "inspect", progress):
            with located(key):
                tensors.append(_inspected(stored, key, axis))
    size = sum(torch.Size(tensor.shape).numel() for tensor in tensors)
    return Inspection(
        path=path,
        tensors=tuple(tensors),
        density=sum(tensor.non_zeros for tensor in tensors) / size if size else None,
        bytes=sum(tensor.bytes for tensor in tensors),
        dense_bytes=sum(tensor.dense_bytes for tensor in tensors),
    )


def check(
    path: Path, pattern: Any, checker: str | None, axis: int | None, include: Globs, exclude: Globs, progress: Progress
) -> Verdict:
    """Check the weights that `prune` would choose or has pruned. Raises `ConfigError` if there is none."""
    pattern = parse_pattern(pattern)
    bound = BoundChecker(checker, pattern)
    layers = []
    with stored_tensors(path) as stored:
        keys = _in_order(stored.roles)
        verdicts = apply_globs(
            [(key.removesuffix(".weight"), key, *stored.roles[key].names) for key in keys], include, exclude
        )
        for key, (reason, asked_for) in zip(tracked(keys, "check", progress), verdicts, strict=True):
            with located(key):
                role = stored.roles[key]
                shape = stored.shapes[key]
                axes = _axes(stored, key, axis)
                if reason is None and 0 in shape:
                    reason = "it is empty"
                if reason is None and not asked_for and not role.pruned:
                    reason = role.skipped or too_small(pattern, shape, axes, asked_for=False)
                if reason is None:
                    reason = bound.violation(_non_zeros(stored.read(key)[0]), pattern, axes)
                    layers.append(LayerReport(name=key, action="failed" if reason else "passed", note=reason))
                else:
                    layers.append(LayerReport(name=key, action="skipped", note=reason))
        if all(layer.action == "skipped" for layer in layers):
            why = skip_reasons(layers) or "it holds no matrix"
            raise ConfigError(f"there is no weight to check: {why}")
    ok = not any(layer.action == "failed" for layer in layers)
    return Verdict(path=path, pattern=str(pattern), ok=ok, layers=tuple(layers))


def _inspected(stored: Stored, key: str, axis: int | None) -> TensorReport:
    tensor, size, dtype = stored.read(key)
    kept = _non_zeros(tensor)
    axes = _axes(stored, key, axis) if key in stored.roles and tensor.numel() else None
    count = int(kept.count_nonzero())
    return TensorReport(
        name=key,
        shape=tuple(tensor.shape),
        dtype=dtype_name(dtype),
        non_zeros=count,
        density=count / tensor.numel() if tensor.numel() else None,
        pattern=recognize(kept, axes) if axes else None,
        axis=axes.inputs if axes else None,
        bytes=size,
        dense_bytes=tensor.nbytes,
    )


def _axes(stored: Stored, key: str, axis: int | None) -> Axes:
    role = stored.roles[key]
    if axis is not None:
        return Axes.of(stored.shapes[key], axis)
    return Axes(inputs=role.input_axis, outputs=role.output_axis, groups=role.groups)


def _non_zeros(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.float4_e2m1fn_x2:
        raise TensorError("its 4-bit values are packed in pairs, which cannot be read")
    return tensor.bool()


def _in_order(keys: Iterable[str]) -> list[str]:
    """Layer 2 comes before layer 10."""
    return sorted(keys, key=lambda key: re.sub(r"\d+", lambda digits: digits[0].zfill(12), key))
