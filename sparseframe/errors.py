"""The errors that sparseframe raises, and the wording that they share."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class SparseframeError(Exception):
    """The base of every error that sparseframe raises on purpose."""


class ConfigError(SparseframeError, ValueError):
    """An argument, a pipeline file or a data file is wrong."""


class PatternError(ConfigError):
    """A sparsity pattern is impossible, or does not go with an algorithm, a checker or a layout."""


class Unsuited(ConfigError):
    """The data or the model is not of the kind that a task takes. Unless the user has named it, the next is tried."""


class MissingLibrary(Unsuited):
    """An optional library is not installed."""


class TensorError(SparseframeError, ValueError):
    """A tensor has values, a shape or a dtype that cannot be used."""


class PluginError(SparseframeError):
    """A plugin is broken, or a name is unknown or offered twice."""


class CheckpointError(SparseframeError):
    """A checkpoint cannot be written or read."""


class QualityError(SparseframeError):
    """A pipeline's result is past its gate. The work is saved all the same, and `report` is that of the run."""

    report: Any


class PluginWarning(UserWarning):
    """A plugin is broken and was left out."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or else lists the first few."""
    known = list(dict.fromkeys(choices))
    near = difflib.get_close_matches(word[:200], known, n=1)
    if near and not re.fullmatch(r"[-+\d., ]+", word + near[0]):  # -1 is no slip for 1
        return f'Did you mean "{near[0]}"?'
    return f"The choices are {some(known, 8)}." if known else "There is none to choose from."


def some(names: Iterable[str], limit: int = 3) -> str:
    """The first few names, and how many more there are."""
    every = list(names)
    return ", ".join(every[:limit]) + (f" and {len(every) - limit} more" if len(every) > limit else "")


def describe(error: BaseException) -> str:
    """One line about an error from other code."""
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line[:400]}".removesuffix(": ")


@contextmanager
def located(where: object) -> Iterator[None]:
    """Put `where` (a file, a key or a layer) in front of the message of any of our errors."""
    try:
        yield
    except SparseframeError as error:
        error.args = (f"{where}: {error}",)
        raise


def is_out_of_memory(error: BaseException) -> bool:
    """torch raises a plain RuntimeError for that on the CPU."""
    words = "can't allocate memory|not enough memory|out of memory|bad_alloc"
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(re.search(words, str(error))))


@contextmanager
def needing_memory(message: str) -> Iterator[None]:
    """Turn running out of memory into a `TensorError` with this message."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error) and not (error.__cause__ and is_out_of_memory(error.__cause__)):
            raise
        raise TensorError(message) from error


@contextmanager
def blamed(plugin: str) -> Iterator[None]:
    """Turn an unforeseen error into one that names the part of a plugin whose code is running."""
    try:
        yield
    except (SparseframeError, MemoryError):
        raise
    except Exception as error:
        raise PluginError(f"{plugin} failed: {describe(error)}") from error
