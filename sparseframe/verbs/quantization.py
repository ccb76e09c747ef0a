"""The verb `quantize`."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from sparseframe.calibration.blocks import plainly
from sparseframe.calibration.data import prepare
from sparseframe.errors import ConfigError, PluginError, located
from sparseframe.model import layer_masks
from sparseframe.model.batch import explained
from sparseframe.model.retired import retire
from sparseframe.quantized import Origin, QuantizedWeight, Rewrite
from sparseframe.reports import LayerReport, Progress, QuantizeReport, memory_bytes, no_progress
from sparseframe.selection import Globs, apply_globs, check_model
from sparseframe.team import Team

_Keys = tuple[str, ...]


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
    """Store weights in fewer `bits`, for inference. Use `report.model`, since a rewritten graph is a new object.

    "embedding_bag" takes the tables of embeddings and embedding bags to 8, 4 or 2 bits. `model` is a module, whose
    layers are swapped in place, a `torch.fx` graph or a `torch.export` program. Its `options` are `search`, for ranges
    with less error; `prune_rows`, a share of rows to drop; and `rank_rows_by`, "norm" or their "use" in `data`.
    `include` and `exclude` are glob patterns on the tables' names. On any error the model is as it was.

    >>> model = nn.Sequential(nn.EmbeddingBag(1000, 64, sparse=True))
    >>> report = quantize(model, "embedding_bag", bits=4)
    >>> report.bytes_after, report.model[0].sparse
    (36000, False)
    """
    origin, progress = Origin.of(rewrite, bits, options), progress or no_progress
    made, module = origin.make(), _module(model)
    if data is None:
        require_data(made, "pass data, an iterable of batches")

    def run() -> None:
        with plainly(module):
            for done, batch in enumerate(batches := prepare(module, data, Team()).batches):
                progress("calibrate", done, len(batches))
                with explained(batch):
                    batch.run(module)
        progress("calibrate", len(batches), len(batches))

    with origin.blamed(), torch.inference_mode(False), torch.no_grad():
        plan, before = plan_weights(model, made, include, exclude), memory_bytes(module)
        chosen, weights = [keys for keys, reason in plan.items() if reason is None], dict[_Keys, QuantizedWeight]()
        coming = iter(made.quantize(model, chosen, run))
        for done, keys in enumerate(chosen):
            progress("quantize", done, len(chosen))
            with located(_name(keys[0]) or "the model"):
                if not isinstance(weight := next(coming, None), QuantizedWeight):
                    raise PluginError(f'the rewrite "{rewrite}" must yield a QuantizedWeight for each weight')
            weights[keys], weight.origin = weight, origin
            weight._set_seal()
        progress("quantize", len(chosen), len(chosen))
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


def require_data(rewrite: Rewrite, advice: str) -> None:
    if rewrite.needs_data:
        raise ConfigError(f"the rewrite needs calibration data with these options: {advice}")


def plan_weights(model: Any, rewrite: Rewrite, include: Globs, exclude: Globs) -> dict[_Keys, str | None]:
    """For each weight that the rewrite finds, why it is skipped, if it is."""
    if not (found := rewrite.find(model)):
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
