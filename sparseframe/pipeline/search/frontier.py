"""The best trades of harm for time that one step offers, and which of them to try next."""

import math
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from sparseframe.pipeline.search.candidates import Candidate, Standing
from sparseframe.pipeline.search.latencies import Latencies
from sparseframe.pruning.structure.survey import Survey
from sparseframe.pruning.weights.estimates import Estimate

_PRICES = 512
_FIRST_ZEROS = 0.3  # of the time, that they are to save if nothing has been measured
_WORTH_A_TRY = 1.08  # times the parent's speed
_FAR = 4  # times the harm; a ruined model says little about a slight step, which is then tried anyway
_LEAST_TIME = 0.05  # of the parent's, whatever the table says


@attrs.frozen
class Trade:
    """An option for each layer. `saving` is a fraction of the compressed dense model's time."""

    options: tuple[int, ...]
    harm: float
    saving: float


def shrinking_trades(survey: Survey, table: Latencies) -> list[Trade]:
    """The options are the widths of the survey's curves. Each also saves the work on tokens that are never read."""
    savings = []
    unread = 0.0
    for curve in survey.curves:
        part = curve.part
        skipping = sum(name in survey.emphasis.first_token_only for name in part.layers) / len(part.layers)
        full_rate = table.units[part.unit] * part.uses
        rate = full_rate * (1 - skipping * (1 - table.first_token))
        unread += (full_rate - rate) * part.weights.at(part.width)
        counts = [part.weights.at(part.width) - part.weights.at(width) for width in curve.widths]
        savings.append(rate * torch.tensor(counts, dtype=torch.float64, device="cpu"))
    trades = _trades([curve.losses for curve in survey.curves], savings)
    whole = Trade(tuple(curve.widths.index(curve.part.width) for curve in survey.curves), 0, 0)
    return [attrs.evolve(each, saving=each.saving + unread) for each in dict.fromkeys([whole, *trades])]


def pruning_trades(estimates: Sequence[Estimate], table: Latencies, skips_tokens: bool) -> list[Trade]:
    """Option 0 leaves a layer dense, and the others are the `PATTERNS`."""
    rates = torch.tensor([0, *table.patterns], dtype=torch.float64, device="cpu")
    shares = [table.first_token if each.is_for_first_token and skips_tokens else 1 for each in estimates]
    return _trades(
        [torch.cat([rates[:1], each.losses]) for each in estimates],
        [rates * each.weights * each.uses * share for each, share in zip(estimates, shares, strict=True)],
    )


def _trades(harms: Sequence[Tensor], savings: Sequence[Tensor]) -> list[Trade]:
    """At any price of time, each layer takes what is best for itself."""
    ratios = torch.cat([harm / saving for harm, saving in zip(harms, savings, strict=True)] or [torch.empty(0)])
    ratios = ratios[ratios.isfinite() & (ratios > 0)].log10()
    if not len(ratios):
        return []
    ends = float(ratios.min()) - 1, float(ratios.max()) + 2
    prices = torch.logspace(*ends, _PRICES, dtype=torch.float64, device="cpu")[:, None]
    best = torch.stack([(harm - prices * saving).argmin(1) for harm, saving in zip(harms, savings, strict=True)], 1)

    def total(values: Sequence[Tensor], options: Sequence[int]) -> float:
        return sum(float(own[k]) for own, k in zip(values, options, strict=True))

    return [Trade(own, total(harms, own), total(savings, own)) for own in dict.fromkeys(map(tuple, best.tolist()))]


@attrs.frozen(kw_only=True, eq=False)
class Forecast:
    """For steps on `parent`. What was foretold is corrected by the nearest step of that `kind` that was measured.

    `root` is the compressed dense model.
    """

    standing: Standing
    root: Candidate
    parent: Candidate
    kind: str

    @property
    def children(self) -> list[Candidate]:
        """Those that steps of this kind have made of the parent."""
        return [c for c in self.standing.candidates if c.kind == self.kind and self._parent_of(c) == self.parent]

    def chosen(self, trades: Sequence[Trade], share: float) -> Trade | None:
        """The one that goes that `share` of the way to the goal."""
        if not share:
            return next(iter(trades), None)
        if self.standing.goal.speedup is not None:
            return self._as_fast_as(trades, self.root.speed * (self.standing.speed / self.root.speed) ** share)
        if not self._steps():  # the first is to show what a harm means
            return self._as_fast_as(
                trades, self.parent.speed / (1 - (share if self.kind == "shrink" else _FIRST_ZEROS))
            )
        limit = self.root.distance + share * (self.standing.distance - self.root.distance)
        within = [trade for trade in trades if self.distance(trade) <= limit]
        least = self._as_fast_as(trades, _WORTH_A_TRY * self.parent.speed)
        if least and not any(each.harm < _FAR * least.harm for each in self._measured()):
            within.append(least)
        return max(within, key=lambda trade: trade.saving, default=None)

    def speed(self, trade: Trade) -> float:
        factor = 1.0
        if near := self._nearest(trade, self._measured()):
            factor = max(0.1, (self._time(self._parent_of(near)) - self._time(near)) / near.saving)
        before = self._time(self.parent)
        return self.root.speed / max(before - factor * trade.saving, _LEAST_TIME * before)

    def distance(self, trade: Trade) -> float:
        near = self._nearest(trade, self._measured() or self._steps())
        assert near is not None
        added = max(near.distance - self._parent_of(near).distance, 0.05 * near.distance)
        return self.parent.distance + added * trade.harm / near.harm

    def _as_fast_as(self, trades: Sequence[Trade], speed: float) -> Trade | None:
        return next((trade for trade in trades if self.speed(trade) >= speed), next(reversed(trades), None))

    def _time(self, candidate: Candidate) -> float:
        return self.root.speed / candidate.speed

    def _parent_of(self, candidate: Candidate) -> Candidate:
        return next((each for each in self.standing.candidates if each.number == candidate.parent), self.root)

    def _steps(self) -> list[Candidate]:
        """Those of either kind. Their harms are in about the same unit."""
        return [each for each in self.standing.candidates if each.harm > 0 and each.saving > 0]

    def _measured(self) -> list[Candidate]:
        """Those of this kind, or only the parent's own children if it has any."""
        alike = [each for each in self._steps() if each.kind == self.kind]
        return [each for each in alike if each in self.children] or alike

    def _nearest(self, trade: Trade, among: Sequence[Candidate]) -> Candidate | None:
        return min(among, key=lambda c: abs(math.log(max(trade.harm, 1e-300) / c.harm)), default=None)
