"""Measures, on a model as it is, what narrowing each of its attentions and MLPs would cost."""

import functools
from collections.abc import Iterator, Sequence

import attrs
from torch import nn

from sparseframe.calibration.augmentation import Augmenter
from sparseframe.calibration.data import Data
from sparseframe.calibration.emphasis import Emphasis
from sparseframe.calibration.fisher import Objective
from sparseframe.calibration.fitting import Aim, Fit
from sparseframe.calibration.sweep import Sweep
from sparseframe.errors import ConfigError, located
from sparseframe.model import layer_types, layers
from sparseframe.model.layer_masks import Slot
from sparseframe.model.reports import Progress
from sparseframe.model.steps import Loss
from sparseframe.pruning.structure.curves import Curve, Score, curve
from sparseframe.pruning.structure.planning import Plan
from sparseframe.pruning.structure.trial import Trial

_ONE_IN = 4  # the trial gets one more batch for so many
_MOST_FOR_THE_TRIAL = 8


@attrs.frozen(kw_only=True, eq=False)
class Survey:
    """There is a curve for each of the plan's parts. It serves any number of cuts of that model."""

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
    emphasis = Emphasis(model, data, objective, plan.fitted(plan.parts), readers, progress)
    with data.group.together():
        trial = Trial(model, others, objective, readers, progress)
    notes = list[str]()
    found = {}
    for name, fit in fits(model, data, list(readers), Aim(places=plan.places, emphasis=emphasis), progress, notes):
        weight = layers.matrix(model.get_submodule(name))
        with located(name):
            work = functools.partial(curve, readers[name], weight, fit, emphasis.outputs[name], trial, score)
            found[name] = attrs.evolve(data.group.first(work), part=readers[name])
    if unreached := readers.keys() - found.keys():
        raise ConfigError(f"data: it does not reach {min(unreached)} in the same way as its first batch does")
    curves = [found[name] for name in readers]
    return Survey(plan=plan, data=data, objective=objective, emphasis=emphasis, curves=curves, notes=notes)


def _drawn(augmenter: Augmenter, data: Data, count: int, seed: int, *, is_sure: bool) -> tuple[Data, Data]:
    """The batches to fit to, and those for rank 0's trial. These are others, as far as there are any."""
    more = min(-(-count // _ONE_IN), _MOST_FOR_THE_TRIAL)
    longer = augmenter.drawn(data, count + more * data.group.size, seed, is_sure=is_sure)
    others = attrs.evolve(data, batches=[] if data.group.rank else longer.batches[-more:])
    return augmenter.drawn(data, count, seed, is_sure=is_sure), others


def fits(
    model: nn.Module, data: Data, names: Sequence[str], aim: Aim, progress: Progress, notes: list[str]
) -> Iterator[tuple[str, Fit]]:
    """For these linear layers, in the order of their calls. With a reference, the caller may change each in turn."""
    slots = [Slot(model.get_submodule(name), "weight", name) for name in names]
    axes = {slot: layer_types.weights_of(slot.module)["weight"].axes(slot.weight) for slot in slots}
    sweep = Sweep(model, data, axes, hessian=True, in_turn=aim.reference is not None, aim=aim)
    stage = "score" if aim.reference is None else "refit"
    done = 0
    progress(stage, done, len(slots))
    for block in sweep:
        yield from ((slot.path, fit) for slot, fit in block.items() if isinstance(fit, Fit))
        done += len(block)
        if block:
            progress(stage, done, len(slots))
    notes += [note for note in sweep.notes if note not in notes]
