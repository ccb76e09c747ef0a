"""The ways to compress a model that generates text. Reading its weights is the limit there, so the bytes decide."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import nn

from sparseframe.calibration.blocks import plainly
from sparseframe.calibration.comparison import Comparison
from sparseframe.calibration.data import Data
from sparseframe.calibration.fisher import Objective
from sparseframe.compression.compress import Compress, compress
from sparseframe.compression.planning import plan_layers
from sparseframe.layers.low_precision.strips.layouts import ColumnLayout
from sparseframe.layers.precision import Precision
from sparseframe.model import layer_masks, layers
from sparseframe.model.experts import one_by_one
from sparseframe.model.reports import Progress, tracked
from sparseframe.model.selection import skipped_by_default
from sparseframe.model.steps import Step
from sparseframe.pipeline.search.candidates import Candidate, Standing
from sparseframe.pruning.activations.sparsify import SparsifyActivations

_INT8 = Compress(weights="int8", compensate=False)
_GENTLER = ("compensated int8 weights", Compress(weights="int8")), ("bfloat16 weights", Compress(weights="bfloat16"))
_LARGE_GROUP = 128
_MIXTURES = 2  # that are tried
_AIM = 0.8  # of the allowed loss
_INPUT_SPARSITIES = 0.3, 0.5


class Recipe(NamedTuple):
    about: str
    steps: Sequence[Step]


class Kind(NamedTuple):
    """The linear layers that a `glob` names in all blocks."""

    glob: str
    weights: int
    outputs: int
    is_head: bool


def recipes(dense: nn.Module, data: Data, standing: Callable[[], Standing], progress: Progress) -> Iterator[Recipe]:
    """The caller adds a candidate for each before it asks for the next."""
    found: dict[Candidate, Recipe] = {}

    def tried(about: str, *steps: Step) -> Iterator[Recipe]:
        yield Recipe(about, steps)
        found[standing().candidates[-1]] = Recipe(about, steps)

    def last() -> tuple[Candidate, bool]:
        return (candidate := standing().candidates[-1]), standing().meets(candidate)

    yield from tried("int8 weights", _INT8)
    int8, is_met = last()
    goal = standing().goal
    if is_met == (goal.speedup is not None):  # fewer bits would only lose more
        for about, step in _GENTLER:
            yield from () if last()[1] else tried(about, step)
        return

    yield from tried("int4 weights", Compress(weights="int4"))
    int4, is_met = last()
    kinds = _kinds(dense)
    if is_met != (goal.speedup is not None):
        yield from tried(f"int4 in groups of {_LARGE_GROUP}", Compress(weights="int4", group_size=_LARGE_GROUP))
    elif goal.max_loss is not None and int4.speed > int8.speed:
        ranked, harms = _by_harm(dense, kinds, data, progress)
        room = (_AIM * goal.max_loss - int8.loss) / max(int4.loss + int4.error - int8.loss, 1e-9)
        count = max(1, sum(harm <= room for harm in harms))
        counts = set[int]()
        shared = (slots for slots in layer_masks.sharers(dense).values() if len(slots) > 1)
        tables = tuple(slot.path for slots in shared for slot in slots if isinstance(slot.module, nn.Embedding))
        while 0 < count < len(ranked) and count not in counts and len(counts) < _MIXTURES:
            counts.add(count)
            share = sum(kind.weights for kind in ranked[:count]) / sum(kind.weights for kind in ranked)
            globs = tuple(kind.glob for kind in ranked[:count]) + tables
            yield from tried(f"{share:.0%} int4 and else int8", Compress(weights="int4", include=globs), _INT8)
            count += 1 if last()[1] else -1

    best = standing().best
    if best is None or goal.speedup is None:
        base = found[best or max(found, key=lambda each: each.speed)]
        skipping = ColumnLayout(Precision(weights=getattr(base.steps[0], "weights", "int8")))
        for sparsity in _INPUT_SPARSITIES:
            if globs := tuple(k.glob for k in kinds if not k.is_head and skipping.pays(k.outputs, sparsity)):
                sparse = SparsifyActivations(sparsity, max_tokens=1, include=globs)
                yield from tried(f"{base.about}, {sparsity:.0%} of some inputs skipped", sparse, *base.steps)
                if last()[1] == (goal.speedup is not None):
                    return


def _kinds(dense: nn.Module) -> list[Kind]:
    kinds: dict[str, Kind] = {}
    special = skipped_by_default(dense)
    with one_by_one(dense):
        for candidate, reason in plan_layers(dense, None, None, "low_precision").items():
            if reason is None:
                matrix = layers.matrix(candidate.module)
                glob = re.sub(r"(?<=\.)\d+(?=\.|$)", "*", candidate.name)
                weights = matrix.numel() + (kinds[glob].weights if glob in kinds else 0)
                kinds[glob] = Kind(glob, weights, len(matrix), candidate.module in special)
    return list(kinds.values())


def _by_harm(dense: nn.Module, kinds: list[Kind], data: Data, progress: Progress) -> tuple[list[Kind], list[float]]:
    """From the least harm for each weight in int4 on, with the share of all harm that those so far do."""
    harms = {}
    with plainly(dense):
        comparison = Comparison(dense, data, Objective())
        for kind in tracked(kinds, "measure", progress):
            compress(model := layers.detached_copy(dense)[0], weights="int4", include=kind.glob, fuse=False)
            harms[kind] = max(comparison.gap(model).distance, 1e-12)
    ranked = sorted(kinds, key=lambda kind: harms[kind] / kind.weights)
    return ranked, [total / sum(harms.values()) for total in itertools.accumulate(harms[kind] for kind in ranked)]
