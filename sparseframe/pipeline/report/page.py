"""The HTML report: one file, without scripts or links."""

import base64
import io
import os
from collections.abc import Iterator
from pathlib import Path

import jinja2
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from sparseframe.checkpoint.folder import file_errors
from sparseframe.checkpoint.state import as_tensor, dense_state
from sparseframe.errors import ConfigError, located
from sparseframe.evaluation.measurement import Measurement
from sparseframe.host.text import format_bytes
from sparseframe.pipeline.report.layer_errors import output_errors
from sparseframe.pipeline.report.summary import PipelineReport
from sparseframe.pipeline.report.weights import WeightReport, matrices

_START = '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<meta name="generator" content="sparseframe">\n'
_ZOOM = 3
_PIXELS = 16, 48  # rows and columns of a picture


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
    rows = _layer_rows(measurement)
    write_text(path, render("page.html", title=title, report=report, layers=rows, pipeline=pipeline, about=about))


def render(template: str, **values: object) -> str:
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    return environment.get_template(template).render(**values, format_bytes=format_bytes)


def write_text(path: Path, text: str) -> None:
    with located(path), file_errors("cannot write the report"):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")
        partial.write_bytes(text.encode(errors="replace"))
        partial.replace(path)


def _layer_rows(
    measurement: Measurement,
) -> Iterator[tuple[WeightReport, float | None, float | None, list[dict[str, object]]]]:
    """Each weight, its layer's output error, its own relative change, and the pictures of its mask."""
    before = measurement.before
    after = measurement.model
    earlier = {} if before is None else dense_state(before)
    owners = {key.rpartition(".")[0] for key in earlier}
    errors = {} if before is None else output_errors(before, after, owners, measurement.batches)
    for weight, values, axes in matrices(after):
        old = as_tensor(earlier[weight.name]).detach().cpu().float() if weight.name in earlier else None
        change = None if old is None or old.shape != values.shape else float((values.float() - old).norm() / old.norm())
        pictures = [] if weight.pattern == "dense" else _pictures(axes.ordered(values.bool()).flatten(1).float())
        yield weight, errors.get(weight.name.rpartition(".")[0]), change, pictures


def _pictures(kept: Tensor) -> list[dict[str, object]]:
    """The attributes of two images: the first weights, one to a pixel, and the density of each region of them all."""
    corner = kept[: _PIXELS[0], : _PIXELS[1]]
    found: list[dict[str, object]] = []
    for densities in corner, adaptive_avg_pool2d(kept[None], (len(corner), corner.shape[1]))[0]:
        image = Image.fromarray((255 - 215 * densities).round().to(torch.uint8).numpy())
        png = io.BytesIO()
        image.save(png, "PNG")
        source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        size = {"width": _ZOOM * image.width, "height": _ZOOM * image.height}
        found.append({"src": source, "alt": f"{float(densities.mean()):.0%} kept", **size})
    return found
