"""Changes a model all or nothing."""

from collections.abc import Callable, Sequence


def commit(changes: Sequence[Callable[[], object]]) -> None:
    """Apply changes that are fully prepared and can be repeated. Ctrl-C takes effect once all are made."""
    done = 0
    interrupt = None
    while done < len(changes):
        try:
            while done < len(changes):
                changes[done]()
                done += 1
        except KeyboardInterrupt as error:
            interrupt = error
    if interrupt:
        raise interrupt
