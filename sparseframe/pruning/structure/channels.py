"""The channels of convolutions, as the tensors that must be cut together."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import ClassVar

import attrs
import torch
from torch import Tensor, nn

from sparseframe.errors import describe
from sparseframe.model import layers, structure
from sparseframe.model.batch import Batch, tensors_in
from sparseframe.pruning.structure.channel_tracing import Coupling, Entries, trace_channels
from sparseframe.pruning.structure.parts import Size, Width

_STEPS = (1024, 32), (256, 16), (64, 8), (16, 4), (0, 2)  # from that many on, they go so many at a time
_TOLERANCE = {True: 1e-3, False: 0.05}  # for float32 and wider, and for half precision


@attrs.frozen(kw_only=True, eq=False)
class Channels:
    """Those that the `writers` make and the `readers` take, all through the same sums and concatenations.

    `owners` has the unit of each entry, or -1 for one of other channels. A unit is a channel, or where a convolution
    has groups, one in each. `weights` counts those of the layers, each of which has so many `uses` in a call.
    """

    unit: ClassVar[str] = "channel"
    is_fixed: ClassVar[None] = None
    writers: tuple[str, ...]
    readers: Mapping[str, Entries]
    layers: tuple[str, ...]
    width: Width
    owners: Mapping[Entries, Tensor]
    weights: Size
    uses: float

    @property
    def name(self) -> str:
        return self.writers[0]

    def widths(self) -> list[Width]:
        """All that it can have, up to the one that it has."""
        units = self.width.units
        step = next(step for least, step in _STEPS if units >= least)
        return [Width(count, 1) for count in (*range(step, units, step), units)]

    def first(self, width: Width) -> Tensor:
        return torch.arange(width.units, device="cpu")


def kept_entries(choice: Mapping[Channels, Tensor]) -> dict[Entries, Tensor]:
    """With these units of each, for the axes that lose any."""
    flags: dict[Entries, Tensor] = {}
    for channels, units in choice.items():
        for entries, owners in channels.owners.items() if len(units) < channels.width.units else ():
            flags[entries] = flags.get(entries, True) & ((owners < 0) | torch.isin(owners, units))
    return {entries: own.nonzero()[:, 0] for entries, own in flags.items()}


def cut_channels(model: nn.Module, choice: Mapping[Channels, Tensor]) -> None:
    """All at once, since behind a concatenation one axis has several."""
    for (key, axis), kept in kept_entries(choice).items():
        structure.narrow(model, key, axis, kept, kept)


def find_channels(
    model: nn.Module, batch: Batch, usable: Collection[str], heads: Collection[str], fixed: dict[str, str]
) -> list[Channels]:
    """Those among the `usable` layers, with a convolution in them. The `heads` may lose inputs, and do not count.

    `fixed` gets the reason for each usable layer whose outputs must stay.
    """
    coupling = trace_channels(model, batch)
    found: dict[str, Channels] = {}
    for channels, obstacle in _alike(model, coupling, heads):
        if all(model.get_parameter(f"{name}.weight").dim() == 2 for name in channels.layers):
            continue
        allowed = {*usable, *(name for name in heads if name not in channels.writers)}
        if other := next((name for name in channels.layers if name not in allowed), None):
            obstacle = obstacle or f"they go with {other}, which is skipped"
        if not obstacle and len(channels.widths()) > 1 and channels.readers:
            found.setdefault(channels.name, channels)
        else:
            reason = obstacle or f"there are only {channels.width.units}, or nothing reads them"
            fixed |= {name: reason for name in channels.writers if name in usable}
    return _verified(model, batch, list(found.values()), fixed)


def mismatch(model: nn.Module, batch: Batch, choice: Mapping[Channels, Tensor]) -> str | None:
    """What goes wrong if a copy is cut, if anything does. It must give what zeros in the readers give."""
    zeroed, cut = layers.shallow_copy(model), layers.shallow_copy(model)
    read = {entries for channels in choice for entries in channels.readers.values()}
    for (key, axis), kept in kept_entries(choice).items():
        if (key, axis) in read:
            weight = zeroed.get_parameter(key).detach()
            kept = kept.to(weight.device)
            values = torch.zeros_like(weight).index_copy_(axis, kept, weight.index_select(axis, kept))
            structure.assign(zeroed.get_submodule(key.rpartition(".")[0]), "weight", values)
    expected = list(tensors_in(batch.run(zeroed)))
    try:
        cut_channels(cut, choice)
        found = list(tensors_in(batch.run(cut)))
    except Exception as error:
        return f"fails with {describe(error)}"
    if [each.shape for each in found] != [each.shape for each in expected]:
        return "gives an output of another shape"
    for ours, theirs in zip(found, expected, strict=True):
        if theirs.is_floating_point():
            change, size = (each[theirs.isfinite()].float().norm() for each in (ours - theirs, theirs))
            if not change <= _TOLERANCE[theirs.element_size() >= 4] * size:
                return "gives another result"
    return None


def _alike(model: nn.Module, coupling: Coupling, heads: Collection[str]) -> Iterator[tuple[Channels, str | None]]:
    """Labels that have equally many entries along the same axes, with the reason if they are frozen."""
    homes = defaultdict[int, list[tuple[Entries, int]]](list)
    for entries, labels in coupling.labels.items():
        for label, count in Counter(labels.tolist()).items():
            homes[label].append((entries, count))
    kinds = defaultdict[tuple[tuple[tuple[Entries, int], ...], str | None], list[int]](list)
    for label, home in sorted(homes.items()):
        kinds[tuple(home), coupling.frozen.get(label)].append(label)

    for (counts, obstacle), own in kinds.items():
        names = {at: at[0].removesuffix(".weight") for at, _ in counts if at[0] in coupling.rows}
        if not any(at in coupling.written for at in names) or not all(key.endswith(".weight") for key, _ in names):
            continue
        units = torch.tensor(own, device="cpu")
        weights = {at: count * _per_entry(model, at) for at, count in counts if at in names and names[at] not in heads}
        yield (
            Channels(
                writers=tuple(name for at, name in names.items() if at in coupling.written),
                readers={name: at for at, name in names.items() if at in coupling.read},
                layers=tuple(dict.fromkeys(names.values())),
                width=Width(len(own), 1),
                owners={at: _numbered(coupling.labels[at], units) for at, _ in counts},
                weights=Size(sum(weights.values())),
                uses=sum(count * coupling.rows[key] for (key, _), count in weights.items())
                / max(1, sum(weights.values())),
            ),
            obstacle,
        )


def _per_entry(model: nn.Module, entries: Entries) -> int:
    weight = model.get_parameter(entries[0])
    return weight.numel() // weight.shape[entries[1]]


def _numbered(labels: Tensor, units: Tensor) -> Tensor:
    return torch.searchsorted(units, labels).where(torch.isin(labels, units), -1)


def _verified(model: nn.Module, batch: Batch, found: Sequence[Channels], fixed: dict[str, str]) -> list[Channels]:
    """Those that a trial cut works for. A size that the model's code has built in makes it fail."""
    choice = {each: each.first(each.width)[-each.widths()[-2].units :] for each in found}
    problem = mismatch(model, batch, choice) if found else None
    if problem is None:
        return list(found)
    if len(found) == 1:
        fixed |= dict.fromkeys(found[0].writers, f"with fewer, the model's code {problem}")
        return []
    halves = found[: len(found) // 2], found[len(found) // 2 :]
    return [each for half in halves for each in _verified(model, batch, half, fixed)]
