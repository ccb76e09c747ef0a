"""How the commands speak: results on stdout, and warnings, errors and Ctrl-C as one line each on stderr."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import click

from sparseframe.errors import PluginWarning, SparseframeError, describe
from sparseframe.host.text import as_json, printable

INTERRUPTED = 130


def show(report: Any, json: bool) -> None:
    click.echo(as_json(report.to_dict()) if json else str(report))


@contextlib.contextmanager
def reporting(traceback: bool, exit_code: int = 1) -> Iterator[None]:
    """Around a command's work. Whatever a plugin or factory prints goes to stderr."""
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
        warnings.simplefilter("default", PluginWarning)
        try:
            yield
        except KeyboardInterrupt as stop:
            click.echo(" ".join(["Interrupted.", *getattr(stop, "__notes__", ())]), err=True)
            raise click.exceptions.Exit(INTERRUPTED) from stop
        except Exception as error:
            if traceback:
                raise
            message = (
                str(error) if isinstance(error, SparseframeError) else f"{describe(error)} (--traceback shows where)"
            )
            failure = click.ClickException("\n".join(map(printable, message.split("\n"))))
            failure.exit_code = exit_code  # type: ignore[misc]
            raise failure from error


def quieten_transformers() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
