"""What the verbs return. A report prints as a few lines, and `to_dict()` gives all of it, ready for JSON."""

import abc
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar

import attrs
from torch import nn
from torch.nn.parameter import is_lazy

from sparseframe.errors import some
from sparseframe.markup import element, table
from sparseframe.text import counted, format_bytes

Progress = Callable[[str, int, int], None]
"""Called with a stage's name, the units of work that are done, and their total."""


def no_progress(stage: str, done: int, total: int) -> None:
    """The callback of those who do not watch."""


class Report(abc.ABC):
    """The base of the reports. A prompt shows the text, and a notebook adds a table of the layers."""

    kind: ClassVar[str]

    @abc.abstractmethod
    def __str__(self) -> str: ...

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        rows = [attrs.asdict(layer) for layer in getattr(self, "layers", ())]
        keys = [key for key in attrs.fields_dict(LayerReport) if any(row[key] is not None for row in rows)]
        cells = table((key.replace("_", " ") for key in keys), ([_cell(key, row[key]) for key in keys] for row in rows))
        details = [element("details", element("summary", counted(len(rows), "layer")), cells)] if rows else []
        return element("div", element("pre", str(self), style="white-space: pre-wrap"), *details)

    def to_dict(self) -> dict[str, Any]:
        """Plain dicts, lists, strings and numbers."""
        return attrs.asdict(self, filter=lambda field, _: field.metadata.get("data", True), value_serializer=_plain)  # type: ignore[arg-type]


@attrs.frozen(kw_only=True)
class LayerReport:
    """What happened to one layer. `action` is a word such as "pruned" or "skipped"; `note` is a reason or a notice."""

    name: str
    action: str
    note: str | None = None
    pattern: str | None = None
    sparsity: float | None = None
    layout: str | None = None
    precision: str | None = None
    bytes_before: int | None = None
    bytes_after: int | None = None
    error: float | None = None


@attrs.frozen(kw_only=True, repr=False)
class PruneReport(Report):
    """`sparsity` is the share of zeros in the pruned weights, and `model_sparsity` in all of the model's parameters."""

    kind: ClassVar[str] = "prune"
    pattern: str
    method: str
    scope: str = "layer"
    layers: tuple[LayerReport, ...]
    sparsity: float
    model_sparsity: float
    model_bytes: int
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return (
            f"{self.summary()}\nMasking alone is neither smaller nor faster: the model takes "
            f"{format_bytes(self.model_bytes)} in memory with its masks. compress is what makes it so."
        )

    def summary(self) -> str:
        """What was pruned, and what was not."""
        count = sum(layer.action == "pruned" for layer in self.layers)
        scopes = {"global": ", with one threshold", "sensitivity": ", shared by sensitivity"}
        method = self.method + scopes.get(self.scope, "")
        return "\n".join([
            f"Pruned {counted(count, 'layer')} to {self.pattern} by {method}: {self.sparsity:.1%} zeros in them, "
            f"{self.model_sparsity:.1%} in the whole model.",
            *note_lines(self.layers),
            *(f"  {note}" for note in self.notes),
        ])  # fmt: skip


@attrs.frozen(kw_only=True, repr=False)
class RecoverReport(Report):
    """`blocks` were rebuilt in `block_steps` each, on average, and then `steps` of distillation followed.

    `before` and `after` are the distance from the teacher by `measure`, on a sample of the training data.
    """

    kind: ClassVar[str] = "recover"
    blocks: int
    block_steps: int
    steps: int
    seconds: float
    measure: str
    before: float
    after: float
    resumed: bool
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "\n".join([
            f"Recovered in {self.seconds:.0f} s{', from saved progress' if self.resumed else ''}: "
            f"{counted(self.blocks, 'block')} of {counted(self.block_steps, 'step')}, and {self.steps} of "
            f"distillation. The {self.measure} from the teacher went from {self.before:.3g} to {self.after:.3g}.",
            *(f"  {note}" for note in self.notes),
        ])  # fmt: skip


@attrs.frozen(kw_only=True, repr=False)
class ActivationReport(Report):
    """What was measured on `data`, with every token sparsified; without any data, those fields are None.

    `sparsity` is the share of zeros in the layers' inputs, where a layer counts by its weights. `distance` is the
    change in the model's output, by `measure`.
    """

    kind: ClassVar[str] = "sparsify_activations"
    pattern: str
    strategy: str
    scope: str
    layers: tuple[LayerReport, ...]
    sparsity: float | None
    data: str | None
    measure: str | None
    distance: float | None
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        count = sum(layer.action == "sparsified" for layer in self.layers)
        how = self.strategy + ", shared by sensitivity" * (self.scope == "sensitivity")
        found = f": {self.sparsity:.1%} zeros on {self.data}" if self.sparsity is not None else ""
        change = f" The {self.measure} from the model as it was is {self.distance:.3g}." if self.data else ""
        return "\n".join([
            f"Sparsified the inputs of {counted(count, 'layer')} to {self.pattern} by {how}{found}.{change}",
            *note_lines(self.layers),
            *(f"  {note}" for note in self.notes),
        ])  # fmt: skip


@attrs.frozen(kw_only=True, repr=False)
class MaskReport(Report):
    """The masks that were "adopted", "applied" or "removed". A layer's `sparsity` is that of its mask."""

    kind: ClassVar[str] = "masks"
    action: str
    layers: tuple[LayerReport, ...]

    def __str__(self) -> str:
        count = sum(layer.action == self.action for layer in self.layers)
        return "\n".join([f"{self.action.capitalize()} {counted(count, 'mask')}.", *note_lines(self.layers)])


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

    def __str__(self) -> str:
        precisions = Counter(layer.precision for layer in self.layers if layer.precision)
        layouts = [layer.layout for layer in self.layers if layer.layout]
        kinds = f" ({', '.join(sorted(set(layouts)))})" if layouts else ""
        return "\n".join([
            f"Compressed {counted(len(layouts), 'layer')}{kinds}: the model went from "
            f"{format_bytes(self.bytes_before)} to {format_bytes(self.bytes_after)} in memory.",
            *(f"  {counted(count, 'layer')} with {precision}" for precision, count in precisions.items()),
            *note_lines(self.layers, skipped="left as it is" if precisions else "kept dense"),
            *(f"  {note}" for note in self.notes),
        ])  # fmt: skip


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


@attrs.frozen(kw_only=True, repr=False)
class SaveReport(Report):
    """The files that were written, and the bytes of the weight files among them, beside those of dense weights."""

    path: Path
    files: tuple[str, ...]
    weight_bytes: int
    dense_bytes: int
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        sizes = f"{format_bytes(self.weight_bytes)} of weights ({format_bytes(self.dense_bytes)} dense)"
        return "\n".join([f"Wrote {self.path}: {sizes}.", *self.notes])


def note_lines(layers: Iterable[LayerReport], skipped: str = "skipped") -> list[str]:
    """A line for each distinct note, with the layers that it is about."""
    groups: dict[tuple[str, str], list[str]] = {}
    for layer in layers:
        if layer.note:
            action = skipped if layer.action == "skipped" else layer.action
            groups.setdefault((action, layer.note), []).append(layer.name or "the model")
    return [f"  {action} {some(names, 2)}: {note}" for (action, note), names in groups.items()]


def memory_bytes(module: nn.Module) -> int:
    """The bytes of all parameters and buffers, masks included, with tied ones counted once."""
    tensors = [tensor for tensor in (*module.parameters(), *module.buffers()) if not is_lazy(tensor)]
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _plain(instance: object, field: object, value: object) -> object:
    return str(value) if isinstance(value, Path) else value


def _cell(key: str, value: Any) -> str:
    if isinstance(value, int | float):
        return format_bytes(value) if key.startswith("bytes") else f"{value:.1%}"
    return str(value or "")
