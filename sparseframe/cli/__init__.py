"""The `sparseframe` command. Results go to stdout; progress, warnings and errors go to stderr."""

import contextlib
import json
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import click

from sparseframe.cli import listing
from sparseframe.cli.progress import ProgressBars
from sparseframe.errors import PluginWarning, SparseframeError, describe
from sparseframe.host.registry import default_registry

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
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
    """Run the pipeline in the TOML file CONFIG, and report size, quality and speed."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with _reporting(traceback), ProgressBars() as progress:
        from sparseframe.pipeline.runner import Pipeline

        report = Pipeline.from_toml(config).run(progress=progress)
    click.echo(_as_json(report.to_dict()) if as_json else str(report))


@main.command()
@_json_option
@_traceback_option
def plugins(as_json: bool, traceback: bool) -> None:
    """List what the installed plugins offer, the plugins that are broken, and names that clash."""
    with _reporting(traceback):
        found = listing.collect(default_registry())
    click.echo(_as_json(found) if as_json else listing.render(found))


@contextlib.contextmanager
def _reporting(traceback: bool) -> Iterator[None]:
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
            raise click.ClickException(
                str(error) if ours else f"{describe(error)} (--traceback shows where)"
            ) from error


def _as_json(data: Any) -> str:
    # JSON has no NaN or infinity, which a ruined model can produce.
    finite = json.loads(json.dumps(data), parse_constant=lambda _: None)
    return json.dumps(finite, indent=2)
