"""The table of what heads, neurons, channels and zeros save on this machine, from timing spoilt copies of the model."""

import copy
from collections.abc import Callable, Mapping, Sequence

import attrs
from torch import nn

from sparseframe.calibration.taps import Place
from sparseframe.compression.compress import Compress
from sparseframe.errors import ConfigError
from sparseframe.host.patterns import NM, Blocks
from sparseframe.model import layer_masks, layers
from sparseframe.model.heap import off_the_heap
from sparseframe.model.reports import Progress, tracked
from sparseframe.model.steps import StepContext
from sparseframe.pruning.structure.channels import Channels, cut_channels
from sparseframe.pruning.structure.parts import Part
from sparseframe.pruning.weights.prune import prune

_BLOCKS = [Blocks(percent / 100, (1, 4)) for percent in range(40, 91, 5)]
PATTERNS: Sequence[NM | Blocks] = NM(2, 4), *_BLOCKS

_TIMED = NM(2, 4), Blocks(0.5, (1, 4)), Blocks(0.8, (1, 4))  # the other blocks lie on the line through these two
_LEAST_SAVING = 0.02  # of the time; less is noise
_FIRST_TOKEN = 0.2  # of a layer's time, at least, if it computes only that one


@attrs.frozen(kw_only=True)
class Latencies:
    """What one use of a weight saves, as a fraction of the compressed model's time.

    That is by going with its head, neuron or channel, for `units`, and by lying in a layer of each of the `PATTERNS`.
    """

    units: dict[str, float]
    patterns: tuple[float, ...]
    first_token: float


def measure_latencies(
    dense: nn.Module,
    parts: Sequence[Part | Channels],
    places: Mapping[str, Place],
    compression: Sequence[Compress],
    length: int,
    time_of: Callable[[nn.Module], float],
    progress: Progress,
) -> Latencies:
    """`length` is that of the timed sequences."""

    def timed(spoil: Callable[[], tuple[nn.Module, int]]) -> tuple[float, int]:
        with off_the_heap():
            model, count = spoil()
            for step in compression:
                step.apply(model, StepContext())
        return time_of(model), count

    units = list(dict.fromkeys(part.unit for part in parts))
    makers = [lambda: (layers.detached_copy(dense)[0], 0)]
    makers += [lambda unit=unit: _narrowed(dense, [part for part in parts if part.unit == unit]) for unit in units]
    makers += [lambda pattern=pattern: _pruned(dense, places, pattern) for pattern in _TIMED]
    (whole, _), *others = [timed(make) for make in tracked(makers, "time", progress)]
    savings = [
        (1 - time / whole) / count if count and time < (1 - _LEAST_SAVING) * whole else 0 for time, count in others
    ]
    *of_units, two_of_four, half, most = savings
    slope = (most - half) / (_TIMED[2].sparsity - _TIMED[1].sparsity)
    return Latencies(
        units=dict(zip(units, of_units, strict=True)),
        patterns=(two_of_four, *(max(0, half + slope * (each.sparsity - 0.5)) for each in _BLOCKS)),
        first_token=max(_FIRST_TOKEN, 1 / length),
    )


def _narrowed(dense: nn.Module, parts: Sequence[Part | Channels]) -> tuple[nn.Module, int]:
    """To about a quarter of the weights, with the count of the uses that went."""
    model = layers.detached_copy(dense)[0]
    count = 0
    channels = {}
    for part in parts:
        width = part.widths()[len(part.widths()) // (4 if isinstance(part, Part) else 2)]
        if isinstance(part, Channels):
            channels[part] = part.first(width)
        else:
            part.cut(model, part.first(width)) if width.units else part.remove(model)
        count += round(part.uses * (part.weights.at(part.width) - part.weights.at(width)))
    cut_channels(model, channels)
    return model, count


def _pruned(dense: nn.Module, places: Mapping[str, Place], pattern: NM | Blocks) -> tuple[nn.Module, int]:
    """With the count of the uses of the weights in those of its pruned layers that can be fitted."""
    model = copy.deepcopy(dense)
    try:
        prune(model, pattern)
    except ConfigError:  # it has no layer to prune
        return model, 0
    return model, sum(
        slot.weight.numel() * places[slot.path].rows for slot in layer_masks.masks(model) if slot.path in places
    )
