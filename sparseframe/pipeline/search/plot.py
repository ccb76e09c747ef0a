"""The search's HTML report, with its plot of quality against speed."""

import math
from typing import Any

from sparseframe.pipeline.report import page
from sparseframe.pipeline.report.summary import title_of
from sparseframe.pipeline.search.report import OptimizeReport

_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 840, 16, 400  # of the plot's area, in pixels
_MOST_LOSS_SHOWN = 8  # times the limit; a ruined model would squeeze all others into one line


def render(title: str, report: OptimizeReport, pipeline: str) -> str:
    return page.render("search.html", title=title, report=report, plot=_plot(report), pipeline=pipeline)


def _plot(report: OptimizeReport) -> dict[str, Any]:
    """Speed rises to the right, and loss downward, so the best is at the top right."""
    goal = report.goal
    candidates = report.in_order()
    speeds = [1, goal.speedup or 1, *report.baselines.values(), *(each.speed for each in candidates)]
    shown = _MOST_LOSS_SHOWN * goal.max_loss if goal.max_loss else math.inf
    ends = [each.loss + sign * each.error for each in candidates for sign in (-1, 1)]
    losses = [0, goal.max_loss or 0, *(min(end, shown) for end in ends if math.isfinite(end))]
    across = _ticks(0, 1.04 * max(speeds))
    spare = 0.06 * (max(losses) - min(losses) or 1)
    down = _ticks(min(losses) - spare, max(losses) + spare)

    def x(speed: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * speed / across[-1], 1)

    def y(loss: float) -> float:
        within = min(loss, down[-1]) if math.isfinite(loss) else down[-1]
        return round(_TOP + (_BOTTOM - _TOP) * (within - down[0]) / (down[-1] - down[0]), 1)

    points = [
        {
            "number": number,
            "x": x(each.speed),
            "y": y(each.loss),
            "span": (y(each.loss - each.error), y(each.loss + each.error)),
            "kind": "best" if each == report.best else "meets" if each.number in report.passing else "misses",
            "label": "" if each.step else f"dense {each.about}",
            "about": f"{each.about}: {each.speed:.2f} times, loss {each.loss:.2f}",
        }
        for number, each in enumerate(candidates, 1)
    ]
    return {
        "area": {"left": _LEFT, "right": _RIGHT, "top": _TOP, "bottom": _BOTTOM},
        "across": [(x(tick), f"{tick:g}") for tick in across],
        "down": [(y(tick), f"{tick:g}") for tick in down],
        "metric": title_of(report.metric),
        "dense": (x(1), y(0)),
        "baselines": [(x(speed), name) for name, speed in report.baselines.items()],
        "limit": None if goal.max_loss is None else y(goal.max_loss),
        "target": None if goal.speedup is None else x(goal.speedup),
        "points": points,
    }


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that span the range."""
    power = 10 ** math.floor(math.log10((high - low) / 8))
    step = next(power * each for each in (1, 2, 5, 10) if (high - low) / (power * each) <= 8)
    return [round(step * k, 12) for k in range(math.floor(low / step), math.ceil(high / step) + 1)]
