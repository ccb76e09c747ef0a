"""Built-in pruners."""

from collections.abc import Iterator

import sparseframe as sf


@sf.hookimpl
def sparseframe_pruners() -> Iterator[sf.Pruner]:
    yield sf.Pruner(
        name="magnitude",
        summary="Keep the weights of largest absolute value. Needs no data.",
        target="sparseframe_pruners.magnitude:prune",
    )
