"""The report of `compress`, with what it has not made smaller or faster."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import attrs
from torch import nn

from sparseframe.errors import some
from sparseframe.host.text import counted, format_bytes
from sparseframe.layers.convolution.layer import CompressedConvolution
from sparseframe.layers.fused.fusing import BlockReport
from sparseframe.layers.linear import CompressedLinear
from sparseframe.layers.low_precision.linear import LowPrecisionLinear
from sparseframe.model import layer_masks, layers
from sparseframe.model.compressed import CompressedLayer
from sparseframe.model.packed import PackedModule
from sparseframe.model.reports import LayerReport, Report, memory_bytes, note_lines
from sparseframe.model.selection import Candidate

_MANY_ROWS = 512


@attrs.frozen(kw_only=True, repr=False)
class CompressReport(Report):
    """The bytes are those of all parameters and buffers in memory, masks included.

    A layer's `error` is the relative change in its output that int8 inputs make, if there was data.
    """

    kind: ClassVar[str] = "compress"
    layers: tuple[LayerReport, ...]
    bytes_before: int
    bytes_after: int
    notes: tuple[str, ...] = ()
    blocks: tuple[BlockReport, ...] = ()

    def __str__(self) -> str:
        precisions = Counter(layer.precision for layer in self.layers if layer.precision)
        forms = [layer.form for layer in self.layers if layer.form]
        kinds = f" ({'; '.join(sorted(set(forms)))})" if forms else ""
        return "\n".join([
            f"Compressed {counted(len(forms), 'layer')}{kinds}: the model went from "
            f"{format_bytes(self.bytes_before)} to {format_bytes(self.bytes_after)} in memory.",
            *(f"  {counted(count, 'layer')} with {precision}" for precision, count in precisions.items()),
            *note_lines(self.layers, skipped="left as it is" if precisions else "kept dense"),
            *(f"  {line}" for line in (*_block_lines(self.blocks), *self.notes)),
        ])  # fmt: skip


def _block_lines(blocks: Iterable[BlockReport]) -> Iterator[str]:
    alike: dict[tuple[str | None, str | None], list[str]] = {}
    for block in blocks:
        note = "outputs at padded positions are zeros" if block.skips_padding else block.note
        alike.setdefault((block.fused, note), []).append(block.name or "the model")
    for (fused, reason), names in alike.items():
        action = {"block": "fused", "mlp": "fused the MLP of", None: "did not fuse"}[fused]
        yield f"{action} {counted(len(names), 'block')}, {some(names, 2)}" + (f": {reason}" if reason else "")


def layer_report(candidate: Candidate, layer: CompressedLayer, notes: list[str], error: float | None) -> LayerReport:
    """`candidate` still has the layer that was replaced."""
    dense: Any = candidate.module
    if isinstance(layer, CompressedLinear) and layers.is_linear(dense):
        form = layer._describe(layers.matrix(dense))
    else:
        form = layer._describe(dense.weight.detach()) if isinstance(layer, CompressedConvolution) else layer.describe()
    precision = getattr(layer, "precision", None)
    return LayerReport(
        name=candidate.name,
        action="compressed",
        note="; ".join(notes) or None,
        sparsity=1 - layer._non_zeros() / layer.weight.numel(),
        form=form,
        layout=getattr(layer, "layout", layer.format.rpartition(":")[2]),
        precision=precision and str(precision),
        bytes_before=memory_bytes(candidate.module),
        bytes_after=memory_bytes(layer),
        error=error,
    )


def memory_notes(model: nn.Module, reported: Collection[nn.Module]) -> Iterator[str]:
    """About masks, and about the matrices of modules that are not among the `reported` layers."""
    total = memory_bytes(model)
    kinds: dict[type, dict[str, int]] = {}
    seen = {id(parameter) for module in reported for parameter in module.parameters(recurse=False)}
    for name, module in model.named_modules():
        own = [p for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p) and id(p) not in seen]
        seen.update(map(id, own))
        if not isinstance(module, PackedModule) and (
            size := sum(p.numel() * p.element_size() for p in own if p.dim() >= 2)
        ):
            kinds.setdefault(type(module), {})[name or "the model"] = size
    for kind, sizes in kinds.items():
        is_table = issubclass(kind, nn.Embedding | nn.EmbeddingBag)
        reason = "quantize packs embeddings" if is_table else f"there is no compressed {kind.__name__}"
        size = sum(sizes.values())
        yield f"left as it is {some(sizes, 2)}: {format_bytes(size)}, or {size / total:.0%} of the bytes; {reason}"
    if masks := {id(mask): mask.numel() for mask in layer_masks.masks(model).values()}:
        size = format_bytes(sum(masks.values()))
        yield f"The masks of layers that stay dense take {size} of the memory; remove_masks frees that."


def speed_notes(made: Iterable[nn.Module], rows: Sequence[int] | None) -> Iterator[str]:
    """About low-precision layers that have neither zeros to skip nor an integer matmul to gain from."""
    count = max(rows or [_MANY_ROWS])
    if slow := sum(isinstance(layer, LowPrecisionLinear) and layer._dequantizes(count) for layer in made):
        yield (
            f"On batches, such as {count} rows, {counted(slow, 'layer')} on the dense kernel will be slower than "
            "float32 on this processor; the gain there is in memory, and at a few rows."
        )


def recurrence_notes(model: nn.Module, made: Collection[nn.Module]) -> Iterator[str]:
    recurrent = (each for each in model.named_modules() if isinstance(each[1], nn.RNNBase))
    if names := [name or "the model" for name, module in recurrent if any(m in made for m in module.children())]:
        yield f"{some(names, 2)} now takes its steps in Python, which may be slower than torch's own loop."
