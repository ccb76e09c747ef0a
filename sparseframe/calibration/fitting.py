"""Fits linear layers and convolutions toward the model as it was, on what the changed layers before them give.

A layer's target is its own earlier output. If that goes into a residual sum, the target is the earlier sum, so the
layer also makes up for what is wrong in the stream.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager

import attrs
import torch
from torch import Tensor, nn

from sparseframe.calibration.emphasis import Emphasis
from sparseframe.calibration.moments import Sums
from sparseframe.calibration.statistics import Statistics
from sparseframe.calibration.stream import Hook, Route, Stop, Stream
from sparseframe.calibration.taps import Place, tapped
from sparseframe.calibration.uses import Input
from sparseframe.calibration.windows import windows_of
from sparseframe.errors import needing_memory
from sparseframe.model import layer_types, structure
from sparseframe.model.axes import Axes
from sparseframe.model.batch import Batch
from sparseframe.model.fast_matmul import matmul
from sparseframe.model.layer_masks import Slot
from sparseframe.model.offload import OffloadStore
from sparseframe.model.padding import Padding
from sparseframe.model.process_group import ProcessGroup

_LEAST_DAMPING = 1e-3
_DAMPING = 0.1  # with as many samples as inputs
_LEAST_VARIANCE = 1e-5  # of an input's mean square; less is rounding error
_TINY = 1e-30  # smaller products lose their precision


@attrs.frozen(kw_only=True, eq=False)
class Fit(Statistics):
    """Means in which each token counts by its emphasis. For a layer with a bias, they are taken around the `mean`.

    A batch norm's running mean serves as the bias of the convolution before it.

    With the error e, from the layer's output to its target, `offset` is the mean of e and `cross` that of e x'.
    `effective` is the count of equal samples that would be as good.
    """

    hessian: Tensor
    mean: Tensor
    offset: Tensor
    cross: Tensor | None
    effective: float

    def damped(self) -> Tensor:
        """The Hessian as a matrix. The fewer the samples, the less it trusts what the inputs have in common."""
        squares = self.squares[0]
        typical = squares[squares > 0].median().nan_to_num(1)
        damping = _LEAST_DAMPING + _DAMPING * len(squares) / self.effective
        matrix = self.hessian[0].clone()
        matrix.diagonal().add_(squares + typical, alpha=damping).add_(_LEAST_VARIANCE * self.mean**2 + _TINY)
        return matrix

    def weight(self, old: Tensor) -> Tensor:
        """The matrix of (outputs, inputs) that comes nearest to the target."""
        if self.cross is None:
            return old
        matrix = self.damped()
        norms = matrix.diagonal().sqrt()
        factor = torch.linalg.cholesky(matrix.div_(norms).div_(norms[:, None]))
        return (old + torch.cholesky_solve((self.cross / norms).T, factor).T / norms).to(old.dtype)

    def shift(self, old_weight: Tensor, weight: Tensor) -> Tensor:
        """What is best added to the outputs of a new weight."""
        return self.offset - (weight.to(self.mean) - old_weight) @ self.mean


@attrs.frozen(kw_only=True, eq=False)
class Aim:
    """The `reference` is the model as it was, or None for statistics alone. It may be the model itself.

    `rows` has, for a layer that has lost some outputs, the reference's numbers of the others.
    """

    places: Mapping[str, Place]
    emphasis: Emphasis
    reference: nn.Module | None = None
    rows: Mapping[str, Tensor] = attrs.Factory(dict)

    def covers(self, slot: Slot) -> bool:
        return slot.name == "weight" and slot.path in self.places and slot.path in self.emphasis.outputs

    def bias_key(self, model: nn.Module, name: str) -> str | None:
        if model.get_submodule(name).bias is not None:
            return f"{name}.bias".lstrip(".")
        return self.places[name].norm and f"{self.places[name].norm}.running_mean"

    def shifted(self, model: nn.Module, name: str, shift: Tensor) -> dict[str, Tensor]:
        """The layer's bias after that shift, by its key, if it has one."""
        key = self.bias_key(model, name)
        if key is None:
            return {}
        old = structure.tensor_at(model, key).detach()
        shift = shift.to(old.device)
        return {key: (old + shift if key.endswith("bias") else old - shift).to(old.dtype)}

    def pixels(self, batch: Batch, name: str, output: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
        """The index of those of a convolution's output that count, and their emphasis."""
        emphasis = self.emphasis.of_tokens(batch, name)
        if emphasis is None or emphasis.shape != output[:, 0].shape:
            emphasis = torch.ones_like(output[:, 0])
        emphasis = emphasis.to(output.device)
        chosen = emphasis.nonzero(as_tuple=True)
        return chosen, emphasis[chosen]

    def stages(self, slots: Collection[Slot]) -> Iterator[list[Slot]]:
        """In the order of their calls. No layer depends on another of its stage."""
        ordered = sorted(slots, key=lambda slot: self.places[slot.path].stage)
        return (list(own) for _, own in itertools.groupby(ordered, lambda slot: self.places[slot.path].stage))


class Targets:
    """Takes the reference through the data beside the model, and keeps what one block's layers gave."""

    def __init__(self, aim: Aim, model: nn.Module, batches: list[Batch], route: Route) -> None:
        assert aim.reference is not None
        names = {module: name for name, module in model.named_modules()}
        blocks, unseen = ([aim.reference.get_submodule(names[b]) for b in own] for own in (route.blocks, route.unseen))
        self._aim = aim
        self._stream = Stream(aim.reference, batches, attrs.evolve(route, blocks=blocks, unseen=unseen))
        self._store = OffloadStore()

    def advance(self, slots: Collection[Slot]) -> None:
        self._store.empty()
        self._store = OffloadStore()
        aim = self._aim

        def watch(batch: Batch) -> AbstractContextManager[Hook]:
            def keep(name: str, x: Tensor, y: Tensor) -> None:
                if layer_types.is_convolution(self._stream.model.get_submodule(name)):
                    y = y.movedim(1, -1)[aim.pixels(batch, name, y)[0]]
                self._store.put((batch, name), y[..., aim.rows[name]] if name in aim.rows else y)

            return tapped(self._stream.model, aim.places, [slot.path for slot in slots], keep)

        self._stream.advance(watch)

    def of(self, batch: Batch, name: str) -> Tensor | None:
        return self._store.get((batch, name)) if (batch, name) in self._store else None


class Regressions:
    """The sums for some layers that an aim covers, as `Moments` has them for any."""

    def __init__(self, model: nn.Module, weights: Mapping[Slot, Axes], aim: Aim, targets: Targets | None) -> None:
        self._model = model
        self._aim = aim
        self._targets = targets
        self._sums = {
            slot.path: _Sums(slot, axes, targets is not None, aim.bias_key(model, slot.path) is not None)
            for slot, axes in weights.items()
        }

    def watching(self, batch: Batch, *, stop: bool = False) -> AbstractContextManager[Hook]:
        """The context in which the layers' calls on this batch are added. With `stop`, it ends when each had one."""
        waiting = set(self._sums)
        padding = Padding(self._model, batch)

        def see(name: str, x: Tensor, y: Tensor) -> None:
            layer = self._sums[name].slot.module
            emphasis = self._aim.emphasis.of_tokens(batch, name)
            if is_convolution := layer_types.is_convolution(layer):
                chosen, emphasis = self._aim.pixels(batch, name, y)
                x, y = windows_of(layer, x)[chosen].flatten(1), y.movedim(1, -1)[chosen]
            elif emphasis is None or emphasis.shape != x.shape[:-1]:
                emphasis = x.new_ones(x.shape[:-1])
            target = self._targets and self._targets.of(batch, name)
            error = (
                target.to(y.device).sub_(y)
                if isinstance(target, Tensor) and target.shape == y.shape
                else torch.zeros_like(y)
            )
            real = [x, error, emphasis[..., None].to(x.device)]
            real = real if is_convolution else [padding.dropped_from(each, x.dim() - 1, name) for each in real]
            with torch.autocast(x.device.type, enabled=False):
                self._sums[name].add(*(each.reshape(-1, each.shape[-1]) for each in real))
            waiting.discard(name)
            if stop and not waiting:
                raise Stop

        return tapped(self._model, self._aim.places, self._sums, see)

    def statistics(self, group: ProcessGroup) -> dict[Slot, Statistics | None]:
        """A `Fit` for each layer that a sample reached, over all ranks. This uses up the sums."""
        return {sums.slot: sums.means(group) for sums in self._sums.values()}


class _Sums:
    def __init__(self, slot: Slot, axes: Axes, has_target: bool, has_bias: bool) -> None:
        weight = layer_types.as_matrix(slot.module)
        zeros = weight.new_empty(0, dtype=torch.promote_types(weight.dtype, torch.float32)).new_zeros
        self.slot = slot
        self._has_bias = has_bias
        self._moments = Sums(slot, axes, hessian=True)
        self._emphasis = torch.zeros(2, dtype=torch.float64, device="cpu")  # its sum, and that of its square
        self._inputs = zeros(weight.shape[1])
        self._fourths = zeros(weight.shape[1])
        self._errors = zeros(len(weight))
        self._cross = zeros(weight.shape if has_target else 0)

    def add(self, x: Tensor, error: Tensor, emphasis: Tensor) -> None:
        if not emphasis.all():
            x, error, emphasis = (each[emphasis[:, 0] != 0] for each in (x, error, emphasis))
        if not len(x):
            return
        x, error, emphasis = (each.to(self._inputs) for each in (x, error, emphasis))
        found = Input(x * emphasis.sqrt(), 1)
        with needing_memory(self._moments.no_memory):
            self._moments.add(found, *self._moments.terms(found.values, found))
        wide = emphasis.cpu().double()
        self._emphasis += torch.stack([wide.sum(), wide.square().sum()])
        self._inputs += emphasis[:, 0] @ x
        self._fourths += emphasis[:, 0] @ x.square().square_()
        self._errors += emphasis[:, 0] @ error
        if self._cross.numel():
            self._cross += matmul((error * emphasis).T.contiguous(), x.T.contiguous())

    def means(self, group: ProcessGroup) -> Fit | None:
        plain = self._moments.means(group)
        group.add_up(self._emphasis, self._inputs, self._fourths, self._errors, self._cross)
        if plain is None or plain.hessian is None:
            return None
        total, of_squares = self._emphasis.tolist()
        mean = self._inputs * (self._has_bias / total)
        offset = self._errors * (self._has_bias / total)
        squares = plain.squares * (plain.samples / total)
        hessian = plain.hessian.mul_(plain.samples / total)
        hessian[0].addr_(mean, mean, alpha=-1).diagonal().clamp_(min=_LEAST_VARIANCE * squares[0])
        return Fit(
            samples=plain.samples,
            squares=hessian.diagonal(dim1=1, dim2=2).clone(),
            hessian=hessian,
            kurtosis=(self._fourths / total / squares / squares).nan_to_num_(0, 0),
            mean=mean,
            offset=offset,
            cross=self._cross.div_(total).addr_(offset, mean, alpha=-1) if self._cross.numel() else None,
            effective=total**2 / of_squares,
        )
