"""Progress on stderr: a bar for each stage on a terminal, and a line for each finished stage in a log."""

import sys
import time
from typing import Any

from tqdm import tqdm


class ProgressBars:
    """A progress callback, to be used as a context so that an error does not land in the middle of a bar."""

    def __init__(self, *, log: bool = True) -> None:
        self._log = log
        self._bar: Any = None
        self._stage = ""
        self._started = 0.0
        self._searched = -1

    def __call__(self, stage: str, done: int, total: int) -> None:
        if stage == "search":  # it spans the other stages
            self._close()
            self._stage = ""
            if done not in (self._searched, total):
                print(f"search: {done}% of the time is spent", file=sys.stderr)
            self._searched = done
            return
        if stage != self._stage:  # the one before ended early, and its bar stays short
            self._close()
        self._stage = stage
        if self._bar is None:
            layout = "{desc:<9}{percentage:4.0f}% |{bar:30}| {n}/{total} [{elapsed}<{remaining}]"
            self._bar = tqdm(desc=stage, total=total, bar_format=layout, disable=None)
            self._started = time.monotonic()
        self._bar.update(done - self._bar.n)
        if done == total:
            if self._bar.disable and self._log:
                print(f"{stage}: {done}/{total} in {time.monotonic() - self._started:.1f} s", file=sys.stderr)
            self._close()

    def __enter__(self) -> "ProgressBars":
        return self

    def __exit__(self, *error: object) -> None:
        self._close()

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
