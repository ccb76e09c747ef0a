"""The function `quantize`."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import attrs
import torch
from torch import nn

from sparseframe.calibration.blocks import plainly
from sparseframe.calibration.data import prepare
from sparseframe.errors import ConfigError, PluginError, located
from sparseframe.host.text import counted, format_bytes
from sparseframe.layers.convolution.layer import CompressedConvolution
from sparseframe.layers.quantized import Origin, QuantizedWeight, Rewrite
from sparseframe.model import layer_masks, layers
from sparseframe.model.batch import explained
from sparseframe.model.process_group import ProcessGroup
from sparseframe.model.reports import LayerReport, Progress, Report, memory_bytes, note_lines, tracked
from sparseframe.model.retired import retire
from sparseframe.model.selection import Globs, apply_globs, check_model
from sparseframe.model.steps import GIVE_DATA, Step, StepContext, arguments, globs_field

_Keys = tuple[str, ...]


@attrs.frozen(kw_only=True, repr=False)
class QuantizeReport(Report):
    """`model` is the result. A layer's `error` is the norm of the change in its weight, over the weight's norm."""

    kind: ClassVar[str] = "quantize"
    model: Any = attrs.field(repr=False, eq=False, metadata={"data": False})
    rewrite: str
    bits: int
    layers: tuple[LayerReport, ...]
    bytes_before: int
    bytes_after: int

    def __str__(self) -> str:
        done = [layer for layer in self.layers if layer.action == "quantized"]
        lines = [
            f"  {layer.name or 'the model'}: {format_bytes(layer.bytes_before or 0)} to "
            f"{format_bytes(layer.bytes_after or 0)}" + ("" if layer.error is None else f", error {layer.error:.2%}")
            for layer in done
        ]
        return "\n".join([
            f"Quantized {counted(len(done), 'weight')} to {self.bits} bits: the model went from "
            f"{format_bytes(self.bytes_before)} to {format_bytes(self.bytes_after)} in memory.",
            *lines,
            *note_lines(self.layers),
        ])  # fmt: skip


def quantize(
    model: Any,
    rewrite: str = "embedding_bag",
    bits: int = 8,
    *,
    data: Iterable[Any] | None = None,
    include: Globs = None,
    exclude: Globs = None,
    options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> QuantizeReport:
    """Store weights, such as embedding tables, in fewer bits for inference. On any error the model is as it was.

    >>> model = nn.Sequential(nn.EmbeddingBag(1000, 64, sparse=True))
    >>> report = quantize(model, "embedding_bag", bits=4)
    >>> report.bytes_after, report.model[0].sparse
    (36000, False)

    :param model: A module, whose layers are swapped in place, a `torch.fx` graph or a `torch.export` program.
    :param rewrite: The quantization rewrite's name. "embedding_bag" takes the tables of embeddings and embedding bags.
    :param bits: The bits for each value. "embedding_bag" takes 8, 4 or 2.
    :param data: Batches of inputs, for a rewrite that needs them.
    :param include: Glob patterns on module names. Only layers that match, or lie within a match, are taken.
    :param exclude: Glob patterns for layers to leave alone. It wins over `include`.
    :param options: The rewrite's options. "embedding_bag" has `search`, for ranges with less error; `prune_rows`, the
        fraction of rows to drop; and `rank_rows_by`, which is "norm" or their "use" in `data`.
    :param progress: A callback `progress(stage, done, total)`.
    :returns: A report whose `model` is the result. Use that, since a rewritten graph is a new object.
    :raises ConfigError: If an argument is wrong, or the model has no weight of the rewrite's kind.
    :raises TensorError: If a weight is not finite.
    :raises PluginError: If the name is unknown, or the plugin fails.
    """
    origin = Origin.of(rewrite, bits, options)
    made = origin.make()
    module = _module(model)
    if data is None:
        require_data(made, "pass data, an iterable of batches")

    def run() -> None:
        with plainly(module):
            for batch in tracked(prepare(module, data, ProcessGroup()).batches, "calibrate", progress):
                with explained(batch):
                    batch.run(module)

    with origin.blamed(), torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
        before = memory_bytes(module)
        compressed = stack.enter_context(_dense_convolutions(module))
        plan = plan_weights(model, made, include, exclude)
        chosen = [keys for keys, reason in plan.items() if reason is None]
        taken = {_name(key) for keys in chosen for key in keys}
        layers.replace(
            module, {m: compressed[m] for n, m in module.named_modules() if m in compressed and n not in taken}
        )
        weights = dict[_Keys, QuantizedWeight]()
        coming = iter(made.quantize(model, chosen, run))
        for keys in tracked(chosen, "quantize", progress):
            with located(_name(keys[0]) or "the model"):
                weight = next(coming, None)
                if not isinstance(weight, QuantizedWeight):
                    raise PluginError(f'the rewrite "{rewrite}" must yield a QuantizedWeight for each weight')
            weights[keys] = weight
            weight.origin = origin
            weight._set_seal()
        if weights:
            parameters = list(module.named_parameters())
            model = made.install(model, {key: weight for keys, weight in weights.items() for key in keys})
            retire(parameters, module, "quantize", frozen=True)
        for slot in layer_masks.masks(model) if isinstance(model, nn.Module) else ():
            if any(slot.key in keys for keys in weights):
                slot.set_mask(None)
    return QuantizeReport(
        model=model,
        rewrite=rewrite,
        bits=bits,
        layers=tuple(_layer_report(keys, weights.get(keys), reason) for keys, reason in plan.items()),
        bytes_before=before,
        bytes_after=memory_bytes(_module(model)),
    )


@contextmanager
def _dense_convolutions(model: nn.Module) -> Iterator[dict[nn.Module, nn.Module]]:
    """A rewrite knows only dense ones. It gives the compressed layer for each, which is put back on an error."""
    own = (each for each in model.modules() if isinstance(each, CompressedConvolution))
    dense: dict[nn.Module, nn.Module] = {each: each.to_dense() for each in own}
    compressed = {new: old for old, new in dense.items()}
    layers.replace(model, dense)
    try:
        yield compressed
    except BaseException:
        layers.replace(model, compressed)
        raise


def require_data(rewrite: Rewrite, advice: str) -> None:
    if rewrite.needs_data:
        raise ConfigError(f"the rewrite needs calibration data with these options: {advice}")


def plan_weights(model: Any, rewrite: Rewrite, include: Globs, exclude: Globs) -> dict[_Keys, str | None]:
    """For each weight that the rewrite finds, why it is skipped, if it is."""
    found = rewrite.find(model)
    if not found:
        raise ConfigError("the model has no weight of the kind that this rewrite quantizes")
    verdicts = apply_globs([[*map(_name, keys), *keys] for keys in found], include, exclude)
    return {keys: left_out or reason for (keys, reason), (left_out, _) in zip(found.items(), verdicts, strict=True)}


def _module(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module) and isinstance(model, torch.export.ExportedProgram):
        return model.module()
    check_model(model)
    return model


def _name(key: str) -> str:
    return "" if key == "weight" else key.removesuffix(".weight")


def _layer_report(keys: _Keys, weight: QuantizedWeight | None, reason: str | None) -> LayerReport:
    if weight is None:
        return LayerReport(name=_name(keys[0]), action="skipped", note=reason)
    shared = [f"it is shared with {', '.join(map(_name, keys[1:]))}"] if keys[1:] else []
    return LayerReport(
        name=_name(keys[0]),
        action="quantized",
        note="; ".join([*shared, *weight.notes]) or None,
        bytes_before=weight.shape.numel() * weight.dtype.itemsize,
        bytes_after=memory_bytes(weight),
        error=weight.error,
    )


@attrs.frozen
class Quantize(Step):
    """Calls `quantize` with these arguments. Later steps get the model that it returns."""

    kind: ClassVar[str] = "quantize"
    needs: ClassVar[Collection[str]] = ("training_data",)
    replaces_layers: ClassVar[bool] = True
    rewrite: str = "embedding_bag"
    bits: int = 8
    include: tuple[str, ...] | None = globs_field()
    exclude: tuple[str, ...] | None = globs_field()
    options: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True)

    def check(self, path: str) -> None:
        with located(path):
            self._rewrite()

    def reads_data(self, has_data: bool) -> bool:
        if not has_data:
            require_data(self._rewrite(), GIVE_DATA)
        return self._rewrite().needs_data

    def check_model(self, model: nn.Module) -> None:
        plan_weights(model, self._rewrite(), self.include, self.exclude)

    def apply(self, model: nn.Module, context: StepContext) -> Report:
        return quantize(model, **arguments(self), data=context.data, progress=context.progress)

    def table(self) -> dict[str, Any]:
        return super().table() | {"options": Origin.of(self.rewrite, self.bits, self.options).options or None}

    def _rewrite(self) -> Rewrite:
        return Origin.of(self.rewrite, self.bits, self.options).make()
