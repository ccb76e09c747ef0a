"""Cuts a copy of a model, and refits what stays."""

import functools
from collections.abc import Callable, Mapping, Sequence

import attrs
import torch
from torch import Tensor, nn

from sparseframe.calibration.batch_norm import NormStatistics, batch_norms
from sparseframe.calibration.emphasis import Emphasis
from sparseframe.calibration.fitting import Aim
from sparseframe.errors import ConfigError
from sparseframe.model import layer_types, layers, structure
from sparseframe.model.reports import Progress, no_progress
from sparseframe.pruning.structure import channels
from sparseframe.pruning.structure.parts import Part, Width
from sparseframe.pruning.structure.survey import Survey, fits
from sparseframe.pruning.structure.verifying import mismatch

_TRACED = 4  # batches, which show what tokens the model reads


class Shrunk:
    """`model` is the copy, and `parts` are those that it still has. The copy shares the tensors that are unchanged."""

    def __init__(self, model: nn.Module, survey: Survey, widths: Sequence[Width], progress: Progress) -> None:
        self.model, self._unchanged = layers.detached_copy(model)
        self.notes = list(survey.notes)
        self._original = model
        self._copies = set(self.model.modules())
        self._buffers = list(self.model.buffers())
        self.widths = {each.part: width for each, width in zip(survey.curves, widths, strict=True)}
        self._survey = survey
        everything = {each.part: each.units(width) for each, width in zip(survey.curves, widths, strict=True)}
        choice = {part: everything[part] for part in survey.plan.parts}
        narrowed = {each: everything[each] for each in survey.plan.channels}
        changed = {part: units for part, units in choice.items() if len(units) < part.width.units}
        if changed and (problem := mismatch(self.model, survey.data.probe, changed)):
            raise ConfigError(f"without the chosen heads and neurons, the model's code {problem}; exclude its layers")
        kept = channels.kept_entries(narrowed)
        if kept and (problem := channels.mismatch(self.model, survey.data.probe, narrowed)):
            raise ConfigError(f"without the chosen channels, the model's code {problem}; exclude its layers")
        norms = NormStatistics(self.model, survey.data, progress) if kept and batch_norms(self.model) else None
        reference = layers.shallow_copy(self.model)
        self.parts = [part.cut(self.model, units) for part, units in choice.items() if len(units)]
        channels.cut_channels(self.model, narrowed)
        leaving = [part for part, units in choice.items() if not len(units)]
        first_axes = {key.rpartition(".")[0]: own for (key, axis), own in kept.items() if axis == 0}
        if changed or kept:
            rows = _rows(changed) | first_axes
            self._refit(
                Aim(places=survey.plan.places, emphasis=survey.emphasis, reference=reference, rows=rows),
                leaving,
                progress,
            )
        if norms is not None:
            fitted = [survey.plan.places[name].norm for name in survey.plan.fitted(survey.plan.channels)]
            self._assign(dict(norms.corrected(self.model, first_axes, fitted)))
        for part in leaving:
            part.remove(self.model)
        self.first_token = self._first_token()

    def changes(self) -> list[Callable[[], object]]:
        """Those that make the model itself what the copy is."""
        changes: list[Callable[[], object]] = []
        unchanged = set(map(id, [*self._unchanged.values(), *self._buffers]))
        structure.mark_first_token(self.model, self.first_token)
        for name, copied in self.model.named_modules():
            original = self._original.get_submodule(name)
            if copied not in self._copies:
                if copied.bias is not None:
                    copied.get_parameter("bias").requires_grad_(original.get_parameter("bias").requires_grad)
                changes.append(functools.partial(_put_in, self._original, original, copied))
                continue
            changes.append(functools.partial(structure.transfer, copied, original))
            for key, tensor in (*copied.named_parameters(recurse=False), *copied.named_buffers(recurse=False)):
                if id(tensor) not in unchanged and (key in copied._parameters or self._survey.plan.channels):
                    changes.append(functools.partial(structure.assign, original, key, tensor.detach()))
        return [*changes, functools.partial(structure.skip_unread_tokens, self._original)]

    def _refit(self, aim: Aim, leaving: list[Part], progress: Progress) -> None:
        """A part that is to go keeps its layers, with zeros in its reader, until its bias has been fitted."""
        data = self._survey.data
        gone = [part.reader for part in leaving]
        for reader in map(self.model.get_submodule, gone):
            structure.assign(reader, "weight", torch.zeros_like(reader.get_parameter("weight")))
        names = list(dict.fromkeys([*self._survey.plan.fitted([*self.parts, *self._survey.plan.channels]), *gone]))
        for name, fit in fits(self.model, data, names, aim, progress, self.notes):
            layer = self.model.get_submodule(name)
            old = layer_types.as_matrix(layer)
            weight = old if name in gone else data.group.first(functools.partial(fit.weight, old))
            structure.assign(layer, "weight", layer_types.as_weight(layer, weight))
            self._assign(aim.shifted(self.model, name, fit.shift(old, weight)))

    def _assign(self, tensors: Mapping[str, Tensor]) -> None:
        for key, values in tensors.items():
            path, _, name = key.rpartition(".")
            structure.assign(self.model.get_submodule(path), name, values)

    def _first_token(self) -> set[str]:
        """It is measured anew, since removing an attention leaves the layers before it less to do."""
        survey = self._survey
        names = survey.plan.fitted(self.parts)
        if not names or not survey.emphasis.first_token_only:
            return set()
        few = attrs.evolve(survey.data, batches=[survey.data.probe, *survey.data.batches[:_TRACED]])
        return Emphasis(self.model, few, survey.objective, names, (), no_progress).first_token_only


def _rows(choice: Mapping[Part, Tensor]) -> dict[str, Tensor]:
    """The outputs that each writer keeps."""
    return {
        name: kept
        for part, units in choice.items()
        for (key, _), kept in part.entries(units).items()
        if (name := key.removesuffix(".weight")) in part.writers and len(units)
    }


def _put_in(model: nn.Module, original: nn.Module, removed: nn.Module) -> None:
    layers.replace(model, {original: removed.train(original.training)})
