"""Decides, before any work, which of a model's attentions and MLPs can be cut, and why the other layers cannot."""

from collections.abc import Iterable

import attrs
from torch import nn

from sparseframe.calibration.taps import Place, survey
from sparseframe.errors import ConfigError
from sparseframe.layers.removed import RemovedLinear
from sparseframe.model import huggingface, input_filters, layer_masks, layers
from sparseframe.model.batch import Batch
from sparseframe.model.reports import LayerReport, skip_reasons
from sparseframe.model.selection import Candidate, Globs, select, skipped_by_default, weight_problem
from sparseframe.pruning.structure.coupling import find_parts
from sparseframe.pruning.structure.parts import Part
from sparseframe.pruning.structure.verifying import with_sizes

_LARGE_EXAMPLE = 2**14  # values
_UNCOUPLED = "no attention or MLP was found that it belongs to, and that runs once in a call"


@attrs.frozen(kw_only=True, eq=False)
class Plan:
    """`skipped` has the reason for each layer outside the parts. `others` counts the chosen weights among those."""

    parts: list[Part]
    places: dict[str, Place]
    skipped: dict[str, str]
    others: int

    def fitted(self, parts: Iterable[Part]) -> list[str]:
        """Those of their layers that can be fitted."""
        return list(dict.fromkeys(name for part in parts for name in part.layers if name in self.places))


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
    skipped = {candidate.name: reason or _UNCOUPLED for candidate, reason in own.items()}
    usable = {candidate.name for candidate, reason in own.items() if reason is None}
    batch = _small(model, batch)
    places = survey(model, batch)
    parts = []
    for part in find_parts(model, batch, places):
        if obstacle := next((name for name in part.layers if name not in usable), None):
            skipped |= {name: f"it goes with {obstacle}, which is skipped" for name in part.layers if name in usable}
        else:
            has_hooks = any(layers.has_hooks(model.get_submodule(name)) for name in part.layers)
            parts.append(attrs.evolve(part, is_optional=part.is_optional and not has_hooks))
    parts = with_sizes(model, batch, parts)
    for part in parts:
        skipped |= dict.fromkeys(part.layers, part.is_fixed or f"it is down to one {part.unit}")
    parts = [part for part in parts if len(part.widths()) > 1]
    if not parts:
        _refuse(skipped)
    within = {name for part in parts for name in part.layers}
    chosen = [c for c in own if not c.left_out and c.orientation and c.name not in within]
    return Plan(
        parts=parts,
        places=places,
        skipped={name: reason for name, reason in skipped.items() if name not in within},
        others=sum(c.slot.weight.numel() for c in chosen if not weight_problem(c.slot)),
    )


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
    if not layers.is_plain_linear(layer):
        return f"only plain linear layers are cut, and no {type(layer).__name__}"
    if candidate.slot.mask is not None or input_filters.filters(layer):
        return "it is pruned, or has sparse inputs; shrink comes first"
    if problem := weight_problem(candidate.slot):
        return problem
    is_shared = len(candidate.names) > 1 or any(len(sharers[id(each)]) > 1 for each in layer.parameters())
    return "its weight is shared with another layer" if is_shared else None


def _refuse(skipped: dict[str, str]) -> None:
    reports = [LayerReport(name=name, action="skipped", note=why) for name, why in skipped.items()]
    why = skip_reasons(each for each in reports if each.note != "not included") or "the model has no linear layer"
    raise ConfigError(f"there is nothing to shrink: {why}")
