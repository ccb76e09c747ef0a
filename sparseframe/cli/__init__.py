"""The `sparseframe` command. Results go to stdout; progress, warnings and errors go to stderr."""

import contextlib
import json
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from sparseframe.cli import listing
from sparseframe.cli.progress import ProgressBars
from sparseframe.errors import PluginWarning, QualityError, SparseframeError, describe
from sparseframe.host.registry import default_registry

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
_axis_option = click.option("--axis", type=int, help="Group along this axis, not along each layer's inputs.")
_traceback_option = click.option("--traceback", is_flag=True, help="Show where an error came from.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="sparseframe")
def main() -> None:
    """Prune a PyTorch model, save it smaller and run it faster on an ordinary CPU."""


@main.command()
@click.argument("config")
@_json_option
@_traceback_option
def run(config: str, as_json: bool, traceback: bool) -> None:
    """Run the pipeline in the TOML file CONFIG, and report size, quality and speed.

    The exit status is 1 at an error, and 3 if the result was saved but is past the file's quality gate.
    """
    _quieten_transformers()
    speaks = "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK") == "0"
    with _reporting(traceback), ProgressBars() as progress:
        from sparseframe.pipeline.runner import Pipeline

        try:
            report = Pipeline.from_toml(config).run(progress=progress if speaks else None)
        except QualityError as error:
            report = error.report
            click.echo(f"Error: {error}" if speaks else None, err=True, nl=speaks)
    if speaks:
        click.echo(_as_json(report.to_dict()) if as_json else str(report))
        sys.exit(3 if report.gate_failures else 0)


@main.command()
@click.argument("path", type=Path)
@_axis_option
@_json_option
@_traceback_option
def inspect(path: Path, axis: int | None, as_json: bool, traceback: bool) -> None:
    """Show the density, pattern and bytes of each weight in PATH: a checkpoint, or a safetensors file or folder."""
    with _reporting(traceback), ProgressBars(log=False) as progress:
        from sparseframe.cli import tables
        from sparseframe.verbs import survey

        found = survey.inspect(path.expanduser(), axis, progress)
    click.echo(_as_json(found.to_dict()) if as_json else tables.inspection(found))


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
    as_json: bool,
    traceback: bool,
) -> None:
    """Check that the weights in PATH have a pattern. Embeddings and output heads count only if included.

    The exit status is 0 if they have, 1 if one has not, and 2 if they could not be checked.
    """
    with _reporting(traceback, exit_code=2), ProgressBars(log=False) as progress:
        from sparseframe.cli import tables
        from sparseframe.verbs import survey

        found = survey.check(path.expanduser(), pattern, checker, axis, include or None, exclude, progress)
    click.echo(_as_json(found.to_dict()) if as_json else tables.verdict(found))
    sys.exit(0 if found.ok else 1)


@main.command()
@click.argument("path", type=Path)
@click.option("--batch-size", type=click.IntRange(1, 2**16), default=4, show_default=True)
@click.option("--sequence-length", type=click.IntRange(1, 2**20), default=128, show_default=True, help="For text.")
@click.option("--threads", type=click.IntRange(1, 1024), help="By default, as many as torch uses.")
@click.option("--seconds", type=click.FloatRange(0, 3600), default=5.0, show_default=True, help="For all the rounds.")
@click.option("--factory", metavar="MODULE:FUNCTION", help="Makes a fresh instance, if transformers cannot.")
@click.option("--inputs", type=Path, help="A safetensors file of the model's arguments, if they cannot be guessed.")
@_json_option
@_traceback_option
def bench(path: Path, as_json: bool, traceback: bool, **options: Any) -> None:
    """Time the checkpoint in PATH against the same model with dense float32, bfloat16 and int8 layers."""
    _quieten_transformers()
    with _reporting(traceback), ProgressBars(log=False) as progress:
        from sparseframe.pipeline.bench import bench_folder

        found = bench_folder(path.expanduser(), progress=progress, **options)
    click.echo(_as_json(found.to_dict()) if as_json else str(found))


@main.command()
@_json_option
@_traceback_option
def plugins(as_json: bool, traceback: bool) -> None:
    """List what the installed plugins offer, the plugins that are broken, and names that clash."""
    with _reporting(traceback):
        found = listing.collect(default_registry())
    click.echo(_as_json(found) if as_json else listing.render(found))


@contextlib.contextmanager
def _reporting(traceback: bool, exit_code: int = 1) -> Iterator[None]:
    """Keep stdout for the result, whatever a plugin or factory prints, and make warnings and errors one line."""
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
        warnings.simplefilter("default", PluginWarning)
        try:
            yield
        except Exception as error:
            if traceback:
                raise
            ours = isinstance(error, SparseframeError)
            failure = click.ClickException(str(error) if ours else f"{describe(error)} (--traceback shows where)")
            failure.exit_code = exit_code  # type: ignore[misc]
            raise failure from error


def _quieten_transformers() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _as_json(data: Any) -> str:
    # JSON has no NaN or infinity, which a ruined model can produce.
    finite = json.loads(json.dumps(data), parse_constant=lambda _: None)
    return json.dumps(finite, indent=2)
