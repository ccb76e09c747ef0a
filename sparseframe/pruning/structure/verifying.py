"""Finds the attributes that count a part's heads or neurons, by trying cuts until the model computes what it should.

A cut is right if it changes nothing, once the reader's weights for the removed units have been set to zero.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from sparseframe.errors import describe
from sparseframe.model import layers, structure
from sparseframe.model.batch import Batch
from sparseframe.model.fast_matmul import FastMatmuls
from sparseframe.model.outputs import outputs_of
from sparseframe.model.padding import Padding
from sparseframe.pruning.structure.coupling import axis_sizes
from sparseframe.pruning.structure.parts import Part, Size

_MOST_GUESSES = 64
_MOST_ATTRIBUTES = 8
_TOLERANCE = 1e-3
_LOW_PRECISION_TOLERANCE = 0.05
_COUNTS = re.compile(r"heads|all_head|groups|inner_dim|intermediate|ffn?_dim")
_NO_COUNTS = re.compile(r"(^|[._])(idx|index|id|layer_num)$")

Choice = Mapping[Part, Tensor]
"""The units that each part keeps."""


def with_sizes(model: nn.Module, batch: Batch, parts: Sequence[Part]) -> list[Part]:
    """Each part with the attributes that make its cuts right, or else as fixed. Parts that look alike go together."""
    kinds = defaultdict[Any, list[Part]](list)
    for part in parts:
        if not part.is_fixed and part.width.units > 1:
            scope = model.get_submodule(_scope(part))
            kinds[type(scope), part.unit, *_meanings(scope, part).items()].append(part)
    found = dict[Part, Part]()
    for (_, _, *meanings), own in kinds.items():
        found |= zip(own, _searched(model, batch, own, dict(meanings)), strict=True)
    return [found.get(part, part) for part in parts]


def mismatch(model: nn.Module, batch: Batch, choice: Choice, expected: list[Tensor] | None = None) -> str | None:
    """What goes wrong if copies of the parts are cut, if anything does."""
    expected = _zeroed_outputs(model, batch, choice) if expected is None else expected
    copied = layers.shallow_copy(model)
    try:
        for part, units in choice.items():
            part.cut(copied, units) if len(units) else part.remove(copied)
        found = _outputs(copied, batch, choice)
    except Exception as error:
        return f"fails with {describe(error)}"
    for ours, theirs in zip(found, expected, strict=True):
        tolerance = _TOLERANCE if expected[0].element_size() >= 4 else _LOW_PRECISION_TOLERANCE
        if ours.shape != theirs.shape:
            return "gives an output of another shape"
        is_finite = theirs.isfinite()
        if not (ours - theirs)[is_finite].float().norm() <= tolerance * theirs[is_finite].float().norm():
            return "gives another result"
    return None


def _searched(model: nn.Module, batch: Batch, parts: list[Part], meanings: dict[str, tuple[Size, ...]]) -> list[Part]:
    trials = [trial for axis in (0, 1) if (trial := _trial(parts, axis))]
    expected = [_zeroed_outputs(model, batch, trial) for trial in trials]
    problems = []
    for guess in itertools.islice(_guesses(meanings), _MOST_GUESSES):
        sized = {
            part: attrs.evolve(part, sizes={f"{_scope(part)}.{key}".lstrip("."): size for key, size in guess.items()})
            for part in parts
        }
        results = (
            mismatch(model, batch, {sized[part]: units for part, units in trial.items()}, outputs)
            for trial, outputs in zip(trials, expected, strict=True)
        )
        problems.append(next(filter(None, results), None))
        if problems[-1] is None:
            return list(sized.values())
    return [attrs.evolve(part, is_fixed=f"with fewer {part.unit}s, the model's code {problems[0]}") for part in parts]


def _trial(parts: Sequence[Part], axis: int) -> Choice:
    """Without the first group, or without the first unit of each group."""
    grids = {part: torch.arange(part.width.units, device="cpu").view(part.width) for part in parts}
    return {
        part: grid.narrow(axis, 1, size - 1).flatten() for part, grid in grids.items() if (size := grid.shape[axis]) > 1
    }


def _scope(part: Part) -> str:
    """The name of the innermost module that holds all of its layers."""
    levels = zip(*(name.split(".")[:-1] for name in part.layers), strict=False)
    return ".".join(level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels))


def _meanings(scope: nn.Module, part: Part) -> dict[str, tuple[Size, ...]]:
    """For each attribute on the way to its layers, what it may count."""
    sizes = [Size(1), Size(part.depth), *axis_sizes(part)]
    if part.width.per_group > 1:
        sizes += [Size(0, 1), Size(0, 0, 1), Size(0, part.depth)]
    paths = [name.split(".")[len(_scope(part).split(".")) if _scope(part) else 0 :] for name in part.layers]
    found = {}
    for path in dict.fromkeys(".".join(own[:end]) for own in paths for end in range(len(own))):
        for name, value in vars(scope.get_submodule(path)).items():
            fitting = tuple(
                dict.fromkeys(size for size in sizes if type(value) is int and size.at(part.width) == value)
            )
            if fitting and value > 1 and not _NO_COUNTS.search(name):
                found[f"{path}.{name}".lstrip(".")] = fitting
    return dict(itertools.islice(found.items(), _MOST_ATTRIBUTES))


def _guesses(meanings: Mapping[str, tuple[Size, ...]]) -> Iterator[dict[str, Size]]:
    """From the likeliest on. An attribute that is named like a count is changed even if this call does not read it."""

    def surprises(guess: tuple[Size | None, ...]) -> int:
        return sum(_surprise(key.rpartition(".")[2], size) for key, size in zip(meanings, guess, strict=True))

    for guess in sorted(itertools.product(*((None, *own) for own in meanings.values())), key=surprises):
        yield {key: size for key, size in zip(meanings, guess, strict=True) if size is not None}


def _surprise(name: str, size: Size | None) -> bool:
    if size is None or not _COUNTS.search(name):
        return (size is None) == bool(_COUNTS.search(name))
    return bool(size.per_member) != ("groups" in name)


def _zeroed_outputs(model: nn.Module, batch: Batch, choice: Choice) -> list[Tensor]:
    copied = layers.shallow_copy(model)
    for part, units in choice.items():
        reader = copied.get_submodule(part.reader)
        weight = layers.matrix(reader).detach()
        is_kept = torch.isin(torch.arange(weight.shape[1], device="cpu"), part.columns(units)).to(weight.device)
        structure.assign(reader, "weight", layers.oriented(reader, weight * is_kept))
    return _outputs(copied, batch, choice)


def _outputs(copied: nn.Module, batch: Batch, choice: Choice) -> list[Tensor]:
    """Those of the readers, and the model's own. A reader that is cut as a writer too has only the model's."""
    found = []
    padding = Padding(copied, batch)
    writers = {name for part in choice for name in part.writers}
    for name in [part.reader for part in choice if part.reader not in writers]:
        copied.get_submodule(name).register_forward_hook(
            lambda _, __, y, name=name: found.append(padding.dropped_from(y, y.dim() - 1, name).clone())
        )
    with FastMatmuls():
        scores = outputs_of(batch.run(copied), copied, batch).scores
    return [*found, padding.dropped_from(scores, scores.dim() - 1, "decoder")]
