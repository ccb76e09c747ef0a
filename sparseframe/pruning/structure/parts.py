"""An attention or an MLP, as the tensors and sizes that must be cut together."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import attrs
import torch
from torch import Tensor, nn

from sparseframe.layers.removed import RemovedLinear
from sparseframe.model import layers, structure

_NEURON_STEPS = (256, 16), (32, 4), (0, 1)  # from that many on, they go so many at a time, which the kernels like


class Width(NamedTuple):
    """The heads of a group share their keys and values. A neuron, or a head with its own, is a group of one."""

    groups: int
    per_group: int

    @property
    def units(self) -> int:
        return self.groups * self.per_group


class Size(NamedTuple):
    """A number that follows a part's width: so much for each unit, for each group, and for each unit of one group."""

    per_unit: int = 0
    per_group: int = 0
    per_member: int = 0

    def at(self, width: Width) -> int:
        return self.per_unit * width.units + self.per_group * width.groups + self.per_member * width.per_group


@attrs.frozen(kw_only=True, eq=False)
class Part:
    """The `writers` make its units, heads or neurons, and the `reader` takes `depth` inputs from each.

    `owners` has, by a parameter's key and axis, the unit that each entry belongs to. An entry that a group shares has
    the count of units plus the group's number. `sizes` are the attributes that count, and `weights` counts those of the
    layers. If it `is_fixed`, that says why it cannot be narrowed. If it `is_optional`, it can be removed whole.
    Its groups go a `step` at a time.
    """

    uses: ClassVar[float] = 1
    reader: str
    writers: tuple[str, ...]
    depth: int
    width: Width
    owners: Mapping[tuple[str, int], Tensor]
    weights: Size
    sizes: Mapping[str, Size] = attrs.Factory(dict)
    is_fixed: str | None = None
    is_optional: bool = False
    step: int = attrs.field()

    @step.default
    def _step(self) -> int:
        return next(step for least, step in _NEURON_STEPS if self.width.groups >= least) if self.depth == 1 else 1

    @property
    def name(self) -> str:
        return self.reader

    @property
    def layers(self) -> tuple[str, ...]:
        return *self.writers, self.reader

    @property
    def unit(self) -> str:
        return "neuron" if self.depth == 1 else "head"

    def widths(self) -> list[Width]:
        """All that it can have, from none to the one that it has."""
        groups, per_group = self.width
        step = self.step
        narrower = [Width(g, r) for r in range(1, per_group + 1) for g in (*range(step, groups, step), groups)]
        found = [self.width] if self.is_fixed else sorted(narrower, key=lambda width: width.units)
        return [Width(0, per_group)] * self.is_optional + found

    def columns(self, units: Tensor) -> Tensor:
        """The reader's inputs that come from these units, in their order."""
        return (units[:, None] * self.depth + torch.arange(self.depth, device=units.device)).flatten()

    def entries(self, units: Tensor) -> dict[tuple[str, int], Tensor]:
        """Those that stay with these units."""
        kept = torch.cat([units, self.width.units + units // self.width.per_group])
        return {at: torch.isin(owners, kept).nonzero()[:, 0] for at, owners in self.owners.items()}

    def cut(self, model: nn.Module, units: Tensor) -> "Part":
        """Narrow it within the model to these units, in rising order. Each group that stays must keep as many."""
        groups = (units // self.width.per_group).unique()
        width = Width(len(groups), len(units) // len(groups))
        if width == self.width:
            return self
        entries = self.entries(units)
        places = self.entries(self.first(width))
        for (key, axis), kept in entries.items():
            structure.narrow(model, key, axis, kept, places[key, axis])
        for key, size in self.sizes.items():
            structure.resize(model, key, size.at(width))
        survivors = torch.cat([units, self.width.units + groups])
        owners = {at: torch.searchsorted(survivors, self.owners[at][kept]) for at, kept in entries.items()}
        return attrs.evolve(self, width=width, owners=owners)

    def remove(self, model: nn.Module) -> None:
        """Leave only the reader's bias. The model's code goes on running, on the fewest units that it can."""
        if not self.is_fixed:
            self.cut(model, self.first(Width(min(self.step, self.width.groups), 1)))
        for name in self.layers:
            layer = model.get_submodule(name)
            if name != self.reader and layer.bias is not None:
                structure.assign(layer, "bias", torch.zeros_like(layer.get_parameter("bias")))
            layers.replace(model, {layer: RemovedLinear(layer)})

    def first(self, width: Width) -> Tensor:
        """The first units that have this width."""
        units = torch.arange(self.width.units, device="cpu").view(self.width)
        return units[: width.groups, : width.per_group].flatten()
