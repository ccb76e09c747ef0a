"""Decides, before any work, which attentions, MLPs and channels can be cut, and why the other layers cannot."""

import math
from collections.abc import Iterable, Mapping

import attrs
from torch import nn

from sparseframe.calibration.taps import Place, survey
from sparseframe.errors import ConfigError
from sparseframe.layers.removed import RemovedLinear
from sparseframe.model import huggingface, input_filters, layer_masks, layer_types, layers
from sparseframe.model.batch import Batch
from sparseframe.model.reports import LayerReport, skip_reasons
from sparseframe.model.selection import OUTPUT_HEAD, Candidate, Globs, select, skipped_by_default, weight_problem
from sparseframe.pruning.structure.channels import Channels, find_channels
from sparseframe.pruning.structure.coupling import find_parts
from sparseframe.pruning.structure.parts import Part, Width
from sparseframe.pruning.structure.verifying import with_sizes

_LARGE_EXAMPLE = 2**14  # values
_UNCOUPLED = "no attention or MLP was found that it belongs to, and that runs once in a call"
_UNFOLLOWED = "none of the channels that it reads can be cut"
_MOST_FITTED_INPUTS = 2**13  # of a layer that reads channels


@attrs.frozen(kw_only=True, eq=False)
class Plan:
    """`skipped` has the reason for each layer outside the parts. `others` counts the chosen weights outside those.

    `weights` has the count for each chosen layer that the `channels` reach, and `fixed` why some keep their outputs.
    """

    parts: list[Part]
    channels: list[Channels]
    fixed: dict[str, str]
    weights: dict[str, int]
    places: dict[str, Place]
    skipped: dict[str, str]
    others: int

    @property
    def everything(self) -> list[Part | Channels]:
        return [*self.parts, *self.channels]

    def fitted(self, parts: Iterable[Part | Channels]) -> list[str]:
        """Those of their layers that can be fitted."""
        names = (name for part in parts for name in (part.layers if isinstance(part, Part) else part.readers))
        return [name for name in dict.fromkeys(names) if name in self.places]

    def weights_at(self, widths: Mapping[Part | Channels, Width]) -> int:
        """Those of the chosen layers that are left, if some have these widths. A layer may lose along both axes."""
        shares = {part: widths.get(part, part.width).units / part.width.units for part in self.everything}
        lost: dict[str, dict[int, float]] = {name: {} for name in self.weights}
        for each in self.channels:
            for (key, axis), owners in each.owners.items():
                if (own := lost.get(key.removesuffix(".weight"))) is not None:
                    own[axis] = own.get(axis, 0) + (1 - shares[each]) * int((owners >= 0).sum()) / len(owners)
        of_parts = {name: shares[part] for part in self.parts for name in part.layers}
        saved = sum(
            self.weights[name] * of_parts.get(name, 1) * (1 - math.prod(1 - share for share in own.values()))
            for name, own in lost.items()
        )
        return self.others + sum(part.weights.at(widths.get(part, part.width)) for part in self.parts) - round(saved)


def reasons(model: nn.Module, include: Globs, exclude: Globs) -> dict[Candidate, str | None]:
    """Each layer with a matrix, and why it cannot be cut whatever it is coupled to. Raises if none can."""
    special = skipped_by_default(model)
    sharers = layer_masks.sharers(model)
    found = {}
    for candidate in select(model, include, exclude):
        is_special = candidate.module in special and not candidate.asked_for
        if is_special and not candidate.left_out:
            candidate = attrs.evolve(
                candidate, left_out=f"{special[candidate.module]}; name it in include to shrink it"
            )
        if not isinstance(candidate.module, RemovedLinear | nn.Embedding | nn.EmbeddingBag):
            found[candidate] = candidate.left_out or _reason(candidate, sharers)
    if None not in found.values():
        _refuse({candidate.name: str(reason) for candidate, reason in found.items()})
    return found


def plan_parts(model: nn.Module, batch: Batch, include: Globs, exclude: Globs) -> Plan:
    """Raises `ConfigError` if nothing can be cut."""
    own = reasons(model, include, exclude)
    convolutions = {c.name for c, reason in own.items() if reason is None and layer_types.is_convolution(c.module)}
    skipped = {c.name: reason or (_UNFOLLOWED if c.name in convolutions else _UNCOUPLED) for c, reason in own.items()}
    usable = {candidate.name for candidate, reason in own.items() if reason is None}
    batch = _small(model, batch)
    places = survey(model, batch)
    parts = []
    linear = {name: place for name, place in places.items() if layers.is_linear(model.get_submodule(name))}
    for part in find_parts(model, batch, linear) if linear else ():
        if obstacle := next((name for name in part.layers if name not in usable), None):
            skipped |= {name: f"it goes with {obstacle}, which is skipped" for name in part.layers if name in usable}
        else:
            has_hooks = any(layers.has_hooks(model.get_submodule(name)) for name in part.layers)
            parts.append(attrs.evolve(part, is_optional=part.is_optional and not has_hooks))
    parts = with_sizes(model, batch, parts)
    for part in parts:
        skipped |= dict.fromkeys(part.layers, part.is_fixed or f"it is down to one {part.unit}")
    parts = [part for part in parts if len(part.widths()) > 1]
    sharers = layer_masks.sharers(model)
    heads = {c.name for c, reason in own.items() if str(reason).startswith(OUTPUT_HEAD) and not _reason(c, sharers)}
    why: dict[str, str] = {}
    channels = find_channels(model, batch, usable, heads, why) if convolutions else []
    fixed = {name: f"its channels stay, since {reason}" for name, reason in why.items()}
    skipped |= fixed
    if not parts and not channels:
        _refuse(skipped)
    within = {name for part in parts for name in part.layers}
    reached = {name for each in channels for name in each.layers}
    chosen = {c.name: c.slot.weight for c in own if not c.left_out and c.orientation and not weight_problem(c.slot)}
    too_wide = {name for name in reached - within if name in places and _inputs(model, name) > _MOST_FITTED_INPUTS}
    return Plan(
        parts=parts,
        channels=channels,
        fixed=fixed,
        weights={name: weight.numel() for name, weight in chosen.items() if name in reached},
        places={name: place for name, place in places.items() if name not in too_wide},
        skipped={name: reason for name, reason in skipped.items() if name not in within | reached},
        others=sum(weight.numel() for name, weight in chosen.items() if name not in within),
    )


def _inputs(model: nn.Module, name: str) -> int:
    return layer_types.as_matrix(model.get_submodule(name)).shape[1]


def _small(model: nn.Module, batch: Batch) -> Batch:
    """Finding the parts keeps every layer's output several times over, and one picture or recording tells as much."""
    is_batch_first = huggingface.is_model(model) and len({tensor.shape[:1] for tensor in batch.tensors}) == 1
    is_large = any(tensor.shape[1:].numel() >= _LARGE_EXAMPLE for tensor in batch.tensors)
    return batch.mapped(lambda tensor: tensor[:1]) if is_batch_first and is_large else batch


def _reason(candidate: Candidate, sharers: dict[int, list[layer_masks.Slot]]) -> str | None:
    layer = candidate.module
    if isinstance(layer, nn.MultiheadAttention) or type(layer).__name__ == "NonDynamicallyQuantizableLinear":
        return "the heads of nn.MultiheadAttention must fill its whole width"
    if candidate.orientation is None and hasattr(layer, "format"):
        return "it is compressed; shrink comes first"
    if not layers.is_plain_linear(layer) and not (layer_types.is_convolution(layer) and candidate.orientation):
        return f"only plain linear layers and convolutions are cut, and no {type(layer).__name__} of this kind"
    if candidate.slot.mask is not None or input_filters.filters(layer):
        return "it is pruned, or has sparse inputs; shrink comes first"
    if problem := weight_problem(candidate.slot):
        return problem
    is_shared = len(candidate.names) > 1 or any(len(sharers[id(each)]) > 1 for each in layer.parameters())
    return "its weight is shared with another layer" if is_shared else None


def _refuse(skipped: dict[str, str]) -> None:
    reports = [LayerReport(name=name, action="skipped", note=why) for name, why in skipped.items()]
    why = (
        skip_reasons(each for each in reports if each.note != "not included")
        or "the model has no linear layer or convolution"
    )
    raise ConfigError(f"there is nothing to shrink: {why}")
