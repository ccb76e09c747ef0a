"""What `sparseframe inspect` and `sparseframe check` print."""

from sparseframe.reports import counted, format_bytes, note_lines
from sparseframe.verbs.survey import Inspection, Verdict


def inspection(found: Inspection) -> str:
    """A row for each matrix, one for all other tensors, and the total."""
    rows = [("TENSOR", "SHAPE", "DTYPE", "PATTERN", "DENSITY", "BYTES")]
    for tensor in found.tensors:
        if tensor.pattern is not None:
            along = f", axis {tensor.axis}" if tensor.axis != 1 and tensor.pattern[0].isdigit() else ""
            about = _printable(tensor.name), " x ".join(map(str, tensor.shape)), tensor.dtype, tensor.pattern + along
            rows.append((*about, f"{tensor.density:.1%}", format_bytes(tensor.bytes)))
    if others := [tensor.bytes for tensor in found.tensors if tensor.pattern is None]:
        rows.append((counted(len(others), "other tensor"), "", "", "", "", format_bytes(sum(others))))
    rows.append(
        ("total", "", "", "", "" if found.density is None else f"{found.density:.1%}", format_bytes(found.bytes))
    )
    widths = [max(len(row[k]) for row in rows) for k in range(6)]
    lines = ["  ".join(f"{cell:{'<>'[k > 3]}{widths[k]}}" for k, cell in enumerate(row)) for row in rows]
    if found.bytes != found.dense_bytes:
        lines[-1] += f" ({format_bytes(found.dense_bytes)} dense)"
    return "\n".join(lines)


def verdict(found: Verdict) -> str:
    """Each failure, the reasons for skips, and the count."""
    failed = [f"  failed {layer.name}: {layer.note}" for layer in found.layers if layer.action == "failed"]
    passed = sum(layer.action == "passed" for layer in found.layers)
    skipped = note_lines(layer for layer in found.layers if layer.action == "skipped")
    total = counted(passed + len(failed), "weight")
    summary = (
        f"OK: {found.pattern} holds in {total}."
        if found.ok
        else f"FAILED: {found.pattern} is broken in {len(failed)} of {total}."
    )
    return "\n".join(map(_printable, [*failed, *skipped, summary]))


def _printable(text: str) -> str:
    """A name in a file must not steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
