"""The order in which the search tries things.

Shrinking and zeros draw on one allowance of quality. First shrinking gets all of it, since that is the quickest to try.
Then a lane gives shrinking some share, and the zeros the rest. Steps come twice, since the first shows how far off the
forecast was.
"""

from collections.abc import Iterator
from typing import Literal

import attrs

_PROBE = 0.45
_SHARES = 0.6, 0.2, 0.4, 0.8, 0.05, 0.3, 0.5, 0.7
_SPEED_SHARES = 0.6, 0.35, 0.8, 0.5, 0.15, 0.7, 0.9, 0.25
_FIRST_LANES = 2
_SAFE, _CLOSE = 0.92, 0.97  # of the allowance
_BOLD = 1.15, 1.3, 1.05, 1.5  # for recovery to make up
_TRIAL = 0.25  # of the time that is left


@attrs.frozen
class Move:
    """A `shrink` uses that `share` of the allowance. A `prune` goes on to `reach`, from that share or from the best.

    A `recover` takes that `reach` of the time that is left. A move is left out unless it would leave the fraction
    `spare` of the whole budget.
    """

    kind: Literal["shrink", "prune", "recover"]
    share: float | None = None
    reach: float = 1
    spare: float = 0


def rounds(ranks: int, is_for_speed: bool) -> Iterator[list[Move]]:
    """Each has a move for as many ranks as can work side by side."""
    shares = _SPEED_SHARES if is_for_speed else _SHARES
    groups = [shares[k : k + ranks] for k in range(0, len(shares), ranks)]
    first = -(-_FIRST_LANES // ranks)
    reach = 1 if is_for_speed else _SAFE
    close = 1 if is_for_speed else _CLOSE
    probe, *aimed = ([Move("shrink", each) for each in (share, *shares)[:ranks]] for share in (_PROBE, reach, close))
    yield probe
    yield [Move("shrink", 0)]  # which cuts nothing, and only skips the tokens that the model never reads
    yield from aimed
    for number, group in enumerate(groups[:first]):
        yield from _lanes(group, reach, 0.25 if number else 0)
    yield [Move("prune", None, close)]
    yield [Move("shrink", close)]  # by now, more is known of what a distance costs
    if not is_for_speed:
        yield [Move("prune", None, bold, 0.1) for bold in _BOLD[:ranks]]
    for part in _TRIAL, 1:
        yield [Move("recover", None, part)] * ranks
    for group in groups[first:]:
        yield from _lanes(group, reach, 0)


def _lanes(shares: tuple[float, ...], reach: float, spare: float) -> Iterator[list[Move]]:
    yield [Move("shrink", share, spare=1.4 * spare) for share in shares]
    yield [Move("shrink", share, spare=max(1.4 * spare, 0.35)) for share in shares]
    for _ in range(2):
        yield [Move("prune", share, reach, spare) for share in shares]
