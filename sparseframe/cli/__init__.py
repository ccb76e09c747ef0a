"""The `sparseframe` command. Results go to stdout; progress, warnings and errors go to stderr."""

import os
import shlex
import sys
from pathlib import Path
from typing import Any

import attrs
import click

import sparseframe
from sparseframe.cli import listing
from sparseframe.cli.console import INTERRUPTED, quieten_transformers, reporting, show
from sparseframe.cli.progress import ProgressBars
from sparseframe.errors import ConfigError, QualityError
from sparseframe.host.registry import default_registry
from sparseframe.host.text import as_json

_CACHED_SHAPES = "128"  # of a thousand by default; each holds 0.7 MB of code, and every shrunk layer has its own

_factory_option = click.option(
    "--factory", metavar="MODULE:FUNCTION", help="Makes a fresh instance, if transformers cannot."
)
_inputs_option = click.option(
    "--inputs", type=Path, help="A safetensors file of the model's arguments, if they cannot be guessed."
)
_json_option = click.option("--json", is_flag=True, help="Print JSON instead of a table.")
_axis_option = click.option("--axis", type=int, help="Group along this axis, not along each layer's inputs.")
_traceback_option = click.option("--traceback", is_flag=True, help="Show where an error came from.")


def _speaks() -> bool:
    """Under torchrun, only rank 0 does."""
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK") == "0"


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(sparseframe.__version__, message="sparseframe %(version)s")
def main() -> None:
    """Prune a PyTorch model, save it smaller and run it faster on an ordinary CPU."""


@main.command()
@click.argument("model")
@click.option("--calibration", required=True, metavar="FILE", help="Typical inputs. They need no labels.")
@click.option("--evaluation", metavar="FILE", help="Examples to measure on. By default, part of the calibration data.")
@click.option("--max-loss", type=float, metavar="POINTS", help="The most that the task's main metric may lose.")
@click.option("--speedup", type=float, metavar="X", help="In place of that: the least speed, over the dense model's.")
@click.option("--minutes", type=float, default=30, show_default=True, help="The budget of time.")
@click.option("--output", "-o", type=Path, required=True, help="The folder for the checkpoint and the reports.")
@click.option("--task", metavar="NAME", help="By default it is found from the model and the data.")
@click.option("--text-column", multiple=True, metavar="NAME", help="The column of the text. Twice for pairs.")
@click.option("--label-column", metavar="NAME", help="The column of the evaluation file's answers.")
@click.option("--batch-size", type=int, help="To time at. By default 4 for text, and else the data's own.")
@click.option("--sequence-length", type=int, help="To time at, for text. By default 128.")
@click.option("--html", type=Path, metavar="FILE", help="Write the report here too, even if the target is not met.")
@click.option("--seed", type=int, default=0, show_default=True)
@click.option(
    "--device", metavar="NAME", help="Such as cuda or mps, to shrink, prune and recover on. It times on the CPU."
)
@_json_option
@_traceback_option
def optimize(
    model: str,
    calibration: str,
    text_column: tuple[str, ...],
    batch_size: int | None,
    sequence_length: int | None,
    json: bool,
    traceback: bool,
    **options: Any,
) -> None:
    """Find the fastest MODEL within a loss of quality: a Hugging Face name, a folder, or MODULE:FUNCTION.

    The exit status is 1 at an error, 3 if nothing meets the target, and 130 at Ctrl-C, which saves the best so far.
    The same command goes on from there.
    """
    quieten_transformers()
    for cache in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":  # oneDNN's own, and torch's in front of it
        os.environ.setdefault(cache, _CACHED_SHAPES)
    with reporting(traceback), ProgressBars(log=True) as bars:
        options |= {"text_column": text_column[0] if len(text_column) == 1 else text_column} if text_column else {}
        shape: Any = (batch_size,) if sequence_length is None else (batch_size, sequence_length)
        try:
            report = sparseframe.optimize(
                model, calibration, shape=shape, progress=bars if _speaks() else None, **options
            )
        except QualityError as error:
            report = error.report
    if _speaks():
        show(report, json)
        sys.exit(3 if report.best is None else INTERRUPTED * report.stopped)


@main.command()
@click.argument("model")
@click.option("--output", "-o", type=Path, default="pipeline.toml", show_default=True, help="The file to write.")
@click.option("--calibration", metavar="FILE", help="Typical inputs. With them, the pipeline keeps far more quality.")
@click.option("--evaluation", metavar="FILE", help="Examples to measure quality on.")
@click.option("--text-column", metavar="NAME", help='The column of those files that holds the text, if not "text".')
@_traceback_option
def init(model: str, output: Path, traceback: bool, **data: Any) -> None:
    """Write a commented pipeline for MODEL: a Hugging Face name, a folder, or MODULE:FUNCTION."""
    quieten_transformers()
    with reporting(traceback):
        from sparseframe.pipeline.starter import write_starter

        write_starter(model, output.expanduser(), **data)
    click.echo(f"Wrote {output}. Next: sparseframe run {shlex.quote(str(output))}")


@main.command()
@click.argument("config")
@click.option("--set", "changes", multiple=True, metavar="KEY=VALUE", help="Such as steps.0.pattern=0.9. Repeatable.")
@click.option("--dry-run", is_flag=True, help="Show the layers, patterns and expected bytes, and write nothing.")
@click.option("--html", type=Path, metavar="FILE", help="Also write a report with each layer's error and mask.")
@_json_option
@_traceback_option
def run(config: str, changes: tuple[str, ...], dry_run: bool, html: Path | None, json: bool, traceback: bool) -> None:
    """Run the pipeline in the TOML file CONFIG, and report size, quality and speed.

    The exit status is 1 at an error, 3 if the result was saved but is past the file's quality gate, and 130 at Ctrl-C.
    """
    quieten_transformers()
    speaks = _speaks()
    with reporting(traceback), ProgressBars(log=not dry_run) as bars:
        from sparseframe.pipeline.overrides import read_assignment
        from sparseframe.pipeline.runner import Pipeline

        overrides = dict(map(read_assignment, changes))
        overrides |= {"output.html": str(html.expanduser().absolute())} if html else {}
        pipeline = Pipeline.from_toml(config, overrides)
        status = 0
        try:
            report = (pipeline.dry_run if dry_run else pipeline.run)(progress=bars if speaks else None)
        except QualityError as error:
            report = error.report
            status = 3
            click.echo(f"Error: {error}" if speaks else None, err=True, nl=speaks)
    if speaks:
        show(report, json)
        sys.exit(status)


@main.command()
@click.argument("path", type=Path)
@click.argument("destination", type=Path)
@click.option("--format", type=click.Choice(["safetensors", "onnx", "gguf"]), default="safetensors", show_default=True)
@_inputs_option
@_factory_option
@_json_option
@_traceback_option
def export(
    path: Path, destination: Path, format: Any, inputs: Path | None, factory: str | None, json: bool, traceback: bool
) -> None:
    """Write the checkpoint in PATH to the folder DESTINATION, in a format that needs no sparseframe."""
    quieten_transformers()
    with reporting(traceback), ProgressBars(log=False) as progress:
        from sparseframe.checkpoint import exporting
        from sparseframe.pipeline.bench import read_inputs
        from sparseframe.pipeline.sources import load_checkpoint

        example = read_inputs(inputs, 4) if inputs else None
        source = load_checkpoint(path.expanduser(), factory, progress)
        report = exporting.export(source.model, destination, tokenizer=source.tokenizer, format=format, example=example)
    show(attrs.evolve(report, notes=(*source.notes, *report.notes)), json)


@main.command()
@click.argument("path", type=Path)
@_axis_option
@_json_option
@_traceback_option
def inspect(path: Path, axis: int | None, json: bool, traceback: bool) -> None:
    """Show the density, pattern and bytes of each weight in PATH: a checkpoint, or a safetensors file or folder."""
    with reporting(traceback), ProgressBars(log=False) as progress:
        from sparseframe.pruning.masks import inspection

        found = inspection.inspect(path.expanduser(), axis, progress)
    show(found, json)


@main.command()
@click.argument("path", type=Path)
@click.option("--pattern", required=True, help='Such as 2:4, 90% or "75% in 4x4 blocks".')
@click.option("--checker", help="For N:M, 1d (the default) or 2d.")
@click.option("--include", multiple=True, metavar="GLOB", help="Check only these layers. May be repeated.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Leave these layers out. May be repeated.")
@_axis_option
@_json_option
@_traceback_option
def check(
    path: Path,
    pattern: str,
    checker: str | None,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    axis: int | None,
    json: bool,
    traceback: bool,
) -> None:
    """Check that the weights in PATH have a pattern. Embeddings and output heads count only if included.

    The exit status is 0 if they have, 1 if one has not, and 2 if they could not be checked.
    """
    with reporting(traceback, exit_code=2), ProgressBars(log=False) as progress:
        from sparseframe.pruning.masks import inspection

        found = inspection.check(path.expanduser(), pattern, checker, axis, include or None, exclude, progress)
    show(found, json)
    sys.exit(0 if found.ok else 1)


@main.command()
@click.argument("path", type=Path)
@click.option("--batch-size", type=click.IntRange(1, 2**16), default=4, show_default=True)
@click.option("--sequence-length", type=click.IntRange(1, 2**20), default=128, show_default=True, help="For text.")
@click.option("--threads", type=click.IntRange(1, 1024), help="By default, as many as torch uses.")
@click.option("--seconds", type=click.FloatRange(0, 3600), default=5.0, show_default=True, help="For all the rounds.")
@_factory_option
@_inputs_option
@_json_option
@_traceback_option
def bench(path: Path, json: bool, traceback: bool, **options: Any) -> None:
    """Time the checkpoint in PATH against the same model with dense float32, bfloat16 and int8 layers."""
    quieten_transformers()
    with reporting(traceback), ProgressBars(log=False) as progress:
        from sparseframe.pipeline.bench import bench_folder

        found = bench_folder(path.expanduser(), progress=progress, **options)
    show(found, json)


@main.command("warm-up")
@click.argument("path", type=Path)
@_factory_option
@_traceback_option
def warm_up(path: Path, factory: str | None, traceback: bool) -> None:
    """Compile every kernel that the checkpoint in PATH can need on this processor, into the cache on disk."""
    quieten_transformers()
    with reporting(traceback), ProgressBars(log=False) as progress:
        from sparseframe.pipeline.sources import load_checkpoint

        if not sparseframe.uses_kernels():
            raise ConfigError("the kernels are turned off, by SPARSEFRAME_KERNELS or NUMBA_DISABLE_JIT")
        sparseframe.warm_up(load_checkpoint(path.expanduser(), factory, progress).model, progress=progress)
    click.echo(f"Compiled the kernels for {path}.")


@main.command()
@click.argument("name", required=False)
@_json_option
@_traceback_option
def plugins(name: str | None, json: bool, traceback: bool) -> None:
    """List what the installed plugins offer, those that are broken, and names that clash; or the options of NAME."""
    with reporting(traceback):
        registry = default_registry()
        found: Any = listing.collect(registry) if name is None else listing.specs_called(registry, name)
    click.echo(as_json(found) if json else listing.render(found) if name is None else listing.render_specs(found))
