"""The HTML report: one file, without scripts or links."""

import math
import os
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

from torch import Tensor

from sparseframe.checkpoint.folder import file_errors
from sparseframe.checkpoint.state import as_tensor, dense_state
from sparseframe.errors import ConfigError, located
from sparseframe.markup import Markup, element, table, void
from sparseframe.pipeline import pictures
from sparseframe.pipeline.layer_errors import output_errors
from sparseframe.pipeline.measurement import Measurement
from sparseframe.pipeline.report import PipelineReport
from sparseframe.pipeline.weights import matrices
from sparseframe.text import format_bytes

_START = '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<meta name="generator" content="sparseframe">\n'
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_ZOOM = 3
_HEADER = "Weight", "Form", "On disk", "Zeros", "Output error", "Weight change", "Mask, first weights", "Density, whole"
_LEGEND = (
    "The output error is the norm of the change in a layer's output, on the inputs that it had before the steps, over "
    "the norm of that output. In the pictures, each row is an output, and kept weights are dark."
)


def check_writable(path: Path) -> None:
    """Only an earlier report is replaced."""
    with file_errors("cannot write the report"):
        nearest = next(folder for folder in path.absolute().parents if folder.exists())
        if path.suffix.lower() not in (".html", ".htm"):
            raise ConfigError("the report's name must end in .html")
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise ConfigError(f"{nearest} is not a folder that can be written to")
        if path.exists() and not (path.is_file() and path.read_bytes().startswith(_START.encode())):
            raise ConfigError("this would overwrite a file that is no report of sparseframe's; choose another name")


def write(path: Path, title: str, report: PipelineReport, measurement: Measurement, pipeline: str, about: str) -> None:
    """`pipeline` and `about`, the versions, are shown as they are."""
    parts = [
        void("meta", name="viewport", content="width=device-width, initial-scale=1"),
        void("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        element("title", title),
        element("style", Markup(files(__package__).joinpath("page.css").read_text(encoding="utf-8"))),
        element("h1", title),
        *(element("p", f"Past the gate: {failure}.", class_="failure") for failure in report.gate_failures),
        element("div", table(("", "Before", "After", ""), report.rows(), class_="summary"), class_="scrolls"),
        element("h2", "Steps"),
        element("pre", "\n".join(report.step_lines())),
        element("h2", "Layers"),
        element("p", _LEGEND),
        element("div", table(_HEADER, _layer_rows(measurement), class_="layers"), class_="scrolls"),
        element("h2", "Pipeline"),
        element("pre", pipeline),
        element("h2", "Versions"),
        element("pre", about),
    ]
    with located(path), file_errors("cannot write the report"):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")
        partial.write_bytes((_START + "\n".join(parts) + "\n").encode(errors="replace"))
        partial.replace(path)


def _layer_rows(measurement: Measurement) -> Iterator[tuple[str, ...]]:
    before, after = measurement.before, measurement.model
    earlier = {} if before is None else dense_state(before)
    owners = {key.rpartition(".")[0] for key in earlier}
    errors = {} if before is None else output_errors(before, after, owners, measurement.batches)
    for weight, values, axes in matrices(after):
        old = as_tensor(earlier[weight.name]).detach().cpu().float() if weight.name in earlier else None
        kept = axes.ordered(values.bool()).flatten(1)
        yield (
            element("span", *_breakable(weight.name), element("small", " x ".join(map(str, weight.shape)))),
            element("span", weight.form, element("small", "" if weight.pattern == "dense" else weight.pattern)),
            format_bytes(weight.bytes),
            _bar(weight.sparsity, "bar"),
            _bar(errors.get(weight.name.rpartition(".")[0]), "bar error"),
            _bar(None if old is None else float((values.float() - old).norm() / old.norm()), "bar error"),
            *(
                ("", "")
                if weight.pattern == "dense"
                else map(_picture, (pictures.corner(kept), pictures.overview(kept)))
            ),
        )


def _breakable(name: str) -> Iterator[str]:
    for k, part in enumerate(name.split(".")):
        yield from (void("wbr"), f".{part}") if k else (part,)


def _bar(share: float | None, kind: str) -> str:
    if share is None or math.isnan(share):
        return "not measured" if share is None else "undefined"
    filled = element("span", style=f"width: {min(share, 1):.1%}")
    return element("span", f"{share:.1%}", element("span", filled, class_=kind))


def _picture(densities: Tensor) -> str:
    height, width = (_ZOOM * size for size in densities.shape)
    about = f"{float(densities.mean()):.0%} kept"
    return void("img", src=pictures.data_uri(densities), alt=about, width=str(width), height=str(height))
