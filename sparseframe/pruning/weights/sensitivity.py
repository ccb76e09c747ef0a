"""Shares a target among layers so that the model's output changes least.

Each layer is first pruned on trial. The harm of that change to the output is measured with the Fisher information,
output by output. How harm grows with the sparsity is taken from the layer's sorted saliencies, (weight x input
norm)². The cheapest slices of all layers are then removed until the target is met.
"""

import functools
import math
from collections.abc import Mapping

import attrs
import torch
from torch import Tensor, nn

from sparseframe.calibration.data import Data, spread_sample
from sparseframe.calibration.fisher import Objective
from sparseframe.errors import TensorError
from sparseframe.host.patterns import NM, Blocks, Pattern, Unstructured
from sparseframe.model import layers
from sparseframe.model.batch import explained
from sparseframe.model.fast_matmul import FastMatmuls
from sparseframe.model.offload import OffloadStore
from sparseframe.model.reports import Progress, tracked
from sparseframe.model.selection import Candidate
from sparseframe.pruning.weights.planning import Rule
from sparseframe.pruning.weights.pruners import BoundPruner
from sparseframe.pruning.weights.solving import solve

_BATCHES = 16  # backward passes
_SLICES = 256
LEAST_KEPT = 0.25  # of what the target keeps; the estimate does not hold far from the trial
_LEAST_TRIAL = 0.25  # of the weights that an earlier stage has left


@attrs.frozen(eq=False)
class _Layer:
    """`units` counts weights or blocks, `saliency` is their mean in each slice, and `trial` the sparsity tried."""

    units: int
    saliency: Tensor
    trial: float


def sensitive_sparsities(
    model: nn.Module,
    chosen: Mapping[Candidate, Rule],
    pruners: Mapping[Pattern, BoundPruner],
    data: Data,
    progress: Progress,
    notes: list[str],
) -> dict[Candidate, Pattern]:
    """A pattern for each layer that the data reaches. The layers of each rule together have its sparsity."""
    trials = {candidate: _trial(candidate, _shareable(rule.pattern)) for candidate, rule in chosen.items()}
    jobs = {candidate: (pruners[rule.pattern], trials[candidate]) for candidate, rule in chosen.items()}
    changes = OffloadStore()
    found = {}
    for candidate, solution in solve(model, jobs, data, "try", progress, notes, in_turn=False):
        weight = candidate.slot.weight.detach()
        squares = solution.squares
        pruned = (weight if solution.values is None else solution.values).to(weight.device) * solution.mask.to(
            weight.device
        )
        changes.put(candidate, pruned - weight)
        found[candidate] = _layer(candidate, trials[candidate], torch.ones(1, 1) if squares is None else squares)
    reached = [candidate for candidate in chosen if candidate in found]
    harms = dict(zip(reached, _harms(model, reached, changes, data, progress), strict=True))

    sparsities: dict[Candidate, Pattern] = {}
    for rule in dict.fromkeys(chosen[candidate] for candidate in reached):
        members = [c for c in reached if chosen[c] == rule]
        target = _shareable(rule.pattern)
        sizes = [member.slot.weight.numel() for member in members]
        counts = data.group.first(
            functools.partial(_allot, [found[m] for m in members], [harms[m] for m in members], sizes, target.sparsity)
        )
        for member, count in zip(members, counts, strict=True):
            sparsities[member] = attrs.evolve(target, sparsity=count / found[member].units)
    return {candidate: sparsities[candidate] for candidate in reached}


def _shareable(pattern: Pattern) -> Unstructured | Blocks:
    return Unstructured(1 - pattern.n / pattern.m) if isinstance(pattern, NM) else pattern


def _trial(candidate: Candidate, target: Unstructured | Blocks) -> Unstructured | Blocks:
    kept = int(candidate.slot.weight.count_nonzero()) / candidate.slot.weight.numel()
    return attrs.evolve(target, sparsity=min(max(target.sparsity, 1 - kept * (1 - _LEAST_TRIAL)), math.nextafter(1, 0)))


def _layer(candidate: Candidate, trial: Unstructured | Blocks, squares: Tensor) -> _Layer:
    weight = candidate.slot.weight.detach()
    axes = candidate.axes
    matrix = axes.ordered(weight).float().square().reshape(len(squares), -1, squares.shape[1])
    saliency = axes.stack(axes.from_matrix(matrix * squares.to(matrix)[:, None], weight.shape))
    if isinstance(trial, Blocks):
        block = [min(pair) for pair in zip(trial.shape, saliency.shape[1:], strict=True)]
        saliency = nn.functional.avg_pool2d(saliency, block, ceil_mode=True)
    ordered = saliency.flatten().cpu().numpy()
    ordered.sort()
    slices = nn.functional.adaptive_avg_pool1d(torch.from_numpy(ordered)[None].double(), _SLICES)[0]
    return _Layer(len(ordered), slices, trial.sparsity)


def _harms(
    model: nn.Module, reached: list[Candidate], changes: OffloadStore, data: Data, progress: Progress
) -> list[float]:
    """For each layer, the sum over its outputs of the squared slope of random losses along the trial's change."""
    copied, copies = layers.detached_copy(model)
    harms = torch.zeros(len(reached), dtype=torch.float64)

    def note(k: int, weight: Tensor) -> None:
        slopes = (
            reached[k].axes.ordered(changes.get(reached[k]).to(weight.device).float() * weight.grad).flatten(1).sum(1)
        )
        harms[k] += float(slopes.cpu().double().square().sum())
        weight.grad = None

    def measure() -> None:
        batches = spread_sample(data, _BATCHES)
        generator = torch.Generator().manual_seed(data.group.rank)
        for batch in tracked(batches, "measure", progress):
            with FastMatmuls(), explained(batch):
                loss = Objective().random_loss(copied, batch, generator)
                if loss.requires_grad:
                    loss.backward()

    for k, candidate in enumerate(reached):
        copies[id(candidate.slot.weight)].requires_grad_().register_post_accumulate_grad_hook(
            functools.partial(note, k)
        )
    data.group.gather(measure)
    if reached and not (data.group.add_up(harms).isfinite().all() and harms.any()):
        raise TensorError("sensitivity cannot be measured: the model's output has no finite gradient on the data")
    return harms.tolist()


def _allot(found: list[_Layer], harms: list[float], sizes: list[int], sparsity: float) -> list[int]:
    """How many units each layer loses. A slice's price is its harm for each weight."""
    edges = torch.linspace(0, 1, _SLICES + 1, dtype=torch.float64)
    prices = []
    for layer, harm, size in zip(found, harms, sizes, strict=True):
        tried = (layer.saliency * ((layer.trial - edges[:-1]) * _SLICES).clamp(0, 1)).sum() * size
        prices.append(layer.saliency * (harm / tried if tried else max(harms) / (layer.saliency.sum() * size or 1)))
    most = 1 - (1 - sparsity) * LEAST_KEPT
    widths = torch.tensor(sizes)[:, None] * edges.clamp(max=most).diff()
    taken = cheapest(torch.stack(prices), widths, sparsity * sum(sizes))

    counts = []
    owed = 0.0
    for layer, size, zeros in zip(found, sizes, taken, strict=True):
        counts.append(max(0, min(round((zeros + owed) * layer.units / size), layer.units - 1)))
        owed += zeros - counts[-1] * size / layer.units
    return counts


def cheapest(prices: Tensor, widths: Tensor, wanted: float) -> list[float]:
    """The weights that each layer gives, when the cheapest slices give `wanted`. Both tensors are (layers, slices)."""
    order = prices.flatten().argsort(stable=True)
    flat = widths.flatten()
    before = flat[order].cumsum(0) - flat[order]
    taken = torch.empty_like(flat).scatter_(0, order, (wanted - before).clamp(min=0).minimum(flat[order]))
    return taken.view(widths.shape).sum(1).tolist()
