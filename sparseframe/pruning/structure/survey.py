"""Measures, on a model as it is, what narrowing each of its attentions, MLPs and runs of channels would cost."""

import functools
from collections.abc import Callable, Iterator, Sequence

import attrs
from torch import nn

from sparseframe.calibration.augmentation import Augmenter
from sparseframe.calibration.data import Data
from sparseframe.calibration.emphasis import Emphasis
from sparseframe.calibration.fisher import Objective
from sparseframe.calibration.fitting import Aim, Fit
from sparseframe.calibration.statistics import Statistics
from sparseframe.calibration.sweep import Sweep
from sparseframe.errors import ConfigError, located
from sparseframe.model import layer_types, layers
from sparseframe.model.axes import Axes
from sparseframe.model.layer_masks import Slot
from sparseframe.model.reports import Progress
from sparseframe.model.steps import Loss
from sparseframe.pruning.structure.channel_curves import Reading, channel_curve, reading
from sparseframe.pruning.structure.channels import Channels
from sparseframe.pruning.structure.curves import Curve, Score, curve
from sparseframe.pruning.structure.parts import Part
from sparseframe.pruning.structure.planning import Plan
from sparseframe.pruning.structure.trial import Trial

_ONE_IN = 4  # the trial gets one more batch for so many
_MOST_FOR_THE_TRIAL = 8


@attrs.frozen(kw_only=True, eq=False)
class Survey:
    """There is a curve for everything in the plan. It serves any number of cuts of that model."""

    plan: Plan
    data: Data
    objective: Objective
    emphasis: Emphasis
    curves: list[Curve]
    notes: list[str]


def survey_parts(
    model: nn.Module, plan: Plan, data: Data, loss: Loss | None, score: Score, draw: tuple[int, int], progress: Progress
) -> Survey:
    """`draw` is the count of batches to read, and the seed that chooses them."""
    objective = Objective.of(model, data, loss)
    data, others = _drawn(Augmenter(model, data), data, *draw, is_sure=objective.temperature > 1)
    readers = {part.reader: part for part in plan.parts}
    of_channels = list(dict.fromkeys(name for each in plan.channels for name in each.readers))
    emphasis = Emphasis(model, data, objective, dict.fromkeys(plan.fitted(plan.parts) + of_channels), readers, progress)
    with data.group.together():
        trial = Trial(model, others, objective, readers, progress) if readers else None
    notes = list[str]()
    found: dict[Part | Channels, Curve] = {}
    waiting: dict[Channels, list[Reading]] = {each: [] for each in plan.channels}

    def take(name: str, statistics: Statistics) -> None:
        layer, sensitivity = model.get_submodule(name), emphasis.outputs[name].to(statistics.squares.device)
        works: dict[Part | Channels, Callable[[], Curve]] = {}
        if name in readers and trial is not None and isinstance(statistics, Fit):
            given = readers[name], layers.matrix(layer), statistics, sensitivity, trial, score
            works[readers[name]] = functools.partial(curve, *given)
        for each in [each for each in waiting if name in each.readers]:
            waiting[each].append(reading(each, name, layer, statistics, sensitivity))
            if len(waiting[each]) == len(each.readers):
                works[each] = functools.partial(channel_curve, each, waiting.pop(each), score)
        with located(name):
            found.update({part: attrs.evolve(data.group.first(work), part=part) for part, work in works.items()})

    unfitted = _weights(model, [name for name in of_channels if name not in plan.places])
    for block in Sweep(model, data, unfitted, hessian=False, in_turn=False) if unfitted else ():
        for slot, statistics in block.items():
            if statistics is not None:
                take(slot.path, statistics)
    fitted = list(dict.fromkeys([*readers, *plan.fitted(plan.channels)]))
    for name, fit in fits(model, data, fitted, Aim(places=plan.places, emphasis=emphasis), progress, notes):
        take(name, fit)
    if unreached := [part.name for part in plan.everything if part not in found]:
        raise ConfigError(f"data: it does not reach {min(unreached)} in the same way as its first batch does")
    curves = [found[part] for part in plan.everything]
    return Survey(plan=plan, data=data, objective=objective, emphasis=emphasis, curves=curves, notes=notes)


def _drawn(augmenter: Augmenter, data: Data, count: int, seed: int, *, is_sure: bool) -> tuple[Data, Data]:
    """The batches to fit to, and those for rank 0's trial. These are others, as far as there are any."""
    more = min(-(-count // _ONE_IN), _MOST_FOR_THE_TRIAL)
    longer = augmenter.drawn(data, count + more * data.group.size, seed, is_sure=is_sure)
    others = attrs.evolve(data, batches=[] if data.group.rank else longer.batches[-more:])
    return augmenter.drawn(data, count, seed, is_sure=is_sure), others


def _weights(model: nn.Module, names: Sequence[str]) -> dict[Slot, Axes]:
    slots = [Slot(model.get_submodule(name), "weight", name) for name in names]
    return {slot: layer_types.weights_of(slot.module)["weight"].axes(slot.weight) for slot in slots}


def fits(
    model: nn.Module, data: Data, names: Sequence[str], aim: Aim, progress: Progress, notes: list[str]
) -> Iterator[tuple[str, Fit]]:
    """For these layers, in the order of their calls. With a reference, the caller may change each in turn."""
    slots = _weights(model, names)
    sweep = Sweep(model, data, slots, hessian=True, in_turn=aim.reference is not None, aim=aim)
    stage = "score" if aim.reference is None else "refit"
    done = 0
    progress(stage, done, len(slots))
    for block in sweep:
        yield from ((slot.path, fit) for slot, fit in block.items() if isinstance(fit, Fit))
        done += len(block)
        if block:
            progress(stage, done, len(slots))
    notes += [note for note in sweep.notes if note not in notes]
