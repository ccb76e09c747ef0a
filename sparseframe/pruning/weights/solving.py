"""Runs the pruner on each chosen weight, with statistics if it takes them."""

import functools
from collections.abc import Iterator, Mapping

import attrs
import torch
from torch import Tensor, nn

from sparseframe.calibration.data import Data
from sparseframe.calibration.fitting import Aim, Fit
from sparseframe.calibration.statistics import Statistics
from sparseframe.calibration.sweep import Sweep
from sparseframe.errors import TensorError, located, needing_memory
from sparseframe.host.patterns import Pattern
from sparseframe.host.text import counted
from sparseframe.model import layer_types
from sparseframe.model.reports import Progress
from sparseframe.model.selection import Candidate
from sparseframe.pruning.weights.aiming import row_scales
from sparseframe.pruning.weights.pruners import BoundPruner

UNREACHED = "no sample reached it, or it is not used in a plain matmul; prune it by magnitude, or add data"

Jobs = Mapping[Candidate, tuple[BoundPruner, Pattern]]


@attrs.frozen(kw_only=True, eq=False)
class Solution:
    """A weight's mask, and its new values unless they are the old ones. `squares` are those of its statistics.

    A layer that was fitted for the model's output may get a new `bias`, by its key in the model.
    """

    values: Tensor | None
    mask: Tensor
    notes: tuple[str, ...] = ()
    squares: Tensor | None = None
    bias: Mapping[str, Tensor] = attrs.Factory(dict)


def solve(
    model: nn.Module,
    jobs: Jobs,
    data: Data | None,
    stage: str,
    progress: Progress,
    notes: list[str],
    *,
    in_turn: bool,
    aim: Aim | None = None,
) -> Iterator[tuple[Candidate, Solution]]:
    """A solution for each weight that the data reaches. Ranks share out the weights of each block.

    `in_turn` says that the caller applies each solution as it comes, so that later blocks see the pruned ones.
    """
    done = 0
    progress(stage, done, len(jobs))
    if data is None:
        for done, candidate in enumerate(jobs, 1):
            yield candidate, _solution(model, candidate, *jobs[candidate], None, None)
            progress(stage, done, len(jobs))
        return

    def own_part(reached: list[tuple[Candidate, Statistics]]) -> dict[int, Solution]:
        mine = data.group.share([candidate.slot.weight.numel() for candidate, _ in reached])
        return {k: _solution(model, reached[k][0], *jobs[reached[k][0]], reached[k][1], aim) for k in mine}

    by_slot = {candidate.slot: candidate for candidate in jobs}
    hessian = any(pruner.needs in ("hessian", None) for pruner, _ in jobs.values())
    axes = {slot: candidate.axes for slot, candidate in by_slot.items()}
    sweep = Sweep(model, data, axes, hessian=hessian, in_turn=in_turn, aim=aim)
    for block in sweep:
        reached = [(by_slot[slot], found) for slot, found in block.items() if found is not None]
        for share in data.group.gather(functools.partial(own_part, reached)):
            yield from ((reached[k][0], solution) for k, solution in share.items())
        if block:
            done = done + len(block)
            progress(stage, done, len(jobs))
        del block, reached
    notes += [note for note in sweep.notes if note not in notes]


def _solution(
    model: nn.Module,
    candidate: Candidate,
    pruner: BoundPruner,
    pattern: Pattern,
    statistics: Statistics | None,
    aim: Aim | None,
) -> Solution:
    advice = 'it holds several copies of the Hessian, so exclude the layer, or use "wanda"'
    has_hessian = statistics is not None and statistics.hessian is not None
    with (
        located(candidate.name or "the model"),
        needing_memory(f'"{pruner.method}" ran out of memory' + f"; {advice}" * has_hessian),
        torch.autocast(candidate.slot.weight.device.type, enabled=False),
    ):
        if aim is not None and isinstance(statistics, Fit):
            solution = _fitted(model, candidate, pruner, pattern, statistics, aim)
        else:
            values, mask = pruner.prune(candidate, pattern, statistics)
            solution = Solution(values=values, mask=mask)
    if statistics is None:
        return solution
    notes = []
    inputs = statistics.squares.shape[1]
    if statistics.hessian is not None and statistics.samples < inputs:
        notes.append(f"it saw only {counted(statistics.samples, 'sample')} for {inputs} inputs")
    if not statistics.squares.all():
        notes.append("some of its inputs were always zero, so the data says nothing about their weights")
    return attrs.evolve(solution, notes=(*notes, *statistics.notes), squares=statistics.squares)


def _fitted(
    model: nn.Module, candidate: Candidate, pruner: BoundPruner, pattern: Pattern, fit: Fit, aim: Aim
) -> Solution:
    layer, name = candidate.module, candidate.slot.path
    scales = row_scales(aim.emphasis.outputs[name]).to(fit.mean.device)
    old = layer_types.as_matrix(layer).detach()
    scaled = layer_types.as_weight(layer, fit.weight(old.to(scales.dtype)) * scales)
    values, mask = pruner.prune(candidate, pattern, fit, scaled)
    kept = candidate.axes.ordered((scaled if values is None else values).where(mask, 0)).flatten(1)
    weight = (kept / scales).to(old.dtype)
    if not weight.isfinite().all():
        raise TensorError(f'the pruner "{pruner.method}" needs weights that are too large for {old.dtype}')
    bias = aim.shifted(model, name, fit.shift(old, weight))
    return Solution(values=layer_types.as_weight(layer, weight), mask=mask, bias=bias)
